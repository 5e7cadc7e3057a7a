"""A tiny decoder that is split as torchtitan does it: each stage is a copy with the other layers removed."""

import copy
import math
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining

import qkfuse
from qkfuse.nn import HeadLoss
from tests.supervisor.tiny import HEAD_DIM, VOCABULARY, WIDTH, Layer

LAYERS, MICRO_BATCHES = 4, 4
CPU = torch.device("cpu")
SEVERAL_STAGES = {"ScheduleInterleaved1F1B": [(0, 2), (1, 3)], "ScheduleZBVZeroBubble": [(0, 3), (1, 2)]}


class StockLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        return x + self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )


class Decoder(nn.Module):
    """With no fuses it is stock, and gives logits. With fuses, `criterion` applies the head."""

    def __init__(self, fuses=None):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        layer = StockLayer if fuses is None else partial(Layer, fuses, 2, 0.0)
        self.layers = nn.ModuleDict({str(number): layer() for number in range(LAYERS)})
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.loss = None if fuses is None else HeadLoss(fuses)

    def forward(self, x):
        x = x if self.embedding is None else self.embedding(x)
        for layer in self.layers.values():
            x = layer(x)
        return self.head(x) if self.head is not None and self.loss is None else x

    def criterion(self, output, labels):
        if self.loss is None:
            return F.cross_entropy(output.flatten(0, 1), labels.flatten())
        return self.loss(output, self.head, labels)


def part_of(model, index, stages):
    part = copy.deepcopy(model)
    for name in [name for name in part.layers if int(name) * stages // LAYERS != index]:
        del part.layers[name]
    part.embedding = part.embedding if index == 0 else None
    part.head = part.head if index == stages - 1 else None
    return part


def batch(step):
    """Each label is its token's successor, which the model learns within a few steps."""
    tokens = torch.randint(VOCABULARY, (8, 8), generator=torch.Generator().manual_seed(step))
    return tokens, (tokens + 1) % VOCABULARY


def adamw(parts, lr=1e-2):
    return torch.optim.AdamW([weight for part in parts for weight in part.parameters()], lr, eps=1e-4)


def whole_state(parts):
    states = (part.state_dict().items() for part in parts)
    named = (item for state in states for item in state)
    return {name: (x.full_tensor() if hasattr(x, "full_tensor") else x).clone() for name, x in named}


class Run:
    """The model, or this rank's stages of it. `spoil` multiplies the loss."""

    def __init__(self, schedule, fuses, *, install=False, **options):
        model, self.spoil = Decoder(None if install else fuses), 1
        if install:
            qkfuse.install(model, fuses, from_scratch=True, sample=batch(0)[:1])
        self.parts, self.schedule, self.last = [model], None, model
        if schedule == "traced":
            spec = {"layers.2": pipelining.SplitPoint.BEGINNING}
            pipe = pipelining.pipeline(model, (batch(0)[0][:2],), split_spec=spec)
            stage = pipe.build_stage(dist.get_rank(), CPU)
            self.parts = [stage.submod]
            self.schedule = pipelining.ScheduleGPipe(stage, MICRO_BATCHES, self.loss)
        elif schedule is not None:
            indices = SEVERAL_STAGES.get(schedule, [(0,), (1,)])[dist.get_rank()]
            count = 2 * len(indices)
            self.parts = [part_of(model, index, count) for index in indices]
            stages = [
                pipelining.PipelineStage(part, index, count, CPU)
                for part, index in zip(self.parts, indices, strict=True)
            ]
            self.last = self.parts[-1]
            self.schedule = getattr(pipelining, schedule)(
                stages if count > 2 else stages[0], MICRO_BATCHES, self.loss, **options
            )
        self.optimizer = adamw(self.parts)

    def loss(self, output, labels):
        if math.isnan(self.spoil):
            return self.last.criterion(output * math.nan, labels)
        return self.last.criterion(output, labels) * self.spoil

    def supervisor(self, **options):
        return qkfuse.Supervisor(self.schedule or self.last, self.optimizer, **options)

    def passes(self, tokens, labels, backward):
        if self.schedule is not None:
            self.schedule.step(*[tokens][dist.get_rank() :], target=labels)
            return
        for some_tokens, some_labels in zip(
            tokens.chunk(MICRO_BATCHES), labels.chunk(MICRO_BATCHES), strict=True
        ):
            backward(self.loss(self.last(some_tokens), some_labels))
