"""In each of the script's processes: waits until torch is imported, and sees that the verdict is given."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import FrameType, ModuleType
from typing import Any

from qkfuse.integrations.script import verdict
from qkfuse.integrations.script.launch import STARTUP, VARIABLE, Launch

_SCHEDULES = "torch.distributed.pipelining.schedules"


def start(launch: Launch) -> None:
    process = _Process(launch)
    atexit.register(process.end)  # the first to be registered runs last
    libraries = {
        "torch": process.meet_torch,
        "deepspeed": process.meet_deepspeed,
        _SCHEDULES: process.meet_pipelining,
    }
    for name, meet in libraries.items():
        if name in sys.modules:
            meet()
        else:
            sys.meta_path.insert(0, _AfterImport(name, meet))


class _AfterImport:
    """An import finder that only calls `then`, once the module has run."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self.name, self.then, self.searching = name, then, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            loader = spec.loader
            run_module = loader.exec_module

            def run_then_call(module: ModuleType) -> None:
                del loader.exec_module
                run_module(module)
                sys.meta_path.remove(self)
                self.then()

            loader.exec_module = run_then_call  # type: ignore[method-assign]
        return spec


class _Process:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.finder: Any = None
        self.failed = self.ended = False
        self.stand_in: subprocess.Popen[bytes] | None = None

    @property
    def gives_verdict(self) -> bool:
        return os.getpid() == self.launch.pid

    def meet_torch(self) -> None:
        """Nothing more is imported until there is an optimizer, which a data worker never has."""
        optimizer = sys.modules["torch"].optim.Optimizer
        optimizer.__init__ = self._telling(optimizer.__init__)
        optimizer.__setstate__ = self._telling(optimizer.__setstate__)  # one that is unpickled
        if self.gives_verdict and os.name == "posix":
            with suppress(OSError):
                self._start_stand_in()

    def meet_deepspeed(self) -> None:
        if (engine := getattr(sys.modules["deepspeed"], "DeepSpeedEngine", None)) is not None:
            engine.__init__ = self._telling(engine.__init__)

    def meet_pipelining(self) -> None:
        """A pipeline's ranks can meet only as its passes begin. Later, the stages wait for each other."""
        schedules = sys.modules[_SCHEDULES]
        for kind in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
            kind.step = self._telling_of_pipeline(kind.step)

    def end(self, how: str | None = None) -> None:
        if self.ended:
            return
        self.ended = True
        error = getattr(sys, "last_type", None)
        if self.finder is not None and how is None and error is not KeyboardInterrupt:
            self.finder.end()
        if not self.gives_verdict:
            return
        if self.stand_in is not None and error is KeyboardInterrupt:
            # An import here would make Python forget the interrupt, and exit with 1 in place of the signal.
            self.stand_in.communicate(b"KeyboardInterrupt\n")
            return
        if self.stand_in is not None:
            self.stand_in.communicate(b"dismissed\n")
        verdict.give(self.launch, how or (error and error.__name__))

    def _telling(self, method: Callable[..., None]) -> Callable[..., None]:
        @wraps(method)
        def tell(built: Any, *args: Any, **kwargs: Any) -> None:
            method(built, *args, **kwargs)
            self._make_finder()
            if self.finder is not None:
                self.finder.meet(built)

        return tell

    def _telling_of_pipeline(self, step: Callable[..., object]) -> Callable[..., object]:
        @wraps(step)
        def tell(schedule: Any, *args: Any, **kwargs: Any) -> object:
            self._make_finder()
            if self.finder is not None and self.finder.meet_pipeline(schedule):
                return schedule.step(*args, **kwargs)  # which is now watched
            return step(schedule, *args, **kwargs)

        return tell

    def _make_finder(self) -> None:
        if self.finder is not None or self.failed:
            return
        try:
            from qkfuse.integrations.script.finder import Finder

            self.finder = Finder(self.launch, self._catch_sigterm)
        except Exception as error:  # noqa: BLE001, since the script must go on, as with a torch that is too old
            self.failed = True
            self.launch.say_unwatched(f"qkfuse cannot start here ({error!r}).")
            if self.launch.recipe is not None:
                raise SystemExit(2) from None

    def _catch_sigterm(self) -> None:
        """Only where the script does not. A rank may hang in a collective, where no handler would run."""
        alone = self.gives_verdict and os.environ.get("WORLD_SIZE", "1") == "1"
        in_main_thread = threading.current_thread() is threading.main_thread()
        if alone and in_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        if signal.getsignal(number) != self._on_sigterm:
            return  # a later handler of the script's calls the one that it replaced
        signal.signal(number, signal.SIG_DFL)
        try:
            self.end("SIGTERM")
        finally:
            signal.raise_signal(number)

    def _start_stand_in(self) -> None:
        """A shell that gives the verdict if this process dies without a word, as when it is killed."""
        code = f"import sys; sys.path.insert(0, sys.argv[1]); import {verdict.__name__} as v; v.stand_in()"
        python = [sys.executable, "-c", code, str(STARTUP.parents[3]), json.dumps(self.launch)]
        self.stand_in = subprocess.Popen(
            ["sh", "-c", 'read -r how; [ "$how" = dismissed ] || exec "$@" "$how"', "sh", *python],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if name != VARIABLE},
            start_new_session=True,
        )
        os.register_at_fork(after_in_child=self._leave_to_parent)

    def _leave_to_parent(self) -> None:
        if self.stand_in is not None and self.stand_in.stdin is not None:
            self.stand_in.stdin.close()
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
