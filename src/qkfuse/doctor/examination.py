"""Runs every check on a run, and leaves out the findings that only repeat another."""

import numpy as np

from qkfuse.doctor.divergence import (
    find_bad_start,
    find_death,
    find_lasting_rise,
    find_non_finite,
    find_slow_rise,
)
from qkfuse.doctor.findings import HARMLESS, VERDICTS, Finding, counted
from qkfuse.doctor.logits import find_drift, find_overlaps
from qkfuse.doctor.signals import (
    find_broken_weights,
    find_gradient_growth,
    find_non_finite_signals,
    name_the_term,
)
from qkfuse.doctor.sound_rises import excuse
from qkfuse.doctor.spikes import find_guard_actions, find_jumps
from qkfuse.doctor.stalls import (
    find_chance_level,
    find_lost_updates,
    find_missing_labels,
    find_not_learning,
    find_policy_collapse,
    is_policy_run,
)
from qkfuse.rules.spikes import WILD_GRADIENT
from qkfuse.runlog import Run, Series

_FEWEST_POINTS = 20


def examine(run: Run) -> list[Finding]:
    """In the order of their steps, harmless ones too."""
    loss = run.training_loss
    found = _examine_loss(run, loss) if loss else []
    found += [*find_guard_actions(run), *find_drift(run), *find_overlaps(run), *find_non_finite_signals(run)]
    found += find_broken_weights(run)
    points = len(loss.steps) if loss else 0
    if points < _FEWEST_POINTS and not any(finding.kind in VERDICTS for finding in found):
        message = f"Too short to judge: {counted(points, 'loss', 'losses')}, of {_FEWEST_POINTS} needed."
        found.append(Finding("too_short", int(loss.steps[-1]) if loss else 0, message, {"points": points}))
    return sorted(found, key=lambda finding: finding.step)


def _examine_loss(run: Run, loss: Series) -> list[Finding]:
    is_policy = is_policy_run(run, loss)
    unlabelled = find_missing_labels(run)
    if unlabelled and unlabelled.kind == "no_labels":  # such steps have no loss to judge
        return [unlabelled]
    death = find_death(run, loss, is_policy)
    alive = loss.where(np.isfinite(loss.values) & (loss.values != 0))
    if death:
        alive = alive.where(alive.steps < death.step)
    jumps = find_jumps(run, alive)
    if is_policy:
        rise, stall = None, find_policy_collapse(run)
        jumps = [jump for jump in jumps if (jump.evidence["grad_norm_ratio"] or 0) > WILD_GRADIENT]
    else:
        rise, stall = find_lasting_rise(alive), None if death else find_not_learning(run, loss)
        if not (stall or death or rise):
            stall = find_lost_updates(run, alive) or find_chance_level(run, alive)
    jumps = [excuse(run, alive, jump) for jump in jumps]
    rise = rise and excuse(run, alive, rise)
    if rise and rise.kind in HARMLESS:
        jumps = [jump for jump in jumps if jump.kind != rise.kind]  # one remark is enough
    elif rise:  # what follows is part of the divergence
        jumps = [jump for jump in jumps if (jump.evidence.get("recovery") or np.inf) <= rise.step]
    found = [*filter(None, (rise, death, stall, unlabelled)), *find_non_finite(run, loss), *jumps]
    if all(finding.kind in HARMLESS for finding in found):  # or these would only repeat it
        new_levels = [finding.step for finding in found if finding.kind in ("warm_restart", "new_level")]
        latest = alive.where(alive.steps >= max(new_levels, default=0))
        rise = None if is_policy else find_bad_start(alive) or find_slow_rise(latest)
        found += filter(None, (rise and excuse(run, alive, rise), find_gradient_growth(run)))
    return [finding if finding.kind in HARMLESS else name_the_term(run, finding) for finding in found]
