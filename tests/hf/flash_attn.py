"""Stands in for flash-attn 2, which needs a GPU: its two functions, by their documented arguments."""

from itertools import pairwise

import torch
from transformers import modeling_flash_attention_utils as flash_utils


def _attend(q, k, v, scale, causal, window_size, softcap):
    """[tokens, heads, d]. The last query is aligned with the last key, and a window includes both ends."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    left, right = (len(k) if side < 0 else side for side in window_size)
    visible = (ahead >= -left) & (ahead <= (0 if causal else right))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


def stand_in(monkeypatch, refuses=False):
    """Puts it where transformers loads flash-attn. Returns the list of the functions that get called."""
    calls = []

    def note(name):
        if refuses:
            raise NotImplementedError("Could not run 'flash_attn::_flash_attn_forward' on the 'CPU' backend.")
        calls.append(name)

    def flash_attn_func(
        q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
        alibi_slopes=None, deterministic=False, return_attn_probs=False,
    ):  # fmt: skip
        note("dense")
        rows = zip(q, k, v, strict=True)
        return torch.stack([_attend(*row, softmax_scale, causal, window_size, softcap) for row in rows])

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
        causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
        return_attn_probs=False, block_table=None,
    ):  # fmt: skip
        note("varlen")
        spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
        options = (softmax_scale, causal, window_size, softcap)
        return torch.cat([_attend(q[a:b], k[c:d], v[c:d], *options) for (a, b), (c, d) in spans])

    functions = (
        flash_attn_func,
        flash_attn_varlen_func,
        None,
        flash_utils._pad_input,
        flash_utils._unpad_input,
    )
    arguments = flash_utils._lazy_define_process_function(flash_attn_varlen_func)
    if hasattr(flash_utils, "_process_with_kvcache_kwargs_fn"):  # later versions have a second, for a cache
        arguments = (arguments, dict)
    monkeypatch.setattr(flash_utils, "lazy_import_flash_attention", lambda *_, **__: (functions, arguments))
    return calls
