"""The private names of PEFT that qkfuse uses. tests/test_private_names.py pins each."""

import traceback
from collections.abc import Sequence
from functools import partial

import peft
from packaging.version import Version
from peft import peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn

from qkfuse.torch_private import all_hooks

WEIGHT_PREFIX = "base_model.model."
"""Of every key in an adapter's file."""
WRAPPERS = (BaseTunerLayer, AuxiliaryTrainingWrapper)
"""What PEFT puts around a layer."""
FREEZES_ON_ADDING = Version(peft.__version__).release < (0, 21)
"""Whether adding an adapter freezes what is in a `SavedWithAdapter`."""


def _ignore(self: nn.Module, *args: object, **kwargs: object) -> None:
    """There is no copy for each adapter to switch between."""


class SavedWithAdapter(AuxiliaryTrainingWrapper):
    """PEFT trains and saves what is in such a wrapper. Its own would hold a second copy of the layer.

    A subclass defines `adapter_state_dict` and `unload_and_optionally_merge_module`. PEFT calls
    `check_set_adapter` whenever an adapter is added or chosen.
    """

    adapter_layer_names = ()
    _adapters = frozenset[str]()  # type: ignore[assignment]
    _active_adapter: Sequence[str] = ()  # type: ignore[assignment]
    _disable_adapters = False
    __getattr__ = nn.Module.__getattr__
    enable_adapters = set_adapter = delete_adapter = set_requires_grad = set_training = _ignore

    def _get_available_adapters(self) -> set[str]:
        return set()

    def adapter_state_dict_load_map(self, adapter_name: str) -> dict[str, str]:
        return {}


def first_adapted_layer(model: nn.Module) -> BaseTunerLayer | None:
    """Any such layer tells which adapters are active, whether PEFT or transformers switched them."""
    return next((module for module in model.modules() if isinstance(module, BaseTunerLayer)), None)


def adapters_by_row(module: nn.Module) -> Sequence[str]:
    """The `adapter_names` of the running call, which PEFT binds to a hook on each wrapper."""
    hooks = (hook for hook in all_hooks(module) if isinstance(hook, partial))
    return [name for hook in hooks for name in hook.keywords.get("adapter_names", ())]


def called_by_peft_model() -> bool:
    """Whether a `PeftModel` is among the callers. One with a prompt leaves no mark on the model inside it."""
    return any(frame.f_globals is vars(peft_model) for frame, _ in traceback.walk_stack(None))
