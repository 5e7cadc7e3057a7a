"""From findings to their causes. Trouble that begins while earlier trouble lasts has that one's cause."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from qkfuse.doctor.findings import GRAVEST_FIRST, VERDICTS, Finding, sentence
from qkfuse.doctor.fixes import fix_for
from qkfuse.doctor.origins import Origin, explain_finding, is_drift, onset
from qkfuse.doctor.timeline import Timeline
from qkfuse.fuses import Fuses

_MOST_SPIKES = 50  # later ones seldom have a new cause
_AFTERSHOCK = 10  # steps
_LEAVE_THE_WEIGHTS_SOUND = ("bad_data", "no_labels")


@dataclass(frozen=True)
class Cause:
    cause: str
    """One of the names in docs/causes.md."""
    step: int
    where: str | None
    """The path of a module or parameter."""
    evidence: str
    fix: str
    fuses: Fuses | None = field(default=None, repr=False)
    """The fuses that the fix calls for."""

    @property
    def title(self) -> str:
        return f"{self.cause}, step {self.step}{f', in {self.where}' if self.where else ''}"

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("cause", "step", "where", "evidence", "fix")}


def find_causes(timeline: Timeline) -> list[Cause]:
    """Each cause once. That of the gravest trouble comes first."""
    troubles = [each for each in timeline.findings if each.kind in VERDICTS and each.kind != "too_short"]
    firsts: dict[str, Origin] = {}
    for _, origins in sorted(_explained(timeline, troubles), key=lambda pair: _rank(*pair)):
        for origin in origins:
            if origin.cause != "unknown" or not firsts:
                firsts.setdefault(origin.cause, origin)
    return [
        Cause(each.cause, each.step, each.where, sentence(each.evidence), *fix_for(each.key, timeline))
        for each in firsts.values()
    ]


def _rank(finding: Finding, origins: list[Origin]) -> tuple[int, bool]:
    return GRAVEST_FIRST.index(VERDICTS[finding.kind]), origins[0].cause == "unknown"


def _explained(timeline: Timeline, troubles: Sequence[Finding]) -> Iterator[tuple[Finding, list[Origin]]]:
    spikes = [finding for finding in troubles if finding.kind == "spike"][:_MOST_SPIKES]
    others = [finding for finding in troubles if finding.kind != "spike"]
    episode: list[Origin] = []
    episode_end = -math.inf
    for finding in sorted([*spikes, *others], key=lambda finding: (onset(finding), is_drift(finding))):
        origins = explain_finding(timeline, finding)
        # A drift may have begun at any step after the sample before it.
        earliest = timeline.sample_before(onset(finding)) + 1 if is_drift(finding) else finding.step
        is_sequel = earliest <= episode_end or (finding.kind == "stopped" and episode)
        if is_sequel and _follows_from(episode[0], origins[0]):
            origins = episode
        if not is_drift(finding):  # `explain_finding` weighs those itself
            episode, episode_end = origins, max(episode_end, _end(finding, origins[0]) + _AFTERSHOCK)
        yield finding, origins


def _follows_from(earlier: Origin, own: Origin) -> bool:
    """Whether the cause of earlier trouble explains this better than its own does."""
    if earlier.cause == "unknown":  # what grew after the trouble began is no cause of it
        return own.cause == "unknown" or (own.cause.endswith("_logits") and own.step >= earlier.step)
    return own.cause == "unknown" or earlier.cause not in _LEAVE_THE_WEIGHTS_SOUND


def _end(finding: Finding, origin: Origin) -> float:
    """Until when the trouble may lead to more."""
    is_over = finding.kind in ("non_finite", "rescued") or "rolled_back_to" in finding.evidence
    if is_over or origin.cause in _LEAVE_THE_WEIGHTS_SOUND:
        return finding.step
    return finding.evidence.get("recovery") or math.inf
