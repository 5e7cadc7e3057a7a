"""Context parallel: each rank has half of every row's tokens."""

import math
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._context_parallel import _attention as ring

import qkfuse
from qkfuse import Anneal, Fuses
from tests.pipeline.models import Decoder, adamw, batch, whole_state
from tests.supervisor.tiny import EVERY_FUSE, VOCABULARY

_NO_CAP = Fuses(
    qk_norm=True, norm_strength=Anneal(1, 0, window=(0.4, 1)), z_loss_weight=0.01, output_cap=15.0
)
WAYS = {
    "ring, stock": None,
    "ring, installed": Fuses(qk_norm=True, z_loss_weight=0.01),
    "ring, qkfuse.nn": _NO_CAP,
    "ring, Llama": _NO_CAP,
    "gathered keys, anneals": EVERY_FUSE,
    "gathered keys, clip": Fuses(qk_clip=0.5, z_loss_weight=0.01),
}
REFUSED = {"QK-clip": Fuses(qk_clip=0.5), "an attention cap": Fuses(attention_cap=2.0)}
STEPS, BAD_STEP = 4, 3
_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def _ring_on_cpus(operation, args, kwargs):
    """torch's own ring, with the CPU's kernel in place of a GPU's."""
    like, group = args[0], args[0].device_mesh.get_group()
    tensors = [x.to_local() for x in args if isinstance(x, DTensor)]
    options = {"dropout_p": 0.0, "is_causal": args[-1] is True, "scale": kwargs.get("scale")}
    if operation is _FORWARD:
        outputs = ring._templated_ring_attention(group, 2, operation, *tensors, **options)
    else:
        gradient, *others = tensors
        outputs = ring._templated_ring_attention_backward(
            group, 2, operation, gradient, "grad_out", *others, **options
        )
    return tuple(DTensor.from_local(x.contiguous(), like.device_mesh, like.placements) for x in outputs)


@contextmanager
def in_a_ring(*buffers):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    with (
        mock.patch.dict(ring.custom_ops, dict.fromkeys((_FORWARD, _BACKWARD), _ring_on_cpus)),
        context_parallel(
            mesh, buffers=list(buffers), buffer_seq_dims=[1] * len(buffers), no_restore_buffers=set(buffers)
        ),
    ):
        yield


def _of_all_tokens(x):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    return DTensor.from_local(x.contiguous(), mesh, [Shard(2)]).full_tensor(grad_placements=[Partial()])


class WithPositions(nn.Module):
    """A `Decoder` with fuses, which gives its loss."""

    def __init__(self, fuses, gathers):
        super().__init__()
        self.decoder, self.gathers = Decoder(fuses), gathers

    def forward(self, tokens, labels, positions):
        x, angles = self.decoder.embedding(tokens), positions[0, :, None] * torch.tensor([1.0, 0.1])
        for layer in self.decoder.layers.values():
            q, k, v = layer.heads(x)
            if self.gathers:
                q, k = layer.attention.prepare(q, k, angles.cos(), angles.sin())
                k, v = map(_of_all_tokens, (k, v))
                mixed = layer.attention.attend(
                    q, k, v, mask=positions[0, :, None] >= torch.arange(k.shape[2])
                )
            else:
                mixed = layer.attention(q, k, v, angles.cos(), angles.sin())
            x = x + layer.out(mixed.transpose(1, 2).flatten(2))
        return self.decoder.criterion(x, labels)


class Stock(Decoder):
    def forward(self, tokens, labels, positions):
        return F.cross_entropy(super().forward(tokens).flatten(0, 1), labels.flatten())


def _model(way, fuses, split):
    if way.endswith("Llama"):
        from accelerate.big_modeling import _attach_context_parallel_hooks

        from tests.hf.models import fused

        model = fused(fuses, vocab_size=VOCABULARY)
        model.set_attn_implementation("sdpa")
        if split:
            _attach_context_parallel_hooks(model)  # as under the Trainer
        return model
    if way.endswith(("stock", "installed")):
        model = Stock()
        if fuses is not None:
            qkfuse.install(model, fuses, from_scratch=True, sample=(*batch(0), None))
        return model
    return WithPositions(fuses, gathers=split and way.startswith("gathered"))


def train(way, folder, *, split, fuses=None):
    """The ranks have unequal numbers of labels. In one step, the second rank's loss alone is NaN."""
    model, results = _model(way, fuses or WAYS[way], split), []
    trained = nn.parallel.DistributedDataParallel(model) if split else model
    supervisor = qkfuse.Supervisor(trained, adamw([model]), total_steps=STEPS, run_dir=folder, sample_every=1)
    for step in range(1, STEPS + 1):
        (tokens, labels), positions = batch(step), torch.arange(8).repeat(8, 1)
        labels[:, :2] = -100
        if split and way.startswith("gathered"):
            tokens, labels, positions = (x.chunk(2, 1)[dist.get_rank()] for x in (tokens, labels, positions))
        with in_a_ring(tokens, labels, positions) if split and way.startswith("ring") else nullcontext():
            if way.endswith("Llama"):
                loss = trained(
                    tokens, position_ids=positions, labels=labels, shift_labels=labels, use_cache=False
                ).loss
            else:
                loss = trained(tokens, labels, positions)
            if step == BAD_STEP and (not split or dist.get_rank() == 1):
                loss = loss * math.nan
            supervisor.backward(loss, tokens=(labels != -100).sum())
        results.append(supervisor.step())
    return {"results": results, "state": whole_state([model]), "folder": folder}
