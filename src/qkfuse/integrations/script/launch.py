"""What `qkfuse run` tells the script's processes, and what they tell it back."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

VARIABLE = "QKFUSE_RUN"
STARTUP = Path(__file__).with_name("startup")


class Launch(NamedTuple):
    """It travels in the environment, and so reaches the ranks that the script starts by itself."""

    script: str
    """The path, or `-m MODULE`."""
    out: str
    """The record's folder."""
    numbered: bool
    """Whether `out` is a default, which each new run takes with a number of its own."""
    recipe: str | None
    on_spike: str | None
    total_steps: int | None
    notes: str
    """A file to which every process adds what the verdict needs."""
    pid: int
    """Of the process that prints the verdict."""
    prefix: str
    """`sys.prefix`. A Python of another environment is left alone."""

    def environment(self) -> dict[str, str]:
        paths = filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])
        return {**os.environ, VARIABLE: json.dumps(self), "PYTHONPATH": os.pathsep.join(paths)}

    def note(self, kind: str, text: str) -> None:
        with suppress(OSError), Path(self.notes).open("a", encoding="utf-8") as file:
            file.write(json.dumps([kind, text]) + "\n")

    def noted(self, kind: str) -> list[str]:
        """In order, and each once."""
        with suppress(OSError):
            rows = map(json.loads, Path(self.notes).read_text("utf-8").splitlines())
            return list(dict.fromkeys(text for each, text in rows if each == kind))
        return []

    def say_unwatched(self, reason: str) -> None:
        """Said now, and again with the verdict."""
        if reason not in self.noted("unwatched"):
            self.note("unwatched", reason)
            say(f"qkfuse: not watching: {reason}")


def say(text: str) -> None:
    """To the real stderr, wherever the script has pointed `sys.stderr`."""
    with suppress(OSError, ValueError):  # the script may have closed it
        print(text, file=sys.__stderr__, flush=True)
