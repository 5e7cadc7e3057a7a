"""The norm and the scaling of gradients, sharded or not."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qkfuse.nn.split import is_sharded
from qkfuse.ops.numerics import wide_dtype

_GRADIENT = attrgetter("grad")
_KIND = attrgetter("dtype", "device", "layout")

GradientPiece = tuple[int, Tensor, int]
"""The place of a gradient, this rank's piece of it, and into how many pieces it is split."""


def parameters_of(optimizers: Sequence[Optimizer]) -> Iterator[Tensor]:
    return chain.from_iterable(group["params"] for each in optimizers for group in each.param_groups)


def gradients_of(parameters: Iterable[Tensor]) -> list[Any]:
    """With None for a parameter that has none. A step reads them several times, so Python does not loop."""
    return list(map(_GRADIENT, parameters))


def joined(pieces: Sequence[Tensor], device: torch.device, join: Callable[..., Tensor] = torch.cat) -> Tensor:
    """Many small tensors as one in fp32. They are moved one by one only if they lie on several devices."""
    if len(set(map(_KIND, pieces))) > 1:
        pieces = [piece.to(device, torch.float32) for piece in pieces]
    return join(pieces).to(device, torch.float32)


@torch.no_grad()
def gradient_norms(parameters: Sequence[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    """This rank's part of the whole norm and of each parameter's, with no collective.

    A norm is the root mean square of the ranks' parts. Every rank has all of a plain gradient, and
    one that is split n ways counts √n times.
    """
    gradients = gradients_of(parameters)
    if set(map(type, gradients)) == {Tensor} and len(kinds := set(map(_KIND, gradients))) == 1:
        dtype, _, layout = kinds.pop()
        if layout == torch.strided and not dtype.is_complex:  # the usual case, with no loop in Python
            norms = torch.stack(torch._foreach_norm(gradients, 2, dtype=wide_dtype(dtype))).to(device)
            return torch.linalg.vector_norm(norms), norms
    return piece_norms(_local_gradients(parameters), len(parameters), device)


@torch.no_grad()
def piece_norms(pieces: Iterable[GradientPiece], count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """`gradient_norms`, from the pieces of `count` gradients."""
    batches: dict[tuple[Any, ...], dict[int, Tensor]] = defaultdict(dict)
    for index, local, ways in pieces:
        if local.numel():
            batches[ways, local.device, local.dtype][index] = local
    parts = []
    for (ways, _, dtype), gradients in batches.items():
        norms = torch.stack(torch._foreach_norm(list(gradients.values()), 2, dtype=wide_dtype(dtype))).to(
            device
        )
        parts.append(norms if ways == 1 else norms * math.sqrt(ways))
    found = torch.cat(parts) if parts else torch.zeros(0, device=device)
    if len(batches) == 1 and len(found) == count:
        return torch.linalg.vector_norm(found), found
    places = torch.tensor(
        [index for each in batches.values() for index in each], dtype=torch.int64, device="cpu"
    )
    by_tensor = found.new_zeros(count).index_copy_(0, places.to(device, non_blocking=True), found)
    return torch.linalg.vector_norm(found), by_tensor


@torch.no_grad()
def scale_gradients(parameters: Iterable[Tensor], factor: float) -> None:
    if gradients := [local for _, local, _ in _local_gradients(parameters, merge_sparse=False)]:
        torch._foreach_mul_(gradients, factor)


def _local_gradients(parameters: Iterable[Any], merge_sparse: bool = True) -> Iterator[GradientPiece]:
    for index, parameter in enumerate(parameters):
        grad = parameter.grad
        if grad is None:
            continue
        if is_sharded(grad):
            if any(placement.is_partial() for placement in grad.placements):
                grad = parameter.grad = grad.redistribute(placements=parameter.placements)
            splits = zip(grad.device_mesh.shape, grad.placements, strict=True)
            yield index, grad.to_local(), math.prod(size for size, how in splits if not how.is_replicate())
        elif grad.is_sparse:
            yield index, grad.coalesce().values() if merge_sparse else grad._values(), 1
        else:
            yield index, torch.view_as_real(grad) if grad.is_complex() else grad, 1
