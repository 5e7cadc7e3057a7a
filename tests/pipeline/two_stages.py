"""What each of two ranks runs. With no `schedule`, `train` is the same run in one process."""

import math
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import qkfuse
from qkfuse import Fuses
from qkfuse.errors import QkfuseError
from tests.pipeline import context
from tests.pipeline.models import CPU, MICRO_BATCHES, Run, StockLayer, adamw, batch, whole_state
from tests.processes import run_cases
from tests.supervisor.tiny import EVERY_FUSE, WIDTH

STEPS, MAX_GRAD_NORM = 6, 0.5
FUSES = {
    "installed": "release+z-loss",
    "stock": None,
    "anneals": EVERY_FUSE,
    "clip": Fuses(qk_clip=0.5, z_loss_weight=0.01),
}
OPTIONS = {"clip": {"recipe": Fuses(update_limit=0.05)}}
CASES = [
    ("ScheduleGPipe", "anneals"),
    ("Schedule1F1B", "clip"),
    ("Schedule1F1B", "installed"),
    ("ScheduleInterleaved1F1B", "clip"),
    ("ScheduleZBVZeroBubble", "anneals"),
    ("traced", "stock"),
]
if torch.__version__ < "2.13":  # in 2.11 a rank with two stages in a row sends to itself, which gloo cannot
    CASES.remove(("ScheduleZBVZeroBubble", "anneals"))


def train(schedule, scenario, folder, *, resume=False):
    """The loss of step 2 is NaN. In step 4, a gradient of the first stage alone is."""
    run = Run(schedule, FUSES[scenario], install=scenario == "installed")
    options = {"total_steps": STEPS, "max_grad_norm": MAX_GRAD_NORM, **OPTIONS.get(scenario, {})}
    supervisor = run.supervisor(run_dir=folder, sample_every=1, **options)
    if resume:
        supervisor.resume()
    results = []
    for step in range(supervisor.steps + 1, STEPS + 1):
        run.spoil = math.nan if step == 2 else 1
        run.passes(*batch(step), supervisor.backward)
        if step == 4 and (schedule is None or dist.get_rank() == 0):
            run.parts[0].embedding.weight.grad[0] = math.nan
        results.append(supervisor.step())
        if step == 3:
            supervisor.save()
            # After it, torch finds the shapes again. Its zero-bubble V schedule cannot evaluate.
            if schedule not in (None, "ScheduleZBVZeroBubble"):
                run.schedule.eval(*batch(0)[dist.get_rank() : 1], target=batch(0)[1])
    supervisor.close()
    return {"results": results, "state": whole_state(run.parts), "folder": folder}


def train_and_resume(schedule, scenario, folder):
    return train(schedule, scenario, folder), train(schedule, scenario, folder, resume=True)


def watched(schedule, folder):
    """A plain loop with two passes in a step, which drops one batch, and resumes from its own checkpoint."""
    saved, results = None, []
    for steps in (range(1, 4), range(4, STEPS + 1)):
        run = Run(schedule, FUSES["clip"], **({"scale_grads": False} if schedule else {}))
        loop = qkfuse.watch(run.schedule or run.last, run.optimizer, run_dir=folder, max_grad_norm=0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.9)
        for each, state in zip((run.last, run.optimizer, scheduler), saved or (), strict=False):
            each.load_state_dict(state)
        for step in steps:
            if step == 3 and schedule is not None:
                run.spoil = math.nan
                run.passes(*batch(0), torch.Tensor.backward)
                run.optimizer.zero_grad(set_to_none=False)
            run.spoil = math.nan if step == 5 else 1 / (2 * MICRO_BATCHES)
            for seed in (step, 100 + step):
                run.passes(*batch(seed), torch.Tensor.backward)
            run.optimizer.step()
            run.optimizer.zero_grad()
            scheduler.step()
            results.append(loop.result)
        saved = [each.state_dict() for each in (run.last, run.optimizer, scheduler)]
        loop.close()
    return {"results": results, "state": whole_state(run.parts), "folder": folder}


def troubled(schedule, folder, on_spike="rescue"):
    """Step 31 has garbage labels. Before step 35 the first layer is damaged, and in step 40 it overflows."""
    run, results = Run(schedule, None), []
    supervisor = run.supervisor(run_dir=folder, on_spike=on_spike, snapshot_every=10)
    first = run.parts[0].layers["0"] if "0" in run.parts[0].layers else StockLayer()
    for step in range(1, 42):
        tokens, labels = batch(step)
        if step == 35:
            first.out.weight.data.mul_(100)
        hook = first.out.register_forward_hook(lambda *given, now=step: given[2] / 0 if now == 40 else None)
        run.passes(tokens, tokens if step == 31 else labels, supervisor.backward)
        results.append(supervisor.step())
        hook.remove()
    supervisor.close()
    return {"results": results, "state": whole_state(run.parts), "folder": folder}


def logits_that_take_off(schedule, folder):
    """Those of the last layer, which the first rank does not hold."""
    run, results = Run(schedule, "none"), []
    run.optimizer = adamw(run.parts, lr=1e-4)
    supervisor = run.supervisor(on_spike="rescue", sample_every=1)
    for step in range(1, 9):
        if "3" in run.last.layers:
            run.last.layers["3"].q.weight.data.mul_(3)
        run.passes(*batch(step), supervisor.backward)
        results.append(supervisor.step())
    supervisor.close()
    return {"results": results, "state": whole_state(run.parts)}


def alike_stages():
    """Both use the same names."""
    part = nn.Sequential(StockLayer())
    stage = pipelining.PipelineStage(part, dist.get_rank(), 2, CPU)
    schedule = pipelining.ScheduleGPipe(stage, 2, nn.functional.mse_loss)
    x = torch.randn(2, 4, WIDTH)
    return part, schedule, partial(schedule.step, *[x][dist.get_rank() :], target=x)


def names_of_alike_stages(folder):
    part, schedule, passes = alike_stages()
    part.compile(backend="eager")
    supervisor = qkfuse.Supervisor(schedule, adamw([part]))
    passes()
    return list(supervisor.step().heads)


def warnings_of_two_passes(folder):
    part, schedule, passes = alike_stages()
    supervisor = qkfuse.Supervisor(schedule, adamw([part]))
    counts = []
    with mock.patch.object(supervisor.watch.recorder, "warn") as warn:
        for _ in range(2):
            passes()
            counts.append(sum("scale_grads=False" in call.args[0] for call in warn.call_args_list))
    return counts


def message(attempt):
    try:
        attempt()
    except QkfuseError as error:
        return str(error)
    return "not refused"


def refusals(folder):
    part, schedule, _ = alike_stages()
    traced, tied, resumed = Run("traced", "none"), Run("Schedule1F1B", None), Run("Schedule1F1B", "none")
    table = tied.last.head if dist.get_rank() else tied.last.embedding
    nn.init.constant_(table.weight, 0.1)
    supervise = partial(qkfuse.Supervisor, schedule, adamw([part]))
    Run("ScheduleInterleaved1F1B", "none").supervisor().save(folder=folder)
    return {
        "module": message(lambda: qkfuse.watch(part, adamw([part]))),
        "scaler": message(lambda: supervise(scaler=torch.amp.GradScaler("cpu") if dist.get_rank() else None)),
        "backward": message(lambda: supervise().backward(part(torch.ones(1, 1, WIDTH)).sum())),
        "no passes": message(lambda: supervise().step()),
        "traced fuses": message(traced.supervisor),
        "tied": message(lambda: tied.supervisor(recipe="limit")),
        "other split": message(lambda: resumed.supervisor().resume(folder)),
    }


def refusals_in_a_ring(folder):
    attempt = partial(context.train, "ring, installed", None, split=True)
    return {name: message(partial(attempt, fuses=fuses)) for name, fuses in context.REFUSED.items()}


def cases():
    for schedule, scenario in CASES:
        yield f"{schedule}/{scenario}", partial(train_and_resume, schedule, scenario)
    yield "watched", partial(watched, "Schedule1F1B")
    yield "rescue", partial(troubled, "ScheduleGPipe")
    yield "rollback", partial(troubled, "ScheduleInterleaved1F1B", on_spike="rollback")
    yield "logits", partial(logits_that_take_off, "Schedule1F1B")
    yield "alike", names_of_alike_stages
    yield "two passes", warnings_of_two_passes
    yield "refusals", refusals
    for way in context.WAYS:
        yield f"context/{way}", partial(context.train, way, split=True)
    yield "context/refusals", refusals_in_a_ring


if __name__ == "__main__":
    run_cases(cases(), Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
