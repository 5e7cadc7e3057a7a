"""`supervise`: the monitor, the guard, the anneals and QK-clip in a Hugging Face Trainer."""

import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.integrations import INTEGRATION_TO_CALLBACK
from transformers.trainer_utils import TrainOutput

from qkfuse.attach.trained import is_trained
from qkfuse.distributed.ranks import Ranks
from qkfuse.distributed.wrappers import replaced
from qkfuse.integrations.trainer import private, trl
from qkfuse.integrations.trainer.checks import check_fuses, check_trainer
from qkfuse.integrations.trainer.loss import LossTrail, TokenCount
from qkfuse.integrations.trainer.resume import Loading, choose_checkpoint, is_same_run
from qkfuse.integrations.trainer.saving import Saving, saved_state
from qkfuse.integrations.transformers.model import ModelInstallation, installation_of
from qkfuse.integrations.transformers.private import was_loaded
from qkfuse.nn import Schedule
from qkfuse.runlog import record_folder
from qkfuse.supervisor import Options, StepResult, Watch


def supervise(
    trainer: Trainer, run_dir: str | os.PathLike[str] | None = None, **options: Any
) -> "Supervision":
    """Supervise `trainer.train()`. The state is saved in the Trainer's own checkpoints.

    Args:
        trainer: A `transformers.Trainer` or a subclass, such as TRL's. Call `install` on its model first.
        run_dir: For the run record. By default, `qkfuse` in the Trainer's output folder.
        **options: The fields of `qkfuse.supervisor.Options`, such as `on_spike`.
    """
    check_trainer(trainer)
    Options.of(options)
    present = (each for each in trainer.callback_handler.callbacks if isinstance(each, Supervision))
    supervision = next(present, None) or Supervision(trainer)
    supervision.run_dir, supervision.options = run_dir, options
    return supervision


class Supervision(TrainerCallback):
    """A callback that also wraps a few of one Trainer's methods, for what callbacks are never told."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.run_dir: str | os.PathLike[str] | None = None
        self.options: dict[str, Any] = {}
        self.watch: Watch | None = None
        """Only while training."""
        self.result: StepResult | None = None
        """The latest step."""
        self.folder: str | os.PathLike[str] | None = None
        """Where the latest run's record is."""
        self._trail: LossTrail | None = None
        self._grad_norm: Tensor | float | None = None
        self._looked_trained = False
        self._unlogged: dict[str, float] = {}
        self._policy_metrics = trl.policy_metrics(trainer)
        self._attempt = ExitStack()
        """Undoes what one attempt at training has set up."""
        self._first_clocks: dict[Schedule, dict[str, Tensor]] = {}
        self._meet_model()
        self._loading = Loading(trainer)
        Saving(trainer, lambda: self.watch)
        private.wrap(trainer, "train", self._train)
        private.wrap(trainer, "training_step", self._training_step)
        private.wrap(trainer, "log", self._log)
        private.wrap(trainer, "grad_norm", self._keep_grad_norm)
        trainer.add_callback(self)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        retrying = self.watch is not None  # auto_find_batch_size starts again after running out of memory
        self._close()
        installation = self._meet_model()
        if self._trail is not None:
            self._attempt.enter_context(self._trail.run())
        self._plan_anneals(state, retrying)
        saved = saved_state(vars(state))
        earlier = None if saved is None else saved["watch"]
        goes_on = saved is not None and is_same_run(saved, installation)
        if not retrying:
            run_id = earlier["run_id"] if earlier and goes_on else None
            ranks = Ranks(self.options.get("group"))
            self.folder = self.run_dir or ranks.leader(lambda: record_folder(str(args.output_dir), run_id))
        self.watch = watch = self._new_watch(state)
        self._attempt.callback(watch.close)
        accelerator = self.trainer.accelerator
        clip = partial(_clip, watch, accelerator.clip_grad_norm_)
        self._attempt.enter_context(replaced(accelerator, clip_grad_norm_=clip))
        if installation is not None:
            check_fuses(self.trainer, installation)  # again, now that QK-clip has its factors
        if earlier and goes_on:
            watch.load_state_dict(earlier)
        else:
            watch.start_at(state.global_step, earlier)
            if retrying:
                watch.restart()
        if state.global_step and not retrying:
            watch.tell_learning_rate(self._loading.learning_rates_asked)

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._policy_metrics = trl.policy_metrics(self.trainer)

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        assert self.watch is not None
        if not self.watch.engine.owns_update:  # DeepSpeed's step was judged in `_training_step`
            self._judge(self.watch)

    def _judge(self, watch: Watch) -> StepResult:
        self.result = watch.judge(None if watch.engine.owns_update else self._grad_norm)
        self._grad_norm = None
        self._unlogged |= {f"qkfuse/{name}": value for name, value in self.result.scalars.items()}
        if self.result.grad_norm is None:
            self._unlogged.pop("qkfuse/grad_norm", None)
        return self.result

    def on_optimizer_step(self, *_: object, **__: object) -> None:
        assert self.watch is not None
        self.result = self.watch.finish()
        self.watch.record(**trl.policy_means(self.trainer, self._policy_metrics))

    def on_step_end(self, *_: object, **__: object) -> None:
        trainer, result = self.trainer, self.result
        if result is None:
            return
        if result.alarms and not trainer.control.should_log:
            # Not by should_log, which would cut short the Trainer's own averages.
            Trainer.log(trainer, self._take_unlogged())
        # Each layer's curves go to the dashboards alone: they would swamp the console and the saved state.
        curves = {f"qkfuse/{name}": value for name, value in result.by_layer().items()}
        for callback in trainer.callback_handler.callbacks if curves else ():
            if type(callback) in INTEGRATION_TO_CALLBACK.values():
                callback.on_log(
                    trainer.args, trainer.state, trainer.control, logs=curves, model=trainer.model
                )

    def on_evaluate(self, *_: object, metrics: dict[str, float] | None = None, **__: object) -> None:
        if self.watch is not None and self.watch.steps and metrics and "eval_loss" in metrics:
            self.watch.record(val_loss=metrics["eval_loss"])

    def _meet_model(self) -> ModelInstallation | None:
        """Refuses what the trainer would get wrong. `model_init` builds a new model for each run."""
        installation = installation_of(private.model_of(self.trainer))
        if installation is not None:
            check_fuses(self.trainer, installation)
        if installation is None or installation.head is None:
            self._trail = None
        elif self._trail is None or self._trail.head_loss is not installation.head.head_loss:
            self._trail = LossTrail(self.trainer, installation)
        return installation

    def _plan_anneals(self, state: TrainerState, retrying: bool) -> None:
        """An anneal that is new at a resume takes its share of the steps that are left."""
        schedules = [
            module for module in private.model_of(self.trainer).modules() if isinstance(module, Schedule)
        ]
        if not retrying:
            self._first_clocks = {schedule: deepcopy(schedule.state_dict()) for schedule in schedules}
        for schedule in schedules:
            if retrying:  # the step count starts again, and smaller batches make more steps
                schedule.load_state_dict(self._first_clocks[schedule])
            schedule.plan(max(state.max_steps - state.global_step, 1))

    def _looks_trained(self) -> bool:
        model = private.model_of(self.trainer)
        return is_trained(model, loaded=any(map(was_loaded, model.parameters())))

    def _new_watch(self, state: TrainerState) -> Watch:
        trainer, trained = self.trainer, self._looked_trained or self._looks_trained()
        assert trainer.optimizer is not None
        metadata = {"loop": "Trainer", "pretrained": trained, **(self.options.get("metadata") or {})}
        options: dict[str, Any] = self.options | {"metadata": metadata}
        return Watch(
            trainer.model_wrapped,
            trainer.optimizer,
            total_steps=state.max_steps,
            run_dir=self.folder,
            **options,
        )

    def _take_unlogged(self) -> dict[str, float]:
        """This step's scalars, and those of the last sampled step if they have not been logged yet."""
        scalars, self._unlogged = self._unlogged, {}
        return scalars

    def _close(self) -> None:
        self.watch, self._unlogged = None, {}
        self._attempt.close()

    def _train(
        self,
        train: Callable[..., TrainOutput],
        resume_from_checkpoint: bool | str | os.PathLike[str] | None = None,
        *args: object,
        **kwargs: object,
    ) -> TrainOutput:
        if resume_from_checkpoint:
            checkpoint = choose_checkpoint(resume_from_checkpoint, str(self.trainer.args.output_dir))
            resume_from_checkpoint = str(checkpoint)
        flattens = self.trainer.is_deepspeed_enabled or self.trainer.is_fsdp_enabled
        self._looked_trained = flattens and self._looks_trained()  # flat shards would not show it
        try:
            with self._loading.under_deepspeed():
                return train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._close()

    def _training_step(
        self,
        step: Callable[..., Tensor],
        model: nn.Module,
        inputs: object,
        num_items_in_batch: TokenCount = None,
    ) -> Tensor:
        if self.watch is None:
            return step(model, inputs, num_items_in_batch)
        accelerator, trail, engine = self.trainer.accelerator, self._trail, self.watch.engine
        with (
            engine.update_withheld(),  # DeepSpeed's is inside accelerator.backward
            replaced(accelerator, backward=partial(self._backward, accelerator.backward)),
            nullcontext() if trail is None else trail.follow(model, inputs, num_items_in_batch),
        ):
            loss = step(model, inputs, num_items_in_batch)
        factor = private.loss_factor(self.trainer, num_items_in_batch) if trail is None else trail.factor
        loss = loss if trail is None else loss + trail.added
        # The Trainer's losses add up to the step's, where the watch takes their mean.
        batches = private.micro_batches(self.trainer)
        self.watch.add_loss(loss * batches, head_factor=factor * batches)
        if engine.owns_update and accelerator.sync_gradients and not self._judge(self.watch).skipped:
            engine.update()
        return loss

    def _backward(self, backward: Callable[..., None], loss: Tensor, **options: object) -> None:
        assert self.watch is not None
        self.watch.before_backward(loss)
        backward(loss, **options)

    def _keep_grad_norm(self, measure: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        self._grad_norm = norm = measure(*args, **kwargs)  # unscaled, and from before clipping
        return norm

    def _log(self, log: Callable[..., None], logs: dict[str, float], *args: object, **kwargs: object) -> None:
        if "loss" in logs:
            logs.update(self._take_unlogged())
        log(logs, *args, **kwargs)


def _clip(watch: Watch, clip: Callable[..., object], *args: object, **kwargs: object) -> object:
    with watch.gradients.during_clipping():
        return clip(*args, **kwargs)
