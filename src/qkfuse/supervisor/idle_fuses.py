"""Refuses a step in which a fuse or the monitor would do nothing, in silence."""

from collections.abc import Sequence

from qkfuse.errors import RunError
from qkfuse.signals import Step, Subject
from qkfuse.supervisor.subject import fused_modules


def check_same_fuses(subject: Subject) -> None:
    if set(fused_modules(subject.engine).values()) != subject.devices.keys():
        raise RunError(
            "The model's fuses changed after its supervisor was built. "
            "Call qkfuse.install first, then build the optimizer and the supervisor."
        )


def trains_in_eval(subject: Subject, step: Step) -> bool:
    """Whether the backward pass that has just run was of a model in evaluation mode."""
    first = next(iter(subject.devices), None)
    if first is not None and getattr(first.probe, "switch", None) is not subject.switch:
        raise RunError("This supervisor was closed, or a newer one has taken over its model.")
    in_eval = first is not None and not any(module.training for module in subject.devices)
    if in_eval and step.wanted:
        raise RunError("QK-clip and a strength anneal do not run in evaluation mode: call model.train().")
    return in_eval


def check_z_loss(subject: Subject, head_calls_by_rank: Sequence[float]) -> None:
    heads = subject.losses.values()
    computed = all(head_calls_by_rank) and any(head.training for head in heads)
    if not computed and any(head.fuses.z_loss_weight for head in heads):
        raise RunError(
            "Z-loss is set, but this step computed none. Call model.train() and pass the labels to the "
            "model, or leave z-loss out of the fuses if the loss is computed outside it."
        )
