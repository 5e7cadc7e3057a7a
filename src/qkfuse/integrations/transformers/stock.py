"""The stock architectures that can hold a norm or a cap."""

import copy
import re
from dataclasses import fields
from typing import NamedTuple

import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, Qwen3Config

from qkfuse.attach import folding
from qkfuse.attach.mixins import stock_class
from qkfuse.errors import InputError
from qkfuse.fuses import Fuses, endpoints
from qkfuse.integrations.transformers.configs import configs_in, make_stock
from qkfuse.integrations.transformers.families import Family, attention_modules, family_of, is_listed
from qkfuse.integrations.transformers.model import installation_of
from qkfuse.integrations.transformers.private import set_attention_implementation
from qkfuse.integrations.transformers.servers import server_faults

RELEASE_ADVICE = 'The recipe "release" keeps the architecture: its norm fades out and folds away.'


class Stock(NamedTuple):
    model_class: type[PreTrainedModel]
    config: PreTrainedConfig
    weights: dict[str, Tensor]


def forecast_export(model: PreTrainedModel, fuses: Fuses) -> str:
    """The summary's line on what `export` will give once the anneals have ended.

    `fuses` are those that qkfuse adds. No weight is read, so the model may be on the meta device.
    """
    family = family_of(model) if is_listed(model) else Family()
    model_class, config = stock_class(model), stock_config(model)
    final_strength = endpoints(fuses.norm_strength)[1] if fuses.qk_norm else 0
    if 0 < final_strength < 1:
        problem = f"A stock model has the full QK-norm or none, and this ends at strength {final_strength:g}."
        return f"none. {problem} {RELEASE_ADVICE}"
    if (path := _unfoldable_layer(model)) is not None:
        return f"none. The scale factor has no weight of q to fold into, in {path}."
    try:
        _set_caps(config, fuses, family, model_class)
        if final_strength == 1:
            model_class, config = _qwen3_of(model_class, config, family)
    except InputError as error:
        return f"none. {error}"
    has_output_bias = any(
        ".o_proj." in name and name.endswith(".bias") for name, _ in model.named_parameters()
    )
    faults = server_faults(config, has_output_bias=has_output_bias)
    if not faults:
        return f"a stock {model_class.__name__}"
    advice = f" {RELEASE_ADVICE}" if final_strength == 1 else ""
    return f"a stock {model_class.__name__}, only with transformers_only=True: {'; '.join(faults)}.{advice}"


def _unfoldable_layer(model: PreTrainedModel) -> str | None:
    installation = installation_of(model)
    for site in [] if installation is None else installation.attention_sites:
        has_weights = site.own_norm is not None or site.projections is not None
        if endpoints(site.added.scale_factor)[1] != 1 and not has_weights:
            return site.path
    return None


def stock_config(model: PreTrainedModel) -> PreTrainedConfig:
    config = copy.deepcopy(model.config)
    for each in (config, *configs_in([config])):
        make_stock(each)
        set_attention_implementation(each, None)
    return config


def fold(model: PreTrainedModel) -> Stock:
    """A stock model that computes the same. Weights that stay as they are are not copied."""
    installation = installation_of(model)
    sites = [] if installation is None else installation.sites
    weights, left = folding.fold(sites, model.state_dict())
    stock = Stock(stock_class(model), stock_config(model), weights)
    if installation is None:
        return stock
    family = family_of(model) if installation.record.listed else Family()
    _set_caps(stock.config, installation.plan.joined(), family, stock.model_class)
    if any(fuse.needs_own_kernel for site in sites for fuse in site.applied.active()):
        stock.config.attn_implementation = "eager"  # transformers 5.17 would pick SDPA, and drop the cap
    return _as_qwen3(model, stock) if left.joined().qk_norm else stock


def weight_name(model: PreTrainedModel, layer: object) -> str:
    return next(f"{path}.weight" for path, module in model.named_modules() if module is layer)


def _as_qwen3(model: PreTrainedModel, stock: Stock) -> Stock:
    model_class, config = _qwen3_of(stock.model_class, stock.config, family_of(model))
    if config.attention_bias:  # transformers' Qwen3 has all four biases or none, and Qwen2 has three
        for path in attention_modules(model):
            weight = stock.weights[f"{path}.o_proj.weight"]
            stock.weights.setdefault(f"{path}.o_proj.bias", weight.new_zeros(len(weight)))
    return Stock(model_class, config, stock.weights)


def _set_caps(config: PreTrainedConfig, fuses: Fuses, family: Family, model_class: type) -> None:
    for field in (fuse.fields[0] for fuse in fuses.active() if fuse.takes_over_own):
        cap, setting = getattr(fuses, field), getattr(family, field, None)
        if setting is None:
            raise InputError(
                f"A stock {model_class.__name__} has no {field}, and a softcap does not fold into the "
                "weights. Serve this model with qkfuse.load."
            )
        setattr(config, setting, cap)
    if fuses.center_output and fuses.output_cap is not None:
        config.tie_word_embeddings = False


def _qwen3_of(
    model_class: type, source: PreTrainedConfig, family: Family
) -> tuple[type[PreTrainedModel], Qwen3Config]:
    """The class and config of the Qwen3 that is this model with QK-norm."""
    task = re.sub(r"^.*?(For[A-Z]|Model$)", r"\1", model_class.__name__)
    if not family.becomes_qwen3 or not hasattr(transformers, f"Qwen3{task}"):
        raise InputError(f"No stock architecture is a {model_class.__name__} with QK-norm. {RELEASE_ADVICE}")
    if getattr(source, "mlp_bias", False):
        raise InputError(f"Qwen3, the stock architecture with QK-norm, has no MLP biases. {RELEASE_ADVICE}")
    foreign = {field.name for field in fields(source)} - {field.name for field in fields(Qwen3Config)}
    values = {key: value for key, value in source.to_dict().items() if key not in {*foreign, "model_type"}}
    window = None if source.model_type == "llama" else source.sliding_window
    layer_types = ["full_attention" if window is None else "sliding_attention"] * source.num_hidden_layers
    if source.model_type == "qwen2":
        layer_types = source.layer_types
    if "sliding_attention" not in layer_types:
        window = None  # vLLM would apply it to every layer
    # A config can carry settings that its own class ignores, and that a Qwen3 would obey.
    biased = source.model_type == "qwen2" or (source.model_type == "llama" and source.attention_bias)
    values |= {
        "head_dim": getattr(source, "head_dim", None) or source.hidden_size // source.num_attention_heads,
        "attention_bias": biased,
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "layer_types": layer_types,
    }
    if source.model_type == "mistral" and window is not None:
        values["max_window_layers"] = 0
    return getattr(transformers, f"Qwen3{task}"), Qwen3Config(**values)
