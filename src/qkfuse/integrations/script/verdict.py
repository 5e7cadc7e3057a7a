"""What `qkfuse run` prints when the script has ended."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from qkfuse.errors import QkfuseError
from qkfuse.integrations.script.launch import Launch, say

_NO_STEP = (
    "the script took no step of a torch optimizer after a backward pass. If it updates the weights by hand, "
    "use torch.optim for that, or give its printed losses to qkfuse diagnose."
)


def give(launch: Launch, ended_by: str | None) -> None:
    """`ended_by` names the exception or the signal, if there was one."""
    with suppress(OSError, ValueError, AttributeError):  # so that the script's last lines come first
        sys.stdout.flush()
    folders, reasons = launch.noted("record"), launch.noted("unwatched")
    watched, refusals = launch.noted("watched"), launch.noted("refused")
    for folder in launch.noted("folder")[:1] if launch.numbered else ():
        with suppress(OSError):  # unless it holds a record
            Path(folder).rmdir()
            Path(folder).parent.rmdir()
    Path(launch.notes).unlink(missing_ok=True)
    for folder in folders:
        _print_diagnosis(Path(folder), ended_by)
    for refusal in refusals:
        say(f"qkfuse: {refusal}")
    if refusals or os.environ.get("RANK", "0") != "0":
        return
    for reason in reasons:
        say(f"qkfuse: not watched: {reason}")
    if not watched and not reasons:
        why = _NO_STEP if ended_by is None else f"the script was ended by {ended_by} before its first step."
        unused = "" if launch.recipe is None else f" The recipe {launch.recipe} had no effect."
        say(f"qkfuse: found nothing to watch: {why}{unused}")


def stand_in() -> None:
    """Gives the verdict from a process of its own."""
    *_, launch, ended_by = sys.argv
    give(Launch(*json.loads(launch)), ended_by or "a signal or a hard exit")


def _print_diagnosis(folder: Path, ended_by: str | None) -> None:
    from qkfuse.doctor import diagnose
    from qkfuse.doctor.text import printable

    try:
        say(f"\nqkfuse: the record is in {printable(str(folder))}\n\n{diagnose(folder)}")
    except (QkfuseError, OSError) as error:
        say(f"qkfuse: no verdict: {printable(str(error))}")
        return
    if ended_by is not None:
        say(f"\nqkfuse: the script was ended by {ended_by}. The verdict covers only the steps before that.")
