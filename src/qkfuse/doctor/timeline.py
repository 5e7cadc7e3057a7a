"""What a run shows of the steps before some trouble. The order of events tells causes from effects."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qkfuse.doctor.findings import Finding, figure
from qkfuse.fuses import Fuses
from qkfuse.rules.learning_rates import describe_jump, name_of_group, typical_ratio
from qkfuse.runlog import Event, Run, Series

JUST_BEFORE = 20  # steps
_UNTRAINED_LOSS = 4.0  # an untrained model starts near log(vocabulary): 4.2 for 65 characters
_UNTRAINED_ENTROPY = 0.75  # of the most that a head can have: new heads are near 1, trained ones near 0.5
_LOST_SHARE = 0.002  # of the second moments. Under sound updates none falls faster than by β2 a step.
_STALE = 3.0  # times what the gradient's own growth explains
_FEW = 5  # steps
_TERM_GROWTH, _TERM_SHARE = 10.0, 0.1  # of its own first size, and of the cross-entropy
_OUTPUT = ("log_z", "log_z_std")


class Sign(NamedTuple):
    """Something that happened, in words."""

    step: int
    text: str


class Timeline:
    def __init__(self, run: Run, findings: Sequence[Finding]) -> None:
        self.run, self.findings, self.loss = run, findings, run.training_loss
        self.fuses = run.header.fuses if run.header else Fuses()
        self.last_step = int(self.loss.steps[-1]) if self.loss else 0
        self.logits = run.over_heads("max_logit") or run.over_heads("spread")
        drifts = [finding for finding in findings if finding.kind != "precision_limit"]
        self.attention = [finding for finding in drifts if finding.evidence.get("layer") is not None]
        self.output = [finding for finding in drifts if finding.evidence.get("statistic") in _OUTPUT]
        self.is_watched = "grad_norm" in run.signals or any("incident" in each.data for each in run.events)
        """Whether the log holds all that qkfuse measures."""
        self.is_blind = not self.is_watched and not self.logits
        self.counts_updates = not re.search("row number|epoch", run.columns.get("step", ""), re.IGNORECASE)
        """Whether a step is an optimizer step, so that a small number means an early one."""

    @cached_property
    def trained(self) -> bool:
        """Whether the model had been trained before step 1."""
        stated = self.run.header.metadata.get("pretrained") if self.run.header else None
        if stated is not None:
            return bool(stated)
        shares = [layer["entropy_share"] for layer in self.run.heads.values() if "entropy_share" in layer]
        if first := [share.values[0] for share in shares if share.steps[0] <= 2]:
            return bool(np.median(np.concatenate(first)) < _UNTRAINED_ENTROPY)
        if self.loss is None or self.loss.steps[0] > 100:
            return False
        return bool((self.loss.finite().values[:1] < _UNTRAINED_LOSS).any())

    @cached_property
    def gap(self) -> int:
        """The usual number of steps between two losses."""
        return (
            int(np.median(np.diff(self.loss.steps[:1000]))) if self.loss and len(self.loss.steps) > 1 else 1
        )

    def event(self, *kinds: str, first: float = 0, last: float = np.inf) -> Event | None:
        return next((e for e in self.run.events if e.kind in kinds and first <= e.step <= last), None)

    def incident(self, first: int, last: int) -> Event | None:
        return next((e for e in self.run.events if first <= e.step <= last and "incident" in e.data), None)

    def sample_before(self, step: int) -> int:
        """The last step before this one at which the heads or log Z were measured."""
        sampled = self.logits or self.run.series.get("log_z")
        return int(sampled.steps[sampled.steps < step].max(initial=0)) if sampled else 0

    def learning_rate_jump(self, first: int, last: int) -> Sign | None:
        for index, rates in self._learning_rates(first, last):
            if jump := describe_jump(*rates):
                return Sign(jump[0], f"{name_of_group(index)} {jump[1]}")
        return None

    def _learning_rates(self, first: int, last: int) -> Iterator[tuple[int, Series]]:
        """Each group's. The record gives a later group only when its ratio to the first one changes."""
        if (lr := self.run.series.get("lr")) is None:
            return
        near = lr.where(slice(*np.searchsorted(lr.steps, [first, last + 1])))
        yield 0, near
        for name, own in self.run.series.items():
            if name.startswith("lr/") and name[3:].isdecimal():
                ratios = np.append(1.0, own.values / lr.at(own.steps))
                rates = near.values * ratios[np.searchsorted(own.steps, near.steps, side="right")]
                yield int(name[3:]), Series(near.steps, rates)

    def highest_learning_rate(self, step: int) -> float | None:
        lr = self.run.series.get("lr")
        return float(np.fmax.reduce(lr.until(step).values, initial=0)) or None if lr else None

    def warming_up(self, step: int) -> float | None:
        """The learning rate at `step`, if it had been rising to new heights until just before."""
        lr = self.run.series.get("lr")
        steps, rates = lr.until(step + self.gap) if lr else ((), ())
        if len(steps) < 2 or not np.max(rates) > 2 * np.min(rates):
            return None
        return float(np.max(rates)) if steps[np.argmax(rates)] >= step - JUST_BEFORE else None

    def lost_moments(self, first: int, last: int) -> Sign | None:
        """The optimizer's own count of its steps went back, or it had no state after a resume."""
        if event := self.event("optimizer_state_lost", first=first, last=last):
            return Sign(event.step, f"the optimizer had no moments at step {event.step}")
        counts = self.run.series.get("optimizer_steps")
        if counts is None or self.event("restore", "rollback", first=self.sample_before(first), last=last):
            return None
        skipped = self.run.series.get("skipped")
        for index in np.flatnonzero(counts.steps[1:] >= first) + 1:
            (before, step), (_, count) = counts.where(slice(index - 1, index + 1))
            start = int(step - count) + 1
            if start > last:
                break
            skips = skipped.values[(skipped.steps > before) & (skipped.steps <= step)].sum() if skipped else 0
            if start >= first and count + skips <= step - before:
                return Sign(start, f"the optimizer's count of its steps began again at step {start}")
        for step, share in zip(*self.run.series.get("moments_lost", ((), ())), strict=True):
            if first <= step <= last + 2 and share > _LOST_SHARE:  # they are measured when a spike begins
                return Sign(
                    int(step), f"by step {step}, Adam's second moments had fallen faster than β2 allows"
                )
        return None

    def stale_moments(self, step: int) -> Sign | None:
        """Adam's second moment is far too small in most tensors, beyond the gradient's own growth."""
        norm = self.run.series.get("grad_norm")
        ratio = self._over_tensors("adam_rms", step)
        if norm is None or np.isnan(ratio):
            return None
        usual = norm.values[(norm.steps >= step - 2 * JUST_BEFORE) & (norm.steps < step)]
        growth = (
            norm.at(np.array([step]))[0] / np.median(usual) if len(usual) and np.median(usual) else np.nan
        )
        if not ratio > _STALE * np.maximum(growth, 1):
            return None
        return Sign(
            step, f"at step {step} the gradient is {figure(ratio)} times what Adam's second moment expects"
        )

    def growing_term(self, step: int) -> Sign | None:
        """By `step`, the loss has moved far from the cross-entropy, up or down."""
        main = self.run.cross_entropy
        if main is None or self.loss is None or len((main := main.until(step).finite()).steps) < 2 * _FEW:
            return None
        main = main.where(np.r_[:_FEW, -_FEW:0])
        total = self.loss.at(main.steps)
        # The first steps do not show whether the loop adds to the cross-entropy, or scales it.
        for scale in (np.median(total[:_FEW] / main.values[:_FEW]), 1.0):
            rest = total - scale * main.values
            least = max(_TERM_GROWTH * np.abs(rest[:_FEW]).max(), _TERM_SHARE * scale * main.values[-1])
            if not abs(np.median(rest[_FEW:])) > least:
                return None
        first, now = figure(rest[0]), figure(rest[-1])
        return Sign(step, f"a term beside the cross-entropy had gone from {first} to {now} by step {step}")

    def typical_update(self, step: int) -> float:
        """The middle tensor's update, as a share of its weights, at the last sample up to `step`."""
        sampled = self.run.series.get("update_ratio")
        latest = int(sampled.steps[sampled.steps <= step].max(initial=0)) if sampled else 0
        return self._over_tensors("update_ratio", latest)

    def _over_tensors(self, signal: str, step: int) -> float:
        paths = self.run.signals.get(signal, {})
        return typical_ratio({path: each.at(np.array([step]))[0] for path, each in paths.items()})

    def soundness(self) -> str:
        assert self.logits is not None
        text = f"no head drifted, and the largest logit was {figure(np.fmax.reduce(self.logits.values))}"
        log_z = self.run.series.get("log_z")
        if log_z and len(values := log_z.finite().values) and not self.output:
            text += f"; log Z stayed between {figure(values.min())} and {figure(values.max())}"
        return text
