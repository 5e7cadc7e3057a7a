"""Finds a model's sites by tracing it, and checks each finding against a second and a third pass."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from qkfuse.attach.sample import tensors_in
from qkfuse.attach.sites import Site
from qkfuse.attach.traced.attention import LOUDER, Reading, read_attention
from qkfuse.attach.traced.head import find_head
from qkfuse.attach.traced.heads import flat_sides
from qkfuse.attach.traced.multihead import multihead_site
from qkfuse.attach.traced.sites import TracedSite
from qkfuse.attach.traced.trace import Call, Trace, channel_axis, random_like, reached_channels
from qkfuse.distributed.wrappers import plain_name
from qkfuse.errors import InputError

_LENGTH_TOLERANCE = 1.03
_SATURATING = 1e3


class Findings:
    """`run` calls `model` on a sample, with gradients on its weights, and must do the same each time."""

    @torch.inference_mode(False)
    @torch.enable_grad()
    def __init__(self, model: nn.Module, run: Callable[[], object]) -> None:
        self.model, self.run, self.wholes = model, run, set[nn.Module]()
        self.paths = {m: plain_name(f"{path}.").removesuffix(".") for path, m in model.named_modules()}
        self.trace = Trace(model, run)
        if wholes := self._layers_in_parts():
            self.wholes = wholes
            self.trace = Trace(model, run, wholes)
        louder = self._again(lambda layer, output: output * LOUDER)
        pairs = zip(self.trace.calls, louder.calls, strict=True)
        self.readings = readings = [self._read(call, loud) for call, loud in pairs]
        self._check_other_uses(readings)
        self.head, self.logits = find_head(self.trace, self.paths, self._saturated)
        self._check_lengths(readings)
        self.sites: list[Site] = [*self._joined(readings)]
        if self.head is not None:
            if any(site.module is self.head.module for site in self.sites):  # a module holds one site
                layer = self.head.module.get_submodule(self.head.head)
                self.head = replace(self.head, path=self.paths[layer], module=layer, head="")
            self.sites.append(self.head)

    def _again(self, change: Callable[[nn.Module, Tensor], Tensor]) -> Trace:
        trace = Trace(self.model, self.run, self.wholes, change)
        if [call.running for call in trace.calls] != [call.running for call in self.trace.calls]:
            raise InputError(
                f"{type(self.model).__name__} runs other attention layers when its activations change, "
                "so a trace cannot find them all."
            )
        return trace

    def _saturated(self, head: nn.Module) -> Trace:
        return self._again(lambda layer, output: output * _SATURATING if layer is head else output)

    def _read(self, call: Call, loud: Call) -> Reading:
        if call.kind == "multihead":
            return Reading(multihead_site(call, self.paths), call)
        return read_attention(self.trace, call, loud, self.paths)

    def _layers_in_parts(self) -> set[nn.Module]:
        """Modules that make q or k from several matrices, as a layer with LoRA does."""
        wholes = set()
        for call in (call for call in self.trace.calls if call.kind != "multihead"):
            for x in (call.q, call.k):
                cuts, _ = self.trace.behind(x)
                matrices = [self.trace.holders[w] for w in self.trace.matrices_behind(call, x)]
                parts = {*(cut.layer for cut in cuts), *matrices}
                for child in (child for module in call.running for child in module.children()):
                    inside = [part for part in child.modules() if part in parts]
                    outputs_tensor = child not in call.running and not isinstance(child, nn.ModuleList)
                    if outputs_tensor and len(inside) > 1 and len(inside) == len(parts):
                        wholes.add(child)
        return wholes

    def _check_other_uses(self, readings: Sequence[Reading]) -> None:
        """A fuse would also change whatever else is made from the channels of q and k."""
        ends = [x for cut in self.trace.cuts for x in tensors_in([cut.args, cut.kwargs]) if x.requires_grad]
        ends += [x for x in self.trace.outputs[:1] if x.requires_grad]  # later ones may be a KV cache
        layers = {source.projection.layer for reading in readings for source in reading.site.sources}
        cuts = [cut for cut in self.trace.cuts if cut.layer in layers]
        used: dict[nn.Module, set[int]] = defaultdict(set)
        if ends and cuts:
            for cut, reached in zip(
                cuts, reached_channels(ends, [*map(random_like, ends)], cuts), strict=True
            ):
                used[cut.layer].update(reached.nonzero().flatten().tolist())
        users: dict[int, set[nn.Module]] = defaultdict(set)
        for site in (reading.site for reading in readings):
            for weight in (w for each in site.projections or () for w in each.weights().values()):
                users[id(weight)].add(site.module)
        for reading in readings:
            claims = Counter(
                (each.layer, each.weight, channel)
                for each in reading.site.projections or ()
                for head in each.rows or ()
                for channel in head
            )
            weights = (w for each in reading.site.projections or () for w in each.weights().values())
            if any(len(users[id(weight)]) > 1 for weight in weights):
                reading.drop_sources("it shares the weights of q or k with another attention layer")
            elif any(count > 1 or channel in used[layer] for (layer, _, channel), count in claims.items()):
                reading.drop_sources("the channels that make its q or k also make something else")

    def _check_lengths(self, readings: Sequence[Reading]) -> None:
        """With a norm on the layers' outputs, attention must get heads of one length, as RoPE leaves them."""
        normable = [r for r in readings if r.cuts and "qk_norm" not in r.site.obstacles]
        rows = defaultdict(list)
        for projection in (each for reading in normable for each in reading.site.projections or ()):
            rows[projection.layer].append(torch.tensor(projection.rows))

        def normalise(layer: nn.Module, output: Tensor) -> Tensor:
            channels = output.movedim(channel_axis(layer), -1)
            for index in rows.get(layer, ()):
                heads = channels[..., index].float()
                channels[..., index] = torch.rms_norm(heads, heads.shape[-1:]).to(output.dtype)
            return output

        calls = dict(zip(self.trace.calls, self._again(normalise).calls, strict=True)) if normable else {}
        for reading in normable:
            stretches = []
            for side, x in zip("qk", flat_sides(calls[reading.call]), strict=True):
                lengths = x.detach().float().norm(dim=-1)
                lengths = lengths[lengths > 0]  # not padding, or the empty part of a KV cache
                if not lengths.numel() or not lengths.max() <= _LENGTH_TOLERANCE * lengths.min():
                    reading.site.obstacles["qk_norm"] = (
                        f"the length of its {side} changes between the layer that makes it and attention"
                    )
                stretches.append(float(lengths.max()) / math.sqrt(x.shape[-1]) if lengths.numel() else 1)
            reading.site.rope_stretch = math.sqrt(math.prod(stretches))

    def _joined(self, readings: Sequence[Reading]) -> Iterable[TracedSite]:
        """One site for each module, whose calls must agree."""
        by_module: dict[nn.Module, list[Reading]] = defaultdict(list)
        for reading in readings:
            by_module[reading.site.module].append(reading)
        for module, (first, *others) in by_module.items():
            site = first.site
            for other in (each.site for each in others):
                site.obstacles = other.obstacles | site.obstacles
                if (other.sources, other.own, other.product_scale) != (
                    site.sources,
                    site.own,
                    site.product_scale,
                ):
                    first.drop_sources("it makes several attention calls, each from its own q and k")
                    site.own = site.own if site.own == other.own else type(site.own)()
                if other.shape != site.shape or other.product_scale != site.product_scale:
                    site.measurable = False
            inner = [each for each in module.modules() if each is not module and each in by_module]
            if inner:
                first.refuse_all("it holds another attention layer, as well as making a call of its own")
            elif "forward" in vars(module):
                first.refuse_all("other code has replaced its forward")
            elif isinstance(module, nn.Sequential):
                first.refuse_all("it is an nn.Sequential, which would run any module that is added to it")
            yield site


def find_sites(model: nn.Module, run: Callable[[], object]) -> list[Site]:
    """The attention layers and the head that `run` uses. Each site says which fuses it cannot take, and why.

    `run` is as for `Findings`: `partial(Sample(batch, model).run, model, trainable=True)`.
    """
    return Findings(model, run).sites
