"""Reads one attention call: where q and k come from, and which fuses can be exact there."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from qkfuse.attach.sites import Heads, OwnNorm
from qkfuse.attach.traced.heads import HeadMap, Rows, are_apart, flat_sides, map_heads, paired_with
from qkfuse.attach.traced.sites import Source, TracedSite
from qkfuse.attach.traced.trace import Call, Cut, Trace
from qkfuse.fuses import FUSES, Fuses
from qkfuse.nn import Projection
from qkfuse.nn.calls import HIDDEN_SCORE
from qkfuse.ops.numerics import widen

LOUDER = 8.0
"""The second pass multiplies each layer's output by this. A power of two adds no rounding."""
_TOLERANCE = 0.02


@dataclass
class Reading:
    site: TracedSite
    call: Call
    cuts: Sequence[Cut] = ()
    scores_are_plain: bool = True
    """Whether a factor or a cap can go on the logits at the call itself."""

    def drop_sources(self, reason: str) -> None:
        self.site.sources, self.cuts = (), ()
        for field in ("qk_norm", "qk_clip", *(() if self.scores_are_plain else ("scale_factor",))):
            self.site.obstacles.setdefault(field, reason)

    def refuse_all(self, reason: str) -> None:
        self.site.obstacles = {fuse.fields[0]: reason for fuse in FUSES}


def read_attention(trace: Trace, call: Call, loud: Call, paths: Mapping[nn.Module, str]) -> Reading:
    """`loud` is the same call in the second pass."""
    (q_cuts, q_weights), (k_cuts, k_weights) = trace.behind(call.q), trace.behind(call.k)
    layers = {cut.layer for cut in (*q_cuts, *k_cuts)}
    raw = not q_cuts or not k_cuts or any(trace.matrices_behind(call, x) for x in (call.q, call.k))
    growth = {_growth(call.q, loud.q), _growth(call.k, loud.k)}
    # The call may be made by a child that has no weights.
    holders = [module for module in call.running if layers <= set(module.modules())]
    module = call.running[-1] if raw else holders[-1]
    if call.kind == "softmax" and isinstance(module, nn.Softmax):
        module = call.running[-2]

    heads = math.prod(call.q.shape[1:-2])
    kv_heads = call.k.shape[1] if call.k.ndim == 4 and heads % call.k.shape[1] == 0 else heads
    shape = Heads(heads, kv_heads, call.q.shape[-1])
    site = TracedSite(path=paths[module], module=module, own=Fuses(), shape=shape, layout=None)
    reading = Reading(site, call, [*q_cuts, *k_cuts])
    _read_scores(reading, loud)
    if raw:
        reading.drop_sources("its q and k are not made by calling linear layers alone")
    elif growth == {1.0}:
        site.own = Fuses(qk_norm=True)
        gains = ([w for w in weights if not call.is_large(w)] for weights in (q_weights, k_weights))
        site.own_norm = _own_norm(module, trace, *gains)
        reading.drop_sources("its softmax may take more than q·k, so no factor fits after its own norm")
        del site.obstacles["qk_clip"]  # its norm is the reason
    elif growth != {LOUDER}:
        reading.drop_sources("its q or k does not grow in step with the layer that makes it")
    else:
        _read_sources(reading, map_heads(call, q_cuts, k_cuts))
    return reading


def _close(actual: Tensor, expected: Tensor) -> bool:
    actual, expected = actual.detach().float(), expected.detach().float()
    return bool((actual - expected).abs().max() <= _TOLERANCE * expected.abs().max())


def _growth(quiet: Tensor, loud: Tensor) -> float | None:
    """`LOUDER` if it is linear in the layers' outputs, and 1 after a norm."""
    return next((by for by in (LOUDER, 1.0) if quiet.shape == loud.shape and _close(loud, by * quiet)), None)


def _read_scores(reading: Reading, loud: Call) -> None:
    """A hand-written softmax may take more than q·k times a number: a bias, a cap, or a mix of heads."""
    call, site = reading.call, reading.site
    if call.kind == "flex":
        site.scale, site.measurable, reading.scores_are_plain = call.scale, False, False
        site.obstacles |= dict.fromkeys(("attention_cap", "qk_clip"), "its logits stay inside FlexAttention")
        return
    if call.scores is None or loud.scores is None:
        site.scale = call.scale
        if type(call.mask) is Tensor and call.mask.is_floating_point():
            site.has_bias = bool(((call.mask != 0) & (call.mask > HIDDEN_SCORE)).any())
        return
    visible = (call.scores > HIDDEN_SCORE).flatten()
    scores, loud_scores = (widen(each).flatten()[visible] for each in (call.scores, loud.scores))
    products, loud_products = (
        (widen(each.q.detach()) @ widen(each.k.detach()).mT).flatten()[visible] for each in (call, loud)
    )
    scale = _ratio(scores, products)
    if scale is not None and _close(loud_scores, scale * loud_products):
        site.scale = scale
        return
    site.scale = site.product_scale = _ratio(loud_scores - scores, loud_products - products)
    if site.product_scale is None:
        reading.scores_are_plain = False
        reason = "its hand-written softmax takes more than q·k, a bias and a mask, such as a cap of its own"
        site.obstacles |= {"attention_cap": reason, "qk_clip": reason}


def _ratio(values: Tensor, base: Tensor) -> float | None:
    ratio = float((values * base).sum() / base.square().sum())
    return ratio if 0 < ratio < math.inf and _close(values, ratio * base) else None


def _read_sources(reading: Reading, heads: HeadMap) -> None:
    site, call = reading.site, reading.call
    head_dim, entries = site.shape.head_dim, len(flat_sides(call)[0])
    site.heads_first = heads.repeat > 1 or (call.q.ndim > 3 and call.q.shape[0] == heads.heads == entries > 1)
    if heads.repeat > 1 and heads.repeat * heads.heads != entries:
        site.measurable, site.heads_first = False, False
        site.obstacles["qk_clip"] = "its heads lie between two other axes in its attention call"
    elif call.q.ndim == 3 and entries == heads.heads > 1:
        site.obstacles["qk_clip"] = (
            "its heads and its batch share an axis: pass a sample of at least two rows"
        )
    site.shape = Heads(heads.heads, heads.heads, head_dim)
    k_rows = {cut: tuple(dict.fromkeys(rows)) for cut, rows in heads.k.items()}
    if not all(map(are_apart, [*heads.q.values(), *k_rows.values()])):
        reading.drop_sources("its heads share channels of the layers that make q and k")
        return
    if any(len(rows[0]) != head_dim for rows in heads.q.values()):
        reading.drop_sources("a head of its q is made from several layers, or is not of their size")
        return

    kv_counts = {len(rows) for rows in k_rows.values()}
    q_powers: dict[Cut, tuple[float, ...]] = dict.fromkeys(heads.q, (1.0,))
    if len(kv_counts) == 1 and all(len(rows[0]) == head_dim for rows in k_rows.values()):
        kv_heads = kv_counts.pop()
        if heads.heads % kv_heads:
            reading.drop_sources("its heads of q do not share those of k evenly")
            return
        site.shape = Heads(heads.heads, kv_heads, head_dim)
        # A shared k head also serves query heads that must stay as they are.
        k_power = 0.5 if kv_heads == heads.heads else 0.0
        q_powers = dict.fromkeys(heads.q, (1 - k_power,))
    else:
        # Latent attention. A head's own part of k takes half of QK-clip's factor, and the shared part none.
        site.obstacles["qk_norm"] = "a head of its k is joined from several layers, as in latent attention"
        own = {cut: rows for cut, rows in k_rows.items() if len(rows) == heads.heads > 1}
        k_rows, k_power = own if len(own) == 1 and len(heads.q) == 1 else {}, 0.5
        for k_cut in k_rows:
            (q_cut,) = heads.q
            q_powers[q_cut] = tuple(0.5 if met else 1.0 for met in paired_with(call, heads, k_cut, q_cut))
    sources = [_source(site.module, cut, "q", rows, q_powers[cut]) for cut, rows in heads.q.items()]
    sources += [_source(site.module, cut, "k", rows, (k_power,)) for cut, rows in k_rows.items()]
    site.sources = tuple(each for index, each in enumerate(sources) if each not in sources[:index])


def _source(module: nn.Module, cut: Cut, side: str, rows: Rows, powers: tuple[float, ...]) -> Source:
    name = next(path for path, each in module.named_modules() if each is cut.layer)
    projection = Projection(module, name, side=side, rows=rows, clip_powers=powers)
    width = cut.output.shape[cut.axis]
    if not projection.is_plain():  # it may be, once an adapter is merged
        others = (each for each in cut.layer.modules() if not isinstance(each, nn.Linear))
        weights = (dict(each.named_parameters(recurse=False)).get("weight") for each in others)
        transposed = any(weight is not None and weight.shape[1:] == (width,) for weight in weights)
        return Source(replace(projection, transposed=transposed), width, cut.axis)
    for transposed in (False, True):
        if _scales_its_output(candidate := replace(projection, transposed=transposed), cut, width):
            return Source(candidate, width, cut.axis)
    return Source(replace(projection, linear=False), width, cut.axis)


@torch.no_grad()
def _scales_its_output(projection: Projection, cut: Cut, width: int) -> bool:
    """Whether a factor on a channel's weights is that factor on its output. Not so under weight norm."""
    if projection.width != width:
        return False
    channels = torch.tensor(projection.rows)
    factors = 2.0 ** (1 + torch.arange(channels.numel()).view_as(channels) % 3)
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: (torch.randn(weight.shape, generator=generator) * 0.05).to(weight)
        for name, weight in projection.weights().items()
    }
    scaled = {
        name: weights[name] * by.to(weights[name]) for name, by in projection.multipliers(factors).items()
    }
    args = tuple(
        torch.randn(x.shape, generator=generator).to(x) if torch.is_tensor(x) and x.is_floating_point() else x
        for x in cut.args
    )
    before, after = (
        torch.func.functional_call(cut.layer, each, args, cut.kwargs).movedim(cut.axis, -1)
        for each in (weights, scaled)
    )
    return _close(after[..., channels], before[..., channels] * factors.to(before))


@torch.no_grad()
def _own_norm(
    module: nn.Module, trace: Trace, q_weights: Sequence[Tensor], k_weights: Sequence[Tensor]
) -> OwnNorm | None:
    """The layer of a norm on q, if a factor can go into its gain. `stock_state_dict` checks that it does."""
    names = {each: path for path, each in module.named_modules() if path}
    q_norms, k_norms = ({trace.holders[weight] for weight in each} for each in (q_weights, k_weights))
    if len(q_norms) != 1 or q_norms & k_norms or not q_norms <= names.keys():
        return None
    (norm,) = q_norms
    weights = dict(norm.named_parameters())
    if "weight" not in weights:
        return None
    x = torch.randn(2, 2, *weights["weight"].shape, generator=torch.Generator().manual_seed(0))
    zeros = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    try:
        silent = not torch.func.functional_call(norm, zeros, x.to(weights["weight"])).any()
    except (RuntimeError, TypeError):  # it takes more than q
        return None
    return OwnNorm(names[norm], None, 0.0 if silent else 1.0)
