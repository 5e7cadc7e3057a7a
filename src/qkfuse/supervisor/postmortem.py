"""Runs a bad step's batch again, and an earlier one, to find out what went wrong.

It only gathers facts: `qkfuse.rules.incidents` says what they mean. All ranks make the same passes, since a
sharded model's passes hold collectives.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qkfuse.signals import Subject
from qkfuse.signals.calls import Call, losses_in
from qkfuse.signals.labels import MicroBatch, worst_of
from qkfuse.signals.numbers import number
from qkfuse.signals.tensors import named_tensors
from qkfuse.supervisor.buffers import BufferCopies
from qkfuse.supervisor.locate import Locator, broken_rows, first_broken

_MOST_CALLS = 4
_MOST_PIECES = 8


class PostMortem:
    def __init__(
        self, subject: Subject, buffers: BufferCopies, batches: list[MicroBatch], earlier: MicroBatch | None
    ) -> None:
        """`batches` are the step's, and `earlier` is from a sound step shortly before."""
        self.subject, self.buffers, self.ranks = subject, buffers, subject.engine.ranks
        self.batches, self.earlier = batches, earlier
        self.batch = worst_of(batches)
        self.facts: dict[str, Any] = {}

    def examine(self, *, spike: bool, loss_is_finite: bool) -> dict[str, Any]:
        """This rank's facts. The step's gradients are spoilt only if they were not finite anyway."""
        # Only its schedule can run a pipeline's backward pass.
        can_run = spike or not loss_is_finite or not self.subject.engine.is_pipeline
        if can_run and self._on_all(self.batch.calls):
            with self.subject.calls.replaying():
                self.buffers.restore(broken_only=False)  # these are copies, until the replay ends
                if spike:
                    self._find_heavy_rows()
                elif loss_is_finite:
                    self._locate_backward()
                else:
                    self._locate_forward()
                self._try_earlier_batch()
        batch = self.batch
        self.facts |= {"micro_batch": self.batches.index(batch), "batch_loss": batch.recorded_loss()}
        self.facts |= {
            "labels": None if batch.labels is None else int(batch.labels),
            "input_size": _input_size(batch),
        }
        for call in batch.calls[:1]:
            for name, tensor in call.inputs().items():
                if first_broken(tensor, masks_too="mask" not in name) is not None:
                    self.facts |= {"broken_input": name, "rows": broken_rows(tensor, call.rows())}
        return self.facts

    def _on_all(self, calls: list[Call]) -> list[Call]:
        """As many of `calls` as every rank has."""
        return calls[: min(_MOST_CALLS, *self.ranks.gather_objects(len(calls)))]

    def _attempt(self, work: Callable[[], Any]) -> Any:
        """A model that cannot be run again must not end the training."""
        try:
            return work()
        except Exception as error:  # noqa: BLE001
            self.facts["error"] = repr(error)[:200]
            return None

    @torch.no_grad()
    def _locate_forward(self) -> None:
        calls = self._on_all(self.batch.calls)
        for call in calls:
            locator = Locator(self.subject.model, call.rows())
            with locator.following():
                output = self._attempt(call.run)
            if any(self.ranks.gather_objects(bool(locator.found))):
                with locator.following_operations():
                    self._attempt(call.run)
                break
        self._note(locator, self.batch.loss_of(output))

    def _locate_backward(self) -> None:
        """The loss is finite, so nothing says which micro-batch it was: the first few are tried."""
        calls = [(batch, call) for batch in self.batches for call in batch.calls[::-1]]
        tried = self._on_all([call for _, call in calls])
        for batch, call in calls[: len(tried)]:
            locator = Locator(self.subject.model, call.rows())
            with torch.enable_grad(), locator.following():
                output = self._attempt(call.run)
                locator.found = {}  # the loss was finite, so a NaN on the way was masked out again
                loss = batch.loss_of(output)
                target = loss if loss is not None else _stand_in_loss(output)
                self._attempt(partial(self.subject.engine.backward, target))
            if any(self.ranks.gather_objects(bool(locator.found))):
                self.batch = batch
                break
        self._note(locator, loss)
        self.facts["tried_all"] = len(tried) == len(calls)

    def _note(self, locator: Locator, loss: Tensor | None) -> None:
        self.facts |= {**locator.found, "unused_rows": locator.unused_rows, "replayed_loss": _number(loss)}
        self.facts["replayed"] = "error" not in self.facts

    @torch.no_grad()
    def _find_heavy_rows(self) -> None:
        call, criterion = self.batch.calls[-1], self.batch.criterion
        rows, losses = call.rows(), None
        loss = self.batch.loss_of(self._attempt(call.run))
        self.facts |= {"replayed": "error" not in self.facts, "replayed_loss": _number(loss)}
        if criterion is not None and rows and len(criterion.losses) % rows == 0:
            by_row = criterion.losses.reshape(rows, -1)
            losses = (by_row.sum(1) / (by_row != 0).sum(1)).tolist()
        by_pieces = losses is None and call.losses and not self.subject.engine.is_pipeline
        wanted = self.ranks.gather_objects(rows if by_pieces else 0)
        if (pieces := min(_MOST_PIECES, *wanted)) > 1:
            size, losses = math.ceil(rows / pieces), []
            for start in range(0, size * pieces, size):
                rows_of = slice(min(start, rows - 1), start + size)
                piece = losses_in(self._attempt(lambda rows_of=rows_of: call.run(rows_of)))  # type: ignore[misc]
                losses += [float(next(iter(piece.values()), math.nan))] * size
            self.facts.pop("error", None)  # such as BatchNorm's, on one row
        if losses is not None:
            self.facts["row_losses"] = [float(f"{loss:.4g}") for loss in losses[:rows]]

    @torch.no_grad()
    def _try_earlier_batch(self) -> None:
        """The weights have since been trained on it, so sound ones give it no higher a loss than before."""
        earlier = self.earlier
        if not self._on_all([] if earlier is None else earlier.calls) or earlier is None:
            return
        output = self._attempt(earlier.calls[-1].run)
        self.facts |= {
            "earlier_loss": earlier.recorded_loss(),
            "earlier_loss_now": _number(earlier.loss_of(output)),
            "earlier_is_broken": first_broken(output) is not None,
            "earlier_input_size": _input_size(earlier),
        }


def _stand_in_loss(output: Any) -> Tensor:
    """It sends a finite gradient into every output."""
    outputs = [x.float() for _, x in named_tensors(output) if x.requires_grad]
    return sum(((x * torch.rand_like(x)).mean() for x in outputs), torch.zeros((), requires_grad=True))


def _input_size(batch: MicroBatch) -> float | None:
    inputs = batch.calls[0].inputs() if batch.calls else {}
    values = [x for name, x in inputs.items() if x.is_floating_point() and x.numel() and "mask" not in name]
    return max((float(x.abs().max()) for x in values), default=None)


def _number(value: Tensor | None) -> float | None:
    return None if value is None else float(number(value, value.device))
