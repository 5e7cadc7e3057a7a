"""`Observer`: sees each torch function and module that a forward pass calls, and changes none of them."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from qkfuse import torch_private
from qkfuse.nn import Attention
from qkfuse.nn.split import is_sharded
from qkfuse.ops.numerics import no_autocast
from qkfuse.signals.observe import callers, kernels, products
from qkfuse.signals.observe.findings import AttentionCall, Head, Listener, Router
from qkfuse.signals.observe.logits import Logits, Routing, pick
from qkfuse.signals.observe.modules import Modules, Running, class_name
from qkfuse.signals.observe.operations import SOFTMAXES, Operation, plain_name
from qkfuse.signals.observe.scores import Scores
from qkfuse.signals.tensors import local, named_tensors

Content = Scores | Logits | Routing
_KERNELS: dict[str, Callable[..., AttentionCall]] = {
    "scaled_dot_product_attention": kernels.read_sdpa,
    "multi_head_attention_forward": kernels.read_mha,
    "flex_attention": kernels.read_flex,
}
_WANTED = _KERNELS.keys() | products.PRODUCTS | SOFTMAXES | {"embedding", "linear_cross_entropy"}
_UNTRACED = "the input of its softmax could not be traced to q·k"


def _is_attention_kernel(name: str) -> bool:
    return "attn" in name or "attention" in name


class Observer(TorchFunctionMode):
    """A context in which `listener` hears what the model's uncompiled forward pass does.

    An error in reading a call never reaches the model: the listener hears of it as `unmeasured`.
    """

    def __init__(self, model: nn.Module, listener: Listener) -> None:
        super().__init__()
        self.modules, self.listener = Modules(model), listener
        self._contents = WeakIdKeyDictionary()
        """Tensor -> `Content`."""
        self._kernel: FrameType | None = None
        self._kernel_is_read = self._busy = False
        self._hooks = ExitStack()
        self._thread: int | None = None

    def __enter__(self) -> Self:
        # Hooks on the modules themselves would be seen by code that then leaves its fused kernel.
        self._hooks.enter_context(register_module_forward_pre_hook(self._enter))
        self._hooks.enter_context(register_module_forward_hook(self._leave, always_call=True))
        for module, path in self.modules.paths.items():
            if isinstance(module, torch.jit.ScriptModule) and "Attention" in class_name(module):
                self.listener.unmeasured(path, "attention, since it is TorchScript")
        self._thread = threading.get_ident()
        super().__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def stop(self) -> None:
        """It may be called in the middle of the forward pass."""
        self._thread = self._kernel = None
        self._hooks.close()
        self._contents.clear()
        torch_private.remove_function_mode(self)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._busy or self._thread != threading.get_ident():
            return func(*args, **kwargs)
        name = plain_name(getattr(func, "__name__", ""))
        is_read = self._is_read_already(sys._getframe(1))
        output = self.run(func, args, kwargs)
        followed = self._followed(args, kwargs) if self._contents else None
        if is_read and followed is not None:  # such as logits that an installed cap takes
            with self._aside():
                self._read_result(followed[0])
        elif not is_read and (followed is not None or name in _WANTED or _is_attention_kernel(name)):
            with self._aside():
                self._read(name, args, kwargs, output, followed)
        return output

    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return func(*args, **kwargs)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Selective checkpointing replays a pass's operations by their order, so it must not see ours."""
        self._busy = True
        try:
            with torch_private.without_dispatch_modes(), torch.no_grad():
                yield
        except Exception as error:  # noqa: BLE001, since the model's own pass is sound
            self.modules.note_attention()
            self.listener.unmeasured(self.modules.path, f"a call that could not be read ({error!r:.200})")
        finally:
            self._busy = False

    def _is_read_already(self, frame: FrameType) -> bool:
        """Whether this operation is a part of an installed layer, or of a kernel that was read as a whole."""
        kind, caller = callers.outermost_caller(frame) or (None, None)
        if kind == "installed" or caller is None:
            self._kernel = None
            if kind == "installed":
                self.modules.note_attention()
            return kind == "installed"
        if caller is not self._kernel:
            self._kernel, self._kernel_is_read = caller, kind == "flash"
            with self._aside():
                if kind == "flash":
                    self._attention(lambda: kernels.read_flash(callers.arguments(caller)))
                else:
                    self._kernel_is_read = self._fused_loss(callers.arguments(caller))
        return self._kernel_is_read

    def _followed(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Tensor, Content] | None:
        first = args[0] if args else kwargs.get("input")
        for x in first if isinstance(first, list | tuple) else (first, *args[1:3]):
            if isinstance(x, Tensor) and (content := self._contents.get(x)) is not None:
                return x, content
        return None

    def _read(
        self,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        output: Any,
        followed: tuple[Tensor, Content] | None,
    ) -> None:
        if name in _KERNELS:
            self._attention(lambda: _KERNELS[name](*args, **kwargs))
        elif name == "embedding":
            self.modules.note_embedding(self.modules.module, len(args[1]))
        elif name == "linear_cross_entropy":
            self._fused_loss(
                {**dict(zip(("input", "linear_weight", "target"), args, strict=False)), **kwargs}
            )
        elif name in products.PRODUCTS:
            self._product(name, args, kwargs, output)
        elif _is_attention_kernel(name):
            self._attention(f"qkfuse does not know the kernel {name}")
        elif followed is not None:
            output = output[-1] if isinstance(output, tuple) and output else output
            if isinstance(output, Tensor):
                self._follow(Operation(name, args, kwargs, followed[0], output), followed[1])
        else:
            self._untraced_softmax(output)

    def _product(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], output: Tensor) -> None:
        if not output.is_floating_point() or output.ndim < 2 or not output.numel():
            return
        if (product := products.product_of_activations(name, args, kwargs, output)) is None:
            self._layer_output(output)
        elif (sides := product.sides()) is not None:
            q = sides[0].expand(*output.shape[:-1], -1)
            self._contents[output] = Scores(q, sides[1], output.shape, kwargs.get("alpha", 1.0))

    def _layer_output(self, output: Tensor) -> None:
        modules, size = self.modules, output.shape[-1]
        routes = modules.may_be_router(size)
        if modules.may_be_head(size) and not (routes and modules.is_named_router()):
            self._contents[output] = Logits(Head(modules.path, modules.module))
        elif routes:
            self._contents[output] = Routing(Router(modules.path, local(output.detach())))

    def _follow(self, operation: Operation, content: Content) -> None:
        if not isinstance(content, Scores):
            after: Content | None = content.after(operation, self.listener)
        elif content.ends_at(operation):
            batch, module = self.modules.batch(content.shape[-2]), self.modules.owner().module
            del self._contents[operation.x]
            self._attention(lambda: content.call(operation.x, module, batch))
            return
        else:
            after = content.after(operation)
            if operation.name in SOFTMAXES:
                self._attention(_UNTRACED)
        if after is not None:
            self._contents[operation.output] = after
        elif operation.output is operation.x:  # it was changed in place
            del self._contents[operation.x]

    def _untraced_softmax(self, output: Tensor) -> None:
        is_square = output.ndim == 4 and output.shape[2] == output.shape[3]
        if (is_square and self.modules.has_heads(output.shape[1])) or (
            output.ndim > 2 and self.modules.missed_attention()
        ):
            self._attention(_UNTRACED)

    def _attention(self, read: Callable[[], AttentionCall] | str) -> None:
        """In place of `read`, a text says why the call cannot be read."""
        modules = self.modules
        modules.note_attention()
        layer = getattr(modules.owner().module, "qkfuse", None)
        if isinstance(layer, Attention) and getattr(layer, "measurable", True):
            return  # `install` measures it
        place = modules.next_place()
        if isinstance(read, str):
            self.listener.unmeasured(place.name, f"attention, since {read}")
        elif (call := read()).q.numel() and call.k.numel():
            self.listener.attention(place, call)

    def _fused_loss(self, given: Mapping[str, Any]) -> bool:
        if (found := callers.read_fused_loss(given)) is None:
            return False
        hidden, weight, bias, target = found
        if not self.modules.is_vocabulary(len(weight)) or is_sharded(weight):
            return False
        if given.get("shift"):  # cut-cross-entropy's: each position predicts a later label
            hidden, target = hidden[..., : -int(given["shift"]), :], target[..., int(given["shift"]) :]
        ignored = -100 if given.get("ignore_index") is None else given["ignore_index"]
        head = Head(self.modules.path, self.modules.module, tuple(hidden.shape[:-1]), target, ignored, True)
        with no_autocast(weight):  # which would copy the weight, and keep the copy for the model's own use
            self.listener.logits(
                head, lambda tokens: F.linear(pick(hidden, tokens).to(weight.dtype), weight, bias), weight.T
            )
        return True

    def _enter(self, module: nn.Module, args: Sequence[Any]) -> None:
        if self._thread != threading.get_ident() or module not in self.modules.paths:
            return
        self._busy = True
        first = next((x for x in args if isinstance(x, Tensor) and not x.is_nested), None)
        self.modules.running.append(Running(module, None if first is None else first.shape))
        self._busy = False
        if isinstance(module, nn.Linear) and any(map(is_sharded, module.parameters(False))):
            self._hooks.enter_context(module.register_forward_hook(self._leave_split_layer))

    def _leave_split_layer(self, module: nn.Module, args: Sequence[Any], output: Any) -> None:
        """Tensor parallel gathers a layer's output in a hook of its own, which runs after `_leave`."""
        if self._thread == threading.get_ident():
            self.modules.running.append(Running(module, None))
            self._leave(module, args, output)

    def _leave(self, module: nn.Module, args: Sequence[Any], output: Any) -> None:
        modules = self.modules
        if self._thread != threading.get_ident() or len(modules.running) < 2 or modules.module is not module:
            return
        with self._aside():
            # An adapter, a quantised layer or one split over ranks hides its product.
            is_layer = isinstance(output, Tensor) and output.shape[-1:] == (
                getattr(module, "out_features", None),
            )
            if is_layer and output.ndim > 1 and output not in self._contents:
                self._layer_output(output)
            if output is not None and modules.missed_attention():
                modules.note_attention()
                self.listener.unmeasured(
                    modules.path, f"attention, since {class_name(module)} called no known kernel or softmax"
                )
            if modules.running[-1].attention_calls:  # or its products would keep their factors alive
                for x in [x for x, content in self._contents.items() if isinstance(content, Scores)]:
                    del self._contents[x]
            if len(modules.running) == 2:
                self._read_result(output)
            self.listener.output(module, output)
        modules.running.pop()

    def _read_result(self, output: Any) -> None:
        """Logits that the model returns are a head's, whatever the script does with them."""
        for _, x in named_tensors(output):
            if isinstance(content := self._contents.get(x), Logits):
                content.read(x, self.listener)
                content.head.is_used = True
