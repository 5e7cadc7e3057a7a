"""What `train` and `compare` show in the terminal."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from qkfuse.doctor.text import printable
from qkfuse.lab.display import ArmWatcher, Display
from qkfuse.lab.experiment import Arm, Experiment
from qkfuse.lab.plan import Plan

_MOST_BARS = 16
_LINES_A_RUN = 5
_STYLES = {"healthy": "green", "diverged": "red", "spikes": "yellow", "silent": "yellow", "best": "bold"}
_FOLDED = {"perplexity": "per-\nplexity", "interrupted": "inter-\nrupted", "tokens/s": "tokens\n/s"}


class Screen(Display):
    """Progress and notes go to stderr, and results to stdout. Users' text is never read as markup."""

    def __init__(self, *, alarms: bool, quiet: bool = False) -> None:
        self.alarms = alarms
        self.out, self.side = (
            Console(stderr=stderr, quiet=quiet, markup=False, highlight=False, emoji=False)
            for stderr in (False, True)
        )

    def note(self, text: str) -> None:
        self.side.print(printable(text), soft_wrap=True)

    def introduce(self, plan: Plan, folder: Path) -> None:
        experiment, arms = plan.experiment, plan.experiment.arms()
        rates = ", ".join(dict.fromkeys(f"{arm.lr:g}" for arm in arms))
        self.note(
            f"Model: {experiment.model or 'the built-in decoder'}, {plan.count_parameters() / 1e6:,.1f}M "
            f"parameters{', trained' * experiment.pretrained}, {experiment.dtype}"
        )
        self.note(f"Data:  {plan.corpus.name}, {len(plan.batches().tokens):,} tokens")
        self.note(
            f"Runs:  {len(arms)} × {experiment.steps:,} steps of {experiment.batch * experiment.context:,} "
            f"tokens, at a learning rate of {rates}"
        )
        self.note(f"Out:   {folder}")

    def paused(self, folder: Path) -> None:
        self.note(f"Interrupted. The same command goes on from what is saved in {folder}.")

    @contextmanager
    def progress(self, experiment: Experiment, arms: Sequence[Arm]) -> Iterator[ArmWatcher]:
        """A bar for each arm. Where the output is a file, a few lines for each instead."""
        steps, label = experiment.steps, experiment.label
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[loss]}"),
            TimeRemainingColumn(elapsed_when_finished=True),
        )
        bars = Progress(
            TextColumn("{task.description}", markup=False),
            *columns,
            console=self.side,
            refresh_per_second=4,
            disable=not self.side.is_terminal,
        )
        crowded = len(arms) > _MOST_BARS  # then only the arms in training are shown, under one bar for all
        whole = bars.add_task("all runs", total=len(arms), visible=crowded, loss="")
        tasks: dict[Arm, TaskID] = {
            arm: bars.add_task(printable(label(arm)), start=False, total=steps, visible=not crowded, loss="")
            for arm in arms
        }
        seen = dict.fromkeys(arms, 0)

        def watch(arm: Arm, step: int, loss: float) -> None:
            if step == seen[arm]:
                return
            bars.start_task(tasks[arm])
            bars.update(
                tasks[arm], completed=step, loss=f"loss {loss:.3f}", visible=not crowded or step < steps
            )
            bars.advance(whole, step == steps)
            gap = min(max(steps // _LINES_A_RUN, 1), 1000)
            if bars.disable and (step // gap > seen[arm] // gap or step == steps):
                self.note(f"{label(arm)}: step {step:,} of {steps:,}, loss {loss:.3f}")
            seen[arm] = step

        def show_alarm(record: logging.LogRecord) -> bool:
            if self.alarms:
                self.note(record.getMessage())
            return False

        logger = logging.getLogger("qkfuse")
        logger.addFilter(show_alarm)
        try:
            with bars:
                yield watch
        finally:
            logger.removeFilter(show_alarm)

    def results(self, rows: Sequence[Mapping[str, str]], conclusion: str, written: Sequence[Path]) -> None:
        """A figure is never cut short: headings fold, and a table that is still too wide runs over."""
        for folded in (False, True):
            table = _table(rows, folded)
            width = self.out.measure(table, options=self.out.options.update_width(10_000)).maximum
            if width <= self.out.width or not self.out.is_terminal:
                break
        table.width = width
        self.out.print("", table, "", sep="\n", crop=False)
        self.out.print(printable(conclusion), width=min(self.out.width, 100))
        self.out.print()
        for path in written:
            self.out.print(printable(f"Wrote {path}"), soft_wrap=True)


def _table(rows: Sequence[Mapping[str, str]], folded: bool) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0 if folded else (0, 1, 0, 0))
    for heading in rows[0]:
        shown = _FOLDED.get(heading, heading.replace(" ", "\n")) if folded else heading
        table.add_column(shown, justify="left" if heading in ("recipe", "verdict") else "right", no_wrap=True)
    for row in rows:
        table.add_row(
            *(Text(text, _STYLES.get(text.split()[0], "")) for text in map(printable, row.values()))
        )
    return table
