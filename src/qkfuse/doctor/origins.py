"""What led to one finding: the post-mortem's facts if there are any, and what came before."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qkfuse.doctor.divergence import EARLY, early_rise
from qkfuse.doctor.findings import Finding, figure, sentence
from qkfuse.doctor.timeline import JUST_BEFORE, Timeline
from qkfuse.rules import incidents
from qkfuse.rules.incidents import FIRST_UPDATES, Facts
from qkfuse.rules.learning_rates import HOT_UPDATE
from qkfuse.runlog import Event

_VERY_HOT_UPDATE = 0.15  # of the weights, in one step
_RUINOUS_UPDATE = 0.8
_HOT_LEARNING_RATE = 0.5
_NOT_FINITE = ("divergence", "non_finite", "stopped")
_SHOWN_BY_THE_BATCH = ("bad_data", "no_labels", "forward_nan", "backward_nan")


class Origin(NamedTuple):
    key: str
    """The cause, and after a slash any variant that has its own fix."""
    step: int
    where: str | None
    evidence: str

    @property
    def cause(self) -> str:
        return self.key.partition("/")[0]


def is_drift(finding: Finding) -> bool:
    return "since" in finding.evidence


def onset(finding: Finding) -> int:
    return finding.evidence.get("since", finding.step)


def explain_finding(timeline: Timeline, finding: Finding) -> list[Origin]:
    """Likeliest first, and never empty."""
    step, message, evidence = finding.step, finding.message, finding.evidence
    if finding.kind in ("no_labels", "not_learning", "policy_collapse"):
        return [Origin(f"{finding.kind}/{evidence.get('series')}", step, None, message)]
    if finding.kind == "rescued":
        return [Origin(f"{evidence['cause']}/rescued", step, None, message)]
    if finding.kind in _NOT_FINITE and (setup := _bound_to_fail(timeline, step)):
        return [setup]
    if is_drift(finding):
        return [_of_drift(timeline, finding)]
    if evidence.get("series") == "validation loss":
        return [Origin("unknown/evaluation", step, None, f"{message} The fault is in the evaluation.")]
    if "term" in evidence:
        return [Origin("auxiliary_loss", step, None, message)]
    last = min(evidence.get("peak_step", step), step + JUST_BEFORE * timeline.gap)
    if event := timeline.incident(step - 1, last):
        return _of_incident(timeline, finding, event)
    return [_of_damage(timeline, finding, last, {}) or _unsettled(timeline, finding)]


def _bound_to_fail(timeline: Timeline, step: int) -> Origin | None:
    if event := timeline.event("bad_weights", last=step):
        return Origin("bad_weights", event.step, event.data.get("where"), event.message)
    event = timeline.event("non_finite_weights", last=step)
    if event and event.data.get("epsilon_vanishes"):
        where = event.data.get("where")
        evidence = (
            f"the optimizer's epsilon is 0 in the weights' dtype, and an update left {where} not finite"
        )
        return Origin("optimizer_epsilon", event.step, where, evidence)
    return None


def _of_incident(timeline: Timeline, finding: Finding, event: Event) -> list[Origin]:
    facts = event.data["incident"]
    found = incidents.symptom(facts)
    symptom = Origin(found.cause, event.step, found.where, found.evidence)
    if found.evidence == incidents.DID_NOT_REPEAT:
        return [symptom._replace(key="unknown/hardware")]
    if found.cause == "overflow" and facts.get("dtype") != "float16":
        symptom = symptom._replace(key="overflow/wide")
    if facts.get("batch_file") and found.cause in _SHOWN_BY_THE_BATCH:
        symptom = symptom._replace(evidence=f"{found.evidence}. The batch is in {facts['batch_file']}")
    if found.cause != "unknown" and not incidents.weights_are_suspect(facts, found):
        return [symptom]
    if (origin := _of_damage(timeline, finding, event.step, facts)) is None:
        return [symptom]
    evidence = f"{sentence(origin.evidence)} At step {event.step}, {found.evidence}"
    origin = origin._replace(where=found.where or origin.where, evidence=evidence)
    return [origin, symptom] if symptom.key == "overflow" else [origin]


def _of_damage(timeline: Timeline, finding: Finding, last: int, facts: Facts) -> Origin | None:
    """What made the weights worse by step `last`."""
    return next(filter(None, _suspects(timeline, finding, last, facts)), None)


def _suspects(timeline: Timeline, finding: Finding, last: int, facts: Facts) -> Iterator[Origin | None]:
    """A sudden change goes before a drift, and a drift before updates that are merely large."""
    step = min(finding.step, last)
    # The onset of a slow change is known only roughly.
    slack = timeline.last_step // 10 if finding.kind in ("rising_loss", "gradient_growth") else 0
    # An update shows in the loss of the step after it. A log that skips steps shows both at once.
    latest_update = last + slack - (timeline.gap == 1)
    yield _sudden_change(timeline, step - max(JUST_BEFORE, 2 * timeline.gap, slack), latest_update)
    if facts and (change := incidents.sudden_change(facts)):  # a rollback takes it out of the curves
        yield Origin(f"{change.cause}/jump", last, None, change.evidence)
    if facts and (stale := timeline.stale_moments(last)):
        yield Origin("optimizer_state", stale.step, None, stale.text)
    if step <= 2 * EARLY:
        yield _too_hot_at_first(timeline, last)
    if term := timeline.growing_term(step):
        yield Origin("auxiliary_loss", term.step, None, term.text)
    # Logits that are large at the first sample after the trouble may have grown unseen before it. Without a
    # sudden change, that is the likeliest order in a new model with no norm.
    may_grow_unseen = step > 2 * EARLY and not timeline.trained and not timeline.fuses.qk_norm
    for drift in timeline.attention:
        since = timeline.sample_before(onset(drift)) if may_grow_unseen else onset(drift)
        if since < step and incidents.is_near_attention(facts, drift.evidence["layer"]):
            yield _of_drift(timeline, drift)
    if "where" in facts:  # a NaN that has a place needs strong evidence against the optimizer
        yield _too_hot(timeline, last, _RUINOUS_UPDATE)
        return
    for drift in timeline.output:
        if onset(drift) < step:
            yield _of_drift(timeline, drift)
    if facts and incidents.came_without_warning(facts):  # the same updates did no harm until now
        yield _too_hot(timeline, last - 1, _VERY_HOT_UPDATE)
        return
    stays_up = finding.kind == "rising_loss" or (finding.kind == "divergence" and "peak" in finding.evidence)
    is_damage = stays_up or bool(facts and incidents.weights_are_damaged(facts))
    if is_damage and step <= EARLY and timeline.counts_updates and finding.kind != "spike":
        yield Origin("learning_rate", step, None, f"{finding.message} Few updates came before it.")
    # In a new transformer that is not measured, this could as well be q·k.
    if is_damage and (timeline.trained or timeline.is_watched) and (lr := timeline.warming_up(step)):
        yield Origin("learning_rate", step, None, f"the loss began to rise as the warm-up reached {lr:.3g}")
    if is_damage or not timeline.is_watched:
        yield _too_hot(timeline, last, HOT_UPDATE)


def _sudden_change(timeline: Timeline, first: int, last: int) -> Origin | None:
    if jump := timeline.learning_rate_jump(first, last):
        return Origin("learning_rate/jump", jump.step, None, jump.text)
    if lost := timeline.lost_moments(first, last):
        return Origin("optimizer_state", lost.step, None, lost.text)
    return None


def _too_hot_at_first(timeline: Timeline, last: int) -> Origin | None:
    rise = early_rise(timeline.loss) if timeline.loss and timeline.counts_updates else None
    if rise is None or rise.step > last:
        return None
    lr = timeline.highest_learning_rate(rise.step)
    evidence = rise.message[:-1] + (f", at a learning rate of {lr:.3g}" if lr else "")
    return Origin("learning_rate", rise.step, None, evidence)


def _too_hot(timeline: Timeline, step: int, limit: float) -> Origin | None:
    share, lr = timeline.typical_update(step), timeline.highest_learning_rate(step)
    if share > limit:
        evidence = f"one update moves a typical tensor by {share:.0%} of its size"
    elif np.isnan(share) and lr is not None and lr >= _HOT_LEARNING_RATE:
        evidence = f"the learning rate is {figure(lr)}"
    else:
        return None
    return Origin("learning_rate", step, None, evidence)


def _of_drift(timeline: Timeline, finding: Finding) -> Origin:
    """The logits themselves, unless the optimizer had gone wrong before they grew."""
    since, layer = onset(finding), finding.evidence["layer"]
    own = Origin("output_logits" if layer is None else "attention_logits", since, layer, finding.message)
    if finding.kind == "collapsed_attention":
        return own
    before = timeline.sample_before(since)
    origin = _sudden_change(timeline, before - JUST_BEFORE, since - 1)
    if origin is None and before <= 2 * EARLY:
        origin = _too_hot_at_first(timeline, since)
    has_no_fuse_left = layer is not None and (timeline.fuses.qk_norm or timeline.trained)
    if origin is None and (has_no_fuse_left or since <= FIRST_UPDATES):
        origin = _too_hot(timeline, since, HOT_UPDATE)
    if origin is None:
        return own
    what = "log Z drifted" if layer is None else "the attention logits grew"
    return origin._replace(evidence=f"{origin.evidence}, and {what} after that")


def _unsettled(timeline: Timeline, finding: Finding) -> Origin:
    """What can still be told."""
    evidence, series = finding.message, timeline.run.series
    has_plain_gradient = "grad_norm" in series and "loss_scale" not in series
    if finding.kind == "divergence" and timeline.loss and has_plain_gradient:
        loss, norm = timeline.loss.values[-1], series["grad_norm"].values[-1]
        if loss and np.isfinite(loss) and not np.isfinite(norm) and "peak" not in finding.evidence:
            return Origin("backward_nan", finding.step, None, f"{evidence} The loss stays finite.")
    if finding.step <= FIRST_UPDATES and finding.kind in _NOT_FINITE:
        evidence += (
            " So few updates cannot grow the logits. Check the precision (fp16's range), Adam's epsilon in "
            "fp16 weights, batches with no counted labels, and then the learning rate and its warm-up."
        )
    elif finding.kind in _NOT_FINITE and timeline.is_blind and "peak" not in finding.evidence:
        evidence += (
            " Common reasons are fp16's range, a batch with no counted label, and a row that is all masked."
        )
    elif timeline.attention:
        evidence += " The attention logits were not seen to grow before it."
    elif timeline.logits:
        evidence += f" The logits are not the cause: {timeline.soundness()}."
    key = "unknown/unwatched" if timeline.is_blind else "unknown"
    return Origin(key, finding.step, finding.evidence.get("where"), evidence)
