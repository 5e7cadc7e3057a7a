"""The supervision of one optimizer step, for whoever owns backward and the update."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from qkfuse.engines import engine_for
from qkfuse.engines.choice import PASS_THE_SCHEDULE
from qkfuse.engines.pipeline_private import PipelineSchedule
from qkfuse.errors import InputError, RunError, check_count
from qkfuse.fuses import FUSES, Driver, Fuses
from qkfuse.runlog import Header
from qkfuse.signals import Report, Signal, Step
from qkfuse.signals.collector import collect
from qkfuse.signals.gradients import GradientSignal
from qkfuse.signals.labels import LabelSignal
from qkfuse.signals.learning_rates import LearningRateSignal
from qkfuse.signals.loss import LossSignal, check_loss
from qkfuse.signals.numbers import number
from qkfuse.signals.updates import UpdateSignal
from qkfuse.supervisor import stored
from qkfuse.supervisor.bad_steps import BadSteps
from qkfuse.supervisor.buffers import BufferCopies
from qkfuse.supervisor.guard import Guard, RunStopped
from qkfuse.supervisor.history import History
from qkfuse.supervisor.idle_fuses import check_same_fuses, check_z_loss, trains_in_eval
from qkfuse.supervisor.incidents import Incidents
from qkfuse.supervisor.monitor import Monitor
from qkfuse.supervisor.options import Options, as_list
from qkfuse.supervisor.preflight import peak_learning_rate, preflight, vanishing_epsilon
from qkfuse.supervisor.recorder import Alarm, Recorder
from qkfuse.supervisor.recovery import Recovery, Rollback
from qkfuse.supervisor.rescue import Rescue
from qkfuse.supervisor.result import StepResult
from qkfuse.supervisor.snapshots import Snapshots
from qkfuse.supervisor.subject import find_subject


class Watch:
    """Monitors, guards and records a run, and drives its fuses. Every loop is built on it.

    For each optimizer step, on every rank: `add_loss` after each micro-batch's backward pass, `judge`
    before the update, and `finish` after it.

    Args:
        total_steps: The run's optimizer steps, of which an anneal's window is a share.
        run_dir: Where the first rank writes the run record.
        scaler: A `GradScaler`, whose routine overflows are no alarm. Accelerate's is found.
        strict: Whether a set-up that is bound to fail, such as Adam on fp16 weights, is an error or an alarm.
        **options: The fields of `Options`.
    """

    joins_stages = False

    def __init__(
        self,
        model: "nn.Module | PipelineSchedule",
        optimizers: Optimizer | Sequence[Optimizer],
        *,
        total_steps: int | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        scaler: GradScaler | None = None,
        strict: bool = True,
        **options: Any,
    ) -> None:
        self.options = chosen = Options.of(options)
        total_steps = None if total_steps is None else check_count("total_steps", total_steps)
        self.engine = engine_for(model, as_list(optimizers), scaler, chosen.group)
        if self.engine.is_pipeline and not self.joins_stages:
            raise InputError(PASS_THE_SCHEDULE)
        self.ranks = self.engine.ranks
        self.subject = subject = find_subject(self.engine, total_steps, Fuses.of(chosen.recipe))
        if strict and (problem := vanishing_epsilon(self.engine)):
            raise InputError(f"{problem}.")
        self.loss, self.gradients, self.labels = LossSignal(), GradientSignal(), LabelSignal()
        self.guard, self.monitor = Guard(chosen), Monitor(subject, chosen, self.labels)
        header = Header(
            fuses=subject.plan.joined(),
            plan=subject.plan,
            total_steps=total_steps,
            layers=list(subject.attentions),
            metadata=chosen.metadata or {},
        )
        self.recorder = Recorder(run_dir, header, as_list(chosen.log), self.ranks)
        snapshots = Snapshots(self.engine, self.engine.trained(), self.recorder, chosen.snapshot_memory)
        self.history, self.recovery = History(subject, snapshots), Recovery()
        if chosen.on_spike == "rollback":
            self.recovery = Rollback(self.history, self.guard, chosen.snapshot_every)
        elif (
            chosen.on_spike == "rescue"
        ):  # before the fuses, whose hooks then see the learning rates in force
            self.recovery = Rescue(subject, self.guard, snapshots.another(), chosen.snapshot_every)
        active = {fuse for fuses in set(subject.plan.values()) for fuse in fuses.active()}
        drivers = {fuse.fields[0]: fuse.driver(subject) for fuse in FUSES if fuse in active}
        self.drivers: dict[str, Driver] = {name: each for name, each in drivers.items() if each is not None}
        self.buffers = BufferCopies(subject.model)
        self.incidents = Incidents(subject, self.buffers, self.recorder.folder)
        self.bad_steps = BadSteps(self.engine, self.loss, self.gradients, self.incidents)
        self.signals: list[Signal] = [
            self.loss,
            self.gradients,
            self.labels,
            LearningRateSignal(),
            UpdateSignal(),
            *self.monitor.signals,
            *as_list(chosen.signals),
        ]
        for signal in self.signals:
            signal.attach(subject)
        self.steps = 0
        """Optimizer steps so far, skipped ones included."""
        self._judged: tuple[StepResult, Report] | None = None
        self._started = self._checked = False
        self._start_over()

    def before_backward(self, loss: Tensor) -> None:
        """Optional. It lets the labels be read out of a loss that is computed outside the model."""
        self.labels.before_backward(loss)

    def add_loss(
        self,
        loss: float | Tensor,
        weight: float | Tensor = 1.0,
        head_factor: float | Tensor = 1.0,
        labels: float | Tensor | None = None,
    ) -> None:
        """The step's loss is the mean of these, by `weight`, over micro-batches and ranks.

        `head_factor` is what the output of `HeadLoss` was multiplied by on its way into `loss`.
        `labels` is how many count in this micro-batch, if the loop knows.
        """
        if not self._started:
            check_same_fuses(self.subject)
        self._started, switch, in_eval = True, self.subject.switch, trains_in_eval(self.subject, self._step)
        self.monitor.owed += in_eval and not switch.trains_in_eval  # this step went unmeasured
        switch.trains_in_eval = in_eval
        device = self.ranks.device
        if isinstance(loss, Tensor):
            check_loss(loss)
            device = loss.device
        value = number(loss, device)
        self.loss.add(value, weight, head_factor, device)
        self.labels.after_backward(value, labels, device)

    def judge(
        self,
        grad_norm: float | Tensor | None = None,
        loss_scale: float | Tensor | None = None,
        grad_factor: float | Tensor | Callable[[float], float] = 1.0,
    ) -> StepResult:
        """Decides and records the step. If it is skipped, every gradient is now None.

        Args:
            grad_norm: Unscaled, and before clipping. By default it is measured here.
            loss_scale: By default, the scaler's.
            grad_factor: Turns the norm into the true one. It may be a function of the ranks' mean weight.
        """
        if self._judged is not None:
            raise RunError("judge() was called twice for one step: call finish() after the update.")
        device = self.loss.device
        factor = (lambda: grad_factor(self.loss.mean_weight)) if callable(grad_factor) else grad_factor
        self.gradients.take(grad_norm, factor, loss_scale, device)
        with self.recovery.measuring(self._step.number):
            report = self._measure(device)
        first_state = self.state_dict() if self.recovery.needs_first_snapshot(self.steps) else None
        if self.monitor.dtype is None or self._step.sampled:
            self.monitor.settle_dtype()
            self.recorder.set_dtype(self.monitor.dtype)
            self.recorder.set_layers(self.monitor.attention.layers)
        result = self._conclude(report)
        self._judged = (result, report)
        if first_state is not None:
            self.recovery.keep(first_state)
        for driver in () if result.skipped else self.drivers.values():
            driver.start_update()
        return result

    def finish(self) -> StepResult:
        """Lets the fuses act, and takes a snapshot or rolls back. Raises `RunStopped` if the run is ended."""
        if self._judged is None:
            raise RunError("finish() needs judge() first.")
        (result, report), self._judged = self._judged, None
        self.steps += 1
        for driver in self.drivers.values():
            driver.after_update(report.feedback)
        if self._samples_update(result):
            self._add_update(result)
        if not result.skipped:
            self.bad_steps.updated = True
            wants_sample = self.recovery.after_update(result, self.labels.micro_batches)
            self.monitor.owed = max(self.monitor.owed, int(wants_sample))
        self.recorder.log_step(result)
        self._begin_step()
        stop_alarm = result.alarms[-1] if result.action == "stop" else None
        if (state := self.recovery.go_back(result)) is not None:
            self._go_back(state)
        elif self._weights_seem_sound() and self.recovery.snapshot_is_due(self.steps):
            self.recovery.keep(self.state_dict())
        self._tell(result, self.recovery.take_alarms())
        if stop_alarm is not None or self.steps == self.subject.total_steps:
            self.recorder.release()
        if stop_alarm is not None:
            raise RunStopped(f"The run was stopped at {stop_alarm}.")
        return result

    def record(self, **scalars: float | Tensor | None) -> None:
        """Adds values, such as `val_loss`, to the latest step. None is left out."""
        self.recorder.record_own(self.steps, scalars)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON values. The anneals and the running RMS are in the model's own state."""
        return stored.pack(self._state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it once the model's state is loaded. The record goes on from the saved step."""
        unpacked = self._load(state)
        self.recovery.forget(self.steps)
        if unpacked.get("rescue"):
            self.recovery.load_state_dict(unpacked["rescue"])
        self.recorder.set_layers(self.monitor.attention.layers)
        self.recorder.resume(self.steps, state["run_id"], self.monitor.dtype)

    def health(self) -> dict[str, Any]:
        """What a checkpoint of this moment says about itself, as JSON values."""
        guard = self.guard
        return {
            "run_id": self.recorder.run_id,
            "step": self.steps,
            "bad_steps": guard.bad_in_a_row,
            "skipped_steps": guard.skips_in_a_row,
            "loss_level": guard.rule.level if guard.rule.count else None,
            "loss_noise": guard.rule.sigma if guard.rule.count > 1 else None,
        }

    def start_at(self, step: int, earlier: Mapping[str, Any] | None = None) -> None:
        """Begins a new record after `step`. Of an `earlier` state, only the guard's history is kept."""
        self.steps = step
        self.recovery.forget(step)
        if earlier is not None:
            self.guard.load_state_dict(stored.unpack(earlier, self.subject.attentions)["guard"])
        self._start_over()

    def restart(self, *, finished_too: bool = False) -> None:
        """Lets a run that died before its first checkpoint start again in the same `run_dir`."""
        self.recorder.restart(finished_too)

    def drop_step(self) -> None:
        """Forgets the micro-batches of a step that failed."""
        self._judged = None
        for driver in self.drivers.values():
            driver.drop_step()
        self.loss.clear()
        self._begin_step()

    def tell_learning_rate(self, asked: Sequence[float]) -> None:
        """After a resume: says so if the optimizers, built with `asked`, now have another learning rate."""
        for before, now in zip(asked, peak_learning_rates(self.engine.optimizers), strict=False):
            if not math.isclose(before, now, rel_tol=1e-6):
                self.recorder.warn(
                    f"the learning rate in force is the checkpoint's, {now:g}, and not {before:g}. To change "
                    "it, set it in the optimizer's groups, and in any scheduler's base_lrs, after resuming."
                )
                return

    def close(self) -> None:
        """Takes the probes off the model, and frees `run_dir` for another process."""
        for signal in self.signals:
            signal.detach()
        for driver in self.drivers.values():
            driver.close()
        self.recovery.close()
        self.subject.calls.close()
        self.recorder.release()

    def _go_back(self, state: Mapping[str, Any]) -> None:
        """The weights are back already. What counts the run's troubles is not taken back."""
        counts = (self.guard.skips, self.guard.rollbacks, self.incidents.examined)
        self._load(state)
        self.guard.skips, self.guard.rollbacks, self.incidents.examined = counts

    def _state(self) -> dict[str, Any]:
        return {
            "run_id": self.recorder.run_id,
            "steps": self.steps,
            "guard": self.guard.state_dict(),
            "monitor": self.monitor.state_dict(),
            "rescue": self.recovery.state_dict(),
            "incidents": self.incidents.state_dict(),
            "fuses": {name: driver.state_dict() for name, driver in self.drivers.items()},
        }

    def _unpack(self, packed: Mapping[str, Any]) -> dict[str, Any]:
        return stored.unpack(packed, self.subject.attentions)

    def _load(self, packed: Mapping[str, Any]) -> dict[str, Any]:
        state = self._unpack(packed)
        self.guard.load_state_dict(state["guard"])
        self.monitor.load_state_dict(state["monitor"])
        for name in self.drivers.keys() & state["fuses"].keys():
            self.drivers[name].load_state_dict(state["fuses"][name])
        self.incidents.load_state_dict(state.get("incidents", {}))
        self.steps = state["steps"]
        self._start_over()
        return state

    def _start_over(self) -> None:
        self.bad_steps.broken_weight = None
        self.incidents.forget()
        for driver in self.drivers.values():
            driver.read_model()
        self.drop_step()

    def _begin_step(self) -> None:
        self.engine.end_step()
        wanted = [statistic for driver in self.drivers.values() for statistic in driver.wanted()]
        self._step = Step(self.steps + 1, self.monitor.samples(self.steps + 1), wanted)
        for signal in self.signals:
            signal.begin(self._step)
        self.subject.calls.begin_step()
        self.buffers.keep()

    def _measure(self, device: torch.device) -> Report:
        report = collect(self.signals, self._step, self.engine.replicas, device)
        check_z_loss(self.subject, self.loss.by_rank["head_calls"])
        return report

    def _measure_update(self) -> Report:
        return collect(self.signals, self._step, self.engine.replicas, self.ranks.device, of_update=True)

    def _fuse_scalars(self, report: Report, skipped: bool) -> dict[str, float]:
        scalars: dict[str, float] = {}
        for driver in self.drivers.values():
            scalars |= driver.before_update(report.feedback, skipped)
        return scalars

    def _conclude(self, report: Report) -> StepResult:
        step, scalars, batches = self._step.number, report.scalars, self.labels.micro_batches
        loss, scale = scalars["loss"], scalars.get("loss_scale")
        choose = self.recovery.chooser(step, scalars, batches, next(iter(self.incidents.sound_batches), None))
        ruling = self.guard.judge(
            loss, scalars["grad_norm"], scale, lambda: self.bad_steps.where(loss), choose
        )
        skipped = ruling.action != "update"
        scalars["skipped"] = int(skipped)
        if ruling.backed_off:
            del scalars["grad_norm"]
        sound = ruling.judgement == "quiet" and scalars.get("labels") != 0
        self.incidents.remember(step, scalars, self.gradients.by_tensor, batches[0] if sound else None)
        alarms = [] if self._checked else list(preflight(self.engine, step, scalars))
        self._checked = True
        alarms += self.monitor.follow(step, report) if self._step.sampled else []
        self.incidents.note(step, alarms)
        # How the model was before this run is said and recorded, but is no alarm about the step.
        notes = [alarm for alarm in alarms if alarm.kind == "collapsed_attention"]
        alarms = [alarm for alarm in alarms if alarm not in notes]
        if self.guard.bad_in_a_row == 1:
            self.monitor.owed = 1
        if ruling.alarm is not None:
            alarms.append(self.bad_steps.alarm(step, loss, ruling, batches))
            self.loss.clear()  # of any post-mortem's passes
        alarms += self.recovery.take_alarms()
        scalars |= self._fuse_scalars(report, skipped)
        result = StepResult(
            step=step,
            judgement=ruling.judgement,
            action=ruling.action,
            scalars=scalars,
            heads=report.heads if self._step.sampled else None,
            signals=report.by_path,
            alarms=[f"step {step}: {alarm.message}" for alarm in alarms],
        )
        self.recorder.write(result, alarms)
        if self._step.sampled:
            self.recorder.alarms(step, [*notes, *self.monitor.unmeasured()])
        if skipped:
            self.engine.skip()
            # A scaler's routine overflow leaves a sound forward pass, which a plain loop keeps too.
            self.buffers.restore(broken_only=ruling.alarm is None)
        for signal in self.signals if self._samples_update(result) else ():
            signal.before_update(self._step)
        return result

    def _weights_seem_sound(self) -> bool:
        return not self.guard.bad_in_a_row and self.bad_steps.broken_weight is None

    def _samples_update(self, result: StepResult) -> bool:
        return not result.skipped and (self._step.sampled or self.guard.bad_in_a_row == 1)

    def _add_update(self, result: StepResult) -> None:
        report = self._measure_update()
        self.recorder.values(result.step, report.scalars, report.by_path)
        result.scalars.update(report.scalars)  # the incident window holds this dict too
        result.signals.update(report.by_path)
        self._tell(result, self.bad_steps.check_update())

    def _tell(self, result: StepResult, alarms: list[Alarm]) -> None:
        self.recorder.alarms(result.step, alarms)
        result.alarms.extend(f"step {result.step}: {alarm.message}" for alarm in alarms)


def peak_learning_rates(optimizers: Sequence[Optimizer]) -> list[float]:
    """Each group's learning rate, before any scheduler's factor."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [peak_learning_rate(group) for group in groups if group.get("lr") is not None]
