"""Follows the gradients from the backward passes to the update."""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from operator import is_not

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from qkfuse.distributed.gradients import gradient_norms, gradients_of, parameters_of
from qkfuse.engines import Engine
from qkfuse.integrations.script.losses import Loss
from qkfuse.nn.split import is_sharded
from qkfuse.torch_private import version

_MOST_LOSSES = 1024  # an optimizer that never steps must not collect them for ever
_COMPARED_STEPS = 5
_EXISTS = partial(is_not, None)


class Trail:
    """The backward passes behind one optimizer's present gradients. It keeps no optimizer alive."""

    def __init__(self) -> None:
        self.losses: deque[Loss] = deque(maxlen=_MOST_LOSSES)
        self.passes = 0
        """Those that reached the gradients."""
        self.scaler: GradScaler | None = None
        self.unscaled = False
        self.is_flat = False
        """Whether FSDP1 holds the weights, of which a rank may have no piece."""
        self.copied_weights: set[int] = set()
        """Under DeepSpeed, the ids of the weights whose copies the optimizer holds."""
        self._rank = (False, False)
        self._stamps: list[int] = []

    def forget_if_cleared(self, optimizer: Optimizer) -> None:
        """Forgets the passes whose gradients the script has cleared, as it does to drop a bad batch."""
        had_gradients = any(self._stamps)
        if self.changed(optimizer) and had_gradients and self.passes:
            device = next(parameters_of([optimizer])).device
            if not any(self._stamps) or not _norm(optimizer, device):
                self.clear()

    def after_backward(self, optimizer: Optimizer, loss: Loss | None, scaler: GradScaler | None) -> bool:
        """Returns whether the pass reached this optimizer."""
        reached = self.changed(optimizer)
        if not any(self._stamps):  # FSDP2 holds its gradients back until the micro-batch that syncs
            reached = any(map(is_sharded, parameters_of([optimizer])))
        reached = reached or self.is_flat
        if reached or not self.passes:
            self.scaler, self.unscaled = scaler, False
        self.passes += reached
        # A scalar comes before a vector, and then a loss that reached the weights before one that did not.
        # The others serve where gradients take a detour, as with `autograd.grad` or a gradient cache.
        if loss is not None and (rank := (loss.is_scalar, reached)) >= self._rank:
            if rank > self._rank:
                self.losses.clear()
            self.losses.append(loss)
            self._rank = rank
        return reached

    def changed(self, optimizer: Optimizer) -> bool:
        """Whether a gradient was written or replaced since the last call."""
        gradients = list(filter(_EXISTS, gradients_of(parameters_of([optimizer]))))
        stamps = [*map(id, gradients), *map(version, gradients)]
        before, self._stamps = self._stamps, stamps
        return stamps != before

    def scale(self, device: torch.device) -> Tensor | None:
        """What the gradients are still multiplied by."""
        return None if self.unscaled else loss_scale(self.scaler, device)

    def clear(self) -> None:
        self.losses.clear()
        self.passes, self._rank = 0, (False, False)


Trails = Sequence[tuple[Optimizer, Trail]]


class NormBeforeClipping:
    """A step's gradient norm, unscaled, in as few passes over the gradients as the script allows.

    torch's clipping gives it for free. If the script changes the gradients in any other way, it is measured
    after the last backward pass too.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine, self.device = engine, engine.ranks.device
        self.kept: Tensor | None = None
        self.clipped = self.by_hand = False
        self.clips_with_torch = self.changed = False
        """In the last step: whether torch clipped, and whether the script wrote to the gradients last."""
        self.passes = self.steps = 0
        """The backward passes of the last step, and the steps so far."""

    def after_backward(self, trails: Trails) -> None:
        wanted = not self.clips_with_torch and (self.by_hand or self.steps < _COMPARED_STEPS)
        may_be_last = max(trail.passes for _, trail in trails) >= self.passes
        self.kept, self.clipped = self._measure(trails) if wanted and may_be_last else None, False

    def before_clip(self, trails: Trails, clipped: set[int], norm_type: float) -> bool:
        """Returns whether the norm that torch is about to compute is the one that is needed."""
        trained = gradient_ids(parameters_of([each for each, _ in trails]))
        if self.clipped or not trained & clipped:
            return False
        self.clipped = True
        if norm_type == 2 and trained == clipped and _same_scale(trails):
            return True
        self.kept = self._measure(trails)
        return False

    def take_from_clip(self, trails: Trails, norm: Tensor) -> None:
        whole = (norm.full_tensor() if is_sharded(norm) else norm).to(self.device, torch.float32, copy=True)
        scale = trails[0][1].scale(self.device)
        self.kept = whole if scale is None else whole / scale

    def before_update(self, trails: Trails) -> Tensor | None:
        """None if the watch's own measurement will do."""
        self.changed = changed = sum(trail.changed(optimizer) for optimizer, trail in trails) > 0
        kept, self.kept = self.kept, None
        self.clips_with_torch, self.clipped = self.clipped, False
        self.passes = max(trail.passes for _, trail in trails)
        self.steps += 1
        if self.clips_with_torch and kept is not None:
            if not changed:
                return kept
            now = self._measure(trails)
            return kept.where(now.isfinite(), now)
        self.by_hand = self.by_hand or changed
        if kept is None:
            return None if self._are_the_engines(trails) else self._measure(trails)
        now = self._measure(trails)
        self.by_hand = self.by_hand or bool(kept > 1.001 * now)  # a write through `.data` leaves no stamp
        return torch.maximum(kept, now)

    def _are_the_engines(self, trails: Trails) -> bool:
        return {optimizer for optimizer, _ in trails} == set(self.engine.optimizers) and _same_scale(trails)

    def _measure(self, trails: Trails) -> Tensor:
        if self._are_the_engines(trails):
            norm, scale = self.engine.gradient_norms(self.device)[0], trails[0][1].scale(self.device)
            return norm if scale is None else norm / scale
        norms = []
        for optimizer, trail in trails:
            norm, scale = _norm(optimizer, self.device), trail.scale(self.device)
            norms.append(norm if scale is None else norm / scale)
        return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))


def gradient_ids(parameters: Iterable[Tensor]) -> set[int]:
    return set(map(id, gradients_of(parameters))) - {id(None)}


def has_finite_gradients(optimizer: Optimizer, device: torch.device) -> bool:
    return bool(_norm(optimizer, device).isfinite())


def loss_scale(scaler: GradScaler | None, device: torch.device) -> Tensor | None:
    """Still on the device."""
    return None if scaler is None else scaler.scale(torch.ones((), dtype=torch.float32, device=device))


def _norm(optimizer: Optimizer, device: torch.device) -> Tensor:
    return gradient_norms(list(parameters_of([optimizer])), device)[0]


def _same_scale(trails: Trails) -> bool:
    return len({trail.scaler is None or trail.unscaled for _, trail in trails}) == 1
