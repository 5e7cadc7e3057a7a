"""`Run`: a training run in memory, whichever log it was read from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from qkfuse.fuses import Fuses, Plan
from qkfuse.rules.drift import HeadSample

HEAD_STATISTICS = ("max_logit", "spread", "entropy", "entropy_share", "saturation", "q_rms", "k_rms")
T = TypeVar("T")


class ByLayer(dict[str, T]):
    """Keyed by a layer's path. Its number among `layers`, such as "0", finds it too."""

    layers: Sequence[str] = ()

    def __missing__(self, key: str) -> T:
        if key.isdecimal() and int(key) < len(self.layers) and self.layers[int(key)] in self:
            return self[self.layers[int(key)]]
        raise KeyError(key)


class Series(NamedTuple):
    """Values at increasing steps. A NaN was logged as NaN; a step with no value is left out."""

    steps: np.ndarray  # int64 [points]
    values: np.ndarray  # float64 [points], or [points, heads] for a statistic of one layer

    def where(self, keep: np.ndarray | slice) -> "Series":
        return Series(self.steps[keep], self.values[keep])

    def until(self, step: int) -> "Series":
        """Up to and including `step`, with no copy."""
        return self.where(slice(np.searchsorted(self.steps, step, side="right")))

    def finite(self) -> "Series":
        return self.where(np.isfinite(self.values))

    def at(self, steps: np.ndarray) -> np.ndarray:
        """The values at exactly `steps`, NaN where there is none."""
        index = np.minimum(np.searchsorted(self.steps, steps), len(self.steps) - 1)
        return np.where(self.steps[index] == steps, self.values[index], np.nan)


@dataclass(frozen=True, kw_only=True)
class Header:
    """What a run record says about its run."""

    fuses: Fuses = field(default_factory=Fuses)
    """Of the whole model."""
    plan: Plan = field(default_factory=Plan)
    """Of each layer. It is empty in a record that does not say."""
    total_steps: int | None = None
    dtype: str = "float32"
    """The compute dtype: float32, bfloat16 or float16."""
    layers: Sequence[str] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Any JSON values. The doctor reads `name`, and `pretrained` (true for a fine-tune)."""


@dataclass(frozen=True)
class Event:
    """Something that happened at a step: an alarm, a skip, a rollback, a resume."""

    step: int
    kind: str
    message: str = ""
    data: Mapping[str, Any] = field(default_factory=dict)
    undone: bool = False
    """Whether a rollback or a resume took back the step that it happened in."""


@dataclass(kw_only=True)
class Run:
    name: str
    series: dict[str, Series]
    """By name: loss, val_loss, grad_norm, lr, log_z and so on. Only what the log holds."""
    heads: dict[str, dict[str, Series]] = field(default_factory=dict)
    """A layer's path -> statistic -> values [samples, heads]."""
    signals: dict[str, dict[str, Series]] = field(default_factory=dict)
    """What was measured for each module or parameter: name -> path -> values."""
    events: list[Event] = field(default_factory=list)
    header: Header | None = None
    """None for another tool's log."""
    source: str = ""
    format: str = "qkfuse record"
    columns: dict[str, str] = field(default_factory=dict)
    """Which of the log's columns gave `step` and each series."""
    notes: list[str] = field(default_factory=list)
    """What the reader had to decide: gaps, restarts, a missing step column."""

    @property
    def training_loss(self) -> Series | None:
        """The loss that is judged: all that is trained but the z-loss, so that runs compare."""
        loss, z_loss = self.series.get("loss"), self.series.get("z_loss")
        if loss is None or z_loss is None:
            return loss or self.series.get("cross_entropy")
        return Series(loss.steps, loss.values - np.nan_to_num(z_loss.at(loss.steps), posinf=0, neginf=0))

    @property
    def cross_entropy(self) -> Series | None:
        """The loss's main term, from the model or from the script."""
        return self.series.get("cross_entropy") or self.series.get("loss/cross_entropy")

    def over_heads(self, statistic: str, *, lowest: bool = False) -> Series | None:
        """The highest (or lowest) value of a statistic over all layers and heads, at each sampled step."""
        layers = [layer[statistic] for layer in self.heads.values() if statistic in layer]
        if not layers:
            return None
        extreme = np.fmin if lowest else np.fmax
        steps = np.unique(np.concatenate([layer.steps for layer in layers]))
        values = np.full(len(steps), np.nan)
        for layer in layers:
            index = np.searchsorted(steps, layer.steps)
            values[index] = extreme(values[index], extreme.reduce(layer.values, axis=1))
        return Series(steps, values)

    def samples(self) -> Iterator[tuple[int, HeadSample, float | None, float | None]]:
        """The step, head statistics, and log Z's mean and deviation, of each sampled step."""
        columns = [(layer, *column) for layer, columns in self.heads.items() for column in columns.items()]
        sampled = {step for *_, series in columns for step in series.steps.tolist()}
        log_z, log_z_std = (_by_step(self.series.get(name)) for name in ("log_z", "log_z_std"))
        rows = [0] * len(columns)
        for step in sorted(sampled | log_z.keys()):
            heads: dict[str, dict[str, list[float]]] = {}
            for index, (layer, statistic, series) in enumerate(columns):
                if rows[index] < len(series.steps) and series.steps[rows[index]] == step:
                    heads.setdefault(layer, {})[statistic] = series.values[rows[index]].tolist()
                    rows[index] += 1
            yield step, heads, log_z.get(step), log_z_std.get(step)


def _by_step(series: Series | None) -> dict[int, float]:
    return {} if series is None else dict(zip(series.steps.tolist(), series.values.tolist(), strict=True))


def surviving(steps: np.ndarray) -> np.ndarray:
    """Which rows of a log still count: going back to a step replaces all that was logged from it on."""
    earliest_from_here = np.minimum.accumulate(steps[::-1])[::-1]
    keep = np.ones(len(steps), dtype=bool)
    keep[:-1] = steps[:-1] < earliest_from_here[1:]
    return keep
