"""Console logs, by one rule: a number belongs to the words before it.

Lines that differ only in their numbers share a layout. Python reads each layout once, and polars does
the work for each line.
"""

import re
from functools import lru_cache

import polars as pl

from qkfuse.runlog.columns import TRAINING, VALIDATION, role_of
from qkfuse.runlog.readers.sheet import Sheet
from qkfuse.runlog.readers.text import blocks

PROGRESS = "progress"
"""The name of a counter that has none of its own, as in a progress bar's `12/500`."""
FIELD_COUNT = "\0fields"
"""A column that holds how many named numbers each line has."""

_NUMBER = r"[-+]?(?:(?-u:\b)[0-9]+(?:,[0-9]+)*(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]+|[KMB](?-u:\b))?"
_SUFFIXES = {"K": "e3", "M": "e6", "B": "e9"}
_NON_FINITE = r"(?:nan|NaN|NAN|Nan|inf|Inf|INF|Infinity)"
_VALUE = re.compile(rf"\0|[-+]?\b{_NON_FINITE}\b", re.ASCII)  # in a layout, each number is a NUL
_NAME = re.compile(
    r"""(?P<name>[A-Za-z_][\w/.@-]*(?:\s[A-Za-z_][\w/.@-]*){0,5})
        ["']?\s*(?P<sign>[:=]?)\s*(?:tensor\(|np\.float\d+\(|["'\[(\#])?\s*$""",
    re.VERBOSE,
)
_UNIT = re.compile(r"^[\w/%]+")
_SPLIT_WORD = re.compile(rf"(?<![\w/.-])(?:({VALIDATION})|{TRAINING})(?![\w/.-])", re.IGNORECASE)
_COUNTER = re.compile(r"(?<!/)\0 ?/ *\0(?!/| \0:\0)|^\0(?: \||it \[)")  # and not a date
_SPLIT_IN_BRACKETS = re.compile(rf"(?<=\w)\((?:{VALIDATION}|{TRAINING})\)", re.IGNORECASE)  # Epoch(train)
_STEP_THEN_SPLIT = re.compile(rf"\s*\0\s+(?:({VALIDATION})|{TRAINING})\s+(?:\0|{_NON_FINITE})\s*")
_NAME_AT_STEP = re.compile(r"(.*(?i:loss).*?) (?:at|after|@)(?: \w+)?")  # `loss at step 20: 3.1`
_BARE_VALUE = re.compile(rf"(?: steps)?[\s:=,]*(?:is |was )?(?:\0|{_NON_FINITE})")
_LONGEST_LINE = 4000


@lru_cache(maxsize=4096)
def _fields(layout: str) -> dict[str, int]:
    """The name of each value in a layout, and its position among the line's values."""
    if short := _STEP_THEN_SPLIT.fullmatch(layout):
        return {"step": 0, "val loss" if short[1] else "loss": 1}
    fields: dict[str, int] = {}
    start, is_validation, waiting_name = 0, False, ""
    for position, value in enumerate(_VALUE.finditer(layout)):
        before = layout[start : value.start()]
        # A unit that touches the number before, as in `12ms`, is no part of this name.
        words = _UNIT.sub("", before) if start else before
        named = _NAME.search(_SPLIT_IN_BRACKETS.sub("", words)[-100:])
        if value[0] != "\0" and re.match(r" [a-z]+s:", layout[value.end() :]):
            continue  # a word, as in `nan iterations: 0`
        start = value.end()
        name, sign = (named["name"], named["sign"]) if named else ("", "")
        name, waiting_name = waiting_name or name, ""
        if (at_step := _NAME_AT_STEP.fullmatch(name)) and _BARE_VALUE.match(layout, start):
            waiting_name, name = at_step[1], "step"
        # `INFO [ 10/500]` is a counter, whatever word stands before it.
        is_bracketed = before.rstrip().endswith("[") and role_of(name) is None
        if (not name or is_bracketed) and _COUNTER.match(layout, value.start()):
            name = PROGRESS
        role = role_of(name)
        is_loss = role is not None and role.name in ("loss", "val_loss")
        # `valid | epoch 3 | loss 2.1` is a validation loss, though its own name does not say so.
        for word in _SPLIT_WORD.finditer(before.replace(name, "") if is_loss else before):
            is_validation = word[1] is not None
        if role and role.name == "loss":
            says_training = re.search(rf"(?i)\b{TRAINING}(?:\b|_)", name)
            # With the sign in the name, a summary's `loss 3.1` stays apart from each step's `loss=2.9`.
            name = f"{'val ' if is_validation and not says_training else ''}{name}{sign}"
        if name:
            fields.setdefault(name, position)
    return fields


def read_console(sheet: Sheet) -> None:
    sheet.format = "console log"
    for block in blocks(sheet.path, sheet.notes):
        line = pl.col("line").str.slice(0, _LONGEST_LINE)
        lines = pl.DataFrame({"line": block.split("\n")}, schema={"line": pl.String}).select(
            layout=line.str.replace_all(_NUMBER, "\0"),
            values=line.str.extract_all(rf"{_NUMBER}|[-+]?(?-u:\b){_NON_FINITE}(?-u:\b)"),
        )
        layouts = lines["layout"].unique(maintain_order=True)
        fields = [_fields(layout) for layout in layouts]
        which = lines["layout"].replace_strict(layouts, pl.int_range(len(layouts), eager=True))
        names = sheet.wanted(dict.fromkeys(name for layout in fields for name in layout))
        cells = []
        for name in filter(sheet.is_reading, names):
            positions = pl.Series([layout.get(name) for layout in fields], dtype=pl.Int64).gather(which)
            values = lines["values"].list.get(positions, null_on_oob=True)
            cells.append(values.str.replace_many(_SUFFIXES).alias(name))
        if cells:
            counts = pl.Series(FIELD_COUNT, [len(layout) for layout in fields], pl.Float64).gather(which)
            sheet.add(pl.DataFrame(cells), counts)
