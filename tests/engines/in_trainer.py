"""The Trainer under each engine. With no engine it is one process, which gets all four micro-batches."""

import math
from copy import deepcopy

import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

import qkfuse
from qkfuse.runlog import read_run
from tests.engines.on_cpus import accelerate_on_cpus
from tests.engines.own_loop import JUMPS, NOTHING_KEPT, SMALL_BUCKETS, counting_logits, whole_weights
from tests.hf.models import fused, randomize_gains, tiny
from tests.hf.trainers import ARGUMENTS, rows, spoil, with_lora

AUTO = dict.fromkeys(
    ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
)
USUAL = ARGUMENTS | {
    "per_device_train_batch_size": 1,
    "optim": "adamw_torch",
    "adam_epsilon": 1e-4,
    "weight_decay": 0.1,
    "max_steps": 5,
    "save_strategy": "steps",
    "save_steps": 3,
}
ANNEALS = "anneal+release+z-loss"
SCENARIOS = {
    "anneals": lambda: fused(ANNEALS, tie_word_embeddings=False),
    "clip": lambda: fused(qkfuse.Fuses(qk_clip=2.0, z_loss_weight=0.02)),
    "clip and LoRA": lambda: with_lora(fused(qkfuse.Fuses(qk_clip=2.0))),
    "rescue": lambda: fused("none"),
    "rollback and LoRA": lambda: with_lora(fused("none")),
}
GOING_BACK = {"max_steps": 11, "save_steps": 8}


class Jumping(transformers.Trainer):
    """Its learning rate is 300 times too high at each of `JUMPS`."""

    def create_scheduler(self, num_training_steps, optimizer=None):
        if self.lr_scheduler is None:
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
                optimizer or self.optimizer, lambda done: 300 if done + 1 in JUMPS else 1
            )
            self._created_lr_scheduler = True
        return self.lr_scheduler


def zero(stage, kept=NOTHING_KEPT):
    more = {"stage3_gather_16bit_weights_on_model_save": True, **kept} if stage == 3 else {}
    config = {**AUTO, "zero_optimization": {"stage": stage, **SMALL_BUCKETS, **more}}
    return {"deepspeed": config, "use_cpu": False}


def fsdp(version, **settings):
    return {"fsdp": True, "fsdp_config": {"version": version, **settings}, "ddp_backend": "gloo"}


RECOMPUTING = {"gradient_checkpointing": True}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 3, "eval_on_start": True}
ENGINES = {
    "ZeRO-1": zero(1),
    "ZeRO-2": zero(2),
    "ZeRO-3": zero(3),
    "FSDP1": fsdp(1, sync_module_states=False) | EVALUATING,
    "FSDP2": fsdp(2),
    "ZeRO-3, installed after from_pretrained": zero(3, {}) | RECOMPUTING | EVALUATING,
    "ZeRO-3, from qkfuse.load": zero(3),
    "distributed_config": {"ddp_backend": "gloo", "save_only_model": True},
    "tensor parallel": {"ddp_backend": "gloo", "save_only_model": True},
}
NOT_RESUMED = ("distributed_config", "tensor parallel", "ZeRO-3, from qkfuse.load")
"""transformers saves no optimizer for the first two."""
LOADED = {
    "ZeRO-3, installed after from_pretrained": {},
    "ZeRO-3, from qkfuse.load": {},
    "distributed_config": {"distributed_config": DistributedConfig(fsdp_size=2)},
    "tensor parallel": {"distributed_config": DistributedConfig(tp_size=2)},
}


def loaded(engine, folder):
    """A model that is sharded as it is loaded."""
    if engine == "ZeRO-3, installed after from_pretrained":
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder / "stock", attn_implementation="eager"
        )
        assert model.lm_head.weight.numel() == 0
        qkfuse.install(model, ANNEALS, from_scratch=True)
        return randomize_gains(model)
    return qkfuse.load(folder / "fused", **LOADED[engine])


def train(engine, scenario, folder, resume=False):
    """The last micro-batch of step 2 is NaN, and that of step 4 a spike that is skipped or undone.

    In a rescue, the learning rate jumps in place of that spike.
    """
    model = SCENARIOS[scenario]()
    on_spike = next((each for each in ("rescue", "rollback") if each in scenario), "skip")
    is_rescue = on_spike == "rescue"
    if engine in LOADED:
        if dist.get_rank() == 0:
            tiny(tie_word_embeddings=False).save_pretrained(folder / "stock")
            model.save_pretrained(folder / "fused")
        dist.barrier()
    splits_batch = engine not in (None, "tensor parallel")
    micro_batches = 2 if splits_batch else 4
    with accelerate_on_cpus(engine == "tensor parallel"), counting_logits() as built:
        args = transformers.TrainingArguments(
            str(folder),
            gradient_accumulation_steps=micro_batches,
            **USUAL | deepcopy(ENGINES.get(engine, {})) | (GOING_BACK if is_rescue else {}),
        )
        model = loaded(engine, folder) if engine in LOADED else model
        kind = Jumping if is_rescue else transformers.Trainer
        trainer = kind(model, args, train_dataset=rows(), eval_dataset=rows(2))
        trainer.remove_callback(transformers.PrinterCallback)
        if not splits_batch or dist.get_rank() == 1:
            spoil(trainer, step=2, factor=math.nan, micro_batch=micro_batches - 1)
            spoil(trainer, step=4, factor=1 if is_rescue else 300, micro_batch=micro_batches - 1)
        qkfuse.hf.supervise(trainer, on_spike=on_spike, snapshot_every=3)
        trainer.train(str(folder / f"checkpoint-{args.save_steps}") if resume else None)
        weights = whole_weights(trainer.model_wrapped)
    if engine is not None:
        dist.barrier()
    run = read_run(folder / "qkfuse")
    series = {name: each.values.tolist() for name, each in run.series.items()}
    restored = [(event.step, event.data["to_step"]) for event in run.events if event.kind == "restore"]
    return {
        "weights": weights,
        "series": series,
        "restored": restored,
        "built_logits": bool(built),
        "folder": folder,
    }
