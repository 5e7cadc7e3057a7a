"""The gradient norm before clipping, of the model and of each tensor, and the loss scale."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from qkfuse import torch_private
from qkfuse.distributed.gradients import gradients_of
from qkfuse.signals.collector import NumberSignal
from qkfuse.signals.numbers import Number, number
from qkfuse.signals.signal import Measurement, Reading, Report, Step


class GradientSignal(NumberSignal):
    def __init__(self) -> None:
        self.by_tensor = torch.empty(0)
        """This rank's part of each tensor's norm in the latest step, still on the device."""
        self._from_clipping: Tensor | None = None

    def begin(self, step: Step) -> None:
        self.forget_clipping()

    def during_clipping(self) -> AbstractContextManager[object]:
        """Keeps the norms that torch's clipping measures inside it, which saves a pass over the gradients."""
        return torch_private.on_measuring_norms(self._hear)

    def forget_clipping(self) -> None:
        self._from_clipping = None

    def _hear(self, gradients: Sequence[Tensor], norms: Sequence[Tensor]) -> None:
        engine = self.subject.engine
        if engine.is_flat or set(map(type, norms)) != {Tensor}:
            return
        known = dict(zip(map(id, gradients), norms, strict=True))
        wanted = list(map(id, gradients_of(engine.parameters())))
        if id(None) in wanted:
            known[id(None)] = torch.zeros_like(norms[0])
        if known.keys() >= set(wanted):
            self._from_clipping = torch.stack([*map(known.__getitem__, wanted)])

    def take(
        self,
        norm: float | Tensor | None,
        factor: float | Tensor | Callable[[], float],
        loss_scale: float | Tensor | None,
        device: torch.device,
    ) -> None:
        """What the loop knows of this step. The engine is asked for what it does not."""
        engine = self.subject.engine
        if norm is None or self._from_clipping is None:
            measured, self.by_tensor = engine.gradient_norms(device)
            norm = measured if norm is None else norm
        else:
            self.by_tensor = self._from_clipping
        self.late_factor = factor if callable(factor) else None
        self.given = {"norm": number(norm, device)}
        if not callable(factor):
            self.given["factor"] = number(factor, device)
        if (loss_scale := engine.loss_scale(device) if loss_scale is None else loss_scale) is not None:
            self.given["loss_scale"] = number(loss_scale, device)

    def numbers(self) -> dict[str, Number]:
        return self.given

    def measure(self, step: Step) -> Iterator[Measurement]:
        if step.sampled:
            yield Measurement("by_tensor", self.by_tensor, "rms", self.subject.engine.parameter_names())

    def report(self, step: Step, readings: Mapping[str, Reading], report: Report) -> None:
        self.norms = list(self.by_rank["norm"])
        """Each rank's part of the latest norm."""
        if "factor" in self.by_rank:
            self.norms = [x * factor for x, factor in zip(self.norms, self.by_rank["factor"], strict=True)]
        norm = (sum(part * part for part in self.norms) / len(self.norms)) ** 0.5
        self.late_factor, factor = None, self.late_factor
        report.scalars["grad_norm"] = norm = norm if factor is None else norm * factor()
        if "loss_scale" in self.by_rank:
            report.scalars["loss_scale"] = max(self.by_rank["loss_scale"])
        if step.sampled and math.isfinite(norm):
            by_tensor = readings["by_tensor"]
            norms = scaled_to(norm, by_tensor.values)
            report.by_path["grad_norm"] = dict(zip(by_tensor.paths, norms, strict=True))

    def broken_ranks(self) -> list[int]:
        return [rank for rank, norm in enumerate(self.norms) if not math.isfinite(norm)]


def scaled_to(grad_norm: float, norms: Tensor) -> list[float]:
    """Each tensor's norm may have been measured after clipping, or under a loss scale."""
    factor = grad_norm / norms.norm()
    return (norms * factor if factor.isfinite() else norms).tolist()
