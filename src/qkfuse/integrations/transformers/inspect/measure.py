"""Runs one checkpoint on a sample: as it is, and then with each fuse."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from qkfuse.attach import harm
from qkfuse.attach.planning import make_plan
from qkfuse.errors import InputError
from qkfuse.fuses import RECIPES, Anneal, Fuses, Plan
from qkfuse.integrations.transformers.families import find_sites
from qkfuse.integrations.transformers.model import FusedModel, ModelInstallation
from qkfuse.ops import Detail
from qkfuse.runlog import Run, Series
from qkfuse.signals.observe import Listener, Observer
from qkfuse.signals.tallies import Tallies, find_blocks

_STATISTICS = ("max_logit", "spread", "entropy", "entropy_share")
_TRIALS: dict[str, str | Fuses] = {
    **{name: name for name, fuses in RECIPES.items() if fuses != fuses.on_side("model")},
    **{f"{name}, centred": replace(RECIPES[name], center_output=True) for name in ("output-cap", "z-loss")},
}


@dataclass(frozen=True)
class Measurement:
    """One checkpoint on the sample. The output side is None for a model with no vocabulary head."""

    name: str
    heads: dict[str, dict[str, list[float]]]
    """layer -> statistic -> a value for each head, as in a run record."""
    paths: list[str]
    """Each layer's module. A layer's name is its number, or in an encoder-decoder this path."""
    loss: float | None
    log_z: float | None
    """The mean, before any centring or cap."""
    max_output_logit: float | None
    """The largest in size."""
    max_activation: float | None
    """The same of any block's output."""


def as_run(checkpoints: Sequence[Measurement]) -> Run:
    """A run whose step n is the nth checkpoint."""
    steps, series = np.arange(len(checkpoints)), {}
    for name in ("loss", "log_z", "max_output_logit", "max_activation"):
        values = [getattr(each, name) for each in checkpoints]
        if any(known := [value is not None for value in values]):
            series[name] = Series(steps, np.array(values, float)).where(np.array(known))
    heads = {
        layer: {
            x: Series(steps, np.array([each.heads[layer][x] for each in checkpoints])) for x in _STATISTICS
        }
        for layer in checkpoints[0].heads
    }
    return Run(name=checkpoints[-1].name, series=series, heads=heads, format="checkpoints")


@dataclass(frozen=True)
class Trial:
    """What fitting a recipe does to the loss on the sample, with no training. Z-loss counts."""

    recipe: str
    loss: float | None = None
    change: float | None = None
    note: str = ""

    @property
    def harmless(self) -> bool | None:
        return None if self.change is None else self.change <= harm.MOST_HARM


class _Tallies(Tallies):
    """Each block's output, and the attention that has no site for a probe, such as T5's."""

    logits = Listener.logits  # the head is measured in full


def measure(model: PreTrainedModel, name: str, inputs: dict[str, Tensor]) -> Measurement:
    """`model` has fuses, if only "none"."""
    installation = cast(FusedModel, model).qkfuse_installation
    traits, layers = installation.record.traits, installation.layers
    tallies = _Tallies(dict.fromkeys(find_blocks(model), "any block"))
    raw_logits: list[Tensor] = []
    with ExitStack() as stack:
        if installation.head is not None:
            keep = model.get_output_embeddings().register_forward_hook
            stack.enter_context(keep(lambda head, args, output: raw_logits.append(output), prepend=True))
        probes = stack.enter_context(harm.probing([*layers.values()], Detail.LOGITS, model.device))
        stack.enter_context(harm.evaluating(model))
        stack.enter_context(Observer(model, tallies))
        output = model(**inputs, return_dict=True)

    found = dict(zip(layers, probes, strict=True)) | tallies.layers
    order = {path: index for index, (path, _) in enumerate(model.named_modules())}
    paths = sorted(found, key=lambda path: order[path.partition("#")[0]])
    if not paths:
        raise InputError(f"Cannot inspect a {type(model).__name__}: no softmax attention was found in it.")
    heads = {
        path if model.config.is_encoder_decoder else str(number): {
            statistic: getattr(found[path].stats, statistic).tolist() for statistic in _STATISTICS
        }
        for number, path in enumerate(paths)
    }
    loss = None if output.get("loss") is None else float(output.loss)
    activation = next((float(size) for size, _ in tallies.activations.values()), None)
    log_z = largest = None
    if traits.task is not None:
        logits = raw_logits[0].float() * traits.logit_scale if raw_logits else output.logits.float()
        log_z, largest = float(logits.logsumexp(-1).mean()), float(logits.abs().max())
    return Measurement(name, heads, paths, loss, log_z, largest, activation)


def try_fuses(model: PreTrainedModel, inputs: dict[str, Tensor], base: Measurement) -> Iterator[Trial]:
    """Each recipe, on top of the fuses that are part of the model. It uses the model up."""
    assert base.loss is not None
    installation = cast(FusedModel, model).qkfuse_installation
    record = installation.record
    sites = find_sites(model, record.traits, record.listed)
    kept = Plan({site.path: record.plan.get(site.path, Fuses()).lasting() for site in sites})
    for layer in installation.layers.values():
        layer.fold_clip_scale()
    state = {name: tensor for name, tensor in model.state_dict().items() if ".qkfuse." in name}
    for label, recipe in sorted(_TRIALS.items()):
        try:
            added, notes = make_plan(recipe, sites, "The model")
            plan = Plan({path: _on_top(kept[path], added[path]) for path in kept})
        except InputError as error:
            yield Trial(label, note=str(error))
            continue
        if plan == kept:
            yield Trial(label, note=" ".join(notes) or "The model has it already.")
            continue
        installation.undo()
        installation = ModelInstallation(model, replace(record, plan=plan, clipped_layers=()))
        fuses = plan.joined()
        model.load_state_dict(state, strict=False)
        if fuses.qk_clip is not None and fuses.qk_clip_growth is None:
            notes.append(f"Its first step would rescale {_clip(installation, base)} of the heads.")
        if any(isinstance(setting, Anneal) for setting in added.joined().settings().values()):
            notes.append("That is at its start: its schedule changes the model later.")
        loss = harm.measure_loss(model, lambda: model(**inputs, return_dict=True).get("loss"))
        yield Trial(label, loss, loss - base.loss, " ".join(notes))


def _on_top(kept: Fuses, added: Fuses) -> Fuses:
    """A setting that the checkpoint was trained with stays as it is."""
    settings = added.settings()
    if kept.qk_norm:
        settings.pop("norm_strength", None)
    return Fuses(**settings | kept.settings())


def _clip(installation: ModelInstallation, base: Measurement) -> int:
    """Scales the heads as QK-clip's first step would, and counts them."""
    clipped, statistics = 0, dict(zip(base.paths, base.heads.values(), strict=True))
    for path, layer in installation.layers.items():
        if (threshold := layer.fuses.qk_clip) is not None:
            peaks = torch.tensor(statistics[path]["max_logit"])
            layer.hold_clip_scale(installation.model.device).copy_(threshold / peaks.clamp(min=threshold))
            clipped += int((peaks > threshold).sum())
    return clipped
