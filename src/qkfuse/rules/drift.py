"""The one drift rule. The monitor runs it live; the doctor replays a record through it."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from qkfuse.rules.precision import logit_limit

HeadSample = Mapping[str, Mapping[str, Sequence[float] | np.ndarray]]
"""One sampled step: layer name -> statistic -> one value for each head."""


DriftKind = Literal[
    "silent_divergence", "collapsed_attention", "precision_limit", "saturated_cap", "log_z_drift"
]

_FOLLOWED: tuple[tuple[DriftKind, str], ...] = (  # a limit may rest on the start of a statistic above it
    ("precision_limit", "max_logit"),
    ("silent_divergence", "spread"),
    ("silent_divergence", "max_logit"),  # only where the spread is not logged
    ("saturated_cap", "saturation"),
    ("log_z_drift", "log_z"),
    ("precision_limit", "log_z"),
    ("log_z_drift", "log_z_std"),  # tokens can drift apart while their mean stays where it was
)
_START_SAMPLES = 2
_CONFIRMATIONS = 2
_FAR_PAST = 3.0  # times the limit: the run may be dead before the next sample
_WATCH_SHARE = 0.7
_FEWEST_NATS = 3.0
_USUAL_KEYS = 100.0  # where the entropy does not tell
_SHARE_OF_OFFSET = 0.01
_SHARE_OF_LOG_Z = 0.1
_COLLAPSED_ENTROPY = 0.1  # nats
_COLLAPSED_SPREAD = 200.0
_SPREAD_PER_KEY = 3.0  # gpt2 has one sharp head whose spread is about 1.4 times the keys
_MEASURED_FROM_START = ("log_z",)  # it has no natural zero, so its drift is its distance from the start
_NAMES = {"max_logit": "max logit", "log_z": "log Z", "log_z_std": "log Z's standard deviation over tokens"}


@dataclass(frozen=True, kw_only=True)
class DriftLimits:
    """How far a statistic may go. study/failures/README.md says how the defaults were chosen."""

    spread: float = 22.0
    """A spread under this many times ln(keys), which is what singles out one key, is always sound."""
    growth: float = 3.0
    """A spread or a log Z under this multiple of its starting size is sound, however large."""
    saturation: float = 0.05
    """The share of a head's logits that may saturate the cap, beyond the share that did at the start."""
    log_z: float = 20.0
    """A mean log Z within this distance of its start is sound, and so is a standard deviation under it."""


@dataclass(frozen=True)
class Drift:
    """An alarm. Each kind is raised once for each head."""

    kind: DriftKind
    step: int
    since: int
    """The first step of the unbroken stretch of samples that were near or past the limit."""
    layer: str | None
    head: int | None
    statistic: str
    value: float
    start: float
    limit: float

    @property
    def message(self) -> str:
        name = _NAMES.get(self.statistic, self.statistic)
        if self.kind == "log_z_drift":
            verb = "drifted" if self.statistic in _MEASURED_FROM_START else "grown"
            return f"{name} has {verb} from {self.start:.3g} to {self.value:.3g}"
        where = "the output" if self.layer is None else f"layer {self.layer} head {self.head}"
        if self.kind == "precision_limit":
            return f"{where}: {name} {self.value:.4g} is past {self.limit:.0f}, too large for the precision"
        if self.kind == "collapsed_attention":
            return f"{where} has already collapsed: it reads one token, with a spread of {self.value:.4g}"
        if self.kind == "saturated_cap":
            return f"{where}: {self.value:.1%} of the logits saturate the cap"
        return f"{where}: {name} has grown from {self.start:.3g} to {self.value:.4g}"


def _typical_keys(heads: HeadSample) -> float:
    """About how many keys a row sees: its entropy, over the share of the maximum, is their logarithm."""
    layers = [layer for layer in heads.values() if "entropy" in layer and "entropy_share" in layer]
    entropy, share = (
        float(sum(sum(layer[name]) for layer in layers)) for name in ("entropy", "entropy_share")
    )
    return math.exp(entropy / share) if share > 0 and 0 < entropy < 20 * share else _USUAL_KEYS


@dataclass
class _Track:
    """One statistic of one layer, or of the output, as it is followed for one kind of alarm."""

    kind: DriftKind
    statistic: str
    layer: str | None
    seen: int = 0
    starts: list[float] = field(default_factory=list)
    near: dict[str, list[int]] = field(default_factory=dict)
    """Head -> the step since which it is near the limit, and its samples in a row past the limit."""
    raised: list[int] = field(default_factory=list)

    @property
    def key(self) -> tuple[DriftKind, str, str | None]:
        return self.kind, self.statistic, self.layer


def _upgraded(name: str, track: dict[str, Any]) -> dict[str, Any]:
    """Version 0.1 stored each track under "KIND/LAYER", or under "log_z_std"."""
    kind, _, layer = name.partition("/")
    if name == "log_z_std":
        return {"kind": "log_z_drift", "statistic": name, "layer": None, **track}
    if layer == "None":
        return {"kind": kind, "statistic": "log_z", "layer": None, **track}
    statistic = {"precision_limit": "max_logit", "silent_divergence": "spread", "saturated_cap": "saturation"}
    return {"kind": kind, "statistic": statistic[kind], "layer": layer, **track}


class DriftRule:
    """Judges each head, and log Z, against where it started and against the precision's limits.

    Sound trained models have collapsed heads and large logits, so neither is an alarm by itself.
    """

    def __init__(self, dtype: str = "float32", limits: DriftLimits | None = None) -> None:
        self.limits = limits or DriftLimits()
        self._logit_limit = logit_limit(dtype)
        self._samples = 0
        self._start_keys = 1.0
        self._keys = _USUAL_KEYS
        self._tracks: dict[tuple[DriftKind, str, str | None], _Track] = {}
        self.drifting = False
        """Whether something is near a limit and has raised no alarm yet: a reason to sample more densely."""

    def update(
        self, step: int, heads: HeadSample, log_z: float | None = None, log_z_std: float | None = None
    ) -> list[Drift]:
        """Takes one sampled step, and returns the new alarms. Any statistic may be absent."""
        self.drifting = False
        self._samples += 1
        self._keys = _typical_keys(heads)
        if self._samples <= _START_SAMPLES:
            self._start_keys = max(self._start_keys, self._keys)
        output = {name: [x] for name, x in (("log_z", log_z), ("log_z_std", log_z_std)) if x is not None}
        places: list[tuple[str | None, Mapping[str, Any]]] = [*heads.items(), (None, output)]
        alarms = self._collapsed(step, heads) if heads and self._is_new else []
        for layer, statistics in places:
            for kind, statistic in _FOLLOWED:
                stands_in = (kind, statistic) == ("silent_divergence", "max_logit")
                if statistic not in statistics or (stands_in and "spread" in statistics):
                    continue
                if (key := (kind, statistic, layer)) not in self._tracks:
                    self._tracks[key] = _Track(*key)
                alarms += self._follow(self._tracks[key], step, list(map(float, statistics[statistic])))
        return alarms

    @property
    def _is_new(self) -> bool:
        """Whether no head has been seen yet."""
        return all(track.layer is None for track in self._tracks.values())

    def _collapsed(self, step: int, heads: HeadSample) -> list[Drift]:
        """The worst head that had collapsed before the first sample, and so has no sound start."""
        alarms = []
        for layer, statistics in heads.items():
            if "spread" not in statistics or "entropy" not in statistics:
                continue
            offset = max(map(abs, statistics.get("max_logit", [0.0])))
            limit = max(_COLLAPSED_SPREAD, _SHARE_OF_OFFSET * offset)
            pairs = enumerate(zip(statistics["spread"], statistics["entropy"], strict=True))
            sharp = [(x, head) for head, (x, entropy) in pairs if x > limit and entropy < _COLLAPSED_ENTROPY]
            if len(sharp) > 1 or (sharp and sharp[0][0] > _SPREAD_PER_KEY * self._keys):
                spread, head = max(sharp)
                alarms.append(
                    Drift("collapsed_attention", step, step, layer, head, "spread", spread, spread, limit)
                )
        return sorted(alarms, key=lambda alarm: alarm.value)[-1:]

    def _largest_start(self, kind: DriftKind, statistic: str, layer: str | None) -> float:
        track = self._tracks.get((kind, statistic, layer))
        return max(map(abs, track.starts), default=0.0) if track else 0.0

    def _limit(self, track: _Track, start: float) -> float:
        """How far a statistic may go. A larger start never lowers it."""
        limits = self.limits
        match track.kind, track.statistic:
            case "silent_divergence", _:
                return max(
                    limits.spread * max(math.log(self._keys), _FEWEST_NATS),
                    # Where logits were huge from the start, as in pythia-70m, it swings with the batch.
                    _SHARE_OF_OFFSET * self._largest_start("precision_limit", "max_logit", track.layer),
                    # In sound models, such as gpt2, it can be in proportion to the length of the text.
                    limits.growth * max(self._keys / self._start_keys, 1) * abs(start),
                )
            case "saturated_cap", _:
                return 2 * start + limits.saturation
            case "log_z_drift", "log_z":
                return max(limits.log_z, (limits.growth - 1) * abs(start))
            case "log_z_drift", _:
                # Around a huge mean, as in pythia-70m, a few tokens of one batch can raise it tenfold.
                mean = self._largest_start("log_z_drift", "log_z", None)
                return max(limits.log_z, limits.growth * start, _SHARE_OF_LOG_Z * mean)
            case _, "log_z":  # output logits are stored in the compute dtype, so rounding matters sooner
                return self._logit_limit / 4
        return self._logit_limit

    def _follow(self, track: _Track, step: int, values: list[float]) -> list[Drift]:
        if track.seen < _START_SAMPLES and all(map(math.isfinite, values)):
            track.seen += 1
            track.starts = [
                max(start, value, key=abs) if abs(value) < self._limit(track, start) else start
                for start, value in zip(track.starts or values, values, strict=True)
            ]
        was_near, track.near = track.near, {}
        if track.kind != "precision_limit" and track.statistic in _MEASURED_FROM_START:
            distances = [abs(value - start) for value, start in zip(values, track.starts, strict=False)]
        else:
            distances = list(map(abs, values))
        if not track.starts or max(distances) < _WATCH_SHARE * self._limit(track, 0):
            return []  # as for most layers, on most steps
        alarms = []
        for head, (value, distance, start) in enumerate(zip(values, distances, track.starts, strict=True)):
            limit = self._limit(track, start)
            if not _WATCH_SHARE * limit <= distance < math.inf or head in track.raised:
                continue
            self.drifting = True
            since, over = was_near.get(str(head), (step, 0))
            over = over + 1 if distance > limit else 0
            track.near[str(head)] = [since, over]
            if over >= _CONFIRMATIONS or distance > _FAR_PAST * limit:
                track.raised.append(head)
                place = (track.layer, None if track.layer is None else head)
                alarms.append(Drift(track.kind, step, since, *place, track.statistic, value, start, limit))
        return alarms

    def rename_layers(self, names: Mapping[str, str]) -> None:
        """Carries each layer's history over to its new name. Layers that `names` lacks keep theirs."""
        for track in self._tracks.values():
            if track.layer is not None:
                track.layer = names.get(track.layer, track.layer)
        self._tracks = {track.key: track for track in self._tracks.values()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "tracks": [asdict(track) for track in self._tracks.values()],
            "samples": self._samples,
            "start_keys": self._start_keys,
            "drifting": self.drifting,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stored = copy.deepcopy(state["tracks"])
        if isinstance(stored, dict):
            stored = [_upgraded(name, track) for name, track in stored.items()]
        self._tracks = {track.key: track for track in (_Track(**each) for each in stored)}
        self._samples, self._start_keys = state["samples"], state["start_keys"]
        self.drifting = state["drifting"]
