"""DeepSpeed's ZeRO-1, 2 and 3. What we know of its insides is in `zero_private`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero import GatheredParameters
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from qkfuse.distributed.gradients import piece_norms
from qkfuse.distributed.wrappers import replaced
from qkfuse.engines.engine import Shard, unsupported_engine
from qkfuse.engines.flat import FlatEngine
from qkfuse.engines.updates import Group, Piece, Updates
from qkfuse.engines.zero_private import obstacle, partition_of
from qkfuse.engines.zero_updates import ZeroUpdates
from qkfuse.errors import InputError, RunError
from qkfuse.nn import Attention


class ZeroEngine(FlatEngine):
    """The optimizer steps flat float32 copies, from which DeepSpeed overwrites the model's weights.

    A step is judged after its last backward pass and before the DeepSpeed engine's `step`.
    """

    owns_update = True

    def __init__(
        self,
        deepspeed: DeepSpeedEngine,
        optimizers: Sequence[Optimizer],
        scaler: GradScaler | None,
        group: "dist.ProcessGroup | None",
    ) -> None:
        if feature := obstacle(deepspeed):
            raise unsupported_engine(feature)
        self.deepspeed, self.partition = deepspeed, partition_of(deepspeed)
        self.name = f"DeepSpeed ZeRO-{deepspeed.zero_optimization_stage():d}"
        inner = self.partition.optimizer
        given = [getattr(each, "optimizer", each) for each in optimizers]
        if len(given) != 1 or (given[0] is not inner and given[0] is not deepspeed.optimizer):
            raise InputError("Under DeepSpeed, pass the engine's own optimizer, and no other.")
        if scaler is not None and scaler.is_enabled():
            raise InputError("DeepSpeed scales the loss itself: leave scaler= out.")
        super().__init__(deepspeed.module, [inner], None, group)
        if self.ranks.count != dist.get_world_size(self.partition.ranks):
            raise InputError(f"group= must be the ranks over which {self.name} splits the optimizer.")
        for layer in self.model.modules():
            if isinstance(layer, Attention) and any(buffer.itemsize < 4 for buffer in layer.buffers()):
                raise InputError(
                    "DeepSpeed's buffer_dtype would round away the anneals' steps: leave it out."
                )
        self.replayed = deepspeed
        self.schedulers = [] if deepspeed.lr_scheduler is None else [deepspeed.lr_scheduler]
        self._groups = list(inner.param_groups)
        self._micro_batches, self._complete = 0, False
        self._withheld = ExitStack()

    def device_of(self, module: nn.Module) -> torch.device:
        return torch.device(self.deepspeed.device)

    def groups(self) -> list[dict[str, Any]]:
        groups = self.partition.optimizer.param_groups
        if len(groups) == len(self._groups):  # during its step, the optimizer is given one at a time
            self._groups = list(groups)
        return self._groups

    def grouped_parameters(self) -> list[list[Tensor]]:
        return self.partition.grouped

    def shape_of(self, parameter: Tensor) -> Sequence[int]:
        return self.partition.shape_of(parameter)

    def shards(self) -> list[Shard]:
        optimizer, shards = self.partition.optimizer, []
        for group, parameters in enumerate(self.partition.grouped):
            for p in parameters:
                piece = self.partition.pieces[p]
                state = {
                    key: piece.of(x) if isinstance(x, Tensor) and x.shape == piece.master.shape else x
                    for key, x in optimizer.state.get(piece.master, {}).items()
                }
                shards.append(Shard(p, self.shape_of(p), piece.of(piece.master), state, optimizer, group))
        return shards

    def weights_written(self) -> None:
        self.partition.publish_weights()

    @contextmanager
    def rewriting(self, layers: Sequence[nn.Module]) -> Iterator[None]:
        """The layers are given whole copies of the optimizer's weights, in its precision."""
        owned = ((layer, *each) for layer in layers for each in layer.named_parameters(recurse=False))
        places = [(layer, name, p) for layer, name, p in owned if p in self.partition.pieces]
        copies = {p: self._whole(p) for p in dict.fromkeys(p for _, _, p in places)}
        try:
            for layer, name, parameter in places:
                layer.register_parameter(name, copies[parameter])
            yield
        finally:
            for layer, name, parameter in places:
                layer.register_parameter(name, parameter)
        with torch.no_grad(), GatheredParameters(list(copies), modifier_rank=0):
            for parameter, whole in copies.items():
                piece = self.partition.pieces[parameter]
                piece.of(piece.master).copy_(piece.of_whole(whole))
                parameter.copy_(whole)

    def _whole(self, parameter: Tensor) -> nn.Parameter:
        piece = self.partition.pieces[parameter]
        whole = torch.zeros(self.shape_of(parameter), dtype=piece.master.dtype, device=self.ranks.device)
        piece.of_whole(whole).copy_(piece.of(piece.master))
        dist.all_reduce(whole, group=self.partition.ranks)
        return nn.Parameter(whole)

    def _stored(self, parameter: Tensor) -> Tensor:
        return self.partition.stored(parameter)

    def gradient_norms(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if not self.has_gradients():
            raise RunError(
                f"{self.name} holds no whole step's gradients. Judge a step after its last backward pass and "
                "before the engine's step, which accelerator.backward also takes."
            )
        gradients = self.partition.gradients()
        pieces = (
            (i, gradients[p], self.ranks.count) for i, p in enumerate(self.parameters()) if p in gradients
        )
        whole, by_tensor = piece_norms(pieces, len(self.partition.pieces), device)
        scale = self.partition.loss_scale
        return whole / scale, by_tensor / scale

    def has_gradients(self) -> bool:
        return self.deepspeed.is_gradient_accumulation_boundary() and self.partition.has_gradients()

    def scale_gradients(self, factor: float) -> None:
        self.partition.scale_gradients(factor)

    def clear_gradients(self) -> None:
        if self._complete:
            with replaced(self.deepspeed, lr_scheduler=None):  # only a step clears them
                self._step_without_update()
        elif self._micro_batches:
            raise RunError(f"{self.name} cannot drop half a step: give it the rest of its micro-batches.")

    def begin_micro_batch(self, is_last: bool | None) -> None:
        """ZeRO reduces the gradients in a step's last backward pass, so it must know which that is."""
        if self._complete:
            raise self._wrong_count("more")
        self._micro_batches += 1
        wanted = self.deepspeed.gradient_accumulation_steps()
        self._complete = self._micro_batches == wanted if is_last is None else is_last
        self.deepspeed.set_gradient_accumulation_boundary(self._complete)

    def check_micro_batches(self) -> None:
        if self._micro_batches and not self._complete:
            raise self._wrong_count("fewer")

    def _wrong_count(self, than: str) -> RunError:
        wanted = self.deepspeed.gradient_accumulation_steps()
        return RunError(
            f"This step has {than} micro-batches than DeepSpeed's gradient_accumulation_steps, {wanted}."
        )

    def backward(self, loss: Tensor) -> None:
        type(self.deepspeed).backward(self.deepspeed, loss, scale_wrt_gas=False)  # past any wrapper of ours

    def update(self) -> None:
        self._micro_batches, self._complete = 0, False
        type(self.deepspeed).step(self.deepspeed)

    def loss_scale(self, device: torch.device) -> Tensor | None:
        """Only one that backs off: under a fixed scale, an overflow is a fault."""
        return torch.full((), self.partition.loss_scale, device=device) if self.partition.backs_off else None

    def skip(self) -> None:
        """DeepSpeed's own step clears the gradients and moves the loss scale and the scheduler."""
        self._step_without_update()
        if not self.partition.backs_off and self.partition.forget_overflow():
            for scheduler in self.schedulers:  # it moves on, as in every other loop
                scheduler.step()
        self._withheld.enter_context(self.update_withheld())

    def _step_without_update(self) -> None:
        with replaced(self.partition.optimizer, step=_do_nothing):
            self.update()
        self.partition.state_was_replaced()

    def update_withheld(self) -> AbstractContextManager[object]:
        return replaced(self.deepspeed, step=_do_nothing)

    def end_step(self) -> None:
        self._withheld.close()

    def updates(self, choose: Callable[[list[Group]], list[list[Piece]]]) -> Updates:
        return ZeroUpdates(self, choose)

    def optimizers_at_hand(self) -> AbstractContextManager[object]:
        return self.partition.optimizer_at_hand()

    def scaler_state(self) -> dict[str, Any]:
        return self.partition.scaler_state()

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        self.partition.load_scaler_state(state)


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


_do_nothing._wrapped_by_lr_sched = True  # type: ignore[attr-defined]  # or torch's schedulers warn
