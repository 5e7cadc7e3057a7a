"""A step's single numbers: floats where the host has them, and tensors on any other device.

Between two steps the caches are cold, and each small op on a tensor costs tens of microseconds.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import groupby
from operator import add

import torch
from torch import Tensor

from qkfuse.nn.split import is_sharded
from qkfuse.ops.numerics import tally_dtype

Number = float | Tensor
"""A tensor has no dimension and no graph, and is wide enough to add up exactly."""


def number(value: float | Tensor, device: torch.device) -> Number:
    """A copy, which does not wait for the device."""
    return numbers_in(value, device)[0] if isinstance(value, Tensor) else float(value)


def numbers_in(values: Tensor, device: torch.device) -> Sequence[Number]:
    """Of a tensor with one entry or one dimension."""
    whole = values.full_tensor() if is_sharded(values) else values
    if _is_on_host(whole):
        return whole.tolist() if whole.ndim == 1 else [float(whole.item())]
    return whole.detach().to(device, tally_dtype(device), copy=True).flatten().unbind()


def total(numbers: Iterable[Number], of_none: float = 0.0) -> Number:
    return reduce(add, listed) if (listed := list(numbers)) else of_none


def weighted(value: Number, weight: Number) -> Number:
    """With a weight of 0 it is 0, since the mean over no tokens may be NaN."""
    if isinstance(weight, Tensor):
        return (value * weight).where(weight != 0, 0.0)
    return value if weight == 1 else value * weight if weight else 0.0


def are_floats(numbers: Iterable[Number]) -> bool:
    return not any(isinstance(each, Tensor) for each in numbers)


def packed(numbers: Iterable[Number], device: torch.device) -> Tensor:
    """In one tensor, with no wait for the device."""
    pieces = []
    for on_device, run in groupby(numbers, lambda each: isinstance(each, Tensor)):
        if on_device:
            pieces.append(torch.stack([each.to(device) for each in run]))  # type: ignore[union-attr]
        else:
            pieces.append(flat(torch.tensor([*run], dtype=tally_dtype(device), device="cpu"), device))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def as_floats(numbers: Sequence[Number], device: torch.device) -> list[float]:
    """In at most one wait for the device."""
    return list(map(float, numbers)) if are_floats(numbers) else packed(numbers, device).tolist()


def flat(values: Tensor, device: torch.device) -> Tensor:
    """A plain 1-D tensor with no graph, as wide as a `Number`. It does not wait for the device."""
    values = values.detach()
    whole = values.full_tensor() if is_sharded(values) else values
    return whole.flatten().to(device, tally_dtype(device), non_blocking=whole.is_cpu)


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu
