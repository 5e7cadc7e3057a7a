"""Gives each row of a log its step, and puts a series in order when steps repeat."""

import numpy as np
import polars as pl

from qkfuse.errors import InputError
from qkfuse.runlog.columns import role_of
from qkfuse.runlog.readers.choose import candidates, refuse_unreadable
from qkfuse.runlog.readers.console import FIELD_COUNT, PROGRESS
from qkfuse.runlog.readers.sheet import Sheet
from qkfuse.runlog.run import Series, surviving


def _mostly_changes(steps: pl.Series) -> bool:
    return (steps.diff() != 0).sum() >= 0.8 * (len(steps) - 1) and steps.null_count() <= 0.2 * len(steps)


def _is_whole(steps: pl.Series) -> bool:
    return bool((steps == steps.round()).all())


def _own_steps(frame: pl.DataFrame, name: str, others: list[str], has_loss: pl.Series) -> pl.Series:
    """A validation line may call its step otherwise, or have none. A training loss with none is a summary."""
    steps = frame[name].fill_nan(None)
    if name == PROGRESS:  # a bar at 0 still shows the loss of the epoch before
        steps = steps.replace(0, None)
    named = [other for other in others if other != name and (role := role_of(other)) and role.rank <= 2]
    any_step = frame.select(pl.coalesce(steps, *named).fill_nan(None)).to_series()
    return steps.zip_with(has_loss, any_step.forward_fill().fill_null(0))


def _borrowed_steps(cells: pl.Series) -> pl.Series:
    """Steps from the lines nearby. A bar is redrawn after each print."""
    steps = cells.fill_nan(None)
    return (steps.backward_fill() if cells.name == PROGRESS else steps).forward_fill()


def find_steps(sheet: Sheet, frame: pl.DataFrame, chosen: dict[str, str]) -> tuple[str, np.ndarray]:
    """The step column's name, and the step of each row: NaN for a row that does not count."""
    losses = frame[chosen["loss"]]
    has_loss = losses.is_not_null()
    epochs = frame[chosen["epoch"]].fill_nan(None) if "epoch" in chosen else None
    names = candidates(sheet, frame, "step")
    on_loss_rows = [name for name in names if frame[name].filter(has_loss).count() > has_loss.sum() / 2]
    for name in dict.fromkeys((*on_loss_rows, *names)):
        is_own = name in on_loss_rows
        refuse_unreadable(sheet, [name] if is_own else [])
        logged = _own_steps(frame, name, names, has_loss) if is_own else _borrowed_steps(frame[name])
        steps = _across_epochs(logged, epochs, losses)
        if not is_own and surviving(steps[has_loss.to_numpy()]).mean() < 0.8:
            continue  # it does not count up with the losses
        if _is_whole(logged) and logged.filter(has_loss).n_unique() >= min(2, has_loss.sum()):
            if (steps > logged.to_numpy()).any():
                sheet.notes.append("The step starts again in each epoch. Steps here run on across epochs.")
            if FIELD_COUNT in frame.columns and "val_loss" in chosen:
                steps = _place_validation(name, steps, has_loss, frame[chosen["val_loss"]].is_not_null())
            return name, steps
        if "step" in sheet.given:
            raise InputError(f"{sheet.path}: {name!r} does not hold whole numbers that count up.")
    if epochs is not None and _is_whole(epochs) and _mostly_changes(epochs.forward_fill().filter(has_loss)):
        sheet.notes.append("The log has no step column, so each step here is an epoch.")
        return chosen["epoch"], epochs.forward_fill().to_numpy()
    sheet.notes.append("The log has no step column, so steps here count the logged losses.")
    return "(row number)", _count_rows(has_loss.to_numpy(), epochs)


def _count_rows(has_loss: np.ndarray, epochs: pl.Series | None) -> np.ndarray:
    kept = np.ones(len(has_loss), dtype=bool)
    if epochs is not None:  # an epoch that goes back is a restart
        epoch = epochs.forward_fill().fill_null(0).to_numpy()
        went_back = np.where(np.diff(epoch, append=np.inf) < 0, np.roll(epoch, -1), np.inf)
        kept = epoch < np.minimum.accumulate(went_back[::-1])[::-1]
    return np.where(kept, np.cumsum(has_loss & kept), np.nan)


def _place_validation(
    name: str, steps: np.ndarray, has_loss: pl.Series, has_val_loss: pl.Series
) -> np.ndarray:
    """A validation line may count its own batches. It then takes the step of the training line above it."""
    trained = pl.Series(steps, nan_to_null=True).set(~has_loss, None)
    above, below = trained.forward_fill().to_numpy(), trained.backward_fill().to_numpy()
    is_misplaced = ((steps < above) | (steps > below)) & ~(below < above)  # unless the run went back
    return np.where((is_misplaced | (name == PROGRESS)) & has_val_loss.to_numpy(), above, steps)


def _across_epochs(logged: pl.Series, epochs: pl.Series | None, losses: pl.Series) -> np.ndarray:
    """Makes a counter that starts again in each epoch run on, so that it is not taken for a restart."""
    steps = logged.to_numpy()
    rows = np.flatnonzero(losses.is_not_null().to_numpy() & np.isfinite(steps))
    step = steps[rows]
    if epochs is not None:
        epoch = epochs.forward_fill().fill_null(0).to_numpy()
    elif logged.name == PROGRESS and len(starts := _unnamed_epochs(step, losses.to_numpy()[rows])):
        epoch = np.searchsorted(rows[starts], np.arange(len(steps)), side="right")
    else:
        return steps
    if not ((np.diff(step) < 0) & (np.diff(epoch[rows]) >= 1)).any():
        return steps
    epoch_length = step.max() + (step.min() == 0)
    return steps + np.maximum(np.floor(epoch) - epoch[rows].min(), 0) * epoch_length


def _unnamed_epochs(steps: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Where a bar starts again, if the loss goes on from where it was. A new trial begins high again."""
    starts = stage_starts(steps, 2)
    if not len(starts):
        return starts
    first, second = losses[: starts[0]], losses[starts[0] :]
    began, ended, went_on = (np.median(part) for part in (first[:3], first[-3:], second[:3]))
    return starts if abs(went_on - ended) < abs(went_on - began) else starts[:0]


def _is_unsorted(steps: np.ndarray) -> bool:
    """Whether the rows are sorted by something else. Restarts are far rarer."""
    return bool((np.diff(steps) < 0).sum() > len(steps) / 4)


def stage_starts(steps: np.ndarray, shortest: int) -> np.ndarray:
    """The rows at which the steps start again from the beginning: a new stage or trial, not a resume."""
    went_back = np.flatnonzero(np.diff(steps) < 0) + 1
    if not len(went_back) or (shortest > 1 and _is_unsorted(steps)):
        return went_back[:0]
    first, second = np.unique(steps)[:2]
    starts = went_back[steps[went_back] <= (second if first == 0 else first)]
    starts = starts[np.diff(starts, prepend=0) >= shortest]
    # Ranks that print a little out of turn also go back to the first step, but not from far.
    return starts[steps[starts - 1] - steps[starts] >= shortest - 1]


def merge_repeats(logged: Series) -> Series:
    """Where most steps are logged several times in a row, their mean. One NaN makes it NaN."""
    steps, values = logged
    if _is_unsorted(steps):
        steps, values = logged.where(np.argsort(steps, kind="stable"))
    firsts = np.flatnonzero(np.diff(steps, prepend=steps[0] - 1))
    if len(firsts) > 0.6 * len(steps) or len(firsts) < 3:
        return logged
    return Series(steps[firsts], np.add.reduceat(values, firsts) / np.diff(firsts, append=len(steps)))


def in_order(logged: Series) -> tuple[Series, np.ndarray]:
    """The series with each step once, and the steps that the log went back to."""
    if _is_unsorted(logged.steps):
        logged = logged.where(np.argsort(logged.steps, kind="stable"))
    return logged.where(surviving(logged.steps)), logged.steps[1:][np.diff(logged.steps) < 0]
