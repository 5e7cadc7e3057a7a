"""The row step of the loss on the CPU.

In bf16 the products are so fast that the passes over the logits weigh as much. The usual settings therefore
have a shorter route, which leaves each row's factor to `grad_scale`, as the Triton kernel does.
"""

import torch
from torch import Tensor

from qkfuse.ops.linear_cross_entropy import stock
from qkfuse.ops.linear_cross_entropy.settings import Rows, Settings
from qkfuse.ops.numerics import LOG2_E

_LARGEST_CAP = 30.0  # up to it no exponential overflows, so no row needs its peak
_BLOCK = 1 << 19


def score_rows(
    logits: Tensor, vocabulary: int, rows: Rows, settings: Settings, grad: bool, raw: bool
) -> None:
    scale, cap = settings.logit_scale, settings.softcap
    is_usual = not (settings.center or settings.label_smoothing) and (cap or 0) <= _LARGEST_CAP
    if logits.dtype != torch.bfloat16 or not is_usual:
        return stock.score_rows(logits, vocabulary, rows, settings, grad, raw)
    # Not `gather` and `scatter_`, which would widen all the logits.
    label = torch.arange(len(logits), device="cpu")[:, None], rows.labels.clamp(min=0)[:, None]
    at_label = logits[label].float()
    if raw and cap is not None:
        rows.raw_log_z.copy_(stock.raw_log_z(logits, scale))
    peak = logits.amax(-1, keepdim=True).float() if cap is None else torch.zeros_like(at_label)
    total = torch.empty_like(rows.log_z)
    step = max(_BLOCK // vocabulary, 2)
    buffers = total.new_empty(2, min(step, len(logits)), vocabulary)
    for block, peaks, totals in zip(logits.split(step), peak.split(step), total.split(step), strict=True):
        values, weights = buffers[:, : len(block)]
        weights = _exponents(values.copy_(block), peaks, settings, weights).exp2_()
        torch.sum(weights, -1, out=totals)
        if grad:
            block.copy_(_through_cap(weights, values, cap))

    exponent = _exponents(at_label, peak, settings, torch.empty_like(at_label))
    log_total = total.log()
    torch.add(log_total, peak[:, 0], alpha=scale, out=rows.log_z)
    torch.sub(log_total, exponent[:, 0], alpha=1 / LOG2_E, out=rows.cross_entropy)
    if raw and cap is None:
        rows.raw_log_z.copy_(rows.log_z)
    if grad:
        pull = rows.loss_weight * scale
        push = pull * (1 + 2 * settings.z_loss_weight * rows.log_z) + rows.log_z_weight * scale
        push = push.where(push != 0, pull * 1e-10)
        own = exponent.exp2_().sub_((pull / push.where(push != 0, 1) * total)[:, None])
        logits[label] = _through_cap(own, at_label, cap).to(logits.dtype)
        torch.div(push * (1 if cap is None else 4), total, out=rows.grad_scale)


def _exponents(logits: Tensor, peak: Tensor, settings: Settings, out: Tensor) -> Tensor:
    """Log2 of the unnormalised softmax. A cap leaves `logits` as s, where its tanh is 2s - 1."""
    scale, cap = settings.logit_scale, settings.softcap
    if cap is None:
        return logits.sub_(peak).mul_(scale * LOG2_E)
    logits.mul_(2 * scale / cap).sigmoid_()
    return torch.add(logits.new_full((), -cap * LOG2_E), logits, alpha=2 * cap * LOG2_E, out=out)


def _through_cap(grad: Tensor, sigmoid: Tensor, cap: float | None) -> Tensor:
    """In place. With a cap it is a quarter of the gradient."""
    return grad if cap is None else torch.ops.aten.sigmoid_backward(grad, sigmoid, grad_input=grad)
