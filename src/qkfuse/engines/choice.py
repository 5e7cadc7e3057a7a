"""Chooses the engine for a model, by the wrappers round it. It imports no library that is not in use."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from qkfuse.engines.engine import Engine, check_optimizers, unsupported_engine
from qkfuse.engines.pipeline import PipelineEngine
from qkfuse.engines.pipeline_private import PipelineSchedule, is_schedule, live_schedules, stages_of
from qkfuse.errors import InputError

_DEEPSPEED = "deepspeed.runtime.engine."
_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel."
_PIPELINING = "torch.distributed.pipelining."
PASS_THE_SCHEDULE = (
    "Under pipeline parallel, give the schedule in place of the model to qkfuse.Supervisor or qkfuse.watch."
)
_UNSUPPORTED = {
    "deepspeed.runtime.pipe.": "DeepSpeed's pipeline parallel",
    "torch.nn.parallel.data_parallel.": "nn.DataParallel",
}


def engine_for(
    model: "nn.Module | PipelineSchedule",
    optimizers: Sequence[Optimizer],
    scaler: GradScaler | None,
    group: "torch.distributed.ProcessGroup | None",
) -> Engine:
    if is_schedule(model):
        return PipelineEngine(model, optimizers, scaler, group)
    parts = list(model.modules()) if isinstance(model, nn.Module) else [model]
    refuse_stages(parts)
    for prefix, name in _UNSUPPORTED.items():
        if _any_from(prefix, parts):
            raise unsupported_engine(name)
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    check_optimizers(optimizers)
    if _any_from(_DEEPSPEED, [model]):
        from qkfuse.engines.zero import ZeroEngine

        return ZeroEngine(model, optimizers, scaler, group)
    if _any_from(_DEEPSPEED, parts) or any(map(_is_under_zero, model.parameters())):
        raise InputError("Under DeepSpeed, pass the engine that deepspeed.initialize or prepare returned.")
    if _any_from(_FSDP1, parts):
        from qkfuse.engines.fsdp1 import Fsdp1Engine

        return Fsdp1Engine(model, optimizers, scaler, group)
    return Engine(model, optimizers, scaler, group)


def refuse_stages(parts: Sequence[object]) -> None:
    """Watched as if it were whole, a stage would wait for ranks that are waiting for it."""
    own = set(map(id, parts))
    stages = (stage for schedule in live_schedules() for stage in stages_of(schedule))
    is_stage = any(id(module) in own for stage in stages for module in stage.submod.modules())
    if is_stage or isinstance(parts[0], list | tuple) or _any_from(_PIPELINING, parts):
        raise InputError(f"The model is in several parts. {PASS_THE_SCHEDULE}")


def _any_from(prefix: str, parts: Sequence[object]) -> bool:
    kinds = {kind for each in set(map(type, parts)) for kind in each.__mro__}
    return any(f"{kind.__module__}.".startswith(prefix) for kind in kinds)


def _is_under_zero(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping")
