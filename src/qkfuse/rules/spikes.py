"""The one spike rule. The guard runs it live; the doctor and the lab replay a log through it.

Every limit is a ratio, so a judgement does not depend on the unit of the loss.
"""

import math
from collections.abc import Mapping
from typing import Literal

Judgement = Literal["quiet", "hard_batch", "spike", "non_finite"]
OnSpike = Literal["record", "skip", "stop", "rollback", "rescue"]

CALM_GRADIENT = 2.0  # times the usual gradient norm
WILD_GRADIENT = 10.0
_SIGMAS = 6.0
LEAST_RISE = 0.05  # of the level: a very smooth loss must not make every wobble a jump
LEAST_RISE_OF_START = 0.001  # the same for a loss that has fallen to nearly 0
_BEYOND_ANY_BATCH = 3.0  # times the level
_NOISY = 0.15  # the noise, as a share of the level, from which one batch says little
_BEYOND_ANY_NOISY_BATCH = 10.0  # times the highest ordinary loss so far
_BEYOND_ANY_FIRST_BATCH = 100.0  # the same, while that rests on a few batches
_BEYOND_ANY_SCATTER = 100.0
_LEARNT = 0.5  # a level under this share of the start is that of a model which has learnt its task
_BRIEF = 3  # points
_BRIEF_IF_NOISY = 5
_WARM_UP = 8
_STEPS_TO_NEW_LEVEL = 20  # under the guard's default max_skips, so that a change of data stops no run
_STEPS_TO_ANY_LEVEL = 200
_LEVEL_RATE = 1 / 10
_NOISE_RATE = 1 / 50
_SCATTER_RATE = 1 / 200
_SIGMA_PER_DIFFERENCE = math.sqrt(math.pi) / 2  # for the mean |a − b| of two normal draws
_SIGMA_PER_EXCESS = 2.0  # a little under √(2π), so that plain noise is measured by its differences


def is_hard_batch(points: int, rise: float, sigmas: float, gradient: float | None, every_step: bool) -> bool:
    """Whether a jump of a smooth loss is the batch's doing, and not the weights'.

    `rise` is a share of the level, and `gradient` a multiple of the usual norm.
    """
    if gradient is not None and gradient <= CALM_GRADIENT:
        # A log that skips steps holds their mean loss, but the norm of just one of them.
        return (points == 1 and (every_step or rise < 1)) or (points <= _BRIEF and rise < 0.2)
    if points > 1:
        return False
    if gradient is not None:
        return rise < (0.5 if every_step and gradient <= WILD_GRADIENT else 0.2)
    return sigmas < 9 or rise < (0.5 if every_step else 0.08)


class SpikeRule:
    """Judges each loss against the recent level and the noise. docs/diagnosing.md gives the limits."""

    def __init__(self) -> None:
        self.count = 0
        self.level = 0.0
        """A moving average of the ordinary losses."""
        self.sigma = 0.0
        """The noise, from differences between neighbours, which a falling loss hardly inflates."""
        self.wander = 0.0
        """The noise again, from how far the loss gets above the level: larger if it moves in waves."""
        self.scatter = 0.0
        """`wander` with a longer memory, and with brief spikes counted: larger if hard batches are common."""
        self.roughness = 0.0
        """The noise as a share of the loss, from its upward moves: it shows even during a steep fall."""
        self.start = 0.0
        """The size of the level during the warm-up."""
        self.highest = 0.0
        """The largest size of an ordinary loss."""
        self.previous = 0.0
        self.grad_level = 0.0
        self.jumps_in_a_row = 0
        self.jump_peak = 0.0
        self.jump_is_spike = False
        self.threshold = math.inf
        """The loss above which the next step is a jump."""

    @property
    def noisy(self) -> bool:
        """Whether one batch says little, as with small batches, diffusion, preferences and policies."""
        if self.count < _WARM_UP:  # until the losses so far have shown otherwise
            return self.count < _WARM_UP // 2 or self.sigma > _NOISY * abs(self.level)
        return self.roughness > _NOISY or self.scatter > _NOISY * abs(self.level)

    def judge(self, loss: float, grad_norm: float | None = None) -> Judgement:
        """What this step is. It changes nothing, so it can run before the update, or for each rank."""
        if not math.isfinite(loss) or (grad_norm is not None and not math.isfinite(grad_norm)):
            return "non_finite"
        if loss <= self.threshold:
            return "quiet"
        points, gradient = self.jumps_in_a_row + 1, self._gradient_ratio(grad_norm)
        if self.noisy:
            excited = gradient is None or gradient > CALM_GRADIENT
            is_huge = loss > _BEYOND_ANY_NOISY_BATCH * self.highest
            is_spike = excited and points > _BRIEF_IF_NOISY
            is_spike |= is_huge and (gradient is None or gradient > WILD_GRADIENT)
            if 0 < self.level < self.start * _LEARNT:  # hard batches leave it better than it was untrained
                worse_twice = points > 1 and min(loss, self.jump_peak) > self.highest
                unheard_of = loss > max(self.highest, _BEYOND_ANY_SCATTER * self.scatter)
                is_spike |= excited and (worse_twice or unheard_of)
        else:
            # Nothing shows yet that the loss will come back, so a very high one gets no benefit of doubt.
            rise = (loss - self.level) / abs(self.level) if self.level else math.inf
            sigmas = (loss - self.level) / self.sigma if self.sigma else math.inf
            is_huge = 1 + rise >= _BEYOND_ANY_BATCH
            is_spike = is_huge or not is_hard_batch(points, rise, sigmas, gradient, every_step=True)
        return "spike" if is_spike or self.jump_is_spike else "hard_batch"

    def update(self, loss: float, grad_norm: float | None = None) -> Judgement:
        """Judges the step and learns from it. Call it once for every step, skipped ones too."""
        if math.isfinite(loss + (grad_norm or 0.0)) and loss <= self.threshold:
            if loss:  # exactly 0 is a batch with no labels
                if self.jumps_in_a_row:
                    self._end_jump()
                self._learn(loss, grad_norm)
            return "quiet"
        judgement = self.judge(loss, grad_norm)
        if judgement in ("hard_batch", "spike"):
            self.jump_peak = max(self.jump_peak, loss) if self.jumps_in_a_row else loss
            self.jumps_in_a_row += 1
            self.jump_is_spike = judgement == "spike"
            if self._is_new_level(grad_norm):
                self.count, self.jumps_in_a_row, self.jump_is_spike = 0, 0, False
                self._learn(loss, grad_norm)
        return judgement

    def _gradient_ratio(self, grad_norm: float | None) -> float | None:
        return grad_norm / self.grad_level if grad_norm is not None and self.grad_level > 0 else None

    def _is_new_level(self, grad_norm: float | None) -> bool:
        """Whether the jump has lasted so long that it is how the loss now is, as after a change of data."""
        if not self.jump_is_spike:
            return self.jumps_in_a_row > _BRIEF_IF_NOISY
        gradient = self._gradient_ratio(grad_norm)
        is_ordinary = self.jump_peak < max(_BEYOND_ANY_BATCH * abs(self.level), self.highest)
        is_sound = is_ordinary and gradient is not None and gradient <= WILD_GRADIENT
        return self.jumps_in_a_row >= (_STEPS_TO_NEW_LEVEL if is_sound else _STEPS_TO_ANY_LEVEL)

    def _end_jump(self) -> None:
        """A jump that came back at once tells how noisy the batches are."""
        if self.noisy and not self.jump_is_spike:
            self._learn(self.jump_peak, None)
        elif self.jumps_in_a_row <= _BRIEF:
            excess = min(self.jump_peak - self.level, abs(self.level))
            self.scatter += _SCATTER_RATE * _SIGMA_PER_EXCESS * excess
        self.jumps_in_a_row, self.jump_is_spike = 0, False

    def _learn(self, loss: float, grad_norm: float | None) -> None:
        # Conditionals in place of min and max: the doctor runs this millions of times.
        self.count = count = self.count + 1
        rate = _LEVEL_RATE if count > 10 else 1 / count
        above = loss - self.level
        self.level = level = self.level + rate * above
        if grad_norm is not None:
            self.grad_level += rate * (grad_norm - self.grad_level)
        if count > 1:
            noise = abs(loss - self.previous) * _SIGMA_PER_DIFFERENCE
            excess = above * _SIGMA_PER_EXCESS if above > 0 else 0
            rate = _NOISE_RATE if count > 50 else 1 / (count - 1)
            self.sigma += rate * (noise - self.sigma)
            self.wander += rate * (excess - self.wander)
            up = 4 * noise / (abs(loss) + abs(self.previous)) if loss > self.previous else 0
            self.roughness += rate * (up - self.roughness)
            self.scatter += (_SCATTER_RATE if count > 200 else 1 / (count - 1)) * (excess - self.scatter)
        self.previous = loss
        if abs(loss) > self.highest:
            self.highest = abs(loss)
        if count < _WARM_UP:  # the noise is unknown so far
            self.start = abs(level)
            agree = count > 1 and self.sigma <= _NOISY * abs(level)
            if_noisy = _BEYOND_ANY_NOISY_BATCH if agree else _BEYOND_ANY_FIRST_BATCH
            self.threshold = self.highest * (if_noisy if self.noisy else _BEYOND_ANY_BATCH)
            return
        sigma = self.sigma if self.sigma > self.wander else self.wander
        margin = _SIGMAS * sigma * (1 + 4 / count)  # wider while sigma rests on few points
        least, floor = LEAST_RISE * abs(level), LEAST_RISE_OF_START * self.start
        least = least if least > floor else floor
        self.threshold = level + (margin if margin > least else least)

    def state_dict(self) -> dict[str, float | None]:
        return {name: None if value == math.inf else value for name, value in vars(self).items()}

    def load_state_dict(self, state: Mapping[str, float | None]) -> None:
        size = abs(state["level"] or 0.0)
        # Version 0.1 did not store these.
        missing = {"scatter": state["wander"], "start": size, "highest": size, "jump_peak": size}
        known = {**missing, "roughness": 0.0, "jump_is_spike": bool(state["jumps_in_a_row"]), **state}
        vars(self).update({name: math.inf if known[name] is None else known[name] for name in vars(self)})
