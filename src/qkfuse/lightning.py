"""`Supervise`: the monitor, the guard, the anneals and QK-clip as a Lightning callback."""

import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qkfuse.engines.fsdp1 import keep_fuses_exact
from qkfuse.errors import InputError, RunError, require_extra
from qkfuse.runlog import record_folder
from qkfuse.supervisor import Options, StepResult, Watch
from qkfuse.supervisor.watch import peak_learning_rates

require_extra("lightning", "lightning")

from lightning.pytorch import Callback, LightningModule, Trainer  # noqa: E402
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy  # noqa: E402


class Supervise(Callback):
    """Supervises `trainer.fit`. Its state is saved in Lightning's checkpoints.

    Args:
        run_dir: For the run record. By default, `qkfuse` in the trainer's log folder.
        total_steps: By default, the trainer's estimate.
        **options: The fields of `qkfuse.supervisor.Options`, such as on_spike, sample_every and log.
    """

    def __init__(
        self, run_dir: str | os.PathLike[str] | None = None, *, total_steps: int | None = None, **options: Any
    ) -> None:
        Options.of(options)
        self.run_dir, self.total_steps, self.options = run_dir, total_steps, options
        self.watch: Watch | None = None
        self.result: StepResult | None = None
        """The latest step."""
        self._saved: dict[str, Any] = {}
        self._folder = ""
        self._learning_rates: list[float] = []
        self._loss: Tensor | None = None
        self._grad_norm: Tensor | None = None
        self._judged = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A checkpoint has not been loaded yet."""
        self._learning_rates = peak_learning_rates(trainer.optimizers)
        if isinstance(trainer.strategy, FSDPStrategy) and trainer.strategy.model is not None:
            keep_fuses_exact(trainer.strategy.model)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler is not None and scaler.is_enabled() and len(trainer.optimizers) > 1:
            raise InputError('Supervise cannot follow several optimizers under "16-mixed": use "bf16-mixed".')
        saved = self._saved if trainer.global_step else {}
        self._folder = trainer.strategy.broadcast(self._choose_folder(trainer.log_dir, saved))
        assert trainer.strategy.model is not None
        self.watch = Watch(
            trainer.strategy.model,
            trainer.optimizers,
            total_steps=_steps_of(trainer) if self.total_steps is None else self.total_steps,
            run_dir=self._folder,
            scaler=scaler,
            **self.options,
        )
        if saved:
            self.watch.load_state_dict(saved["watch"])
        else:
            self.watch.start_at(trainer.global_step // len(trainer.optimizers))
        if trainer.global_step:
            self.watch.tell_learning_rate(self._learning_rates)
        self._loss, self._grad_norm, self._judged = None, None, False

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self.watch is None:
            return
        if self._judged:
            raise RunError("Supervise needs all of a batch's backward passes before its optimizer steps.")
        self.watch.before_backward(loss)
        # Lightning has already multiplied the loss by the GradScaler's scale, and divided it by the batches.
        scale = None if self.watch.engine.scaler is None else self.watch.engine.loss_scale(loss.device)
        self._loss = loss.detach() * (trainer.accumulate_grad_batches / (1 if scale is None else scale))

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.watch is None or self._loss is None:
            return
        self.watch.add_loss(self._loss)
        if not (pl_module.automatic_optimization or self.watch.engine.owns_update):
            # Such a module may clip before we hear of the step.
            scale = self.watch.engine.loss_scale(self._loss.device)
            norm = self.watch.engine.gradient_norms(self._loss.device)[0]
            self._grad_norm = norm if scale is None else norm / scale

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self.watch is None or self._loss is None:
            return  # a later optimizer of the same step, or training_step returned None
        if self.watch.engine.owns_update and not self.watch.engine.has_gradients():
            return  # DeepSpeed's step is called after each micro-batch
        scaler = self.watch.engine.scaler
        if scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
            scaler.unscale_(optimizer)  # Lightning leaves that to a fused optimizer
        self.result = self.watch.judge(self._grad_norm)
        self._loss, self._judged = None, True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self.watch is None or self.result is None or not self._judged:
            return
        self._judged, result = False, self.result
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if result.alarms or result.heads or (every and result.step % every == 0):
            scalars = {
                f"qkfuse/{name}": value for name, value in (result.scalars | result.by_layer()).items()
            }
            for logger in trainer.loggers:
                logger.log_metrics(scalars, step=result.step - 1)  # Lightning counts from 0
        self.watch.finish()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.watch is not None:
            self._saved = self.state_dict()
            self.watch.close()
            self.watch = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def state_dict(self) -> dict[str, Any]:
        if self.watch is None:
            return self._saved
        return {"watch": self.watch.state_dict(), "run_dir": self._folder}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.watch, self._saved = None, state_dict

    def _choose_folder(self, log_dir: str | None, saved: dict[str, Any]) -> str:
        if self.run_dir is not None:
            return str(Path(self.run_dir).absolute())
        if saved and Path(saved["run_dir"]).is_dir():
            return saved["run_dir"]
        return str(record_folder(log_dir if log_dir and "://" not in log_dir else "."))


def _steps_of(trainer: Trainer) -> int | None:
    """The optimizer steps of the whole fit, if Lightning can tell."""
    steps, batches = trainer.estimated_stepping_batches, trainer.num_training_batches
    if not 0 < steps < torch.inf:
        return None
    if isinstance(trainer.strategy, DeepSpeedStrategy) and 0 < batches < torch.inf:
        # Lightning counts an epoch's last few batches as a step, where DeepSpeed waits for the next epoch's.
        epochs, rest = divmod(steps, math.ceil(batches / trainer.accumulate_grad_batches))
        return max(int(epochs * batches // trainer.accumulate_grad_batches + rest), 1)
    return int(steps)
