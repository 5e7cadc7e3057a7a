"""The private names of `torch.distributed.pipelining` that we use. tests/pipeline runs them all."""

import gc
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from qkfuse.errors import InputError

if TYPE_CHECKING:
    from torch.distributed.pipelining.schedules import _PipelineSchedule
    from torch.distributed.pipelining.stage import _PipelineStageBase
    from typing_extensions import TypeIs

PipelineSchedule: TypeAlias = "_PipelineSchedule"
Stage: TypeAlias = "_PipelineStageBase"
LOSS_FUNCTION = "_loss_fn"
PASSES = "_step_microbatches"
"""What `step` calls to run them. A script may have taken hold of `step` itself before we could wrap it."""
_SCHEDULES = "torch.distributed.pipelining.schedules"  # slow to import, so only the script does that


def is_schedule(value: object) -> "TypeIs[PipelineSchedule]":
    return _SCHEDULES in sys.modules and issubclass(type(value), sys.modules[_SCHEDULES]._PipelineSchedule)


def live_schedules() -> list[PipelineSchedule]:
    """A stage's module does not know that it is one, so only the garbage collector can tell."""
    may_exist = _SCHEDULES in sys.modules and torch.distributed.is_initialized()  # the search is slow
    return list(filter(is_schedule, gc.get_objects())) if may_exist else []


def stages_of(schedule: PipelineSchedule) -> list[Stage]:
    """This rank's, in the order of the forward pass."""
    own: dict[str, Any] = vars(schedule)
    stages = [own["_stage"]] if "_stage" in own else own.get("_stages", [])
    return sorted(stages, key=lambda stage: stage.stage_index)


def device_of(schedule: PipelineSchedule) -> torch.device:
    return torch.device(stages_of(schedule)[0].device)


def loss_function(schedule: PipelineSchedule) -> Callable[..., Tensor]:
    if schedule._loss_fn is None:
        raise InputError("The pipeline's schedule has no loss_fn, so it trains nothing.")
    return schedule._loss_fn


def trains(schedule: PipelineSchedule) -> bool:
    """False inside its `eval`, which calls its `step`."""
    return schedule._has_backward
