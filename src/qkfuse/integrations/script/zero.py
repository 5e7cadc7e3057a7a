"""`ZeroLoop`: `qkfuse.watch` and `qkfuse run` on a DeepSpeed engine, whoever calls its methods."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from qkfuse import torch_private
from qkfuse.distributed.wrappers import replaced
from qkfuse.engines.flat import FlatEngine
from qkfuse.errors import RunError
from qkfuse.integrations.script import calls, saves
from qkfuse.integrations.script.handle import Handle
from qkfuse.integrations.script.losses import Accumulation, Loss, read_loss
from qkfuse.signals.numbers import number, total
from qkfuse.supervisor import Watch

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

_WRAPPED = ("backward", "scale", "step", "save_checkpoint", "load_checkpoint")
_hearing_torch: WeakSet["ZeroLoop"] = WeakSet()
"""A script may call `loss.backward()` itself. Once it has given a loss to an engine, this is empty."""


class ZeroLoop(Handle):
    """The script need not keep it: the engine does."""

    def __init__(
        self,
        deepspeed: "DeepSpeedEngine",
        optimizers: Sequence[Optimizer],
        run_dir: Path | None,
        options: dict[str, Any],
    ) -> None:
        if (earlier := vars(deepspeed).get("qkfuse_loop")) is not None:
            earlier.close()
        self.deepspeed, self.run_dir = deepspeed, run_dir
        self.watch = Watch(deepspeed, optimizers, run_dir=run_dir, **options)
        assert isinstance(self.watch.engine, FlatEngine)
        self.engine = self.watch.engine
        self._losses: list[Loss] = []
        self._accumulation, self._add_up = Accumulation(), False
        self._resume()
        wrappers = {name: partial(getattr(self, f"_{name}"), getattr(deepspeed, name)) for name in _WRAPPED}
        self._wrapped = ExitStack()
        self._wrapped.enter_context(replaced(deepspeed, qkfuse_loop=self, **wrappers))
        calls.session.forget(self.engine.optimizers[0])
        _hear_torch()
        _hearing_torch.add(self)

    def close(self) -> None:
        _hearing_torch.discard(self)
        self.engine.end_step()
        self._wrapped.close()
        self.watch.close()

    def tell(self, event: Callable[..., None], *args: object) -> None:
        """Runs a piece of our own work, between the script's calls."""
        event(*args)

    def torch_backward(self, loss: object) -> None:
        """The loss is this model's if the model has had a forward pass since its last backward pass."""
        recorded = self.watch.subject.calls
        is_ours = recorded.of_step and recorded.of_step[-1].micro_batch == recorded.micro_batch
        if is_ours and isinstance(loss, Tensor):
            self.tell(self._add_loss, loss)

    def _backward(
        self,
        backward: Callable[..., Tensor],
        loss: Tensor,
        retain_graph: bool = False,
        scale_wrt_gas: bool = True,
    ) -> Tensor:
        _hearing_torch.clear()
        self._add_up = not scale_wrt_gas
        self.tell(self._add_loss, loss)
        return backward(loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)

    def _scale(self, scale: Callable[[Tensor], Tensor], loss: Tensor) -> Tensor:
        _hearing_torch.clear()
        self.tell(self._add_loss, loss)
        return scale(loss)

    def _step(self, step: Callable[..., None], *args: object, **kwargs: object) -> None:
        if not self.deepspeed.is_gradient_accumulation_boundary():
            step(*args, **kwargs)
            return
        steps = self.deepspeed.global_steps
        self.tell(self._judge)
        if self.deepspeed.global_steps == steps:  # a skip has taken DeepSpeed's step already
            step(*args, **kwargs)
        self.tell(self._finish)

    def _save_checkpoint(self, save: Callable[..., bool], *args: object, **kwargs: object) -> bool:
        self.tell(self._keep_state)
        return save(*args, **kwargs)

    def _load_checkpoint(self, load: Callable[..., object], *args: object, **kwargs: object) -> object:
        """After the first step, a load is part of the run, and the record goes on."""
        loaded = load(*args, **kwargs)
        if self.result is None:
            self.tell(self._resume)
        return loaded

    def _add_loss(self, loss: Tensor) -> None:
        if (read := read_loss([loss], [torch.ones_like(loss)], None)) is not None:
            read.opaque = False  # so a factor of 1 is no sign that the losses add up: `scale_wrt_gas` is
            self.watch.before_backward(loss)
            self._losses.append(read)

    def _judge(self) -> None:
        losses, self._losses = self._losses, []
        if not losses:
            raise RunError("DeepSpeed steps, but no loss was seen: qkfuse needs engine.backward(loss).")
        head_factor: float | Tensor
        if self._add_up:  # the script has divided each, as the Trainer does
            value = total(loss.value for loss in losses)
            factors = [math.prod(x.double() ** power for x, power in loss.factors) for loss in losses]
            head_factor = sum(factors) / len(losses)
        else:
            value, head_factor = self._accumulation.join(losses)
        self.watch.add_loss(number(value, self.engine.ranks.device), head_factor=head_factor)
        is_first, self.result = self.result is None, self.watch.judge()
        if is_first and calls.session.host is not None:
            calls.session.host.began(self.watch)

    def _finish(self) -> None:
        self.result = self.watch.finish()

    def _keep_state(self) -> None:
        if self.run_dir is not None and self.engine.ranks.leads and self.result is not None:
            with self.engine.optimizers_at_hand():
                saves.keep(self.run_dir, self.engine.optimizers[0], self.watch.state_dict())

    def _resume(self) -> None:
        """Goes on from the checkpoint that the engine has loaded. Else it begins a new record."""
        run_dir, optimizers = self.run_dir, self.engine.optimizers
        with self.engine.optimizers_at_hand():
            state = self.engine.ranks.leader(lambda: saves.find(run_dir, optimizers) if run_dir else None)
        if state is not None:
            self.watch.load_state_dict(state)
        else:
            self.watch.start_at(self.deepspeed.global_steps)
            self.watch.restart(finished_too=True)


class FoundZeroLoop(ZeroLoop):
    """One that `qkfuse run` has built. If it fails, the script goes on without it."""

    failed = False

    def tell(self, event: Callable[..., None], *args: object) -> None:
        if not self.failed:
            calls.tell(self._close_on_error, event, *args)

    def _close_on_error(self, event: Callable[..., None], *args: object) -> None:
        try:
            event(*args)
        except Exception:
            self.failed = True
            with suppress(Exception):
                self.close()
            raise


def optimizer_inside(deepspeed: nn.Module) -> Optimizer | None:
    """The one that the script gave, or that DeepSpeed built from its config. None in inference."""
    optimizer = vars(deepspeed).get("basic_optimizer")
    return optimizer if isinstance(optimizer, Optimizer) else None


@cache
def _hear_torch() -> None:
    def wrap(run: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(run)
        def heard(outputs: Sequence[object], *args: Any, **kwargs: Any) -> Any:
            for loop in list(_hearing_torch) if kwargs.get("accumulate_grad") and outputs else ():
                loop.torch_backward(outputs[0])
            return run(outputs, *args, **kwargs)

        return heard

    torch_private.wrap_autograd_engine(wrap)
