"""One forward pass in which the output of every linear layer is replaced by known random values.

Each such output is a leaf of the autograd graph, so the leaves behind q are the layers that make it. And what
is found does not depend on the weights, which may be zero or may have exploded.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node

from qkfuse.attach.sample import evaluating, tensors_in
from qkfuse.nn.calls import AttentionCalls, Product, SdpaCall, SoftmaxCall

_LINEAR_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_LOG_SOFTMAXES = (F.log_softmax, torch.log_softmax, Tensor.log_softmax)
_Parents = Callable[[Node], list[Node | None]]


@dataclass(eq=False)
class Cut:
    """One call of a linear layer."""

    layer: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Tensor

    @property
    def axis(self) -> int:
        return channel_axis(self.layer)


@dataclass(eq=False)
class Call:
    """One call of attention."""

    kind: Literal["sdpa", "flex", "softmax", "multihead"]
    running: tuple[nn.Module, ...]
    """The modules that it was made in, from the model down."""
    q: Tensor
    k: Tensor
    """[..., tokens, d]. For "multihead", its inputs."""
    scale: float = 1.0
    scores: Tensor | None = None
    """The input of a hand-written softmax."""
    mask: Tensor | None = None
    """That of SDPA."""
    arguments: Mapping[str, Any] | None = None
    """Those of `multi_head_attention_forward`."""

    def is_large(self, weight: Tensor) -> bool:
        """Whether a weight behind q or k is too large to be the gain of a norm."""
        heads = self.q.shape[1] if self.q.ndim == 4 else self.q.shape[:-2].numel()
        return weight.squeeze().ndim > 1 and weight.numel() > heads * self.q.shape[-1]


def channel_axis(layer: nn.Module) -> int:
    return -1 - len(layer.kernel_size) if isinstance(layer, _LINEAR_LAYERS[1:]) else -1


class Trace(AttentionCalls):
    """`run` calls the model with gradients on its weights. `change` alters a layer's random output.

    Modules in `wholes` count as one linear layer each, as a layer with an adapter must.
    """

    def __init__(
        self,
        model: nn.Module,
        run: Callable[[], object],
        wholes: Collection[nn.Module] = (),
        change: Callable[[nn.Module, Tensor], Tensor] = lambda layer, output: output,
    ) -> None:
        super().__init__()
        self.wholes, self.change = wholes, change
        self.running: list[nn.Module] = []
        self.graph_keepers: list[ExitStack] = []
        self.product_nodes: dict[int, Node | None] = {}
        self.cuts: list[Cut] = []
        self.calls: list[Call] = []
        self.holders: dict[Tensor, nn.Module] = {}
        """Each weight, as autograd saw it -> its module."""
        self.cross_entropy_inputs: list[Tensor] = []
        self.log_softmax_inputs: list[Tensor] = []
        self.has_loss = False
        self.model = model
        with ExitStack() as undo:
            for module in model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    undo.enter_context(module.register_forward_pre_hook(self._enter, prepend=True))
                    undo.enter_context(
                        module.register_forward_hook(self._leave, with_kwargs=True, always_call=True)
                    )
            with evaluating(model), torch.inference_mode(False), torch.enable_grad(), self:
                self.outputs = list(tensors_in(run()))
        self.cut_of = {cut.output: cut for cut in self.cuts}

    def _enter(self, module: nn.Module, args: object) -> None:
        if not self.running:
            self.holders = {w: each for each in self.model.modules() for w in each.parameters(False)}
        self.running.append(module)
        # Activation checkpointing would drop the graph, or run the module again when it is read.
        self.graph_keepers.append(keeper := ExitStack())
        keeper.enter_context(torch.enable_grad())
        keeper.enter_context(_saving_tensors())

    def _leave(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> Any:
        self.running.pop()
        with self.graph_keepers.pop():
            return self._cut(module, args, kwargs, output)

    def _cut(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> Any:
        if not (
            isinstance(output, Tensor) and output.is_floating_point() and self._is_linear(module, output)
        ):
            return None
        generator = torch.Generator(output.device).manual_seed(len(self.cuts))
        values = torch.empty_like(output).normal_(generator=generator)
        leaf = self.change(module, values).requires_grad_()
        self.cuts.append(Cut(module, args, kwargs, leaf))
        return leaf.clone()  # the model may write into it

    def _is_linear(self, module: nn.Module, output: Tensor) -> bool:
        if isinstance(module, _LINEAR_LAYERS) or module in self.wholes:
            return True
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is None or weight.ndim != 2 or isinstance(module, nn.Embedding):
            return False
        # A norm may have a gain for each head and channel.
        return output.shape[-1] in weight.shape and not (
            output.ndim > 3 and output.shape[-2:] == weight.shape
        )

    def note_product(self, product: Product, result: Tensor) -> None:
        self.product_nodes[id(product)] = result.grad_fn
        self.products.append(product)

    def may_come_from(self, scores: Tensor, product: Product) -> bool:
        """The graph tells for sure. A product with weights alone on the side of k is a router."""
        if not super().may_come_from(scores, product):
            return False
        sides = product.sides()
        has_keys = sides is not None and any(leaf not in self.holders for leaf in _leaves(sides[1].grad_fn))
        return has_keys and self.product_nodes[id(product)] in _nodes(scores.grad_fn)

    # Attention gets q and k with no graph, so that any gradient which still reaches them shows another use.
    def on_sdpa(self, call: SdpaCall) -> Tensor:
        self.calls.append(
            Call("sdpa", tuple(self.running), call.query, call.key, call.logit_scale, mask=call.attn_mask)
        )
        return call._replace(query=call.query.detach(), key=call.key.detach()).run()

    def on_softmax(self, call: SoftmaxCall) -> Tensor:
        scores = call.scores.detach()
        self.calls.append(Call("softmax", tuple(self.running), *call.sides(), scores=scores.clone()))
        return call.softmax(scores)

    def on_multihead(self, arguments: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        q, k = arguments["query"], arguments["key"]
        self.calls.append(Call("multihead", tuple(self.running), q, k, arguments=arguments))
        return super().on_multihead(arguments)

    def on_flex(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, ...]:
        """The output, log Z and the maxima. Only their graph matters, so SDPA stands in, with less memory."""
        self.calls.append(Call("flex", tuple(self.running), q, k, scale))
        by_query = q.new_zeros(q.shape[:-1], dtype=torch.float32)
        return SdpaCall(q.detach(), k.detach(), v, enable_gqa=True).run(), by_query, by_query

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        self.has_loss = self.has_loss or name.endswith("_loss") or "cross_entropy" in name
        if func is F.cross_entropy:
            self.cross_entropy_inputs.append(args[0])
        elif func in _LOG_SOFTMAXES and args:
            self.log_softmax_inputs.append(args[0])
        with _saving_tensors():
            if name == "flex_attention":  # torch's operator, behind the function of that name
                q, k, v, _score_mod, _block_mask, scale, *_ = args
                return self.on_flex(q, k, v, scale)
            return super().__torch_function__(func, types, args, kwargs)

    def behind(self, x: Tensor) -> tuple[list[Cut], list[Tensor]]:
        """The nearest linear layers that `x` comes from, and the weights that it meets after them."""
        leaves = _leaves(x.grad_fn)
        cuts = [self.cut_of[leaf] for leaf in leaves if leaf in self.cut_of]
        return sorted(cuts, key=self.cuts.index), [leaf for leaf in leaves if leaf in self.holders]

    def matrices_behind(self, call: Call, x: Tensor) -> list[Tensor]:
        """The large weights behind q or k, but for those that only multiply it, as a table of RoPE's does."""

        def followed(node: Node) -> list[Node | None]:
            parents = _parents(node)
            if not node.name().startswith("MulBackward"):
                return parents
            from_layers = [each for each in parents if not self.cut_of.keys().isdisjoint(_leaves(each))]
            return from_layers or parents

        return [leaf for leaf in _leaves(x.grad_fn, followed) if leaf in self.holders and call.is_large(leaf)]


def _saving_tensors() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)


def _parents(node: Node) -> list[Node | None]:
    return [parent for parent, _ in node.next_functions]


def _nodes(last: Node | None, parents: _Parents = _parents) -> set[Node]:
    waiting, seen = [last], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += parents(node)
    return seen


def _leaves(last: Node | None, parents: _Parents = _parents) -> list[Tensor]:
    return [node.variable for node in _nodes(last, parents) if hasattr(node, "variable")]


def reached_channels(ends: Sequence[Tensor], seeds: Sequence[Tensor], cuts: Sequence[Cut]) -> list[Tensor]:
    """For each cut, which of its channels `ends` depend on, where their `seeds` are not zero."""
    leaves = [cut.output for cut in cuts]
    gradients = torch.autograd.grad(ends, leaves, seeds, retain_graph=True, materialize_grads=True)
    return [
        (gradient != 0).movedim(cut.axis, 0).flatten(1).any(1).cpu()
        for cut, gradient in zip(cuts, gradients, strict=True)
    ]


def random_like(x: Tensor) -> Tensor:
    generator = torch.Generator(x.device).manual_seed(0)
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).uniform_(1, 2, generator=generator)
