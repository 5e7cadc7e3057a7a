"""The script's own loss for a step, from the tensors that it called `backward` on.

Under accumulation, a script divides each micro-batch's loss by their number, or weights it by its tokens,
or does neither. The last nodes of the autograd graph show which.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.autograd.graph import Node

from qkfuse.signals.numbers import Number, as_floats, number, total
from qkfuse.torch_private import saved_by

_SCALER = "qkfuse: scaler"
_DEEPEST = 12
_SAME_VALUES = ("Add", "Sub", "Neg", "ToCopy", "Clone", "Alias", "View", "Reshape", "Squeeze", "Unsqueeze")
_NO_REDUCTION, _SUM = 0, 2


@dataclass
class Loss:
    """What one backward pass began with. The tensors are still on the device."""

    value: Number
    """Without the loss scale."""
    device: torch.device
    is_scalar: bool = True
    upstream: Tensor | float = 1.0
    """The gradient that was given to `backward`."""
    factors: list[tuple[Tensor, int]] = field(default_factory=list)
    """The constants that it was multiplied (1) or divided (-1) by, the last one first."""
    terms: Tensor | float = 1.0
    """How many terms were added up before that. It is 1 for a mean."""
    counts_tokens: bool = False
    """Whether it is a cross-entropy that was summed over tokens, or multiplied by their count."""
    opaque: bool = False
    """Whether it comes from compiled code or a custom function, which the graph cannot see into."""


class StepLoss(NamedTuple):
    value: Number
    head_factor: float
    """What the micro-batches' outputs of `HeadLoss` were multiplied by, on their way into `value`."""


def read_loss(outputs: Sequence[object], gradients: Sequence[Tensor], scale: Tensor | None) -> Loss | None:
    """Call it before the backward pass, which frees what the graph has saved. None if there is no loss."""
    pairs = [(x, gradient) for x, gradient in zip(outputs, gradients, strict=True) if isinstance(x, Tensor)]
    scalars = [(x, gradient) for x, gradient in pairs if x.numel() == 1]
    pairs = scalars or [(x, gradient) for x, gradient in pairs if x.ndim <= 2]  # a loss for each example
    if not pairs:
        return None
    first, upstream = pairs[0]
    if len(scalars) == 1:
        loss = Loss(number(first, first.device), first.device, upstream=upstream)
    else:
        parts = [number((x.detach() * gradient).sum(), first.device) for x, gradient in pairs]
        loss = Loss(total(parts), first.device, is_scalar=bool(scalars))
    if scale is not None:
        divisor = number(scale, first.device)  # it reaches 0 if the scaler never stops backing off
        loss.value = loss.value / divisor if isinstance(divisor, Tensor) or divisor else math.nan
    if scalars:
        _follow(first.grad_fn, loss)
    return loss


def mark_scaled(node: Any, scaler: GradScaler) -> None:
    """FSDP1's scaler casts its product, and both nodes are marked then."""
    node.metadata[_SCALER] = scaler
    if _kind(node) == "ToCopy":
        mark_scaled(_source(node), scaler)


def scaler_of(node: Any) -> GradScaler | None:
    """The scaler that made this node's product."""
    return None if node is None else node.metadata.get(_SCALER)


class Accumulation:
    """Joins the losses of a step's micro-batches."""

    def __init__(self) -> None:
        self.divisors: set[int] = set()
        """Those seen so far. An epoch's last step may have fewer micro-batches, and the same divisor."""

    def join(self, losses: Sequence[Loss]) -> StepLoss:
        count, first = len(losses), losses[0]
        if count == 1 and not self.divisors and not first.counts_tokens:
            return StepLoss(first.value, 1.0)
        rows = _on_host(losses)
        multipliers = self._multipliers(losses, rows)
        value = sum(multiplier * row.value for multiplier, row in zip(multipliers, rows, strict=True))
        head = sum(each * math.prod(row.factors) for each, row in zip(multipliers, rows, strict=True)) / count
        return StepLoss(value, head)

    def _multipliers(self, losses: Sequence[Loss], rows: Sequence["_Row"]) -> list[float]:
        count = len(rows)
        # A mean over the micro-batch has a weight of 1. A share of the step's mean has less.
        weights = [math.prod(row.factors) * row.terms for row in rows]
        last_factors = [next((factor for factor in row.factors if factor != 1), 1.0) for row in rows]
        for divisor in (count, *self.divisors):
            if count <= divisor > 1 and all(math.isclose(x * divisor, 1, rel_tol=1e-6) for x in last_factors):
                # A script that divides by the step's tokens multiplies first, to undo Accelerate's division.
                undone = all(any(x > 0 and x % divisor == 0 for x in row.factors) for row in rows)
                if not (undone and min(weights) < 0.999):
                    self.divisors.add(divisor)
                return [divisor / count] * count

        undivided = not any(0 < factor < 1 for row in rows for factor in row.factors)
        if undivided and all(loss.counts_tokens for loss in losses) and sum(weights) > 0:
            return [1 / sum(weights)] * count
        # Accelerate divides by 1 when the Trainer has already divided by the step's tokens.
        if all(loss.opaque and row.factors[:1] == [1] for loss, row in zip(losses, rows, strict=True)):
            return [1.0] * count
        equal = all(math.isclose(weight, weights[0]) for weight in weights)
        shares = sum(weights) < 1.001 if equal else any(0 < weight < 0.999 for weight in weights)
        shares = shares or (0 in weights and sum(weights) < 1.001)
        upstream = sum(row.upstream for row in rows)
        if shares or count == 1 or not upstream:
            return [1.0] * count
        return [row.upstream / upstream for row in rows]


class _Row(NamedTuple):
    value: float
    upstream: float
    terms: float
    factors: list[float]


def _on_host(losses: Sequence[Loss]) -> list[_Row]:
    """In one wait for the device, just before the step's own."""
    device = losses[0].device
    parts = [
        x for loss in losses for x in (loss.value, loss.upstream, loss.terms, *(x for x, _ in loss.factors))
    ]
    numbers = iter(as_floats([number(x, device) for x in parts], device))
    rows = []
    for loss in losses:
        value, upstream, terms = next(numbers), next(numbers), next(numbers)
        powers = [power for _, power in loss.factors]
        constants = [next(numbers) for _ in powers]
        factors = [x**power if x else 0.0 for x, power in zip(constants, powers, strict=True)]
        rows.append(_Row(value, upstream, terms, factors))
    return rows


def _follow(node: Node | None, loss: Loss) -> None:
    """Goes back from the loss, past constant factors and added terms, to the reduction that made it."""
    by_count = False
    for _ in range(_DEEPEST):
        if node is None:
            return
        kind = _kind(node)
        if kind in ("Mul", "Div") and scaler_of(node) is None:
            constant = _constant(node)
            if constant is None or constant.numel() != 1:
                return
            if _is_symmetric_mean(node, constant):
                return
            loss.factors.append((constant, 1 if kind == "Mul" else -1))
            by_count = by_count or (kind == "Mul" and _is_count(constant))
        elif kind != "Mul" and kind not in _SAME_VALUES:
            break
        node = _source(node)
    else:
        return
    loss.opaque = not node.name()[-1].isdigit()  # torch's own are numbered, as in MeanBackward0
    if kind.startswith("NllLoss"):
        summed = saved_by(node, "reduction") == _SUM
        if summed and (tokens := saved_by(node, "total_weight")) is not None:
            loss.terms = tokens.detach()
        loss.counts_tokens = summed or by_count
    elif kind == "Sum":
        loss.terms = _terms_of_sum(node)


def _is_symmetric_mean(node: Node, constant: Tensor) -> bool:
    """Half the sum of two like cross-entropies, as in CLIP. That 2 is no count of micro-batches."""
    total = _source(node)
    if total is None or _kind(total) != "Add" or not constant.is_cpu:
        return False
    terms = [term for term, _ in total.next_functions if term is not None and _kind(term) == "NllLoss"]
    shapes = [getattr(saved_by(term, "self"), "shape", None) for term in terms]
    is_half = float(constant) == (0.5 if _kind(node) == "Mul" else 2)
    return is_half and len(terms) == 2 and shapes[0] == shapes[1]


def _terms_of_sum(node: Node) -> Tensor | float:
    """Those that a mask or an ignored label leaves out do not count."""
    source = _source(node)
    while source is not None and _kind(source) in _SAME_VALUES:
        source = _source(source)
    size = math.prod(saved_by(node, "self_sym_sizes"))
    if source is not None and _kind(source) == "Mul" and (mask := _constant(source)) is not None:
        return mask.count_nonzero() * (size // max(mask.numel(), 1))
    if source is not None and _kind(source).startswith("NllLoss"):
        labels = saved_by(source, "target")
        if labels is not None and saved_by(source, "reduction") == _NO_REDUCTION:
            return (labels != saved_by(source, "ignore_index")).sum()
    return size


def _kind(node: Node) -> str:
    return node.name().partition("Backward")[0]


def _source(node: Node) -> Node | None:
    return next((source for source, _ in node.next_functions if source is not None), None)


def _constant(node: Node) -> Tensor | None:
    """The side of a product, or the divisor, that takes no gradient."""
    sources = [source for source, _ in node.next_functions]
    if len(sources) == 1 or sources[1] is None:
        constant = saved_by(node, "other")
    else:
        constant = saved_by(node, "self") if sources[0] is None and _kind(node) == "Mul" else None
    return constant if isinstance(constant, Tensor | None) else torch.tensor(float(constant), device="cpu")


def _is_count(constant: Tensor) -> bool:
    """Whether it is a tensor of whole numbers. A Python number is saved as one too, but promotes no dtype."""
    return torch.result_type(constant, torch.empty((), dtype=torch.int8, device="cpu")) == torch.int64
