"""`Supervisor`: backward and the optimizer step of a hand-written loop."""

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from qkfuse.engines.pipeline_private import PipelineSchedule, is_schedule
from qkfuse.errors import InputError, RunError, check_count, check_number
from qkfuse.signals.loss import check_loss
from qkfuse.signals.numbers import number, packed
from qkfuse.supervisor.leftovers import Leftovers
from qkfuse.supervisor.options import as_list
from qkfuse.supervisor.pipeline import PipelineWatch
from qkfuse.supervisor.result import StepResult
from qkfuse.supervisor.watch import Watch, peak_learning_rates

_CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_


class Supervisor:
    """Takes the place of `loss.backward()` and `optimizer.step()`. Build one on every rank.

    Args:
        model: On its device. It may be wrapped in DDP, sharded or compiled, or be a DeepSpeed engine.
            Or a pipeline's schedule, whose `step` then takes the place of `backward`.
        optimizer: One or several. Accelerate's bring their GradScaler with them.
        total_steps: The run's optimizer steps, of which an anneal's window is a share.
        run_dir: Where the run record and the checkpoints go.
        scheduler: One or several. They move on skipped steps too, as the anneals do.
        scaler: A `torch.amp.GradScaler`.
        max_grad_norm: Clips the gradients of all the optimizers together. 0 turns it off, as in the Trainer.
        **options: The fields of `Options`, such as on_spike, sample_every and log.
    """

    def __init__(
        self,
        model: "nn.Module | PipelineSchedule",
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        total_steps: int | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        scaler: GradScaler | None = None,
        max_grad_norm: float | None = None,
        **options: Any,
    ) -> None:
        self.max_grad_norm = (
            0.0 if max_grad_norm is None else check_number("max_grad_norm", max_grad_norm, zero_ok=True)
        )
        self.run_dir = None if run_dir is None else Path(run_dir).absolute()
        given, self.schedulers = as_list(optimizer), as_list(scheduler)
        self._accumulation = next((o.gradient_state for o in given if hasattr(o, "gradient_state")), None)
        if any(isinstance(each, ReduceLROnPlateau) for each in self.schedulers):
            raise InputError("ReduceLROnPlateau needs your metric: step it yourself, and leave it out here.")
        if any(isinstance(each, torch.optim.LBFGS) for each in given):
            raise InputError("LBFGS runs its own forward and backward passes, which cannot be supervised.")
        options |= {"total_steps": total_steps, "run_dir": run_dir, "scaler": scaler}
        if is_schedule(model):
            pipeline = PipelineWatch(model, given, **options)
            pipeline.after_passes = self._after_pipeline_passes
            watch: Watch = pipeline
        else:
            watch = Watch(model, given, **options)
        self.watch = watch
        self.engine = engine = watch.engine
        self.optimizers, self.scaler = engine.optimizers, engine.scaler
        self.schedulers = [s for s in self.schedulers if getattr(s, "scheduler", s) not in engine.schedulers]
        watch.history.rewind_with([*self.schedulers, *engine.schedulers])
        self._leftovers = Leftovers(engine, self.schedulers)
        self._expected_weight: float | None = None
        """What the weights of a step's micro-batches should add up to: what the last step's did."""
        self._counts_tokens: bool | None = None
        """Whether this step's micro-batches come with `tokens`. None between steps."""
        self._correction = 1.0
        self._changed_by_hand = False

    @property
    def steps(self) -> int:
        """Optimizer steps so far, skipped ones included. A rollback takes it back."""
        return self.watch.steps

    def backward(self, loss: Tensor, tokens: int | Tensor | None = None) -> None:
        """Call it with each micro-batch's mean loss: the step averages over them.

        With `tokens`, the labels that count in this one, the step is that of one joined batch.
        """
        check_loss(loss)
        unscaled, weight = loss.detach(), number(_weight_of(tokens), loss.device)
        if self._counts_tokens == (tokens is None):
            raise InputError("Pass tokens= for all of a step's micro-batches, or for none.")
        self._leftovers.before_backward(loss)
        self.engine.begin_micro_batch(
            None if self._accumulation is None else self._accumulation.sync_gradients
        )
        self.watch.before_backward(loss)
        self._counts_tokens = tokens is not None
        if self._expected_weight is None:
            first = (
                weight if tokens is None else self.watch.ranks.gather(packed([weight], loss.device)).mean()
            )
            self._expected_weight = float(first) or 1.0
        # Dividing by the expected total keeps fp16 gradients in range; `step` corrects for the true one.
        if isinstance(weight, Tensor) or weight != self._expected_weight:
            loss = loss * (weight / self._expected_weight)
        self.engine.backward(loss if self.scaler is None else self.scaler.scale(loss))
        self.watch.add_loss(unscaled, weight, labels=None if tokens is None else weight)
        self._leftovers.after_backward()

    def step(self) -> StepResult:
        """Guard, clip, update, let the fuses act, record, and clear the gradients.

        Raises `RunStopped`, on every rank, if the guard ends the run.
        """
        if self._accumulation is not None and not self._accumulation.sync_gradients:
            raise RunError("Inside accelerator.accumulate, call step() only `if accelerator.sync_gradients`.")
        self.engine.check_micro_batches()
        try:
            result = self._step()
        except BaseException:  # so that the run can be saved, or go on with the next batch
            self._drop_step()
            raise
        self._leftovers.after_step()
        return result

    def record(self, **scalars: float | Tensor | None) -> None:
        """Adds values, such as `val_loss`, to the latest step. None is left out."""
        self.watch.record(**scalars)

    def save(
        self,
        extra: Mapping[str, Any] | None = None,
        *,
        folder: str | os.PathLike[str] | None = None,
        keep: int = 2,
    ) -> Path:
        """Checkpoints the whole run, with this rank's `extra`, such as its place in the data.

        `folder` is `run_dir/checkpoints` by default. The newest `keep` healthy checkpoints stay.
        """
        if not isinstance(extra, Mapping | None):
            raise InputError(
                f"extra is a dict of your own state, not {extra!r}. To choose the place, pass folder=."
            )
        if self._counts_tokens is not None and sys.exception() is None:
            raise RunError("Save between steps: a checkpoint does not hold gradients.")
        watch, place = self.watch, self._folder(folder)
        if self.run_dir is not None and Path(place).absolute().is_relative_to(self.run_dir):
            watch.recorder.claim()
        return watch.history.save(
            place, self.state_dict(), watch.health(), dict(extra or {}), check_count("keep", keep)
        )

    def resume(self, folder: str | os.PathLike[str] | None = None) -> dict[str, Any] | None:
        """Loads the newest checkpoint in `folder`, or the one that it names, and returns its `extra`.

        With no checkpoint it returns None, and the run starts afresh.
        """
        asked = peak_learning_rates(self.optimizers)
        loaded = self.watch.history.resume(self._folder(folder))
        if loaded is None:
            self.watch.restart()
            return None
        self._load(loaded[0])
        self.watch.tell_learning_rate(asked)
        return loaded[1]

    def state_dict(self) -> dict[str, Any]:
        """The supervisor's own state, as plain values, for those who write their own checkpoints."""
        own = {"expected_weight": self._expected_weight, "history": self.watch.history.state_dict()}
        return {**self.watch.state_dict(), **own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it after the model's `load_state_dict`."""
        self.watch.history.forget()
        self._load(state)

    def close(self) -> None:
        """Takes the probes off the model, and frees `run_dir`. A run need not be closed."""
        self.watch.close()
        self._leftovers.close()

    def _after_pipeline_passes(self) -> None:
        self._counts_tokens = False
        self._leftovers.after_backward()

    def _step(self) -> StepResult:
        if self._counts_tokens is not None:  # or the watch reports a step with no loss
            self._changed_by_hand = self._leftovers.before_step()
            self._unscale()
        result = self.watch.judge(grad_factor=self._correct_for)
        if not result.skipped:
            self._update(result.scalars["grad_norm"])
        if self.scaler is not None:
            self.scaler.update()
        self._step_schedulers(result.skipped)
        self._counts_tokens = None
        return self.watch.finish()

    def _drop_step(self) -> None:
        self._counts_tokens = None
        self.engine.clear_gradients()
        self._leftovers.forget()
        self.watch.drop_step()

    def _load(self, state: Mapping[str, Any]) -> None:
        self.watch.load_state_dict(state)
        self.watch.history.load_state_dict(state["history"])
        self._expected_weight = state["expected_weight"]
        self._drop_step()

    def _folder(self, folder: str | os.PathLike[str] | None) -> str | os.PathLike[str]:
        if folder is not None:
            return folder
        if self.run_dir is None:
            raise InputError("Checkpoints need a place: pass folder=, or give the Supervisor a run_dir.")
        return self.run_dir / "checkpoints"

    def _unscale(self) -> None:
        if self.scaler is None:
            return
        if self._changed_by_hand:
            raise _clipped_by_hand("are still multiplied by the loss scale")
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)

    def _correct_for(self, weight: float) -> float:
        """The factor that turns the summed gradients into their mean, once the weights' total is known."""
        self._correction = (self._expected_weight or 1.0) / weight if weight else 1.0
        self._expected_weight = weight or self._expected_weight
        if self._changed_by_hand and self._correction != 1:
            raise _clipped_by_hand("are not yet the mean over the micro-batches")
        return self._correction

    def _update(self, grad_norm: float) -> None:
        factor = self._correction
        if self.max_grad_norm:
            factor *= clip_factor(grad_norm, self.max_grad_norm)
        if factor != 1:
            self.engine.scale_gradients(factor)
        self.engine.update()

    def _step_schedulers(self, skipped: bool) -> None:
        if skipped:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
                return self._step_schedulers(False)
        for scheduler in self.schedulers:
            scheduler.step()


def clip_factor(grad_norm: float, max_grad_norm: float) -> float:
    """In fp32 and in torch's order, so that the weights are those of a loop with clip_grad_norm_."""
    norm = torch.tensor(grad_norm, dtype=torch.float32, device="cpu")
    return min(float(max_grad_norm / (norm + _CLIP_EPSILON)), 1.0)


def _clipped_by_hand(reason: str) -> RunError:
    return RunError(
        f"The gradients were changed before supervisor.step(), where they {reason}. "
        "Remove your clipping, and give the Supervisor max_grad_norm."
    )


def _weight_of(tokens: int | Tensor | None) -> float | Tensor:
    if not isinstance(tokens, Tensor):
        return 1.0 if tokens is None else check_number("tokens", tokens, zero_ok=True)
    if tokens.numel() != 1:
        raise InputError(f"tokens is one count, such as (labels != -100).sum(), not {tuple(tokens.shape)}.")
    return tokens
