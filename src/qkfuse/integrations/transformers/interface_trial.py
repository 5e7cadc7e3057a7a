"""Finds the modules that call transformers' attention interface, and checks what each hands to it."""

from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

from qkfuse import ops
from qkfuse.attach.agreement import difference
from qkfuse.attach.sites import Heads
from qkfuse.integrations.transformers.attention import UNSUPPORTED
from qkfuse.integrations.transformers.configs import attending_with, configs_in
from qkfuse.integrations.transformers.routing import eager_kernel
from qkfuse.integrations.transformers.running import Pass
from qkfuse.nn.calls import HIDDEN_SCORE

TRACEABLE = "qkfuse_traceable"
_WATCHED = "qkfuse_trial"
_HARMLESS_TENSORS = ("attention_mask", "position_ids", "cache_position", "cu_seq_lens_q", "cu_seq_lens_k")
_LOUD_LOGIT = 8.0
_TOLERANCE = 0.02


class Caller(NamedTuple):
    shape: Heads
    scale: float
    cap: float | None
    extra: str | None
    """What its attention takes beyond a mask and a cap."""
    fault: str | None
    """Why it can take no fuse."""


_watching: ContextVar[tuple[Pass, dict[nn.Module, Caller]]] = ContextVar("watching")


def find_callers(model: PreTrainedModel, each: Pass) -> dict[nn.Module, Caller]:
    callers: dict[nn.Module, Caller] = {}
    configs, token = configs_in(model.modules()), _watching.set((each, callers))
    same = False
    with suppress(Exception):  # a model without the interface may not know our name for it
        with attending_with(_WATCHED, configs):
            actual = each.output(model)
        with attending_with("eager", configs):
            same = not callers or difference(actual, each.output(model))[1]
    _watching.reset(token)
    if same:
        return callers
    fault = "the model's outputs change when its attention is rerouted"
    return {module: caller._replace(fault=fault) for module, caller in callers.items()}


def _watch(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> Any:
    (each, callers), kernel = _watching.get(), eager_kernel(module)
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    shape, cap = Heads(query.shape[1], key.shape[1], query.shape[-1]), kwargs.get("softcap")
    if module not in callers:
        extra, fault = _extra_tensor(kwargs, each.inputs), None
        try:
            if not _is_softmax(module, (query, key, value), attention_mask, kwargs):
                extra = extra or "more than a softmax of q·k"
        except Exception as error:  # noqa: BLE001, since the call can hold anything
            fault = f"qkfuse cannot read its attention call ({error})"
        callers[module] = Caller(shape, scale, cap, extra, fault)
    elif (callers[module].shape, callers[module].cap) != (shape, cap):
        callers[module] = callers[module]._replace(fault="it makes attention calls of several shapes")
    # A kernel that ignored its scale, and so would ignore a factor on it, now gives other outputs.
    return kernel(module, 2 * query, key, value, attention_mask, dropout=dropout, scaling=scale / 2, **kwargs)


def _extra_tensor(kwargs: Mapping[str, Any], inputs: Mapping[str, Any]) -> str | None:
    """Such as the indices of sparse attention, which make no difference on so short an input."""
    tensors = (name for name, value in kwargs.items() if isinstance(value, Tensor))
    names = (name for name in tensors if name not in (*_HARMLESS_TENSORS, *inputs))
    return next((UNSUPPORTED.get(name, name) for name in names), None)


def _is_softmax(
    module: nn.Module, like: tuple[Tensor, ...], mask: Tensor | None, kwargs: dict[str, Any]
) -> bool:
    """Whether the model's kernel computes what ours does, on logits large enough for a hidden cap to show."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(x.shape, generator=generator, device="cpu").to(x.device) for x in like)
    scale, mask = _LOUD_LOGIT * q.shape[-1] ** -0.5, None if mask is None else mask.float()
    ours = ops.attention(q, k, v, causal=False, mask=mask, scale=scale, softcap=kwargs.get("softcap"))
    try:
        own = eager_kernel(module)(module, q, k, v, mask, dropout=0.0, scaling=scale, **kwargs)[0]
    except RuntimeError:  # it uses weights of the module, which are in half precision
        return False
    error = (ours - own.transpose(1, 2)).abs().amax(-1)
    if mask is not None:  # kernels differ on a query that sees no key
        error = error * (mask > HIDDEN_SCORE).any(-1)
    return bool(error.max() <= _TOLERANCE)


def _traceable(*args: Any, softcap: float | None = None, **kwargs: Any) -> Any:
    return sdpa_attention_forward(*args, **kwargs)


for _name, _function in ((_WATCHED, _watch), (TRACEABLE, _traceable)):
    AttentionInterface.register(_name, _function)
    AttentionMaskInterface.register(_name, eager_mask)
