"""An `Attention` under a PEFT adapter. What training does to its state belongs to the adapter."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qkfuse.attach.mixins import Mixin
from qkfuse.errors import InputError
from qkfuse.integrations.peft_private import (
    FREEZES_ON_ADDING,
    BaseTunerLayer,
    SavedWithAdapter,
    adapters_by_row,
)
from qkfuse.nn import Attention
from qkfuse.nn.frozen import FrozenState
from qkfuse.nn.state import MARKER

_REFERENCE = "ref"
"""TRL's name for a copy of the adapter, which it adds before training and never trains."""


@dataclass
class FrozenStates:
    """The states that stand in for the trained one. Not a module, so that they are not saved or sharded."""

    adapter_names: Collection[str]
    """The model's own `peft_config`, to which PEFT adds each new adapter."""
    adapted_layer: BaseTunerLayer | None
    base: FrozenState
    """From when the first adapter was added."""
    reference: FrozenState | None = None

    def in_force(self) -> FrozenState | None:
        if self.adapted_layer is None:
            return None
        if self.adapted_layer.disable_adapters:
            return self.base
        return self.reference if self.adapted_layer.active_adapters == [_REFERENCE] else None


class AdapterState(Mixin, SavedWithAdapter, Attention):  # type: ignore[misc]
    frozen: FrozenStates
    on_adapter_chosen: Callable[[], None] | None = None
    forward = Attention.forward  # not the wrapper's

    def state_in_force(self, device: torch.device) -> Attention | FrozenState:
        if (
            not torch.compiler.is_compiling()
            and "__base__" in adapters_by_row(self)
            and set(self.state_dict()) - {MARKER}
        ):
            raise InputError(
                f'Rows for "__base__" cannot share a batch with an adapter trained with {self.fuses}. '
                "Run them apart, under disable_adapter()."
            )
        frozen = self.frozen.in_force()
        return super().state_in_force(device) if frozen is None else frozen.on(device)

    def converted_too(self) -> list[nn.Module]:
        return [state for state in (self.frozen.base, self.frozen.reference) if state is not None]

    def check_set_adapter(self, adapter_name: str | list[str]) -> None:
        trains = any(gain.requires_grad for gain in self.parameters())
        if FREEZES_ON_ADDING and trains and len(self.frozen.adapter_names) > 1:
            raise InputError(
                "This PEFT would freeze QK-norm's gains for a second adapter. Install peft>=0.21."
            )
        if self.on_adapter_chosen is not None:
            self.on_adapter_chosen()
        if _REFERENCE not in self.frozen.adapter_names:
            self.frozen.reference = None
        elif self.frozen.reference is None:
            self.frozen.reference = FrozenState(self)

    def adapter_state_dict(  # type: ignore[override]
        self, adapter_name: str, state_dict: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        state = {name: state_dict.get(name, own) for name, own in self.state_dict().items() if name != MARKER}
        if "clip_scale" in state and (state["clip_scale"] == 1).all():
            del state["clip_scale"]  # so that an adapter that was never clipped is a stock one
        return state

    def unload_and_optionally_merge_module(self, merge: bool, *args: object, **kwargs: object) -> nn.Module:
        """The projections come first, and are merged by now."""
        if not merge:
            self.frozen.base.restore(self)
        elif self.clip_scale is not None and (self.projections[0].is_plain() or (self.clip_scale == 1).all()):
            self.fold_clip_scale()  # beside quantised weights it stays, and is saved with them
        return self
