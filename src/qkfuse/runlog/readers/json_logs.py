"""JSON Lines, and whole JSON files: the Trainer's state, Megatron's curves, exports."""

import json
import re
from typing import Any

import polars as pl

from qkfuse.errors import InputError
from qkfuse.runlog.columns import role_of
from qkfuse.runlog.readers.sheet import Sheet
from qkfuse.runlog.readers.text import blocks, open_text

_LARGEST_DOCUMENT = 1 << 30
_ROWS_AT_ONCE = 20_000
_DEEPEST = 4

Row = dict[str, Any]


def _content(lines: list[str]) -> list[str]:
    return [text for line in lines if (text := line.strip()) and not text.startswith(("```", "//"))]


def _parse_row(line: str) -> Row | None:
    try:
        row = json.loads(line.strip().removesuffix(","))
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def is_json_lines(lines: list[str]) -> bool:
    content = _content(lines)
    if len(content) < 2 or content[0].startswith("["):
        return False
    objects = sum(line.startswith('{"') and _parse_row(line) is not None for line in content)
    return objects > 0.45 * len(content)


def is_json_document(lines: list[str]) -> bool:
    content = _content(lines)
    if len(content) > 1 and _parse_row(content[0]) is not None:
        return False  # a console log that begins with its settings
    return re.match(r'\{\s*["}]|\[\s*(?:\{\s*"|\[\s*[\d.e+]+\s*,|\]$)', "".join(content[:3])) is not None


def read_json_lines(sheet: Sheet) -> None:
    sheet.format = "JSON Lines"
    skipped = 0
    for block in blocks(sheet.path, sheet.notes):
        lines = [line for line in block.split("\n") if line]
        try:
            parsed = json.loads(f"[{','.join(lines)}]")
        except (ValueError, RecursionError):
            parsed = [_parse_row(line) for line in _content(lines)]
        rows = [row for row in parsed if isinstance(row, dict)]
        skipped += len(parsed) - len(rows)
        _add_rows(sheet, rows)
    if skipped:
        sheet.notes.append(f"Lines that are not JSON objects were left out: {skipped:,}.")


def read_json(sheet: Sheet) -> None:
    path = sheet.path
    if path.stat().st_size > _LARGEST_DOCUMENT:
        raise InputError(f"{path} is past the limit of {_LARGEST_DOCUMENT >> 30} GB for one JSON document.")
    with open_text(path) as file:
        text = file.read()
    start = re.search(r"(?m)^\s*?([\[{])", text)
    is_trainer_state = '"log_history"' in text
    sheet.format = "Trainer state" if is_trainer_state else "JSON"
    pending: list[Row] = []

    def take_entry(entry: Row) -> Row | None:
        """Moves the Trainer's entries to the sheet as they are parsed: millions would not fit as dicts."""
        if "step" not in entry:
            return entry
        pending.append(entry)
        if len(pending) == _ROWS_AT_ONCE:
            _add_rows(sheet, pending)
            pending.clear()
        return None

    decoder = json.JSONDecoder(object_hook=take_entry if is_trainer_state else None)
    try:
        document, _ = decoder.raw_decode(text, start.start(1) if start else 0)
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be a log.") from error
    except json.JSONDecodeError as error:
        if not is_trainer_state or "\n" in text[error.pos :].strip() or len(text) - error.pos > 200:
            raise InputError(f"{path} is not valid JSON: {error}.") from error
        sheet.notes.append("The file is cut short. The entries before the cut were read.")
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{path} holds a number too long to read.") from error
    if is_trainer_state:
        _add_rows(sheet, pending)
    else:
        _add_document(sheet, document, "")


def _series(name: str, cells: list[Any]) -> pl.Series:
    try:
        return pl.Series(name, cells, pl.Float64)
    except (TypeError, OverflowError):
        return pl.Series(name, [None if cell is None else str(cell) for cell in cells], pl.String)


def _qualified(prefix: str, key: str) -> str:
    """`val/loss` for a loss inside `val`. A step is the same step wherever it is."""
    role = role_of(key)
    return f"{prefix}/{key}" if prefix and not (role and role.name in ("step", "epoch")) else key


def _columns(sheet: Sheet, rows: list[Row], prefix: str, depth: int = 0) -> dict[str, pl.Series]:
    columns: dict[str, pl.Series] = {}
    for key in sorted(set().union(*rows)):
        name = _qualified(prefix, key)
        if isinstance(next(row[key] for row in rows if key in row), dict):
            inner = [cell if isinstance(cell := row.get(key), dict) else {} for row in rows]
            columns |= _columns(sheet, inner, name, depth + 1) if depth < _DEEPEST else {}
        elif sheet.wanted([name]):
            columns[name] = _series(name, [row.get(key) for row in rows])
    return columns


def _add_rows(sheet: Sheet, rows: list[Row], prefix: str = "") -> None:
    sheet.add(pl.DataFrame(_columns(sheet, rows, prefix)))


def _add_document(sheet: Sheet, node: Any, name: str, depth: int = 0) -> None:
    if isinstance(node, list) and node and all(isinstance(row, dict) for row in node):
        _add_rows(sheet, node, name)
    elif isinstance(node, list) and node and all(isinstance(row, list) and len(row) == 3 for row in node):
        _add_rows(sheet, [dict(zip(("Wall time", "Step", "Value"), row, strict=True)) for row in node], name)
    elif isinstance(node, dict) and depth < _DEEPEST:
        curves = {key: item for key, item in node.items() if isinstance(item, dict) and "start_step" in item}
        if curves:
            _add_megatron(sheet, curves)
            return
        lists: dict[int, list[pl.Series]] = {}
        for key, item in node.items():
            inner = _qualified(name, key)
            if isinstance(item, list) and item and not isinstance(item[0], dict | list):
                lists.setdefault(len(item), []).extend(_series(x, item) for x in sheet.wanted([inner]))
            else:
                _add_document(sheet, item, inner, depth + 1)
        for columns in lists.values():
            sheet.add(pl.DataFrame(columns))


def _add_megatron(sheet: Sheet, curves: dict[str, Row]) -> None:
    """Megatron writes "nan" for a point that it lacks. A NaN is real only if it lasts to the end while
    the other curves go on."""
    sheet.format = "Megatron JSON"
    frames = {}
    for name, curve in curves.items():
        first, interval, values = curve["start_step"], curve.get("step_interval", 1), curve.get("values")
        if isinstance(values, list) and isinstance(first, int) and isinstance(interval, int):
            values = {first + index * interval: value for index, value in enumerate(values)}
        if not isinstance(values, dict):
            raise InputError(f"{sheet.path}: the curve {name!r} has no values by step.")
        frame = pl.DataFrame([_series("step", list(values)), _series("value", list(values.values()))])
        frames[name] = frame.cast(pl.Float64, strict=False).sort("step")
    logged = {name: frame.filter(pl.col("value").is_not_nan())["step"] for name, frame in frames.items()}
    anything_logged = pl.concat(logged.values()).implode()
    for name in sheet.wanted(frames):
        to_the_end = pl.col("step") > (logged[name][-1] if len(logged[name]) else -1)
        real = to_the_end & pl.col("step").is_in(anything_logged)
        kept = frames[name].filter(pl.col("value").is_not_nan() | real)
        if missing := len(frames[name]) - len(kept):
            sheet.notes.append(f'{name!r} has "nan" for points that were not logged: {missing:,}.')
        sheet.add(kept.rename({"value": name}))
