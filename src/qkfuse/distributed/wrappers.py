"""The wrappers that compile, FSDP1, Fabric and activation checkpointing put round a module, and our own."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_forward_module|_qkfuse_stage_\d+)\."
)


def plain_name(name: str) -> str:
    """A parameter's name without those wrappers."""
    return _WRAPPERS.sub("", name)


def unwrapped(module: nn.Module) -> nn.Module:
    """Without FSDP1's wrapper, whose `forward` takes any arguments."""
    return next(module.children()) if type(module).__name__ == "FullyShardedDataParallel" else module


@contextmanager
def replaced(owner: object, **values: object) -> Iterator[None]:
    """Sets attributes on one object for a while."""
    own = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(own)
