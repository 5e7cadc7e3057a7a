"""Turns a sheet of any format into a `Run`."""

import numpy as np
import polars as pl

from qkfuse.errors import InputError
from qkfuse.runlog.locate import run_name
from qkfuse.runlog.readers.choose import choose_columns, refuse_unreadable, shown
from qkfuse.runlog.readers.console import FIELD_COUNT, PROGRESS
from qkfuse.runlog.readers.gaps import (
    empty_filler_nans,
    empty_skipped_losses,
    restore_dropped_losses,
    restore_empty_losses,
)
from qkfuse.runlog.readers.sheet import Sheet
from qkfuse.runlog.readers.steps import find_steps, in_order, merge_repeats, stage_starts
from qkfuse.runlog.run import Run, Series

_NO_CURVES = ("epoch", "skipped", "nan_iterations")  # they only help to read the others
_SHORTEST_STAGE = 5  # losses
_LARGEST_STEP = 2.0**53


def assemble(sheet: Sheet) -> list[Run]:
    """One run for each stage or trial in the log. Most logs hold one."""
    frame = sheet.frame()
    chosen = choose_columns(sheet, frame)
    refuse_unreadable(sheet, [chosen["loss"]])
    frame = empty_filler_nans(frame, chosen)
    step_name, steps = find_steps(sheet, frame, chosen)
    if step_name in frame.columns:
        restore = restore_dropped_losses if FIELD_COUNT in frame.columns else restore_empty_losses
        frame = restore(sheet, frame, {**chosen, "step": step_name})
    frame = empty_skipped_losses(frame, chosen)

    roles, has_step = [role for role in chosen if role not in _NO_CURVES], np.abs(steps) < _LARGEST_STEP
    rows = {role: np.flatnonzero(frame[chosen[role]].is_not_null().to_numpy() & has_step) for role in roles}
    if not len(rows["loss"]):
        raise InputError(f"{sheet.path} has no row with both a step and a loss.")
    starts = stage_starts(steps[rows["loss"]], _SHORTEST_STAGE)
    stages: list[dict[str, np.ndarray]] = [{} for _ in range(len(starts) + 1)]
    for role, own in rows.items():
        # TensorBoard's rows come one curve after the other, so each curve's own steps are asked first.
        cuts = starts if role == "loss" or not len(starts) else stage_starts(steps[own], 1)
        if len(cuts) != len(starts):
            cuts = np.searchsorted(own, rows["loss"][starts])
        for stage, part in zip(stages, np.split(own, cuts), strict=True):
            stage[role] = part
    runs = [_run(sheet, frame, {**chosen, "step": step_name}, steps, stage) for stage in stages]
    if len(runs) > 1:
        _refuse_mixed_runs(sheet)
        for number, run in enumerate(runs, 1):
            run.name += f", stage {number}"
            run.notes.append(f"The steps start again in this log. This is stage {number} of {len(runs)}.")
    return runs


def _run(
    sheet: Sheet, frame: pl.DataFrame, chosen: dict[str, str], steps: np.ndarray, rows: dict[str, np.ndarray]
) -> Run:
    series, columns, notes = {}, {"step": chosen["step"]}, list(dict.fromkeys(sheet.notes))
    for role, own in rows.items():
        if len(own):
            logged = Series(steps[own].astype(np.int64), frame[chosen[role]].to_numpy()[own])
            # A progress bar is redrawn with the last step's loss, so its repeats are no micro-batches.
            merged = logged if chosen["step"] == PROGRESS else merge_repeats(logged)
            series[role], restarts = in_order(merged)
            columns[role] = shown(chosen[role])
            if role == "loss" and merged is not logged:
                notes.append("Each step has several losses (ranks or micro-batches): their mean is judged.")
            if role == "loss" and len(restarts):
                _refuse_mixed_runs(sheet)
                notes.append(_restart_note(restarts, merged.values, series[role].values))
    peak = series.pop("max_logit", None)
    return Run(
        name=run_name(sheet.path),
        series=series,
        heads={"all": {"max_logit": Series(peak.steps, peak.values[:, None])}} if peak else {},
        source=str(sheet.path),
        format=sheet.format,
        columns=columns,
        notes=notes,
    )


def _refuse_mixed_runs(sheet: Sheet) -> None:
    if len(sheet.runs) > 1:
        names = ", ".join(map(repr, sorted(sheet.runs)[:5]))
        raise InputError(f"{sheet.path} mixes several runs ({names}). Save each to a file of its own.")


def _restart_note(restarts: np.ndarray, logged: np.ndarray, kept: np.ndarray) -> str:
    steps = ", ".join(map(str, restarts[:5])) + (", ..." if len(restarts) > 5 else "")
    note = f"The log goes back to step {steps}: a restart. Losses that it replaced, which are not judged: "
    note += f"{len(logged) - len(kept):,}"
    had_nan = np.isnan(logged).sum() > np.isnan(kept).sum()
    return f"{note}{', with NaN among them' if had_nan else ''}."
