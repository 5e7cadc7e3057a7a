"""Reads a loss's labels out of its autograd graph, wherever the script computed it."""

from collections import deque
from ctypes import c_int64
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from qkfuse.signals.tensors import named_tensors
from qkfuse.torch_private import saved_by

_MOST_NODES = 24  # a criterion is a few scalings and sums away from the loss


@dataclass(eq=False)
class Criterion:
    """A cross-entropy or a squared error, with its target."""

    target: Tensor
    classes: int | None
    """None for a squared error."""
    ignore_index: int
    losses: Tensor
    """At each label, or in each row of a squared error, as the training pass had them."""
    count: Tensor
    """How many of those count."""

    def mean(self) -> Tensor:
        return self.losses.sum() / self.count

    def of(self, output: Any) -> Tensor | None:
        """The mean for another output of the model. None if no part of it fits the target."""
        for _, x in named_tensors(output):
            if self.classes is None:
                if x.shape == self.target.shape:
                    return F.mse_loss(x.float(), self.target.float())
                continue
            # Classes last, with or without the last position, which has no label; or classes second.
            views = [x, x[:, :-1], x[:, -1], x.movedim(1, -1)] if x.ndim > 2 else [x] * (x.ndim == 2)
            for logits in views:
                if logits.shape[-1] == self.classes and logits.shape[:-1].numel() == self.target.numel():
                    logits = logits.flatten(0, -2).float()
                    return F.cross_entropy(logits, self.target.flatten(), ignore_index=self.ignore_index)
        return None


def find_criteria(loss: Tensor) -> list[Criterion]:
    """Before the backward pass, which frees what this reads. The one with the most entries comes first."""
    criteria, waiting = [], deque([loss.grad_fn])
    for _ in range(_MOST_NODES):
        if not waiting or (node := waiting.popleft()) is None:
            continue
        if not node.name().startswith(("NllLoss", "MseLoss")):
            waiting.extend(source for source, _ in node.next_functions if source is not None)
            continue
        output, target = saved_by(node, "self"), saved_by(node, "target")
        if type(output) is not Tensor or type(target) is not Tensor or not output.ndim or not output.numel():
            continue
        output, target = output.detach(), target.detach()
        if node.name().startswith("MseLoss"):
            losses = (output - target).float().square().reshape(len(output), -1).mean(1)
            criteria.append(Criterion(target, None, 0, losses, losses.new_full((), losses.numel())))
        elif output.ndim > 1:
            ignored = c_int64(saved_by(node, "ignore_index")).value  # torch gives it unsigned
            losses = F.nll_loss(output, target, ignore_index=ignored, reduction="none").float()
            criteria.append(
                Criterion(target, output.shape[1], ignored, losses, _count(node, target, ignored))
            )
    return sorted(criteria, key=lambda criterion: -criterion.target.numel())


def _count(node: Node, target: Tensor, ignored: int) -> Tensor:
    """torch has counted the labels already, unless it weighted them, reduced nothing or rounded the count."""
    counted = saved_by(node, "total_weight") if saved_by(node, "reduction") else None
    if counted is not None and counted.itemsize >= 4 and saved_by(node, "weight") is None:
        return counted.detach()
    return (target != ignored).sum()
