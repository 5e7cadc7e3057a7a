"""`PipelineWatch`: a `Watch` of a `torch.distributed.pipelining` schedule, which runs the passes itself.

Each rank measures its own stages, with the ranks that hold the same ones. The stages' reports are then
joined, so that every rank decides from the same numbers.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from qkfuse.distributed.wrappers import replaced
from qkfuse.engines.pipeline import PipelineEngine
from qkfuse.engines.pipeline_private import LOSS_FUNCTION, PASSES, PipelineSchedule, loss_function, trains
from qkfuse.errors import RunError
from qkfuse.signals import Report
from qkfuse.signals.calls import Call
from qkfuse.signals.loss import last_factor
from qkfuse.signals.numbers import packed
from qkfuse.supervisor.pipeline_replay import PipelineCall
from qkfuse.supervisor.pipeline_reports import joined_report, joined_scalars
from qkfuse.supervisor.result import StepResult
from qkfuse.supervisor.watch import Watch

T = TypeVar("T")
_OWN_STATE = ("fuses", "rescue")
"""The parts of the state that differ between the stages."""


@dataclass
class _Passage:
    """What this rank has seen of one micro-batch."""

    rows: int
    calls: dict[int, Call] = field(default_factory=dict)
    loss_of: Callable[[Any], Tensor] | None = None


class PipelineWatch(Watch):
    """It hears of the micro-batches by itself. A step's loss is the one whose gradient the schedule makes:
    their mean, or with `scale_grads=False` their sum."""

    engine: PipelineEngine
    joins_stages = True

    def __init__(
        self, schedule: PipelineSchedule, optimizers: Optimizer | Sequence[Optimizer], **options: Any
    ) -> None:
        self._states: list[dict[str, Any]] = []
        """Each stage's own state, as the last step left it."""
        if (earlier := vars(schedule).get("qkfuse_watch")) is not None:
            earlier.close()
        super().__init__(schedule, optimizers, **options)
        engine = self.engine
        self.before_passes: Callable[[], object] = lambda: None
        self.after_passes: Callable[[], object] = lambda: None
        """The loop's own work, around each `schedule.step` that trains."""
        self.wrapped = ExitStack()
        """What `close` undoes."""
        self._stage_numbers = engine.stages.joined(engine.stage_numbers())
        self._layers: list[str] = []
        self._add_layers(engine.stages.gather_objects(self.monitor.attention.layers))
        self.recorder.set_layers(self._layers)
        wrappers = {
            PASSES: partial(self._run_passes, getattr(schedule, PASSES)),
            LOSS_FUNCTION: partial(self._compute_loss, loss_function(schedule)),
        }
        self.wrapped.enter_context(replaced(schedule, qkfuse_watch=self, **wrappers))
        for stage in engine.own_stages:
            forward = partial(self._forward, stage.forward_one_chunk, stage.stage_index)
            self.wrapped.enter_context(replaced(stage, forward_one_chunk=forward))
        self._share_state()

    @property
    def has_micro_batches(self) -> bool:
        return bool(self._passages)

    def judge(self, *args: Any, **kwargs: Any) -> StepResult:
        if not self._passages:
            raise RunError("This step has no loss: call the pipeline's schedule.step() first.")
        if self._judged is None:
            self._share_losses()
        return super().judge(*args, **kwargs)

    def finish(self) -> StepResult:
        result = super().finish()
        self._share_state()
        return result

    def close(self) -> None:
        self.wrapped.close()
        super().close()

    def _run_passes(self, step: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        if not trains(self.engine.schedule):
            return step(*args, **kwargs)
        self.before_passes()
        self._earlier = len(self._passages)
        if self._earlier > 1 and self.engine.schedule.scale_grads:
            self.recorder.warn_once(
                "each schedule.step() divides the gradients of the step's earlier ones again. To accumulate, "
                "build the schedule with scale_grads=False, and divide the loss.",
                "scale_grads",
            )
        output = step(*args, **kwargs)
        self.after_passes()
        return output

    def _forward(self, forward: Callable[..., T], stage: int, chunk: int, *args: Any, **kwargs: Any) -> T:
        if not trains(self.engine.schedule):
            return forward(chunk, *args, **kwargs)
        calls = self.subject.calls
        if not self._passages and calls.of_step:
            self.drop_step()  # to find their shapes, torch has run the stages on uninitialised memory
        calls.micro_batch = self._current = self._earlier + chunk
        output = forward(chunk, *args, **kwargs)
        call = calls.of_step[-1]
        self._surveyed.setdefault(stage, call)
        if self._current == len(self._passages):
            self._passages.append(_Passage(call.rows()))
        self._passages[self._current].calls[stage] = replace(call, args=()) if stage else call
        return output

    def _compute_loss(self, loss_fn: Callable[..., Tensor], output: Any, *args: Any, **kwargs: Any) -> Tensor:
        loss = loss_fn(output, *args, **kwargs)
        if self._passages and trains(self.engine.schedule):
            self._passages[self._current].loss_of = lambda other: loss_fn(other, *args, **kwargs)
            self.before_backward(loss)
            self.add_loss(loss, head_factor=last_factor(loss, on_device_too=True))
        return loss

    def _share_losses(self) -> None:
        """Every stage gets the micro-batches' losses, and so takes the same one for the worst."""
        engine, count = self.engine, len(self._passages)
        if engine.last_stage is None:
            losses = torch.empty(count, dtype=torch.float32, device=self.ranks.device)
        else:
            losses = packed([batch.loss for batch in self.labels.micro_batches], self.ranks.device).float()
        engine.stages.broadcast(losses, self._last_holder)
        for loss in losses if engine.last_stage is None else ():
            self.add_loss(loss)
        for batch, loss, passage in zip(self.labels.micro_batches, losses, self._passages, strict=True):
            first = {**vars(passage.calls[min(passage.calls)]), "losses": {"loss": loss}}
            own: dict[str, Any] = {
                "by_stage": passage.calls,
                "loss_of": passage.loss_of,
                "batch_rows": passage.rows,
            }
            batch.calls = [PipelineCall(**first, **own, engine=engine)]
        self.subject.calls.of_step = list(self._surveyed.values())
        self.loss.join_micro_batches(average=engine.schedule.scale_grads)

    def _measure(self, device: torch.device) -> Report:
        measure, monitor, stages = super()._measure, self.monitor, self.engine.stages
        by_rank = stages.each(
            lambda: (measure(device), self.gradients.norms, monitor.attention.layers, monitor.owed)
        )
        reports, norms, layers, owed = zip(*by_rank, strict=True)
        report = self._joined(reports)
        if not math.isfinite(report.scalars["grad_norm"]):
            report.by_path.pop("grad_norm", None)
        self._add_layers(layers)
        report.feedback, report.heads.layers = reports[stages.rank].feedback, tuple(self._layers)
        self.gradients.norms, monitor.owed = [*map(math.hypot, *norms)], max(owed)
        return report

    def _measure_update(self) -> Report:
        return self._joined(self.engine.stages.gather_objects(super()._measure_update()))

    def _fuse_scalars(self, report: Report, skipped: bool) -> dict[str, float]:
        return joined_scalars(self.engine.stages.gather_objects(super()._fuse_scalars(report, skipped)))

    def _begin_step(self) -> None:
        self._passages: list[_Passage] = []
        self._surveyed: dict[int, Call] = {}
        """Each stage's first call, which `Calls` may have dropped for the size of the activations."""
        self._earlier = self._current = 0
        """The micro-batches of this step's earlier passes, and the number of the latest one."""
        super()._begin_step()

    def _share_state(self) -> None:
        """So that `state_dict` is the same on every rank, and one rank can take it alone."""
        state = super()._state()
        self._states = self.engine.stages.gather_objects({key: state[key] for key in _OWN_STATE})

    def _state(self) -> dict[str, Any]:
        state, states = super()._state(), list(self._states)
        states[self.engine.stages.rank] = {key: state.pop(key) for key in _OWN_STATE}
        return {**state, "stages": states}

    def _unpack(self, packed: Mapping[str, Any]) -> dict[str, Any]:
        state = super()._unpack(packed)
        if len(state.get("stages", ())) != self.engine.stages.count:
            raise RunError("This supervisor state is not of a pipeline with as many ranks as this one.")
        self._states = state["stages"]
        self._layers = list(dict.fromkeys([*state["monitor"]["layers"], *self._layers]))
        return {**state, **self._states[self.engine.stages.rank]}

    def _add_layers(self, by_rank: Sequence[Sequence[str]]) -> None:
        new = dict.fromkeys(path for layers in by_rank for path in layers if path not in self._layers)
        self._layers += sorted(new, key=self._stage_of)
        self.monitor.attention.layers = list(self._layers)

    def _stage_of(self, path: str) -> int:
        """Of a module, a parameter, or a module's later call such as `attn#2`."""
        path = path.partition("#")[0]
        return self._stage_numbers.get(path, self._stage_numbers.get(path.rpartition(".")[0], 0))

    @property
    def _last_holder(self) -> int:
        return self.engine.holder_of(self.engine.own_stages[0].num_stages - 1)

    def _joined(self, by_rank: Sequence[Report]) -> Report:
        last = self._last_holder
        return joined_report([*by_rank[:last], *by_rank[last + 1 :], by_rank[last]], self._stage_of)
