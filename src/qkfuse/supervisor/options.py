"""The options that every loop takes, with their defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, get_args

import torch

from qkfuse.errors import InputError, check_count, check_number, unknown_name
from qkfuse.fuses import Fuses
from qkfuse.rules.precision import logit_limit
from qkfuse.rules.spikes import OnSpike
from qkfuse.signals import Signal


@dataclass(frozen=True, kw_only=True)
class Options:
    recipe: str | Fuses = "none"
    """Fuses that act only on the optimizer, such as "limit", and so need no `install`."""
    on_spike: OnSpike = "record"
    """A step that is not finite is always skipped."""
    max_skips: int = 25
    """The run stops at this many skipped steps in a row."""
    max_rollbacks: int = 10
    """The run stops when it needs more than this."""
    snapshot_every: int | None = None
    """The steps between copies of the state: by default 100, and for a rescue from 10 up to 100."""
    snapshot_memory: float = 8.0
    """The GiB of host memory that a rank's snapshots may take. Those past it go to the disk."""
    sample_every: int | None = None
    """How often the heads are measured while nothing drifts: by default at 10, 25, 50 and each 100th step.
    A run's first two steps and its last are always measured."""
    log: Any = None
    """A function of (step, scalars), a TensorBoard `SummaryWriter`, or a list of them."""
    signals: Sequence[Signal] = ()
    """Measurements of your own."""
    dtype: torch.dtype | str | None = None
    """What the model computes in. By default, what its attention is seen to run in."""
    metadata: Mapping[str, Any] | None = None
    """JSON values for the record's header."""
    group: "torch.distributed.ProcessGroup | None" = None
    """The ranks that train this model, all by default."""

    def __post_init__(self) -> None:
        for fuse in Fuses.of(self.recipe).active():
            if fuse.side != "model":
                raise InputError(f"recipe= cannot fit {fuse.label}: use qkfuse.install(model, recipe) first.")
        if self.on_spike not in get_args(OnSpike):
            raise unknown_name("on_spike", str(self.on_spike), get_args(OnSpike))
        check_count("max_skips", self.max_skips)
        check_count("max_rollbacks", self.max_rollbacks, least=0)
        check_number("snapshot_memory", self.snapshot_memory, zero_ok=True)
        for name in ("snapshot_every", "sample_every"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.dtype is not None:
            logit_limit(dtype_name(self.dtype))
        if not all(callable(sink) or hasattr(sink, "add_scalar") for sink in as_list(self.log)):
            raise InputError(
                f"log must be a function of (step, scalars) or a SummaryWriter, not {self.log!r}."
            )
        if not all(isinstance(signal, Signal) for signal in as_list(self.signals)):
            raise InputError(
                f"signals must be a list of qkfuse.signals.Signal objects, not {self.signals!r}."
            )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        for name in values.keys() - known:
            raise unknown_name("option", name, known)
        return cls(**values)


def as_list(one_or_several: Any) -> list[Any]:
    if one_or_several is None:
        return []
    return list(one_or_several) if isinstance(one_or_several, list | tuple) else [one_or_several]


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")
