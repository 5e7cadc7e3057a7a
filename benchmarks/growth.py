"""Time and memory at ten times the size, beside how much the job itself grows.

Each size runs in a process of its own, so that its peak memory is its own.
"""

import json
import resource
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.timing import print_table, race, run_python

Job = Callable[[], object]


def attention(tokens: int, **options: object) -> Job:
    from benchmarks.formulas import both_passes, leaf
    from qkfuse import ops

    function = partial(ops.attention, causal=True, softcap=50.0, stats=True, **options)
    return both_passes(lambda *qkv: function(*qkv)[0].sum(), [leaf(1, 4, tokens, 64) for _ in "qkv"])


def loss(tokens: int = 1024, vocabulary: int = 25_000) -> Job:
    from benchmarks.formulas import both_passes
    from benchmarks.ops import loss_problem

    inputs, functions = loss_problem(tokens, 256, vocabulary)
    return both_passes(functions["qkfuse"], inputs)


def supervised_step(layers: int) -> Job:
    from benchmarks.nn import Case, stepper

    return stepper(Case(2, 150, layers=layers, vocabulary=256), "qkfuse")


def round_trip(layers: int) -> Job:
    import qkfuse
    from benchmarks.hf import build

    def run() -> None:
        with tempfile.TemporaryDirectory() as folder:
            build("llama", "pretrain", num_hidden_layers=layers, vocab_size=256).save_pretrained(folder)
            qkfuse.export(qkfuse.load(folder), Path(folder, "stock"))

    return run


def report(steps: int) -> Job:
    import atexit

    from benchmarks.diagnose import write_record
    from qkfuse import diagnose
    from qkfuse.report import write_report

    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    record = write_record(folder, steps)
    return lambda: write_report(folder / "report.html", [diagnose(record)])


# What is built for a size; the usual size; how much more work ten times that is.
JOBS: dict[str, tuple[Callable[[int], Job], int, int]] = {
    "capped attention, tokens": (attention, 1600, 100),
    "... with a window of 512": (partial(attention, window=512), 1600, 12),
    "the loss, tokens": (loss, 1024, 10),
    "the loss, vocabulary": (partial(loss, 1024), 25_000, 10),
    "a supervised step, layers": (supervised_step, 8, 10),
    "build, install, save, load and export, layers": (round_trip, 8, 10),
    "diagnose and report, steps": (report, 20_000, 10),
}


def measure(name: str, size: int) -> tuple[float, float]:
    """Milliseconds, and the MB by which the peak passes that of a tiny size, inputs included."""
    make = JOBS[name][0]
    make(max(size // 1000, 1))()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    ms = race({name: make(size)}, rounds=3)[name]
    return ms, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def rows() -> Iterator[list[object]]:
    for name, (_, size, work) in JOBS.items():
        runs = (run_python("-m", "benchmarks.growth", name, each)[2] for each in (size, 10 * size))
        (ms, mb), (more_ms, more_mb) = (json.loads(run.splitlines()[-1]) for run in runs)  # DeepSpeed prints
        yield [name, f"{size:,}", ms, round(mb), work, more_ms / ms, more_mb / mb]


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
    else:
        header = ["what grows", "from", "ms", "MB", "work ×", "time ×", "memory ×"]
        print_table("At ten times the size", header, rows())
