"""The rescue's cure for attention logits that take off: QK-clip on sampled steps. The model stays stock."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from qkfuse.attach.sites import AttentionSite
from qkfuse.attach.traced.finding import find_sites
from qkfuse.engines import Engine
from qkfuse.fuses.qk_clip import scale_logits
from qkfuse.nn import Projection
from qkfuse.nn.split import is_sharded
from qkfuse.signals import Subject
from qkfuse.signals.calls import Call

HELD_AT = 20.0
_TAKE_OFF = 60.0
"""In the study, runs whose max logit stayed under this ended within 0.05 nat of their twins with QK-norm."""
_GROWTH = 10.0  # times the start, which spares a trained model's large heads
_DOUBLING_STEPS = 200  # a sound run may get there too, but slowly
_STEPS_WHILE_RISING, _STEPS_WHILE_HELD = 10, 5

_Layers = dict[str, tuple[Sequence[Projection], int, int]]
"""The projections of each layer that can be clipped, its KV heads and its head size."""


class LogitHold:
    """Every rank gets the same heads, and does the same."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.start: float | None = None
        self.peaks: list[tuple[int, float]] = []
        """The recent samples' steps and max logits."""
        self.holding_since: int | None = None
        self._layers: _Layers | None = None
        self._paths: list[str] | None = None
        """Of those layers, and in a pipeline of the other stages' too."""

    def follow(
        self, step: int, heads: Mapping[str, Mapping[str, list[float]]], calls: list[Call]
    ) -> str | None:
        """After the update of a sampled step. Returns the layer that took off, when the hold begins."""
        peaks = {
            path: max(filter(math.isfinite, each["max_logit"]), default=0.0) for path, each in heads.items()
        }
        layer = max(peaks, key=peaks.__getitem__)
        self.start = peaks[layer] if self.start is None else self.start
        self.peaks = [each for each in self.peaks if step - each[0] <= _DOUBLING_STEPS] + [
            (step, peaks[layer])
        ]
        if not (self.holding_since or self.has_taken_off()):
            return None
        layers = self._clippable(calls)
        begins = not self.holding_since and layer in (self._paths or ())
        self.holding_since = step if begins else self.holding_since
        for path, (projections, kv_heads, head_dim) in layers.items() if self.holding_since else ():
            logits = torch.tensor(heads.get(path, {}).get("max_logit", []), device="cpu").nan_to_num(0, 0, 0)
            if (logits > HELD_AT).any():
                with self.subject.engine.rewriting([each.layer for each in projections]):
                    scale_logits(projections, HELD_AT / logits.clamp(min=HELD_AT), kv_heads, head_dim)
        return layer if begins else None

    def go_back(self, step: int) -> None:
        """The weights are those of `step` again, so logits that grew later may have had another cause."""
        self.peaks = [each for each in self.peaks if each[0] <= step]
        if self.holding_since is not None and self.holding_since > step:
            self.holding_since = None

    def has_taken_off(self) -> bool:
        return self._is_rising(_TAKE_OFF)

    def last_calm_step(self) -> int:
        """Of the recent samples, the last one before the logits rose."""
        limit, end = max(HELD_AT, 2 * (self.start or 0.0)), self.holding_since or math.inf
        return max((step for step, peak in self.peaks if peak <= limit and step < end), default=0)

    def wants_sample(self, step: int) -> bool:
        if self.holding_since:
            return step % _STEPS_WHILE_HELD == 0
        return step % _STEPS_WHILE_RISING == 0 and self._paths != [] and self._is_rising(HELD_AT)

    def _is_rising(self, above: float) -> bool:
        if not self.peaks or self.start is None:
            return False
        latest = self.peaks[-1][1]
        return latest > max(above, _GROWTH * self.start) and latest > 2 * min(peak for _, peak in self.peaks)

    def _clippable(self, calls: list[Call]) -> _Layers:
        if self._layers is None:
            subject = self.subject
            # A norm would cancel the clip, and QK-clip holds its layers already.
            free = {
                path: x for path, x in subject.attentions.items() if not (x.fuses.qk_norm or x.fuses.qk_clip)
            }
            layers: _Layers = {
                path: (x.projections, x.kv_heads, x.head_dim) for path, x in free.items() if x.projections
            }
            if not subject.attentions:
                layers = self._traced(calls)
            self._layers = {path: layer for path, layer in layers.items() if self._can_rewrite(layer[0])}
            self._paths = list(subject.engine.stages.joined(dict.fromkeys(self._layers)))
        return self._layers

    def _can_rewrite(self, projections: Sequence[Projection]) -> bool:
        engine = self.subject.engine
        weights = [weight for each in projections for weight in each.weights().values()]
        if not weights or not set(engine.parameters()).issuperset(weights):
            return False
        with engine.rewriting([each.layer for each in projections]):
            plain = all(each.is_plain() for each in projections)
        return plain and not engine.keeper_of_copies(weights[0])

    def _traced(self, calls: list[Call]) -> _Layers:
        """A model with no fuses installed is traced, unless it is sharded or cannot be."""
        engine, sites = self.subject.engine, []
        if calls and type(engine) is Engine and not any(map(is_sharded, engine.parameters())):
            with self.subject.calls.replaying(), suppress(Exception):
                sites = find_sites(engine.model, partial(calls[-1].run, slice(2)))
        layers: _Layers = {
            site.path: (site.projections, site.shape.kv_heads, site.shape.head_dim)
            for site in sites
            if isinstance(site, AttentionSite) and site.projections and not site.obstacles.get("qk_clip")
            if not site.own.qk_norm
        }
        agreed = all(paths == list(layers) for paths in engine.replicas.gather_objects(list(layers)))
        return layers if agreed else {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "start": self.start,
            "peaks": [list(each) for each in self.peaks],
            "holding_since": self.holding_since,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.start, self.holding_since = state["start"], state["holding_since"]
        self.peaks = [(step, peak) for step, peak in state["peaks"]]
