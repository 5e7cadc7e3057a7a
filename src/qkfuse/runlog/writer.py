"""Writes the run record: one JSON object a line, only ever appended to. See docs/run-record.md."""

import json
import math
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from qkfuse.errors import RunError
from qkfuse.fuses import Fuses
from qkfuse.rules.drift import HeadSample
from qkfuse.runlog.run import Header

RECORD_NAME = "record.jsonl"
RECORD_VERSION = 1
_RECORD_START = b'{"qkfuse_record":'
_LOCK_NAME = ".record.lock"
_LINES_BETWEEN_PATHS = 100
_ENCODER = json.JSONEncoder(separators=(",", ":"))
_TAIL_BYTES = 1 << 20
_live_writers: "WeakValueDictionary[Path, RecordWriter]" = WeakValueDictionary()


class WriteError(RunError):
    """A line was not recorded. The record is whole, and the run can go on."""


class RecordWriter:
    """Appends to `run_dir/record.jsonl`. It keeps no history, and needs no closing.

    Nothing is touched until the first write, so a process that only loads a checkpoint disturbs no run.
    """

    def __init__(self, run_dir: str | os.PathLike[str], header: Header, run_id: str | None = None) -> None:
        self.path = Path(run_dir).resolve() / RECORD_NAME
        self.header = header
        self.run_id = run_id or uuid.uuid4().hex
        """Save it in checkpoints, and hand it to `resume`."""
        self._size: int | None = None
        self._resumed_at: int | None = None
        self._restarts = self._replaces_finished = False
        self._lock: Any = None
        self._paths: dict[str, list[str]] = {}
        self._signal_lines = 0

    def step(self, step: int, values: Mapping[str, float | bool | None]) -> None:
        """Records scalars; None is left out. A later call for the same step adds to it, as for val_loss."""
        numbers = {name: strict_json(value) for name, value in values.items() if value is not None}
        self._append({"step": step, **numbers})

    def sample(self, step: int, heads: HeadSample) -> None:
        """Records the statistics of each head, to five digits."""
        rounded = {
            layer: {name: list(map(_rounded, values)) for name, values in statistics.items()}
            for layer, statistics in heads.items()
        }
        self._append({"sample": step, "heads": rounded})

    def signals(self, step: int, values: Mapping[str, Mapping[str, float]]) -> None:
        """Records name -> path -> value, to five digits."""
        row: dict[str, Any] = {
            "signals": step,
            "values": {name: [*map(_rounded, x.values())] for name, x in values.items()},
        }
        self._signal_lines += 1
        if self._signal_lines % _LINES_BETWEEN_PATHS == 0:  # so that a damaged line costs only a few others
            self._paths = {}
        known, self._paths = self._paths, {}
        paths = {name: list(each) for name, each in values.items() if known.get(name) != list(each)}
        self._append({**row, "paths": paths} if paths else row)
        self._paths = known | paths

    def event(self, step: int, kind: str, message: str = "", **data: Any) -> None:
        self._append({"event": kind, "at": step, "message": message, "data": strict_json(data)})

    def rollback(self, from_step: int, to_step: int, message: str = "") -> None:
        """Takes back the steps after `to_step`. Their events stay, and a `rollback` event joins them."""
        self._append({"rewind": to_step, "cause": "rollback", "at": from_step, "message": message})

    def resume(self, step: int, run_id: str) -> None:
        """The next write goes on after `step`, and takes back what was recorded later."""
        found = _first_line(self.path)
        if step and found is not None and found["run_id"] != run_id:
            raise RunError(f"{self.path} is the record of another run. Give this run its own run_dir.")
        self.run_id, self._resumed_at, self._size, self._restarts = run_id, step, None, not step

    def restart(self, finished_too: bool = False) -> None:
        """The next write may set aside the record of an equal run that died, as `record-1.jsonl`."""
        self._restarts, self._replaces_finished = True, finished_too

    def claim(self) -> None:
        """Keeps other processes out of the folder, until `release` or the end of this one."""
        from filelock import FileLock, Timeout  # it is slow to import, and readers need none

        if self._lock is not None:
            return
        if (earlier := _live_writers.get(self.path)) is not None:
            if earlier.run_id != self.run_id:
                raise self._taken()
            earlier.release()  # as when a notebook builds the run again, and resumes it
        lock = FileLock(self.path.with_name(_LOCK_NAME), thread_local=False)
        with suppress(OSError):  # not every file system has locks
            try:
                lock.acquire(timeout=1)
            except Timeout:
                raise RunError(
                    f"Another process is training in {self.path.parent}. Give this run its own run_dir."
                ) from None
        self._lock, _live_writers[self.path] = lock, self

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None
            del _live_writers[self.path]

    def open(self) -> None:
        """Refuses a folder that is another run's. The first write calls it."""
        if self._size is not None:
            return
        with self._writing():
            self.claim()
            try:
                self._size = self._take_over()
            except RunError:
                self.release()
                raise
        if self._resumed_at is not None:
            step, header = self._resumed_at, self._header_line()
            now = {key: header[key] for key in ("total_steps", "dtype", "layers", "fuses", "plan")}
            message = f"Resumed after step {step}."
            self._append({"rewind": step, "cause": "resume", "at": step, "message": message, **now})

    def _take_over(self) -> int:
        """Returns the size of the record to append to."""
        found = _first_line(self.path)
        if found is not None and found["run_id"] == self.run_id:
            return self._drop_torn_line()
        if found is not None:
            if not (self._restarts and self._died_as(found)):
                raise self._taken()
            names = (self.path.with_stem(f"{self.path.stem}-{number}") for number in count(1))
            self.path.rename(next(name for name in names if not name.exists()))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._paths = {}
        return self.path.write_bytes(_encode(self._header_line()))

    def _died_as(self, found: dict[str, Any]) -> bool:
        """Whether the record on disk is of a run like this one, which never reached its last step."""
        same = Fuses.from_dict(found["fuses"]) == self.header.fuses
        same &= found["metadata"] == strict_json(self.header.metadata)
        same &= len(found["layers"]) == len(self.header.layers)
        with self.path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            finished = f'\n{{"step":{found["total_steps"]},'.encode() in file.read()
        return self._replaces_finished or (same and not finished)

    def _taken(self) -> RunError:
        return RunError(
            f"{self.path} already holds a run. Load that run's checkpoint to resume it, "
            "or give this run another run_dir."
        )

    def _header_line(self) -> dict[str, Any]:
        return {
            "qkfuse_record": RECORD_VERSION,
            "run_id": self.run_id,
            "fuses": self.header.fuses.to_dict(),
            "plan": self.header.plan.to_dict(),
            "total_steps": self.header.total_steps,
            "dtype": self.header.dtype,
            "layers": list(self.header.layers),
            "metadata": strict_json(self.header.metadata),
        }

    def _drop_torn_line(self) -> int:
        """Cuts off a last line that a kill left unfinished, and returns the size."""
        with self.path.open("r+b") as file:
            end = file.seek(0, os.SEEK_END)
            while True:
                start = file.seek(max(end - 65536, 0))
                newline = file.read(end - start).rfind(b"\n")
                if newline >= 0:
                    return file.truncate(start + newline + 1)
                end = start

    def _append(self, row: dict[str, Any]) -> None:
        """It runs on every step, so the usual case makes few calls."""
        line = _encode(row)
        deleted = self._size is not None and not self._extend(line)
        if deleted:
            self._size = self._resumed_at = None
            self.release()
        if self._size is None:
            with self._writing(RunError):
                self.open()
            self._extend(line)
        if deleted:
            raise WriteError(f"The run record {self.path} was deleted, so a new one begins here.")

    def _extend(self, line: bytes) -> bool:
        """Returns whether the record is still there. Network file systems show a line once it is closed."""
        assert self._size is not None
        try:
            with self.path.open("ab", buffering=0) as file:
                if not (size := file.tell()):
                    return False
                if size != self._size:
                    raise WriteError(
                        f"Something else has changed {self.path}, so this run's record ends here."
                    )
                pending = line
                try:
                    while pending:
                        pending = pending[file.write(pending) :]
                finally:
                    if pending:
                        file.truncate(self._size)
        except FileNotFoundError:
            return False
        except OSError as error:
            raise self._cannot_write(error) from error
        self._size += len(line)
        return True

    def _cannot_write(self, error: OSError) -> WriteError:
        return WriteError(f"Cannot write the run record {self.path}: {error.strerror}.")

    @contextmanager
    def _writing(self, *others: type[Exception]) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._cannot_write(error) from error
        except others as error:
            raise WriteError(str(error)) from error


def record_folder(parent: str | os.PathLike[str], run_id: str | None = None) -> Path:
    """`qkfuse`, `qkfuse-2`, ... in `parent`: the one with this run's record, or else the first with none."""
    for number in count(1):
        folder = Path(parent, "qkfuse" if number == 1 else f"qkfuse-{number}").absolute()
        with suppress(RunError):
            found = _first_line(folder / RECORD_NAME)
            if found is None or found["run_id"] == run_id:
                break
    return folder


def _first_line(path: Path) -> dict[str, Any] | None:
    """The header on disk. None if there is none, or the process died while writing it."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        line = file.readline()
    with suppress(ValueError):
        if _RECORD_START.startswith(line[: len(_RECORD_START)]):
            return json.loads(line) if line.endswith(b"\n") else None
    raise RunError(f"{path} exists and is not a qkfuse record. Choose another run_dir.")


def _rounded(value: float) -> float | str:
    return strict_json(float(f"{value:.5g}"))


def _encode(row: dict[str, Any]) -> bytes:
    return _ENCODER.encode(row).encode() + b"\n"


def strict_json(value: Any) -> Any:
    """`value` as strict JSON, which has no NaN or inf: those become "nan", "inf" and "-inf"."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return strict_json(value.tolist()) if hasattr(value, "tolist") else str(value)
