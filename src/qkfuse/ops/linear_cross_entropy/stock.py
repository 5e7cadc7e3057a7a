"""The row step of the loss in stock torch ops, on any device."""

import torch
from torch import Tensor

from qkfuse.ops.linear_cross_entropy.settings import Rows, Settings
from qkfuse.ops.numerics import LOG2_E, logit_rows, tanh_of_half_, through_tanh, widen


def score_rows(
    logits: Tensor, vocabulary: int, rows: Rows, settings: Settings, grad: bool, raw: bool
) -> None:
    """Fills the outputs in `rows` and, if `grad`, overwrites the logits with their gradient."""
    step = logit_rows(logits)
    buffers = rows.log_z.new_empty(2, min(step, len(logits)), vocabulary)
    for start in range(0, len(logits), step):
        block = logits[start : start + step, :vocabulary]
        values, weights = buffers[:, : len(block)]
        values = block if block.dtype == values.dtype else values.copy_(block)
        _score_block(
            values, weights, rows.part(slice(start, start + step)), settings, grad, raw, logits.dtype
        )
        if grad and values is not block:
            block.copy_(values)


def raw_log_z(logits: Tensor, scale: float) -> Tensor:
    blocks = (widen(block) for block in logits.split(logit_rows(logits)))
    return torch.cat([torch.add(*_log_sum_exp(x, scale, torch.empty_like(x))[:2]) for x in blocks])


def _log_sum_exp(values: Tensor, factor: float, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of `factor · values`, in two parts. Leaves the unnormalised softmax in `weights`; returns its sum."""
    peak = values.amax(-1)
    if not values.is_cpu:  # one kernel in place of four; the CPU's softmax is slower than those
        torch.softmax(values if factor == 1 else values * factor, -1, out=weights)
        return peak * factor, weights.amax(-1).log_().neg_(), torch.ones_like(peak)
    total = torch.sub(values, peak[:, None], out=weights).mul_(factor * LOG2_E).exp2_().sum(-1)
    return peak * factor, total.log(), total


def _score_block(
    values: Tensor, weights: Tensor, rows: Rows, settings: Settings, grad: bool, raw: bool, dtype: torch.dtype
) -> None:
    scale, cap, smoothing = settings.logit_scale, settings.softcap, settings.label_smoothing
    if raw and cap is not None:
        torch.add(*_log_sum_exp(values, scale, weights)[:2], out=rows.raw_log_z)
    if settings.center:
        values.sub_(rows.mean_logit[:, None])
    if cap is not None:
        tanh_of_half_(values.mul_(2 * scale / cap), weights, cap, dtype)
    to_logit = cap or scale
    peak, log_total, total = _log_sum_exp(values, to_logit, weights)
    torch.add(peak, log_total, out=rows.log_z)
    if raw and cap is None:
        torch.add(rows.log_z, rows.mean_logit, alpha=scale, out=rows.raw_log_z)

    label = rows.labels.clamp(min=0)[:, None]
    target = values.gather(1, label).squeeze(1)
    if smoothing:
        target.lerp_(values.mean(-1), smoothing)
    torch.add(peak - target * to_logit, log_total, out=rows.cross_entropy)
    if not grad:
        return

    pull = rows.loss_weight * scale
    push = pull * (1 + 2 * settings.z_loss_weight * rows.log_z) + rows.log_z_weight * scale
    # The last full pass writes the gradient over the logits.
    dlogits = torch.mul(weights, (push / total)[:, None], out=values if cap is None else weights)
    if smoothing:
        dlogits.sub_(pull[:, None] * (smoothing / values.shape[1]))
    dlogits.scatter_add_(1, label, pull[:, None] * (smoothing - 1))
    if cap is not None:
        through_tanh(dlogits, values, out=values)
    if settings.center:
        torch.sum(values, -1, out=rows.grad_sum)
