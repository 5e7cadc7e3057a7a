"""Keeps an averaged copy of a model in step with the model that trains.

An EMA that is updated over `parameters()` gets the trained weights, but not the buffers that they were
trained with: the anneals' values and QK-clip's factors. A frozen copy must keep its own. The two are
told apart by whether the weights have changed with no supervisor.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn

from qkfuse.errors import RunError
from qkfuse.nn.schedule import Schedule
from qkfuse.nn.split import is_sharded
from qkfuse.torch_private import assert_on_device, state_view

if TYPE_CHECKING:
    from qkfuse.nn.attention import Attention

_SAMPLED_VALUES = 256
_CAST_ERROR = {"rtol": 1e-2, "atol": 1e-7}  # a cast to half precision is not a change
_STALE = (
    "This model's weights have changed with no Supervisor, as an EMA's do, but its anneal has not moved "
    "with them. Copy the trained model's buffers at each update, as torch's AveragedModel does."
)


@dataclass
class CopyTracker:
    """What one `Attention` knows of the layers that it was copied from or to."""

    trained: list[nn.Module] = field(default_factory=list)
    """The state of each of them that a supervisor has driven. They all share this list."""
    weights: dict[str, Tensor] = field(default_factory=dict)
    clocks: list[Tensor] = field(default_factory=list)
    """A sample of the weights, and the anneals' clocks, when they last belonged together."""
    driven: bool = False
    loaded: bool = False

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # `for_copy` made it for the copy

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def for_copy(self, layer: "Attention") -> "CopyTracker":
        self.catch_up(layer)
        if not self.driven and not self.weights:
            self._remember(layer)  # the copy may be the one that trains
        tracker = CopyTracker(self.trained, loaded=self.loaded)
        tracker._remember(layer)
        return tracker

    def for_training(self, layer: "Attention") -> "CopyTracker":
        if self.driven:
            return self
        view = state_view(layer)
        self.trained.append(view)
        return CopyTracker([view], driven=True)

    def note_load(self, layer: "Attention", state: dict[str, Tensor], prefix: str) -> None:
        """Runs before `state` is loaded. It can vouch for the gains, which lie under the same prefix."""
        clocks = [state.get(f"{prefix}{name}.clock") for name, _ in _named_schedules(layer)]
        self.clocks = [torch.clone(clock) for clock in clocks if clock is not None]  # Lightning loads lazily
        gains = {name: state.get(prefix + name) for name, _ in layer.named_parameters()}
        self.loaded = bool(self.clocks) and not self.driven
        self.weights = _sample(gains) if self.loaded else {}

    def catch_up(self, layer: "Attention") -> None:
        """If the layer's weights have been averaged, give it the buffers of the layer that trains."""
        if not self.weights or not layer.needs_supervisor():
            return
        if torch.compiler.is_compiling():
            if (self.trained or self.loaded) and self.clocks:
                message = f"{_STALE} Or call its eval() before each use."
                assert_on_device(~self._weights_changed(layer) | self._clocks_changed(layer), message)
            return
        ahead = [state for state in self.trained if _differs(state, layer)]
        if not (ahead or self.loaded) or not self._weights_changed(layer):
            return
        # The user's own update may cover the buffers. One that averages them leaves a clock with no meaning.
        updated = self._clocks_changed(layer) and (not ahead or all(map(_is_on_time, layer.schedules())))
        with torch.inference_mode(False), torch.no_grad():
            if not updated:
                if len(ahead) != 1:
                    raise RunError(_STALE)
                _take_buffers(layer, ahead[0], next(iter(_weights(layer).values())).device)
            self._remember(layer)

    def _remember(self, layer: "Attention") -> None:
        if layer.needs_supervisor():
            self.weights = _sample(_weights(layer))
            self.clocks = [schedule.clock.clone() for schedule in layer.schedules()]

    def _weights_changed(self, layer: "Attention") -> Tensor:
        changed = torch.zeros((), dtype=torch.bool, device="cpu")
        for name, now in _sample(_weights(layer)).items():
            then = self.weights.get(name)
            if then is not None and then.shape == now.shape:
                changed = changed | ~torch.isclose(now, then.to(now), equal_nan=True, **_CAST_ERROR).all()
        return changed

    def _clocks_changed(self, layer: "Attention") -> Tensor:
        changed = torch.zeros((), dtype=torch.bool, device="cpu")
        for schedule, then in zip(layer.schedules(), self.clocks, strict=False):
            if not then.is_meta:
                changed = changed | (schedule.clock != then.to(schedule.clock.device)).any()
        return changed


def _weights(layer: "Attention") -> Mapping[str, Tensor]:
    """The gains, or failing those the weights that make q."""
    gains = dict(layer.named_parameters())
    return gains if gains or not layer.projections else dict(layer.projections[0].layer.named_parameters())


def _sample(weights: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {
        name: weight.detach().flatten()[:_SAMPLED_VALUES].to(torch.float32, copy=True)
        for name, weight in weights.items()
        if weight is not None and not weight.is_meta and not is_sharded(weight)
        if type(weight) in (Tensor, nn.Parameter)  # not quantised
    }


def _named_schedules(state: nn.Module) -> list[tuple[str, Schedule]]:
    return [(name, child) for name, child in state.named_children() if isinstance(child, Schedule)]


def _differs(state: nn.Module, layer: "Attention") -> bool:
    pairs = zip(_named_schedules(state), layer.schedules(), strict=True)
    moved = any(theirs.step != own.step for (_, theirs), own in pairs)
    return moved or (state.clip_scale is not None and state.clip_scale is not layer.clip_scale)


def _is_on_time(schedule: Schedule) -> bool:
    return math.isclose(float(schedule.value), schedule.anneal.value(*schedule.clock.tolist()), rel_tol=1e-6)


def _take_buffers(layer: "Attention", state: nn.Module, device: torch.device) -> None:
    if state.clip_scale is not None:
        layer.hold_clip_scale(device)
    for name, buffer in state.named_buffers():
        layer.get_buffer(name).copy_(buffer)
    for schedule in layer.schedules():
        schedule.refresh()
