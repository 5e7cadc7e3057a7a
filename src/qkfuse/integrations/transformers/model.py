"""Routes a transformers model through its fuses, and back. The checks are in `fitting`."""

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from qkfuse.attach.installation import Installation
from qkfuse.attach.mixins import Tapped, add_tap, mix_in, mix_out
from qkfuse.attach.sites import CHILD, AttentionSite, HeadSite, Site
from qkfuse.attach.traced import TracedSite, fit_traced, tap_sources
from qkfuse.errors import InputError, RunError
from qkfuse.fuses import Fuses, Plan
from qkfuse.integrations.transformers import private
from qkfuse.integrations.transformers.attention import KEEPS_KERNEL, LEFT_OUT
from qkfuse.integrations.transformers.configs import configs_in, make_stock, unshare_configs
from qkfuse.integrations.transformers.families import Traits, find_sites, in_base, read_traits, tried_layers
from qkfuse.integrations.transformers.forward import run_forward
from qkfuse.integrations.transformers.head import HeadTap
from qkfuse.integrations.transformers.layers import RoutedSite
from qkfuse.integrations.transformers.new_weights import FirstWeights
from qkfuse.integrations.transformers.record import FusedConfig, PartConfig, Record
from qkfuse.integrations.transformers.routing import IMPLEMENTATION, OWN_EAGER, eager_kernel
from qkfuse.torch_private import StateEvents

_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module)(?=\.)")


class ModelInstallation(Installation):
    """The fuses on a transformers model, with its config, its loss and any adapter."""

    model: PreTrainedModel

    def __init__(
        self, model: PreTrainedModel, record: Record, demanded: frozenset[str] = frozenset()
    ) -> None:
        self.demanded = demanded
        self.loaded = False
        """Whether the fuses came with a checkpoint."""
        self.head: HeadTap | None = None
        self.first_weights: FirstWeights | None = None
        sites, plan = place(record.plan, model, record.traits, record.listed)
        self._take_configs(model, record, sites)
        self.record = replace(record, plan=plan, trained=True)  # a config saved alone cannot tell
        mix_in(model, FusedModel)
        vars(model)["qkfuse_installation"] = self
        private.rebind_dispatched_forward(model)
        super().__init__(model, sites, plan, record.backend)
        for index, site in enumerate(self.attention_sites):
            if index in record.clipped_layers:
                site.layer.hold_clip_scale(next(site.module.parameters()).device)
        for head in sites:
            if isinstance(head, HeadSite):
                self._tap_head(head)
        for _, module, layer in tried_layers(model, record.traits):
            if layer.routed:
                eager_kernel(module)  # before any compiled code asks for it
        if self.has_adapter:
            _adapters().join_adapter(model, self.layers.values())

    def _take_configs(self, model: PreTrainedModel, record: Record, sites: Sequence[Site]) -> None:
        unshare_configs(model)
        self.config = model.config
        for config in configs_in(model.modules()):
            make_stock(config)
            mix_in(config, FusedConfig if config is model.config else PartConfig)
            config.qkfuse = record
        if record.traits.layers is None:
            self.config.qkfuse_stand_ins = dict.fromkeys(("eager", "flex_attention"), IMPLEMENTATION)
            return
        fitted = {site.module for site in sites}
        layers = {module: layer for _, module, layer in tried_layers(model, record.traits)}
        flex = IMPLEMENTATION if all(layer.is_plain for layer in layers.values()) else OWN_EAGER
        for module in model.modules():
            if module not in fitted:
                if "config" in vars(module) and not isinstance(module, PreTrainedModel):
                    vars(module)[LEFT_OUT] = True
            elif module in layers and layers[module].routed:
                cast(PartConfig, module.config).qkfuse_stand_ins = {
                    "eager": OWN_EAGER,
                    "flex_attention": flex,
                }
                if not layers[module].is_plain:
                    vars(module)[KEEPS_KERNEL] = True

    def _fit_attention(self, site: AttentionSite) -> None:
        if type(site) is TracedSite:
            fit_traced(self, site)
        else:
            super()._fit_attention(site)
            if isinstance(site, RoutedSite):
                tap_sources(site, site.layer)

    def _tap_head(self, site: HeadSite) -> None:
        traits = self.record.traits
        fused = self.record.fused_loss and not traits.own_loss
        self.head = HeadTap(site.layer, bool(site.added.lasting().settings()), fused)
        owner, _, name = site.head.rpartition(".")
        add_tap(site.module.get_submodule(owner), name, self.head)
        if traits.task == "causal" and not traits.own_loss and private.own_loss_function(self.model) is None:
            self.model.loss_function = self.head

    def undo(self) -> None:
        model = self.model
        if self.has_adapter:
            _adapters().leave_adapter(model, self.layers.values())
        for config in configs_in(model.modules()):
            make_stock(config)
        for module in model.modules():
            for mark in (LEFT_OUT, KEEPS_KERNEL):
                vars(module).pop(mark, None)
        if self.head is not None and private.own_loss_function(model) is self.head:
            private.remove_own_loss_function(model)
        super().undo()
        del model.qkfuse_installation
        private.rebind_dispatched_forward(model)

    @property
    def record(self) -> Record:
        """It lives in the config, which saves it, and from which a model can be built again."""
        return self.config.qkfuse

    @record.setter
    def record(self, record: Record) -> None:
        self.config.qkfuse = record

    @property
    def has_adapter(self) -> bool:
        return "peft_config" in vars(self.model)

    def current_record(self) -> Record:
        """The record as a checkpoint of this moment needs it."""
        return replace(
            self.record,
            plan=self.plan,
            dtype=str(self.model.dtype).removeprefix("torch."),
            vocab_size=getattr(self.model.config.get_text_config(), "vocab_size", None),
            num_labels=getattr(self.model.config, "num_labels", None),
            clipped_layers=self.clipped_layers(),
            trained=self.has_trained(),
        )

    def await_weights(self) -> None:
        self.first_weights = FirstWeights(self)
        self.first_weights.hook(self.model.base_model)

    def has_trained(self) -> bool:
        if self.first_weights is not None:
            self.first_weights.note()
        return super().has_trained()

    def mark_loaded(self, *, trained: bool) -> None:
        self.loaded = self.loaded or not self.has_adapter  # an adapter's base may lack the fuses
        if not trained:
            self.note_new_weights(all_untrained=True)

    def device_of(self, module: nn.Module) -> torch.device:
        """Weights that accelerate has offloaded stay on the meta device until they are needed."""
        device = super().device_of(module)
        targets = map(private.execution_device, module.modules()) if device.type == "meta" else ()
        return next((target for target in targets if target is not None), device)

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((_PEFT_WRAPPERS.sub("", name), weight) for name, weight in super().named_weights())

    def check_owner(self, owner: PreTrainedModel) -> None:
        """A larger model saves with its own config, which would leave out the fuses of this part."""
        layers = self.layers.values()
        weights = (
            each for layer in layers for q_or_k in layer.projections for each in q_or_k.layer.parameters()
        )
        drives_q_and_k = any(fuse.rewrites_weights for fuse in self.record.fuses.active())
        if self.record.changes_function or (
            drives_q_and_k and not all(each.requires_grad for each in weights)
        ):
            raise InputError(
                f"This {type(self.model).__name__} is part of a larger {type(owner).__name__}, whose "
                "checkpoints would leave the fuses out. Uninstall them, and install on the whole model."
            )


class FusedModel(Tapped, StateEvents):
    """A transformers model with fuses. Its `forward` calls the stock one, and has the same signature."""

    qkfuse_installation: ModelInstallation

    def __init__(self, config: PreTrainedConfig, *args: object, **kwargs: object) -> None:
        """Building this class gives a model with the config's fuses, or a stock one if it has none."""
        record = vars(config).get("qkfuse")
        mix_out(self)
        type(self).__init__(self, config, *args, **kwargs)
        if record is not None:
            refit(cast(PreTrainedModel, self), record)

    @classmethod
    def members_for(cls, stock: type[nn.Module]) -> dict[str, object]:
        parameters = list(inspect.signature(stock.forward).parameters.values())[1:]
        names = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
        stock_forward = stock.forward

        @wraps(stock_forward)
        def forward(self: nn.Module, *args: object, **kwargs: object) -> object:
            if not isinstance(self, FusedModel):  # accelerate's wrappers keep this method after uninstall
                return stock_forward(self, *args, **kwargs)
            if len(args) > len(names):
                return run_forward(self, partial(stock_forward, self, *args), kwargs)
            inputs = {names[index]: value for index, value in enumerate(args)} | kwargs
            return run_forward(self, partial(stock_forward, self), inputs)

        return {"forward": forward}

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """A module knows no parent, but a walk from one, as in `parameters()`, passes it in `memo`."""
        for visited in list(memo or ()):
            if isinstance(visited, PreTrainedModel) and _holds(visited, self):
                self.qkfuse_installation.check_owner(visited)
        return super().named_modules(memo, prefix, remove_duplicate)

    def save_pretrained(self, *args: object, **kwargs: object) -> None:
        installation = self.qkfuse_installation
        record = installation.current_record()
        installation.record = record if kwargs.get("state_dict") is None else replace(record, trained=True)
        sites = enumerate(installation.attention_sites)
        idle = {
            site.key(f"{CHILD}.clip_scale") for index, site in sites if index not in record.clipped_layers
        }
        try:
            with private.not_saving(installation.model, idle):
                super().save_pretrained(*args, **kwargs)  # type: ignore[misc]
        finally:
            installation.record = replace(record, trained=True)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        installation = vars(self).get("qkfuse_installation")
        if installation is None:  # ZeRO-3 sets attributes before `__init__`
            return
        if name == "peft_config":  # the last thing that PEFT does to a model
            _adapters().join_adapter(self, installation.layers.values())
            installation.note_new_weights()
        elif name == "forward" and installation.head is not None:
            installation.head.guard(self)

    def __delattr__(self, name: str) -> None:
        if name == "peft_config":
            _adapters().leave_adapter(self, self.qkfuse_installation.layers.values())
        super().__delattr__(name)

    def before_save(self) -> None:
        if (first := self.qkfuse_installation.first_weights) is not None:
            first.note()  # a distributed checkpoint is loaded into the state dict's tensors
        if self.qkfuse_installation.has_adapter:  # nothing tells the model of a second adapter
            _adapters().claim_configs(self)

    def before_load(self, state: dict[str, Tensor], prefix: str) -> None:
        if (first := self.qkfuse_installation.first_weights) is not None:
            first.waiting = False
        if self.qkfuse_installation.has_adapter:
            _adapters().prepare_to_load(self, self.qkfuse_installation.layers.values(), state)

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise RunError("DataParallel's copies would share one set of fuses. Launch with torchrun instead.")


def _holds(owner: nn.Module, part: nn.Module) -> bool:
    return any(child is part or _holds(child, part) for child in owner.children())


def _adapters() -> ModuleType:
    return import_module("qkfuse.integrations.peft")  # it imports peft


def installation_of(model: nn.Module) -> ModelInstallation | None:
    """The installation on a transformers model, inside any PEFT, DDP or compile wrappers."""
    return next((each.qkfuse_installation for each in model.modules() if isinstance(each, FusedModel)), None)


def source_of(model: PreTrainedModel) -> str:
    """Where the model was loaded from, in a form that holds in any working directory."""
    name = str(model.name_or_path)
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name


def refit(model: PreTrainedModel, record: Record) -> ModelInstallation:
    """Install stored fuses. The config may have been edited since, so a listed family is read again."""
    traits = read_traits(model) if record.listed else record.traits
    if model.get_output_embeddings() is None:  # as for a language model that is opened as a classifier
        traits = replace(traits, task=None)
    return ModelInstallation(model, replace(record, traits=traits, model_class=type(model).__name__))


def place(plan: Plan, model: PreTrainedModel, traits: Traits, listed: bool) -> tuple[list[Site], Plan]:
    """The sites to fit, and a plan's fuses on them. Another head changes the paths.

    In a listed family, a new layer gets the usual fuses. In any other, what takes no fuse is left as it is,
    unless qkfuse's op could stand in for it.
    """
    stored, usual = {in_base(model, path): fuses for path, fuses in plan.items()}, plan.joined()
    default = usual if traits.layers is None else Fuses()
    needless = {path for path, _, layer in tried_layers(model, traits) if not layer.is_plain}
    if traits.own_loss:
        needless.add("")
    placed = {
        site: stored.get(in_base(model, site.path), default).on_side(site.side)
        for site in find_sites(model, traits, listed)
    }
    sites = [site for site, fuses in placed.items() if fuses.settings() or site.path not in needless]
    return sites, Plan({site.path: placed[site] for site in sites}).with_whole_model(usual)
