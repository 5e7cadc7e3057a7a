"""What the values beside the loss show: the gradient norm, the loss's parts, and any signal's values."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qkfuse.doctor.findings import Finding, counted, figure, sentence
from qkfuse.runlog import Run

_GRADIENT_GROWTH = 50.0  # times the early norm
_GROWN_POINTS = 3


def last_values(run: Run) -> dict[str, dict[str, float | list[float]]]:
    """Signal -> module path -> its last value."""
    return {
        name: {path: series.values[-1].tolist() for path, series in modules.items()}
        for name, modules in run.signals.items()
    }


def find_non_finite_signals(run: Run) -> Iterator[Finding]:
    """One finding for each signal with NaN or inf in it, which names the first module."""
    scale, skipped = run.series.get("loss_scale"), run.series.get("skipped")
    # A loss scaler's routine overflow shows in every gradient.
    overflows = scale.steps[(scale.values > 1) & (skipped.at(scale.steps) == 1)] if scale and skipped else []
    for name, modules in run.signals.items():
        bad_steps = {}
        for path, (steps, values) in modules.items():
            is_bad = ~np.isfinite(values).reshape(len(steps), -1).all(1)
            if is_bad.any() and len(bad := np.setdiff1d(steps[is_bad], overflows)):
                bad_steps[path] = bad
        if bad_steps:
            path = min(bad_steps, key=lambda path: bad_steps[path][0])
            steps = np.unique(np.concatenate(list(bad_steps.values())))
            message = f"{name} of {path or 'the model'} is not finite at step {steps[0]}."
            if len(bad_steps) > 1:
                message += f" The same in {counted(len(bad_steps) - 1, 'more module')}."
            evidence = {"series": name, "where": path, "count": len(steps), "last_step": int(steps[-1])}
            yield Finding("non_finite", int(steps[0]), message, evidence)


def find_broken_weights(run: Run) -> Iterator[Finding]:
    """A weight that no batch reads can be NaN under a finite loss."""
    event = next((each for each in run.events if each.kind in ("bad_weights", "non_finite_weights")), None)
    if event:
        where = event.data.get("where")
        evidence = {"series": "weights", "where": where, "count": 1, "last_step": event.step}
        yield Finding("non_finite", event.step, sentence(event.message), evidence)


def find_gradient_growth(run: Run) -> Finding | None:
    """A gradient norm far above its early size. Clipping can hide that from the loss for a long time."""
    if "grad_norm" not in run.series:
        return None
    norm = run.series["grad_norm"].finite()
    steps, values = norm.where(norm.values > 0)
    if len(values) < 10:
        return None
    # A high quantile, since small batches have very uneven gradients.
    usual = min(float(np.quantile(values[: max(len(values) // part, 5)], 0.95)) for part in (2, 5))
    is_high = sliding_window_view(values > _GRADIENT_GROWTH * usual, _GROWN_POINTS).all(1)
    if not is_high.any():
        return None
    step, peak = int(steps[is_high.argmax()]), float(values.max())
    message = f"The gradient norm grows from {figure(usual)} to {figure(peak)}, from step {step} on."
    return Finding("gradient_growth", step, message, {"baseline": usual, "peak": peak})


def name_the_term(run: Run, finding: Finding) -> Finding:
    """Adds which term took the loss up, if it was not the main one."""
    if "peak_step" not in finding.evidence:
        return finding
    step = np.array([finding.evidence["peak_step"]])
    rise = finding.evidence["peak"] - finding.evidence["baseline"]
    if auxiliary := run.series.get("aux_loss"):
        name, term = run.columns.get("aux_loss", "aux_loss"), auxiliary.at(step)[0]
        earlier = auxiliary.values[auxiliary.steps < finding.step]
    elif main := run.cross_entropy:
        before = main.where(main.steps < finding.step)
        total = run.series.get("loss", main).at(before.steps)
        # The loop may have scaled the cross-entropy on its way into the loss.
        scale = float(np.fmax(np.median(total / before.values), 1)) if len(total) else 1.0
        name, term = "a term beside the cross-entropy", finding.evidence["peak"] - scale * main.at(step)[0]
        earlier = total - scale * before.values
        parts = {key: each.at(step)[0] for key, each in run.series.items() if key.startswith("loss/")}
        if len(others := parts.keys() - {"loss/cross_entropy"}) == 1 and parts[min(others)] >= term / 2:
            name = min(others).removeprefix("loss/")
    else:
        return finding
    if not term - (np.median(earlier) if len(earlier) else 0) > rise / 2:
        return finding
    message = f"{finding.message} Most of the rise is {name}, at {figure(term)}."
    return replace(finding, message=message, evidence={**finding.evidence, "term": name})
