"""Gathers the study's runs into study/results.csv, prints its tables, and draws its plot (with matplotlib).

python study/collect.py runs/
"""

import csv
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt

from qkfuse.fuses import RECIPES, Fuses
from qkfuse.integrations.transformers.record import FIRST_RECIPES
from qkfuse.lab.experiment import SIZES
from qkfuse.lab.folder import RESULTS_NAME, read_json
from qkfuse.lab.results import Result, read_results
from qkfuse.lab.summary import cells, lr_sensitivity

ROOT = Path(__file__).parents[1]
COLUMNS = (
    *("recipe", "lr", "seed", "val_loss", "initial_loss", "spikes", "interrupted"),
    *("max_logit", "min_entropy", "log_z", "log_z_std", "device"),
)
SWEEP = (3e-4, 3e-3, 3e-2, 3e-1)
SWEPT_SIZES = ("micro", "tiny", "medium")
PLOTTED = ("none", "softcap", "qk-clip", "qk-norm", "pretrain", "anneal", "release")


def setting_name(experiment: dict) -> str:
    model = experiment["model"]
    own_name = model if isinstance(model, str) else f"width {model['width']}"
    name = next((size for size, shape in SIZES.items() if shape._asdict() == model), own_name)
    unusual = {
        "fp16": experiment["dtype"] == "fp16",
        "late decay": experiment["decay_from"] > 0,
        "no weight decay": experiment["independent_decay"] == 0,
    }
    return ", ".join([name, *(label for label, holds in unusual.items() if holds)])


def gather(root: Path) -> dict[str, list[Result]]:
    """By setting. A candidate that became a recipe takes its name, and a run made twice counts once."""
    # These two have the fuses of version 0.1, whose runs these are.
    first = {"pretrain": Fuses.of("qk-norm+z-loss"), "finetune": Fuses.from_dict(FIRST_RECIPES["finetune"])}
    names = {fuses: name for name, fuses in {**RECIPES, **first}.items()}
    settings: dict[str, dict] = defaultdict(dict)
    for path in sorted(root.rglob(RESULTS_NAME)):
        runs = settings[setting_name(read_json(path)["experiment"])]
        for result in read_results(path.parent):
            named = replace(result, recipe=names.get(Fuses.from_dict(result.fuses), result.recipe))
            runs.setdefault(named.key, named)
    return {setting: list(runs.values()) for setting, runs in sorted(settings.items())}


def write_csv(settings: dict[str, list[Result]]) -> None:
    with (ROOT / "study/results.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["setting", *COLUMNS])
        for setting, results in settings.items():
            for result in sorted(results, key=lambda result: result.key):
                values = (getattr(result, column) for column in COLUMNS)
                writer.writerow([setting, *(f"{v:.5g}" if isinstance(v, float) else v for v in values)])


def swept(results: list[Result], rates: tuple[float, ...]) -> list[Result]:
    """The runs at `rates`. A seed that a recipe had at one rate only would skew its curve."""
    uses = Counter((result.recipe, result.seed) for result in results)
    return [result for result in results if result.lr in rates and uses[result.recipe, result.seed] > 1]


def print_table(setting: str, results: list[Result]) -> None:
    """Each seed's loss, and the sensitivity where a recipe has every rate of the sweep."""
    rates = sorted({result.lr for result in results})
    print(f"\n{setting}\n\n| recipe | {' | '.join(f'{rate:g}' for rate in rates)} | to 3e-2 | to 3e-1 |")
    print(f"|{' --- |' * (len(rates) + 3)}")
    for recipe in dict.fromkeys(result.recipe for result in results):
        own = sorted((result for result in results if result.recipe == recipe), key=lambda r: r.seed)
        losses = {cell.lr: " / ".join(f"{loss:.3f}" for loss in cell.losses) for cell in cells(own)}
        row = [losses.get(rate, "") for rate in rates]
        for sweep in (SWEEP[:-1], SWEEP):
            whole = losses.keys() >= set(sweep)
            row.append(f"{lr_sensitivity(swept(own, sweep))[recipe]:.3f}" if whole else "")
        print(f"| {recipe} | {' | '.join(row)} |")


def plot(settings: dict[str, list[Result]]) -> None:
    figure, panels = plt.subplots(1, len(SWEPT_SIZES), figsize=(10, 3.2), layout="constrained")
    for panel, setting in zip(panels, SWEPT_SIZES, strict=True):
        grid = cells(swept(settings[setting], SWEEP))
        for recipe in PLOTTED:
            line = [cell for cell in grid if cell.recipe == recipe]
            panel.semilogx([c.lr for c in line], [c.bounded_loss for c in line], ".-", label=recipe)
        panel.set(title=setting, xlabel="learning rate")
    panels[0].set_ylabel("validation loss")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(ROOT / "docs/lr-sensitivity.png", dpi=100)


if __name__ == "__main__":
    gathered = gather(Path(sys.argv[1]))
    write_csv(gathered)
    for name, runs in gathered.items():
        print_table(name, runs)
    plot(gathered)
