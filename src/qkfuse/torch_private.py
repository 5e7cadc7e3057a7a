"""The private names of torch that the modules and the hooks use. tests/test_private_names.py pins each."""

import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Hook = Callable[..., object]
T = TypeVar("T")


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raises unless `condition` is true. The host does not wait, and compiled code keeps the check."""
    torch._assert_async(condition, message)


def compiler_errors() -> tuple[type[Exception], ...]:
    """What a function compiled with `fullgraph=True` raises when it cannot be built."""
    from torch._dynamo import exc  # slow to import

    return exc.TorchDynamoException, exc.FailOnRecompileLimitHit


def in_context_parallel() -> bool:
    """Whether torch's `context_parallel` is active. It puts a function of its own in place of SDPA."""
    attention = F.scaled_dot_product_attention
    if attention is torch._C._nn.scaled_dot_product_attention:
        return False
    return attention.__module__.startswith("torch.distributed")


def forward_hooks(module: nn.Module) -> list[Hook]:
    return list(module._forward_hooks.values())


def all_hooks(module: nn.Module) -> list[Hook]:
    """Those before and after the module's forward and backward passes."""
    kinds = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return [hook for kind in kinds for hook in kind.values()]


def run_last(module: nn.Module, is_wanted: Callable[[Hook], bool]) -> None:
    """Move the wanted forward hook behind the module's other ones."""
    hooks = module._forward_hooks
    if len(hooks) > 1 and not is_wanted(list(hooks.values())[-1]):
        hooks.move_to_end(next(key for key, hook in hooks.items() if is_wanted(hook)))  # type: ignore[attr-defined]


def remove_forward_hooks(module: nn.Module, is_wanted: Callable[[Hook], bool]) -> None:
    """Before and after the forward pass. A hook's own handle would not follow a copy of the module."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if is_wanted(hook)]:
            del hooks[key]


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)`, by `module.compile()`, or by a compiled `forward` of its own."""
    own_forward = hasattr(vars(module).get("forward"), "get_compiler_config")
    return own_forward or "_orig_mod" in module._modules or bool(call_entry(module))


def state_view(module: nn.Module) -> nn.Module:
    """A bare module that always shows the children and buffers of `module`, and keeps nothing else alive."""
    view = nn.Module()
    view._modules, view._buffers = module._modules, module._buffers
    return view


version: Callable[[Tensor], int] = attrgetter("_version")
"""It goes up with each write in place. It is read for every gradient in every step."""


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def saved_by(node: Node, name: str) -> Any:
    """What an autograd node keeps for its backward pass. None if reading it would run a checkpoint again."""
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
        return None
    return getattr(node, f"_saved_{name}")


def call_entry(module: nn.Module) -> Callable[..., Any] | None:
    """What `module(...)` calls in place of `plain_call(module)`. `module.compile()` sets it."""
    return vars(module).get("_compiled_call_impl")


def set_call_entry(module: nn.Module, entry: Callable[..., Any] | None) -> None:
    vars(module)["_compiled_call_impl"] = entry


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """The module's hooks and its `forward`."""
    return module._call_impl


def compiled_inner(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile(module)` wrapped."""
    return module._modules.get("_orig_mod")


def stop_broadcasting(ddp: nn.parallel.DistributedDataParallel, buffers: list[str]) -> None:
    ddp.parameters_to_ignore.update(buffers)
    ddp._assign_modules_buffers()


class OperationWatcher(TorchDispatchMode):
    """A context in which `saw(name, inputs, output)` hears of each of torch's operations."""

    def __init__(self, saw: Callable[[str, Any, Any], None]) -> None:
        super().__init__()
        self.saw = saw

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = operation(*args, **(kwargs or {}))
        self.saw(operation.overloadpacket.__name__, args, output)
        return output


def wrap_autograd_engine(wrap: Callable[[Hook], Hook]) -> None:
    """Wraps the call under every `backward` and `grad`: (outputs, gradients, _, _, inputs, **options)."""
    torch.autograd._engine_run_backward = wrap(torch.autograd._engine_run_backward)  # type: ignore[assignment]


def wrap_inside(function: Any, wrap: Callable[[Hook], Hook]) -> bool:
    """Wraps what one of torch's decorators calls, so that even earlier references to `function` lead there.

    It works on an optimizer's `step`, inside its hooks, and on `clip_grad_norm_`. Returns whether it did.
    """
    code = getattr(function, "__code__", None)
    if code is None or code.co_freevars != ("func",) or function.__globals__["__name__"][:6] != "torch.":
        return False
    (cell,) = function.__closure__
    cell.cell_contents = wrap(cell.cell_contents)
    return True


def compiles_one_graph() -> bool:
    """Whether the code that is being compiled may not break its graph. Only for use while it is traced."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().one_graph


def joins_uneven_inputs(ddp: nn.parallel.DistributedDataParallel) -> bool:
    """Whether the model is inside a `Join`, which lets some ranks take fewer steps."""
    return ddp._join_config.enable


def without_dispatch_modes() -> AbstractContextManager[object]:
    """A context whose operations selective checkpointing, a FLOP counter and the like do not see."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def remove_function_mode(mode: TorchFunctionMode) -> None:
    """Wherever it stands among the active ones, if it does."""
    active = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for each in reversed(active):
        if each is not mode:
            torch._C._push_on_torch_function_stack(each)


@contextmanager
def on_entering_compiled_code(before: Callable[[], None]) -> Iterator[None]:
    """`before` runs whenever this thread calls what `torch.compile` returned, ahead of its guards."""
    from torch._dynamo import eval_frame  # slow to import

    choose, thread = eval_frame._callback_from_stance, threading.get_ident()

    def announced(callback: Any) -> Any:
        if callback is not None and threading.get_ident() == thread:
            before()
        return choose(callback)

    eval_frame._callback_from_stance = announced
    try:
        yield
    finally:
        eval_frame._callback_from_stance = choose


def is_inside_compiled_call() -> bool:
    """Also where the compiler has been turned off for a while."""
    return any(frame.f_code.co_name == "compile_wrapper" for frame, _ in traceback.walk_stack(None))


def flex_scores(
    scores: Tensor,
    score_mod: Callable[..., Tensor],
    mask_mod: Callable[..., Tensor],
    indices: Sequence[Tensor],
) -> Tensor:
    """What FlexAttention's softmax takes. `indices` has the rows, heads, queries and keys of `scores`."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex  # slow to import
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv

    with TransformGetItemToIndex():
        visible = _vmap_for_bhqkv(mask_mod, prefix=())(*indices)
        return _vmap_for_bhqkv(score_mod, prefix=(0,))(scores, *indices).where(visible, -torch.inf)


class StateEvents(nn.Module):
    """Tells a subclass of casts, moves and loads. torch has no public hook for casts and moves."""

    def around_conversion(self, convert: Callable[[], object]) -> None:
        """Stands around `to`, `bfloat16`, `to_empty` and the like, whose work `convert` does."""
        convert()

    def converted_too(self) -> list[nn.Module]:
        """Modules outside the tree that are cast and moved with this one."""
        return []

    def before_save(self) -> None:
        """Runs before this module's tensors, and its children's, go into a state dict."""

    def before_load(self, state: dict[str, Tensor], prefix: str) -> None:
        """Runs before this module's tensors, and its children's, are loaded from `state`."""

    def after_load(self) -> None:
        """Runs once this module's own tensors are loaded."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "StateEvents":  # type: ignore[override]
        apply = super()._apply
        self.around_conversion(lambda: apply(fn, recurse))
        for module in self.converted_too():
            module._apply(fn)
        return self

    def _save_to_state_dict(self, *args: object, **kwargs: object) -> None:
        self.before_save()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Tensor], prefix: str, *args: object, **kwargs: object
    ) -> None:
        self.before_load(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self.after_load()


def call_with_side_effects(function: Callable[[], T]) -> T:
    """For side effects that backward need not repeat. Compiled checkpointing would refuse them."""
    if not torch.compiler.is_compiling():
        return function()
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function)


def as_plain_tensors() -> AbstractContextManager[object]:
    """Inside it, the `__torch_function__` of a subclass of Tensor is not called."""
    return torch._C.DisableTorchFunctionSubclass()


def saved_tensor_packer() -> object:
    """What now decides how autograd keeps tensors. Activation checkpointing puts its own in place."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None else hooks[0]


def never_compile_alone(function: Callable[..., object]) -> None:
    """Compiled code still traces through it. As a hook on a compiled model, it gets no graph of its own."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


@contextmanager
def on_measuring_norms(hear: Callable[[Sequence[Tensor], Sequence[Tensor]], None]) -> Iterator[None]:
    """`hear(tensors, norms)` is told of the 2-norms that `clip_grad_norm_` takes. Not for compiled code."""
    measure = torch._foreach_norm

    def heard(tensors: Any, order: Any = 2, *args: Any, **kwargs: Any) -> Any:
        norms = measure(tensors, order, *args, **kwargs)
        if order == 2:
            hear(tensors, norms)
        return norms

    torch._foreach_norm = heard  # type: ignore[assignment]
    try:
        yield
    finally:
        torch._foreach_norm = measure


compiler_callback: Callable[[], object] = torch._C._dynamo.eval_frame.get_eval_frame_callback
"""None unless the frames that begin now may be compiled. It is no frame itself."""
