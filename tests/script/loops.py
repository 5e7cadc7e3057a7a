"""Training loops as people write them. None imports qkfuse.

Each is a function of `prepare`, which it calls with its model and optimizers before the first step, and of
`spoil`, a function of (step, loss). It returns its weights and optimizer state, and what it would log.
"""

import copy
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, HEADS, TOKENS, STEPS = 24, 16, 2, 8, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))


class Decoder(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks, self.reentrant = nn.ModuleList([Block(), Block()]), reentrant

    def hidden(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x

    def forward(self, tokens):
        return self.head(self.hidden(tokens))


class Trained(NamedTuple):
    state: list
    losses: list
    norms: list


def batch(seed):
    """The number of labels that count differs from one to the next."""
    tokens, labels = torch.randint(VOCABULARY, (2, 4, TOKENS), generator=torch.Generator().manual_seed(seed))
    labels.view(-1)[: 1 + 7 * (seed % 4)] = -100
    return tokens, labels


def loss_of(model, seed, reduction="mean"):
    tokens, labels = batch(seed)
    return F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten(), reduction=reduction)


def counted(seed):
    return (batch(seed)[1] != -100).sum()


def norm_of(model):
    return float(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).norm())


def state_of(*things):
    states = (each.state_dict() for each in things)
    return copy.deepcopy([state.get("state", state) for state in states])


def unspoilt(step, loss):
    return loss


# The ways to take a step's gradients. Each returns the loss that its author would log.


def one_batch(model, seeds, spoil):
    (loss := spoil(loss_of(model, seeds[0]))).backward()
    return loss.item()


def divided(model, seeds, spoil):
    losses = [spoil(loss_of(model, seed)) / len(seeds) for seed in seeds]
    for loss in losses:
        loss.backward()
    return sum(losses).item()


def undivided(model, seeds, spoil):
    return sum(one_batch(model, [seed], spoil) for seed in seeds) / len(seeds)


def fewer_at_times(model, seeds, spoil):
    seeds = seeds[: 3 - (seeds[0] // 3 - 1) % 3]
    losses = [spoil(loss_of(model, seed)) for seed in seeds]
    for loss in losses:
        (loss / 3).backward()
    return sum(losses).item() / len(seeds)


def over_all_tokens(model, seeds, spoil):
    losses = [spoil(loss_of(model, seed, "sum")) / sum(map(counted, seeds)) for seed in seeds]
    for loss in losses:
        loss.backward()
    return sum(losses).item()


def by_share_of_tokens(model, seeds, spoil):
    losses = [int(counted(s)) / int(sum(map(counted, seeds))) * spoil(loss_of(model, s)) for s in seeds]
    for loss in losses:
        loss.backward()
    return sum(losses).item()


def masked_means(model, seeds, spoil):
    masks = [(batch(seed)[1] != -100).flatten().float() for seed in seeds]
    pairs = zip(seeds, masks, strict=True)
    losses = [spoil((loss_of(model, seed, "none") * mask).sum() / mask.sum()) for seed, mask in pairs]
    for loss in losses:
        loss.backward()
    return sum(losses).item() / len(seeds)


def times_tokens(model, seeds, spoil):
    losses = [spoil(loss_of(model, seed)) * counted(seed) for seed in seeds]
    for loss in losses:
        loss.backward()
    return (sum(losses) / sum(map(counted, seeds))).item()


def times_a_number(model, seeds, spoil):
    return one_batch(model, seeds, lambda loss: spoil(loss) * 50)


def contrastive(model, seeds, spoil):
    losses = []
    for seed in seeds[:2]:
        left, right = model(batch(seed)[0]).mean(1), model(batch(seed + 1)[0]).mean(1)
        logits, labels = left @ right.T, torch.arange(len(left))
        losses.append(spoil((F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2))
        losses[-1].backward()
    return sum(losses).item() / 2


def with_upstream_gradient(model, seeds, spoil):
    losses = [spoil(loss_of(model, seed)) for seed in seeds]
    for loss in losses:
        loss.backward(torch.tensor(1 / len(seeds)))
    return sum(losses).item() / len(seeds)


def loss_for_each_token(model, seeds, spoil):
    losses = spoil(loss_of(model, seeds[0], "none"))
    losses.backward(torch.full_like(losses, 1 / len(losses)))
    return losses.mean().item()


def two_losses_at_once(model, seeds, spoil):
    losses = [spoil(loss_of(model, seed)) for seed in seeds[:2]]
    torch.autograd.backward(losses)
    return sum(losses).item()


def by_autograd_grad(model, seeds, spoil):
    loss, weights = spoil(loss_of(model, seeds[0])), list(model.parameters())
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.grad = gradient
    return loss.item()


def head_apart(model, seeds, spoil):
    tokens, labels = batch(seeds[0])
    hidden = model.hidden(tokens)
    cut = hidden.detach().requires_grad_()
    (loss := spoil(F.cross_entropy(model.head(cut).flatten(0, 1), labels.flatten()))).backward()
    hidden.backward(cut.grad)
    return loss.item()


def after_dropped_batches(model, seeds, spoil):
    for set_to_none in (True, False):
        (loss_of(model, seeds[1]) * torch.nan).backward()
        model.zero_grad(set_to_none)
    return one_batch(model, seeds, spoil)


def with_a_pass_for_the_input(model, seeds, spoil):
    loss = one_batch(model, seeds, spoil)
    x = torch.ones(1, TOKENS, WIDTH, requires_grad=True)
    model.blocks[0](x).sum().backward(inputs=[x])
    return loss


def clip_by_hand(model):
    norm = norm_of(model)
    for weight in model.parameters():
        weight.grad.data.mul_(min(1, 0.1 / norm))


class Stacking(torch.optim.Optimizer):
    """It needs every gradient, and its state moves on each call."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["calls"] = self.state[weight].get("calls", 0) + 1
            weight.mul_(0.999).sub_(self.param_groups[0]["lr"] * weight.grad)


def plain(
    prepare,
    spoil=unspoilt,
    steps=STEPS,
    *,
    backward=one_batch,
    clip=None,
    kind=torch.optim.AdamW,
    reentrant=None,
    compiled=False,
):
    model, losses, norms = Decoder(reentrant), [], []
    optimizer = kind(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
    update = torch.compile(optimizer.step, backend="eager") if compiled else optimizer.step
    prepare(model, optimizer)
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    for step in range(1, steps + 1):
        losses.append(backward(run, range(3 * step, 3 * step + 3), partial(spoil, step)))
        norms.append(norm_of(model))
        if clip is not None:
            clip(model)
        update()
        if not compiled:  # each new learning rate would compile the update again
            scheduler.step()
        assert model.head.weight.grad is not None
        optimizer.zero_grad()
    return Trained(state_of(model, optimizer), losses, norms)


def scaled(prepare, spoil=unspoilt, steps=STEPS, *, fused=False, clips=False, two=False):
    """In float16. The scale starts too high, so the first steps overflow."""
    model, losses, norms = Decoder(), [], []
    weights = list(model.parameters())
    parts = [weights[:3], weights[3:]] if two else [weights]
    optimizers = [torch.optim.AdamW(part, lr=1e-2, fused=fused) for part in parts]
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21)
    prepare(model, optimizers)
    for step in range(1, steps + 1):
        losses.append(0)
        for seed in (2 * step, 2 * step + 1):
            with torch.autocast("cpu", torch.float16):
                loss = spoil(step, loss_of(model, seed)) / 2
            scaler.scale(loss).backward()
            losses[-1] += loss.item()
        norms.append(norm_of(model) / scaler.get_scale())
        if clips:
            scaler.unscale_(optimizers[0])
            clip_grad_norm_(weights, 0.1)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
    return Trained(state_of(model, *optimizers), losses, norms)


def two_optimizers(prepare, spoil=unspoilt, steps=STEPS, *, second_every=1):
    """With an average of the weights, and a teacher."""
    model, losses, norms = Decoder(), [], []
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    muon, adam = torch.optim.Muon(matrices), torch.optim.Adam(rest)
    prepare(model, [muon, adam])
    average, teacher = torch.optim.swa_utils.AveragedModel(model), copy.deepcopy(model)
    for step in range(1, steps + 1):
        with torch.no_grad():
            target = loss_of(teacher, step)
        (loss := spoil(step, loss_of(model, step) + target)).backward()
        losses.append(loss.item())
        norms.append(norm_of(model))
        clip_grad_norm_(matrices, 0.01)
        clip_grad_norm_(rest, 0.01)
        muon.step()
        if step % second_every == 0:
            adam.step()
        model.zero_grad()
        average.update_parameters(model)
    return Trained(state_of(model, muon, adam), losses, norms)


def with_closure(prepare, spoil=unspoilt, steps=STEPS, *, kind=torch.optim.Adam):
    model, losses, norms = Decoder(), [], []
    optimizer = kind(model.parameters(), lr=1e-2)
    prepare(model, optimizer)

    def closure(step):
        optimizer.zero_grad()
        (loss := spoil(step, loss_of(model, step))).backward()
        if len(norms) < step:
            norms.append(norm_of(model))
        return loss

    for step in range(1, steps + 1):
        losses.append(optimizer.step(closure=partial(closure, step)).item())
    return Trained(state_of(model, optimizer), losses, norms)


def adversarial(prepare, spoil=unspoilt, steps=STEPS):
    """Returns the critic's run, and the generator's."""
    torch.manual_seed(0)
    pair = nn.ModuleDict({"critic": nn.Linear(4, 1), "generator": nn.Linear(2, 4)})
    optimizers = {name: torch.optim.Adam(part.parameters()) for name, part in pair.items()}
    runs = {name: Trained([], [], []) for name in pair}
    prepare(pair, list(optimizers.values()))
    for step in range(1, steps + 1):
        for name, optimizer in optimizers.items():
            optimizer.zero_grad()
            score = pair.critic(pair.generator(torch.randn(8, 2)))
            loss = F.softplus(score).mean() if name == "critic" else spoil(step, F.softplus(-score).mean())
            loss.backward()
            runs[name].losses.append(loss.item())
            runs[name].norms.append(norm_of(pair[name]))
            optimizer.step()
    return [run._replace(state=state_of(pair[name], optimizers[name])) for name, run in runs.items()]


BACKWARDS = [
    one_batch,
    divided,
    undivided,
    fewer_at_times,
    over_all_tokens,
    by_share_of_tokens,
    masked_means,
    times_tokens,
    times_a_number,
    contrastive,
    with_upstream_gradient,
    loss_for_each_token,
    two_losses_at_once,
    by_autograd_grad,
    head_apart,
    after_dropped_batches,
    with_a_pass_for_the_input,
]
LOOPS = {
    **{backward.__name__: partial(plain, backward=backward) for backward in BACKWARDS},
    "clipped": partial(plain, backward=divided, clip=lambda model: clip_grad_norm_(model.parameters(), 0.1)),
    "clipped_by_largest": partial(plain, clip=lambda model: clip_grad_norm_(model.parameters(), 0.01, "inf")),
    "clipped_by_value": partial(
        plain, clip=lambda model: nn.utils.clip_grad_value_(model.parameters(), 1e-3)
    ),
    "clipped_by_hand": partial(plain, backward=divided, clip=clip_by_hand),
    "own_optimizer": partial(plain, kind=Stacking),
    "checkpointed": partial(plain, reentrant=False),
    "checkpointed_reentrant": partial(plain, reentrant=True),
    "scaled": scaled,
    "scaled_and_clipped": partial(scaled, clips=True),
    "scaled_and_fused": partial(scaled, fused=True),
    "scaled_fused_and_clipped": partial(scaled, fused=True, clips=True),
    "scaled_with_two_optimizers": partial(scaled, two=True),
    "two_optimizers": two_optimizers,
    "one_optimizer_rests": partial(two_optimizers, second_every=2),
    "closure": with_closure,
    "lbfgs": partial(with_closure, kind=partial(torch.optim.LBFGS, max_iter=2)),
}
