"""Finds the model that some optimizers train."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from qkfuse.distributed.gradients import parameters_of


def ids(weights: Iterable[Tensor]) -> set[int]:
    return set(map(id, weights))


def trained_by(optimizers: Sequence[Optimizer]) -> set[int]:
    return ids(parameters_of(optimizers))


def model_of(optimizers: Sequence[Optimizer], modules: Iterable[nn.Module], others: set[int]) -> nn.Module:
    """The largest of `modules` that holds the optimizers' weights, and as few of `others` as can be.

    If none holds them all, it is a container of those that do so together.
    """
    wanted = trained_by(optimizers)
    holders = [(module, held) for module in modules if (held := ids(module.parameters())) & wanted]
    wanted &= set().union(*(held for _, held in holders))  # a weight may be in no module
    others = others - wanted
    parts = nn.ModuleDict()
    while wanted:
        most = max(len(held & wanted) for _, held in holders)
        module, held = min(
            (holder for holder in holders if len(holder[1] & wanted) == most),
            key=lambda holder: (len(holder[1] & others), -len(list(holder[0].modules()))),
        )
        name = type(module).__name__
        parts[f"{name}_{len(parts)}" if name in parts else name] = module
        wanted -= held
    if not parts:
        return nn.ParameterList(p for p in parameters_of(optimizers) if isinstance(p, nn.Parameter))
    return parts if len(parts) > 1 else next(iter(parts.values()))


def without_overlap(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Leaves out each one that shares a weight with one before it."""
    chosen: list[Optimizer] = []
    for optimizer in optimizers:
        if not trained_by([optimizer]) & trained_by(chosen):
            chosen.append(optimizer)
    return chosen


def plain_model(model: nn.Module) -> nn.Module:
    """On one device, `nn.DataParallel` only calls the model."""
    return model.module if isinstance(model, nn.DataParallel) and len(model.device_ids) <= 1 else model
