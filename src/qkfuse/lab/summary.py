"""From results to a table and a conclusion."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from qkfuse.doctor.comparison import CLEAR_GAP, Entry, ranking
from qkfuse.doctor.findings import GRAVEST_FIRST, counted, figure, listed
from qkfuse.fuses import Fuses
from qkfuse.lab.experiment import RESCUE
from qkfuse.lab.results import Result, perplexity

_MISSING = "–"


@dataclass(frozen=True)
class Cell(Entry):
    """The runs of one recipe at one rate, one for each seed."""

    recipe: str
    lr: float
    runs: Sequence[Result]

    @property
    def bounded_loss(self) -> float:
        """The mean, where a run that ended worse than it began counts as if it had not trained."""
        starts = (run.initial_loss or math.inf for run in self.runs)
        return fmean(map(min, self.losses, starts))

    @property
    def max_logit(self) -> float | None:
        return _over((run.max_logit for run in self.runs), max)

    @property
    def min_entropy(self) -> float | None:
        return _over((run.min_entropy for run in self.runs), min)

    @property
    def verdict(self) -> str:
        """The worst seed's, with a count if the seeds differ."""
        counts = Counter(run.verdict for run in self.runs)
        worst = next(verdict for verdict in GRAVEST_FIRST if counts[verdict])
        share = f" ({counts[worst]} of {len(self.runs)})" if len(counts) > 1 else ""
        return worst.replace("_", " ") + share


def _over(values: Iterable[float | None], combine: Callable[[list[float]], float]) -> float | None:
    known = [value for value in values if value is not None]
    return combine(known) if known else None


def cells(results: Iterable[Result]) -> list[Cell]:
    """By rate, and within a rate in the order of the results."""
    groups: dict[tuple[str, float], list[Result]] = {}
    for result in results:
        groups.setdefault((result.recipe, result.lr), []).append(result)
    several_rates = len({lr for _, lr in groups}) > 1
    grid = []
    for (recipe, lr), runs in groups.items():
        losses = [math.inf if run.val_loss is None else run.val_loss for run in runs]
        grid.append(Cell(f"{recipe} at {lr:g}" if several_rates else recipe, losses, recipe, lr, runs))
    return sorted(grid, key=lambda cell: cell.lr)


def _best(among: Iterable[Cell]) -> Cell:
    return min(among, key=lambda cell: cell.loss)


def lr_sensitivity(results: Iterable[Result]) -> dict[str, float]:
    """For each recipe run at several rates: the mean over rates of min(loss, initial loss), less its best."""
    losses: dict[str, list[float]] = {}
    for cell in cells(results):
        losses.setdefault(cell.recipe, []).append(cell.bounded_loss)
    return {
        recipe: fmean(values) - min(values)
        for recipe, values in losses.items()
        if len(values) > 1 and math.isfinite(sum(values))
    }


def _text(value: float | None, form: str) -> str:
    if value is None or not math.isfinite(value):
        return _MISSING
    return format(value, form if abs(value) < 1e7 else ".1e")


def _gap(cell: Cell, best: Cell) -> str:
    if cell is best and math.isfinite(cell.loss):
        return "best"
    return "tie" if cell.ties(best) else _text(cell.loss - best.loss, "+.3f")


def table(results: Sequence[Result]) -> list[dict[str, str]]:
    """A row for each recipe at each rate. A column that would say nothing is left out."""
    grid, sensitivity = cells(results), lr_sensitivity(results)
    several_rates = len({cell.lr for cell in grid}) > 1
    several_seeds = any(len(cell.runs) > 1 for cell in grid)
    rows = []
    for cell in grid:
        stopped = sum(run.interrupted for run in cell.runs)
        how_many = f"{stopped} of {len(cell.runs)}" if several_seeds else "yes"
        row = {
            "recipe": cell.recipe,
            "lr": several_rates and f"{cell.lr:g}",
            "val loss": _text(cell.loss, ".3f"),
            "seed spread": several_seeds and _text(cell.seed_range if len(cell.runs) > 1 else None, ".3f"),
            "vs best": len(grid) > 1 and _gap(cell, _best(c for c in grid if c.lr == cell.lr)),
            "perplexity": _text(perplexity(cell.loss), ",.2f"),
            "spikes": f"{fmean(run.spikes for run in cell.runs):.3g}",
            "interrupted": how_many if stopped else "no",
            "max logit": _MISSING if cell.max_logit is None else figure(cell.max_logit),
            "lowest entropy": _text(cell.min_entropy, ".2f"),
            "verdict": cell.verdict,
            "tokens/s": _text(_over((run.tokens_per_second for run in cell.runs), fmean), ",.0f"),
            "LR sensitivity": several_rates and _text(sensitivity.get(cell.recipe), ".3f"),
        }
        rows.append({heading: text for heading, text in row.items() if isinstance(text, str)})
    return rows


def conclusion(results: Sequence[Result]) -> str:
    """One paragraph, in which every claim is read off the results."""
    grid = cells(results)
    best = _best(grid)
    if len(results) == 1:
        return results[0].summary
    if not math.isfinite(best.loss):
        return "No recipe finished with a finite loss on every seed. Lower the learning rate."
    several_rates = len({cell.lr for cell in grid}) > 1
    recipes = dict.fromkeys(cell.recipe for cell in (best, *grid))
    at_best_rates = [_best(cell for cell in grid if cell.recipe == recipe) for recipe in recipes]
    sentences = [*_unprotected(grid, several_rates), *ranking(at_best_rates, "validation", in_nats=True)]
    if best.loss > (start := best.runs[0].initial_loss or math.inf):
        sentences.append(f"Even that is worse than the {start:.3f} before training: lower the learning rate.")
    if failed := [cell for cell in grid if not math.isfinite(cell.loss) and _is_fused(cell)]:
        names = listed([cell.name for cell in failed])
        sentences.append(f"{names} did not finish with a finite loss.")
    if len(sensitivity := lr_sensitivity(results)) > 1:
        ranked = [
            f"{sensitivity[name]:.3f} for {name}" for name in sorted(sensitivity, key=sensitivity.__getitem__)
        ]
        sentences.append(f"LR sensitivity, where less is better, is {listed(ranked)}.")
    if any(run.verdict == "inconclusive" for run in results):
        sentences.append("The runs are too short to judge their stability.")
    return " ".join(sentences)


def _is_fused(cell: Cell) -> bool:
    return Fuses.from_dict(cell.runs[0].fuses) != Fuses() or RESCUE in cell.recipe.split("+")


def _unprotected(grid: list[Cell], several_rates: bool) -> Iterator[str]:
    """What going without a fuse cost, at the rate where it cost most."""
    fused = [cell for cell in grid if _is_fused(cell) and math.isfinite(cell.loss)]
    pairs = [
        (plain, _best(rivals))
        for plain in grid
        if not _is_fused(plain) and (rivals := [cell for cell in fused if cell.lr == plain.lr])
    ]
    if not pairs:
        return
    plain, rival = max(pairs, key=lambda pair: pair[0].loss - pair[1].loss)
    gap, spikes = plain.loss - rival.loss, sum(run.spikes for run in plain.runs)
    opening = f"With no fuse{f', at {plain.lr:g},' if several_rates else ''} the model"
    if not math.isfinite(gap):
        yield f"{opening} did not finish with a finite loss, and with {rival.recipe} it did."
    elif gap <= 0 or plain.ties(rival) or (len(plain.runs) == 1 and gap < CLEAR_GAP):
        yield f"No fuse brings a clear gain in loss here, and the verdict without one is: {plain.verdict}."
        return
    else:
        signs = f"after {counted(spikes, 'spike')}" if spikes else "with no spike to warn of it"
        yield f"{opening} ends {gap:.2f} nat worse than with {rival.recipe}, {signs}."
    if plain.max_logit and rival.max_logit and None not in (plain.min_entropy, rival.min_entropy):
        yield (
            f"Its attention logits reach {figure(plain.max_logit)} against {figure(rival.max_logit)}, and "
            f"its lowest head entropy is {plain.min_entropy:.2f} against {rival.min_entropy:.2f}."
        )
