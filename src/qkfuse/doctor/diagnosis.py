"""`diagnose`: from a log to a verdict, findings, causes and advice."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from qkfuse.doctor.advice import Advice, advise
from qkfuse.doctor.causes import Cause, find_causes
from qkfuse.doctor.examination import examine
from qkfuse.doctor.findings import GRAVEST_FIRST, HARMLESS, VERDICTS, Finding, Verdict, counted, figure
from qkfuse.doctor.signals import last_values
from qkfuse.doctor.text import listed_findings, printable, wrap
from qkfuse.doctor.timeline import Timeline
from qkfuse.errors import InputError
from qkfuse.runlog import Columns, Run, Series
from qkfuse.runlog.read import read_stages
from qkfuse.runlog.writer import strict_json

_MOST_REMARKS = 5
_NOTED_EVENTS = ("unmeasured", "optimizer_state_lost", "updates_lost")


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
        return VERDICTS.get(self._deciding_kind, "healthy")

    @property
    def _deciding_kind(self) -> str:
        """The gravest kind of finding. Empty for a healthy run."""
        kinds = {finding.kind for finding in self.findings}
        return next((kind for kind in VERDICTS if kind in kinds), "")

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
        if not (deciding := self._deciding_kind):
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


@np.errstate(all="ignore")  # a diverged run may hold any value
def _judge(run: Run) -> Diagnosis:
    found = examine(run)
    findings = [finding for finding in found if finding.kind not in HARMLESS]
    harmless = [finding for finding in found if finding.kind in HARMLESS]
    timeline = Timeline(run, findings)
    causes = find_causes(timeline)
    return Diagnosis(run, findings, harmless, causes, *advise(timeline, causes))
