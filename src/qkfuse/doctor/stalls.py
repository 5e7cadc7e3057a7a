"""Runs that go on and learn nothing: a loss that never moves, no gradient, a policy that has collapsed."""

import math
import re

import numpy as np

from qkfuse.doctor.findings import Finding, counted, figure
from qkfuse.doctor.levels import block_medians, last_stretch, noise_of
from qkfuse.runlog import Run, Series
from qkfuse.runlog.columns import POLICY_LOSS, words

_STALLED_POINTS = 20
_LEARNT_BY_HEART = 0.02  # of the first loss
_CLEAR_FALL = 0.1  # of the first losses
_MOSTLY_UNCHANGED = 0.85
_COLLAPSED = 0.1  # of the entropy or the length at the start
_COLLAPSED_WITHOUT_REWARD = 0.01
_SOLVED = 0.9  # of the highest reward
_NO_GRADIENT = 1e-3  # of its first size
_LARGE_KL = 10.0  # nats
_SIGN_CHANGES = 0.1  # the share of points at which a policy loss changes sign
_ZERO, _KL_TERM = 1e-7, 0.01
_CHANCE_OF_A_VOCABULARY = (6.5, 13.0)  # the logarithms of 700 and of 440,000
_FEWEST_STEPS_TO_LEARN = 200


def is_policy_run(run: Run, loss: Series) -> bool:
    """Whether the loss is a policy's, whose size says nothing about how well it does."""
    if "reward" in run.series or re.search(POLICY_LOSS, words(run.columns.get("loss", ""))):
        return True
    sizes = np.abs(loss.values)
    if sizes[0] < _ZERO <= sizes[np.argmax(sizes >= _ZERO)] < _KL_TERM:
        return True  # GRPO's advantages cancel, which leaves a KL term that grows from 0
    signs = np.sign(loss.values[np.isfinite(loss.values) & (loss.values != 0)])
    return len(signs) > 5 and bool((signs[1:] != signs[:-1]).mean() > _SIGN_CHANGES)


def find_not_learning(run: Run, loss: Series) -> Finding | None:
    """Only what is certain: a flat but noisy loss may well be a sound fine-tune."""
    norm, lr = run.series.get("grad_norm"), run.series.get("lr")
    first, last = loss.values[0], loss.values[-1]
    is_learnt = first != 0 and abs(last) < _LEARNT_BY_HEART * abs(first)
    zero_norms = norm.where(slice(last_stretch(norm.values == 0), None)) if norm else None
    still = {
        "gradient norm": None if is_learnt else zero_norms,
        "learning rate": _zero_learning_rate(run, lr) if lr else None,
        "loss": loss if first != 0 and np.isfinite(first) and (loss.values == first).all() else None,
    }
    for name, series in still.items():
        # Some trainers log 0 for a norm that they do not compute, or round a small learning rate to 0.
        if series and len(series.steps) >= _STALLED_POINTS and not _falls(loss, since=series.steps[0]):
            step = int(series.steps[0])
            message = f"The {name} is {series.values[0]:g} from step {step} to the end: nothing is learnt."
            return Finding("not_learning", step, message, {"series": name, "points": len(series.steps)})
    return None


def _falls(loss: Series, since: int) -> bool:
    """Whether the loss ends lower than it was, by more than its noise."""
    values = loss.where(loss.steps >= since).finite().values
    if (size := len(values) // 4) < 3:
        return False
    start, end = np.median(values[:size]), np.median(values[-size:])
    return bool(start - end > max(6 * noise_of(values) / size**0.5, 0.005 * abs(start)))


def find_chance_level(run: Run, loss: Series) -> Finding | None:
    """A loss that stays where guessing puts it: at ln 2 for two choices, or at ln(vocabulary)."""
    if len(loss.steps) < _STALLED_POINTS or _is_warming_up(run):
        return None
    first, last = int(loss.steps[0]), int(loss.steps[-1])
    levels = block_medians(loss.values, len(loss.values) // 10)
    level, (lowest, highest) = float(np.median(levels)), _CHANCE_OF_A_VOCABULARY
    is_chance = lowest < level < highest or math.isclose(level, math.log(2), rel_tol=0.01)
    is_flat = np.abs(np.append(levels, loss.values[0]) - level).max() < 0.01 * level
    is_whole_run = first < last / 10 and last >= _FEWEST_STEPS_TO_LEARN
    if not (is_chance and is_flat and is_whole_run) or _falls(loss, since=first):
        return None
    message = (
        f"The loss stays near {figure(level)} from step {first} to the end. That is the cross-entropy of a "
        f"guess among about {float(f'{math.exp(level):.2g}'):,.0f} choices: nothing is learnt."
    )
    return Finding("not_learning", first, message, {"series": "loss", "points": len(loss.steps)})


def _is_warming_up(run: Run) -> bool:
    lr = run.series.get("lr")
    return lr is not None and len(lr.values) > 1 and bool(lr.values[-1] > lr.values[:-1].max())


def _zero_learning_rate(run: Run, lr: Series) -> Series | None:
    """Over a quarter of the run or more, as under a schedule that was built for fewer steps."""
    zeros = lr.where(slice(last_stretch(lr.values == 0), None))
    others = (each for name, each in run.series.items() if name.startswith("lr/"))
    if len(zeros.steps) < len(lr.steps) / 4 or any(each.values[-1] for each in others):
        return None
    # Printed with few decimals, a decay is a staircase, whose last stair is a power of ten.
    stair = lr.values[: -len(zeros.steps)][-3:]
    is_rounded = len(stair) == 3 and np.ptp(stair) == 0 and stair[0] in (1e-3, 1e-4, 1e-5, 1e-6)
    return None if is_rounded and run.header is None else zeros


def find_missing_labels(run: Run) -> Finding | None:
    """Steps in which no label counts. A few of them only waste their time."""
    labels, loss = run.series.get("labels"), run.series.get("cross_entropy") or run.series.get("loss")
    if labels is None or loss is None:
        return None
    is_empty = (labels.values == 0) & (np.nan_to_num(loss.at(labels.steps)) == 0)  # or it learns from others
    if not is_empty.any():
        return None
    count, first = int(is_empty.sum()), int(labels.steps[is_empty][0])
    has_stalled = is_empty.mean() >= 0.5 or is_empty[-_STALLED_POINTS:].all()
    message = f"No label counts in {count:,} of {counted(len(is_empty), 'step')}, from step {first} on."
    return Finding("no_labels" if has_stalled else "empty_batches", first, message, {"count": count})


def find_lost_updates(run: Run, loss: Series) -> Finding | None:
    """A loss that has not fallen, under updates that leave nearly every weight as it was."""
    unchanged = run.series.get("unchanged_share")
    if unchanged is None or len(loss.values) < _STALLED_POINTS:
        return None
    start, end = _start_and_end(loss)
    is_foreseen = any(event.kind == "updates_lost" for event in run.events)
    if start - end > _CLEAR_FALL * abs(start) or (_is_warming_up(run) and not is_foreseen):
        return None
    share = float(unchanged.values.min())
    if share < _MOSTLY_UNCHANGED:
        return None
    message = (
        f"{share:.0%} of the weights are unchanged by an update, and the loss goes from "
        f"{figure(start)} to {figure(end)}."
    )
    return Finding("not_learning", int(loss.steps[0]), message, {"series": "unchanged_share", "share": share})


def _start_and_end(series: Series) -> tuple[float, float]:
    size = int(np.clip(len(series.values) // 10, 3, 20))
    return float(np.median(series.values[:size])), float(np.median(series.values[-size:]))


def _reward_trend(reward: Series) -> tuple[bool, int | None]:
    """Whether the reward ends above its start, and the step from which it has lost most of its range."""
    size = max(len(reward.values) // 10, 3)
    levels, noise = block_medians(reward.values, size), noise_of(reward.values) / size**0.5
    end, best = float(np.median(reward.values[-size:])), float(levels.max())
    has_fallen = best - end > max(8 * noise, 0.5 * (best - levels.min()), 0.2 * abs(best))
    since = min(last_stretch(reward.values < (best + end) / 2), len(reward.steps) - 1)
    return end > levels[0] + 3 * noise, int(reward.steps[since]) if has_fallen else None


def _is_stuck(run: Run, reward: Series) -> bool:
    """The gradient is gone, though the reward still varies: the task has not been solved."""
    norm, rewards = run.series.get("grad_norm"), reward.values[-_STALLED_POINTS:]
    if (
        norm is None
        or len(norm.values) < 2 * _STALLED_POINTS
        or np.median(rewards) > _SOLVED * reward.values.max()
    ):
        return False
    return bool(np.median(norm.values[-_STALLED_POINTS:]) < _NO_GRADIENT * np.median(norm.values[:5]))


def find_policy_collapse(run: Run) -> Finding | None:
    """Entropy and length also fall, and KL rises, in sound RL. They count only if the reward did not gain."""
    series: dict[str, Series] = {
        name: run.series[name].finite()
        for name in ("reward", "entropy", "length", "kl")
        if name in run.series
    }
    series = {name: each for name, each in series.items() if len(each.steps) >= 10}
    signs: dict[str, int] = {}
    has_gained = False
    if "reward" in series:
        has_gained, fallen_since = _reward_trend(series["reward"])
        if fallen_since is not None:
            signs["reward"], has_gained = fallen_since, False
        has_gained = has_gained and not _is_stuck(run, series["reward"])
    share = _COLLAPSED if "reward" in series else _COLLAPSED_WITHOUT_REWARD
    for name in () if has_gained else [name for name in series if name != "reward"]:
        values, start = series[name].values, _start_and_end(series[name])[0]
        is_bad = values > _LARGE_KL if name == "kl" else (values < share * start) & (start > 0)
        if (since := last_stretch(is_bad)) <= len(values) - 3 and (name != "kl" or "reward" in series):
            signs[name] = int(series[name].steps[since])
    if not signs:
        return None
    changes = {name: _start_and_end(series[name]) for name in signs}
    if "reward" in signs:
        changes["reward"] = (float(block_medians(series["reward"].values, 3).max()), changes["reward"][1])
    text = ", ".join(
        f"{name} from {figure(start)} to {figure(end)}" for name, (start, end) in changes.items()
    )
    step = min(signs.values())
    evidence = {name: {"start": start, "end": end} for name, (start, end) in changes.items()}
    return Finding("policy_collapse", step, f"The policy has collapsed from step {step}: {text}.", evidence)
