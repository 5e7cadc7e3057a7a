"""The `qkfuse` command. `run` must work without typer, so it is told apart before that is imported."""

import sys
from typing import Any


def main() -> None:
    # The `deepspeed` launcher puts this flag, which is meant for the script, before all other arguments.
    local_rank = [flag for flag in sys.argv[1:2] if flag.startswith(("--local_rank=", "--local-rank="))]
    arguments = sys.argv[1 + len(local_rank) :]
    if arguments[:1] == ["run"]:
        from qkfuse.cli.run import run

        run(arguments[1:], replace_process=True, launcher_flags=local_rank)
    else:
        from qkfuse.cli.commands import dispatch

        dispatch()


def __getattr__(name: str) -> Any:
    if name == "app":
        from qkfuse.cli.commands import app

        return app
    raise AttributeError(f"module 'qkfuse.cli' has no attribute {name!r}")
