"""Takes the state of a training run, and puts it back, whatever the sharding on either side."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from qkfuse.distributed.gradients import parameters_of, piece_norms
from qkfuse.distributed.wrappers import plain_name
from qkfuse.errors import InputError
from qkfuse.nn import Attention
from qkfuse.nn.split import is_sharded, laid_out_like
from qkfuse.nn.state import MARKER

if TYPE_CHECKING:
    from torch.distributed.tensor import DeviceMesh, Placement

State = dict[str, Any]
_OUTSIDE = "outside_the_model_{}"


@dataclass
class Trained:
    """The objects that training changes. torch's state-dict API is slow to import, so that waits."""

    model: nn.Module
    optimizers: list[Optimizer]
    schedulers: list[LRScheduler]
    scaler: GradScaler | None

    def __post_init__(self) -> None:
        # Masks, and the bounds of a quantisation observer, are infinite by design.
        self._unbounded = {name for name, x in self.model.named_buffers() if math.isinf(_total(x))}
        self._names: dict[Tensor, str] = {}
        self._keys: set[str] | None = None
        """Those that torch last gave the weights. Finding them takes longer than copying small weights."""

    def layout(self) -> str | None:
        """If each rank's state is its own: the only set-up that can load it."""
        return None

    def state_dict(self) -> State:
        """New containers around the live tensors. Weights and optimizer state are keyed by name."""
        with self._outside_weights_attached() as weights:
            return {
                "model": weights if weights.keys() == self._keys else self._without_wrappers(weights),
                "optimizers": [self._optimizer_state(optimizer) for optimizer in self.optimizers],
                "optimizer_types": [type(optimizer).__name__ for optimizer in self.optimizers],
                "schedulers": [scheduler.state_dict() for scheduler in self.schedulers],
                "scaler": {} if self.scaler is None else self.scaler.state_dict(),
            }

    def load_state_dict(self, state: State) -> None:
        """The optimizers keep the tensors of `state`."""
        from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

        self.admit_clip_factors(state)
        live = self.state_dict()
        for holder, key, weight in self.slots(state, live).values():
            value = holder[key]
            if is_sharded(weight) and isinstance(value, Tensor) and value.ndim and not is_sharded(value):
                holder[key] = laid_out_like(weight, value)
        with self._outside_weights_attached():
            # torch does not add the compiler's prefix to a shared module's second name, or to a hook's keys.
            saved = state["model"]
            wrapped = {k: saved[plain_name(k)] for k in self.model.state_dict() if plain_name(k) in saved}
            set_model_state_dict(self.model, saved | wrapped, options=StateDictOptions(strict=False))
        # Not set_optimizer_state_dict, which drops the state of frozen weights and refuses two empty groups.
        for optimizer, saved, now in zip(
            self.optimizers, state["optimizers"], live["optimizers"], strict=True
        ):
            groups = [
                old | {key: new[key] for key in ("params", "param_names") if key in new}
                for old, new in zip(saved["param_groups"], now["param_groups"], strict=True)
            ]
            positions = {name: position for position, name in enumerate(_weight_names(now))}
            optimizer.load_state_dict(_rekeyed({**saved, "param_groups": groups}, positions))
        for scheduler, saved in zip(self.schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(saved)
        if self.scaler is not None and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def admit_clip_factors(self, state: State) -> None:
        """QK-clip may have been turned on or off since `state` was taken."""
        for path, layer in self.model.named_modules():
            if isinstance(layer, Attention):
                name = plain_name(f"{path}.clip_scale").lstrip(".")
                if name in state["model"] or layer.clip_scale is not None:
                    factors = layer.hold_clip_scale(next(self.model.parameters()).device)
                    state["model"].setdefault(name, torch.ones_like(factors))

    def slots(self, state: State, live: State, version: int = 2) -> dict[str, tuple[State, str, Any]]:
        """For each entry of `state` that may be sharded: its dict, its key and the weight that it follows."""
        slots = {f"model/{name}": (state["model"], name, live["model"].get(name)) for name in state["model"]}
        for number, (saved, now) in enumerate(zip(state["optimizers"], live["optimizers"], strict=True)):
            weights = dict(zip(_weight_names(now), parameters_of([self.optimizers[number]]), strict=True))
            for position, name in enumerate(_weight_names(saved)):
                prefix = f"optimizer{number}/{position if version == 1 else name}"
                moments = saved["state"].get(name, {})
                slots |= {f"{prefix}/{key}": (moments, key, weights[name]) for key in moments}
        return slots

    @torch.no_grad()
    def fingerprint(self) -> float:
        """The sum of the norms of this rank's trained weights. NaN if a buffer or a moment is not finite."""
        weights, moments = self.weights_and_moments()
        totals = [(_total(x), name in self._unbounded) for name, x in self.model.named_buffers()]
        totals.append((sum(_norms([x for x in moments if isinstance(x, Tensor)])), False))
        if any(math.isnan(total) or (math.isinf(total) and not allowed) for total, allowed in totals):
            return math.nan
        return sum(_norms(weights))

    def weights_and_moments(self) -> tuple[list[Tensor], list[object]]:
        weights = list(parameters_of(self.optimizers))
        return weights, [x for o in self.optimizers for w in weights for x in o.state.get(w, {}).values()]

    def _without_wrappers(self, weights: State) -> State:
        from torch.distributed.checkpoint.state_dict import get_model_state_dict

        try:
            weights = dict(get_model_state_dict(self.model))
        except AttributeError:  # torch takes each key for an attribute, but quantised layers add others
            weights = {plain_name(name): x for name, x in weights.items()}
        self._keys = set(weights)
        return weights

    def _optimizer_state(self, optimizer: Optimizer) -> State:
        whole = optimizer.state_dict()
        names = dict(zip(_weight_names(whole), self._names_of(optimizer), strict=True))
        # New dicts, and none for a weight with no state. A key that is no weight's stays as it is.
        state = {
            key: {**x} if key in names else x for key, x in whole["state"].items() if key not in names or x
        }
        return _rekeyed({**whole, "state": state}, names)

    def _names_of(self, optimizer: Optimizer) -> list[str]:
        """torch's names for its weights. They are kept: finding them is a third of a snapshot's time."""
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        weights = list(parameters_of([optimizer]))
        if not all(weight in self._names for weight in weights):
            # torch would step an optimizer that has no state, and fails on state that belongs to no weight.
            held = dict(optimizer.state)
            try:
                optimizer.state.clear()
                optimizer.state.update({weight: {} for weight in weights})
                names = _weight_names(get_optimizer_state_dict(self.model, optimizer))
            finally:
                optimizer.state.clear()
                optimizer.state.update(held)
            self._names.update(zip(weights, names, strict=True))
        return [self._names[weight] for weight in weights]

    @contextmanager
    def _outside_weights_attached(self) -> Iterator[State]:
        """Names the trained tensors that the model does not hold, such as a loss's temperature."""
        state = self.model.state_dict()  # this also makes FSDP2 put back shards that an evaluation gathered
        inside = set(map(id, self.model.parameters()))
        outside: list[Any] = [x for x in parameters_of(self.optimizers) if id(x) not in inside]
        named = {_OUTSIDE.format(number): x for number, x in enumerate(outside)}
        self.model._parameters.update(named)
        try:
            yield {**state, **{name: x.detach() for name, x in named.items()}}
        finally:
            for name in named:
                del self.model._parameters[name]


def check_fits(state: State, live: State) -> None:
    """Refuses the state of another set-up, before anything is overwritten."""
    here, there = ({k: list(getattr(x, "shape", ())) for k, x in s["model"].items()} for s in (live, state))
    names = (name for name in sorted(here | there) if not name.endswith(("clip_scale", MARKER)))
    if name := next((name for name in names if here.get(name) != there.get(name)), None):
        raise InputError(
            f"The checkpoint is of another model: {name} is {there.get(name, 'absent')} there, "
            f"and {here.get(name, 'absent')} here."
        )
    groups = [[[set(g["params"]) for g in o["param_groups"]] for o in s["optimizers"]] for s in (live, state)]
    if state["optimizer_types"] != live["optimizer_types"] or groups[0] != groups[1]:
        raise InputError("The checkpoint has other optimizers, or they group the parameters another way.")
    if len(state["schedulers"]) != len(live["schedulers"]):
        raise InputError(
            f"The checkpoint has {len(state['schedulers'])} schedulers, not {len(live['schedulers'])}."
        )


def from_version_1(state: State, live: State) -> State:
    """It keyed optimizer state by position, kept the names apart, and held no weight outside the model."""
    outside = (name for name in live["model"] if name.startswith(_OUTSIDE.format("")))
    weights: State = {}

    def renamed(name: str) -> str:
        if not name:
            name = next(outside, "")
            weights[name] = live["model"].get(name)
        return name if name in live["model"] else name.replace(".module.", ".")  # DDP round a part

    optimizers = [
        _rekeyed(saved, dict(enumerate(renamed(name) for group in groups for name in group)))
        for saved, (_, groups) in zip(state["optimizers"], state["optimized"], strict=True)
    ]
    weights |= {renamed(name): x for name, x in state["model"].items()}
    types = [name for name, _ in state["optimized"]]
    return {**state, "model": weights, "optimizers": optimizers, "optimizer_types": types}


def _weight_names(optimizer: State) -> list[str]:
    return [name for group in optimizer["param_groups"] for name in group["params"]]


def _rekeyed(optimizer: State, keys: dict) -> State:
    groups = [
        {**group, "params": [keys[key] for key in group["params"]]} for group in optimizer["param_groups"]
    ]
    return {
        **optimizer,
        "state": {keys.get(k, k): x for k, x in optimizer["state"].items()},
        "param_groups": groups,
    }


def _local(x: Tensor) -> Tensor:
    return x.to_local() if is_sharded(x) else x


def _total(x: Tensor) -> float:
    """Not finite if any entry is not. A mask's entries may be too large to square."""
    return float(_local(x).detach().float().sum()) if x.is_floating_point() and not x.is_meta else 0.0


def _norms(tensors: list[Tensor]) -> list[float]:
    """Of this rank's pieces, in one wait for each device. A tensor of integers counts as 0."""
    pieces = []
    for index, x in enumerate(map(_local, tensors)):
        x = torch.view_as_real(x) if x.is_complex() else x
        if x.is_floating_point() and not x.is_meta:
            is_plain = type(x) in (Tensor, nn.Parameter) and x.itemsize > 1 and x.layout == torch.strided
            pieces.append((index, x if is_plain else x.float().sum(), 1))
    return piece_norms(pieces, len(tensors), torch.device("cpu"))[1].tolist()


def host_copy(value: Any, move: Callable[[Tensor], Any] = lambda x: x.to("cpu", copy=True)) -> Any:
    """A copy that shares nothing with `value`, and holds no device memory. `move` copies each tensor."""
    if is_sharded(value):
        local = move(value.to_local().detach())
        return _Shard(local, value.device_mesh, value.placements, value.shape, value.stride())
    if isinstance(value, Tensor):
        return move(value.detach())
    return _rebuilt(value, lambda item: host_copy(item, move))


def tensors_in(value: Any) -> Iterator[Tensor]:
    """This rank's pieces, in the order in which `host_copy` moves them."""
    if isinstance(value, Tensor):
        yield _local(value)
    elif isinstance(value, dict) or type(value) is list:
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def live_copy(value: Any) -> Any:
    """A copy of a `host_copy` that can be loaded."""
    if isinstance(value, _Shard):
        from torch.distributed.tensor import DTensor

        local = value.local.clone()
        return DTensor.from_local(local, value.mesh, value.placements, shape=value.shape, stride=value.stride)
    return value.clone() if isinstance(value, Tensor) else _rebuilt(value, live_copy)


@dataclass(frozen=True)
class _Shard:
    local: Tensor
    mesh: "DeviceMesh"
    placements: "tuple[Placement, ...]"
    shape: torch.Size
    stride: tuple[int, ...]


def _rebuilt(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        rebuilt = copy.copy(value)  # it may be a Counter, whose `update` adds
        dict.update(rebuilt, {key: convert(item) for key, item in value.items()})
        return rebuilt
    return [convert(item) for item in value] if type(value) is list else value
