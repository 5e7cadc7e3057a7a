"""One run of the contest. study/limit.md describes the settings and the entrants."""

import math
import re
import time
from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qkfuse.fuses.update_limit import MEASURE_EVERY
from qkfuse.lab.corpus import Batches, Corpus
from qkfuse.lab.sources import packaged_text
from study.contest.limits import Limit
from study.contest.models import HEAD_DIM, Attend, Decoder, Gpt2, Llama

_EVALUATED_TOKENS = 32_768


class Setting(NamedTuple):
    batch: int = 16
    context: int = 32
    layers: int = 2
    vocab: int = 256
    """256 is bytes. Any other is the commonest words."""
    warmup: float = 0.05
    decay_from: float = 0.0
    """Both are shares of the run. The decay is a cosine to zero."""
    beta2: float = 0.95
    clip: float | None = 1.0
    decay_per_step: float = 1e-4
    """What weight decay takes from a matrix at the peak learning rate, whatever that is."""


SETTINGS = {
    "cosine": Setting(),
    "spiky": Setting(warmup=0.3, decay_from=1, beta2=0.999, clip=None),
    "spiky-deep": Setting(layers=4, warmup=0.3, decay_from=1, beta2=0.999, clip=None),
    "drift": Setting(
        batch=8, context=16, layers=1, vocab=2048, warmup=0.005, decay_from=0.6, decay_per_step=0
    ),
}


class Run(NamedTuple):
    model: str
    """`torch` and `0.02` are the decoder with that initialisation. `llama` and `gpt2` are transformers'."""
    width: int
    steps: int
    setting: str
    entrant: str
    lr: float
    seed: int


def parts_of(entrant: str) -> dict[str, float]:
    """`norm+clip=15` -> {"norm": 1, "clip": 15}."""
    pairs = (part.partition("=") for part in entrant.split("+"))
    return {name: float(value or 1) for name, _, value in pairs}


@cache
def batches(setting: Setting) -> Batches:
    text = packaged_text().encode()
    tokens = np.frombuffer(text, np.uint8)
    if setting.vocab != 256:
        words = re.findall(rb"\w+|\S", text)
        ids = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common(setting.vocab - 1), 1)}
        tokens = np.array([ids.get(word, 0) for word in words])
    return Batches(Corpus(tokens, setting.vocab, "Python's docs"), setting.context)


def lr_share(setting: Setting, step: int, steps: int) -> float:
    warmup = round(setting.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    begin = max(warmup, round(setting.decay_from * steps))
    return (1 + math.cos(math.pi * max(step - begin, 0) / max(steps - begin, 1))) / 2


def build(run: Run, parts: dict[str, float]) -> tuple[nn.Module, list[Attend]]:
    torch.manual_seed(run.seed)
    setting = SETTINGS[run.setting]
    attends = [
        Attend(setting.context, parts.get("softcap"), "entropy" in parts) for _ in range(setting.layers)
    ]
    kind = {"llama": Llama, "gpt2": Gpt2}.get(run.model, Decoder)
    model = kind(run.width, setting.vocab, "norm" in parts, "gainless" not in parts, attends)
    if run.model in ("0.02", "llama"):  # drawn again, so that a seed gives Llama and Qwen3 the same weights
        torch.manual_seed(run.seed)
        for weight in model.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)
    return model, attends


def clip_each_tensor(weights: list[Tensor], usual: Tensor | None, step: int) -> Tensor:
    """AdaGC: after 100 steps, a gradient's norm is held to 1.04 times the running mean of its own."""
    norms = torch.stack([weight.grad.norm() for weight in weights])
    if step < 100:
        return norms if usual is None else torch.minimum(usual, norms)
    held = torch.minimum(norms, 1.04 * usual)
    for weight, factor in zip(weights, held / norms.clamp(min=1e-30), strict=True):
        weight.grad.mul_(factor)
    return 0.99 * usual + 0.01 * held


def count_spikes(losses: list[float]) -> int:
    """Stretches above 1.5 times the median of the 50 steps before. One ends after 10 steps below that."""
    values = np.array(losses)
    if len(values) <= 50:
        return 0
    before = np.median(np.lib.stride_tricks.sliding_window_view(values[:-1], 50), axis=1)
    high = np.flatnonzero(~(values[50:] <= 1.5 * before))
    return int((np.diff(high, prepend=-100) > 10).sum())


@torch.no_grad()
def evaluate(model: nn.Module, setting: Setting) -> tuple[float, float]:
    """The validation loss, and log Z's standard deviation over tokens."""
    losses, log_z = [], []
    for windows in torch.from_numpy(batches(setting).validation(_EVALUATED_TOKENS)).split(64):
        logits = model(windows[:, :-1]).flatten(0, 1)
        losses.append(F.cross_entropy(logits, windows[:, 1:].flatten(), reduction="none"))
        log_z.append(logits.logsumexp(-1))
    return torch.cat(losses).mean().item(), torch.cat(log_z).std().item()


def optimizers_for(model: nn.Module, run: Run, parts: dict[str, float]) -> list[torch.optim.Optimizer]:
    """Under `muon`, the run's learning rate is Muon's, and AdamW has 0.01."""
    setting = SETTINGS[run.setting]
    tables = {each.weight for each in model.modules() if isinstance(each, nn.Embedding)} - {model.head.weight}
    groups: dict[object, dict] = {}
    muon_groups = []
    for name, weight in model.named_parameters():
        decay = (weight.ndim == 2) * (setting.decay_per_step / run.lr if isinstance(model, Decoder) else 0.1)
        if "gain-decay" in parts and name.endswith(("qk_gain", "q_norm.weight", "k_norm.weight")):
            decay = parts["gain-decay"]
        by_muon = "muon" in parts and weight.ndim == 2 and name.startswith("blocks")
        limit = Limit(parts, name, weight, weight in tables, weight is model.head.weight, by_muon)
        lr = 0.01 if "muon" in parts and not by_muon else run.lr
        group = {"params": [], "asked": lr, "limit": limit, "weight_decay": decay}
        if by_muon:
            muon_groups.append(group | {"params": [weight]})
        else:
            groups.setdefault(name if limit.is_on else decay, group)["params"].append(weight)
    adamw = torch.optim.AdamW(list(groups.values()), betas=(0.9, setting.beta2), fused=True)
    return [adamw, torch.optim.Muon(muon_groups)] if muon_groups else [adamw]


def train(run: Run) -> dict[str, float]:
    started, parts, setting = time.process_time(), parts_of(run.entrant), SETTINGS[run.setting]
    torch.set_flush_denormal(True)
    model, attends = build(run, parts)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizers = optimizers_for(model, run, parts)
    losses, usual_norms, max_logit = [], None, 0.0
    for step in range(run.steps):
        for attend in attends if "anneal" in parts else ():
            attend.factor = min(1 / 6 + 5 / 6 * step / (0.1 * run.steps), 1)
        for attend in attends if "anneal-down" in parts else ():
            attend.factor = min(1 + 5 * (1 - step / run.steps) / 0.25, 6)
        windows = torch.from_numpy(batches(setting).training(run.seed, step, setting.batch))
        logits = model(windows[:, :-1]).flatten(0, 1)
        loss = F.cross_entropy(logits, windows[:, 1:].flatten())
        losses.append(loss.item())
        if not math.isfinite(losses[-1]):
            break
        if "z" in parts:
            loss = loss + 1e-4 * logits.logsumexp(-1).square().mean()
        if "entropy" in parts:  # a head pays for a mean entropy under 1 nat
            loss = loss + parts["entropy"] * sum(F.relu(1 - a.entropy).square().mean() for a in attends)
        for weight in weights:
            weight.grad = None
        loss.backward()
        if setting.clip and ("tensor-clip" not in parts or step < 100):
            nn.utils.clip_grad_norm_(weights, setting.clip, foreach=True)
        if "tensor-clip" in parts:
            usual_norms = clip_each_tensor(weights, usual_norms, step)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                if step % (MEASURE_EVERY if "limit" in parts else 10) == 0:
                    group["peak"] = min(group["asked"], group["limit"].highest_lr())
                group["lr"] = group["peak"] * lr_share(setting, step, run.steps)
            optimizer.step()
        with torch.no_grad():
            if "center" in parts:
                model.head.weight -= model.head.weight.mean(0)
            for layer, attend in enumerate(attends if "clip" in parts else ()):
                factors = (parts["clip"] / attend.max_logit().clamp(min=parts["clip"])).sqrt()
                for rows in model.qk_rows(layer):
                    rows.mul_(factors.repeat_interleave(HEAD_DIM)[:, None])
        if step % 20 == 0:
            max_logit = max(max_logit, *(attend.max_logit().max().item() for attend in attends))
    val_loss, log_z_std = evaluate(model, setting)
    return {
        "val_loss": val_loss,
        **({"spikes": count_spikes(losses)} if run.setting.startswith("spiky") else {}),
        "max_logit": max_logit,
        "log_z_std": log_z_std,
        "seconds": time.process_time() - started,
    }
