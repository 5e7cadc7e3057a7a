"""Lets a run go on from the script's own checkpoints, and adds nothing to those.

When the script takes an optimizer's `state_dict`, the watch's state goes into the record's folder, under a
hash of the optimizer's state. An optimizer that has loaded that checkpoint has the same hash.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from qkfuse.distributed.gradients import parameters_of
from qkfuse.files import staged
from qkfuse.nn.split import is_sharded
from qkfuse.runlog import RECORD_NAME
from qkfuse.supervisor import Watch

_FOLDER = ".saves"
_KEPT = 100
_HASHED_PARAMETERS, _HASHED_VALUES = 4, 16


def keep(run_dir: Path, optimizer: Optimizer, state: dict[str, Any]) -> None:
    path = _path(run_dir, optimizer)
    if path is None:
        return
    with suppress(OSError):  # the script's save must not fail for ours: a resume then begins a new record
        path.parent.mkdir(exist_ok=True)
        with staged(path) as draft:
            draft.write_text(json.dumps(state))
        for old in sorted(path.parent.iterdir(), key=lambda each: each.stat().st_mtime_ns)[:-_KEPT]:
            old.unlink()


def find(run_dir: Path, optimizers: Sequence[Optimizer]) -> dict[str, Any] | None:
    """The state that was kept with what the optimizers now hold, if the folder still has its record."""
    for path in filter(None, (_path(run_dir, optimizer) for optimizer in optimizers)):
        with suppress(OSError, ValueError, KeyError), (run_dir / RECORD_NAME).open("rb") as record:
            state = json.loads(path.read_bytes())
            if state["run_id"] == json.loads(record.readline())["run_id"]:
                return state
    return None


def resume(watch: Watch, run_dir: Path | None) -> None:
    """Goes on from the checkpoint that the optimizers have loaded. Else it begins a new record."""
    optimizers = watch.engine.optimizers

    def look() -> tuple[dict[str, Any] | None, int]:
        state = None if run_dir is None else find(run_dir, optimizers)
        return state, steps_taken(optimizers[0])

    state, steps = watch.ranks.leader(look)
    if state is not None:
        watch.load_state_dict(state)
    else:
        watch.start_at(steps)
        watch.restart(finished_too=True)


def steps_taken(optimizer: Optimizer) -> int:
    """As far as the optimizer counts them."""
    steps = next((int(state["step"]) for state in _states(optimizer) if "step" in state), 0)
    if steps == 1:  # torch's distributed checkpoints create the state by a step with gradients of zero
        values = (value for state in _states(optimizer) for name, value in state.items() if name != "step")
        moments = (x.to_local() if is_sharded(x) else x for x in values if isinstance(x, Tensor) and x.ndim)
        return int(any(type(moment) is not Tensor or moment.any() for moment in moments))
    return steps


def _states(optimizer: Optimizer) -> Iterator[dict[str, Any]]:
    """From the last parameter on, since most rows of an embedding are untouched."""
    states = getattr(optimizer, "state", {})
    return filter(None, map(states.get, reversed(list(parameters_of([optimizer])))))


def _path(run_dir: Path, optimizer: Optimizer) -> Path | None:
    """None for an optimizer with no state."""
    values = []
    for _, state in zip(range(_HASHED_PARAMETERS), _states(optimizer), strict=False):
        for name in sorted(state, key=str):
            value = state[name].to_local() if is_sharded(state[name]) else state[name]
            if type(value) is Tensor and not value.is_sparse:
                values += value.flatten()[:_HASHED_VALUES].tolist()
                # A flat shard may begin with an embedding's unused rows.
                if value.numel() and value.is_floating_point() and value.itemsize > 1:
                    values.append(value.max().item())
    if not values:
        return None
    digest = hashlib.sha256(repr((steps_taken(optimizer), values)).encode()).hexdigest()
    return run_dir / _FOLDER / f"{digest[:32]}.json"
