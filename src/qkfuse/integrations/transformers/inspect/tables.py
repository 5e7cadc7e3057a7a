"""The parts of a printed inspection, each as lines of text."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from qkfuse.attach.harm import MOST_HARM
from qkfuse.doctor import Finding
from qkfuse.doctor.checkpoints import extreme_head
from qkfuse.doctor.text import printable
from qkfuse.integrations.transformers.inspect.measure import Measurement, Trial
from qkfuse.rules.precision import Headroom
from qkfuse.runlog import Run

_WIDTH = 100
_HEADS_IN_A_ROW = 12
_GRIDS = {
    "max_logit": "Max logit of each head, before any cap",
    "spread": "Spread of each head: the largest row max minus row mean",
    "entropy": "Entropy of each head, in nats",
}
_SOUND = "Its logits fit fp16 and bf16. Heads with an entropy near 0 are usual in a trained model."


def findings(found: list[Finding]) -> list[str]:
    texts = [f"- {finding.message}" for finding in found] or [_SOUND]
    return [line for text in texts for line in textwrap.wrap(text, _WIDTH, subsequent_indent="  ")]


def grids(checkpoint: Measurement) -> dict[str, list[str]]:
    return {title: list(_grid(checkpoint, statistic)) for statistic, title in _GRIDS.items()}


def as_text(sections: dict[str, list[str]]) -> str:
    return "\n\n".join(
        "\n  ".join(printable(line) for line in (title, *lines)) for title, lines in sections.items() if lines
    )


def _number(value: float | None, digits: int = 1) -> str:
    return "" if value is None else f"{value:,.{0 if abs(value) >= 1000 else digits}f}"


def _table(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> list[str]:
    """Columns are aligned to the right, other than those in `left`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{x:{'<' if i in left else '>'}{widths[i]}}" for i, x in enumerate(row)).rstrip()
        for row in rows
    ]


def _grid(checkpoint: Measurement, statistic: str) -> Iterator[str]:
    digits = 2 if statistic == "entropy" else 1
    cells = {layer: [_number(x, digits) for x in each[statistic]] for layer, each in checkpoint.heads.items()}
    count = max(map(len, cells.values()))
    for start in range(0, count, _HEADS_IN_A_ROW):
        heads = range(start, min(start + _HEADS_IN_A_ROW, count))
        rows = [[f"layer {name}", *(x[i] if i < len(x) else "" for i in heads)] for name, x in cells.items()]
        yield from _table([["head", *map(str, heads)], *rows])


def overview(checkpoint: Measurement, run: Run) -> list[str]:
    extremes = {
        "max attention logit": extreme_head(run, "max_logit", -1),
        "max spread": extreme_head(run, "spread", -1),
        "lowest entropy": extreme_head(run, "entropy", -1, lowest=True),
    }
    output = {
        "log Z": checkpoint.log_z,
        "largest output logit": checkpoint.max_output_logit,
        "largest activation": checkpoint.max_activation,
    }
    rows = [
        ["loss", _number(checkpoint.loss, 3), ""],
        *([name, _number(x, 3), f"layer {layer} head {head}"] for name, (x, layer, head) in extremes.items()),
        *([name, _number(value, 3), ""] for name, value in output.items()),
    ]
    return _table([row for row in rows if row[1]], left=(0, 2))


def headroom(rooms: dict[str, dict[str, Headroom]]) -> list[str]:
    def describe(room: Headroom) -> str:
        if math.isnan(room.times):
            return "unknown"
        if room.times < 1:
            return f"overflows: {1 / room.times:.3g}x the range"
        times = f"{room.times:,.1f}" if room.times < 1e6 else f"{room.times:.0e}"
        return f"{times}x to overflow, steps of {room.rounding:,.4g}"

    sides = next(iter(rooms.values()))
    rows = [[side, *(describe(each[side]) for each in rooms.values())] for side in sides]
    return _table([["", *rooms], *rows], left=(0, 1, 2))


def trials(tried: list[Trial]) -> list[str]:
    def row(trial: Trial) -> list[str]:
        if trial.change is None:
            return [trial.recipe, "", "", trial.note]
        effect = "Harmless." if trial.harmless else f"Harmful: over {MOST_HARM}."
        return [trial.recipe, f"{trial.loss:.3f}", f"{trial.change:+z.3f}", f"{effect} {trial.note}"]

    return _table([["recipe", "loss", "change", ""], *map(row, tried)], left=(0, 3)) if tried else []


def trend(checkpoints: list[Measurement], run: Run) -> list[str]:
    labels = [Path(each.name).name for each in checkpoints]
    if len(set(labels)) < len(labels):
        labels = [each.name for each in checkpoints]
    rows = [
        [
            label,
            _number(each.loss, 3),
            _number(extreme_head(run, "max_logit", step)[0]),
            _number(extreme_head(run, "spread", step)[0]),
            _number(extreme_head(run, "entropy", step, lowest=True)[0], 3),
            _number(each.log_z),
        ]
        for step, (label, each) in enumerate(zip(labels, checkpoints, strict=True))
    ]
    header = ["checkpoint", "loss", "max logit", "max spread", "lowest entropy", "log Z"]
    return _table([header, *rows]) if len(rows) > 1 else []
