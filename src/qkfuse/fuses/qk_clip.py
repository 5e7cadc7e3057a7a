"""QK-clip (arXiv 2507.20534): after the update, heads whose max logit passed a threshold are scaled down."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from qkfuse.errors import InputError
from qkfuse.fuses.fuse import Driver, Feedback, Fuse, checked_limits

if TYPE_CHECKING:
    from torch import Tensor, nn

    from qkfuse.attach.folding import Folding
    from qkfuse.attach.harm import HarmCheck
    from qkfuse.attach.sites import AttentionSite
    from qkfuse.fuses.settings import Fuses
    from qkfuse.nn import Attention, Projection
    from qkfuse.signals import Subject
_GROWTH_PER_LEARNING_RATE = 100.0
"""Updates can grow a logit by about exp(this · the sum of their learning rates): an Adam step moves a
weight by its learning rate, q and k both move, and their weights are 0.02 or more in size."""


class QKClip(Fuse["AttentionSite"]):
    label = "QK-clip"
    fields = ("qk_clip", "qk_clip_growth")
    side = "attention"
    rewrites_weights = True

    def check(self, fuses: Fuses) -> dict[str, Any]:
        checked = checked_limits(fuses, *self.fields)
        if fuses.qk_norm and fuses.qk_clip is not None:
            raise InputError("QK-norm cancels QK-clip, which rescales q and k: use qk_norm or qk_clip.")
        if fuses.qk_clip_growth is not None and (fuses.qk_clip is None or fuses.qk_clip_growth <= 1):
            raise InputError("qk_clip_growth must be above 1, and needs a qk_clip threshold.")
        return checked

    def obstacle(self, site: AttentionSite) -> str | None:
        return "its own QK-norm would cancel it" if site.own.qk_norm else site.why_no_projections

    def describe(self, site: AttentionSite) -> list[str]:
        lines = [f"QK-clip at {site.added.qk_clip:g} on {site.projection_names}"]
        if (growth := site.added.qk_clip_growth) is not None:
            lines.append(f"a head's QK-clip threshold is at least {growth:g} times its first max logit")
        return lines

    def harm(self, site: AttentionSite, check: HarmCheck) -> str | None:
        """A trained model's sound heads may be past any fixed threshold."""
        threshold = site.added.qk_clip or math.inf
        if site.added.qk_clip_growth is not None or not check.max_logits[site.path] > threshold:
            return None
        return (
            f"This model's attention logits already reach {max(check.max_logits.values()):,.0f}, so "
            f"QK-clip at {threshold:g} would crush its heads at the first step. Use qk_clip_growth, which "
            'clips a head only when it grows, or "finetune", which changes nothing.'
        )

    def fold(self, site: AttentionSite, folding: Folding) -> bool:
        if site.layer.clip_scale is not None:
            folding.q *= site.layer.clip_scale.cpu()[:, None]
        return True

    def driver(self, subject: Subject) -> ClipDriver:
        return ClipDriver(subject)


class _ClippedLayer:
    def __init__(self, attention: Attention, groups: list[int]) -> None:
        self.attention, self.groups = attention, groups
        """`groups` are the optimizer groups that train its q and k."""
        self.threshold, self.growth = attention.fuses.qk_clip or math.inf, attention.fuses.qk_clip_growth or 0
        self.start = [0.0] * attention.heads
        self.learning_rate_sum = 0.0

    def factors(self, peaks: list[float], learning_rate: float) -> list[float]:
        """What to scale each head's logits by."""
        peaks = [peak if math.isfinite(peak) else 0.0 for peak in peaks]
        # What the updates so far cannot explain is the batch's doing, and so was there at the start.
        unexplained = math.exp(-_GROWTH_PER_LEARNING_RATE * self.learning_rate_sum)
        self.start = [max(start, peak * unexplained) for start, peak in zip(self.start, peaks, strict=True)]
        self.learning_rate_sum += learning_rate
        if self.growth and not learning_rate:
            return [1.0] * len(peaks)
        limits = (max(self.threshold, self.growth * start) for start in self.start)
        return [limit / peak if peak > limit else 1.0 for limit, peak in zip(limits, peaks, strict=True)]

    def scale(self, factors: list[float]) -> None:
        import torch

        attention, by_head = self.attention, torch.tensor(factors, dtype=torch.float32, device="cpu")
        if attention.clip_scale is not None:
            attention.clip_scale.mul_(by_head.to(attention.clip_scale.device, non_blocking=True))
            return
        scale_logits(attention.projections, by_head, attention.kv_heads, attention.head_dim)


def scale_logits(projections: Sequence[Projection], by_head: Tensor, kv_heads: int, head_dim: int) -> None:
    """Rewrites the weights of q and k."""
    # A shared k head also serves query heads that must stay as they are.
    usual = (0.5, 0.5) if kv_heads == len(by_head) else (1.0, 0.0)
    for index, projection in enumerate(projections):
        powers = projection.clip_powers or (usual[index],)
        if any(powers):
            projection.scale_heads(by_head, head_dim, powers)


def _layers_of(attention: Attention) -> list[nn.Module]:
    return [projection.layer for projection in attention.projections]


def _can_rewrite(attention: Attention) -> bool:
    """An adapter's checkpoint would lose a change to a frozen weight."""
    trained = all(p.requires_grad for each in attention.projections for p in each.weights().values())
    if not (trained and all(each.is_plain() for each in attention.projections)):
        return False
    for projection, heads in zip(attention.projections, (attention.heads, attention.kv_heads), strict=False):
        projection.channels(heads, attention.head_dim)  # raises if they do not fit
    return True


class ClipDriver(Driver):
    def __init__(self, subject: Subject) -> None:
        self.engine, self.calls = subject.engine, subject.calls
        self.layers: dict[str, _ClippedLayer] = {}
        self.due: dict[str, list[float]] = {}
        self.rewritten = []
        group_of = {id(each.parameter): each.group for each in self.engine.shards() if len(each.shape) > 1}
        for path, attention in subject.attentions.items():
            if attention.fuses.qk_clip is None:
                continue
            weights = [p for projection in attention.projections for p in projection.weights().values()]
            groups = {group_of[id(p)] for p in weights if id(p) in group_of}
            self.layers[path] = _ClippedLayer(attention, sorted(groups))
            with self.engine.rewriting(_layers_of(attention)):
                can_rewrite = _can_rewrite(attention)
            if can_rewrite:
                self.rewritten += weights
            else:
                attention.hold_clip_scale(subject.devices[attention])
        self._refuse_copied_weights()

    def wanted(self) -> Collection[str]:
        return ("max_logit",)

    def before_update(self, feedback: Feedback, skipped: bool) -> dict[str, float]:
        self.due = {}
        if self.calls.of_step and self.calls.of_step[0].in_context_parallel:
            raise InputError(
                "torch's context parallel cannot run with QK-clip: no rank sees its queries' logits on "
                "another rank's keys. QK-norm works with it."
            )
        if skipped:
            return {}
        rates = [float(group["lr"]) if group.get("lr") is not None else 1.0 for group in self.engine.groups()]
        for path, layer in self.layers.items():
            # With q and k frozen, only their inputs change, and the slowest group is the safe guess.
            learning_rate = max((rates[index] for index in layer.groups), default=min(rates))
            self.due[path] = layer.factors(list(feedback["max_logit"][path]), learning_rate)
        return {"clipped_heads": sum(factor != 1 for factors in self.due.values() for factor in factors)}

    def after_update(self, feedback: Feedback) -> None:
        if self.due and self.rewritten:  # an optimizer makes its state in its first step
            self._refuse_copied_weights()
            self.rewritten = []
        for path, factors in self.due.items():
            if any(factor != 1 for factor in factors):
                attention = self.layers[path].attention
                with self.engine.rewriting(_layers_of(attention) if attention.clip_scale is None else []):
                    self.layers[path].scale(factors)

    def state_dict(self) -> dict[str, Any]:
        return {path: [layer.start, layer.learning_rate_sum] for path, layer in self.layers.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for path in self.layers.keys() & state.keys():
            self.layers[path].start, self.layers[path].learning_rate_sum = state[path]

    def _refuse_copied_weights(self) -> None:
        if self.rewritten and (name := self.engine.keeper_of_copies(self.rewritten[0])):
            raise InputError(
                f"QK-clip rewrites the weights of q and k, and {name} would undo that from its own copy of "
                'them, as schedule-free optimizers do. Use "qk-norm", "release" or another optimizer.'
            )
