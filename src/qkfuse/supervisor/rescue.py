"""`on_spike="rescue"`: finds out whether the batch or the weights are at fault, and cures that.

The weights count as damaged only if they have got worse on a batch that they were trained on. So a hard
batch, garbage and a change of data never cost a rollback. The step count and the data always go on.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from statistics import fmean, stdev
from typing import Any

from qkfuse.rules.incidents import weights_are_damaged
from qkfuse.rules.learning_rates import HOT_UPDATE, typical_ratio
from qkfuse.rules.spikes import Judgement, SpikeRule
from qkfuse.signals import Subject
from qkfuse.signals.labels import MicroBatch, worst_of
from qkfuse.supervisor.brake import Brake
from qkfuse.supervisor.guard import Guard
from qkfuse.supervisor.logit_hold import HELD_AT, LogitHold
from qkfuse.supervisor.recorder import Alarm
from qkfuse.supervisor.recovery import Recovery
from qkfuse.supervisor.result import Action, StepResult
from qkfuse.supervisor.snapshots import Snapshot, Snapshots, restored
from qkfuse.supervisor.trials import recorded_loss, tried_loss

_MOST_SNAPSHOTS = 3
_SHORTEST_GAP, _LONGEST_GAP = 10, 100  # between them, a tenth of the steps so far
_STEPS_TO_ACCEPT = 20
_BLIND_STEPS = 3  # of a spike whose loss cannot be computed again, before a rollback is tried
_MARGIN = 0.02
"""The least damage that counts, as a share of the loss."""
_GRAVE = 4.0  # margins
_EARLY_CHECKS = (4, 12, 36)  # a learning rate that is too high from the start never shows as a rise
_MOST_TRIALS = 6
_SOON, _RECENT = 15, 200  # steps
_CUT, _HARD_CUT = 3.0, 10.0
_SOUND_UPDATE = 0.008  # of the weights, in one step


@dataclass(eq=False)
class _Point:
    """A snapshot, the loss's level at that time, and the first sound batch after it with its step's loss."""

    snapshot: Snapshot
    level: float
    batch: MicroBatch | None = None
    step_loss: float = 1.0


class Rescue(Recovery):
    """Every rank calls each method, and decides the same."""

    def __init__(
        self, subject: Subject, guard: Guard, snapshots: Snapshots, snapshot_every: int | None
    ) -> None:
        self.subject, self.guard = subject, guard
        self.snapshots, self.snapshot_every = snapshots, snapshot_every
        super().__init__()
        self.brake, self.logits = Brake(subject.engine), LogitHold(subject)
        self.last_rollback: int | None = None
        self.first_loss: float | None = None
        self.forget(0)

    def forget(self, steps: int) -> None:
        self.snapshots.clear()
        self.points: list[_Point] = []
        self.latest: tuple[MicroBatch, float] | None = None
        """This step's first batch and its loss, if it was quiet."""
        self.target: _Point | None = None
        """Where the weights go back to at the end of this step."""
        self.excess: float | None = None
        """By what factor this step's update was too large, if that is why they go back."""
        self._watch_from(steps)

    def _watch_from(self, step: int) -> None:
        self.began = self.kept_at = step
        self.lowest = math.inf
        """The lowest level since the weights were last found sound."""
        self.gaps: list[float] | None = None
        """While a rise is being tested: by how many margins fresh batches are worse than under a snapshot."""
        self.spikes_in_a_row = 0
        self.blind = self.crept = False

    def measuring(self, step: int) -> AbstractContextManager[None]:
        return self.brake.following(step)

    def chooser(
        self, step: int, scalars: dict[str, float], batches: list[MicroBatch], earlier: MicroBatch | None
    ) -> Callable[[Judgement], Action]:
        scalars |= self.brake.in_force(scalars)
        if self.brake.negative_at == step:
            message = "the learning rate is negative, as when a decay runs past its end: it is held at 0"
            self._tell("hold_learning_rate", "learning_rate", message)
        return partial(self._choose, step, scalars["loss"], batches, earlier)

    def _choose(
        self,
        step: int,
        loss: float,
        batches: list[MicroBatch],
        earlier: MicroBatch | None,
        judgement: Judgement,
    ) -> Action:
        self.target, self.crept, self.latest = None, False, None
        if judgement == "non_finite":
            return self._on_non_finite(earlier)
        if judgement == "spike":
            return self._on_spike(batches, earlier)
        self.spikes_in_a_row, self.blind = 0, False
        self.first_loss = self.first_loss or abs(loss)
        self.latest = (batches[0], loss) if judgement == "quiet" and loss else None
        self._anchor()
        if self.points and self._has_crept_up(step, batches[0]):
            self.crept = True
            return self._back(batches[0])
        return "update"

    def _anchor(self) -> None:
        """Gives this step's batch to the snapshot of the weights that it ran on."""
        if self.points and self.points[-1].batch is None and self.latest is not None:
            point = self.points[-1]
            point.batch, point.step_loss = self.latest
            # The level does not show yet what the last update before the snapshot did.
            point.level = max(point.level, point.step_loss - 3 * self.guard.rule.sigma)

    def _on_non_finite(self, earlier: MicroBatch | None) -> Action:
        if not self.points:
            return "skip"
        if self.subject.engine.broken_weight() is not None:
            self.target = self.points[-1]
            return "rollback" if self.target.snapshot.step or self.guard.rule.count else "skip"
        # One NaN may be the batch's fault. After a second, the weights are tried on a batch that was sound.
        if self.guard.bad_in_a_row == 2 and tried_loss(self.subject, earlier) == math.inf:
            return self._back(earlier)
        return "skip"

    def _on_spike(self, batches: list[MicroBatch], earlier: MicroBatch | None) -> Action:
        self.spikes_in_a_row += 1
        earlier = earlier or next((point.batch for point in self.points[::-1] if point.batch), None)
        if self.spikes_in_a_row == 1 and self.points:  # later ones find the same weights, as each is skipped
            batch = worst_of(batches)
            facts = {
                "earlier_loss": recorded_loss(self.subject, earlier),
                "earlier_loss_now": tried_loss(self.subject, earlier),
                "batch_loss": recorded_loss(self.subject, batch),
            }
            damaged = None if None in facts.values() else weights_are_damaged(facts)
            self.blind = damaged is None
            if damaged:
                return self._back(batch)
        if self.blind and self.spikes_in_a_row == _BLIND_STEPS and not self._just_rolled_back():
            self.target = next((point for point in self.points[::-1] if point.batch), self.points[0])
            return "rollback"
        if self.spikes_in_a_row < min(_STEPS_TO_ACCEPT, self.guard.max_skips):
            return "skip"
        message = (
            "the weights are sound and the loss stays up, so the data has changed: training goes on with it"
        )
        self._tell("accept", "bad_data", message)
        self.guard.rule = SpikeRule()
        self.lowest, self.spikes_in_a_row = math.inf, 0
        self.points, self.snapshots[:] = self.points[-1:], self.snapshots[-1:]
        return "update"

    def _just_rolled_back(self) -> bool:
        return self.last_rollback is not None and self.points[-1].snapshot.step < self.last_rollback

    def _has_crept_up(self, step: int, batch: MicroBatch) -> bool:
        """Whether the weights have got worse with no spike. It costs nothing unless the loss gives cause."""
        rule, best = self.guard.rule, self._best()
        if best.batch is None or best.batch is batch or not self.first_loss:
            return False
        margin = _MARGIN * max(abs(rule.level), self.first_loss / 4)
        if self.gaps is None:
            risen = rule.count > 5 and rule.level > self.lowest + max(margin, rule.sigma)
            early = step - self.began in _EARLY_CHECKS and rule.level > best.level - 5 * margin
            self.lowest = (
                rule.level if risen else min(self.lowest, rule.level if rule.count > 5 else math.inf)
            )
            if not (risen or early) or not self._gap(best.batch, best, margin) > 0.5:
                return False
            self.gaps = []
        self.gaps.append(self._gap(batch, best, margin))
        gaps, mean = self.gaps, fmean(self.gaps)
        # Soon after a start, a sound run may rise a little before it falls.
        least = _GRAVE if step - best.snapshot.step <= _SOON else 1.0
        sure = len(gaps) > 1 and mean > least and mean > 3 * stdev(gaps) / math.sqrt(len(gaps))
        if sure or not mean > least / 2 or len(gaps) == _MOST_TRIALS:
            self.gaps = None
        return sure

    def _gap(self, batch: MicroBatch, best: _Point, margin: float) -> float:
        """By how many margins the present weights do worse on `batch` than those of `best` did, or would."""
        is_old = batch is best.batch
        tried = tried_loss(self.subject, batch, None if is_old else best.snapshot)
        recorded, first = recorded_loss(self.subject, batch), recorded_loss(self.subject, best.batch)
        if tried is None or recorded is None or not first or not math.isfinite(tried):
            return 0.0
        unit = margin * abs(first / best.step_loss)  # the model's own loss may be a share of the step's
        return (tried - recorded if is_old else recorded - tried) / unit

    def _best(self) -> _Point:
        return min(self.points, key=lambda point: point.level)

    def _back(self, batch: MicroBatch | None) -> Action:
        """Chooses the newest snapshot that does about as well on `batch` as any."""
        losses = [tried_loss(self.subject, batch, point.snapshot) for point in self.points]
        known = [math.inf if loss is None else loss for loss in losses]
        good = min(known) + _MARGIN / 2 * abs(min(known))
        self.target = [point for point, loss in zip(self.points, known, strict=True) if loss <= good][-1]
        return "rollback"

    def go_back(self, result: StepResult) -> Mapping[str, Any] | None:
        """Also before a stop, which then leaves sound weights. It cures what led there too."""
        point, brake, step, self.target = self.target, self.brake, result.step, None
        if point is None:
            return None
        to_step = point.snapshot.step
        brake.put_back()  # a loop may finish its step inside the optimizer's
        self.snapshots.restore_weights(point.snapshot.state)
        self.logits.go_back(to_step)
        self.points = self.points[: self.points.index(point) + 1]
        del self.snapshots[len(self.points) :]
        self.alarms.append(restored(to_step))
        again = self.last_rollback is not None and step - self.last_rollback <= _RECENT
        soon = step - self.began <= _SOON
        if brake.jumped_at is not None and brake.jumped_at >= to_step and not brake.ignores_jumps:
            brake.ignores_jumps = True
            self._tell(
                "hold_learning_rate", "learning_rate", "the learning rate jumped: such jumps are now left out"
            )
        elif self.excess or self.crept or again or soon:
            brake.cut(self.excess or (_HARD_CUT if soon and self.last_rollback is None else _CUT))
            message = f"the learning rate is too high: it is now at most {max(brake.ceilings):.3g}"
            self._tell("lower_learning_rate", "learning_rate", message)
        self.last_rollback, self.excess = step, None
        self._watch_from(step)
        return {**point.snapshot.state["supervisor"], "steps": step}

    def after_update(self, result: StepResult, batches: list[MicroBatch]) -> bool:
        if not result.heads:
            return self.logits.wants_sample(result.step + 1)
        layer = self.logits.follow(result.step, result.heads, batches[0].calls)
        share = typical_ratio(result.signals.get("update_ratio", {}))
        may_go_back = self.points and self.guard.rollbacks < self.guard.max_rollbacks
        # Large updates alone are common early in a sound run. With logits that take off, they are the cause.
        if share > HOT_UPDATE and may_go_back and (self.logits.holding_since or self.logits.has_taken_off()):
            calm = self.logits.last_calm_step()
            self.target = next((x for x in self.points[::-1] if x.snapshot.step <= calm), self.points[0])
            self.excess = share / _SOUND_UPDATE
            self.guard.rollbacks += 1
        elif layer is not None:
            peak = self.logits.peaks[-1][1]
            message = (
                f"{layer}'s logits have taken off, to {peak:.3g}: QK-clip now holds each head at {HELD_AT:g}"
            )
            self._tell("clip_logits", "attention_logits", message)
        return self.logits.wants_sample(result.step + 1)

    def needs_first_snapshot(self, steps: int) -> bool:
        return not self.points and steps == self.began

    def snapshot_is_due(self, steps: int) -> bool:
        gap = self.snapshot_every or min(max(steps // 10, _SHORTEST_GAP), _LONGEST_GAP)
        return steps - self.kept_at >= gap and self.gaps is None

    def keep(self, state: dict[str, Any]) -> None:
        """The newest two stay, and the one at which the loss was lowest."""
        self.kept_at, spare = state["steps"], None
        if len(self.points) == _MOST_SNAPSHOTS:
            spare = next(point for point in self.points if point is not self._best())
        snapshot = self.snapshots.take(
            {"supervisor": state}, None if spare is None else spare.snapshot, first=not self.points
        )
        self.points = [point for point in self.points if point.snapshot in self.snapshots]
        if snapshot is not None:
            self.points.append(_Point(snapshot, self.guard.rule.level))
        if len(self.points) == 1:  # the first is taken inside its step
            self._anchor()

    def close(self) -> None:
        self.brake.close()

    def _tell(self, cure: str, cause: str, message: str) -> None:
        self.alarms.append(Alarm("rescue", message, {"cure": cure, "cause": cause}))

    def state_dict(self) -> dict[str, Any]:
        return {
            "brake": self.brake.state_dict(),
            "logits": self.logits.state_dict(),
            "last_rollback": self.last_rollback,
            "first_loss": self.first_loss,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.brake.load_state_dict(state["brake"])
        self.logits.load_state_dict(state["logits"])
        self.last_rollback, self.first_loss = state["last_rollback"], state["first_loss"]
