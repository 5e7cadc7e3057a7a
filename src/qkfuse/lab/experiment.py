"""`Experiment`: every setting of a run or a comparison. docs/lab.md lists them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from qkfuse.errors import InputError, check_number, unknown_name
from qkfuse.fuses import RECIPES, Fuses
from qkfuse.rules.spikes import OnSpike


class DecoderSize(NamedTuple):
    width: int
    layers: int
    heads: int


SIZES = {
    "micro": DecoderSize(64, 2, 1),
    "tiny": DecoderSize(128, 3, 2),
    "small": DecoderSize(256, 4, 4),
    "medium": DecoderSize(512, 6, 8),
    "large": DecoderSize(768, 12, 12),
    "1.2b": DecoderSize(1536, 40, 12),
}
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

_CHOICES = {
    "size": (None, *SIZES),
    "dtype": tuple(DTYPES),
    "token_dtype": (None, "uint16", "uint32"),
    "on_spike": get_args(OnSpike),
    "parallel": (None, "ddp", "fsdp"),
    "backend": ("auto", "reference", "cpu", "stock", "flex", "triton"),
}
_COUNTS = (
    *("width", "layers", "heads", "vocab_size", "steps", "batch", "context", "eval_every", "eval_tokens"),
    *("jobs", "micro_batch", "checkpoint_every"),
)
_DECIDING = (
    *("from_scratch", "steps", "batch", "context", "dtype", "decay_from", "independent_decay", "betas"),
    *("clip", "on_spike", "eval_every", "eval_tokens"),
)
RESCUE = "rescue"
"""Alone or joined to a recipe, it names an arm that runs under `on_spike="rescue"`."""
_FOR_NEW = ("none", "qk-norm", "limit", "pretrain")
_FOR_TRAINED = ("none", RESCUE, "ramp")
_MOST_SEEDS = 1000
_MOST_DECAY = 0.01


@dataclass(frozen=True)
class Arm:
    """What tells the runs of one experiment apart."""

    recipe: str
    fuses: Fuses
    lr: float
    seed: int

    @property
    def key(self) -> tuple[str, float, int]:
        return self.recipe, self.lr, self.seed

    @property
    def is_rescued(self) -> bool:
        return RESCUE in self.recipe.split("+")

    @property
    def folder(self) -> str:
        return f"{self.recipe}_lr{self.lr!r}_seed{self.seed}"


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """With the defaults it is the demo: a learning rate at which the tiny decoder degrades without a fuse."""

    recipes: tuple[str, ...] = ()
    fuses: Mapping[str, Fuses] = field(default_factory=dict)
    """The user's own recipes, by name."""
    lr: tuple[float, ...] = ()
    seeds: tuple[int, ...] = (0,)

    data: tuple[str, ...] = ()
    tokenizer: str | None = None
    token_dtype: str | None = None
    vocab_size: int | None = None

    size: str | None = None
    width: int | None = None
    layers: int | None = None
    heads: int | None = None
    model: str | None = None
    from_scratch: bool = False

    steps: int = 700
    batch: int = 16
    """Sequences in an optimizer step, over all ranks."""
    context: int = 64
    dtype: str = "fp32"
    warmup_steps: int | None = None
    decay_from: float = 0.0
    """The share of the run until which the learning rate stays at its peak."""
    independent_decay: float = 1e-4
    """The share of each matrix that a step at the peak learning rate takes away, whatever that is."""
    betas: tuple[float, float] = (0.9, 0.95)
    clip: float = 1.0
    on_spike: OnSpike = "record"
    eval_every: int = 1000
    eval_tokens: int = 32_768

    # The rest changes no more than rounding, so a run may resume with other values.
    device: str = "auto"
    jobs: int | None = None
    micro_batch: int | None = None
    parallel: str | None = None
    backend: str = "auto"
    compile: bool = False
    checkpoint_every: int | None = None

    def __post_init__(self) -> None:
        for name, valid in _CHOICES.items():
            if getattr(self, name) not in valid:
                raise unknown_name(name, getattr(self, name), filter(None, valid))
        for name in _COUNTS:
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise InputError(f"{name} must be at least 1, not {getattr(self, name)}.")
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise unknown_name("device", self.device, ("auto", "cpu", "cuda", "cuda:N"))
        self._check_optimizer()
        self._check_model()
        self._check_arms()

    def _check_optimizer(self) -> None:
        check_number("clip", self.clip)
        check_number("decay_from, a share of the run,", self.decay_from, zero_ok=True, most=1)
        name = "independent_decay (AdamW's weight decay times the peak learning rate)"
        check_number(name, self.independent_decay, zero_ok=True, most=_MOST_DECAY)
        if not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(f"betas must be at least 0 and below 1, not {self.betas}.")
        if not 0 <= self.warmup <= self.steps:
            raise InputError(f"warmup_steps must be between 0 and steps ({self.steps}), not {self.warmup}.")

    def _check_model(self) -> None:
        own = [name for name in ("size", "width", "layers", "heads", "vocab_size") if getattr(self, name)]
        if self.model is not None and own:
            raise InputError(f"{own[0]} sets the built-in decoder, so it cannot go with a model.")
        if self.model is None and self.from_scratch:
            raise InputError("from_scratch needs a model. The built-in decoder always starts from scratch.")
        width, _, heads = self.shape
        if width % (2 * heads):
            raise InputError(f"width ({width}) must be heads ({heads}) times an even head size.")

    def _check_arms(self) -> None:
        for name in self.fuses:
            if name in (*RECIPES, RESCUE) or not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", name):
                raise InputError(
                    f"{name!r} cannot name your own fuses. It names a folder too: use lower-case letters, "
                    "digits, '.', '_' and '-', and not the name of a built-in recipe."
                )
        for recipe in self.recipes:
            self.fuses_of(recipe)
        for lr in self.lr:
            check_number("lr", lr, most=1e30)
        if not self.seeds or not all(0 <= seed < 2**32 for seed in self.seeds):
            raise InputError(f"There must be at least one seed, each from 0 to 2³² − 1; got {self.seeds}.")
        for name in ("recipes", "lr", "seeds"):
            if len(set(values := getattr(self, name))) < len(values):
                raise InputError(f"{name} holds a value twice: {', '.join(map(str, values))}.")

    def fuses_of(self, recipe: str) -> Fuses:
        recipe = "+".join(name for name in recipe.split("+") if name != RESCUE) or "none"
        if recipe in self.fuses:
            return self.fuses[recipe]
        if "+" not in recipe and recipe not in RECIPES:
            raise unknown_name("recipe", recipe, [*RECIPES, RESCUE, *self.fuses])
        return Fuses.of(recipe)

    @property
    def shape(self) -> DecoderSize:
        size = SIZES[self.size or "tiny"]
        return DecoderSize(self.width or size.width, self.layers or size.layers, self.heads or size.heads)

    @property
    def pretrained(self) -> bool:
        return self.model is not None and not self.from_scratch

    @property
    def warmup(self) -> int:
        return self.steps // 20 if self.warmup_steps is None else self.warmup_steps

    def _default_lr(self) -> float:
        if self.model is not None:
            return 1e-3 if self.from_scratch else 1e-4
        return float(f"{min(1.28 / self.shape.width, 1e-2):.1g}")  # a wider model needs a lower one

    def arms(self) -> list[Arm]:
        """Every run, a seed at a time, so that a comparison cut short still covers the grid."""
        recipes = _FOR_TRAINED if self.pretrained else _FOR_NEW
        return [
            Arm(recipe, self.fuses_of(recipe), lr, seed)
            for seed in self.seeds
            for lr in self.lr or (self._default_lr(),)
            for recipe in self.recipes or recipes
        ]

    def label(self, arm: Arm) -> str:
        """The arm's recipe, with its learning rate and seed where those vary."""
        lr, seed = f" lr {arm.lr:g}" * (len(self.lr) > 1), f" seed {arm.seed}" * (len(self.seeds) > 1)
        return arm.recipe + lr + seed

    def identity(self) -> dict[str, Any]:
        """The settings that decide the results, but for the data, which is known by its content."""
        arms = self.arms()
        return {
            "recipes": {arm.recipe: arm.fuses.to_dict() for arm in arms},
            "lr": sorted({arm.lr for arm in arms}),
            "seeds": sorted(self.seeds),
            "model": self.model or self.shape._asdict(),
            **{name: getattr(self, name) for name in _DECIDING},
            "warmup_steps": self.warmup,
        }


def first_seeds(count: int) -> tuple[int, ...]:
    if not 1 <= count <= _MOST_SEEDS:
        raise InputError(f"The number of seeds must be from 1 to {_MOST_SEEDS:,}, not {count}.")
    return tuple(range(count))
