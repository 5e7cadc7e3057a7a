"""`Session`: hears of every forward pass, backward pass and update, and tells each `Loop` its own."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from qkfuse.distributed.gradients import parameters_of
from qkfuse.distributed.ranks import Ranks
from qkfuse.engines.choice import refuse_stages
from qkfuse.errors import RunError
from qkfuse.integrations.script.gradients import Trail, Trails, gradient_ids, loss_scale
from qkfuse.integrations.script.loop import Loop, loop_of
from qkfuse.integrations.script.losses import Loss, mark_scaled, read_loss, scaler_of
from qkfuse.integrations.script.models import ids, model_of, trained_by
from qkfuse.supervisor import Watch

_MOST_UNJUDGED = 3
_PATIENCE = 10
"""For this many updates after an optimizer is met, forward passes are searched for its model."""


class Call(NamedTuple):
    """A forward pass that is about to run."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Host(Protocol):
    """`qkfuse run`, which builds loops by itself."""

    def adopt(self, optimizers: Sequence[Optimizer], call: Call | None) -> None: ...
    def second_loop(self, first: Loop, model: nn.Module, optimizers: Sequence[Optimizer]) -> None: ...
    def make_way(self, run_dir: Path | None, ranks: Ranks) -> Path | None: ...
    def began(self, watch: Watch) -> None: ...
    def failed(self, error: Exception) -> None: ...


class _TrailsByOptimizer(WeakKeyDictionary[Optimizer, Trail]):
    """A step goes through it a dozen times, and a copy costs less than the guard of a weak iteration."""

    def items(self) -> list[tuple[Optimizer, Trail]]:  # type: ignore[override]
        pairs = self.data.copy().items()  # type: ignore[attr-defined]
        return [(optimizer, trail) for key, trail in pairs if (optimizer := key()) is not None]


class Session:
    def __init__(self) -> None:
        self.trails = _TrailsByOptimizer()
        self.new: WeakSet[Optimizer] = WeakSet()
        """Those that the host has not yet been asked about."""
        self.host: Host | None = None
        self.patience = self.updates = 0
        self._scaler: GradScaler | None = None
        """The one that has scaled a loss since the last backward pass."""
        self._strangers: WeakSet[Optimizer] = WeakSet()

    def follow(self, optimizer: Optimizer) -> None:
        self.trails.setdefault(optimizer, Trail())
        self.patience = _PATIENCE
        self._scaler = None  # it is left from a run that was not watched

    def forget(self, optimizer: Optimizer) -> None:
        self.trails.pop(optimizer, None)
        self.new.discard(optimizer)
        self._strangers.add(optimizer)

    def close(self, loop: Loop) -> None:
        for optimizer in [each for each in self.trails if loop_of(each) is loop]:
            self.forget(optimizer)
        loop.close()

    def loops(self) -> list[Loop]:
        """In the same order on every rank."""
        return [*{loop: None for each, _ in self.trails.items() if (loop := loop_of(each)) is not None}]

    def awaits_forward(self) -> bool:
        return self.patience > 0 and (bool(self.new) or not all(loop.started for loop in self.loops()))

    def before_forward(self, call: Call) -> None:
        weights = ids(call.module.parameters())
        new = {each: trail for each, trail in self.trails.items() if each in self.new}
        self._adopt([each for each in new if (trained_by([each]) | new[each].copied_weights) & weights], call)
        for loop in self.loops():
            if not loop.started and trained_by(loop.optimizers) & weights:
                refuse_stages(list(call.module.modules()))  # its schedule was built after `watch`
                loop.start()

    def scaled(self, scaler: GradScaler, outputs: object) -> None:
        for output in outputs if isinstance(outputs, list | tuple) else [outputs]:
            if isinstance(output, Tensor) and output.grad_fn is not None:
                mark_scaled(output.grad_fn, scaler)
                self._scaler = scaler

    def before_backward(
        self, outputs: Sequence[Any], gradients: Sequence[Tensor], only_for: Sequence[object] | None
    ) -> tuple[Loss | None, GradScaler | None] | None:
        """`only_for` are the inputs of `torch.autograd.grad`. Returns None if the pass is not training's."""
        if self.host is None:
            for optimizer in [each for each, _ in self.trails.items() if loop_of(each) is None]:
                self.forget(optimizer)  # its loop was closed
            if not self.trails:
                return None
        if only_for is not None and not set(map(id, only_for)) & trained_by(list(self.trails)):
            return None
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RunError("The training step is captured in a CUDA graph, where qkfuse cannot see it.")
        for optimizer, trail in self.trails.items():
            trail.is_flat = (loop := loop_of(optimizer)) is not None and loop.watch.engine.is_flat
            trail.forget_if_cleared(optimizer)
        first = outputs[0] if outputs else None
        if not isinstance(first, Tensor):
            return None, None
        scaler, self._scaler = self._scaler, None
        scaler = scaler or scaler_of(first.grad_fn)
        loss = read_loss(outputs, gradients, loss_scale(scaler, first.device))
        for loop in self.loops() if loss is not None else ():
            loop.watch.before_backward(first)
        return loss, scaler

    def after_backward(self, loss: Loss | None, scaler: GradScaler | None) -> None:
        for loop in self.loops():
            if loop.stepped is not None:  # not earlier, since a fuse may rewrite weights that backward needs
                self._finish_without_the_rest(loop)
        reached = [each for each, trail in self.trails.items() if trail.after_backward(each, loss, scaler)]
        self._adopt([optimizer for optimizer in reached if optimizer in self.new], None)
        for loop in self.loops():
            loop.new_gradients = True
            if loss is not None:
                loop.keep_micro_batches(
                    [trail for each, trail in self.trails.items() if loop_of(each) is loop], loss
                )
            if any(loop_of(optimizer) is loop for optimizer in reached):
                loop.started = True
                loop.norm.after_backward(self.trails_of(loop))
                loop.watch.subject.calls.before_next = partial(self._forget_dropped_batches, loop)

    def unscaled(self, optimizer: Optimizer) -> None:
        if (trail := self.trails.get(optimizer)) is not None and trail.scaler is not None:
            trail.unscaled = True
            trail.changed(optimizer)

    def before_clip(self, parameters: Sequence[Tensor], norm_type: float) -> list[Loop]:
        """Returns the loops that want the norm which torch is about to compute."""
        clipped = gradient_ids(parameters)
        loops = [loop for loop in self.loops() if self.trails_of(loop)]
        return [loop for loop in loops if loop.norm.before_clip(self.trails_of(loop), clipped, norm_type)]

    def after_clip(self, loops: Sequence[Loop], norm: Tensor) -> None:
        for loop in loops:
            trails = self.trails_of(loop)
            loop.norm.take_from_clip(trails, norm)
            for optimizer, trail in trails:
                trail.changed(optimizer)

    def before_update(self, optimizer: Optimizer) -> bool:
        """Judges the step if this optimizer is its first. Returns whether the optimizer may update."""
        trail = self.trails.get(optimizer)
        if trail is None:
            self._warn_of_stranger(optimizer)
            return True
        has_gradients = trail.is_flat or any(p.grad is not None for p in parameters_of([optimizer]))
        if loop_of(optimizer) is None and trail.losses and has_gradients:
            self._adopt([optimizer], None)
        loop = loop_of(optimizer)
        if loop is None:
            return True
        if loop.new_gradients and has_gradients and trail.losses:
            is_first = loop.result is None
            loop.judge([(optimizer, trail), *(t for t in self.trails_of(loop) if t[0] is not optimizer)])
            if is_first and self.host is not None:
                self.host.began(loop.watch)
        elif loop.stepped is None and (loop.new_gradients or loop.result is None):
            loop.unjudged += has_gradients  # a library may step once to create the optimizer's state
            if loop.unjudged > _MOST_UNJUDGED:
                raise RunError("The optimizer steps, but no loss was seen: qkfuse needs loss.backward().")
            return True
        return loop.allows(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        self.updates += 1
        self.patience -= 1
        if (trail := self.trails.get(optimizer)) is not None:
            trail.clear()
        if (loop := loop_of(optimizer)) is not None:
            loop.after_update(optimizer)

    def update_failed(self, optimizer: Optimizer) -> None:
        if (loop := loop_of(optimizer)) is not None and loop.stepped is not None:
            self.after_update(optimizer)  # the step is in the record already

    def step_in_backward(self, optimizer: Optimizer) -> None:
        if optimizer in self.trails:
            raise RunError("The optimizer steps inside the backward pass, before the gradient is complete.")

    def saved(self, optimizer: Optimizer) -> None:
        if (loop := loop_of(optimizer)) is not None and loop.stepped is None:
            loop.save(optimizer)

    def loaded(self, optimizer: Optimizer) -> None:
        """After the first step, a load is part of the run, and the record goes on."""
        if (loop := loop_of(optimizer)) is not None and loop.result is None:
            loop.resume()

    def trails_of(self, loop: Loop) -> Trails:
        """Those with gradients that await an update."""
        return [
            (each, trail) for each, trail in self.trails.items() if trail.passes and loop_of(each) is loop
        ]

    def _forget_dropped_batches(self, loop: Loop) -> None:
        """Before a forward pass adds to what the fuses have measured on them."""
        for optimizer, trail in self.trails_of(loop):
            trail.forget_if_cleared(optimizer)
        if loop.stepped is None and not self.trails_of(loop):
            loop.drop_step()

    def _adopt(self, optimizers: Sequence[Optimizer], call: Call | None) -> None:
        if optimizers and self.host is not None:
            self.host.adopt(optimizers, call)

    def _finish_without_the_rest(self, loop: Loop) -> None:
        """Optimizers that take turns, each on a model of its own as in a GAN, get a loop each."""
        stepped = [each for each in loop.optimizers if each in (loop.stepped or ())]
        rest = [each for each in loop.optimizers if each not in stepped]
        loop.finish()
        fuses = loop.watch.subject.plan.joined()
        if not stepped or not rest or fuses != fuses.on_side("model"):  # the others act on the model as one
            return
        modules, everything = list(loop.model.modules()), trained_by(loop.optimizers)
        first, second = (model_of(part, modules, everything) for part in (stepped, rest))
        if ids(first.parameters()) & ids(second.parameters()):
            return
        loop.let_go(rest)
        loop.rebuild(first, stepped)
        if self.host is not None:
            self.host.second_loop(loop, second, rest)
        else:
            Loop(second, rest, loop.run_dir and loop.run_dir / "model-2", loop.options, loop.max_grad_norm)

    def _warn_of_stranger(self, optimizer: Optimizer) -> None:
        if optimizer in self._strangers:
            return
        self._strangers.add(optimizer)
        for loop in self.loops():
            if trained_by([optimizer]) & trained_by(loop.optimizers):
                loop.watch.recorder.warn(
                    f"another {type(optimizer).__name__} now trains the model, and is not watched. "
                    "Call qkfuse.watch again after you build a new optimizer."
                )
