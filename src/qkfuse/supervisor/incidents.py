"""The last steps in full, and a rationed post-mortem at the first step of each spike or NaN."""

import math
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qkfuse.engines import Engine
from qkfuse.files import staged
from qkfuse.rules.incidents import heavy_rows
from qkfuse.signals import Subject
from qkfuse.signals.gradients import scaled_to
from qkfuse.signals.labels import MicroBatch
from qkfuse.signals.numbers import flat
from qkfuse.supervisor.buffers import BufferCopies
from qkfuse.supervisor.postmortem import PostMortem
from qkfuse.supervisor.recorder import Alarm

_WINDOW = 16
_EARLIER = 3  # steps. The very last batch is the one that a harmful update was fitted to.
_FREE_INCIDENTS, _FIRST_WAIT, _LONGEST_WAIT = 3, 50, 1000
_MOST_FILES, _MOST_FILE_BYTES = 10, 8 << 20


class Incidents:
    def __init__(self, subject: Subject, buffers: BufferCopies, run_dir: Path | None) -> None:
        self.subject, self.buffers, self.run_dir = subject, buffers, run_dir
        self.window: deque[tuple[int, dict[str, float], torch.Tensor, list[float]]] = deque(maxlen=_WINDOW)
        self.sound_batches: deque[MicroBatch] = deque(maxlen=_EARLIER)
        self.first_alarms: dict[str, dict[str, Any]] = {}
        self.examined: dict[str, list[int]] = {}
        """For spikes and for NaN: how many have been examined, and the step from which the next may be."""

    def remember(
        self, step: int, scalars: dict[str, float], by_tensor: torch.Tensor, sound: MicroBatch | None
    ) -> None:
        self.window.append((step, scalars, by_tensor, self.subject.engine.learning_rates()))
        if sound is not None:
            self.sound_batches.append(sound)

    def note(self, step: int, alarms: list[Alarm]) -> None:
        for kind, _, data in alarms:
            self.first_alarms.setdefault(kind, {"kind": kind, "step": step, "layer": data.get("layer")})

    def forget(self) -> None:
        """The weights were loaded, so the steps before are not theirs."""
        self.window.clear()
        self.first_alarms.clear()
        self.sound_batches.clear()

    def is_due(self, kind: str, step: int) -> bool:
        """After the first few, each waits twice as long as the one before."""
        count, earliest = self.examined.get(kind, (0, 0))
        if step < earliest:
            return False
        wait = _FIRST_WAIT << min(count + 1 - _FREE_INCIDENTS, 10) if count + 1 >= _FREE_INCIDENTS else 0
        self.examined[kind] = [count + 1, min(wait, _LONGEST_WAIT) + step if wait else 0]
        return True

    def examine(self, kind: str, batches: list[MicroBatch], rank: int | None) -> dict[str, Any]:
        """The facts of the step that was last remembered, from `rank` or else from one that found a fault."""
        engine, (step, scalars, *_) = self.subject.engine, self.window[-1]
        earlier = self.sound_batches[0] if self.sound_batches else None
        postmortem = PostMortem(self.subject, self.buffers, batches, earlier)
        mine = postmortem.examine(spike=kind == "spike", loss_is_finite=math.isfinite(scalars["loss"]))
        by_rank = engine.replicas.gather_objects(_of_all_stages(engine.stages.gather_objects(mine)))
        if rank is None:
            rank = next((index for index, facts in enumerate(by_rank) if "where" in facts), 0)
        facts = {"kind": kind, "step": step, "rank": rank, **by_rank[rank], "window": self._window()}
        facts |= {"alarms": list(self.first_alarms.values()), "optimizer_steps": _optimizer_steps(engine)}
        facts["rows"] = facts.get("rows") or heavy_rows(facts)
        saves = rank == engine.replicas.rank and engine.stages.leads
        files = engine.ranks.gather_objects(
            self._save(step, postmortem.batch, facts["rows"]) if saves else None
        )
        return {**facts, "batch_file": next(filter(None, files), None)}

    def _window(self) -> dict[str, Any]:
        steps, scalars, by_tensor, learning_rates = zip(*self.window, strict=True)
        names = dict.fromkeys(name for each in scalars for name in each)
        engine = self.subject.engine
        by_rank = (engine.replicas.gather(flat(parts, engine.ranks.device)) for parts in by_tensor)
        rows = [parts.square().mean(0).sqrt() for parts in by_rank]
        paths, by_stage = zip(*engine.stages.gather_objects((engine.parameter_names(), rows)), strict=True)
        norms = (
            scaled_to(each.get("grad_norm", math.nan), torch.cat(row))
            for each, *row in zip(scalars, *by_stage, strict=True)
        )
        return {
            "steps": list(steps),
            "scalars": {name: [each.get(name) for each in scalars] for name in names},
            "learning_rates": list(learning_rates),
            "paths": [path for of_stage in paths for path in of_stage],
            "grad_norms": [[float(f"{norm:.3g}") for norm in row] for row in norms],
        }

    def _save(self, step: int, batch: MicroBatch, rows: list[int]) -> str | None:
        """The model's inputs as a NumPy archive. If they are too large, the rows at fault go first."""
        if self.run_dir is None or not batch.calls:
            return None
        inputs, count = batch.calls[0].inputs(), batch.calls[0].rows()
        if batch.criterion is not None and count and batch.criterion.target.numel() % count == 0:
            inputs["criterion_target"] = batch.criterion.target.reshape(count, -1)
        by_row = {
            name: x for name, x in inputs.items() if type(x) is torch.Tensor and x.ndim and len(x) == count
        }
        row_bytes = sum(x[:1].numel() * max(x.itemsize, 4) for x in by_row.values())
        kept = sorted(list(dict.fromkeys([*rows, *range(count)]))[: _MOST_FILE_BYTES // max(row_bytes, 1)])
        arrays: dict[str, Any] = {name: _array(x[kept]) for name, x in by_row.items()}
        path = self.run_dir / f"batch-{step}.npz"
        with suppress(OSError):
            if kept and len(list(self.run_dir.glob("batch-*.npz"))) < _MOST_FILES:
                with staged(path) as draft, draft.open("wb") as file:
                    np.savez(file, **arrays, row_numbers=np.array(kept))
                return path.name
        return None

    def state_dict(self) -> dict[str, Any]:
        return {kind: list(entry) for kind, entry in self.examined.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.examined = dict(state)


def _of_all_stages(by_stage: list[dict[str, Any]]) -> dict[str, Any]:
    """Each fact from the first rank of a pipeline that has it."""
    known = {name: fact for facts in by_stage[::-1] for name, fact in facts.items() if fact is not None}
    return by_stage[0] | known


def _optimizer_steps(engine: Engine) -> int | None:
    """The optimizer's own count, which starts again if its state was lost."""
    counts = (state.get("step") for each in engine.optimizers for state in each.state.values())
    keeps_count = any("betas" in each.defaults for each in engine.optimizers)
    return next((int(count) for count in counts if count is not None), 0 if keeps_count else None)


def _array(tensor: torch.Tensor) -> np.ndarray:
    narrow = tensor.is_floating_point() and tensor.itemsize < 4  # NumPy has no bfloat16
    return (tensor.float() if narrow else tensor).numpy(force=True)
