"""One fix for each cause. docs/causes.md says how well each one worked."""

from dataclasses import replace
from typing import NamedTuple

from qkfuse.doctor.timeline import Timeline
from qkfuse.fuses import RECIPES, Fuses

RUN_LINE = "qkfuse run train.py"


class Fix(NamedTuple):
    text: str
    fuses: Fuses | None = None
    """The fuses to fit, if it calls for any."""


_FIXES = {
    "learning_rate": (
        "Train with a learning rate 10 times lower, reached by a warm-up, from the start or from a "
        "checkpoint before this."
    ),
    "learning_rate/jump": (
        "Go back to a checkpoint from before that, and mend the schedule. After a resume, load the "
        "scheduler's state with the optimizer's."
    ),
    "learning_rate/rescued": "Give the next run the learning rate that this one ended with.",
    "attention_logits/rescued": "This run goes on under QK-clip. Give the next one QK-norm from the start.",
    "optimizer_state": (
        "Go back to a checkpoint from before this, and load the optimizer's own state with the weights. "
        "If that state is gone, warm the learning rate up again."
    ),
    "optimizer_epsilon": "Start again with the weights in float32, and compute in 16 bits under autocast.",
    "overflow": "Compute in bfloat16, which has float32's range, in place of float16.",
    "overflow/wide": (
        "No dtype in use has a wider range. Find what lets that module's input or weights grow, and bound it."
    ),
    "forward_nan": (
        "Guard the operation that makes the NaN: leave each row of a softmax one entry that is not masked, "
        "and clamp what goes into a log, a root or a division."
    ),
    "backward_nan": (
        "Add a small epsilon inside the root, norm or log whose slope is infinite at 0. A torch.where after "
        "it does not protect the gradient."
    ),
    "bad_weights": (
        "Initialise that tensor, or load it again, and read the loader's list of missing keys. Give a new "
        "token the mean of the trained embedding rows."
    ),
    "bad_data": "Mend or drop those rows of the data. The model needs no change.",
    "no_labels": (
        "Drop the examples in which no label counts. Check the masking, and that the length limit does not "
        "cut off the answer."
    ),
    "auxiliary_loss": "Check that term's inputs, and bound it or lower its weight.",
    "not_learning": (
        "Check that the batches have counted labels, that the loss is not detached from the weights, that "
        "the optimizer holds the weights that train, and that the learning rate is not far too low."
    ),
    "not_learning/learning rate": (
        "Mend the schedule: build it for the run's real number of optimizer steps. First make sure that the "
        "log does not just round the learning rate to 0."
    ),
    "not_learning/unchanged_share": (
        "Keep the weights in float32, and compute in 16 bits under autocast. If they are in float32 already, "
        "raise the learning rate."
    ),
    "policy_collapse": (
        "Go back to a checkpoint from before this, and train with a learning rate 10 times lower. First "
        "check what the reward gives to empty or repeated answers."
    ),
    "unknown/unwatched": (
        f"The cause can't be told from this log. Start your script with `{RUN_LINE}`, which records each "
        "layer and runs the first bad step again."
    ),
    "unknown/evaluation": (
        "Print each evaluation batch's loss and its count of labels, and run the first bad one in float32."
    ),
    "unknown/hardware": (
        "Run the same steps on another device, and with the fused kernels and torch.compile off. If it "
        "happens again at the same step, look at the code that runs outside the model."
    ),
    "unknown": (
        "Go back to a checkpoint from before this, and run the same steps twice with sample_every=1: once "
        "on other data, and once at a third of the learning rate. The run that stays sound names the cause."
    ),
}


def fix_for(key: str, timeline: Timeline) -> Fix:
    """`key` is a cause, or "cause/variant"."""
    is_new_under_adam = not timeline.trained and "adam_rms" in timeline.run.series
    if key == "learning_rate" and is_new_under_adam and timeline.fuses.update_limit is None:
        text = (
            "Start again with the update limit, which lowers the learning rate of each tensor that needs it."
        )
        return Fix(text, replace(timeline.fuses, update_limit=RECIPES["limit"].update_limit))
    if key in _FIXES and key != "unknown":
        return Fix(_FIXES[key])
    key = key.partition("/")[0]
    if key == "attention_logits":
        return _for_attention(timeline)
    if key == "output_logits":
        return _for_output(timeline)
    if key == "unknown" and timeline.logits and not timeline.attention and not timeline.output:
        is_fp16 = timeline.run.header is not None and timeline.run.header.dtype == "float16"
        return Fix(f"A fuse won't help. {_FIXES[key]}{' This run uses fp16: try bf16 too.' * is_fp16}")
    return Fix(_FIXES.get(key, _FIXES["unknown"]))


def with_qk_norm(fuses: Fuses) -> Fuses:
    return replace(fuses, qk_norm=True, qk_clip=None, qk_clip_growth=None)


def _for_attention(timeline: Timeline) -> Fix:
    fuses, first = timeline.fuses, timeline.attention[0] if timeline.attention else None
    if first and first.kind == "collapsed_attention":
        return Fix(
            "It happened before this record began, and a new norm would damage the model as it is. Go back "
            "to an earlier checkpoint with a lower learning rate, or start again with QK-norm."
        )
    if not fuses.qk_norm and timeline.trained:
        return Fix(
            "This model seems already trained, and a new norm or cap would damage it. Go back to a "
            "checkpoint from before this, and lower the learning rate or lengthen the warm-up."
        )
    if not fuses.qk_norm:
        text = "Before you lower the learning rate, add QK-norm, and start again with the same settings."
        if fuses.attention_cap is not None:
            text += " A softcap is a backstop, never the only fuse: the logits under it keep growing."
        return Fix(text, with_qk_norm(fuses))
    strength = timeline.run.series.get("norm_strength")
    if first and strength and strength.values[strength.steps <= first.step][-1:].sum() < 1:
        return Fix(
            "The logits grew while the norm was below full strength. Release it later, or ramp it in sooner."
        )
    if timeline.trained or fuses.attention_cap is not None:
        return Fix("The norm's gains have grown. Lower the learning rate.")
    text = (
        "Some logits are extreme even under QK-norm. Keep it, and add a large softcap as a backstop. "
        "If whole heads have collapsed, its gains have grown: lower the learning rate."
    )
    return Fix(text, replace(fuses, attention_cap=50.0))


def _for_output(timeline: Timeline) -> Fix:
    fuses, trained = timeline.fuses, timeline.trained
    if fuses.center_output and fuses.z_loss_weight:
        return Fix(
            "Centring hides a common shift from z-loss. The shift matters only near the precision's limit. "
            "If the model is new, turn centring off."
        )
    text = "Raise the z-loss weight tenfold" if fuses.z_loss_weight else "Add z-loss to hold log Z near 0"
    text += ", centred, since the model is already trained." if trained else "."
    weight = float(f"{10 * fuses.z_loss_weight or 1e-4:.3g}")
    return Fix(text, replace(fuses, z_loss_weight=weight, center_output=fuses.center_output or trained))
