"""Other ways to drive an engine, and what is refused. Each function runs on both ranks."""

import pytest
import torch
import transformers
from torch.distributed.tensor.experimental import context_parallel

import qkfuse
from qkfuse.errors import InputError, RunError
from qkfuse.runlog import read_run
from qkfuse.supervisor import Watch
from tests.engines.in_trainer import USUAL, zero
from tests.engines.on_cpus import accelerate_on_cpus
from tests.engines.own_loop import (
    ACCELERATE,
    Faulty,
    accelerator_for,
    micro_batches,
    optimizer_for,
    under_fsdp1,
    under_zero,
    whole_weights,
)
from tests.hf.models import fused, tiny
from tests.hf.trainers import rows
from tests.supervisor.tiny import EVERY_FUSE, batch

STEPS = 3
"""The second is NaN."""
WAYS = ("Accelerate, ZeRO-2", "Accelerate, FSDP1", "Watch, ZeRO-3", "qkfuse.watch, ZeRO-1")


def train(way, folder=None):
    """With no `way`, it is one process."""
    model = Faulty(EVERY_FUSE)
    if way is None:
        supervisor, results = qkfuse.Supervisor(model, optimizer_for(model), total_steps=STEPS), []
        for step in range(1, STEPS + 1):
            for inputs in micro_batches("faults", step):
                supervisor.backward(model(*inputs))
            results.append(supervisor.step())
        return {"weights": whole_weights(model), "results": results}
    if way.startswith("Accelerate"):
        return _under_accelerate(model, way)
    return _with_a_watch(model) if way.startswith("Watch") else _with_one_line(folder)


def _with_a_watch(model):
    engine, optimizer = under_zero(model, optimizer_for(model), {"stage": 3})
    watch, results = Watch(engine, optimizer, total_steps=STEPS), []
    for inputs in (each for step in range(1, STEPS + 1) for each in micro_batches("faults", step)):
        engine.backward(loss := engine(*inputs))
        watch.add_loss(loss)
        if ends_step := engine.is_gradient_accumulation_boundary():
            watch.judge()
        engine.step()
        if ends_step:
            results.append(watch.finish())
    return {"weights": whole_weights(engine), "results": results}


def _with_one_line(folder):
    """Each step is a new start, from DeepSpeed's own checkpoint."""
    results = []
    for step in range(1, STEPS + 1):
        model = Faulty(EVERY_FUSE)
        engine, optimizer = under_zero(model, optimizer_for(model), {"stage": 1})
        loop = qkfuse.watch(engine, optimizer, run_dir=folder / "run", total_steps=STEPS)
        if step > 1:
            engine.load_checkpoint(str(folder))
        for inputs in micro_batches("faults", step):
            engine.backward(engine(*inputs))
            engine.step()
        engine.save_checkpoint(str(folder))
        results.append(loop.result)
        loop.close()
    assert read_run(folder / "run").series["skipped"].values.tolist() == [0, 1, 0]
    return {"weights": whole_weights(engine), "results": results}


def _under_accelerate(model, way):
    with accelerate_on_cpus():
        accelerator, results = accelerator_for(ACCELERATE[way]), []
        model, optimizer = accelerator.prepare(model, optimizer_for(model))
        supervisor = qkfuse.Supervisor(model, optimizer, total_steps=STEPS)
        for step in range(1, STEPS + 1):
            for inputs in micro_batches("faults", step):
                with accelerator.accumulate(model):
                    supervisor.backward(model(*inputs))
                    if accelerator.sync_gradients:
                        results.append(supervisor.step())
        return {"weights": whole_weights(model), "results": results}


def _zero(stage, **settings):
    model = Faulty("none")
    return under_zero(model, optimizer_for(model), {"stage": stage}, **settings)


def check_refusals(folder):
    with pytest.raises(InputError, match=r"without ZeRO \(stage 0\) is not supported"):
        qkfuse.Supervisor(*_zero(0))
    with pytest.raises(InputError, match="grad_accum_dtype fp32 is not supported"):
        qkfuse.Supervisor(*_zero(1, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"}))
    engine, optimizer = _zero(2)
    with pytest.raises(InputError, match="pass the engine"):
        qkfuse.Supervisor(engine.module, optimizer)
    with pytest.raises(InputError, match="the engine's own optimizer"):
        qkfuse.Supervisor(engine, optimizer_for(Faulty("none")))

    model = Faulty("none")
    with_sgd = under_zero(
        model, torch.optim.SGD(model.parameters()), {"stage": 2}, zero_allow_untested_optimizer=True
    )
    with pytest.raises(InputError, match="under DeepSpeed ZeRO-2 it knows only Adam"):
        qkfuse.watch(*with_sgd, recipe="limit")

    supervisor = qkfuse.Supervisor(engine, optimizer)
    supervisor.backward(engine(*batch(0)))
    with pytest.raises(RunError, match="fewer micro-batches"):
        supervisor.step()
    supervisor.backward(engine(*batch(1)))
    with pytest.raises(RunError, match="more micro-batches"):
        supervisor.backward(engine(*batch(2)))
    assert not supervisor.step().skipped
    supervisor.save(folder=folder)
    with pytest.raises(
        InputError, match="under DeepSpeed ZeRO-2 on 2 ranks, and cannot be loaded under DeepSpeed ZeRO-1"
    ):
        qkfuse.Supervisor(*_zero(1)).resume(folder)

    engine, optimizer = _zero(2, gradient_accumulation_steps=1)
    watch = Watch(engine, optimizer)
    engine.backward(loss := engine(*batch(0)))
    watch.add_loss(loss)
    engine.step()
    with pytest.raises(RunError, match="before the engine's step"):
        watch.judge()
    watch.close()
    engine.backward(engine(*batch(0)))
    qkfuse.watch(engine, optimizer)
    with pytest.raises(RunError, match="no loss was seen"):
        engine.step()

    def trainer(model):
        args = transformers.TrainingArguments(str(folder / "trainer"), **USUAL | zero(2) | {"max_steps": 1})
        return transformers.Trainer(model, args, train_dataset=rows())

    with accelerate_on_cpus():
        trainer(tiny()).train()
    with accelerate_on_cpus(), pytest.raises(InputError, match="no place for QK-norm's gains"):
        qkfuse.hf.supervise(trainer(fused("ramp"))).trainer.train(resume_from_checkpoint=True)

    model = Faulty("none")
    too_early, model = optimizer_for(model), under_fsdp1(model)
    with pytest.raises(InputError, match="after the model is wrapped"):
        qkfuse.Supervisor(model, too_early)
    with pytest.raises(InputError, match="use_orig_params=True"):
        qkfuse.Supervisor(model, optimizer_for(model), recipe="limit")
    with pytest.raises(InputError, match="ShardedGradScaler"):
        qkfuse.Supervisor(model, optimizer_for(model), scaler=torch.amp.GradScaler("cpu"))
    model = under_fsdp1(Faulty("none"), use_orig_params=True)
    with pytest.raises(InputError, match="under FSDP1 it knows only Adam"):
        qkfuse.Supervisor(model, torch.optim.SGD(model.parameters()), recipe="limit")


def overflows(stage, folder):
    """In float16, from a loss scale that is far too high."""

    def begun():
        engine, optimizer = _zero(stage, fp16={"enabled": True, "initial_scale_power": 20, "hysteresis": 1})
        return engine, qkfuse.Supervisor(engine, optimizer)

    def run(engine, supervisor, steps):
        for _ in range(steps):
            for inputs in micro_batches(None, 1):
                supervisor.backward(engine(*inputs))
            yield supervisor.step()

    engine, supervisor = begun()
    results = list(run(engine, supervisor, 7))
    supervisor.save(folder=folder)
    engine, supervisor = begun()
    supervisor.resume(folder)
    return [*results, *run(engine, supervisor, 1)]


def first_grad_norm():
    """Of the steps in `overflows`, by torch in float32."""
    model = Faulty("none")
    (sum(model(*inputs) for inputs in micro_batches(None, 1)) / 4).backward()
    return float(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]))


def spike_under_context_parallel():
    """The model has no attention, since torch's context parallel runs that only on a GPU."""
    model, mesh = Faulty("none"), torch.distributed.init_device_mesh("cpu", (2,))
    del model.layers[:]
    supervisor, replays = qkfuse.Supervisor(model, optimizer_for(model)), []
    for fault in (None, None, None, "spike"):
        tokens, labels = batch(0)
        with context_parallel(mesh, buffers=[tokens, labels], buffer_seq_dims=[1, 1]):
            supervisor.backward(model(tokens, labels, fault))
        with model.embedding.register_forward_hook(lambda *_: replays.append(None)):
            result = supervisor.step()
    return result.judgement, len(replays)
