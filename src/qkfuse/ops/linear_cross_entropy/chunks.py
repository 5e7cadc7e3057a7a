"""The loop over chunks of tokens that every back end shares.

A chunk's logits are built, turned into their own gradient by the back end, and multiplied out at
once, so the loss and its gradients take three matrix products and one chunk of memory.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qkfuse.ops.devices import has_wide_products
from qkfuse.ops.linear_cross_entropy.settings import Rows, Settings
from qkfuse.ops.numerics import wide_dtype
from qkfuse.ops.products import product

_ALIGNMENT = 64  # cuBLAS is several times slower on rows that are not aligned
_FP16_PEAK = 256.0


class Gradients(NamedTuple):
    """In the wide dtype. One that is not needed is empty."""

    hidden: Tensor
    """Still to be multiplied by each token's `grad_scale`."""
    weight: Tensor
    bias: Tensor
    logits: Tensor
    """In place of `weight` where one chunk holds every token: see `allocate`."""


def allocate(
    hidden: Tensor, weight: Tensor, needs: list[bool], dtype: torch.dtype, settings: Settings
) -> Gradients:
    """With a single chunk, the weight's product waits for the backward pass.

    The upstream gradient is known by then, which saves a wide copy of the weight and a pass over it.
    """
    (tokens, width), vocabulary = hidden.shape, _padded_vocabulary(weight)
    one_chunk = tokens <= _chunk_rows(weight, dtype)
    waits = needs[1] and one_chunk and not settings.center and dtype != torch.float16
    wide = wide_dtype(dtype)
    return Gradients(
        hidden.new_empty(hidden.shape if needs[0] else 0, dtype=wide),
        hidden.new_empty((vocabulary, width) if needs[1] and not waits else 0, dtype=wide),
        hidden.new_empty(weight.shape[0] if needs[2] else 0, dtype=wide),
        hidden.new_empty((tokens, vocabulary) if waits else 0, dtype=dtype),
    )


def _padded_vocabulary(weight: Tensor) -> int:
    rows = weight.shape[0]
    return rows + -rows % _ALIGNMENT if weight.is_cuda and rows % 16 else rows


def _chunk_rows(weight: Tensor, dtype: torch.dtype) -> int:
    # Each chunk reads and writes the whole weight gradient, which enough rows pay for.
    vocabulary, width = weight.shape
    if weight.is_cpu:
        return max((1 << 24) // vocabulary, min(width, 512)) * (2 if dtype == torch.bfloat16 else 1)
    return max((1 << 29) // vocabulary, 8192)


def sweep(
    inputs: tuple[Tensor, Tensor, Tensor | None],
    labels: Tensor,
    row_weights: tuple[Tensor, Tensor],
    dtype: torch.dtype,
    settings: Settings,
    score_rows: Callable[..., None],
    grads: Gradients,
    raw: bool,
) -> tuple[Tensor, Tensor]:
    """Fills `grads`, for the objective in `Rows`, up to a factor.

    Returns that factor, and [4, tokens]: cross-entropy, log Z, raw log Z and `grad_scale`.
    """
    hidden, weight, bias = inputs
    tokens, vocabulary, wide = len(hidden), len(weight), wide_dtype(dtype)
    if dtype == torch.float16 and not has_wide_products(dtype, hidden.device):
        dtype = wide  # only CUDA can sum fp16 products into fp32
    hidden, weight = hidden.to(dtype), weight.to(dtype)

    factor = hidden.new_ones((), dtype=wide)
    if dtype == torch.float16:
        # No loss scale is known yet, and small probabilities would be flushed to zero.
        largest = (row_weights[0].abs() + row_weights[1].abs()).max() * settings.logit_scale
        factor = torch.exp2(largest.clamp(min=1e-30).log2().ceil()) / _FP16_PEAK
        row_weights = (row_weights[0] / factor, row_weights[1] / factor)
    outputs = hidden.new_zeros(6, tokens, dtype=wide)
    rows = Rows(labels, outputs[5], *row_weights, *outputs[:5])
    rows.grad_scale.fill_(1)
    if settings.center:
        mean_row = weight.mean(0, dtype=wide)
        torch.mv(hidden.to(wide), mean_row, out=rows.mean_logit)
        if bias is not None:
            rows.mean_logit.add_(bias.mean(dtype=wide))

    if padding := _padded_vocabulary(weight) - vocabulary:
        weight = torch.cat([weight, weight.new_zeros(padding, weight.shape[1])])
    if bias is not None:
        bias = F.pad(bias.to(dtype), (0, padding))
    needs_hidden, needs_weight, needs_bias, waits = needs = [grad.numel() > 0 for grad in grads]
    grads.bias.zero_()
    chunks = -(-tokens // _chunk_rows(inputs[1], dtype))
    step = -(-tokens // (chunks * 16)) * 16
    buffer = grads.logits if waits else hidden.new_empty(min(step, tokens), len(weight))
    for start in range(0, tokens, step):
        part = slice(start, start + step)
        chunk, scale = hidden[part], rows.grad_scale[part]
        logits = buffer[: len(chunk)]
        if bias is None:
            product(chunk, weight.T, logits)
        else:
            torch.addmm(bias, chunk, weight.T, out=logits)
        score_rows(logits, vocabulary, rows.part(part), settings, any(needs), raw)
        if needs_hidden:
            product(logits, weight, grads.hidden[part])
        if needs_weight:
            product(logits.T, scaled(chunk, scale[:, None], dtype), grads.weight, accumulate=start > 0)
        if needs_bias:
            product(scale[None].to(dtype), logits[:, :vocabulary], grads.bias[None], accumulate=True)

    if settings.center:
        grad_sum = rows.grad_sum * rows.grad_scale / vocabulary
        if needs_hidden:
            grads.hidden.addr_(rows.grad_sum, mean_row, alpha=-1)
        if needs_weight:
            grads.weight.sub_(grad_sum @ hidden.to(wide))
        if needs_bias:
            grads.bias.sub_(grad_sum.sum())
    return factor, outputs[:4]


def scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    if type(x) is Tensor:  # not being traced: one pass, and no wide copy
        return torch.mul(x, factor, out=x.new_empty(x.shape, dtype=dtype))
    return (x * factor).to(dtype)
