"""Copies of the run's state between steps: in host memory up to a bound, and past it on the disk."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qkfuse.checkpoint.state import State, Trained, host_copy, live_copy, tensors_in
from qkfuse.engines import Engine
from qkfuse.nn import Schedule
from qkfuse.supervisor.recorder import Alarm, Recorder


@dataclass(eq=False)
class Snapshot:
    state: State
    """That of `Trained`, with the supervisor's own under `supervisor`."""
    bytes_in_memory: int

    @property
    def step(self) -> int:
        return self.state["supervisor"]["steps"]


class Snapshots(list[Snapshot]):
    """Oldest first. Every rank calls each method."""

    def __init__(self, engine: Engine, trained: Trained, recorder: Recorder, most_gib: float) -> None:
        super().__init__()
        self.engine, self.trained, self.recorder, self.most_gib = engine, trained, recorder, most_gib

    def another(self) -> "Snapshots":
        """An empty list with the same settings."""
        return Snapshots(self.engine, self.trained, self.recorder, self.most_gib)

    def take(self, extras: dict[str, Any], replacing: Snapshot | None, *, first: bool) -> Snapshot | None:
        """None if the disk is full, or if the state is not finite and there is another to go back to."""
        ranks = self.engine.ranks
        if not first and not math.isfinite(sum(ranks.each(self.trained.fingerprint))):
            return None
        if replacing is not None:
            self.remove(replacing)  # before the copy, so that the two are never held together
            replacing.state = {}
        snapshot = self._copied({**self.trained.state_dict(), **extras})
        if not all(ranks.gather_objects(snapshot is not None)) or snapshot is None:
            self.recorder.warn_once("a snapshot did not fit on the disk. Training goes on.", "snapshot")
            return None
        self.append(snapshot)
        return snapshot

    def restore_weights(self, state: State) -> None:
        """The weights and the optimizers' moments. Learning rates, anneals and the loss scale go on."""
        groups = self.engine.groups
        settings = [{key: value for key, value in group.items() if key != "params"} for group in groups()]
        schedules = (module for module in self.engine.model.modules() if isinstance(module, Schedule))
        clocks = {schedule: schedule.clock.clone() for schedule in schedules}
        self.trained.load_state_dict({**live_copy(state), "scaler": {}})
        for group, setting in zip(groups(), settings, strict=True):
            group.update(setting)
        for schedule, clock in clocks.items():
            schedule.clock.copy_(clock)

    def _copied(self, state: State) -> Snapshot | None:
        tensors = list(tensors_in(state))
        size = sum(tensor.numel() * tensor.itemsize for tensor in tensors)
        if size + sum(each.bytes_in_memory for each in self) <= self.most_gib * 2**30:
            return Snapshot(host_copy(state), size)
        try:
            mapped = iter(_through_a_file(tensors, self.recorder.folder))
        except (OSError, RuntimeError):  # torch.save turns a failed write into a RuntimeError
            return None
        return Snapshot(host_copy(state, lambda _: next(mapped)), 0)


def restored(step: int) -> Alarm:
    return Alarm("restore", f"restored the weights of step {step}, to go on with new data", {"to_step": step})


def _through_a_file(tensors: list[Tensor], parent: Path | None) -> list[Tensor]:
    """Copies that are mapped from a file with no name, which the system removes even after a kill."""
    if parent is not None:
        parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".snapshot-", dir=parent, ignore_cleanup_errors=True) as folder:
        path = Path(folder, "tensors.pt")
        torch.save([tensor.detach() for tensor in tensors], path)
        return torch.load(path, "cpu", mmap=True, weights_only=False)  # we have just written it ourselves
