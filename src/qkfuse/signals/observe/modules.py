"""Which of a model's modules are running, and what their names and sizes suggest."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from qkfuse.distributed.wrappers import plain_name
from qkfuse.signals.observe.findings import Place

_ATTENTION = re.compile(r"(Attention|Attn|MHA)\d*$")
_ROUTER = re.compile(r"rout|gate|gating", re.IGNORECASE)
_MIXTURE = re.compile(r"rout|gate|gating|moe|expert|mixture", re.IGNORECASE)
_MOST_NAMED_CALLS = 4  # the rest share the last name, as in a tower that attends once for each image
_NO_VOCABULARY = re.compile(r"pos|wpe|type|bias|time")
_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "nhead", "heads", "num_attention_heads")
_FEWEST_TOKENS = 4
_MOST_EXPERTS = 4096


@dataclass
class Running:
    module: nn.Module
    input_shape: Sequence[int] | None
    attention_calls: int = 0
    """Those that are named after this module."""
    attended: bool = False
    """Whether attention was found, or reported as missed, in it or in a module that it called."""


class Modules:
    def __init__(self, model: nn.Module) -> None:
        self.paths = module_paths(model)
        self.running = [Running(model, None)]
        self.vocabularies: set[int] = set()
        self._hints: dict[nn.Module, bool] = {}
        """Whether a module, or a child of it, is named like a mixture of experts."""
        for module in self.paths:
            if isinstance(module, nn.Embedding):
                self.note_embedding(module, module.num_embeddings)
        for path, size in vars(model).get("qkfuse_embeddings", {}).items():  # of a pipeline's other stages
            self._note_size(path, size)

    def note_embedding(self, module: nn.Module, size: int) -> None:
        self._note_size(self.paths[module], size)

    def _note_size(self, path: str, size: int) -> None:
        if not _NO_VOCABULARY.search(path.rpartition(".")[2]):
            self.vocabularies.add(size)

    @property
    def module(self) -> nn.Module:
        return self.running[-1].module

    @property
    def path(self) -> str:
        return self.paths[self.module]

    def owner(self) -> Running:
        """The innermost that has weights. A module that only attends may be shared by all layers."""
        weighted = (each for each in reversed(self.running) if has_weights(each.module))
        return next(weighted, self.running[0])

    def next_place(self) -> Place:
        owner = self.owner()
        owner.attention_calls += 1
        path = self.paths[owner.module]
        number = min(owner.attention_calls, _MOST_NAMED_CALLS)
        return Place(path if number == 1 else f"{path}#{number}", owner.module)

    def note_attention(self) -> None:
        for each in self.running:
            each.attended = True

    def missed_attention(self) -> bool:
        """Whether the innermost module is named for attention, and none was found in it."""
        innermost = self.running[-1]
        if innermost.attended:
            return False
        module = innermost.module
        if _ATTENTION.search(class_name(module)):
            return True
        # GPT-2's `c_attn` is only a projection. ZeRO-3 would gather a weight that is read.
        return (
            self.path.endswith(("attn", "attention")) and "weight" not in dir(module) and has_weights(module)
        )

    def has_heads(self, count: int) -> bool:
        return count in head_counts(self.owner().module)

    def batch(self, queries: int) -> int | None:
        """The rows of the owner's input, which has either those or the tokens first."""
        shape = self.owner().input_shape
        if shape is None or len(shape) < 3:
            return None
        return shape[1] if len(shape) == 3 and shape[0] == queries != shape[1] else shape[0]

    def is_vocabulary(self, size: int) -> bool:
        """A head may be padded, or leave out a few of the tokens that are embedded."""
        return size >= _FEWEST_TOKENS and any(abs(size - known) <= known / 10 for known in self.vocabularies)

    def may_be_head(self, size: int) -> bool:
        return self.is_vocabulary(size) or self.path.endswith("lm_head")

    def may_be_router(self, size: int) -> bool:
        if not 1 < size <= _MOST_EXPERTS:
            return False
        if self.is_named_router():
            return True
        near = [each.module for each in self.running[-3:]]
        for module in near:
            if module not in self._hints:
                names = [class_name(module), *(name for name, _ in module.named_children())]
                self._hints[module] = bool(_MIXTURE.search(" ".join(names)))
        if not any(map(self._hints.get, near)):
            return False
        return any(size in _expert_counts(part) for each in near for part in (each, *each.children()))

    def is_named_router(self) -> bool:
        return bool(_ROUTER.search(f"{self.path.rpartition('.')[2]} {class_name(self.module)}"))


def head_counts(module: nn.Module) -> list[int]:
    """What the module says of its own heads."""
    stated = (getattr(module, name, None) for name in _HEAD_COUNTS)
    return [count for count in stated if isinstance(count, int) and count > 0]


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def module_paths(model: nn.Module) -> dict[nn.Module, str]:
    return {module: plain_name(f"{name}.")[:-1] or "model" for name, module in model.named_modules()}


def _expert_counts(module: nn.Module) -> list[object]:
    """Experts are a list of modules, or the first axis of one weight."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [len(module)]
    stated = [value for name, value in vars(module).items() if "expert" in name and isinstance(value, int)]
    return [*stated, *(len(weight) for weight in module.parameters(recurse=False) if weight.ndim == 3)]


def class_name(module: nn.Module) -> str:
    return getattr(module, "original_name", type(module).__name__)  # TorchScript keeps the name there
