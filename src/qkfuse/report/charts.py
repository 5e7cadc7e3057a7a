"""The report's charts, as the JSON that plotly.js draws."""

import html
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qkfuse.doctor import Diagnosis
from qkfuse.doctor.findings import UNSTABLE
from qkfuse.runlog import Run, Series

Chart = dict[str, Any]

# Okabe and Ito's colours, which colour-blind readers can tell apart, and three more.
_COLOURS = ("#D55E00", "#0072B2", "#009E73", "#E69F00", "#7B3294", "#56B4E9", "#CC79A7", "#444444", "#8C6D31")
_BUCKETS = 1000
_MOST_MARKS = 500


class _Panel(NamedTuple):
    title: str
    caption: str
    series: Callable[[Run], Series | None]
    log: bool = False
    """Whether a wide range is drawn on a log axis."""
    noisy: bool = False
    one_point: bool = False
    """Whether a single value is drawn. A closing validation loss, for one, is no curve."""


def _scalar(name: str) -> Callable[[Run], Series | None]:
    return lambda run: run.series.get(name)


def _changing(name: str) -> Callable[[Run], Series | None]:
    def series(run: Run) -> Series | None:
        found = run.series.get(name)
        return found if found and (found.values != 1).any() else None

    return series


_PANELS = (
    _Panel(
        "Training loss",
        "A cross marks a spike, a divergence or a non-finite value.",
        lambda run: run.training_loss,
        log=True,
        noisy=True,
        one_point=True,
    ),
    _Panel(
        "Max attention logit",
        "Over all heads, before any cap.",
        lambda run: run.over_heads("max_logit"),
        log=True,
    ),
    _Panel(
        "Lowest head entropy",
        "In nats. Near 0, a head reads one token.",
        lambda run: run.over_heads("entropy", lowest=True),
    ),
    _Panel("Log Z", "The log of the output softmax's denominator.", _scalar("log_z")),
    _Panel("Deviation of log Z", "Its standard deviation over tokens.", _scalar("log_z_std")),
    _Panel("Gradient norm", "Before clipping.", _scalar("grad_norm"), log=True, noisy=True),
    _Panel("Validation loss", "", _scalar("val_loss"), log=True),
    _Panel("Learning rate", "", _scalar("lr")),
    _Panel("Scale factor", "A multiple of the model's own attention scale.", _changing("scale_factor")),
    _Panel("Norm strength", "1 is full QK-norm, and 0 is none.", _changing("norm_strength")),
)


_NO_CHART_OF_ITS_OWN = {  # the panels above, or the findings, show these
    *("loss", "val_loss", "grad_norm", "lr", "log_z", "log_z_std", "scale_factor", "norm_strength"),
    *("cross_entropy", "z_loss", "max_logit", "min_entropy", "skipped", "optimizer_steps"),
}


def _largest_of_signal(name: str, run: Run) -> Series | None:
    """At each step, the value that is largest in size over all modules. NaN counts as the largest."""
    if not (modules := run.signals.get(name)):
        return None
    steps = np.unique(np.concatenate([series.steps for series in modules.values()]))
    largest = np.zeros(len(steps))
    for series in modules.values():
        index = np.searchsorted(steps, series.steps)
        rows = np.column_stack([largest[index], series.values.reshape(len(index), -1)])
        largest[index] = rows[np.arange(len(rows)), np.abs(rows).argmax(1)]
    return Series(steps, largest)


def _other_panels(runs: Sequence[Run]) -> Iterator[_Panel]:
    """One for each signal, and for each scalar that has no panel above."""
    for name in dict.fromkeys(name for run in runs for name in run.signals):
        paths = list(dict.fromkeys(path for run in runs for path in run.signals.get(name, ())))
        caption = (
            paths[0] if len(paths) == 1 else f"The largest in size, over {len(paths)} modules or tensors."
        )
        yield _Panel(name, caption, partial(_largest_of_signal, name), log=True, one_point=True)
    for name in dict.fromkeys(name for run in runs for name in run.series):
        if name not in _NO_CHART_OF_ITS_OWN and not any(name in run.signals for run in runs):
            yield _Panel(name, "", _scalar(name), one_point=True)


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def thin(series: Series, buckets: int = _BUCKETS) -> Series:
    """Keeps both ends, and the highest, the lowest and one non-finite point of each bucket."""
    count = len(series.values)
    if count <= 2 * buckets:
        return series
    size = -(-count // buckets)
    rows = np.pad(series.values, (0, -count % size), mode="edge").reshape(-1, size)
    finite = np.isfinite(rows)
    picks = [
        np.where(finite, rows, -np.inf).argmax(1),
        np.where(finite, rows, np.inf).argmin(1),
        finite.argmin(1),
    ]
    picks[2] = np.where(finite.all(1), picks[0], picks[2])
    indices = (np.stack(picks) + size * np.arange(len(rows))).ravel()
    return series.where(np.unique(np.append(np.minimum(indices, count - 1), [0, count - 1])))


def as_numbers(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.5g}") if np.isfinite(value) else None for value in values.tolist()]


def as_label(text: str) -> str:
    """plotly.js reads tags in a label, so text from a log is escaped for it too."""
    return html.escape(text, quote=False)


def _marks(diagnosis: Diagnosis, loss: Series) -> Chart:
    findings = [finding for finding in diagnosis.findings if finding.kind in UNSTABLE]
    findings = sorted(findings, key=lambda finding: -finding.evidence.get("ratio", np.inf))[:_MOST_MARKS]
    steps = np.array(
        [finding.evidence.get("peak_step", finding.step) for finding in findings], dtype=np.int64
    )
    finite = loss.finite()
    heights = np.zeros(len(steps))
    if len(finite.steps):  # a NaN is marked at the last real loss
        heights = finite.values[np.maximum(np.searchsorted(finite.steps, steps, side="right") - 1, 0)]
    text = [finding.kind.replace("_", " ") for finding in findings]
    return {"x": steps.tolist(), "y": as_numbers(heights), "text": text, "mode": "markers"}


def _smoothed(series: Series) -> Series:
    """Medians of about 70 blocks: the trend, which noise hides where runs overlap."""
    finite = series.finite()
    blocks = np.array_split(np.arange(len(finite.steps)), 70)
    middles = [block[len(block) // 2] for block in blocks]
    return Series(finite.steps[middles], np.array([np.median(finite.values[block]) for block in blocks]))


def _line(series: Series, index: int, width: float) -> Chart:
    dash = ("solid", "dash", "dot")[index // len(_COLOURS) % 3]
    return {
        "x": series.steps.tolist(),
        "y": as_numbers(series.values),
        "mode": "lines+markers" if len(series.steps) < 20 else "lines",
        "line": {"color": colour(index), "width": width, "dash": dash},
    }


def _traces(panel: _Panel, series: Series, diagnosis: Diagnosis, index: int, runs: int) -> list[Chart]:
    points = thin(series, max(_BUCKETS // math.ceil(runs / 10), 100))
    if panel.noisy and runs > 1 and np.isfinite(series.values).sum() >= 280:
        faint = {**_line(points, index, 1), "opacity": 0.22}
        traces = [faint, {**_line(_smoothed(series), index, 2), "zorder": 1}]
    else:
        traces = [_line(points, index, 1.2 if len(points.steps) > 300 else 1.8)]
    if panel is _PANELS[0]:
        cross = {"color": colour(index), "symbol": "x", "size": 10, "line": {"color": "#000", "width": 1}}
        traces.append({**_marks(diagnosis, series), "marker": cross, "zorder": 2})
    return traces


def _curve_chart(panel: _Panel, runs: Mapping[str, Diagnosis]) -> Chart | None:
    found = [panel.series(diagnosis.run) for diagnosis in runs.values()]
    if not any(series and (len(series.steps) > 1 or panel.one_point) for series in found):
        return None
    traces = [
        {**trace, "name": as_label(label), "meta": index}
        for index, ((label, diagnosis), series) in enumerate(zip(runs.items(), found, strict=True))
        if series
        for trace in _traces(panel, series, diagnosis, index, len(runs))
    ]
    positive = [value for trace in traces for value in trace["y"] if value and value > 0]
    is_signed = any(value and value < 0 for trace in traces for value in trace["y"])
    span = max(positive) / min(positive) if positive and panel.log and not is_signed else 1
    axis = {"type": "log", "dtick": "D2" if 8 < span < 500 else None} if span > 3 else {}
    return {"title": panel.title, "caption": panel.caption, "data": traces, "axis": axis}


def curve_charts(runs: Mapping[str, Diagnosis]) -> list[Chart]:
    """A chart for each quantity that some run has."""
    panels = (*_PANELS, *_other_panels([diagnosis.run for diagnosis in runs.values()]))
    return [chart for panel in panels if (chart := _curve_chart(panel, runs))]


def _head_grid(run: Run, statistic: str, extreme: np.ufunc) -> dict[str, Any] | None:
    layers = {name: layer[statistic].values for name, layer in run.heads.items() if statistic in layer}
    if not layers:
        return None
    heads = max(values.shape[1] for values in layers.values())
    rows = [as_numbers(extreme.reduce(values, axis=0)) for values in layers.values()]
    return {"layers": list(map(as_label, layers)), "z": [row + [None] * (heads - len(row)) for row in rows]}


def head_maps(runs: Mapping[str, Diagnosis]) -> list[Chart]:
    """For each run that was recorded head by head: each head's highest logit and lowest entropy."""
    return [
        {"title": label, "max_logit": logits, "entropy": _head_grid(diagnosis.run, "entropy", np.fmin)}
        for label, diagnosis in runs.items()
        if diagnosis.run.header and (logits := _head_grid(diagnosis.run, "max_logit", np.fmax))
    ]
