"""The chunked loss as `torch.library` ops, which compile sees as opaque calls.

The gradients of the total are computed with it, in the forward pass. A gradient that arrives through
the per-token outputs is not known by then, and costs a second sweep.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qkfuse.ops.backends import load_backend
from qkfuse.ops.detail import Detail, read_switch
from qkfuse.ops.linear_cross_entropy.chunks import Gradients, allocate, scaled, sweep
from qkfuse.ops.linear_cross_entropy.settings import Settings
from qkfuse.ops.numerics import no_autocast, wide_dtype
from qkfuse.ops.products import new_product


@torch.library.custom_op(
    "qkfuse::linear_cross_entropy",
    mutates_args=(),
    schema="(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor loss_weight, "
    "Tensor log_z_weight, Tensor? switch, bool[] needs, ScalarType dtype, str backend, float logit_scale, "
    "bool center, float? softcap, float z_loss_weight, float label_smoothing)"
    f" -> ({', '.join(['Tensor'] * 10)})",
)
def linear_cross_entropy(*args: Any) -> tuple[Tensor, ...]:
    """The weighted total; what `sweep` gives for each token; its factor; the `Gradients`."""
    hidden, weight, bias, labels, loss_weight, log_z_weight, switch, needs, dtype, backend, *rest = args
    settings = Settings(*rest)
    grads = allocate(hidden, weight, needs, dtype, settings)
    counted = labels >= 0
    # Ignored tokens are skipped where finding them does not stall a device.
    skip = hidden.is_cpu and not grads.logits.numel() and 0 < int(counted.sum()) < len(labels)
    kept = counted if skip else slice(None)
    kept_grads = grads._replace(hidden=grads.hidden[kept]) if needs[0] else grads
    with no_autocast(hidden):
        factor, outputs = sweep(
            (hidden[kept], weight, bias),
            labels[kept],
            (loss_weight.where(counted, 0)[kept], log_z_weight.where(counted, 0)[kept]),
            dtype,
            settings,
            load_backend("linear_cross_entropy", backend).score_rows,
            kept_grads,
            Detail.LOGITS in read_switch(switch, hidden),
        )
    if skip:
        outputs = outputs.new_zeros(4, len(labels)).masked_scatter_(counted, outputs)
        if needs[0]:
            grads.hidden.zero_()[kept] = kept_grads.hidden
    cross_entropy, log_z, *others = (values.where(counted, 0) for values in outputs)
    total = (cross_entropy.addcmul(log_z, log_z, value=settings.z_loss_weight) * loss_weight).sum()
    return total, cross_entropy, log_z, *others, factor, *grads


@linear_cross_entropy.register_fake
def _(*args: Any) -> tuple[Tensor, ...]:
    hidden, weight, _, labels, _, _, _, needs, dtype, _, *rest = args
    outputs = (hidden.new_empty(shape, dtype=wide_dtype(dtype)) for shape in [(), *[labels.shape] * 4, ()])
    return *outputs, *allocate(hidden, weight, needs, dtype, Settings(*rest))


def _finish(swept: Sequence[Tensor], upstream: Tensor | float, inputs: list[Tensor]) -> list[Any]:
    """The gradients of hidden, weight and bias, from the op's last six outputs."""
    (hidden, weight, bias), factor, grads = inputs, swept[1] * upstream, Gradients(*swept[2:])
    by_token, vocabulary = (swept[0] * factor)[:, None], weight.shape[0]
    dweight = scaled(grads.weight[:vocabulary], factor, weight.dtype) if grads.weight.ndim == 2 else None
    if grads.logits.ndim == 2:
        with no_autocast(hidden):
            dweight = new_product(grads.logits.T, scaled(hidden, by_token, grads.logits.dtype))[:vocabulary]
    return [
        scaled(grads.hidden, by_token, hidden.dtype) if grads.hidden.ndim == 2 else None,
        None if dweight is None else dweight.to(weight.dtype),
        scaled(grads.bias, factor, bias.dtype) if grads.bias.shape[0] else None,
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.needs = [x is not None and x.requires_grad for x in inputs[:3]]
    ctx.options = inputs[8:]
    ctx.save_for_backward(*inputs[:4], *output[4:])
    ctx.mark_non_differentiable(*output[3:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dtotal: Tensor | None, dloss: Tensor | None, dlog_z: Tensor | None, *_: Any) -> Any:
    if torch.is_grad_enabled():
        raise RuntimeError('The fused loss has no second derivative: use backend="reference".')
    hidden, weight, bias, labels, *swept = ctx.saved_tensors
    inputs = [hidden, weight, bias]
    grads: list[Any] = [None] * 3 if dtotal is None else _finish(swept, dtotal, inputs)
    if dloss is not None or dlog_z is not None:
        weights = [torch.zeros_like(swept[0]) if w is None else w for w in (dloss, dlog_z)]
        dtype, backend, *rest = ctx.options
        settings = Settings(*rest)._replace(z_loss_weight=0.0)  # it is part of `dlog_z`
        outputs = linear_cross_entropy(*inputs, labels, *weights, None, ctx.needs, dtype, backend, *settings)
        more = _finish(outputs[4:], 1.0, inputs)
        grads = [b if a is None else a + b for a, b in zip(grads, more, strict=True)]
    return *grads, *[None] * 12


linear_cross_entropy.register_autograd(_backward, setup_context=_save)
