"""Keeps a report current while its runs go on. It serves nothing: the page reads a stamp from a file."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from qkfuse.doctor import Diagnosis, diagnose
from qkfuse.doctor.diagnosis import diagnose_stages
from qkfuse.errors import InputError
from qkfuse.files import staged
from qkfuse.report import write_report
from qkfuse.report.incidents import Decode
from qkfuse.runlog import find_logs
from qkfuse.runlog.locate import event_files, is_pipe
from qkfuse.runlog.record import RecordReader, is_record

_LEAST_PAUSE = 3.0  # seconds
_PAUSE_PER_WORK = 4  # so that following takes a fifth of a core from the training at most


class _Log:
    """A run record is read once. Another tool's log is read again when it has changed."""

    def __init__(self, path: Path, columns: Mapping[str, str | None]) -> None:
        self.path, self.columns = path, columns
        self.reader = RecordReader(path)
        self.sizes: list[tuple[int, int]] = []
        self.diagnoses: list[Diagnosis] = []

    def refresh(self) -> bool:
        """Returns whether it had changed."""
        files = event_files(self.path)  # a log is one file, or a folder of TensorBoard's
        sizes = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)]
        if sizes == self.sizes:
            return False
        if self.path.is_file() and is_record(self.path) and not any(self.columns.values()):
            self.diagnoses = [diagnose(self.reader.read())]
        else:
            self.diagnoses = diagnose_stages(self.path, **self.columns)
        self.sizes = sizes
        return True


def follow(
    page: Path,
    places: Sequence[Path],
    columns: Mapping[str, str | None],
    decode: Decode | None = None,
    pause: Callable[[float], object] = time.sleep,
) -> Iterator[str]:
    """Never ends. It gives a line whenever there is news: a verdict, or why a log cannot be read yet."""
    if any(map(is_pipe, places)):
        raise InputError("--follow needs a file or a folder: write the output to one first.")
    logs: dict[Path, _Log] = {}
    stamp_file, said = page.with_suffix(".live.js"), ""
    try:
        while True:
            began = time.monotonic()
            try:
                found = [path for place in places for path in find_logs(place)]
                known, logs = logs, {path: logs.get(path) or _Log(path, columns) for path in found}
                changed = [log.refresh() for log in logs.values()]
                diagnoses = [each for log in logs.values() for each in log.diagnoses]
                if any(changed) or known.keys() != logs.keys():
                    stamp = str(time.time_ns())
                    write_report(page, diagnoses, decode=decode, live=(stamp_file.name, stamp))
                    with staged(stamp_file) as draft:
                        draft.write_text(f'sawStamp("{stamp}");\n', encoding="utf-8")
                news = f"{page}: {', '.join(each.verdict.replace('_', ' ') for each in diagnoses)}"
            except (InputError, FileNotFoundError) as error:  # the run has not begun, or is moving a file
                news = f"Waiting: {error}"
                for log in logs.values():
                    log.sizes = []
            if news != said:
                yield (said := news)
            pause(max(_LEAST_PAUSE, _PAUSE_PER_WORK * (time.monotonic() - began)))
    finally:
        stamp_file.unlink(missing_ok=True)
