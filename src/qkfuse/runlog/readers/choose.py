"""Picks, for each role, the column that fills it."""

from collections.abc import Iterable

import polars as pl

from qkfuse.errors import InputError
from qkfuse.runlog.columns import ROLES, role_of, split_run, words
from qkfuse.runlog.readers.sheet import Sheet


def shown(name: str) -> str:
    """A column's name without the sign that the console reader leaves on it."""
    return name.rstrip(":=")


def _listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(map(shown, names)))
    return ", ".join(repr(name[:60]) for name in unique[:12]) + (", ..." if len(unique) > 12 else "")


def candidates(sheet: Sheet, frame: pl.DataFrame, role: str) -> list[str]:
    """The columns that could fill a role, the most likely first."""
    counts = {name: count for name in frame.columns if (count := frame[name].count())}
    if given := sheet.given.get(role):
        named = [name for name in counts if shown(name) == given]
        named = named or [name for name in counts if words(name) == words(given)]
        if not named:
            raise InputError(f"{sheet.path} has no numbers called {given!r}. It has: {_listed(sheet.names)}.")
        return sorted(named, key=lambda name: -counts[name])
    ranks = {name: found.rank for name in counts if (found := role_of(name)) and found.name == role}
    # A single value is a setting or a summary, such as the Trainer's closing `train_loss`.
    return sorted(ranks, key=lambda name: (counts[name] == 1, ranks[name], -counts[name]))


def choose_columns(sheet: Sheet, frame: pl.DataFrame) -> dict[str, str]:
    """Role -> column, for every role but the step."""
    loss = _choose_loss(sheet, frame)
    chosen = {"loss": loss}
    for role in (role for role in ROLES if role not in ("loss", "step")):
        names = [name for name in candidates(sheet, frame, role) if name != loss]
        names = [
            name for name in names if role in sheet.given or split_run(name)[0] in ("", split_run(loss)[0])
        ]
        # The actor's loss goes with the actor's gradient norm, not with the critic's.
        names.sort(key=lambda name: role in ("grad_norm", "lr") and _owner(name) not in ("", _owner(loss)))
        if names:
            chosen[role] = names[0]
    return chosen


def _owner(name: str) -> str:
    return next((word for word in words(name).split() if word in ("actor", "critic")), "")


def refuse_unreadable(sheet: Sheet, names: Iterable[str]) -> None:
    for name in names:
        if name in sheet.unreadable:
            cell = sheet.unreadable[name][:60]
            raise InputError(f"{sheet.path}: {cell!r} in column {name!r} is not a number. Mend or empty it.")


def _choose_loss(sheet: Sheet, frame: pl.DataFrame) -> str:
    names = candidates(sheet, frame, "loss")
    if not names:
        refuse_unreadable(sheet, (name for name in frame.columns if "loss" in words(name)))
        if validation := candidates(sheet, frame, "val_loss"):
            raise InputError(
                f"{sheet.path} has a validation loss ({_listed(validation)}) and no training loss. "
                "To judge it all the same, name it with --loss."
            )
        found = f" It has: {_listed(sheet.names)}. Name the loss with --loss." if sheet.names else ""
        raise InputError(f"{sheet.path} holds no training loss (read as: {sheet.format}).{found}")
    if "loss" in sheet.given:
        return names[0]
    best = role_of(names[0])
    rivals = [name for name in names if role_of(name) == best]
    is_guess = best is not None and best.rank == 3
    if is_guess and sheet.format == "console log" and frame[names[0]].count() < 3:
        raise InputError(f"{sheet.path} holds no training loss (read as: {sheet.format}).")
    equally_full = [name for name in rivals if frame[name].count() > 0.9 * frame[names[0]].count()]
    if len({split_run(name)[0] for name in rivals}) > 1 or (is_guess and len(equally_full) > 1):
        raise InputError(f"{sheet.path} has several losses: {_listed(rivals)}. Choose one with --loss.")
    return names[0]
