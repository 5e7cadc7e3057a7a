"""`qkfuse run`. It starts Python on the script, and imports neither torch nor typer."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, get_args

from qkfuse.errors import InputError, QkfuseError, check_count
from qkfuse.fuses import Fuses
from qkfuse.integrations.script import verdict
from qkfuse.integrations.script.launch import Launch
from qkfuse.rules.spikes import OnSpike

SUMMARY = "Run a training script as it is: record it, skip its NaN steps, and end with the verdict."
ON_SPIKE = get_args(OnSpike)


def run(arguments: list[str], *, replace_process: bool, launcher_flags: Sequence[str] = ()) -> NoReturn:
    """With `replace_process`, the script takes over this process, and so its signals and its exit code."""
    parser = _parser()
    own, script = _split(arguments)
    options = parser.parse_args(own)
    if script in ([], ["-m"]):
        parser.error("name a script, or a module after -m")
    try:
        launch = _launch(options, script)
    except QkfuseError as error:
        parser.exit(2, f"qkfuse: {error}\n")
    name_ends = 1 + (script[0] == "-m")
    command = [sys.executable, *_python_flags(), *script[:name_ends], *launcher_flags, *script[name_ends:]]
    if replace_process and os.name == "posix":
        os.execve(sys.executable, command, launch.environment())
    with subprocess.Popen(command, env=launch.environment()) as child:
        before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the script too
        code = child.wait()
    signal.signal(signal.SIGINT, before)
    verdict.give(launch, f"exit code {code}" if code else None)
    sys.exit(code)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "qkfuse run",
        usage="%(prog)s [OPTIONS] (SCRIPT.py | -m MODULE) [ARGS...]",
        description=f"{SUMMARY} All that follows the script's name is the script's own.",
        epilog="On several GPUs: torchrun --nproc-per-node 8 -m qkfuse run train.py",
        allow_abbrev=False,
    )
    parser.add_argument("--recipe", metavar="R", help="Fuses that leave checkpoints stock, such as limit.")
    parser.add_argument("--on-spike", choices=ON_SPIKE, help="What to do at a loss spike. Default: record.")
    parser.add_argument("--out", metavar="DIR", help="The record's folder. Default: qkfuse-runs/SCRIPT.")
    parser.add_argument("--total-steps", metavar="N", type=int, help="The run's length, for an anneal.")
    return parser


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """qkfuse's options, and what Python is given. argparse would take a `--` out of the latter."""
    index = 0
    while (
        index < len(arguments) and arguments[index].startswith("-") and arguments[index] not in ("-m", "--")
    ):
        index += 1 if "=" in arguments[index] else 2
    own, script = arguments[:index], arguments[index:]
    return own, script[1:] if script[:1] == ["--"] else script


def _launch(options: argparse.Namespace, script: list[str]) -> Launch:
    is_module = script[0] == "-m"
    if not is_module and not Path(script[0]).exists():
        hint = " Leave out `python`." if script[0].startswith("python") else ""
        raise InputError(f"There is no script {script[0]!r}.{hint}")
    fuses = Fuses.of("none" if options.recipe is None else options.recipe)
    if lasting := fuses.lasting().active():
        raise InputError(
            f"The recipe {options.recipe!r} has {lasting[0].label}, which would make the script's "
            "checkpoints another model. Use limit, qk-clip or z-loss, or call qkfuse.install in the script."
        )
    if options.total_steps is not None:
        check_count("--total-steps", options.total_steps)
    name = script[1] if is_module else Path(script[0]).absolute().stem
    out = Path("qkfuse-runs", name) if options.out is None else Path(options.out)
    if options.out is not None and out.is_file():
        raise InputError(f"--out is a folder, and {options.out!r} is a file.")
    descriptor, notes = tempfile.mkstemp(prefix="qkfuse-run-")
    os.close(descriptor)
    return Launch(
        script=" ".join(script[: 1 + is_module]),
        out=str(out.absolute()),
        numbered=options.out is None,
        recipe=options.recipe if fuses.active() else None,
        on_spike=options.on_spike,
        total_steps=options.total_steps,
        notes=notes,
        pid=os.getpid(),
        prefix=sys.prefix,
    )


def _python_flags() -> list[str]:
    """This interpreter's own, such as torchrun's -u. -E, -I and -S would keep qkfuse out of the script."""
    flags, given = [], iter(sys.orig_argv[1:])
    for flag in given:
        if not flag.startswith("-") or flag.startswith(("-m", "-c")) or flag == "-":
            break
        if flag in ("-X", "-W"):
            flags += [flag, next(given)]
        elif flag.startswith(("-X", "-W")):
            flags.append(flag)
        else:
            flags += [f"-{letter}" for letter in flag[1:] if letter in "bBOPsu"]
    return flags
