"""Sends a step's numbers to the run record, the loggers and the log. Only the first rank writes.

Nothing that goes wrong here stops the training: it is said once, and tried again on the next step.
"""

import logging
import math
import os
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from qkfuse.distributed.ranks import Ranks
from qkfuse.errors import InputError
from qkfuse.runlog import Header, RecordWriter
from qkfuse.runlog.writer import WriteError
from qkfuse.supervisor.result import StepResult

logger = logging.getLogger("qkfuse")
_MOST_LINES = 10


class Alarm(NamedTuple):
    kind: str
    message: str
    data: Mapping[str, Any]


class Recorder:
    def __init__(
        self, run_dir: str | os.PathLike[str] | None, header: Header, sinks: list[Any], ranks: Ranks
    ) -> None:
        self.ranks, self.folder = ranks, None if run_dir is None else Path(run_dir).absolute()
        self.run_id = ranks.leader(lambda: uuid.uuid4().hex)
        self.writer = (
            RecordWriter(run_dir, header, self.run_id) if run_dir is not None and ranks.leads else None
        )
        self.sinks = sinks if ranks.leads else []
        self._taken_names = {"step", "loss", "grad_norm", "skipped"}
        self._opened = False
        self._said: set[str] = set()

    def resume(self, step: int, run_id: str, dtype: str | None) -> None:
        self.run_id, self._opened = run_id, False
        self.set_dtype(dtype)
        self._on_all_ranks(lambda writer: writer.resume(step, run_id))

    def restart(self, finished_too: bool) -> None:
        self._opened = False
        self._on_all_ranks(lambda writer: writer.restart(finished_too))

    def claim(self) -> None:
        """Refuses, on every rank, a folder in which another process is training."""
        self._on_all_ranks(RecordWriter.claim)

    def set_dtype(self, dtype: str | None) -> None:
        if self.writer is not None and dtype is not None:
            self.writer.header = replace(self.writer.header, dtype=dtype)

    def set_layers(self, layers: list[str]) -> None:
        if self.writer is not None:
            self.writer.header = replace(self.writer.header, layers=tuple(layers))

    def write(self, result: StepResult, alarms: list[Alarm]) -> None:
        """Before the update."""
        if not self._opened:  # a folder that holds another run shows now, before the first update
            self._on_all_ranks(RecordWriter.open)
            self._opened = True
        self._taken_names.update(result.scalars)
        self.values(result.step, result.scalars, result.signals)
        if result.heads:
            self._append(RecordWriter.sample, result.step, result.heads)
        self.alarms(result.step, alarms)

    def values(
        self, step: int, scalars: Mapping[str, float], by_path: Mapping[str, Mapping[str, float]]
    ) -> None:
        self._append(RecordWriter.step, step, scalars)
        if by_path:
            self._append(RecordWriter.signals, step, by_path)

    def record_own(self, step: int, scalars: Mapping[str, Any]) -> None:
        """The user's values."""
        values = {}
        for name, value in scalars.items():
            if name in self._taken_names:
                raise InputError(f"qkfuse records {name!r} itself: use another name, such as 'val_{name}'.")
            number = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
            if isinstance(number, Real):
                values[name] = float(number)
            elif number is not None:
                raise InputError(f"{name} must be one number, not {value!r}.")
        if values:
            self.values(step, values, {})
            self.log(step, values)

    def log_step(self, result: StepResult) -> None:
        """Once the step is over, so that a logger is called once for it."""
        if self.sinks:
            self.log(result.step, result.flat())

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for index, sink in enumerate(self.sinks):
            try:
                if hasattr(sink, "add_scalar"):
                    for name, value in values.items():
                        sink.add_scalar(name, value, step)
                else:
                    sink(step, dict(values))
            except Exception as error:  # noqa: BLE001, since it is the user's code, or a service that is down
                self.warn_once(f"step {step}: a logger raised {error!r}. Training goes on.", f"sink {index}")

    def alarms(self, step: int, alarms: list[Alarm]) -> None:
        lines = [alarm.message for alarm in alarms]
        if len(lines) > _MOST_LINES:  # the guard's line comes last
            rest = f"and {len(lines) - _MOST_LINES + 1} more alarms, which the record holds"
            lines = [*lines[: _MOST_LINES - 2], rest, lines[-1]]
        for line in lines:
            self.warn(f"step {step}: {line}")
        for alarm in alarms:
            self._append(RecordWriter.event, step, alarm.kind, alarm.message, **alarm.data)

    def rollback(self, from_step: int, to_step: int) -> None:
        message = f"rolled back to step {to_step}, to go on with new data"
        self.warn(f"step {from_step}: {message}")
        self._append(RecordWriter.rollback, from_step, to_step, message)

    def release(self) -> None:
        """The run has ended, so another process may go on with it."""
        if self.writer is not None:
            self.writer.release()

    def warn(self, message: str) -> None:
        if self.ranks.leads:
            logger.warning("qkfuse: %s", message)

    def warn_once(self, message: str, topic: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.warn(message)

    def _on_all_ranks(self, write: Callable[[RecordWriter], object]) -> None:
        self.ranks.leader(lambda: self._append(write))

    def _append(self, write: Callable[..., object], /, *args: object, **kwargs: object) -> None:
        try:
            if self.writer is not None:
                write(self.writer, *args, **kwargs)
        except WriteError as error:
            self.warn_once(f"{error} Training goes on.", "record")
