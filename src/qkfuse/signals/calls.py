"""Keeps the step's calls of the model, so that they can be run again and leave no trace."""

import copy
import inspect
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from qkfuse import torch_private
from qkfuse.checkpoint.generators import random_state, set_random_state
from qkfuse.distributed.wrappers import replaced, unwrapped
from qkfuse.engines import Engine
from qkfuse.errors import RunError
from qkfuse.signals.tensors import map_tensors, named_tensors

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_MOST_BYTES = 64 << 20
"""Of one step's inputs. Past it, each new call takes the place of the one before."""


@dataclass(eq=False)
class Call:
    """One forward pass with gradients on."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device
    generators: list[Tensor]
    autocast: torch.dtype | None
    micro_batch: int
    training: bool
    in_context_parallel: bool = field(default_factory=torch_private.in_context_parallel)
    entry: Callable[..., Any] | None = None
    """What to call in place of `module`, such as DeepSpeed's engine."""
    losses: dict[str, Tensor] = field(default_factory=dict)
    """The single numbers with a gradient among its outputs. The first is taken for the model's own loss."""

    def inputs(self) -> dict[str, Tensor]:
        """By the names of `forward`'s parameters."""
        names = _parameter_names(type(unwrapped(self.module)).forward)
        given = {names[index] if index < len(names) else index: x for index, x in enumerate(self.args)}
        return dict(named_tensors({**given, **self.kwargs}))

    def rows(self) -> int:
        return next((len(tensor) for tensor in self.inputs().values() if tensor.ndim), 0)

    def run(self, rows: slice | None = None) -> Any:
        """The same pass, or that of some of its rows. Call it inside `Calls.replaying`."""
        if self.in_context_parallel:
            raise RunError(
                "A pass under context parallel cannot be run again: it would see one rank's tokens."
            )
        count = self.rows()

        def given(tensor: Tensor) -> Tensor:
            piece = tensor[rows] if rows is not None and tensor.ndim and len(tensor) == count else tensor
            return piece.clone()  # the model may write to its input

        torch.set_rng_state(self.generators[0])
        for state in self.generators[1:]:
            torch.get_device_module(self.device).set_rng_state(state, self.device)
        with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None):
            module = self.module if self.entry is None else self.entry
            return module(*map_tensors(self.args, given), **map_tensors(self.kwargs, given))


class Calls:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.of_step: list[Call] = []
        self.micro_batch = 0
        self.observers: list[Callable[[Call], AbstractContextManager[object] | None]] = []
        """Each may stand around every such call, outside any compiled code."""
        self._entries, self._inner = engine.entries(), unwrapped(engine.model)
        self.before_next: Callable[[], None] | None = None
        """Runs once, before the next such call of this step."""
        self._bytes = 0
        self._busy = self._seen = False

    def begin_step(self) -> None:
        is_uncalled = (self.micro_batch and not self._seen) or hasattr(self.engine.model, "training_step")
        if is_uncalled and self._entries == [self.engine.outermost]:
            # A LightningModule is not called, but its parts are. A script may pass by DeepSpeed's engine.
            self._entries = list(dict.fromkeys([self.engine.outermost, self._inner, *_parts(self._inner)]))
        self.of_step, self.micro_batch, self._bytes, self.before_next = [], 0, 0, None
        for module in self._entries:  # `module.compile()` may have taken our place
            if not isinstance(entry := torch_private.call_entry(module), _Entry) or entry.calls() is not self:
                torch_private.set_call_entry(module, _Entry(self, module, getattr(entry, "inner", entry)))

    def close(self) -> None:
        for module in self._entries:
            if isinstance(entry := torch_private.call_entry(module), _Entry) and entry.calls() is self:
                torch_private.set_call_entry(module, entry.inner)
        self._entries = []

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Uncompiled. Afterwards the generators, the buffers and the modules' attributes are as before."""
        modules = list(self.engine.model.modules())
        attributes = [dict(vars(module)) for module in modules]
        buffers = [(m, name, x) for m in modules for name, x in m.named_buffers(recurse=False)]
        for module, name, buffer in buffers:
            if buffer.is_floating_point() or buffer.numel() < _MOST_BYTES // 64:  # not quantised weights
                setattr(module, name, buffer.clone())
        copies: dict[int, Any] = {}
        for module, before in zip(modules, attributes, strict=True):
            own = {name: x for name, x in before.items() if name not in _MODULE_ATTRIBUTES}
            vars(module).update({name: copies.setdefault(id(x), _stand_in(x)) for name, x in own.items()})
        random, busy, self._busy = random_state(self.engine.model), self._busy, True
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self._busy = busy
            set_random_state(random, self.engine.model)
            for module, before in zip(modules, attributes, strict=True):
                vars(module).clear()
                vars(module).update(before)
            for module, name, buffer in buffers:
                setattr(module, name, buffer)
            self.engine.after_extra_pass()

    @torch.compiler.disable
    def enter(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], stack: ExitStack
    ) -> Call | None:
        if self._busy or not torch.is_grad_enabled():
            return None
        device, is_whole = self.engine.ranks.device, module in (self.engine.outermost, self._inner)
        if is_whole and hasattr(self._inner, "training_step") and not inspect.ismethod(self._inner.forward):
            return None  # Lightning has put `training_step` in place of `forward`, to pass through a wrapper
        if (before := self.before_next) is not None:
            self.before_next = None
            before()
        generators = [torch.get_rng_state()]
        if device.type != "cpu":
            generators.append(torch.get_device_module(device).get_rng_state(device))
        kept_args, kept_kwargs = map_tensors((args, kwargs), Tensor.detach)
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        module = self.engine.model if is_whole else module
        call = Call(
            module, kept_args, kept_kwargs, device, generators, autocast, self.micro_batch, module.training
        )
        if is_whole:
            call.entry = self.engine.replayed
        elif self.engine.is_flat:
            call.entry = partial(self._through_the_engine, module)
        if self._bytes > _MOST_BYTES:
            self.of_step.pop()
        self._bytes += generators[0].nbytes + sum(
            x.numel() * x.itemsize for _, x in named_tensors((args, kwargs))
        )
        self.of_step.append(call)
        self._busy = self._seen = True
        stack.callback(setattr, self, "_busy", False)
        for observer in self.observers:
            if (context := observer(call)) is not None:
                stack.enter_context(context)
        return call

    @torch.compiler.disable
    def leave(self, call: Call, output: Any, stack: ExitStack) -> None:
        # Copies, since the Trainer multiplies the loss by the number of ranks in place.
        call.losses = {name: x.detach().clone() for name, x in losses_in(output).items()}
        stack.close()

    def _through_the_engine(self, part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """FSDP1 and ZeRO gather the weights only inside a call of the whole model."""
        with replaced(self._inner, forward=part):
            return self.engine.replayed(*args, **kwargs)


def losses_in(output: Any) -> dict[str, Tensor]:
    """The single numbers at the top of a model's output, with any that is called `loss` first."""
    if isinstance(output, Tensor):
        output = {"loss": output}
    items = (
        output.items()
        if isinstance(output, Mapping)
        else enumerate(output)
        if isinstance(output, tuple | list)
        else ()
    )
    found = {
        str(name): x for name, x in items if isinstance(x, Tensor) and not x.ndim and x.is_floating_point()
    }
    found = {name: x for name, x in found.items() if x.requires_grad or not torch.is_grad_enabled()}
    return {"loss": found["loss"], **found} if "loss" in found else found


class _Entry:
    """Where `module(...)` enters. Unlike a hook, it is outside compiled code, and in no copy or pickle."""

    def __init__(self, calls: Calls, module: nn.Module, inner: Callable[..., Any] | None) -> None:
        self.calls, self.module, self.inner = weakref.ref(calls), weakref.ref(module), inner

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        calls, module, stack = self.calls(), self.module(), ExitStack()
        assert module is not None
        call = None if calls is None else calls.enter(module, args, kwargs, stack)
        output = None
        try:
            output = (self.inner or torch_private.plain_call(module))(*args, **kwargs)
        finally:
            if calls is not None and call is not None:
                calls.leave(call, output, stack)
        return output

    def __bool__(self) -> bool:
        """Whether the module is compiled, which is what torch keeps in this place."""
        return self.inner is not None

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


def _stand_in(attribute: Any) -> Any:
    """A copy of whatever a forward pass may change in place."""
    if isinstance(attribute, torch.Generator):
        return attribute.clone_state()
    if type(attribute) is Tensor and attribute.numel() < _MOST_BYTES // 64:
        is_freed = attribute.layout == torch.strided and not attribute.untyped_storage().size()  # by FSDP1
        return attribute if is_freed else attribute.clone()
    return copy.copy(attribute) if isinstance(attribute, list | dict | set | deque) else attribute


def _parts(model: nn.Module) -> list[nn.Module]:
    """The outermost modules below `model` that have weights and can be called."""
    parts = []
    for child in model.children():
        if type(child).forward is nn.Module.forward:
            parts += _parts(child)
        elif next(child.parameters(), None) is not None:
            parts.append(child)
    return parts


@cache
def _parameter_names(forward: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
