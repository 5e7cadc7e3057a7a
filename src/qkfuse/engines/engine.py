"""`Engine`: plain torch, in one process or under DDP, FSDP2 or tensor parallel."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from qkfuse import torch_private
from qkfuse.checkpoint.state import Trained
from qkfuse.distributed.gradients import gradient_norms, joined, scale_gradients
from qkfuse.distributed.ranks import Ranks
from qkfuse.distributed.wrappers import plain_name
from qkfuse.engines.updates import Group, Piece, Updates, unknown_optimizer
from qkfuse.errors import InputError
from qkfuse.nn import Attention, HeadLoss
from qkfuse.nn.split import is_sharded


class Shard(NamedTuple):
    """This rank's part of a trained parameter, as the optimizer has it. It may be flat, or empty."""

    parameter: Tensor
    shape: Sequence[int]
    """Of the whole parameter."""
    weight: Tensor
    """A view. After writing to it, call `Engine.weights_written`."""
    state: Mapping[str, Any]
    """The optimizer's, for the same entries."""
    optimizer: Optimizer
    group: int
    """Its place in `Engine.groups`."""


class Engine:
    """Another engine overrides what it does differently, and `engine_for` chooses it."""

    name = "torch"
    is_flat = False
    """Whether a rank has flat pieces of the weights, and of the gradients that all ranks have made."""
    owns_update = False
    """Whether the engine's own `step` takes the place of the optimizer's."""
    is_pipeline = False

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        scaler: GradScaler | None,
        group: "torch.distributed.ProcessGroup | None",
    ) -> None:
        self.outermost, self.model = model, _unwrapped(model)
        self.replayed = self.model
        """What to call to run a pass of `outermost` again."""
        self.schedulers: list[LRScheduler] = []
        """Those that the engine steps by itself."""
        self._names: list[str] = []
        # Accelerate's optimizers wrap the real one, and bring their scaler.
        given: list[Any] = list(optimizers)
        self.optimizers: list[Optimizer] = [o.optimizer if hasattr(o, "gradient_state") else o for o in given]
        scaler = scaler or next((o.scaler for o in given if hasattr(o, "gradient_state")), None)
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.ranks = Ranks(group, self.device_of(self.model))
        self.replicas = self.ranks
        """The ranks that hold the same layers as this one, whole or in shards. Only a pipeline has others."""
        self.stages = Ranks.alone(self.ranks.device)
        """This rank's pipeline: one rank for each part of the model."""

    def entries(self) -> list[nn.Module]:
        """The modules that the training calls."""
        return [self.outermost]

    def takes_part(self, module: nn.Module) -> bool:
        """Whether the training runs this module of `qkfuse.nn`."""
        return True

    def device_of(self, module: nn.Module) -> torch.device:
        """Where it computes."""
        return compute_device(module)

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def grouped_parameters(self) -> list[list[Tensor]]:
        """The model's parameters that each of `groups` trains. The group itself may hold copies of them."""
        return [group["params"] for group in self.groups()]

    def parameters(self) -> Iterator[Tensor]:
        """Those that the optimizers train."""
        return chain.from_iterable(self.grouped_parameters())

    def shape_of(self, parameter: Tensor) -> Sequence[int]:
        """As it would be in one process."""
        return parameter.shape

    def shards(self) -> list[Shard]:
        """In the order of `parameters`."""
        shards = []
        groups = ((optimizer, group) for optimizer in self.optimizers for group in optimizer.param_groups)
        for index, (optimizer, group) in enumerate(groups):
            for p in group["params"]:
                weight, state = p.detach(), optimizer.state.get(p, {})
                if is_sharded(weight):
                    weight, state = weight.to_local(), {key: _local(value) for key, value in state.items()}
                shards.append(Shard(p, self.shape_of(p), weight, state, optimizer, index))
        return shards

    def weights_written(self) -> None:
        """Brings the model's weights up to date with the `shards`. Every rank calls it."""

    def rewriting(self, layers: Sequence[nn.Module]) -> AbstractContextManager[object]:
        """Inside it the layers' weights have their shapes, and what is written to them lasts.

        Every rank enters it, and writes the same.
        """
        return nullcontext()

    def parameter_names(self) -> list[str]:
        """In the order of `parameters`."""
        if len(self._names) != sum(map(len, self.grouped_parameters())):
            names: dict[Tensor, str] = {
                weight: plain_name(name) for name, weight in self.model.named_parameters()
            }
            self._names = [names.get(p, f"parameter {index}") for index, p in enumerate(self.parameters())]
        return self._names

    def learning_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.groups() if group.get("lr") is not None]

    def gradient_norms(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """This rank's part of the whole norm and of each parameter's. A norm is the RMS of those parts."""
        return gradient_norms(list(self.parameters()), device)

    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self.parameters())

    def scale_gradients(self, factor: float) -> None:
        scale_gradients(self.parameters(), factor)

    def clear_gradients(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def begin_micro_batch(self, is_last: bool | None) -> None:
        """For a loop that leaves `backward` to us. None means that it cannot tell."""

    def check_micro_batches(self) -> None:
        """Raises unless those that were begun make a whole step."""

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def update(self) -> None:
        """Steps the optimizers, and clears the gradients."""
        for optimizer in self.optimizers:
            optimizer.step()
        self.clear_gradients()

    def update_withheld(self) -> AbstractContextManager[object]:
        """Inside it, the `step` of an engine that `owns_update` does nothing."""
        return nullcontext()

    def end_step(self) -> None:
        """The loop has had its turn to update."""

    def loss_scale(self, device: torch.device) -> Tensor | None:
        """Still on the device."""
        return None if self.scaler is None else self.scaler.scale(torch.ones((), device=device))

    def skip(self) -> None:
        """Makes this step's update do nothing, also if the loop steps the optimizers anyway."""
        for parameter in self.parameters():
            parameter.grad = None

    def after_extra_pass(self) -> None:
        """A forward pass with no backward pass leaves FSDP2's weights gathered, and soon out of date."""
        for module in self.model.modules():
            if callable(reshard := getattr(type(module), "reshard", None)):
                reshard(module)

    def update_obstacle(self) -> str | None:
        """Why `updates` cannot be used."""
        return unknown_optimizer(self.optimizers)

    def updates(self, choose: Callable[[list[Group]], list[list[Piece]]]) -> Updates:
        """Hooks on the optimizers, which make the steps of the tensors that `choose` names smaller."""
        return Updates(self.model, self.optimizers, self.replicas, choose)

    def trained(self, schedulers: Sequence[LRScheduler] = ()) -> Trained:
        """What a snapshot or a checkpoint holds."""
        return Trained(self.model, self.optimizers, list(schedulers), self.scaler)

    @torch.no_grad()
    def broken_weight(self, limit: float = math.inf) -> str | None:
        """The first weight that is not finite, or not under `limit`, on some rank. Every rank calls it."""
        named: dict[Tensor, str] = {p: plain_name(name) for name, p in self.model.named_parameters()}
        named |= dict(zip(self.parameters(), self.parameter_names(), strict=True))
        pieces = {name: self._stored(p) for p, name in named.items()}
        plain = [x if _is_plain(x) else torch.zeros(1, device=self.ranks.device) for x in pieces.values()]
        # The 2-norm is much faster on the CPU, and bounds the largest entry, but it may overflow.
        for order in (2, torch.inf):
            sizes = joined(torch._foreach_norm(plain, order), self.ranks.device, torch.stack)
            sound = (self.replicas.gather(sizes) < limit).all(0).tolist()
            if all(sound):
                return None
        return list(pieces)[sound.index(False)]

    def _stored(self, parameter: Tensor) -> Tensor:
        """What this rank keeps of a parameter between passes."""
        return _local(parameter)

    @torch.no_grad()
    def keeper_of_copies(self, weight: Tensor) -> str | None:
        """The name of an optimizer that builds `weight` from a copy of its own. Every rank calls it."""
        shard = next((each for each in self.shards() if each.parameter is weight), None)
        if shard is None:
            return None
        optimizer, piece = shard.optimizer, shard.weight.float()
        alike = [x for x in shard.state.values() if isinstance(x, Tensor) and x.shape == piece.shape]
        copied = any(torch.dist(x.to(piece), piece) < piece.norm() / 2 for x in alike)
        two_modes = hasattr(optimizer, "train_mode") or "train_mode" in optimizer.param_groups[0]
        return type(optimizer).__name__ if any(self.replicas.gather_objects(copied)) or two_modes else None


def unsupported_engine(name: str) -> InputError:
    return InputError(
        f"{name} is not supported. qkfuse runs under DDP, FSDP, ZeRO-1, 2 and 3, and torch's tensor, "
        "context and pipeline parallel."
    )


def check_optimizers(optimizers: Sequence[Optimizer]) -> None:
    if not optimizers or not all(hasattr(optimizer, "param_groups") for optimizer in optimizers):
        raise InputError("optimizer must be a torch optimizer, or a list of them.")


def without_ddp(model: nn.Module) -> nn.Module:
    """It stays compiled, unless DDP is inside the compiled part."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        _spare_broadcast(model)
        return model.module
    has_ddp = isinstance(torch_private.compiled_inner(model), nn.parallel.DistributedDataParallel)
    return _unwrapped(model) if has_ddp else model


def compute_device(module: nn.Module) -> torch.device:
    weight = next(module.parameters(), torch.empty(0))
    if is_sharded(weight) and weight.device_mesh.device_type != weight.device.type:
        return torch.device(weight.device_mesh.device_type)  # FSDP2 keeps its shards on the host
    return weight.device


def _local(value: Any) -> Any:
    return value.to_local() if is_sharded(value) else value


def _is_plain(weight: Tensor) -> bool:
    """Whether it has entries that torch can take a norm of: it is not quantised or offloaded."""
    floats = type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point() and weight.itemsize > 1
    return floats and weight.numel() > 0 and not weight.is_meta


def _unwrapped(model: nn.Module) -> nn.Module:
    while (
        isinstance(model, nn.parallel.DistributedDataParallel)
        or torch_private.compiled_inner(model) is not None
    ):
        if isinstance(model, nn.parallel.DistributedDataParallel):
            _spare_broadcast(model)
        model = next(model.children())
    return model


def _spare_broadcast(ddp: nn.parallel.DistributedDataParallel) -> None:
    """Our buffers are equal on every rank, so DDP need not send them before each forward pass."""
    spared = []
    for name, module in ddp.module.named_modules():
        if isinstance(module, Attention | HeadLoss):
            prefix = f"{name}." if name else ""
            buffers = ["clip_scale", *dict(module.named_buffers())]
            spared += [prefix + buffer for buffer in buffers]
    torch_private.stop_broadcasting(ddp, spared)
