"""`Loop`: turns what a script does with one model and its optimizers into the steps of a `Watch`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from qkfuse.distributed.gradients import gradients_of, parameters_of
from qkfuse.errors import InputError
from qkfuse.integrations.script import saves
from qkfuse.integrations.script.gradients import (
    NormBeforeClipping,
    Trail,
    Trails,
    has_finite_gradients,
    loss_scale,
)
from qkfuse.integrations.script.handle import Handle
from qkfuse.integrations.script.losses import Accumulation, Loss
from qkfuse.integrations.script.models import plain_model
from qkfuse.signals.numbers import number
from qkfuse.supervisor import Watch

_ATTRIBUTE = "_qkfuse_loop"


class Loop(Handle):
    """The script need not keep it: the optimizers do, and it ends with them."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        run_dir: str | os.PathLike[str] | None,
        options: dict[str, Any],
        max_grad_norm: float | None = None,
    ) -> None:
        self.max_grad_norm = max_grad_norm
        self.run_dir, self.options = None if run_dir is None else Path(run_dir).absolute(), options
        self.closed = self.started = False
        self.stepped: list[Optimizer] | None = None
        """The optimizers that have had their turn in the step that was judged. None between steps."""
        self.new_gradients = False
        self.unjudged = 0
        """Updates in a row that had no loss."""
        self._accumulation = Accumulation()
        self._followers: dict[int, set[int]] = {}
        """For an optimizer that leads a step, those that can be relied on to step with it."""
        self._build(model, optimizers)
        if max_grad_norm and self.watch.engine.is_flat:
            self.close()
            raise InputError("Under FSDP1, clip in your loop with model.clip_grad_norm_.")
        self.resume()

    @property
    def optimizers(self) -> list[Optimizer]:
        return self.watch.engine.optimizers

    @property
    def model(self) -> nn.Module:
        return self.watch.subject.model

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.watch.close()
            self.let_go(self.optimizers)

    def let_go(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            if vars(optimizer).get(_ATTRIBUTE) is self:
                del vars(optimizer)[_ATTRIBUTE]

    def rebuild(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Goes on with the same record."""
        state = self.watch.state_dict() if self.result is not None else None
        self.watch.close()
        self.stepped, self._followers = None, {}
        self._build(model, optimizers)
        if state is None:
            self.resume()
        else:
            self.watch.load_state_dict(state)

    def start(self) -> None:
        """Before the first forward pass. Since `watch`, the script may have loaded or moved the model."""
        self.started = True
        if self.watch.engine.device_of(self.model) != self.watch.ranks.device:
            self.rebuild(self.model, self.optimizers)
        else:
            self.drop_step()

    def resume(self) -> None:
        saves.resume(self.watch, self.run_dir)

    def save(self, optimizer: Optimizer) -> None:
        if self.run_dir is not None and self.watch.ranks.leads and self.result is not None:
            saves.keep(self.run_dir, optimizer, self.watch.state_dict())

    def keep_micro_batches(self, trails: Sequence[Trail], latest: Loss) -> None:
        """The watch heard of the latest backward pass before it was known to be this model's."""
        batches = self.watch.labels.micro_batches
        if len(batches) > 1 and not any(trail.losses and trail.losses[-1] is latest for trail in trails):
            batches.pop()
        del batches[: -max(1, *(len(trail.losses) for trail in trails))]

    def judge(self, trails: Trails) -> None:
        """The first of `trails` is the optimizer that is about to step."""
        trail, device = trails[0][1], self.watch.ranks.device
        loss = self._accumulation.join(trail.losses)
        self.watch.add_loss(number(loss.value, device), head_factor=loss.head_factor)
        norm, scale = self.norm.before_update(trails), trail.scale(device)
        factor = 1.0 if norm is not None or scale is None else 1 / scale
        if self.norm.changed:
            self.watch.gradients.forget_clipping()
        gradients, skipped = gradients_of(parameters_of(self.optimizers)), True
        try:
            self.result = self.watch.judge(norm, loss_scale(trail.scaler, device), factor)
            skipped = self.result.skipped
        finally:
            # We withhold the update ourselves. The script, and its scaler, may still read the gradients.
            for parameter, gradient in (
                zip(parameters_of(self.optimizers), gradients, strict=True) if skipped else ()
            ):
                parameter.grad = gradient
        self.stepped, self.new_gradients, self.unjudged = [], False, 0
        if self.max_grad_norm and not self.result.skipped:
            limit = self.max_grad_norm * (1 if scale is None else float(scale))
            nn.utils.clip_grad_norm_(list(parameters_of([each for each, _ in trails])), limit)

    def allows(self, optimizer: Optimizer) -> bool:
        result = self.result
        if result is None or not result.skipped:
            return True
        if result.grad_norm is not None or result.judgement not in ("quiet", "hard_batch"):
            return False
        # A scaler's routine overflow: in a plain loop, it holds back only the optimizers that have it.
        return has_finite_gradients(optimizer, self.watch.ranks.device)

    def after_update(self, optimizer: Optimizer) -> None:
        if self.stepped is None:
            return
        self.stepped.append(optimizer)
        leader = self.stepped[0]
        everyone = set(map(id, self.optimizers if leader in self.optimizers else [leader]))
        if self._followers.get(id(leader), everyone) <= set(map(id, self.stepped)):
            self.finish()

    def finish(self) -> None:
        stepped, self.stepped = self.stepped, None
        if stepped:
            self._followers[id(stepped[0])] = set(map(id, stepped))
        self.result = self.watch.finish()

    def drop_step(self) -> None:
        self.stepped = None
        self.watch.drop_step()

    def _build(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.watch = Watch(plain_model(model), optimizers, run_dir=self.run_dir, **self.options)
        self.norm = NormBeforeClipping(self.watch.engine)
        for optimizer in self.optimizers:
            vars(optimizer)[_ATTRIBUTE] = self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy or a pickle of an optimizer has no loop, and so needs no qkfuse."""
        return type(None), ()


def loop_of(optimizer: Optimizer) -> Loop | None:
    loop = vars(optimizer).get(_ATTRIBUTE)
    return None if loop is None or loop.closed else loop
