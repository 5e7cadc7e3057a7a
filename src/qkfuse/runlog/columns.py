"""What a column of another tool's log holds, judged by its name: one rule for every format."""

import re
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Names the columns to use, where the reader's own choice is wrong or it cannot choose."""

    step: str | None = None
    loss: str | None = None
    val_loss: str | None = None
    grad_norm: str | None = None
    lr: str | None = None
    max_logit: str | None = None
    log_z: str | None = None

    def given(self) -> dict[str, str]:
        return {role: name for role, name in asdict(self).items() if name is not None}


class Role(NamedTuple):
    name: str
    rank: int
    """Among columns with the same role, the lowest rank is the most likely."""


VALIDATION = r"(?:val|valid|validat\w+|eval|evaluat\w+|dev|test|testing|heldout|holdout)"
TRAINING = r"(?:train|training|trainer|tr)"
POLICY_LOSS = r"\b(?:(?:pg|policy|policy gradient|actor|ppo|grpo) loss|loss policy)\b"

_STEP = r"(?:step|iter|iteration|itr)"
_PLAIN = rf"(?:{TRAINING}|lm|total|step|batch|global|reduced|metrics?|value|losses|current|main|iter|epoch)"
_AVERAGED = rf"(?:{_PLAIN}|avg|average|mean|running|smooth|smoothed|ema)"
_CROSS_ENTROPY = r"(?:ce|nll|xent|cross entropy|crossentropy)"
_LOSS = rf"(?:loss|losses|{_CROSS_ENTROPY})"
_RL = rf"(?:{TRAINING}|actor|critic|policy|objective|rollout|charts|env|ppo|mean|avg)"
_NOT_A_READING = r"best|min|std|var|weight|coef|vs|warmup|initial|init|clip|clipped|clipping|per|time|sec|ms"

# The first pattern that matches the whole name, as lower-case words, decides.
_PATTERNS: list[tuple[str, Role | None]] = [
    (r"(?:.* )?(?:loss|grad) scale", Role("loss_scale", 0)),
    (r"(?:number of )?skipped(?: iterations)?", Role("skipped", 0)),
    (r"(?:number of )?nan iterations", Role("nan_iterations", 0)),
    (r".*\bgrad ?norm (?:pre|before) clip\w*|.*\b(?:pre ?clip|unclipped) grad ?norm", Role("grad_norm", 0)),
    (r"global step max steps", Role("step", 0)),
    (rf".*\b(?:{_NOT_A_READING})\b.*", None),
    (r"(?:.* )?max (?:(?:attn|attention|qk) logits?|logits?)", Role("max_logit", 0)),
    (r"(?:.* )?(?:attn|attention|qk) logits? max", Role("max_logit", 0)),
    (r".*\b(?:max|scale|fn)\b.*", None),
    (r"(?:.* )?(?:log ?z|logsumexp)(?: mean)?", Role("log_z", 0)),
    (rf"(?:{TRAINING} )?(?:global {_STEP}|num updates|optimizer step)", Role("step", 0)),
    (rf"(?:{TRAINING} |.* at )?step|(?:(?:current|cur|completed|global) )?steps?", Role("step", 1)),
    (rf"(?:{TRAINING} |.* at )?{_STEP}|iters|it|s", Role("step", 2)),
    (r"tel", Role("val_loss", 0)),  # llm.c
    (r"trl", Role("loss", 0)),
    (rf"(?=.*\b{_LOSS}\b)(?=.*\b(?:test|testing)\b).*", Role("val_loss", 2)),
    (rf"(?=.*\bloss\b)(?=.*\b{VALIDATION}\b)(?:(?:{_AVERAGED}|{VALIDATION}|loss) ?)+", Role("val_loss", 0)),
    (rf"(?=.*\b{_LOSS}\b)(?=.*\b{VALIDATION}\b)(?!.*\bppl\b).*|{VALIDATION} ?loss", Role("val_loss", 1)),
    (rf"(?:{_PLAIN} |loss )*(?:loss|losses|trainloss)(?: {_PLAIN})*", Role("loss", 0)),
    (rf"(?:{_AVERAGED} |loss )*loss(?: {_AVERAGED})*", Role("loss", 1)),
    (rf"(?:{_AVERAGED} |loss )*{_CROSS_ENTROPY}(?: ?loss)?(?: {_AVERAGED})*", Role("loss", 2)),
    (rf"(?:\w+ )*?{POLICY_LOSS}(?: {_AVERAGED})*", Role("loss", 2)),
    (r"(?:\w+ )*(?:aux|auxiliary|balancing|router|reg) (?:z )?loss", Role("aux_loss", 0)),
    (
        rf"(?:{_RL} )*(?:rewards?|critic score|objective scores|ep rew|episodic return)(?: {_RL})*",
        Role("reward", 0),
    ),
    (rf"(?:{_RL} )*entropy(?: {_RL})*", Role("entropy", 0)),
    (rf"(?:{_RL} )*(?:response|completions?)(?: mean)? len(?:gth)?(?: {_RL})*", Role("length", 0)),
    (rf"(?:{_RL} )*kl(?: {_RL})*", Role("kl", 0)),
    (r".*\b(?:z|aux|balancing|router|kl|reg|ppl)\b.*", None),
    (r".*\bloss\b.*", Role("loss", 3)),
    (r"(?:\w+ )?(?:total |global )?(?:grad|gradient|g) ?norm(?: total)?|norm|gn", Role("grad_norm", 0)),
    (r".*\bgrad(?:ient)?s? (?:2 0 |l2 )?norm(?: total| global)?", Role("grad_norm", 1)),
    (r"(?:.* )?l2 norm grad global|grad", Role("grad_norm", 2)),
    (r"(?:\w+ )?(?:lr|learning ?rate)", Role("lr", 0)),
    (r".*\b(?:lr|learning rate)\b.*", Role("lr", 1)),
    (rf"(?:.* )?{_STEP}|updates?|batch|batch idx|progress", Role("step", 3)),
    (r"(?:.* )?epoch", Role("epoch", 0)),
]
ROLES = tuple(dict.fromkeys([*vars(Columns()), *(role.name for _, role in _PATTERNS if role)]))
_COMPILED = [(re.compile(pattern), role) for pattern, role in _PATTERNS]
_LONGEST_NAME = 200


@lru_cache(maxsize=4096)
def words(name: str) -> str:
    """`Train/gradNorm` and `train_grad_norm` are both `train grad norm`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).lower()))


def split_run(name: str) -> tuple[str, str]:
    """A W&B chart export calls its columns `run - metric`. The run is empty for other names."""
    run, _, metric = name.rpartition(" - ")
    return run, metric


@lru_cache(maxsize=4096)
def role_of(name: str) -> Role | None:
    if name == "_step":  # W&B counts its own logging calls
        return Role("step", 4)
    if len(name) > _LONGEST_NAME:
        return None
    metric = words(split_run(name)[1])
    return next((role for pattern, role in _COMPILED if pattern.fullmatch(metric)), None)
