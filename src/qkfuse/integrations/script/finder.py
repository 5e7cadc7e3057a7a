"""`Finder`: under `qkfuse run`, builds a `Loop` for each model that the script trains.

Unless a recipe was asked for, nothing that goes wrong here reaches the script.
"""

import gc
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakSet

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from qkfuse import torch_private
from qkfuse.distributed.ranks import Ranks
from qkfuse.engines import engine_for
from qkfuse.engines.flat import FlatEngine
from qkfuse.engines.pipeline_private import PipelineSchedule, device_of, stages_of, trains
from qkfuse.errors import InputError, QkfuseError, RunError
from qkfuse.fuses import Fuses
from qkfuse.integrations.script import calls, recipe
from qkfuse.integrations.script.calls import session
from qkfuse.integrations.script.folders import choose_folder
from qkfuse.integrations.script.last_step import record_if_broken
from qkfuse.integrations.script.launch import Launch, say
from qkfuse.integrations.script.loop import Loop, loop_of
from qkfuse.integrations.script.models import ids, model_of, plain_model, trained_by, without_overlap
from qkfuse.integrations.script.pipeline import PipelineLoop, optimizers_of, weights_of
from qkfuse.integrations.script.session import Call
from qkfuse.integrations.script.zero import FoundZeroLoop, optimizer_inside
from qkfuse.nn.split import is_sharded
from qkfuse.supervisor import RunStopped, Watch

_MOST_ADOPTIONS = _MOST_LINES = 100


class Finder:
    def __init__(self, launch: Launch, on_first_step: Callable[[], None]) -> None:
        self.launch, self.on_first_step = launch, on_first_step
        self.own: WeakSet[Loop] = WeakSet()
        self.met: WeakSet[Optimizer] = WeakSet()
        self.late: WeakSet[Optimizer] = WeakSet()
        """Those that were built after training began."""
        self.inherited: list[Loop] = []
        """Loops that a new optimizer may go on with, though the script has dropped the old one."""
        self.schedules: WeakSet[PipelineSchedule] = WeakSet()
        self.adoptions, self.stopped, self.training = 0, False, False
        session.host = self
        logger = logging.getLogger("qkfuse")  # the script's own logging may go to stdout
        logger.addHandler(logging.StreamHandler(sys.__stderr__))
        logger.addFilter(_thinned())
        logger.propagate = False

    def meet(self, built: Optimizer | nn.Module) -> None:
        """An optimizer, or a DeepSpeed engine."""
        calls.tell(self._meet if isinstance(built, Optimizer) else self._meet_deepspeed, built)

    def meet_pipeline(self, schedule: PipelineSchedule) -> bool:
        """Every rank calls it as the schedule's passes begin. Returns whether it was adopted just now."""
        if schedule in self.schedules or not trains(schedule):
            return False
        self.schedules.add(schedule)
        weights = weights_of(schedule)
        for optimizer in [each for each in self.met if trained_by([each]) & weights]:
            if (loop := loop_of(optimizer)) is not None:
                loop.close()
            session.forget(optimizer)
        if (theirs := vars(schedule).get("qkfuse_watch")) is not None:
            self._refuse_flags()
            self._note_record(theirs)
            return False
        launch, optimizers = self.launch, optimizers_of(schedule, self.met)
        try:
            options, to_install = self._options(nn.ModuleList(stage.submod for stage in stages_of(schedule)))
            if to_install.active():
                raise InputError("A pipeline needs qkfuse.install in the script, before the model is split.")
            folder = Ranks(None, device_of(schedule)).leader(lambda: choose_folder(launch, optimizers))
            watch = PipelineLoop(schedule, optimizers, folder, options, failed=self.failed).watch
        except Exception as error:  # noqa: BLE001, since the script must go on whatever the reason
            self._give_up([], error)
            return False
        self._note_record(watch)
        return True

    def adopt(self, optimizers: Sequence[Optimizer], call: Call | None) -> None:
        self.adoptions += 1
        if self.adoptions > _MOST_ADOPTIONS:
            raise RunError(f"The script has built over {_MOST_ADOPTIONS} optimizers. Later ones go unseen.")
        if self.adoptions > 1:
            gc.collect()  # frees the models that the script has dropped, on every rank alike
        modules, watches = _live_objects()
        self._leave_to_their_watches(watches)
        # The largest first, and then the newest: an optimizer may wrap others, or replace an older one.
        by_size = sorted(optimizers, key=lambda each: len(trained_by([each])))
        for optimizer in reversed(by_size):
            passed_over = len(optimizers) > 1 and optimizer not in session.new
            if optimizer in session.trails and loop_of(optimizer) is None and not passed_over:
                self._adopt(optimizer, modules, call)
        self.inherited = []

    def second_loop(self, first: Loop, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        folder = first.watch.ranks.leader(lambda: choose_folder(self.launch, optimizers))
        loop = Loop(model, optimizers, folder, first.options, first.max_grad_norm)
        if first in self.own:
            self.own.add(loop)

    def make_way(self, run_dir: Path | None, ranks: Ranks) -> Path | None:
        """The script calls `qkfuse.watch` itself. Returns the folder for that."""
        self._refuse_flags()
        return run_dir or ranks.leader(lambda: choose_folder(self.launch, []))

    def began(self, watch: Watch) -> None:
        self.training = True
        self._note_record(watch)
        self.on_first_step()

    def failed(self, error: Exception) -> None:
        """Gives up watching, or raises if the script asked for what failed."""
        if any(loop not in self.own for loop in session.loops()):
            raise error
        if isinstance(error, RunStopped):
            say(f"qkfuse: {error}")
            raise SystemExit(1) from None
        self.stopped = True
        self._give_up(list(session.trails), error)

    def end(self) -> None:
        for loop in session.loops():
            calls.tell(_record_last_step, loop)

    def _meet(self, optimizer: Optimizer) -> None:
        if self.stopped or optimizer in self.met:
            return
        self.met.add(optimizer)
        session.new.add(optimizer)
        if self.training:
            self.late.add(optimizer)
            trained = trained_by([optimizer])
            self.inherited += [loop for loop in session.loops() if trained & ids(loop.model.parameters())]
        calls.follow(optimizer)

    def _meet_deepspeed(self, deepspeed: nn.Module) -> None:
        if self.stopped or (optimizer := optimizer_inside(deepspeed)) is None:
            return
        if (loop := loop_of(optimizer)) is not None:  # a forward pass came before `deepspeed.initialize`
            session.close(loop)
        session.new.add(optimizer)
        calls.follow(optimizer)
        session.trails[optimizer].copied_weights = ids(deepspeed.parameters())

    def _adopt(self, first: Optimizer, modules: list[nn.Module], call: Call | None) -> None:
        optimizers = [first]
        try:
            if deepspeeds := [each for each in modules if optimizer_inside(each) is first]:
                return self._build(deepspeeds[0], optimizers, modules, call)
            model = self._model(optimizers, modules, call)
            weights = ids(model.parameters())
            earlier = next((loop for loop in session.loops() if ids(loop.model.parameters()) & weights), None)
            if earlier is not None and earlier not in self.own:
                return session.forget(first)
            others = [each for each in reversed(list(session.trails)) if each in session.new]
            others = [each for each in others if trained_by([each]) & weights]
            optimizers = without_overlap([first, *others, *(earlier.optimizers if earlier else ())])
            optimizers.sort(key=list(session.trails).index)
            session.new -= {first, *others}
            model = self._model(optimizers, modules, call)
            if earlier is None:
                self._build(model, optimizers, modules, call)
            else:  # the optimizers that it had go on being judged by it
                holds_all = ids(model.parameters()) <= ids(earlier.model.parameters())
                earlier.rebuild(earlier.model if holds_all else model, optimizers)
        except Exception as error:  # noqa: BLE001, since the script must go on whatever the reason
            self._give_up(optimizers, error)

    def _model(self, optimizers: list[Optimizer], modules: list[nn.Module], call: Call | None) -> nn.Module:
        model = model_of(optimizers, modules, trained_by(list(session.trails)))
        held = trained_by(optimizers) & ids(model.parameters())
        return call.module if call is not None and held <= ids(call.module.parameters()) else model

    def _build(
        self, model: nn.Module, optimizers: list[Optimizer], modules: list[nn.Module], call: Call | None
    ) -> None:
        launch = self.launch
        options, to_install = self._options(model)
        engine = engine_for(plain_model(model), optimizers, None, None)
        is_split = engine.is_flat or any(map(is_sharded, engine.parameters()))
        options["group"] = self._group(optimizers, modules, is_split)
        if to_install.active():
            keys = list(model.state_dict())
            recipe.fit(to_install, engine, call)
        ranks = Ranks(options["group"], engine.ranks.device)
        with engine.optimizers_at_hand() if isinstance(engine, FlatEngine) else nullcontext():
            folder = ranks.leader(lambda: choose_folder(launch, optimizers))
        if engine.owns_update:
            FoundZeroLoop(model, optimizers, folder, options)
            return
        loop = Loop(model, optimizers, folder, options)
        loop.started = True
        self.own.add(loop)
        if to_install.active():
            recipe.check_keys(model, keys)

    def _options(self, model: nn.Module) -> tuple[dict[str, Any], Fuses]:
        """The loop's, and the part of the recipe that must be installed."""
        launch = self.launch
        options: dict[str, Any] = {"metadata": {"script": launch.script}, "strict": False}
        if launch.on_spike in (None, "record"):
            options["max_skips"] = sys.maxsize  # the exit code is the script's own
        else:
            options["on_spike"] = launch.on_spike
        options["total_steps"] = launch.total_steps
        if launch.total_steps is None and recipe.needs_total_steps(model):
            self._refuse(
                'the model has an anneal, as "release" does, which needs the number of optimizer steps in '
                "the run: qkfuse run --total-steps N ..."
            )
        fuses = Fuses.of(launch.recipe or "none")
        options["recipe"] = fuses.on_side("model")
        return options, fuses.without(*options["recipe"].active())

    def _group(
        self, optimizers: list[Optimizer], modules: list[nn.Module], is_split: bool
    ) -> "dist.ProcessGroup | None":
        """The ranks that train together. A wrong guess would leave them waiting for each other."""
        if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
            return None
        trained = trained_by(optimizers)
        for module in modules:
            if isinstance(module, DistributedDataParallel) and ids(module.parameters()) & trained:
                if torch_private.joins_uneven_inputs(module):
                    raise RunError("Under DDP's join, the ranks take different numbers of steps.")
                return module.process_group
        if all(each in self.late for each in optimizers) and not is_split:
            raise RunError("A later model is neither in DDP nor sharded, so not every rank may train it.")
        return None

    def _leave_to_their_watches(self, watches: list[Watch]) -> None:
        """The script has a `Supervisor`, or one of the callbacks."""
        ours = [loop.watch for loop in session.loops()]
        for watch in watches:
            theirs = [
                each
                for each in getattr(getattr(watch, "engine", None), "optimizers", ())
                if each in session.new
            ]
            if theirs and watch not in ours and hasattr(watch, "recorder"):
                self._refuse_flags()
                self._note_record(watch)
                for optimizer in theirs:
                    session.forget(optimizer)

    def _refuse_flags(self) -> None:
        reason = "The script sets up qkfuse by itself, so give it the {} there."
        if self.launch.recipe is not None:
            self._give_up([], InputError(reason.format("recipe")))
        flags = {"--on-spike": self.launch.on_spike, "--total-steps": self.launch.total_steps}
        for flag in (flag for flag, value in flags.items() if value is not None):
            say(f"qkfuse: {flag} has no effect. {reason.format('option')}")

    def _note_record(self, watch: Watch) -> None:
        self.launch.note("watched", "")
        if (writer := watch.recorder.writer) is not None:
            self.launch.note("record", str(writer.path.parent))

    def _give_up(self, optimizers: Sequence[Optimizer], error: Exception) -> None:
        reason = str(error) if isinstance(error, QkfuseError) else f"qkfuse itself failed with {error!r}."
        for optimizer in optimizers:
            if (loop := loop_of(optimizer)) is not None:
                with suppress(Exception):
                    loop.close()
            session.forget(optimizer)
        if self.launch.recipe is not None:
            self._refuse(f"the recipe {self.launch.recipe} was refused. {reason}")
        self.launch.say_unwatched(reason)

    def _refuse(self, reason: str) -> NoReturn:
        self.launch.note("refused", reason)
        raise SystemExit(2) from None


def _record_last_step(loop: Loop) -> None:
    with suppress(Exception):  # the script may have died of something that stops us too
        record_if_broken(session, loop)


def _thinned() -> Callable[[logging.LogRecord], bool]:
    """A run that stays NaN raises an alarm at every step. The record has them all."""
    lines = count()
    return lambda _: (line := next(lines)) < _MOST_LINES or line % _MOST_LINES == 0


def _live_objects() -> tuple[list[nn.Module], list[Watch]]:
    """A model may be built, copied or unpickled anywhere, so only the garbage collector has them all."""
    kinds = (nn.Module, Watch)
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    modules = [each for each in found if isinstance(each, nn.Module) and "_modules" in vars(each)]
    return modules, [each for each in found if isinstance(each, Watch)]
