"""`inspect`: a checkpoint's heads, its headroom in low precision, and what each fuse would do to it."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from qkfuse.doctor import Finding
from qkfuse.doctor.checkpoints import extreme_head, judge_checkpoints
from qkfuse.errors import InputError, check_count, unknown_name
from qkfuse.fuses import Fuses
from qkfuse.integrations.transformers.fitting import install_probes
from qkfuse.integrations.transformers.inspect import sources, tables
from qkfuse.integrations.transformers.inspect.measure import Measurement, Trial, as_run, measure, try_fuses
from qkfuse.rules.precision import HALF_PRECISIONS, Headroom
from qkfuse.runlog import Run
from qkfuse.runlog.writer import strict_json

_DTYPES = ("float32", "bfloat16")

Name = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Inspection:
    """All but `checkpoints` and the findings of a trend are about the last checkpoint. Print it."""

    architecture: str
    fuses: Fuses
    tokens: int
    checkpoints: list[Measurement]
    trials: list[Trial]
    run: Run
    """The checkpoints as a run, one a step."""
    findings: list[Finding]

    @property
    def verdict(self) -> str:
        return "at_risk" if self.findings else "sound"

    @property
    def headroom(self) -> dict[str, dict[str, Headroom]]:
        """precision -> "attention" or "output" -> its headroom."""
        attention = extreme_head(self.run, "max_logit", -1)[0]
        largest = {"attention": attention, "output": self.checkpoints[-1].max_output_logit}
        return {
            label: {side: Headroom.of(logit, dtype) for side, logit in largest.items() if logit is not None}
            for label, dtype in HALF_PRECISIONS.items()
        }

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON values."""
        checkpoints = [self._summary(step) for step in range(len(self.checkpoints))]
        headroom = self.headroom.items()
        return strict_json(
            {
                "version": 1,
                "verdict": self.verdict,
                "findings": [{"kind": each.kind, "message": each.message} for each in self.findings],
                "architecture": self.architecture,
                "fuses": self.fuses.to_dict(),
                "tokens": self.tokens,
                **checkpoints[-1],
                "headroom": {
                    name: {side: x._asdict() for side, x in each.items()} for name, each in headroom
                },
                "trials": [{**asdict(trial), "harmless": trial.harmless} for trial in self.trials],
                "trend": checkpoints if len(checkpoints) > 1 else [],
            }
        )

    def _summary(self, step: int) -> dict[str, Any]:
        checkpoint = self.checkpoints[step]
        return {
            "model": checkpoint.name,
            "loss": checkpoint.loss,
            "log_z": checkpoint.log_z,
            "max_output_logit": checkpoint.max_output_logit,
            "max_activation": checkpoint.max_activation,
            "max_logit": extreme_head(self.run, "max_logit", step)[0],
            "max_spread": extreme_head(self.run, "spread", step)[0],
            "min_entropy": extreme_head(self.run, "entropy", step, lowest=True)[0],
            "heads": checkpoint.heads,
        }

    def __repr__(self) -> str:
        """The verdict comes last, where a terminal leaves it in view."""
        last = self.checkpoints[-1]
        fuses = f" with {self.fuses}" if self.fuses.settings() else ""
        return tables.as_text(
            {
                **tables.grids(last),
                f"{self.architecture}{fuses}, on {self.tokens} tokens": tables.overview(last, self.run),
                "Headroom of the largest logit": tables.headroom(self.headroom),
                "Loss with each fuse, before any training, z-loss included": tables.trials(self.trials),
                "Trend": tables.trend(self.checkpoints, self.run),
                f"{last.name}: {self.verdict.replace('_', ' ')}": tables.findings(self.findings),
            }
        )


def inspect(
    models: Name | Sequence[Name],
    text: Name | None = None,
    *,
    tokens: int = 512,
    tokenizer: Name | None = None,
    dtype: str = "float32",
    device: str | None = None,
    progress: Callable[[str], object] | None = None,
) -> Inspection:
    """Run checkpoints on sample text. It never runs remote code or unpickles.

    Args:
        models: A Hub name, a folder, a Trainer's output folder, or several checkpoints, oldest first.
        text: A UTF-8 file, whose first `tokens` tokens are used. By default, a passage of English.
        tokenizer: A name or folder, if the checkpoint has none.
        device: By default, the GPU if there is one.
        progress: Told of each piece of work as it begins.
    """
    given = [str(models)] if isinstance(models, str | os.PathLike) else [str(name) for name in models]
    if not given:
        raise InputError("Name at least one model to inspect.")
    if dtype not in _DTYPES:
        raise unknown_name("dtype", dtype, _DTYPES)
    place, tell = _device(device), progress or (lambda work: None)
    names = [each for name in given for each in sources.expand(name)]
    sample = sources.read_text(None if text is None else Path(text), check_count("tokens", tokens))
    checkpoints: list[Measurement] = []
    for name in names:
        tell(f"Measuring {name}")
        model: Any = None  # frees the one before
        model = sources.open_model(name, getattr(torch, dtype), place)
        record = install_probes(model).record
        homes = [name, *given, record.source] if tokenizer is None else [str(tokenizer)]
        inputs = sources.encode(
            sample, sources.open_tokenizer(homes, model), model, record.traits.task, tokens
        )
        checkpoints.append(measure(model, name, inputs))
        if _shape(checkpoints[-1]) != _shape(checkpoints[0]):
            raise InputError(f"{name} and {names[0]} differ in layers or heads, so they make no trend.")
    last, trials = checkpoints[-1], []
    if last.loss is not None and math.isfinite(last.loss):
        tell("Trying each fuse")
        trials = list(try_fuses(model, inputs, last))
    run, length = as_run(checkpoints), inputs["input_ids"].shape[1]
    findings = judge_checkpoints(run, names)
    return Inspection(type(model).__name__, record.fuses, length, checkpoints, trials, run, findings)


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device {name!r}: {error}") from error


def _shape(checkpoint: Measurement) -> list[int]:
    return [len(layer["max_logit"]) for layer in checkpoint.heads.values()]
