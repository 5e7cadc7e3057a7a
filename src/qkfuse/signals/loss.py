"""The step's loss and its parts, as means over micro-batches and ranks."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from qkfuse.errors import InputError, RunError
from qkfuse.nn.probes import LossProbe
from qkfuse.signals.collector import flat
from qkfuse.signals.signal import Measurement, Reading, Report, Signal, Step, Subject
from qkfuse.torch_private import saved_by

_SUMS = ("weight", "loss", "cross_entropy", "z_loss", "head_calls")  # each loss is times its weight


class LossSignal(Signal):
    def __init__(self) -> None:
        self.sums: Tensor | None = None
        self.by_rank: dict[str, list[float]] = {}
        """The latest step's sums."""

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

    def add(self, loss: Tensor, weight: float | Tensor, head_factor: float | Tensor) -> None:
        """`loss` is a `loss_value`."""
        head = loss.new_zeros(3)
        for probe in self.probes.values():
            head += probe.sums.to(loss.device)
            probe.clear()
        calls, parts = head.split([1, 2])
        weight = flat(weight, loss.device)
        # The mean over no tokens may be NaN, and counts for nothing.
        losses = (torch.cat([loss, parts * head_factor]) * weight).where(weight != 0, 0.0)
        row = torch.cat([weight, losses, calls])
        self.sums = row if self.sums is None else self.sums + row

    def join_micro_batches(self, *, average: bool) -> None:
        """Makes them one of weight 1, whose loss is their mean or their sum."""
        assert self.sums is not None
        if average:
            self.sums = self.sums / self.sums[0]
        self.sums[:1].fill_(1)

    def clear(self) -> None:
        self.sums = None
        for probe in self.probes.values():
            probe.clear()

    @property
    def device(self) -> torch.device:
        if self.sums is None:
            raise RunError(
                "This step has no loss: call supervisor.backward(loss) in place of loss.backward()."
            )
        return self.sums.device

    def measure(self, step: Step) -> Iterator[Measurement]:
        assert self.sums is not None
        yield Measurement("sums", self.sums, "sum")
        self.sums = None

    def report(self, step: Step, readings: Mapping[str, Reading], report: Report) -> None:
        self.by_rank = dict(zip(_SUMS, readings["sums"].by_rank.T.tolist(), strict=True))
        names = ("loss", "cross_entropy", "z_loss") if any(self.by_rank["head_calls"]) else ("loss",)
        weight = sum(self.by_rank["weight"]) or 1
        report.scalars |= {name: sum(self.by_rank[name]) / weight for name in names}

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


def loss_value(loss: Tensor) -> Tensor:
    """The loss as a plain [1] tensor with no graph."""
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        shown = f"of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise InputError(f"The loss must be a tensor that holds one number; this one is {shown}.")
    return flat(loss, loss.device)
