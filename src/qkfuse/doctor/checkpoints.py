"""Judges a run whose steps are checkpoints, each measured on the same text, as `inspect` yields it."""

from collections.abc import Iterator, Sequence

import numpy as np

from qkfuse.doctor.findings import Finding
from qkfuse.rules.precision import HALF_PRECISIONS, LARGEST, Headroom
from qkfuse.runlog import Drift, DriftRule, Run

# Loss degrades once logits near this (Wortsman et al., arXiv 2309.14322). A spread ignores any offset.
_HARMFUL_SPREAD = 1000.0


def extreme_head(run: Run, statistic: str, step: int, *, lowest: bool = False) -> tuple[float, str, int]:
    """The highest (or lowest) value at one checkpoint, its layer and its head. NaN is the most extreme."""
    heads = [
        (float(value), layer, head)
        for layer, statistics in run.heads.items()
        for head, value in enumerate(statistics[statistic].values[step])
    ]
    values = np.array([value for value, _, _ in heads])
    return heads[values.argmin() if lowest else values.argmax()]


def judge_checkpoints(run: Run, names: Sequence[str]) -> list[Finding]:
    """What is wrong with the last checkpoint, and what has drifted since the first. Step n is `names[n]`."""
    findings = list(_judge_last(run, len(names) - 1))
    alarms = _alarms(run, "float32")
    for kind in ("silent_divergence", "log_z_drift"):
        if found := [alarm for alarm in alarms if alarm.kind == kind]:
            first, more = found[0], f" The same in {len(found) - 1} more." if len(found) > 1 else ""
            findings.append(Finding(kind, first.step, f"By {names[first.step]}, {first.message}.{more}"))
    return findings


def _alarms(run: Run, dtype: str, first_step: int = 0) -> list[Drift]:
    """The rule waits for a second sample, since batches differ. This text does not, so each counts twice."""
    rule = DriftRule(dtype)
    samples = [sample for sample in run.samples() if sample[0] >= first_step]
    return [alarm for sample in samples for _ in range(2) for alarm in rule.update(*sample)]


def _judge_last(run: Run, step: int) -> Iterator[Finding]:
    last = {name: float(series.values[-1]) for name, series in run.series.items()}
    peak, layer, head = extreme_head(run, "max_logit", step)
    if not np.isfinite([peak, last.get("loss", 0), last.get("log_z", 0)]).all():
        message = "The model's outputs are NaN or infinite: go back to an earlier checkpoint."
        yield Finding("non_finite", step, message)
        return
    past_limit = {
        label: {alarm.statistic for alarm in _alarms(run, dtype, step) if alarm.kind == "precision_limit"}
        for label, dtype in HALF_PRECISIONS.items()
    }
    if coarse := [label for label, statistics in past_limit.items() if "max_logit" in statistics]:
        message = f"Attention logits reach {peak:,.0f} in layer {layer} head {head}: {_fate(peak, coarse)}."
        yield Finding("precision_limit", step, f"{message} Compute attention scores in fp32.")
    if coarse := [label for label, statistics in past_limit.items() if "log_z" in statistics]:
        largest = last["max_output_logit"]
        message = f"Log Z is {last['log_z']:,.0f}, and output logits reach {largest:,.0f}"
        yield Finding("log_z", step, f"{message}: {_fate(largest, coarse)}. Run the head in fp32.")
    if (activation := last.get("max_activation", 0)) > LARGEST["float16"] / 2:
        message = f"A block's output reaches {activation:,.0f}, and fp16 ends at {LARGEST['float16']:,.0f}."
        yield Finding("large_activations", step, f"{message} Compute in bf16 or fp32.")
    spread, layer, head = extreme_head(run, "spread", step)
    if spread > _HARMFUL_SPREAD:
        message = (
            f"Layer {layer} head {head} has a spread of {spread:,.0f}. Past {_HARMFUL_SPREAD:,.0f} a head no "
            "longer learns where to look, and the loss suffers. Go back to an earlier checkpoint with a "
            "lower learning rate, or give the next model QK-norm from its first step."
        )
        yield Finding("large_logits", step, message)


def _fate(logit: float, labels: list[str]) -> str:
    rooms = {label: Headroom.of(logit, HALF_PRECISIONS[label]) for label in labels}
    return ", and ".join(
        f"past {label}'s range of {LARGEST[HALF_PRECISIONS[label]]:,.0f}"
        if room.times < 1
        else f"{label} rounds them in steps of {room.rounding:,g} nats"
        for label, room in rooms.items()
    )
