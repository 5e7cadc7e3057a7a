"""Wraps the calls of torch that make up a training step, and tells the session of each.

A wrapper passes its arguments and result on unchanged. Only an optimizer's update may be withheld.
"""

import os
from collections.abc import Callable
from functools import cache, wraps
from types import GeneratorType
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from qkfuse import torch_private
from qkfuse.errors import RunError
from qkfuse.integrations.script.session import Call, Session

T = TypeVar("T")
Function = Callable[..., Any]
session = Session()


class _Where:
    """What is running now. It is shared by all threads, since a GPU's backward pass has one of its own."""

    in_qkfuse = in_forward = in_backward = in_step = False
    module_call: Function | None = None
    """torch's `Module.__call__`, while ours stands in its place."""


class _Withheld(BaseException):
    """Leaves an optimizer's `step` just after its closure, so that it updates nothing."""


@torch.compiler.disable
def tell(event: Callable[..., T], *args: Any) -> T | None:
    """Runs an event of the session's. What that does with torch is not itself watched, nor compiled."""
    if _Where.in_qkfuse:
        return None
    _Where.in_qkfuse = True
    try:
        return event(*args)
    except Exception as error:
        if session.host is None:
            raise
        session.host.failed(error)
        return None
    finally:
        _Where.in_qkfuse = False


def follow(optimizer: Optimizer) -> None:
    _wrap_torch()
    _wrap_scalers()
    kind = type(optimizer)
    if kind.step not in _wrapped_steps:
        if not torch_private.wrap_inside(kind.step, _watched_step):
            kind.step = _watched_step(kind.step)  # type: ignore[method-assign]
        _wrapped_steps.add(kind.step)
    session.follow(optimizer)
    _await_forward()


_wrapped_steps: WeakSet[Function] = WeakSet()


@cache
def _wrap_torch() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _await_forward(False))  # a data worker trains nothing
    torch_private.wrap_autograd_engine(_watched_backward)
    torch_private.wrap_inside(nn.utils.clip_grad_norm_, _watched_clip)
    wrappers = [
        (GradScaler, "step", _watched_scaler_step),
        (Optimizer, "state_dict", _followed_by(session.saved)),
        (Optimizer, "load_state_dict", _followed_by(session.loaded)),
    ]
    for owner, name, wrap in wrappers:
        setattr(owner, name, wrap(getattr(owner, name)))


@cache
def _wrap_scaler(kind: type[GradScaler]) -> None:
    for name, wrap in (("scale", _watched_scale), ("unscale_", _watched_unscale)):
        if name in vars(kind):
            setattr(kind, name, wrap(vars(kind)[name]))


def _wrap_scalers() -> None:
    """FSDP1's has methods of its own, and may be imported at any time before the first forward pass."""
    for kind in (GradScaler, *GradScaler.__subclasses__()):
        _wrap_scaler(kind)


def _like(original: Function) -> Callable[[Function], Function]:
    """For a wrapper that is never compiled itself. What it calls still may be."""
    return lambda wrapper: wraps(original)(torch.compiler.disable(wrapper, recursive=False))


@torch.compiler.disable
def _await_forward(allowed: bool = True) -> None:
    """`Module.__call__` is ours only until the session has seen the forward passes that it waits for."""
    wanted = allowed and session.awaits_forward()
    if wanted and _Where.module_call is None:
        _Where.module_call = nn.Module.__call__
        nn.Module.__call__ = _watched_call(nn.Module.__call__)  # type: ignore[method-assign]
    elif not wanted and _Where.module_call is not None:
        nn.Module.__call__, _Where.module_call = _Where.module_call, None  # type: ignore[method-assign]


@torch.compiler.disable
def _before_forward(call: Call) -> None:
    _wrap_scalers()
    if torch.is_grad_enabled():  # one rank may evaluate alone
        tell(session.before_forward, call)
    # Code that is compiled now would depend on our `__call__`, and be compiled again without it.
    _await_forward(not any(map(torch_private.is_compiled, call.module.modules())))


def _watched_call(call: Function) -> Function:
    @wraps(call)
    def watched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _Where.in_qkfuse or _Where.in_forward or not _Where.module_call:
            return call(module, *args, **kwargs)
        _Where.in_forward = True
        try:
            _before_forward(Call(module, args, kwargs))
            return call(module, *args, **kwargs)
        finally:
            _Where.in_forward = False
            _await_forward()

    torch_private.never_compile_alone(watched)  # `torch.compile(model)` keeps the `__call__` that it finds
    return watched


def _watched_backward(run: Function) -> Function:
    @_like(run)
    def watched(outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        seen = None
        if session.trails and not _Where.in_backward:
            only_for = None if kwargs.get("accumulate_grad") else args[2]
            seen = tell(session.before_backward, outputs, gradients, only_for)
        if seen is None:
            return run(outputs, gradients, *args, **kwargs)
        _Where.in_backward = True  # reentrant checkpointing runs backward passes inside this one
        try:
            result = run(outputs, gradients, *args, **kwargs)
        finally:
            _Where.in_backward = False
        tell(session.after_backward, *seen)
        return result

    return watched


def _watched_clip(clip: Function) -> Function:
    @_like(clip)
    def watched(parameters: Any, max_norm: float, norm_type: Any = 2.0, *args: Any, **kwargs: Any) -> Tensor:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        loops = tell(session.before_clip, listed, float(norm_type))
        # torch warns of an empty generator, which is a common mistake.
        given = parameters if isinstance(parameters, GeneratorType) and not listed else listed
        if loops and torch_private.compiler_callback() is None:
            with loops[0].watch.gradients.during_clipping():
                norm = clip(given, max_norm, norm_type, *args, **kwargs)
        else:
            norm = clip(given, max_norm, norm_type, *args, **kwargs)
        tell(session.after_clip, loops or (), norm)
        return norm

    return watched


def _watched_scale(scale: Function) -> Function:
    @_like(scale)
    def watched(scaler: GradScaler, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if scaled is not outputs:
            tell(session.scaled, scaler, scaled)
        return scaled

    return watched


def _watched_unscale(unscale: Function) -> Function:
    @_like(unscale)
    def watched(scaler: GradScaler, optimizer: Optimizer) -> None:
        unscale(scaler, optimizer)
        tell(session.unscaled, optimizer)

    return watched


def _watched_scaler_step(step: Function) -> Function:
    @_like(step)
    def watched(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        updates = session.updates
        result = step(scaler, optimizer, *args, **kwargs)
        if session.updates == updates and not _Where.in_step:  # the scaler never called the optimizer
            tell(session.before_update, optimizer)
            tell(session.after_update, optimizer)
        return result

    return watched


def _followed_by(event: Callable[[Optimizer], None]) -> Callable[[Function], Function]:
    def wrap(method: Function) -> Function:
        @_like(method)
        def watched(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            result = method(optimizer, *args, **kwargs)
            tell(event, optimizer)
            return result

        return watched

    return wrap


def _watched_step(step: Function) -> Function:
    @_like(step)
    def uncompiled(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if _Where.in_backward:
            tell(session.step_in_backward, optimizer)
        if _Where.in_step or _Where.in_backward or _Where.in_qkfuse:  # as when one optimizer wraps another
            return step(optimizer, *args, **kwargs)
        # A wrapper that is not watched, such as Lightning's, leaves the turn to the optimizer inside it.
        _Where.in_step = optimizer in session.trails
        try:
            result = _judged_step(step, optimizer, args, kwargs)
        except BaseException:
            tell(session.update_failed, optimizer)
            raise
        finally:
            _Where.in_step = False
        tell(session.after_update, optimizer)
        if _Where.module_call is not None:
            _await_forward()
        return result

    @wraps(step)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and _gives_way_to_one_graph():
            return step(*args, **kwargs)
        return uncompiled(*args, **kwargs)

    return watched


@torch.compiler.assume_constant_result
def _gives_way_to_one_graph() -> bool:
    if not torch_private.compiles_one_graph():
        return False
    error = RunError(
        "The optimizer's step is compiled with fullgraph=True, which leaves no room to judge it."
    )
    if session.host is None:
        raise error
    session.host.failed(error)
    return True


@torch.compiler.disable(recursive=False)
def _judged_step(step: Function, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """With a closure, the step is judged after the closure's first call, which holds the backward pass."""
    closure = args[0] if args else kwargs.get("closure")
    if not callable(closure):
        allowed = tell(session.before_update, optimizer) is not False
        return step(optimizer, *args, **kwargs) if allowed else None
    results: list[Any] = []

    @_like(closure)
    def judged(*closure_args: Any, **closure_kwargs: Any) -> Any:
        result = closure(*closure_args, **closure_kwargs)
        if not results:
            results.append(result)
            if tell(session.before_update, optimizer) is False:
                raise _Withheld
        return result

    try:
        if args:
            return step(optimizer, judged, *args[1:], **kwargs)
        return step(optimizer, **{**kwargs, "closure": judged})
    except _Withheld:
        return results[0]
