"""How many labels count in a step, and the parts of its loss that the model or the script computes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qkfuse.signals.calls import Call, losses_in
from qkfuse.signals.collector import flat
from qkfuse.signals.criterion import Criterion, find_criteria
from qkfuse.signals.signal import Measurement, Reading, Report, Signal, Step

_LABEL_NAMES = ("shift_labels", "labels", "label", "targets", "target")
_MOST_PARTS = 3  # every rank must send as many numbers, whatever its model returned


@dataclass(eq=False)
class MicroBatch:
    loss: Tensor
    calls: list[Call]
    criterion: Criterion | None
    labels: Tensor | None

    def loss_of(self, output: object) -> Tensor | None:
        """Its loss for another output of its last call. None if that takes code which cannot be run again."""
        criterion = self._outside_criterion()
        loss = None if criterion is None else criterion.of(output)
        return loss if loss is not None else self._own_loss(losses_in(output))

    def recorded_loss(self) -> float | None:
        """What `loss_of` would have given in the training pass."""
        criterion, own = self._outside_criterion(), self.calls[-1].losses if self.calls else {}
        loss = self._own_loss(own) if criterion is None else criterion.mean()
        return None if loss is None else float(flat(loss, loss.device))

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
    losses = torch.cat([batch.loss for batch in batches])
    return batches[int(losses.nan_to_num(math.inf, math.inf, math.inf).argmax())]


class LabelSignal(Signal):
    def __init__(self) -> None:
        self.micro_batches: list[MicroBatch] = []
        self.parts: list[str] = []
        self._announced = False

    def begin(self, step: Step) -> None:
        self.micro_batches, self._announced = [], False

    def before_backward(self, loss: Tensor) -> None:
        self._add(flat(loss, loss.device).mean(0, keepdim=True), find_criteria(loss))
        self._announced = True

    def after_backward(self, loss: Tensor, labels: float | Tensor | None) -> None:
        if not self._announced:
            self._add(loss, [])
        self._announced = False
        if labels is not None:
            self.micro_batches[-1].labels = flat(labels, loss.device)[0]

    def _add(self, loss: Tensor, criteria: list[Criterion]) -> None:
        recorded = self.subject.calls
        calls = [call for call in recorded.of_step if call.micro_batch == recorded.micro_batch]
        calls = [call for call in calls if call.training] or calls  # not an evaluation that came before
        recorded.micro_batch += 1
        for earlier in self.micro_batches[-1:]:  # hold no more inputs than `Calls` does
            earlier.calls = [call for call in earlier.calls if call in recorded.of_step]
        labels = _count_labels(calls, criteria)
        self.micro_batches.append(MicroBatch(loss, calls, criteria[0] if criteria else None, labels))

    def measure(self, step: Step) -> Iterator[Measurement]:
        like, batches = self.micro_batches[0].loss, self.micro_batches
        returned = [call.losses for batch in batches for call in batch.calls]
        others = dict.fromkeys(name for losses in returned for name in list(losses)[1:])
        self.parts = list(others)[:_MOST_PARTS]
        criteria = [batch.criterion for batch in batches if batch.criterion is not None]
        columns = [
            [batch.labels for batch in batches if batch.labels is not None],
            [criterion.losses.sum() for criterion in criteria if criterion.classes],
            [criterion.count for criterion in criteria if criterion.classes],
            *([losses[name] / len(batches) for losses in returned if name in losses] for name in self.parts),
        ]
        sums = like.new_full((3 + _MOST_PARTS,), math.nan)
        for index, column in enumerate(columns):
            if column:
                sums[index] = (
                    column[0] if len(column) == 1 else torch.cat([flat(x, like.device) for x in column]).sum()
                )
        yield Measurement("sums", sums, "sum")

    def report(self, step: Step, readings: Mapping[str, Reading], report: Report) -> None:
        labels, cross_entropy, counted, *parts = readings["sums"].values.tolist()
        if math.isfinite(labels):
            sharers = max((layer.split.ranks for layer in self.subject.attentions.values()), default=1)
            report.scalars["labels"] = (
                labels / sharers
            )  # under tensor parallel, several ranks have each batch
        if counted > 0 and "cross_entropy" not in report.scalars:
            report.scalars["loss/cross_entropy"] = cross_entropy / counted
        ranks = len(readings["sums"].by_rank)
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
