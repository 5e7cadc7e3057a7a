"""Joins what each rank of a pipeline has measured on its own stages into one report of the whole model."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean

from qkfuse.signals import Report


def _largest(values: Iterable[float]) -> float:
    return max(values, key=lambda value: math.inf if math.isnan(value) else value)


_LARGEST = "max_logit activation activation_share router_logit router_load update_ratio adam_rms"
_JOINS: dict[str, Callable[[list[float]], float]] = {
    **dict.fromkeys(_LARGEST.split(), _largest),
    "min_entropy": min,
    "optimizer_steps": min,
    "unchanged_share": fmean,
    "moments_lost": max,
    "clipped_heads": sum,
    "grad_norm": lambda norms: math.sqrt(sum(norm * norm for norm in norms)),
}


def joined_scalars(by_rank: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The rank with the loss comes last. A value with no rule above is that of the last rank that has it."""
    joined = {}
    for name in dict.fromkeys(name for scalars in reversed(by_rank) for name in scalars):
        values = [scalars[name] for scalars in by_rank if name in scalars]
        joined[name] = _JOINS[name](values) if name in _JOINS else values[-1]
    return joined


def joined_report(by_rank: Sequence[Report], stage_of: Callable[[str], int]) -> Report:
    """It has no feedback, since each rank drives its own fuses."""
    report = Report(joined_scalars([each.scalars for each in by_rank]))
    for name in dict.fromkeys(name for each in by_rank for name in each.by_path):
        values = {path: value for each in by_rank for path, value in each.by_path.get(name, {}).items()}
        report.by_path[name] = {path: values[path] for path in sorted(values, key=stage_of)}
    heads = {path: statistics for each in by_rank for path, statistics in each.heads.items()}
    report.heads.update({path: heads[path] for path in sorted(heads, key=stage_of)})
    return report
