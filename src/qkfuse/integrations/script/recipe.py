"""`qkfuse run --recipe`: fits fuses to the script's model, just before its first forward pass."""

import inspect
from typing import Any

import torch
from torch import nn

import qkfuse
from qkfuse.engines import Engine
from qkfuse.errors import InputError
from qkfuse.fuses import Fuses
from qkfuse.integrations.script.models import plain_model
from qkfuse.integrations.script.saves import steps_taken
from qkfuse.integrations.script.session import Call
from qkfuse.nn.schedule import Schedule


def fit(fuses: Fuses, engine: Engine, call: Call | None) -> None:
    """The batch of `call` is the sample, if the call is of the whole model."""
    inner = engine.model  # without DDP and compile
    sample = (
        _sample(inner, call) if call is not None and plain_model(call.module) is engine.outermost else None
    )
    devices = list({p.device.index for p in inner.parameters() if p.is_cuda})
    # The harm check guards a model that others have trained. A run that is resumed is the user's own.
    resumed = any(map(steps_taken, engine.optimizers))
    try:
        with torch.random.fork_rng(devices):
            # The script may read the logits, so they must be built.
            qkfuse.install(inner, fuses, sample=sample, from_scratch=resumed, fused_loss=False)
    except InputError as error:
        raise InputError(f"{error} For more choice, call qkfuse.install and qkfuse.watch.") from None
    torch.clear_autocast_cache()  # a cast that was cached with gradients off would pass none on


def needs_total_steps(model: nn.Module) -> bool:
    """Whether the script has installed an anneal, and no checkpoint has brought its window."""
    return any(isinstance(each, Schedule) and not each.end for each in model.modules())


def check_keys(model: nn.Module, before: list[str]) -> None:
    if added := [key for key in model.state_dict() if key not in before]:
        raise InputError(
            f"It would add {added[0]} to the script's checkpoints, as QK-clip does where q or k is frozen or "
            "has an adapter. Call qkfuse.install in the script."
        )


def _sample(model: nn.Module, call: Call) -> tuple[Any, ...] | dict[str, Any]:
    if not call.kwargs:
        return call.args
    return {**dict(zip(inspect.signature(model.forward).parameters, call.args, strict=False)), **call.kwargs}
