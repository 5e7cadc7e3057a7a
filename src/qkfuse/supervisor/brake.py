"""Lowers the learning rates for the optimizers' steps alone, so that the user's schedulers see no change."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from qkfuse.engines import Engine

_JUMP = 3.0
_FIRST_STEPS = 4  # a warm-up begins with large ratios


class Brake:
    """Each list has an entry for each parameter group."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.ceilings: list[float] = []
        self.peaks: list[float] = []
        """The highest learning rate so far. One factor takes it to the ceiling, and keeps the shape."""
        self.steady: list[float] = []
        """The latest learning rate that was not part of a jump."""
        self.jumped_at: int | None = None
        self.negative_at: int | None = None
        self.ignores_jumps = False
        self.factors: list[float] = []
        self._set_aside: list[tuple[dict[str, Any], Any]] = []
        self._stepping: Optimizer | None = None
        self._hooks = [each.register_step_pre_hook(self._lower) for each in engine.optimizers]
        self._hooks += [each.register_step_post_hook(self.put_back) for each in engine.optimizers]

    def _follow(self, step: int) -> None:
        rates = [float(group.get("lr") or 0) for group in self.engine.groups()]
        new = len(rates) - len(self.peaks)
        self.ceilings += [math.inf] * new
        self.peaks += [0.0] * new
        self.steady += [0.0] * new
        self.factors = []
        for index, rate in enumerate(rates):
            wanted = rate
            if rate < 0:  # a decay has run past its end, and each step would now climb the loss
                wanted, self.negative_at = 0.0, self.negative_at or step
            elif step > _FIRST_STEPS and rate > _JUMP * self.steady[index] > 0:
                self.jumped_at = step
                wanted = self.steady[index] if self.ignores_jumps else rate
            else:
                self.steady[index], self.peaks[index] = rate, max(self.peaks[index], rate)
            share = min(self.ceilings[index] / self.peaks[index], 1.0) if self.peaks[index] else 1.0
            self.factors.append(abs(share * wanted / rate) if rate else 1.0)

    @contextmanager
    def following(self, step: int) -> Iterator[None]:
        """Inside it the user's learning rates are in place, also if the optimizer's `step` has begun."""
        stepping = self._stepping
        self.put_back()
        self._follow(step)
        try:
            yield
        finally:
            if stepping is not None:
                self._lower(stepping)

    def in_force(self, scalars: Mapping[str, float]) -> dict[str, float]:
        """What to record in place of the learning rates among `scalars`."""
        factors = {f"lr/{index}" if index else "lr": x for index, x in enumerate(self.factors) if x != 1}
        lowered = {name: scalars[name] * factor for name, factor in factors.items() if name in scalars}
        return {**lowered, "lr_factor": min(factors.values())} if factors else {}

    def cut(self, divisor: float) -> None:
        pairs = zip(self.ceilings, self.peaks, strict=True)
        self.ceilings = [min(ceiling, peak) / divisor if peak else ceiling for ceiling, peak in pairs]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _lower(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepping = optimizer
        own = {id(group) for group in optimizer.param_groups}
        for group, factor in zip(self.engine.groups(), self.factors, strict=False):
            # A subclass's step may call its base's.
            lowered = any(group is each for each, _ in self._set_aside)
            if factor != 1 and id(group) in own and not lowered:
                self._set_aside.append((group, group["lr"]))
                group["lr"] = group["lr"] * factor

    def put_back(self, *_: Any) -> None:
        self._stepping = None
        while self._set_aside:
            group, group["lr"] = self._set_aside.pop()

    def state_dict(self) -> dict[str, Any]:
        ceilings = [None if ceiling == math.inf else ceiling for ceiling in self.ceilings]
        lists = {"ceilings": ceilings, "peaks": list(self.peaks), "steady": list(self.steady)}
        return {**lists, "ignores_jumps": self.ignores_jumps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.ceilings = [math.inf if ceiling is None else ceiling for ceiling in state["ceilings"]]
        self.peaks, self.steady = list(state["peaks"]), list(state["steady"])
        self.ignores_jumps = state["ignores_jumps"]
