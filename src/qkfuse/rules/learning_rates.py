"""Finds a learning rate that jumps or is too high, live and in a log."""

from collections.abc import Mapping, Sequence

import numpy as np

HOT_UPDATE = 0.03  # of the weights, in one step
_JUMP = 3.0  # times, beyond what a linear warm-up from step 0 would give
_FIRST_STEP = 4  # any warm-up begins with large ratios


def describe_jump(
    steps: Sequence[int] | np.ndarray, rates: Sequence[float] | np.ndarray
) -> tuple[int, str] | None:
    """The step of the first jump among these points, and the jump in words. Going below 0 is one too."""
    steps, rates = np.asarray(steps), np.asarray(rates, dtype=float)
    keep = (steps >= _FIRST_STEP) & np.isfinite(rates)
    steps, rates = steps[keep], rates[keep]
    if len(negative := np.flatnonzero(rates < 0)):  # as when a linear decay runs past its end
        return int(steps[negative[0]]), f"was negative at step {steps[negative[0]]}"
    slopes = rates / steps
    jumps = np.flatnonzero(slopes > _JUMP * np.minimum.accumulate(slopes))
    if not len(jumps):
        return None
    first = jumps[0]
    before, peak = rates[:first].min(), first + int(rates[first:].argmax())
    when = f"at step {steps[first]}" if rates[peak] < 2 * rates[first] else f"from step {steps[first]} on"
    return int(steps[first]), f"jumped from {before:.3g} to {rates[peak]:.3g} {when}"


def typical_ratio(by_path: Mapping[str, float]) -> float:
    """The median over tensors. Biases start at 0, and gains at 1, so their ratios say little."""
    ratios = [x for path, x in by_path.items() if x > 0 and "bias" not in path and "norm" not in path.lower()]
    return float(np.median(ratios)) if ratios else np.nan


def name_of_group(index: int) -> str:
    return f"the learning rate of group {index}" if index else "the learning rate"
