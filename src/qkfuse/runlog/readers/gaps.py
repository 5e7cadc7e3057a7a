"""Tells a loss that is missing from one that is NaN. Tools write either in place of the other."""

import numpy as np
import polars as pl

from qkfuse.runlog.readers.choose import shown
from qkfuse.runlog.readers.console import FIELD_COUNT
from qkfuse.runlog.readers.sheet import Sheet


def _is_sparse(cells: pl.Series, loss_falls: bool) -> bool:
    """Whether NaN is the column's filler: most cells are NaN, and the run plainly went on."""
    is_nan = cells.drop_nulls().is_nan()
    numbers_between = (is_nan.shift() & ~is_nan).sum() >= 2
    return is_nan.sum() >= len(is_nan) / 2 and (numbers_between or (is_nan[0] and loss_falls))


def empty_filler_nans(frame: pl.DataFrame, chosen: dict[str, str]) -> pl.DataFrame:
    """A data frame saved with NaN in its empty cells has not diverged."""
    losses = frame[chosen["loss"]].drop_nulls().drop_nans().to_numpy()
    loss_falls = len(losses) > 10 and bool(0 < np.median(losses[-5:]) < 0.9 * np.median(losses[:5]))
    sparse = [name for role, name in chosen.items() if role != "loss" and _is_sparse(frame[name], loss_falls)]
    if (name := chosen.get("val_loss", "")) in sparse:
        # Filler stands in the rows of the training loss. A NaN on a line of its own was measured.
        beside_loss = frame[name].filter(frame[chosen["loss"]].is_not_null()).count()
        if beside_loss < len(losses) / 2 or FIELD_COUNT in frame.columns:
            sparse.remove(name)
    if chosen.get("val_loss") in sparse:
        trained = pl.col(chosen["lr"]).is_not_nan() if "lr" in chosen else pl.col(chosen["val_loss"]).is_nan()
        names = [chosen[role] for role in ("loss", "grad_norm", "lr") if role in chosen]
        frame = frame.with_columns(pl.when(trained | pl.col(x).is_not_nan()).then(pl.col(x)) for x in names)
    return frame.with_columns(frame[name].fill_nan(None) for name in set(sparse))


def _column(chosen: dict[str, str], role: str) -> pl.Expr:
    return pl.col(chosen[role]) if role in chosen else pl.lit(None, pl.Float64)


def _backed_off(chosen: dict[str, str]) -> pl.Expr:
    """The rows of steps that a loss scaler skipped."""
    skipped, scale, nans = (_column(chosen, role) for role in ("skipped", "loss_scale", "nan_iterations"))
    return ((skipped > 0) & (scale > 1) & (nans.fill_null(0) == 0)).fill_null(False)


def empty_skipped_losses(frame: pl.DataFrame, chosen: dict[str, str]) -> pl.DataFrame:
    """Megatron logs a loss of 0 for a step that it skipped."""
    loss = pl.col(chosen["loss"])
    return frame.with_columns(pl.when((loss != 0) | ~_backed_off(chosen)).then(loss).alias(chosen["loss"]))


def restore_empty_losses(sheet: Sheet, frame: pl.DataFrame, chosen: dict[str, str]) -> pl.DataFrame:
    """pandas saves NaN as an empty cell, and JSON as null. So a full column that ends early ends in NaN."""
    if sheet.format in ("TensorBoard events", "Megatron JSON"):
        return frame
    loss, step, lr = pl.col(chosen["loss"]), pl.col(chosen["step"]), _column(chosen, "lr")
    lr_is_usual = (
        "lr" in chosen and frame.select(lr.filter(loss.is_not_null()).is_not_null().mean()).item() > 0.9
    )
    is_training = step.is_not_null() & (
        lr.is_not_null() if lr_is_usual else _column(chosen, "val_loss").is_null()
    )
    last_step = step.filter(loss.is_not_null()).max()
    is_lost = is_training & (step > last_step)
    earlier = step.filter(is_training & (step <= last_step))
    lost, steps, losses = frame.select(lost=is_lost.sum(), steps=earlier.n_unique(), n=loss.count()).row(0)
    if lost < 3 or losses < 0.95 * steps:
        return frame
    sheet.notes.append(f"The empty cells that end {chosen['loss']!r} were read as NaN: {lost:,}.")
    return frame.with_columns(pl.when(is_lost).then(float("nan")).otherwise(loss).alias(chosen["loss"]))


def restore_dropped_losses(sheet: Sheet, frame: pl.DataFrame, chosen: dict[str, str]) -> pl.DataFrame:
    """A step's usual line with the loss left out means NaN, as in Megatron, unless the scaler backed off."""
    if "lr" not in chosen:
        return frame
    loss, step, lr = (pl.col(chosen[role]) for role in ("loss", "step", "lr"))
    usual = frame.filter(loss.is_not_null()).select(
        lr=lr.is_not_null().mean(), n=pl.col(FIELD_COUNT).median()
    )
    if usual["lr"][0] < 0.9:
        return frame

    dropped = (
        pl.all_horizontal(
            loss.is_null(), _column(chosen, "val_loss").is_null(), step.is_not_null(), lr.is_not_null()
        )
        & (pl.col(FIELD_COUNT) >= max(0.6 * usual["n"][0], 3))
        & step.ne_missing(pl.when(loss.is_not_null()).then(step).forward_fill())
        & ~_backed_off(chosen)
    )
    if count := frame.select(dropped.sum()).item():
        sheet.notes.append(f"Lines that leave out {shown(chosen['loss'])!r} were read as NaN: {count:,}.")
    return frame.with_columns(pl.when(dropped).then(float("nan")).otherwise(loss).alias(chosen["loss"]))
