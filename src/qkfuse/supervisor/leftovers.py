"""Refuses lines left over from a plain loop, which under a `Supervisor` would change the update."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from qkfuse import torch_private
from qkfuse.engines import Engine
from qkfuse.errors import RunError
from qkfuse.signals.loss import last_factor


class Leftovers:
    """It is apart from the supervisor, which its hooks on the optimizers would keep alive."""

    def __init__(self, engine: Engine, schedulers: Sequence[LRScheduler]) -> None:
        self.engine = engine
        self.schedulers = [getattr(each, "scheduler", each) for each in schedulers]  # Accelerate wraps them
        self.updates = 0
        self.epochs: list[int] | None = None
        self.factors: list[float] | None = []
        """The constant that each micro-batch's loss was last multiplied by, until a step has shown none."""
        self.versions: list[tuple[Tensor, int]] = []
        # Some wrappers never call `Optimizer.__init__`, and so take no hooks.
        hookable = (each for each in engine.optimizers if hasattr(each, "_optimizer_step_post_hooks"))
        self.hooks = [optimizer.register_step_post_hook(self._count_update) for optimizer in hookable]

    def _count_update(self, *_: Any) -> None:
        self.updates += 1

    def before_backward(self, loss: Tensor) -> None:
        if self.factors is not None:
            self.factors.append(float(last_factor(loss)))
        if self.epochs is None:
            self.after_step()
        self._check_schedulers()

    def after_backward(self) -> None:
        self.updates = 0
        gradients = [p.grad for p in self.engine.parameters() if p.grad is not None]
        some = gradients[:: len(gradients) // 3 + 1] + gradients[-1:]
        self.versions = [(gradient, torch_private.version(gradient)) for gradient in some]

    def before_step(self) -> bool:
        """Returns whether the gradients were all changed by hand, as clipping does."""
        versions, self.versions = self.versions, []
        if self.updates:
            raise RunError("supervisor.step() takes the place of optimizer.step(): remove that call.")
        if not self.engine.has_gradients():
            raise RunError(
                "None of the optimizer's parameters has a gradient. Build the optimizer from this model, "
                "after PEFT and sharding, and do not call zero_grad() between backward() and step()."
            )
        self._check_schedulers()
        self._check_division()
        return bool(versions) and all(torch_private.version(x) != version for x, version in versions)

    def after_step(self) -> None:
        self.epochs = [_epoch(scheduler) for scheduler in self.schedulers]

    def forget(self) -> None:
        """After a load, or a step that failed."""
        self.epochs, self.versions = None, []
        self.factors = None if self.factors is None else []

    def close(self) -> None:
        for hook in self.hooks:
            hook.remove()

    def _check_schedulers(self) -> None:
        if any(_epoch(each) > epoch for each, epoch in zip(self.schedulers, self.epochs or (), strict=False)):
            raise RunError(
                "supervisor.step() steps the scheduler too: remove your scheduler.step(), or do not give the "
                "scheduler to the Supervisor."
            )

    def _check_division(self) -> None:
        if self.factors is None:
            return
        factors, self.factors = self.factors, []
        if len(factors) > 1 and math.isclose(sum(factors), 1, rel_tol=1e-6):
            raise RunError(
                f"The losses are already divided by their number, {len(factors)}, and the step averages them "
                "too: remove that division. If it is part of the loss itself, pass loss.clone()."
            )
        if len(factors) > 1:
            self.factors = None


def _epoch(scheduler: LRScheduler) -> int:
    parts = getattr(scheduler, "_schedulers", [scheduler])  # ChainedScheduler has no count of its own
    return getattr(scheduler, "last_epoch", getattr(parts[0], "last_epoch", 0))
