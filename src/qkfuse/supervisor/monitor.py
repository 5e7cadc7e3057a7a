"""Chooses the steps to sample, and follows each head and log Z for drift."""

from collections.abc import Mapping
from typing import Any

import torch

from qkfuse.rules.drift import Drift, DriftRule
from qkfuse.signals import Report, Signal, Subject
from qkfuse.signals.activations import ActivationSignal
from qkfuse.signals.attention import AttentionSignal
from qkfuse.signals.labels import LabelSignal
from qkfuse.signals.output import OutputSignal
from qkfuse.signals.survey import Survey
from qkfuse.supervisor.options import Options, dtype_name
from qkfuse.supervisor.recorder import Alarm

_FIRST_STEPS = 2  # the drift rule takes each head's starting point from these
_EARLY_STEPS, _USUAL_GAP = (10, 25, 50), 100  # a short run gets a few samples, and a long one few more
_DENSER = 5
_LARGEST_KEY_ERROR = 0.05


class Monitor:
    def __init__(self, subject: Subject, options: Options, labels: LabelSignal) -> None:
        self.subject, self.sample_every = subject, options.sample_every
        self.survey = survey = Survey()
        self.attention, self.output = AttentionSignal(survey), OutputSignal(survey, labels)
        self.signals: list[Signal] = [survey, self.attention, self.output, ActivationSignal(survey)]
        self._listed: list[str] = []
        """The paths that have been reported as unmeasured."""
        self._warned_of_keys = False
        self._unseen = 0
        """Sampled steps in which the model was not called."""
        self.dtype = None if options.dtype is None else dtype_name(options.dtype)
        self.rule = DriftRule(self.dtype or "float32")
        self.owed = _FIRST_STEPS
        """How many of the next steps are sampled out of turn."""

    def samples(self, step: int) -> bool:
        if self.owed or step == self.subject.total_steps or (step in _EARLY_STEPS and not self.sample_every):
            return True
        gap = self.sample_every or _USUAL_GAP
        return step % (max(gap // _DENSER, 1) if self.rule.drifting else gap) == 0

    def settle_dtype(self) -> None:
        """After the first forward pass, since only the attention sees what autocast chose."""
        if self.dtype is None:
            self._set_dtype(self.subject.engine.ranks.leader(self._seen_dtype))

    def follow(self, step: int, report: Report) -> list[Alarm]:
        """Takes a sampled step, and returns any new alarms."""
        self.owed = max(self.owed - 1, 0)
        drifts = self.rule.update(step, report.heads, *map(report.scalars.get, ("log_z", "log_z_std")))
        return [*map(self._alarm, drifts), *self._large_keys()]

    def _large_keys(self) -> list[Alarm]:
        measured = self.subject.engine.stages.joined(self.attention.key_errors())
        errors = {path: error for path, error in measured.items() if error > _LARGEST_KEY_ERROR}
        if self._warned_of_keys or not errors:
            return []
        self._warned_of_keys = True
        layer = max(errors, key=errors.__getitem__)
        message = (
            f"the keys of {layer} share a large offset, so in half precision the gradient of its queries is "
            f"about {errors[layer]:.0%} wrong. Attention in fp32 has no such error"
        )
        return [Alarm("large_keys", message, {"layer": layer, "error": errors[layer]})]

    def unmeasured(self) -> list[Alarm]:
        """After a sampled step: one event for all that could not be measured, and has not been listed yet."""
        missed = self.subject.engine.stages.joined(self.survey.found.missed)
        if not self.survey.saw_a_call:  # the calls of its parts are followed from the next step on
            self._unseen += 1
            self.owed += self._unseen == 1
            missed = {}
            if self._unseen > 1 and not self.subject.attentions and [*self.subject.model.children()]:
                missed["model"] = (
                    "attention, log Z and activations, since neither it nor a part of it was called"
                )
        if not (new := {path: why for path, why in missed.items() if path not in self._listed}):
            return []
        self._listed += new
        reasons = []
        for why in dict.fromkeys(new.values()):
            first, *others = (path for path in new if new[path] == why)
            reasons.append(f"in {first}{f' and {len(others)} more' if others else ''}, {why}")
        return [Alarm("unmeasured", f"not measured: {'; '.join(reasons)}", {"paths": new})]

    def _alarm(self, drift: Drift) -> Alarm:
        place = {"layer": drift.layer, "head": drift.head}
        if self.subject.engine.is_pipeline:  # only the layer's own stage has its values by rank
            return Alarm(drift.kind, drift.message, place)
        if drift.layer is None or drift.head is None:
            rank = self.output.furthest_rank(drift.statistic, drift.start)
        else:
            rank = self.attention.furthest_rank(drift.statistic, drift.layer, drift.head)
        return Alarm(drift.kind, f"{drift.message} (rank {rank})", {**place, "rank": rank})

    def _seen_dtype(self) -> str:
        weights = self.subject.model.parameters()
        dtypes = (weight.dtype for weight in weights if weight.itemsize > 1 and weight.is_floating_point())
        return dtype_name(self.attention.seen_dtype() or next(dtypes, torch.float32))

    def _set_dtype(self, dtype: str) -> None:
        self.dtype, self.rule = dtype, DriftRule(dtype)

    def state_dict(self) -> dict[str, Any]:
        names = {"layers": list(self.attention.layers), "unmeasured": list(self._listed)}
        return {"dtype": self.dtype, "owed": self.owed, "drift": self.rule.state_dict(), **names}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.dtype is None and state["dtype"] is not None:
            self._set_dtype(state["dtype"])
        self.owed = state["owed"]
        self.rule.load_state_dict(state["drift"])
        self.attention.layers = list(dict.fromkeys([*state.get("layers", ()), *self.attention.layers]))
        self._listed = list(dict.fromkeys([*state.get("unmeasured", ()), *self._listed]))
        if "layers" not in state:  # version 0.1 numbered them
            self.rule.rename_layers({str(index): path for index, path in enumerate(self.subject.attentions)})
