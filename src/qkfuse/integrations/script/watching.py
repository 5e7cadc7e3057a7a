"""`qkfuse.watch`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from qkfuse.distributed.ranks import Ranks
from qkfuse.engines import engine_for
from qkfuse.engines.pipeline_private import PipelineSchedule, device_of, is_schedule
from qkfuse.errors import InputError, check_number
from qkfuse.integrations.script import calls
from qkfuse.integrations.script.handle import Handle
from qkfuse.integrations.script.loop import Loop
from qkfuse.integrations.script.models import ids, plain_model, trained_by
from qkfuse.integrations.script.pipeline import PipelineLoop
from qkfuse.integrations.script.zero import ZeroLoop
from qkfuse.supervisor.options import as_list


def watch(
    model: "nn.Module | PipelineSchedule",
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    run_dir: str | os.PathLike[str] | None = None,
    max_grad_norm: float | None = None,
    **options: Any,
) -> Handle:
    """Monitors, guards and records a training loop, and drives the model's fuses. The loop stays as it is.

        qkfuse.watch(model, optimizer, run_dir="runs/a")

    Call it on every rank, once the model is sharded and the optimizer is built.

    Args:
        model: Under pipeline parallel, the schedule.
        optimizer: One or several.
        run_dir: Where the run record goes. A record that is there goes on, or is set aside.
        max_grad_norm: Clips the gradients, for a loop that does not.
        **options: `total_steps`, which an anneal needs, and the fields of `qkfuse.supervisor.Options`.
    """
    if "scheduler" in options:
        raise InputError("Under qkfuse.watch your loop steps the scheduler: leave scheduler= out.")
    if max_grad_norm is not None:
        check_number("max_grad_norm", max_grad_norm, zero_ok=True)
    folder = None if run_dir is None else Path(run_dir).absolute()
    if is_schedule(model):
        if calls.session.host is not None:
            folder = calls.session.host.make_way(folder, Ranks(options.get("group"), device_of(model)))
        return PipelineLoop(model, as_list(optimizer), folder, options, max_grad_norm)
    engine = engine_for(plain_model(model), as_list(optimizer), None, options.get("group"))
    if engine.owns_update and max_grad_norm:
        raise InputError("DeepSpeed clips by its own gradient_clipping: leave max_grad_norm out.")
    trained = trained_by(engine.optimizers)
    if not engine.owns_update and not trained & ids(model.parameters()):
        raise InputError(
            "The optimizer trains none of this model's weights. Build it from this model, after sharding."
        )
    if calls.session.host is not None:
        folder = calls.session.host.make_way(folder, engine.ranks)
    for earlier in calls.session.loops():  # as when a notebook's cell is run again
        if trained & trained_by(earlier.optimizers) or (folder is not None and folder == earlier.run_dir):
            calls.session.close(earlier)
    if engine.owns_update:
        return ZeroLoop(model, as_list(optimizer), folder, options)
    loop = Loop(model, as_list(optimizer), folder, options, max_grad_norm)
    for each in loop.optimizers:
        calls.session.new.discard(each)
        calls.follow(each)
    return loop
