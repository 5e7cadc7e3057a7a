"""`diagnose`: from a log to a verdict, findings, causes and advice."""

import os
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from qkfuse.doctor.advice import Advice, advise
from qkfuse.doctor.causes import Cause, find_causes
from qkfuse.doctor.divergence import (
    find_bad_start,
    find_death,
    find_lasting_rise,
    find_non_finite,
    find_slow_rise,
)
from qkfuse.doctor.findings import Finding, counted, figure
from qkfuse.doctor.logits import find_drift, find_overlaps
from qkfuse.doctor.signals import (
    find_broken_weights,
    find_gradient_growth,
    find_non_finite_signals,
    last_values,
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
from qkfuse.doctor.text import listed_findings, printable, wrap
from qkfuse.doctor.timeline import Timeline
from qkfuse.errors import InputError
from qkfuse.rules.spikes import WILD_GRADIENT
from qkfuse.runlog import Columns, Run, Series
from qkfuse.runlog.read import read_stages
from qkfuse.runlog.writer import strict_json

Verdict = Literal["healthy", "spikes", "silent_divergence", "diverged", "stalled", "inconclusive"]

_FEWEST_POINTS = 20
_MOST_REMARKS = 5
_HARMLESS = ("hard_batch", "overflow", "empty_batches", "warm_restart", "new_level")
_NOTED_EVENTS = ("unmeasured", "optimizer_state_lost", "updates_lost")
_VERDICTS: dict[str, Verdict] = {  # the first kind that a run has decides
    "divergence": "diverged",
    "rising_loss": "diverged",
    "policy_collapse": "stalled",
    "no_labels": "stalled",
    "not_learning": "stalled",
    "spike": "spikes",
    "non_finite": "spikes",
    "stopped": "spikes",
    "rescued": "spikes",
    "silent_divergence": "silent_divergence",
    "collapsed_attention": "silent_divergence",
    "log_z_drift": "silent_divergence",
    "saturated_cap": "silent_divergence",
    "gradient_growth": "silent_divergence",
    "too_short": "inconclusive",
}
GRAVEST_FIRST = [*_VERDICTS.values(), "healthy"]


@dataclass(frozen=True, repr=False)
class Diagnosis:
    run: Run
    findings: list[Finding]
    harmless: list[Finding]
    """What looks like a fault and is none: hard batches, a loss scaler's back-off, a warm restart."""
    causes: list[Cause]
    """Likeliest first. A healthy run has none."""
    advice: list[Advice]
    """Each cause's fix, and any other remark."""
    next_step: str
    """The code or command to run next."""

    @property
    def verdict(self) -> Verdict:
        kinds = {finding.kind for finding in self.findings}
        return next((verdict for kind, verdict in _VERDICTS.items() if kind in kinds), "healthy")

    @property
    def spikes(self) -> int:
        return sum(finding.kind == "spike" for finding in self.findings)

    @property
    def needs_attention(self) -> bool:
        """Whether any finding is more than a remark on how the run was set up."""
        return any(finding.kind != "anneal_overlaps_decay" for finding in self.findings)

    @property
    def further_advice(self) -> list[Advice]:
        """What the causes do not already say."""
        return [piece for piece in self.advice if all(piece.text != cause.fix for cause in self.causes)]

    @property
    def figures(self) -> dict[str, float | None]:
        """The run in a few numbers. None for what the log does not hold."""
        loss, val_loss = self.run.training_loss, self.run.series.get("val_loss")
        logits, entropy = self.run.over_heads("max_logit"), self.run.over_heads("entropy", lowest=True)
        return {
            "points": len(loss.steps) if loss else 0,
            "first_step": int(loss.steps[0]) if loss else None,
            "last_step": int(loss.steps[-1]) if loss else None,
            "final_loss": _final(loss) if loss else None,
            "val_loss": float(val_loss.values[-1]) if val_loss else None,
            "max_logit": float(np.fmax.reduce(logits.values)) if logits else None,
            "lowest_entropy": float(np.fmin.reduce(entropy.values)) if entropy else None,
        }

    @property
    def headline(self) -> str:
        """The verdict and its main reason, in a sentence or two."""
        deciding = next((kind for kind in _VERDICTS if any(f.kind == kind for f in self.findings)), None)
        if deciding is None:
            figures = self.figures
            return (
                f"No spike or divergence from step {figures['first_step']} to {figures['last_step']}. "
                f"The loss ends near {figure(figures['final_loss'] or 0)}."
            )
        findings = [finding for finding in self.findings if finding.kind == deciding]
        worst = max(findings, key=lambda finding: finding.evidence.get("ratio", 0))
        if deciding == "spike":
            return (
                f"{counted(len(findings), 'spike')}.{' The largest:' * (len(findings) > 1)} {worst.message}"
            )
        return worst.message

    def to_dict(self) -> dict[str, Any]:
        """What `qkfuse diagnose --json` prints."""
        run = self.run
        return strict_json(
            {
                "version": 1,
                "name": run.name,
                "verdict": self.verdict,
                "summary": self.headline,
                "causes": [cause.to_dict() for cause in self.causes],
                "findings": [finding.to_dict() for finding in self.findings],
                "harmless": [finding.to_dict() for finding in self.harmless],
                "advice": [*map(str, self.advice), f"Run next:\n{self.next_step}"],
                "source": run.source,
                "format": run.format,
                "columns": run.columns,
                "notes": run.notes,
                "signals": last_values(run),
                **self.figures,
            }
        )

    def remarks(self) -> list[str]:
        """How the log was read, and what was seen and judged harmless."""
        run = self.run
        used = ", ".join(f"{role} = {name}" for role, name in run.columns.items()) or ", ".join(run.series)
        lines = [f"Read as: {run.format}. Columns: {used}.", *run.notes]
        notes = {event.kind: event for event in run.events[::-1] if event.kind in _NOTED_EVENTS}
        lines += [f"At step {event.step}: {event.message}." for event in notes.values()]
        if hard := [finding for finding in self.harmless if finding.kind == "hard_batch"]:
            worst = max(hard, key=lambda finding: finding.evidence["ratio"])
            what = counted(
                len(hard), "brief jump looks like a hard batch", "brief jumps look like hard batches"
            )
            lines.append(f"{what}, not like instability.{' The largest:' * (len(hard) > 1)} {worst.message}")
        others = [finding.message for finding in self.harmless if finding.kind != "hard_batch"]
        return lines + others[:_MOST_REMARKS]

    def sections(self, width: int) -> list[tuple[str, str]]:
        """Each heading, and the wrapped text under it."""
        title = f"{printable(self.run.name)}: {self.verdict.replace('_', ' ')}"
        shown, left_out = listed_findings(self.findings)
        findings = [
            wrap(f"{f.kind.replace('_', ' ')}, step {f.step}: {f.message}", width, "- ") for f in shown
        ]
        if left_out:
            findings.append(wrap(f"and {counted(left_out, 'smaller spike')}; --json lists all.", width, "- "))
        causes = [
            f"{wrap(f'{cause.title}: {cause.evidence}', width, f'{number}. ')}\n"
            f"{wrap(f'Fix: {cause.fix}', width, '   ')}"
            for number, cause in enumerate(self.causes, 1)
        ]
        advice = [wrap(str(piece), width, "- ") for piece in self.further_advice]
        parts = [
            (title, [wrap(self.headline, width)]),
            ("Causes", causes),
            ("Findings", findings),
            ("Log", [wrap(line, width) for line in self.remarks()]),
            ("Advice", advice),
            ("Run next", [f"  {printable(line)}" for line in self.next_step.split("\n")]),
        ]
        return [(heading, "\n".join(lines)) for heading, lines in parts if lines]

    def __str__(self) -> str:
        return "\n\n".join(f"{heading}\n{body}" for heading, body in self.sections(100))

    def __repr__(self) -> str:
        return f"<Diagnosis of {self.run.name!r}: {self.verdict}, {counted(len(self.findings), 'finding')}>"


def _final(loss: Series) -> float:
    """The median of the last 2% of the points, which one batch cannot move."""
    tail = loss.values[-int(np.clip(len(loss.values) // 50, 1, 100)) :]
    return float(np.median(tail[np.isfinite(tail)]) if np.isfinite(tail[-1]) else tail[-1])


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
    if rise and rise.kind in _HARMLESS:
        jumps = [jump for jump in jumps if jump.kind != rise.kind]  # one remark is enough
    elif rise:  # what follows is part of the divergence
        jumps = [jump for jump in jumps if (jump.evidence.get("recovery") or np.inf) <= rise.step]
    found = [*filter(None, (rise, death, stall, unlabelled)), *find_non_finite(run, loss), *jumps]
    if all(finding.kind in _HARMLESS for finding in found):  # or these would only repeat it
        new_levels = [finding.step for finding in found if finding.kind in ("warm_restart", "new_level")]
        latest = alive.where(alive.steps >= max(new_levels, default=0))
        rise = None if is_policy else find_bad_start(alive) or find_slow_rise(latest)
        found += filter(None, (rise and excuse(run, alive, rise), find_gradient_growth(run)))
    return [finding if finding.kind in _HARMLESS else name_the_term(run, finding) for finding in found]


def diagnose(log: "str | os.PathLike[str] | Run", **columns: str | None) -> Diagnosis:
    """Says what went wrong in a run, and what to do.

    `log` is a run record, another tool's log, or a folder that holds one. `step=`, `loss=`, `val_loss=`,
    `grad_norm=`, `lr=`, `max_logit=` and `log_z=` name the columns to use, where the choice is wrong.
    Of a log with several stages, this is the worst.
    """
    return worst_of(diagnose_stages(log, **columns))


def worst_of(diagnoses: list[Diagnosis]) -> Diagnosis:
    """The first of those with the gravest verdict."""
    return min(diagnoses, key=lambda diagnosis: GRAVEST_FIRST.index(diagnosis.verdict))


def diagnose_stages(log: "str | os.PathLike[str] | Run", **columns: str | None) -> list[Diagnosis]:
    """A diagnosis for each stage or trial in the log, but for false starts too short to judge."""
    if isinstance(log, Run) and columns:
        raise InputError("Columns are chosen when a log is read: pass its path, not a Run.")
    stages = [
        _judge(run) for run in ([log] if isinstance(log, Run) else read_stages(log, Columns(**columns)))
    ]
    return [stage for stage in stages if stage.verdict != "inconclusive"] or stages[-1:]


def _judge(run: Run) -> Diagnosis:
    loss = run.training_loss
    with np.errstate(all="ignore"):  # a diverged loss may be near the largest float
        found = _examine_loss(run, loss) if loss else []
    found += [*find_guard_actions(run), *find_drift(run), *find_overlaps(run), *find_non_finite_signals(run)]
    found += find_broken_weights(run)
    points = len(loss.steps) if loss else 0
    if points < _FEWEST_POINTS and not any(finding.kind in _VERDICTS for finding in found):
        message = f"Too short to judge: {counted(points, 'loss', 'losses')}, of {_FEWEST_POINTS} needed."
        found.append(Finding("too_short", int(loss.steps[-1]) if loss else 0, message, {"points": points}))
    found.sort(key=lambda finding: finding.step)
    findings = [finding for finding in found if finding.kind not in _HARMLESS]
    harmless = [finding for finding in found if finding.kind in _HARMLESS]
    timeline = Timeline(run, findings)
    troubles = [
        finding for finding in findings if _VERDICTS.get(finding.kind, "inconclusive") != "inconclusive"
    ]
    causes = find_causes(timeline, troubles, lambda finding: GRAVEST_FIRST.index(_VERDICTS[finding.kind]))
    return Diagnosis(run, findings, harmless, causes, *advise(timeline, causes))
