"""`Finding`, the verdict that each kind gives, and how findings write their numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["healthy", "spikes", "silent_divergence", "diverged", "stalled", "inconclusive"]

VERDICTS: dict[str, Verdict] = {  # the first kind that a run has decides
    "divergence": "diverged",
    "rising_loss": "diverged",
    "policy_collapse": "stalled",
    "no_labels": "stalled",
    "not_learning": "stalled",
    "spike": "spikes",
    "non_finite": "spikes",
    "stopped": "spikes",
    "rescued": "spikes",
    "silent_divergence": "silent_divergence",
    "collapsed_attention": "silent_divergence",
    "log_z_drift": "silent_divergence",
    "saturated_cap": "silent_divergence",
    "gradient_growth": "silent_divergence",
    "too_short": "inconclusive",
}
GRAVEST_FIRST = [*VERDICTS.values(), "healthy"]
HARMLESS = ("hard_batch", "overflow", "empty_batches", "warm_restart", "new_level")
UNSTABLE = ("spike", "divergence", "non_finite", "stopped", "rising_loss", "gradient_growth")
"""The kinds that show in the loss or the gradient norm."""


@dataclass(frozen=True)
class Finding:
    kind: str
    step: int
    message: str
    evidence: Mapping[str, Any] = field(default_factory=dict)
    """The figures behind the message. docs/diagnosing.md lists them for each kind."""

    def to_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, "step": self.step, "message": self.message, **self.evidence}


def figure(value: float) -> str:
    """Three digits or more, with no exponent for the sizes that losses and logits have."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:#.3g}".rstrip(".")


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"


def sentence(text: str) -> str:
    """With a full stop, and a capital unless it begins with a name from the user's code."""
    first = text.split(" ", 1)[0]
    return f"{text[0].upper() + text[1:] if first.isalpha() else text}{'' if text.endswith('.') else '.'}"
