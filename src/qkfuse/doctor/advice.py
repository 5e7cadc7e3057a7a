"""The advice: each cause's fix, any remark on the set-up, and the lines to run next."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from qkfuse.doctor.causes import Cause
from qkfuse.doctor.findings import UNSTABLE
from qkfuse.doctor.fixes import RUN_LINE, with_qk_norm
from qkfuse.doctor.sound_rises import is_one_step_up
from qkfuse.doctor.timeline import Timeline
from qkfuse.fuses import RECIPES, Anneal, Fuses
from qkfuse.rules.incidents import FIRST_UPDATES

_EARLY_STEPS = 2000
_REMARKS = {
    "anneal_overlaps_decay": (
        "The anneal falls in the same steps as the learning-rate decay, which hides which of them caused "
        "a change. To tell them apart, end its window before the decay begins."
    ),
    "precision_limit": "Logits this large are rounded coarsely. Compute that layer in float32.",
    "too_short": "Train for longer, or log more often, and ask again.",
}


@dataclass(frozen=True)
class Advice:
    text: str
    evidence: str
    code: str = ""
    """Python to run next, if this piece calls for any."""

    def __str__(self) -> str:
        return f"{self.text} Evidence: {self.evidence}"


def advise(timeline: Timeline, causes: Sequence[Cause]) -> tuple[list[Advice], str]:
    """The advice, and the code or command to run next."""
    is_blind = timeline.is_blind
    advice = list(_try_qk_norm(timeline, causes)) if is_blind else []
    fuses = timeline.fuses
    for cause in causes:
        if cause.fuses is not None:  # each line holds the fuses of those before it
            changes = {k: v for k, v in vars(cause.fuses).items() if v != getattr(timeline.fuses, k)}
            fuses = replace(fuses, **changes)
        advice.append(Advice(cause.fix, cause.evidence, "" if cause.fuses is None else _install(fuses)))
    advice += _remarks(timeline, causes)
    line = next((piece.code for piece in reversed(advice) if piece.code), None)
    lines = [f"{RUN_LINE}  # in place of python train.py"] if is_blind and _is_open(causes) else []
    script = timeline.run.header.metadata.get("script") if timeline.run.header else None
    # `run` takes only fuses that leave the script's checkpoints stock.
    if line and script and not fuses.lasting().active() and (recipe := _recipe_name(fuses)):
        lines += [f"qkfuse run --recipe {recipe} {_command(str(script))}  # with the same arguments"]
    elif line:
        lines += ["# In the script, before the optimizer is built:", "import qkfuse", line]
        lines.append("# Given a batch of your data, install refuses a fuse that would harm the model.")
        if script:
            lines.append(f"# Then, with the same arguments: qkfuse run {_command(str(script))}")
        elif not is_blind:
            lines.append(_watch(timeline))
    return advice, "\n".join(lines) or f"qkfuse report {shlex.quote(timeline.run.source)} -o report.html"


def _is_open(causes: Sequence[Cause]) -> bool:
    """Whether a run record would tell more than this log did."""
    return not causes or causes[0].cause in ("unknown", "backward_nan", "not_learning")


def _command(script: str) -> str:
    return shlex.join(script.split(" ", 1) if script.startswith("-m ") else [script])


def _recipe_name(fuses: Fuses) -> str | None:
    return next((name for name, recipe in RECIPES.items() if recipe == fuses), None)


def _install(fuses: Fuses) -> str:
    """No log shows which weights the line will meet, so it always has `install` measure the harm."""
    name = _recipe_name(fuses)
    argument = f'"{name}"' if name else f"qkfuse.{fuses!r}".replace("Anneal(", "qkfuse.Anneal(")
    return f"qkfuse.install(model, {argument}, sample=batch)"


def _watch(timeline: Timeline) -> str:
    run = timeline.run
    if run.format == "Trainer state" or (run.header and run.header.metadata.get("loop") == "Trainer"):
        return "qkfuse.hf.supervise(trainer)  # before trainer.train(), if you do not have it yet"
    steps = (run.header.total_steps if run.header else None) or timeline.last_step
    return f'qkfuse.watch(model, optimizer, total_steps={steps}, run_dir="runs/next")  # or your Supervisor'


def _try_qk_norm(timeline: Timeline, causes: Sequence[Cause]) -> Iterator[Advice]:
    """With no attention statistics, q·k can only be the likeliest cause that is left."""
    unstable = [finding for finding in timeline.findings if finding.kind in UNSTABLE]
    if not unstable or causes[0].cause != "unknown" or timeline.fuses.qk_norm:
        return
    first = unstable[0]
    if first.step <= FIRST_UPDATES or first.evidence.get("series") == "validation loss":
        return
    if is_one_step_up(timeline, first):
        text = "First check whether the data changed there. If it did, the run is sound: ignore the rest."
        yield Advice(text, "the loss steps up at once, and does not overshoot.")
    if timeline.trained:
        text = (
            "If this model was already trained, as its first loss suggests, a new norm would damage it. "
            "Try a lower learning rate, from a checkpoint before this."
        )
        yield Advice(text, first.message)
    elif any("baseline" in finding.evidence for finding in unstable):  # the loss or the gradient rose
        text = (
            "If this is a transformer with no QK-norm, trained from scratch, q·k is the likeliest cause "
            "left: before you lower the learning rate, add QK-norm and run it again. Otherwise, don't."
        )
        yield Advice(text, first.message, _install(with_qk_norm(timeline.fuses)))


def _remarks(timeline: Timeline, causes: Sequence[Cause]) -> Iterator[Advice]:
    fuses, findings = timeline.fuses, timeline.findings
    if all(finding.kind == "anneal_overlaps_decay" for finding in findings):
        text = "The fuses hold: change nothing." if fuses != Fuses() else "No fuse is needed yet."
        early = f": trouble often shows within the first {_EARLY_STEPS:,} steps"
        text += f" Keep watching{early if timeline.last_step < _EARLY_STEPS else ''}."
        sound = f"; {timeline.soundness()}" if timeline.logits else ""
        yield Advice(text, f"no spike up to step {timeline.last_step}{sound}.")
    is_fixed = fuses.qk_norm and fuses.norm_strength == 1 and not isinstance(fuses.scale_factor, Anneal)
    if is_fixed and not findings and not timeline.trained:
        text = (
            "If it ends worse than a run without QK-norm, try a higher learning rate, and then the anneal "
            "recipe. If the architecture must stay as it is, use release, which leaves a model with no norm."
        )
        yield Advice(text, "the run is stable under fixed QK-norm.")
    for kind, text in _REMARKS.items():
        if finding := next((finding for finding in findings if finding.kind == kind), None):
            yield Advice(text, finding.message)
    lost = timeline.lost_moments(0, timeline.last_step)
    if lost and all(cause.cause != "optimizer_state" for cause in causes):
        text = "If the optimizer was not meant to start again, load its state when you resume."
        yield Advice(text, f"{lost.text}.")
    if timeline.is_blind and not causes:
        text = (
            "A silent divergence, in which the loss still falls, can't be ruled out from this log. "
            f"`{RUN_LINE}` records what would show it."
        )
        yield Advice(text, "it has no attention statistics.")
