"""Many scripts stop by themselves at a loss that is not finite. The verdict needs that step."""

import gc

import torch
from torch import Tensor

from qkfuse.integrations.script.gradients import has_finite_gradients
from qkfuse.integrations.script.loop import Loop
from qkfuse.integrations.script.session import Session
from qkfuse.signals.tensors import named_tensors


def record_if_broken(session: Session, loop: Loop) -> None:
    """For a step whose update the script never reached. No other rank may be needed."""
    if loop.stepped is not None or loop.watch.ranks.count > 1:
        return
    trails = session.trails_of(loop)
    if not all(has_finite_gradients(optimizer, loop.watch.ranks.device) for optimizer, _ in trails):
        session.before_update(trails[0][0])
    elif (loss := _broken_loss(loop)) is not None:
        loop.watch.before_backward(loss)
        loop.watch.add_loss(loss)
        loop.watch.judge()
        if session.host is not None:
            session.host.began(loop.watch)


def _broken_loss(loop: Loop) -> Tensor | None:
    """Of a forward pass that had no backward pass, if it is not finite."""
    calls = loop.watch.subject.calls
    last = calls.of_step[-1] if calls.of_step else None
    if last is None or last.micro_batch != calls.micro_batch or not last.training:
        return None
    # The script's variables, or its traceback, may still hold the loss.
    held = [x for x in gc.get_objects() if type(x) is Tensor and x.grad_fn is not None and not x.ndim]
    for loss in (*held, *last.losses.values()):
        if not loss.isfinite():
            return loss
    if held or last.losses:
        return None
    with calls.replaying(), torch.no_grad():
        broken = any(output.isnan().any() for _, output in named_tensors(last.run()))
    return torch.tensor(torch.nan, device=last.device) if broken else None
