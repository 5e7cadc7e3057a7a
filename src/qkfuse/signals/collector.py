"""Brings all that the signals measured to the host, in one collective and one wait."""

from collections.abc import Iterator, Sequence
from typing import get_args

import torch
from torch import Tensor

from qkfuse.distributed.ranks import Ranks
from qkfuse.errors import InputError, unknown_name
from qkfuse.signals.numbers import Number, are_floats, flat, packed
from qkfuse.signals.signal import Measurement, Reading, Reduction, Report, Signal, Step

_REDUCTIONS = get_args(Reduction)


class NumberSignal(Signal):
    """A signal that sends a few single numbers on every step. In one process on the CPU that takes no op."""

    by_rank: dict[str, Sequence[float]]
    """The latest step's `numbers`, as each rank sent them. It is set before `report`."""

    def numbers(self) -> dict[str, Number]:
        raise NotImplementedError


def collect(
    signals: Sequence[Signal], step: Step, ranks: Ranks, device: torch.device, *, of_update: bool = False
) -> Report:
    """Every rank gets the same report."""
    with torch.no_grad():
        measured = [
            [_checked(each, x) for x in (each.measure_update if of_update else each.measure)(step)]
            for each in signals
        ]
        sent = {} if of_update else {x: x.numbers() for x in signals if isinstance(x, NumberSignal)}
        numbers = [number for each in sent.values() for number in each.values()]
        columns, gathered = _gathered(numbers, [x.values for each in measured for x in each], ranks, device)
        for sender, names in sent.items():
            sender.by_rank = dict(zip(names, columns, strict=False))
        report = Report()
        for signal, measurements in zip(signals, measured, strict=True):
            if of_update and not measurements:
                continue
            readings = {
                name: Reading(next(gathered).view(ranks.count, *values.shape), reduction, paths)
                for name, values, reduction, paths in measurements
            }
            taken = dict(report.scalars)
            signal.report(step, readings, report)
            if clash := [name for name, value in taken.items() if report.scalars[name] is not value]:
                raise InputError(f"{type(signal).__name__} gives {clash[0]!r}, which is taken: rename it.")
    return report


def _gathered(
    numbers: list[Number], tensors: list[Tensor], ranks: Ranks, device: torch.device
) -> tuple[Iterator[Sequence[float]], Iterator[Tensor]]:
    """Each number by rank, and each tensor as [ranks, entries]."""
    if ranks.count == 1 and not tensors and are_floats(numbers):
        return zip(numbers, strict=True), iter(())  # type: ignore[return-value]
    pieces = [packed(numbers, device)] if numbers else []
    pieces += [flat(tensor, device) for tensor in tensors]
    gathered = iter(ranks.gather(torch.cat(pieces)).split([len(piece) for piece in pieces], 1))
    return iter(next(gathered).T.tolist() if numbers else ()), gathered


def _checked(signal: Signal, measurement: Measurement) -> Measurement:
    name, values, reduction, paths = measurement
    if reduction not in _REDUCTIONS:
        raise unknown_name("reduction", reduction, _REDUCTIONS)
    if not isinstance(values, Tensor):
        raise InputError(f"The values of {name!r} must be a tensor, not {values!r}.")
    reported_as_it_is = type(signal).report is Signal.report
    if reported_as_it_is and values.shape != (len(paths),) and (paths or values.numel() != 1):
        raise InputError(f"{name!r} needs one value, or one for each of its paths, not {list(values.shape)}.")
    return measurement
