"""Rises of the loss that sound runs have too: at a warm restart, at a change of data, after an epoch."""

import numpy as np

from qkfuse.doctor.findings import Finding, figure
from qkfuse.doctor.levels import block_medians, last_stretch, noise_of
from qkfuse.doctor.timeline import JUST_BEFORE, Timeline
from qkfuse.rules.spikes import CALM_GRADIENT
from qkfuse.runlog import Run, Series

_POINTS = 10  # that make a level
_DECAYED = 0.15  # of the peak. A resume that resets the schedule mostly comes before that.
_LARGEST_DATA_CHANGE = 0.5  # of the loss before it


def excuse(run: Run, loss: Series, finding: Finding) -> Finding:
    """A harmless finding in place of this one, if it is a rise that a sound run has too."""
    if finding.kind not in ("spike", "divergence", "rising_loss") or "baseline" not in finding.evidence:
        return finding
    step = _start_of(loss, finding)
    growth = _gradient_growth(run, step, finding.evidence.get("recovery") or loss.steps[-1])
    if growth > 2 * CALM_GRADIENT:
        return finding
    if message := _warm_restart(run, loss, finding):
        return Finding("warm_restart", step, message)
    if message := _after_a_drop(loss, finding):
        return Finding("new_level", step, message)
    if growth <= CALM_GRADIENT and is_one_step_up(Timeline(run, []), finding):
        before, after = _levels_around(loss, step)
        message = (
            f"At step {step} the loss steps up from {figure(before)} to {figure(after)}, under a calm "
            "gradient, as at a change of data. If the data did not change, check what a resume loaded."
        )
        return Finding("new_level", step, message)
    return finding


def is_one_step_up(timeline: Timeline, finding: Finding) -> bool:
    """Whether the loss moves at once to a slightly higher level. Damaged weights overshoot, or go on up."""
    if (loss := timeline.loss) is None:
        return False
    step = _start_of(loss, finding)
    before, after = _levels_around(loss, step)
    if not 0 < after - before < _LARGEST_DATA_CHANGE * abs(before):
        return False
    first, last = step - max(JUST_BEFORE, 2 * timeline.gap), step + JUST_BEFORE
    suspects = (timeline.incident, timeline.learning_rate_jump, timeline.lost_moments)
    if any(find(first, last) for find in suspects):
        return False
    following = loss.values[loss.steps >= step]
    top = finding.evidence.get("peak") or following.max()
    is_sudden = following[1] > (before + after) / 2
    return bool(is_sudden and top < after + (after - before) / 2 + 4 * noise_of(loss.values))


def _start_of(loss: Series, finding: Finding) -> int:
    """A slow rise has only a rough onset. Its start here is where the loss gets halfway up for good."""
    if finding.kind != "rising_loss":
        return finding.step
    index = last_stretch(loss.values > (finding.evidence["baseline"] + finding.evidence["final"]) / 2)
    return int(loss.steps[index]) if index < len(loss.steps) - _POINTS else finding.step


def _levels_around(loss: Series, step: int) -> tuple[float, float]:
    """The loss just before `step`, and once it has settled after it. NaN where the log is too short."""
    index = int(np.searchsorted(loss.steps, step))
    if index < 2 * _POINTS or index + 2 * _POINTS > len(loss.steps):
        return np.nan, np.nan
    before, after = loss.values[index - _POINTS : index], loss.values[index + _POINTS :][: 4 * _POINTS]
    return float(np.median(before)), float(np.median(after))


def _gradient_growth(run: Run, first: int, last: int) -> float:
    """The largest gradient norm in these steps, over what was common before them. NaN if it is not known."""
    if "grad_norm" not in run.series:
        return np.nan
    norm = run.series["grad_norm"].finite()
    index = int(np.searchsorted(norm.steps, first)) - 1  # a bad update comes one step before its loss
    before, during = norm.values[: max(index, 0)][-5 * _POINTS :], norm.until(last).values[index:]
    if not len(before) or not len(during):
        return np.nan
    return float(max(during[:_POINTS].max(), np.quantile(during, 0.9)) / np.quantile(before, 0.9))


def _warm_restart(run: Run, loss: Series, finding: Finding) -> str | None:
    """After a full decay the learning rate is back where it was, and the loss is no higher than then."""
    if "lr" not in run.series:
        return None
    steps, lr = run.series["lr"].finite().until(finding.evidence.get("peak_step", loss.steps[-1]))
    decayed = np.flatnonzero(lr < _DECAYED * np.maximum.accumulate(lr))
    if not len(decayed := decayed[lr[decayed] < lr[-1:] / 2]):
        return None
    restart, new_peak = decayed[-1], lr[decayed[-1] :].max()
    as_high = np.flatnonzero(lr[:restart] >= 0.9 * new_peak)
    if not len(as_high) or not len(loss_then := loss.until(steps[as_high[-1]]).values[-5 * _POINTS :]):
        return None
    top = finding.evidence.get("peak") or finding.evidence["final"]
    is_late = finding.step > steps[restart + lr[restart:].argmax()] + 5 * JUST_BEFORE
    if is_late or top > loss_then.max() + 4 * noise_of(loss.values):
        return None
    return (
        f"At step {finding.step} the loss rises from {figure(finding.evidence['baseline'])} to "
        f"{figure(top)}, as the learning rate goes back up to {new_peak:.3g}. That is usual at a warm "
        "restart. If none was meant, load the scheduler's state when you resume."
    )


def _after_a_drop(loss: Series, finding: Finding) -> str | None:
    """A model that meets its data again drops at once, and then gives a little of that back."""
    final, best, size = finding.evidence.get("final"), finding.evidence["baseline"], len(loss.values) // 20
    if final is None or size < 2:
        return None
    levels = block_medians(loss.until(finding.step).values, size)
    for index in range(len(levels) - 1, 2, -1):
        earlier, before, after = levels[index - 3], levels[index - 2], levels[index]
        drop, top = before - after, finding.evidence.get("peak", final)
        if after - best < drop / 4 and abs(earlier - before) < drop / 4 and top < before - drop / 2:
            return (
                f"By step {loss.steps[index * size]} the loss drops from {figure(before)} to {figure(after)}"
                f", and creeps back to {figure(final)}. That is usual once a model sees its data again."
            )
    return None
