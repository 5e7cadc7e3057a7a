"""How many labels count in a step, and the parts of its loss that the model or the script computes."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qkfuse.signals.calls import Call, losses_in
from qkfuse.signals.collector import NumberSignal
from qkfuse.signals.criterion import Criterion, find_criteria
from qkfuse.signals.numbers import Number, number, total
from qkfuse.signals.signal import Reading, Report, Step

_LABEL_NAMES = ("shift_labels", "labels", "label", "targets", "target")
_PARTS = ("part 1", "part 2", "part 3")  # every rank must send as many numbers, whatever its model returned


@dataclass(eq=False)
class MicroBatch:
    loss: Number
    calls: list[Call]
    criterion: Criterion | None
    labels: Number | None

    def loss_of(self, output: object) -> Tensor | None:
        """Its loss for another output of its last call. None if that takes code which cannot be run again."""
        criterion = self._outside_criterion()
        loss = None if criterion is None else criterion.of(output)
        return loss if loss is not None else self._own_loss(losses_in(output))

    def recorded_loss(self) -> float | None:
        """What `loss_of` would have given in the training pass."""
        criterion, own = self._outside_criterion(), self.calls[-1].losses if self.calls else {}
        loss = self._own_loss(own) if criterion is None else criterion.mean()
        return None if loss is None else float(number(loss, loss.device))

    def _own_loss(self, losses: Mapping[str, Tensor]) -> Tensor | None:
        """The Trainer's is a share of the step's, by labels. Only a mean compares with another batch's."""
        loss = next(iter(losses.values()), None)
        in_step = self.calls[-1].kwargs.get("num_items_in_batch") if self.calls else None
        if loss is None or in_step is None or self.labels is None:
            return loss
        return loss * float(in_step) / max(float(self.labels), 1)

    def _outside_criterion(self) -> Criterion | None:
        """It goes before a number that the model returns under no name, which may be a side term."""
        return None if self.calls and "loss" in self.calls[-1].losses else self.criterion


def worst_of(batches: list[MicroBatch]) -> MicroBatch:
    return max(batches, key=lambda batch: loss if math.isfinite(loss := float(batch.loss)) else math.inf)


class LabelSignal(NumberSignal):
    def __init__(self) -> None:
        self.micro_batches: list[MicroBatch] = []
        self.parts: list[str] = []
        self._announced = False

    def begin(self, step: Step) -> None:
        self.micro_batches, self._announced = [], False

    def before_backward(self, loss: Tensor) -> None:
        mean = loss if loss.numel() == 1 else loss.detach().float().mean()
        self._add(number(mean, loss.device), find_criteria(loss), loss.device)
        self._announced = True

    def after_backward(self, loss: Number, labels: float | Tensor | None, device: torch.device) -> None:
        if not self._announced:
            self._add(loss, [], device)
        self._announced = False
        if labels is not None:
            self.micro_batches[-1].labels = number(labels, device)

    def _add(self, loss: Number, criteria: list[Criterion], device: torch.device) -> None:
        self._device = device
        recorded = self.subject.calls
        calls = [call for call in recorded.of_step if call.micro_batch == recorded.micro_batch]
        calls = [call for call in calls if call.training] or calls  # not an evaluation that came before
        recorded.micro_batch += 1
        for earlier in self.micro_batches[-1:]:  # hold no more inputs than `Calls` does
            earlier.calls = [call for call in earlier.calls if call in recorded.of_step]
        count = _count_labels(calls, criteria)
        labels = None if count is None else number(count, device)
        self.micro_batches.append(MicroBatch(loss, calls, criteria[0] if criteria else None, labels))

    def numbers(self) -> dict[str, Number]:
        """Each is NaN if no micro-batch has it."""
        batches = self.micro_batches
        returned = [call.losses for batch in batches for call in batch.calls]
        others = dict.fromkeys(name for losses in returned for name in list(losses)[1:])
        self.parts = list(others)[: len(_PARTS)]
        criteria = [each for batch in batches if (each := batch.criterion) is not None and each.classes]
        sums = {
            "labels": total((batch.labels for batch in batches if batch.labels is not None), math.nan),
            "cross_entropy": self._sum(criterion.losses.sum() for criterion in criteria),
            "counted": self._sum(criterion.count for criterion in criteria),
            **dict.fromkeys(_PARTS, math.nan),
        }
        for place, name in zip(_PARTS, self.parts, strict=False):
            sums[place] = self._sum(losses[name] for losses in returned if name in losses) / len(batches)
        return sums

    def _sum(self, values: Iterable[Tensor]) -> Number:
        return total((number(value, self._device) for value in values), math.nan)

    def report(self, step: Step, readings: Mapping[str, Reading], report: Report) -> None:
        labels, cross_entropy, counted, *parts = map(sum, self.by_rank.values())
        if math.isfinite(labels):
            sharers = max((layer.split.ranks for layer in self.subject.attentions.values()), default=1)
            report.scalars["labels"] = labels / sharers  # under tensor parallel, ranks share each batch
        if counted > 0 and "cross_entropy" not in report.scalars:
            report.scalars["loss/cross_entropy"] = cross_entropy / counted
        ranks = len(self.by_rank["labels"])
        report.scalars |= {f"loss/{name}": x / ranks for name, x in zip(self.parts, parts, strict=False)}


def _count_labels(calls: list[Call], criteria: list[Criterion]) -> Tensor | None:
    counts = [criterion.count for criterion in criteria if criterion.classes]
    if counts:  # one head with no label is enough to make the whole loss NaN
        return counts[0] if len(counts) == 1 else counts[0] * torch.stack(counts).all()
    for call in calls:
        inputs = {name.rpartition(".")[2]: tensor for name, tensor in call.inputs().items()}
        for name in _LABEL_NAMES:
            if name in inputs and not inputs[name].is_floating_point():
                return (inputs[name] >= 0).sum()
    return None
