"""Silent divergence: a sweep of learning rates, each run beside its QK-norm twin. See README.md."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import qkfuse
from qkfuse.doctor.findings import UNSTABLE
from study.failures.cases import HALVES
from study.failures.runs import folder_of, outcome_of
from study.failures.scoring import share
from study.failures.training import Setup

_LEARNING_RATES = (1, 3, 8, 16, 32)  # times the task's own
_SEEDS = {"tune": 1, "score": 2}
_STEPS = 300
_HARM, _CHANCE = 0.1, 0.05  # nats


@dataclass(frozen=True)
class Point:
    setup: Setup
    behind_twin: float
    behind_cooler: float
    """How far it ends behind the best run with a lower learning rate, and the same fuses."""
    alarm: float
    """The step of the first finding on a head."""
    is_calm: bool


def sweep(root: Path, half: str) -> Iterator[Point]:
    for base in HALVES[half]["silent"]:
        for seed in range(base.seed, base.seed + 100 * _SEEDS[half], 100):
            for recipe in (None, "qk-norm"):
                cooler: list[float] = []
                for lr in _LEARNING_RATES:
                    setup = replace(
                        base, seed=seed, steps=_STEPS, warmup=30, decay=True, lr=lr, recipe=recipe
                    )
                    end, twin = (
                        outcome_of(root, setup).end,
                        outcome_of(root, replace(setup, recipe="qk-norm")),
                    )
                    findings = qkfuse.diagnose(folder_of(root, setup)).findings
                    alarm = min((f.step for f in findings if f.evidence.get("layer")), default=math.inf)
                    is_calm = not any(finding.kind in UNSTABLE for finding in findings)
                    yield Point(setup, end - twin.end, end - min(cooler, default=end), alarm, is_calm)
                    cooler.append(end)


_DEFINITIONS: dict[str, tuple[Callable[[Point], bool], Callable[[Point], bool]]] = {  # diverged, and sound
    "past its best": (
        lambda point: min(point.behind_twin, point.behind_cooler) >= _HARM,
        lambda point: point.behind_cooler < _CHANCE,
    ),
    "behind its twin": (
        lambda point: point.behind_twin >= _CHANCE,
        lambda point: point.behind_twin < _CHANCE,
    ),
}


def print_silent(points: list[Point]) -> None:
    print(
        "| model | seed | lr | fuse | behind its twin | behind a cooler run | first alarm |\n|" + " --- |" * 7
    )
    for each in points:
        setup, alarm = each.setup, f"{each.alarm}{'' if each.is_calm else ', with a spike'}"
        gaps = f"{each.behind_twin:.2f} | {each.behind_cooler:.2f}"
        print(f"| {setup.task} | {setup.seed} | {setup.lr} | {setup.recipe or ''} | {gaps} | {alarm} |")
    print("\n| diverged means | flagged in the first third | sound runs flagged |\n| --- | --- | --- |")
    calm = [point for point in points if point.is_calm]
    for name, (has_diverged, is_sound) in _DEFINITIONS.items():
        early = share(point.alarm <= _STEPS / 3 for point in calm if has_diverged(point))
        false = share(point.alarm < math.inf for point in calm if is_sound(point))
        print(f"| {name} | {early} | {false} |")
