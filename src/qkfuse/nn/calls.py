"""Recognises attention in code that knows nothing of qkfuse, from the torch functions that it calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qkfuse.nn.split import is_sharded

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

HIDDEN_SCORE = -5e3
"""A score below this is a masked key. The weakest mask in common use adds -1e4."""
_SDPA = F.scaled_dot_product_attention
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm)
_BIASED_MATMULS = (torch.baddbmm, Tensor.baddbmm)
_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax, torch.special.softmax)
_KEPT_PRODUCTS = 4
MULTIHEAD_ARGUMENTS = (
    "query",
    "key",
    "value",
    "embed_dim_to_check",
    "num_heads",
    "in_proj_weight",
    "in_proj_bias",
    "bias_k",
    "bias_v",
    "add_zero_attn",
    "dropout_p",
    "out_proj_weight",
    "out_proj_bias",
    "training",
    "key_padding_mask",
    "need_weights",
    "attn_mask",
    "use_separate_proj_weight",
    "q_proj_weight",
    "k_proj_weight",
    "v_proj_weight",
    "static_k",
    "static_v",
    "average_attn_weights",
    "is_causal",
)


class SdpaCall(NamedTuple):
    """The arguments of `scaled_dot_product_attention`, under their own names."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def logit_scale(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def run(self) -> Tensor:
        return F.scaled_dot_product_attention(*self[:6], scale=self.scale, enable_gqa=self.enable_gqa)


class Product(NamedTuple):
    """A matmul or einsum of two activations, which may be q·kᵀ."""

    left: Tensor
    right: Tensor
    equation: str | None
    shape: torch.Size

    def sides(self) -> tuple[Tensor, Tensor] | None:
        """q and k as [..., tokens, d], with leading axes that broadcast. None if it has another form."""
        if self.equation is None:
            return self.left, self.right.mT
        inputs, arrow, output = self.equation.replace(" ", "").partition("->")
        spread = "ΑΒΓΔΕΖΗΘ"[: len(self.shape) - len(output.replace("...", ""))]  # the axes of "..."
        output = output.replace("...", spread)
        if not arrow or len(output) < 3:
            return None
        named = []
        for axes, x in zip(inputs.split(","), (self.left, self.right), strict=True):
            unnamed = x.ndim - len(axes.replace("...", ""))
            named.append((axes.replace("...", spread[len(spread) - unnamed :]), x))
        if output[-2] not in named[0][0]:
            named = named[::-1]
        q = _arranged(*named[0], output[:-2], output[-2])
        k = _arranged(*named[1], output[:-2], output[-1])
        return None if q is None or k is None or q.shape[-1] != k.shape[-1] else (q, k)


def _arranged(axes: str, x: Tensor, leading: str, token: str) -> Tensor | None:
    summed = [axis for axis in axes if axis not in leading + token]
    if token not in axes or len(summed) != 1:
        return None
    x = x.permute([axes.index(axis) for axis in leading + token + summed[0] if axis in axes])
    return x[tuple(slice(None) if axis in axes else None for axis in leading)]


class SoftmaxCall(NamedTuple):
    """A softmax over the keys, in attention that is written by hand."""

    scores: Tensor
    """Its input: the product after the model's scale, bias and mask."""
    product: Product
    softmax: Callable[[Tensor], Tensor]
    """The model's own call, for other scores."""

    def sides(self) -> tuple[Tensor, Tensor]:
        sides = self.product.sides()
        assert sides is not None
        return sides


class AttentionCalls(TorchFunctionMode):
    """Hands each attention call to a method, whose result the model gets. The mode is off inside them.

    `torch.compile(fullgraph=True)` can trace it, if it is made and entered inside the compiled code.
    """

    def __init__(self, *, changes_products: bool = False) -> None:
        super().__init__()
        self.changes_products = changes_products
        self.products: list[Product] = []
        self.weights_shape: torch.Size | None = None
        """Of the latest softmax, until its product with v has passed."""

    def on_sdpa(self, call: SdpaCall) -> Tensor:
        return call.run()

    def on_softmax(self, call: SoftmaxCall) -> Tensor:
        return call.softmax(call.scores)

    def on_multihead(self, arguments: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        """`nn.MultiheadAttention`, which comes as one call with its projections."""
        return F.multi_head_attention_forward(**arguments)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            return self.on_sdpa(SdpaCall(*args, **kwargs))
        if func is _SDPA and args and is_sharded(args[0]):
            return self._in_context_parallel(args[0], SdpaCall(*args, **kwargs))
        if func is F.multi_head_attention_forward:
            names = MULTIHEAD_ARGUMENTS[: len(args)]
            return self.on_multihead({**dict(zip(names, args, strict=True)), **kwargs})
        if func is Tensor.unflatten:  # the compiler cannot trace this method under a mode
            return torch.unflatten(*args, **kwargs)
        if func in _SOFTMAXES and args:
            product = self._product_behind(args[0], args[1] if len(args) > 1 else kwargs.get("dim"))
            if product is not None:
                self.products, self.weights_shape = [], args[0].shape
                return self.on_softmax(SoftmaxCall(args[0], product, lambda x: func(x, *args[1:], **kwargs)))
        if func in _BIASED_MATMULS and self.changes_products:
            return self._biased_product(*args, **kwargs)
        result = func(*args, **kwargs)
        if func in _MATMULS and len(args) == 2:
            return self._keep(args, None, result)
        if func in _BIASED_MATMULS:
            return self._keep(
                [*args[1:], *(kwargs[n] for n in ("batch1", "batch2") if n in kwargs)], None, result
            )
        if func is torch.einsum and isinstance(args[0], str):
            return self._keep(args[1] if isinstance(args[1], list | tuple) else args[1:], args[0], result)
        return result

    def _in_context_parallel(self, like: "DTensor", call: SdpaCall) -> Tensor:
        """torch's stand-in for SDPA has wrapped this rank's tokens. `SdpaCall.run` goes through it again."""
        own: list[Any] = [x.to_local() if is_sharded(x) else x for x in call]
        return like.from_local(self.on_sdpa(SdpaCall(*own)), like.device_mesh, like.placements)

    def _biased_product(
        self, bias: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
    ) -> Tensor:
        scores = alpha * self._keep((batch1, batch2), None, batch1 @ batch2)
        return scores + beta * bias if beta else scores

    def _keep(self, operands: Sequence[Tensor], equation: str | None, result: Tensor) -> Tensor:
        if len(operands) != 2 or min(operands[0].ndim, operands[1].ndim, result.ndim) < 3:
            return result
        weights, self.weights_shape = self.weights_shape, None
        if weights is not None and weights.numel() in (operands[0].numel(), operands[1].numel()):
            return result
        product = Product(operands[0], operands[1], equation, result.shape)
        self.note_product(product, result)
        return self.on_product(product, result)

    def on_product(self, product: Product, result: Tensor) -> Tensor:
        """With `changes_products`, the result has no bias yet, also where it comes from `baddbmm`."""
        return result

    def note_product(self, product: Product, result: Tensor) -> None:
        self.products = [*self.products[1 - _KEPT_PRODUCTS :], product]

    def may_come_from(self, scores: Tensor, product: Product) -> bool:
        fits = product.shape[-1] == scores.shape[-1] and product.shape.numel() == scores.numel()
        return fits and product.sides() is not None

    def _product_behind(self, scores: Tensor, dim: int | None) -> Product | None:
        """The first that fits, since a term for relative positions comes after q·kᵀ."""
        if scores.ndim < 3 or dim not in (-1, scores.ndim - 1):
            return None
        for product in self.products:
            if self.may_come_from(scores, product):
                return product
        return None
