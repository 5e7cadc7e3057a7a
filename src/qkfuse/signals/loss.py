"""The step's loss and its parts, as means over micro-batches and ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qkfuse.errors import InputError, RunError
from qkfuse.nn.probes import LossProbe
from qkfuse.signals.collector import NumberSignal
from qkfuse.signals.numbers import Number, number, numbers_in, total, weighted
from qkfuse.signals.signal import Reading, Report, Step, Subject
from qkfuse.torch_private import saved_by

_LOSSES = ("loss", "cross_entropy", "z_loss")


class LossSignal(NumberSignal):
    def __init__(self) -> None:
        self.sums: dict[str, Number] = {}
        """The weight, the heads' calls, and each of `_LOSSES` times its weight."""

    def attach(self, subject: Subject) -> None:
        super().attach(subject)
        self.probes = {
            head: LossProbe(subject.switch, subject.devices[head]) for head in subject.losses.values()
        }
        for head, probe in self.probes.items():
            head.probe = probe

    def detach(self) -> None:
        for head, probe in self.probes.items():
            if head.probe is probe:  # or a newer supervisor has taken over
                head.probe = None

    def add(
        self, loss: Number, weight: float | Tensor, head_factor: float | Tensor, device: torch.device
    ) -> None:
        self._device, weight = device, number(weight, device)
        row = {"weight": weight, "loss": weighted(loss, weight), "head_calls": 0.0}
        if self.probes:
            heads = [numbers_in(probe.sums, device) for probe in self.probes.values()]
            row["head_calls"], *parts = map(total, zip(*heads, strict=True))
            factor = weighted(number(head_factor, device), weight)
            row["cross_entropy"], row["z_loss"] = (weighted(part, factor) for part in parts)
            for probe in self.probes.values():
                probe.clear()
        self.sums = {name: self.sums[name] + x for name, x in row.items()} if self.sums else row

    def join_micro_batches(self, *, average: bool) -> None:
        """Makes them one of weight 1, whose loss is their mean or their sum."""
        divisor = self.sums["weight"] if average else 1.0
        self.sums = {name: x / divisor for name, x in self.sums.items()} | {"weight": 1.0}

    def clear(self) -> None:
        self.sums = {}
        for probe in self.probes.values():
            probe.clear()

    @property
    def device(self) -> torch.device:
        if not self.sums:
            raise RunError(
                "This step has no loss: call supervisor.backward(loss) in place of loss.backward()."
            )
        return self._device

    def numbers(self) -> dict[str, Number]:
        sums, self.sums = self.sums, {}
        return sums

    def report(self, step: Step, readings: Mapping[str, Reading], report: Report) -> None:
        weight = sum(self.by_rank["weight"]) or 1
        for name in _LOSSES if any(self.by_rank["head_calls"]) else _LOSSES[:1]:
            report.scalars[name] = sum(self.by_rank[name]) / weight

    @property
    def mean_weight(self) -> float:
        """Of the latest step, over the ranks."""
        return sum(self.by_rank["weight"]) / len(self.by_rank["weight"])

    def worst_rank(self) -> int:
        """The rank with the highest loss in the latest step."""
        weights, losses = (torch.tensor(self.by_rank[name], device="cpu") for name in ("weight", "loss"))
        badness = (losses / weights).nan_to_num(torch.inf, torch.inf, torch.inf)
        return int(badness.where(weights != 0, -torch.inf).argmax())


def last_factor(loss: Tensor, *, on_device_too: bool = False) -> float | Tensor:
    """The constant that the loss was last multiplied by, or 1 over the one that it was divided by."""
    node: Any = loss.grad_fn
    if node is None or node.name() not in ("DivBackward0", "MulBackward0"):
        return 1.0
    (source, _), (other_source, _) = node.next_functions
    if source is None or other_source is not None or source.name().startswith("SumBackward"):
        return 1.0  # a sum that is divided is a mean
    other = saved_by(node, "other")
    if other is None or (isinstance(other, Tensor) and other.numel() != 1):
        return 1.0
    if isinstance(other, Tensor) and not other.is_cpu:  # it stays there, so that the host need not wait
        return other ** (1 if node.name() == "MulBackward0" else -1.0) if on_device_too else 1.0
    return float(other) if node.name() == "MulBackward0" or not other else 1 / float(other)


def check_loss(loss: Tensor) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        shown = f"of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise InputError(f"The loss must be a tensor that holds one number; this one is {shown}.")
