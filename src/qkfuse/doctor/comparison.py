"""Several runs side by side."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from qkfuse.doctor.diagnosis import Diagnosis
from qkfuse.doctor.findings import figure, listed
from qkfuse.runlog import Run

CLEAR_GAP = 0.05  # nats: with one seed, less than this may well be chance


@dataclass(frozen=True)
class Entry:
    """One set-up in a comparison."""

    name: str
    losses: Sequence[float]
    """The last loss of each seed: infinite for one that failed."""

    @property
    def loss(self) -> float:
        return fmean(self.losses)

    @property
    def seed_range(self) -> float:
        return max(self.losses) - min(self.losses)

    def ties(self, other: "Entry") -> bool:
        """Whether the two means differ by no more than the seeds of either do."""
        several = min(len(self.losses), len(other.losses)) > 1
        finished = math.isfinite(self.loss + other.loss)
        return several and finished and abs(self.loss - other.loss) <= max(self.seed_range, other.seed_range)


def ranking(entries: Sequence[Entry], which_loss: str, *, in_nats: bool) -> Iterator[str]:
    """Sentences on which entry won, and whether its lead means anything. One must have a finite loss."""
    best, *rivals = sorted((each for each in entries if math.isfinite(each.loss)), key=lambda each: each.loss)
    seeds, form = len(best.losses), ".3f" if in_nats else ".4g"
    over = f", as the mean of {seeds} seeds" if seeds > 1 else ""
    yield f"The lowest {which_loss} loss is {best.loss:{form}}, with {best.name}{over}."
    tied = [each.name for each in rivals if each.ties(best)]
    close = [each.name for each in rivals if in_nats and seeds == 1 and each.loss - best.loss < CLEAR_GAP]
    if tied:
        yield f"That is a tie with {listed(tied)}: the difference is inside the spread between seeds."
    elif close:
        advice = "one seed cannot tell them apart, so try three"
        yield f"That is within {CLEAR_GAP} nat of {listed(close)}: {advice}."
    elif rivals:
        gap = f"{rivals[0].loss - best.loss:{form}}{' nat' if in_nats else ''}"
        yield f"Next comes {rivals[0].name}, {gap} behind."


def labels(diagnoses: Sequence[Diagnosis]) -> list[str]:
    """A different name for each run: its own, with its folder or its place in the list where needed."""
    names = [diagnosis.run.name for diagnosis in diagnoses]
    folders = [Path(diagnosis.run.source).absolute().parent for diagnosis in diagnoses]
    prefixes = [f.parent.name if f.name == name else f.name for f, name in zip(folders, names, strict=True)]
    uses = Counter(names)
    longer = [
        f"{prefix}/{name}" if uses[name] > 1 else name for prefix, name in zip(prefixes, names, strict=True)
    ]
    uses = Counter(longer)
    return [f"{names[index]} ({index + 1})" if uses[name] > 1 else name for index, name in enumerate(longer)]


def _loss_text(loss: float) -> str:
    return f"{loss:.3f}" if abs(loss) < 1000 else figure(loss)


def comparison_table(diagnoses: Sequence[Diagnosis]) -> list[dict[str, str]]:
    """A row of text for each run. A figure that no run has gets no column."""
    formats: dict[str, tuple[str, Callable[[Any], str]]] = {
        "last_step": ("steps", "{:,}".format),
        "final_loss": ("loss", _loss_text),
        "val_loss": ("val loss", _loss_text),
        "max_logit": ("max logit", figure),
        "lowest_entropy": ("lowest entropy", "{:.2f}".format),
    }
    rows = [
        {"run": label, "verdict": diagnosis.verdict.replace("_", " "), "spikes": str(diagnosis.spikes)}
        for label, diagnosis in zip(labels(diagnoses), diagnoses, strict=True)
    ]
    figures = [diagnosis.figures for diagnosis in diagnoses]
    for key, (heading, as_text) in formats.items():
        if any(run[key] is not None for run in figures):
            for row, run in zip(rows, figures, strict=True):
                row[heading] = "–" if run[key] is None else as_text(run[key])
    return rows


def _settings(run: Run) -> tuple[object, ...] | None:
    """What the record shows of a run's set-up, other than its fuses."""
    lr = run.series.get("lr")
    if run.header is None or lr is None:
        return None
    return float(lr.values[0]), run.header.total_steps, run.header.dtype, run.header.metadata.get("seed")


def _twin_lessons(runs: dict[str, Diagnosis], losses: dict[str, float]) -> Iterator[str]:
    """What a sound run with QK-norm says about one that differs only in its fuses."""
    fuses = {name: d.run.header.fuses for name, d in runs.items() if d.run.header and _settings(d.run)}
    set_up = {name: (_settings(runs[name].run), each.update_limit) for name, each in fuses.items()}
    plainest_first = sorted(fuses, key=lambda name: len(fuses[name].settings()))
    sound = [name for name in plainest_first if fuses[name].qk_norm and not runs[name].needs_attention]
    for plain in (name for name in plainest_first if not fuses[name].qk_norm):
        twin = next((name for name in sound if set_up[name] == set_up[plain]), None)
        if twin is None:
            continue
        if runs[plain].verdict not in ("healthy", "inconclusive"):
            yield f'QK-norm cures "{plain}" (see "{twin}"): if nothing else differs, the cause was q·k.'
        elif {plain, twin} <= losses.keys() and losses[twin] > losses[plain] + CLEAR_GAP:
            remedy = "give it a higher learning rate, and if that fails try the anneal or release"
            yield f'"{twin}" is stable, but worse than "{plain}": {remedy}.'


def conclusion(diagnoses: Sequence[Diagnosis]) -> str:
    """One paragraph on one run or several."""
    if len(diagnoses) == 1:
        return diagnoses[0].headline
    runs = dict(zip(labels(diagnoses), diagnoses, strict=True))
    by_verdict: dict[str, list[str]] = {}
    for name, diagnosis in runs.items():
        by_verdict.setdefault(diagnosis.verdict.replace("_", " ").capitalize(), []).append(name)
    sentences = [f"{verdict}: {', '.join(names)}." for verdict, names in by_verdict.items()]

    # Every run is measured by the same kind of loss.
    figures = {
        name: d.figures
        for name, d in runs.items()
        if d.verdict not in ("diverged", "stalled", "inconclusive")
    }
    key = "val_loss" if all(run["val_loss"] is not None for run in figures.values()) else "final_loss"
    losses = {
        name: loss for name, run in figures.items() if (loss := run[key]) is not None and math.isfinite(loss)
    }
    if len(losses) > 1:
        entries = [Entry(f'"{name}"', [loss]) for name, loss in losses.items()]
        sentences += ranking(entries, "validation" if key == "val_loss" else "training", in_nats=False)
        if len({figures[name]["last_step"] for name in losses}) > 1:
            sentences.append("The runs differ in length, so their last losses may not compare.")
    return " ".join([*sentences, *islice(_twin_lessons(runs, losses), 1)])
