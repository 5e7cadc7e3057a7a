"""Agreement between ranks. With no process group, there is one rank and nothing is sent."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from qkfuse.errors import QkfuseError

T = TypeVar("T")


class Ranks:
    def __init__(self, group: "dist.ProcessGroup | None" = None, device: torch.device | None = None) -> None:
        self.group, self.device = group, device or torch.device("cpu")
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(group), dist.get_world_size(group)) if joined else (0, 1)
        self.leads = self.rank == 0

    @classmethod
    def alone(cls, device: torch.device) -> "Ranks":
        """This rank, as if there were no other."""
        ranks = cls(None, device)
        ranks.rank, ranks.count, ranks.leads = 0, 1, True
        return ranks

    def gather(self, values: Tensor) -> Tensor:
        """[n] -> [ranks, n] on the host. Every rank then works from the same numbers, so they agree."""
        if self.count > 1:
            joined = values.new_empty(self.count, len(values))
            dist.all_gather(list(joined), values, self.group)
            values = joined
        return values.cpu().view(self.count, -1).to(torch.float64)

    def gather_objects(self, value: T) -> list[T]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        with self._on_device():
            dist.all_gather_object(values, value, self.group)
        return values

    def joined(self, values: Mapping[str, T]) -> dict[str, T]:
        """Every rank's entries."""
        return {key: value for each in self.gather_objects(values) for key, value in each.items()}

    def broadcast(self, values: Tensor, source: int) -> None:
        """In place, with no wait for the device."""
        if self.count > 1:
            dist.broadcast(values, group=self.group, group_src=source)

    def broadcast_object(self, value: T, source: int) -> T:
        values = [value]
        if self.count > 1:
            with self._on_device():
                dist.broadcast_object_list(values, group=self.group, group_src=source)
        return values[0]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. An error on one is raised on all, so that none is left waiting."""
        if self.count == 1:
            return [work()]
        outcome: T | QkfuseError
        try:
            outcome = work()
        except QkfuseError as error:
            outcome = error
        results = []
        for result in self.gather_objects(outcome):
            if isinstance(result, QkfuseError):
                raise result
            results.append(result)
        return results

    def leader(self, work: Callable[[], T]) -> T:
        """The first rank does `work`, and all get its result or its error."""
        results: list[Any] = self.each(lambda: work() if self.leads else None)
        return results[0]

    def _on_device(self) -> AbstractContextManager[object]:
        """NCCL sends objects through the current device, which a script need not have set to the model's."""
        index = self.device.index
        return nullcontext() if index is None else torch.accelerator.device_index(index)
