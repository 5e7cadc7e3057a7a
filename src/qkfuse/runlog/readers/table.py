"""CSV, TSV and other tables with a header, which may lie below a title."""

import csv
import re
from typing import NamedTuple

import polars as pl

from qkfuse.errors import InputError
from qkfuse.runlog.readers.sheet import Sheet
from qkfuse.runlog.readers.text import blocks

_NUMBER = re.compile(r"[-+]?(?:[.,]?\d[\d.,]*(?:e[-+]?\d+)?|nan|inf)", re.IGNORECASE)


class TableHeader(NamedTuple):
    line: int
    separator: str
    names: list[str]


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    row = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def _is_data(cells: list[str], separator: str) -> bool:
    numbers = [bool(_NUMBER.fullmatch(cell)) for cell in cells if cell]
    return any(numbers) and (separator != " " or all(numbers))


def _aligned_names(line: str, columns: int) -> list[str]:
    """Above aligned columns, one space may be part of a name, as in `Training Loss`."""
    names = re.split(r"\s{2,}", line.strip())
    return names if len(names) == columns else line.split()


def find_header(lines: list[str], sheet: Sheet) -> TableHeader | None:
    """The line, above rows of numbers, that names the most columns we know. None if this is no table."""
    filled = [(number, line) for number, line in enumerate(lines) if line.strip(" \t,;")]
    best, most = None, 0
    for separator in "\t;, ":
        if best and separator == " ":  # names such as `lm loss` would fall apart
            break
        rows = [(number, _cells(line, separator)) for number, line in filled]
        is_data = [_is_data(cells, separator) for _, cells in rows]
        for index, (number, names) in enumerate(rows):
            below = is_data[index + 1 :]
            if any(map(_NUMBER.fullmatch, names)) or not any(below[:2]) or sum(below) < len(below) / 2:
                continue
            if separator == " ":
                names = _aligned_names(lines[number], max(len(row) for _, row in rows[index + 1 :][:2]))
            known = [position for position, name in enumerate(names) if sheet.is_reading(name)]
            cells = (cell for _, row in rows[index + 1 :] for i in known for cell in row[i : i + 1])
            if len(known) > most and any(map(_NUMBER.fullmatch, cells)):
                best, most = TableHeader(number, separator, names), len(known)
    return best or _bare_columns([line for _, line in filled], sheet)


def _bare_columns(lines: list[str], sheet: Sheet) -> TableHeader | None:
    """A file of nothing but losses, of steps that count up and losses, or of one of MLflow's metrics."""
    for separator in "\t;, ":
        rows = [_cells(line, separator) for line in lines]
        if len(rows) < 3 or not all(_NUMBER.fullmatch(cell) for row in rows for cell in row):
            continue
        widths, firsts = {len(row) for row in rows}, [int(row[0]) for row in rows if row[0].isdecimal()]
        if widths == {1} and separator == " ":
            names = ["loss"]
        elif widths == {2} and len(firsts) == len(rows) and firsts == sorted(set(firsts)):
            names = ["step", "loss"]
        elif widths == {3} and len(firsts) == len(rows) and min(firsts) > 1e12:  # milliseconds since 1970
            names = ["time", sheet.path.as_posix().rpartition("metrics/")[2], "step"]
        else:
            continue
        sheet.notes.append(f"The file has no header. Its columns were taken for: {', '.join(names)}.")
        return TableHeader(-1, separator, names)
    return None


def read_table(sheet: Sheet, header: TableHeader) -> None:
    sheet.format = "table"
    wanted = sheet.wanted(filter(None, header.names))
    for name in wanted:
        if header.names.count(name) > 1 and sheet.is_reading(name):
            raise InputError(f"{sheet.path} has two columns called {name!r}. Rename one of them.")
    positions = {name: str(header.names.index(name)) for name in wanted}
    # One column more than the header has, to notice rows that are too long.
    schema = {str(position): pl.String for position in range(len(header.names) + 1)}
    separator = header.separator.replace(" ", "\t")
    skip = header.line + 1
    for block in blocks(sheet.path, sheet.notes):
        block, skip = block.split("\n", skip)[-1], 0
        if header.separator == " ":
            block = re.sub(r"[ \t]+", "\t", re.sub(r"(?m)^[ \t]+", "", block))
        try:
            rows = pl.read_csv(
                f"{separator.join(schema)}\n{block}".encode(),
                separator=separator,
                infer_schema=False,
                columns=[*positions.values(), str(len(header.names))],
                truncate_ragged_lines=True,
            )
        except pl.exceptions.PolarsError as error:
            raise InputError(f"{sheet.path} is not a valid table: {str(error).splitlines()[0]}") from error
        if rows[str(len(header.names))].str.contains(r"^\s*\d").mean() == 1 and separator == ",":
            raise InputError(
                f"{sheet.path} has rows with more cells than its header. If its numbers have decimal "
                "commas, save it with semicolons between the cells."
            )
        sheet.add(rows.select(pl.col(position).alias(name) for name, position in positions.items()))
