"""A hand-written loop under each engine. Alone, one process gets all four micro-batches."""

import math
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import qkfuse
from qkfuse.distributed.wrappers import plain_name
from tests.engines.on_cpus import accelerate_on_cpus
from tests.supervisor.tiny import EVERY_FUSE, Layer, Tiny, batch

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.0,
    "zero_force_ds_cpu_optimizer": False,
}
SMALL_BUCKETS = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
NOTHING_KEPT = {"param_persistence_threshold": 0, "max_reuse_distance": 0, "sub_group_size": 500}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
ZERO = {
    "ZeRO-1": {"stage": 1},
    "ZeRO-2": {"stage": 2, "round_robin_gradients": True},
    "ZeRO-3": {"stage": 3, **NOTHING_KEPT},
    "ZeRO-2, offloaded": {"stage": 2, **OFFLOAD},
    "ZeRO-3, offloaded": {"stage": 3, **OFFLOAD},
    "ZeRO-2, bfloat16": {"stage": 2},
    "ZeRO-3, bfloat16": {"stage": 3},
}
PRECISIONS = {name: {"bf16": {"enabled": True}} for name in ZERO if "bfloat16" in name}
FSDP1 = {
    "FSDP1": {"use_orig_params": True},
    "FSDP1, flat": {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
    "FSDP1, bfloat16": {"use_orig_params": True, "mixed_precision": MixedPrecision(*[torch.bfloat16] * 3)},
}
ACCELERATE = {
    "Accelerate, ZeRO-2": {"stage": 2},
    "Accelerate, ZeRO-3": {"stage": 3},
    "Accelerate, FSDP1": None,
}
SCENARIOS = {
    "faults": (EVERY_FUSE, 8, {"max_grad_norm": 0.5}),
    "clip": (qkfuse.Fuses(qk_clip=0.5), 7, {"on_spike": "rollback", "snapshot_every": 2}),
    "rescue": ("none", 11, {"on_spike": "rescue", "snapshot_every": 3}),
    "limit": ("none", 3, {"recipe": qkfuse.Fuses(update_limit=0.1)}),
}
FAULTS = {("faults", 2): "forward", ("faults", 5): "backward", ("faults", 7): "spike", ("clip", 6): "spike"}
FAULTS |= {("NaN", 2): "forward", ("NaN", 5): "backward"}
"""Each is in the last of its step's micro-batches."""
JUMPS = (7, 10)
SAVED_AT = {"faults": 3, "rescue": 8}


class Fault(nn.Module):
    def forward(self, x, kind):
        if kind == "backward":
            return x + (0 * x).sqrt()
        return x * math.nan if kind == "forward" else x


class Faulty(Tiny):
    def __init__(self, fuses):
        super().__init__(fuses, tied=fuses is EVERY_FUSE, kv_heads=2 if fuses is EVERY_FUSE else 4)
        self.fault = Fault()

    def forward(self, tokens, labels, fault=None):
        x = self.fault(self.embedding(tokens), fault)
        for layer in self.layers:
            x = layer(x)
        return self.loss(x, self.head, labels) * (300 if fault == "spike" else 1)


def optimizer_for(model, by_name=True):
    """Two groups with different learning rates, unless the engine has flattened them."""
    named = list(model.named_parameters())
    biases = [p for name, p in named if by_name and name.endswith("bias")]
    groups = [{"params": [p for _, p in named if p not in set(biases)]}, {"params": biases, "lr": 1e-3}]
    return torch.optim.AdamW(groups if biases else groups[:1], lr=1e-2, eps=1e-4)


def under_zero(model, optimizer, zero, scheduler=None, **settings):
    import deepspeed

    config = {**CONFIG, "zero_optimization": {**SMALL_BUCKETS, **zero}}
    engine = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config | settings
    )
    return engine[:2]


def under_fsdp1(model, **options):
    return FSDP(model, auto_wrap_policy=ModuleWrapPolicy([Layer]), device_id=torch.device("cpu"), **options)


def accelerator_for(zero):
    """With no `zero`, it uses FSDP1."""
    if zero is None:
        options = {"fsdp_version": 1, "use_orig_params": True, "sync_module_states": False}
        plugin = {"fsdp_plugin": FullyShardedDataParallelPlugin(**options)}
    else:
        config = {**CONFIG, "zero_optimization": {**SMALL_BUCKETS, **zero}}
        plugin = {"deepspeed_plugin": DeepSpeedPlugin(config)}
    return Accelerator(gradient_accumulation_steps=2, step_scheduler_with_optimizer=False, **plugin)


def whole_weights(model):
    gathered = nullcontext()
    if isinstance(model, FSDP):
        gathered = FSDP.summon_full_params(model, writeback=False)
    elif hasattr(model, "zero_optimization_stage"):
        import deepspeed

        model = model.module
        gathered = deepspeed.zero.GatheredParameters(list(model.parameters()))
    with gathered:
        named = [*model.named_parameters(), *model.named_buffers()]
        return {
            plain_name(name): (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().clone()
            for name, x in named
        }


@contextmanager
def counting_logits():
    """Yields a list with an entry for each training pass that built its logits."""
    built, unfused = [], qkfuse.ops.cross_entropy

    def counted(logits, *args, **kwargs):
        built.extend([logits.shape] if logits.requires_grad else [])
        return unfused(logits, *args, **kwargs)

    with mock.patch.object(qkfuse.ops, "cross_entropy", counted):
        yield built


def scheduled(model, engine, jumps=()):
    """An optimizer and its scheduler, which multiplies the first group's learning rate at each of `jumps`."""
    optimizer = optimizer_for(model, by_name="flat" not in engine)
    factors = [partial(_factor, jumps), partial(_factor, ())][: len(optimizer.param_groups)]
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, factors)


def _factor(jumps, done):
    return 0.95**done * (300 if done + 1 in jumps else 1)


def micro_batches(scenario, step):
    """This rank's."""
    for index in range(2 * dist.get_rank(), 2 * dist.get_rank() + 2) if dist.is_initialized() else range(4):
        tokens, labels = batch(index + 4 * (step % 2), counted=(3, 7, 20, 12)[index])
        yield tokens, labels, FAULTS.get((scenario, step)) if index == 3 else None


@accelerate_on_cpus()
def train(engine, scenario, folder, resume=False):
    """`engine` is a key of `ZERO`, `FSDP1` or `ACCELERATE`, or else "alone" or "alone, flat"."""
    fuses, steps, options = SCENARIOS[scenario]
    model = Faulty(fuses)
    if engine in FSDP1:
        model = under_fsdp1(model, **FSDP1[engine])
    optimizer, scheduler = scheduled(model, engine, JUMPS if scenario == "rescue" else ())
    if engine in ZERO:
        model, optimizer = under_zero(model, optimizer, ZERO[engine], scheduler, **PRECISIONS.get(engine, {}))
    accumulating = nullcontext
    if engine in ACCELERATE:
        accelerator = accelerator_for(ACCELERATE[engine])
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        accumulating = accelerator.accumulate
    supervisor = qkfuse.Supervisor(model, optimizer, scheduler=scheduler, total_steps=steps, **options)
    if resume:
        supervisor.resume(folder)
    results = []
    for step in range(supervisor.steps + 1, steps + 1):
        for tokens, labels, fault in micro_batches(scenario, step):
            with accumulating(model):
                with counting_logits() as built:
                    loss = model(tokens, labels, fault)
                supervisor.backward(loss, tokens=(labels >= 0).sum())
        results.append(supervisor.step())
        if step == SAVED_AT.get(scenario) and not resume:
            supervisor.save(folder=folder)
    supervisor.close()
    return {"weights": whole_weights(model), "results": results, "built_logits": bool(built)}
