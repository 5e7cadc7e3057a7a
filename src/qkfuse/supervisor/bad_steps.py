"""Words the alarm of a step that went wrong: its rank, any broken weight, and the post-mortem's cause."""

import math

import torch

from qkfuse.engines import Engine
from qkfuse.rules.incidents import explain
from qkfuse.signals.gradients import GradientSignal
from qkfuse.signals.labels import MicroBatch
from qkfuse.signals.loss import LossSignal
from qkfuse.supervisor.guard import Ruling
from qkfuse.supervisor.incidents import Incidents
from qkfuse.supervisor.recorder import Alarm


class BadSteps:
    """Every rank calls each method."""

    def __init__(
        self, engine: Engine, loss: LossSignal, gradients: GradientSignal, incidents: Incidents
    ) -> None:
        self.engine, self.loss, self.gradients, self.incidents = engine, loss, gradients, incidents
        self.broken_weight: str | None = None
        self.latest_cause = ""
        self.updated = False
        """Whether any update was made since the weights were loaded."""

    def where(self, loss: float) -> str:
        rank = self._worst_rank(loss)
        where = " (on every rank)" if rank is None else f" (rank {rank})"
        if self.engine.is_pipeline:
            where = "" if rank is None or self.engine.replicas.count == 1 else f" (replica {rank})"
        if not math.isfinite(loss) or self.gradients.broken_ranks():
            self.broken_weight = self.engine.broken_weight()
        return (
            f"{where}, since the weights are not finite: {self.broken_weight}"
            if self.broken_weight
            else where
        )

    def alarm(self, step: int, loss: float, ruling: Ruling, batches: list[MicroBatch]) -> Alarm:
        assert ruling.alarm is not None
        message, rank = ruling.alarm, self._worst_rank(loss)
        data: dict[str, object] = {"action": ruling.action, "rank": rank}
        if ruling.first_of_its_kind and self.incidents.is_due(ruling.judgement, step):
            facts = self.incidents.examine(ruling.judgement, batches, rank)
            facts |= {"broken_weight": self.broken_weight, "updated": self.updated}
            facts["epsilon_vanishes"] = self._epsilon_vanishes()
            cause, where, evidence = explain(facts)
            data |= {"cause": cause, "where": where, "evidence": evidence, "incident": facts}
            self.latest_cause = "" if cause == "unknown" else f". The cause is {cause}: {evidence}"
            message += self.latest_cause
        if ruling.action == "stop" and "cause" not in data and self.latest_cause:
            message += self.latest_cause
        kind = ruling.judgement if ruling.judgement in ("spike", "non_finite") else "rising_loss"
        return Alarm("stop" if ruling.action == "stop" else kind, message, data)

    def check_update(self) -> list[Alarm]:
        """A weight that no batch reads can be NaN under a finite loss."""
        known, self.broken_weight = self.broken_weight, self.engine.broken_weight()
        if known or not self.broken_weight:
            return []
        message = (
            f"the weights are not finite after this update, though its gradient was: {self.broken_weight}. "
            "Check the optimizer's epsilon and learning rate against the weights' dtype"
        )
        data = {"where": self.broken_weight, "epsilon_vanishes": self._epsilon_vanishes()}
        return [Alarm("non_finite_weights", message, data)]

    def _worst_rank(self, loss: float) -> int | None:
        """The rank with the highest loss, or with the gradient that is not finite. None if all have that.

        In a pipeline, it is the rank's place among those that hold the same stages.
        """
        broken = self.gradients.broken_ranks()
        if math.isfinite(loss) and broken:
            if self.engine.is_flat:  # the rank that holds such a piece need not have made it
                return None
            return broken[0] if len(broken) < max(self.engine.replicas.count, 2) else None
        return self.loss.worst_rank()

    def _epsilon_vanishes(self) -> bool:
        groups = (group for group in self.engine.groups() if isinstance(group.get("eps"), int | float))
        return any(
            not torch.tensor(group["eps"], dtype=p.dtype, device="cpu")
            for group in groups
            for p in group["params"][:1]
        )
