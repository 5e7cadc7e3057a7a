"""Scripts that train with DeepSpeed, and know nothing of qkfuse.

Each takes a number of steps, and returns its weights and this rank's losses. Any step past `STEPS` is NaN
on the second rank.
"""

import math
import os
import sys
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DeepSpeedPlugin

from qkfuse.integrations.script import calls, process
from qkfuse.integrations.script.launch import Launch
from qkfuse.runlog import read_run
from tests.engines.in_trainer import USUAL, zero
from tests.engines.on_cpus import accelerate_on_cpus
from tests.engines.own_loop import OFFLOAD, SMALL_BUCKETS, under_zero, whole_weights
from tests.hf.models import tiny
from tests.hf.trainers import rows, spoil, with_lora
from tests.script.loops import Decoder, loss_of

STEPS = 3


def _loss(model, step, part):
    loss = loss_of(model, 4 * step + 2 * part + dist.get_rank())
    return loss * math.nan if step > STEPS and dist.get_rank() == 1 else loss


def _loop(engine, steps, backward=None, called=None):
    losses = []
    for step in range(engine.global_steps + 1, steps + 1):
        torch.manual_seed(step)
        losses.append(0.0)
        for part in range(2):
            loss = _loss(called or engine, step, part)
            (backward or engine.backward)(loss)
            engine.step()
            losses[-1] += loss.item() / 2
    return {"weights": whole_weights(engine), "losses": losses}


def all_from_the_config(steps, folder):
    """In bfloat16. It stops after two steps, and a new start goes on from DeepSpeed's checkpoint."""
    import deepspeed

    config = {
        "train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.1,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 3}},
        "zero_optimization": {"stage": 2, **SMALL_BUCKETS},
    }
    engine = deepspeed.initialize(model=Decoder(), config=dict(config))[0]
    first = _loop(engine, 2)
    engine.save_checkpoint(str(folder))
    new_process()
    engine = deepspeed.initialize(model=Decoder(), config=dict(config))[0]
    assert "qkfuse" not in str(engine.load_checkpoint(str(folder))[1].keys())
    second = _loop(engine, steps)
    return second | {"losses": first["losses"] + second["losses"]}


def torchs_own_backward(steps, folder):
    model = Decoder()
    engine, _ = under_zero(model, torch.optim.AdamW(model.parameters()), {"stage": 3, **OFFLOAD})
    return _loop(engine, steps, torch.Tensor.backward)


def past_the_engine(steps, folder):
    """It calls the model itself, once even before DeepSpeed has it, and divides its own losses."""
    model = Decoder()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss_of(model, 0)
    engine, _ = under_zero(model, optimizer, {"stage": 1}, zero_allow_untested_optimizer=True)
    return _loop(engine, steps, lambda loss: engine.backward(loss / 2, scale_wrt_gas=False), model)


def with_accelerate(steps, folder):
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2, "gradient_clipping": 0.1}
    with accelerate_on_cpus():
        plugin = DeepSpeedPlugin(config | {"zero_optimization": {"stage": 2, **SMALL_BUCKETS}})
        accelerator, model = Accelerator(gradient_accumulation_steps=2, deepspeed_plugin=plugin), Decoder()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        losses = [0.0] * steps
        for step, part in ((step, part) for step in range(1, steps + 1) for part in range(2)):
            with accelerator.accumulate(model):
                accelerator.backward(loss := _loss(model, step, part))
                optimizer.step()
                optimizer.zero_grad()
            losses[step - 1] += loss.item() / 2
        return {"weights": whole_weights(model), "losses": losses}


def with_the_trainer(steps, folder):
    """LoRA under ZeRO-3. The third step ends the epoch, and has one micro-batch."""
    own = {"max_steps": steps, "lr_scheduler_type": "constant", "logging_steps": 1, "save_strategy": "no"}
    with accelerate_on_cpus():
        args = transformers.TrainingArguments(
            str(folder), gradient_accumulation_steps=2, **USUAL | zero(3) | own
        )
        trainer = transformers.Trainer(with_lora(tiny()), args, train_dataset=rows(10))
        trainer.remove_callback(transformers.PrinterCallback)
        if dist.get_rank() == 1:
            spoil(trainer, STEPS + 1, math.nan)
        trainer.train()
        losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
        return {"weights": whole_weights(trainer.model_wrapped), "losses": losses}


SCRIPTS = {
    script.__name__: script
    for script in (
        all_from_the_config,
        torchs_own_backward,
        past_the_engine,
        with_accelerate,
        with_the_trainer,
    )
}
_launches = []


def new_process():
    """As far as `qkfuse run` can tell."""
    for launch in _launches:
        Path(launch.notes).write_text("")
    if calls.session.host is not None:
        calls.session.host.training = False


@cache
def _start_run(folder):
    """What `qkfuse run` does as Python starts. A new start would cost both ranks their imports again."""
    notes = str(folder / f"notes-{dist.get_rank()}")
    _launches.append(
        Launch("script", str(folder / "run"), True, None, None, None, notes, os.getppid(), sys.prefix)
    )
    process.start(_launches[0])


def under_run(script, folder):
    _start_run(folder.parents[2])
    new_process()
    found = script(STEPS + 1, folder)
    assert not _launches[0].noted("unwatched")
    return found | {"runs": [read_run(each) for each in _launches[0].noted("record")]}
