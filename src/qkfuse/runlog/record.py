"""Reads the run record, also while it is being written and after a kill."""

import json
import os
from array import array
from bisect import bisect_right
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qkfuse.errors import InputError
from qkfuse.fuses import Fuses, Plan
from qkfuse.runlog.locate import run_name
from qkfuse.runlog.run import ByLayer, Event, Header, Run, Series, surviving
from qkfuse.runlog.writer import RECORD_VERSION

_CHUNK_BYTES = 1 << 18


class _Column:
    """A series that grows and is rewound, at 16 bytes a point."""

    def __init__(self) -> None:
        self.steps = array("q")
        self.values = array("d")
        self.width = 1

    def add(self, step: int, values: list[float | str]) -> None:
        self.width = len(values)
        self.steps.append(step)
        self.values.extend(map(float, values))

    def rewind(self, step: int) -> None:
        kept = bisect_right(self.steps, step)
        del self.steps[kept:], self.values[kept * self.width :]

    def series(self, *shape: int) -> Series:
        steps = np.array(self.steps)  # copies, since an array that is viewed cannot grow
        keep = surviving(steps)
        whole = Series(steps, np.array(self.values).reshape(len(steps), *shape))
        return whole if keep.all() else whole.where(keep)


class _Replay:
    """Plays a record's lines in order, and so ends with each step once."""

    def __init__(self, first: dict[str, Any]) -> None:
        self.header = Header(
            fuses=Fuses.from_dict(first["fuses"]),
            plan=Plan.from_dict(first.get("plan", {})),
            total_steps=first["total_steps"],
            dtype=first["dtype"],
            layers=tuple(first["layers"]),
            metadata=first["metadata"],
        )
        self.scalars: dict[str, _Column] = defaultdict(_Column)
        self.heads: dict[tuple[str, str], _Column] = defaultdict(_Column)
        self.signals: dict[tuple[str, tuple[str, ...]], _Column] = defaultdict(_Column)
        self.paths: dict[str, tuple[str, ...]] = {}
        self.events: list[Event] = []
        self.repeatable: list[Event] = []
        """The events that a resume took back, until the resumed run raises them again."""
        self.damaged_lines = 0

    def play(self, rows: list[dict[str, Any]]) -> None:
        pending = []
        for row in rows:
            if type(row.get("step")) is int:
                pending.append(row)
            elif "step" in row:
                self.damaged_lines += 1
            elif "signals" in row:
                self._add_signals(row)
            elif "sample" in row:
                self._add_sample(row["sample"], row["heads"])
            elif "event" in row:
                self._add_event(Event(row["at"], row["event"], row["message"], row["data"]))
            elif "rewind" in row:
                self._add_steps(pending)
                pending = []
                self._rewind(row)
        self._add_steps(pending)

    def _add_steps(self, rows: list[dict[str, Any]]) -> None:
        for name in sorted(set().union(*rows) - {"step"}):
            column = self.scalars[name]
            column.steps.fromlist([row["step"] for row in rows if name in row])
            column.values.frombytes(np.array([row[name] for row in rows if name in row], float).tobytes())

    def _add_sample(self, step: int, heads: dict[str, dict[str, list[float | str]]]) -> None:
        for layer, statistics in heads.items():
            for name, values in statistics.items():
                self.heads[layer, name].add(step, values)

    def _add_signals(self, row: dict[str, Any]) -> None:
        self.paths |= {name: tuple(paths) for name, paths in row.get("paths", {}).items()}
        for name, values in row["values"].items():
            if len(paths := self.paths.get(name, ())) == len(values):
                self.signals[name, paths].add(row["signals"], values)

    def _add_event(self, event: Event) -> None:
        """What happened both before and after a resume counts once."""
        if (earlier := replace(event, undone=True)) in self.repeatable:
            self.repeatable.remove(earlier)
            self.events.remove(earlier)
        self.events.append(event)

    def _rewind(self, row: dict[str, Any]) -> None:
        step, is_rollback = row["rewind"], row["cause"] == "rollback"
        for column in (*self.scalars.values(), *self.heads.values(), *self.signals.values()):
            column.rewind(step)
        self.events = [replace(e, undone=True) if e.step > step else e for e in self.events]
        event = Event(row["at"], row["cause"], row["message"], {"to_step": step}, is_rollback)
        if is_rollback:
            self._add_event(event)
            return
        self.repeatable = [earlier for earlier in self.events if earlier.step > step]
        self.events.append(event)
        self.header = replace(self.header, total_steps=row["total_steps"], dtype=row["dtype"])
        if "layers" in row:  # the first release numbered its layers, and a resume may change the fuses
            paths = dict(zip(self.header.layers, row["layers"], strict=False))
            renamed = {
                (paths.get(layer, layer), name): column for (layer, name), column in self.heads.items()
            }
            self.heads, plan = defaultdict(_Column, renamed), Plan.from_dict(row["plan"])
            self.header = replace(
                self.header, layers=tuple(row["layers"]), plan=plan, fuses=Fuses.from_dict(row["fuses"])
            )

    def run(self, path: Path) -> Run:
        heads: ByLayer[dict[str, Series]] = ByLayer()
        heads.layers = self.header.layers
        signals: dict[str, dict[str, Series]] = {}
        for (name, paths), column in self.signals.items():
            steps, values = column.series(column.width)
            for index, place in enumerate(paths if column.steps else ()):
                part = Series(steps, values[:, index])
                by_path = signals.setdefault(name, {})
                by_path[place] = _merged(by_path[place], part) if place in by_path else part
        for (layer, name), column in self.heads.items():
            if column.steps:
                heads.setdefault(layer, {})[name] = column.series(column.width)
        series = {name: column.series() for name, column in self.scalars.items() if column.steps}
        name = str(self.header.metadata.get("name") or run_name(path))
        notes = [f"Damaged lines that were left out: {self.damaged_lines:,}."] if self.damaged_lines else []
        return Run(
            name=name,
            series=series,
            heads=heads,
            signals=signals,
            events=list(self.events),
            header=self.header,
            source=str(path),
            notes=notes,
        )


def _merged(first: Series, second: Series) -> Series:
    steps, values = (np.concatenate(pair) for pair in zip(first, second, strict=True))
    return Series(steps, values).where(np.argsort(steps))


def is_record(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"qkfuse_record"' in file.readline(1 << 16)


class RecordReader:
    """Reads a record, and on each later call only what has been added to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.position = 0
        """In bytes, after the last line that was read."""
        self._first_line = b""
        self._lines = 0

    def read(self) -> Run:
        with self.path.open("rb") as file:
            try:
                first_line = file.readline()
                if first_line != self._first_line or file.seek(0, os.SEEK_END) < self.position:
                    self._begin(first_line)  # another run has taken the folder
                file.seek(self.position)
                while (lines := file.readlines(_CHUNK_BYTES)) and self._play(lines):
                    pass
                return self._replay.run(self.path)
            except InputError:
                raise
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
                where = f"at or after line {self._lines + 1}"
                raise InputError(f"The run record {self.path} is damaged {where}.") from error

    def _begin(self, first_line: bytes) -> None:
        first = json.loads(first_line)
        if first["qkfuse_record"] > RECORD_VERSION:
            raise InputError(f"{self.path} is a version {first['qkfuse_record']} record: upgrade qkfuse.")
        self._replay, self._first_line = _Replay(first), first_line
        self.position, self._lines = len(first_line), 1

    def _play(self, lines: list[bytes]) -> bool:
        """Returns whether the last line was whole. If not, the writer may finish it at any moment."""
        is_whole = lines[-1].endswith(b"\n")
        if not is_whole and _parsed(lines[-1]) is None:
            lines.pop()
        written = [line for line in lines if not line.isspace()]
        rows = _parsed(b"[" + b",".join(written) + b"]") or map(_parsed, written)
        sound = [row for row in rows if isinstance(row, dict)]
        self._replay.damaged_lines += len(written) - len(sound)
        self._replay.play(sound)
        self.position += sum(map(len, lines))
        self._lines += len(lines)
        return is_whole


def _parsed(text: bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None
