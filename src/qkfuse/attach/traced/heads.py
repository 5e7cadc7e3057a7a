"""Which channels of a layer's output make each head of q and of k, read from gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from qkfuse.attach.traced.trace import Call, Cut, random_like, reached_channels

Rows = tuple[tuple[int, ...], ...]
"""The channels of each head."""


@dataclass
class HeadMap:
    heads: int
    repeat: int
    """In the call's leading axes, taken as one, the head changes after this many entries."""
    q: dict[Cut, Rows]
    k: dict[Cut, Rows]
    """For each head of q, so a head of k that several share comes several times."""


def map_heads(call: Call, q_cuts: Sequence[Cut], k_cuts: Sequence[Cut]) -> HeadMap:
    q, k = flat_sides(call)
    seeds, count = {"q": random_like(q), "k": random_like(k)}, len(q)

    def rows(side: str, chosen: Tensor) -> list[tuple[int, ...]]:
        x, cuts = (q, q_cuts) if side == "q" else (k, k_cuts)
        seed = seeds[side] * chosen.to(x.device)[:, None, None]
        return [tuple(each.nonzero().flatten().tolist()) for each in reached_channels([x], [seed], cuts)]

    index = torch.arange(count, device="cpu")
    entry = cache(lambda n: rows("q", index == n))
    divisors = [n for n in range(1, count) if count % n == 0]
    repeat = next((n for n in divisors if entry(n) != entry(0)), count)
    period = next((n for n in divisors if n > repeat and n % repeat == 0 and entry(n) == entry(0)), count)
    heads = period // repeat

    def by_cut(side: str, cuts: Sequence[Cut]) -> dict[Cut, Rows]:
        by_head = [rows(side, index // repeat % heads == head) for head in range(heads)] if cuts else []
        return dict(zip(cuts, zip(*by_head, strict=True), strict=True))

    return HeadMap(heads, repeat if heads > 1 else 1, by_cut("q", q_cuts), by_cut("k", k_cuts))


def flat_sides(call: Call) -> tuple[Tensor, Tensor]:
    """q and k as [entries, tokens, d], with each entry of q beside the k that it meets."""
    q, k = call.q, call.k
    if call.kind != "softmax" and q.ndim > 2 and 1 < k.shape[-3] < q.shape[-3]:
        k = k.repeat_interleave(q.shape[-3] // k.shape[-3], -3)
    leading = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2])
    return q.expand(*leading, -1, -1).reshape(-1, *q.shape[-2:]), k.expand(*leading, -1, -1).reshape(
        -1, *k.shape[-2:]
    )


def are_apart(rows: Rows) -> bool:
    """Whether the heads are of one size, and share no channel."""
    channels = [channel for head in rows for channel in head]
    return len({len(head) for head in rows}) == 1 and 0 < len(channels) == len(set(channels))


def paired_with(call: Call, heads: HeadMap, k_cut: Cut, q_cut: Cut) -> tuple[bool, ...]:
    """For each channel of a head of q, whether it meets the part of k that `k_cut` makes."""
    q, k = flat_sides(call)
    seed, dimensions = random_like(k), torch.eye(k.shape[-1], dtype=k.dtype, device=k.device)
    made = [bool(reached_channels([k], [seed * each], [k_cut])[0].any()) for each in dimensions]
    seed = random_like(q) * torch.tensor(made, device=q.device)
    (met,) = reached_channels([q], [seed], [q_cut])
    return tuple(met[list(heads.q[q_cut][0])].tolist())
