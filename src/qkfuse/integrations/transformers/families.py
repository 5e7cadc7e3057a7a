"""Finds a transformers model's sites with no run: from a table of families, or from what a trial stored."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qkfuse.attach.mixins import stock_class
from qkfuse.attach.sites import AttentionSite, Heads, HeadSite, Layout, OwnNorm, Site
from qkfuse.errors import InputError
from qkfuse.fuses import Fuses
from qkfuse.integrations.transformers.layers import Layer

LAYOUTS = {
    "q_proj": Layout("q_proj", "k_proj"),
    "query": Layout("query", "key"),
    "q_lin": Layout("q_lin", "k_lin"),
    "qkv_proj": Layout("qkv_proj", "qkv_proj"),
    "c_attn": Layout("c_attn", "c_attn"),
    "query_key_value": Layout("query_key_value", "query_key_value", interleaved=True),
}


class Family(NamedTuple):
    """Where a family's own settings are: the names of attributes of its config."""

    attention_cap: str | None = None
    output_cap: str | None = None
    logit_multiplier: str | None = None
    logit_divisor: str | None = None
    gain_base: float = 0.0
    """Its own QK-norm multiplies by `gain_base + weight`."""
    becomes_qwen3: bool = False
    """Whether a per-head norm is all that sets Qwen3 apart from it."""


FAMILIES = {
    "llama": Family(becomes_qwen3=True),
    "mistral": Family(becomes_qwen3=True),
    "qwen2": Family(becomes_qwen3=True),
    "qwen3": Family(),
    "gemma2": Family(attention_cap="attn_logit_softcapping", output_cap="final_logit_softcapping"),
    # Gemma3 stores an attention cap too, but never applies it.
    "gemma3_text": Family(output_cap="final_logit_softcapping", gain_base=1.0),
    "olmo2": Family(),
    "phi3": Family(),
    "granite": Family(logit_divisor="logits_scaling"),
    "cohere": Family(logit_multiplier="logit_scale"),
    "gpt2": Family(),
    "gpt_neox": Family(),
    "mixtral": Family(),
    "qwen3_moe": Family(),
    "bert": Family(),
    "vit": Family(),
}
_USUAL_NAMES = Family("attn_logit_softcapping", "final_logit_softcapping", "logit_scale", "logits_scaling")
_TASKS: dict[str, Literal["causal", "masked"]] = {
    "ForCausalLM": "causal",
    "LMHeadModel": "causal",
    "ForMaskedLM": "masked",
}


@dataclass(frozen=True)
class Traits:
    """What only a run can confirm of a model. Checkpoints store this, so add fields only with a default."""

    layout: str | None
    """A key of `LAYOUTS`, for a model whose layers are read from their attributes."""
    task: Literal["causal", "masked", "seq2seq"] | None
    """None without a vocabulary head whose loss is understood. Only "causal" shifts the labels."""
    attention_cap: float | None = None
    output_cap: float | None = None
    logit_scale: float = 1.0
    own_loss: bool = False
    """Whether the model goes on computing its own loss, and a z-loss is added to that."""
    counts_items: bool = False
    """Whether that loss is a sum over `num_items_in_batch`, when it is given one."""
    layers: Mapping[str, Layer] | None = None
    """By path. None where they are read from their attributes."""
    layers_tried: bool = True

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        if values.get("layers") is None:
            return cls(**values)
        layers = {path: Layer.from_dict(layer) for path, layer in values["layers"].items()}
        return cls(**{**values, "layers": layers})


def find_model(wrapped: object) -> PreTrainedModel:
    """The transformers model inside any PEFT, DDP or compile wrappers."""
    for module in wrapped.modules() if isinstance(wrapped, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise InputError(
        f"{type(wrapped).__name__} is not a transformers model. "
        "For any other model, use qkfuse.install and qkfuse.stock_state_dict."
    )


def family_of(model: PreTrainedModel) -> Family:
    return FAMILIES.get(model.config.model_type, _USUAL_NAMES)


def is_listed(model: PreTrainedModel) -> bool:
    """Whether this is transformers' own code for a family in the table. Any other is checked by a run."""
    classes = map(stock_class, (model, *attention_modules(model).values()))
    return (
        model.config.model_type in FAMILIES
        and not getattr(model.config, "add_cross_attention", False)
        and all(each.__module__.startswith("transformers.") for each in classes)
        and all(each.config is model.config for each in attention_modules(model).values())
    )


def attention_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that have what transformers' attention functions read, by path."""
    return {path: module for path, module in model.named_modules() if _is_attention(module)}


def _is_attention(module: nn.Module) -> bool:
    if "config" not in vars(module) or isinstance(module, PreTrainedModel):
        return False
    if "is_causal" in vars(module):
        return True
    return "Attention" in type(module).__name__ and not vars(module).keys().isdisjoint(
        ("scaling", "head_dim")
    )


def first_attribute(owner: object, *names: str | None, default: object = None) -> Any:
    values = (getattr(owner, name, None) for name in names if name is not None)
    return next((value for value in values if value is not None), default)


def base_layer(layer: object) -> object:
    """The linear layer inside any PEFT wrapper."""
    inner = first_attribute(layer, "base_layer", "original_module")
    return layer if inner is None else base_layer(inner)


def _heads_of(attention: nn.Module) -> Heads:
    config = first_attribute(attention, "config")
    heads = first_attribute(attention, "num_heads", "num_attention_heads") or config.num_attention_heads
    head_dim = first_attribute(attention, "qk_head_dim", "head_dim", "head_size", "attention_head_size")
    kv_heads = heads // getattr(attention, "num_key_value_groups", 1)
    return Heads(heads, kv_heads, head_dim or config.hidden_size // heads)


def _fits(attention: nn.Module, layout: Layout) -> bool:
    heads, kv_heads, head_dim = _heads_of(attention)
    if layout.interleaved and heads != kv_heads:
        return False
    sizes = {layout.q: heads, layout.k: kv_heads if layout.q != layout.k else heads + 2 * kv_heads}
    layers = {name: base_layer(getattr(attention, name, None)) for name in sizes}
    return all(first_attribute(layers[n], "out_features", "nf") == sizes[n] * head_dim for n in sizes)


def _norm_name(attention: nn.Module, side: str) -> str | None:
    norms = {name for name, child in attention.named_children() if not isinstance(child, nn.Identity)}
    word = "query" if side == "q" else "key"
    names = (f"{side}_norm", f"{side}_layernorm", f"{word}_layernorm", "qk_norm")
    return next((name for name in names if name in norms), None)


def read_head(model: PreTrainedModel) -> Traits:
    config, family = model.config.get_text_config(), family_of(model)
    classes = [base.__name__ for base in type(model).__mro__]
    tasks = (task for suffix, task in _TASKS.items() if any(each.endswith(suffix) for each in classes))
    multiplier = first_attribute(config, family.logit_multiplier, default=1.0)
    return Traits(
        layout=None,
        task=None if model.get_output_embeddings() is None else next(tasks, None),
        output_cap=first_attribute(config, family.output_cap),
        logit_scale=multiplier / first_attribute(config, family.logit_divisor, default=1.0),
    )


def read_traits(model: PreTrainedModel) -> Traits:
    """Those of a listed family."""
    attentions = attention_modules(model).values()
    layouts = (key for key, layout in LAYOUTS.items() if all(_fits(each, layout) for each in attentions))
    cap = first_attribute(model.config, family_of(model).attention_cap)
    return replace(read_head(model), layout=next(layouts, None), attention_cap=cap)


def in_base(model: PreTrainedModel, path: str) -> str:
    """A layer's path in a form that stays the same under another head."""
    return path.removeprefix(f"{model.base_model_prefix}.")


def find_sites(model: PreTrainedModel, traits: Traits, listed: bool) -> list[Site]:
    sites: list[Site] = []
    if traits.task is not None:
        layer = model.get_output_embeddings()
        head = next(path for path, module in model.named_modules() if module is layer)
        own = Fuses(output_cap=traits.output_cap)
        sites.append(HeadSite(path="", module=model, own=own, head=head, logit_scale=traits.logit_scale))
        if traits.own_loss:
            sites[0].obstacles["output_cap"] = "it makes its logits and its loss in its own way"
    if traits.layers is None:
        return [*sites, *_read_sites(model, traits, listed)]
    return [*sites, *(layer.site(path, module) for path, module, layer in tried_layers(model, traits))]


def tried_layers(model: PreTrainedModel, traits: Traits) -> Iterator[tuple[str, nn.Module, Layer]]:
    stored = {in_base(model, path): layer for path, layer in (traits.layers or {}).items()}
    for path, module in model.named_modules():
        if (layer := stored.get(in_base(model, path))) is not None:
            yield path, module, layer


def _read_sites(model: PreTrainedModel, traits: Traits, listed: bool) -> Iterator[AttentionSite]:
    rope = getattr(model.base_model, "rotary_emb", None)
    gain_base = family_of(model).gain_base if listed else None
    for path, module in attention_modules(model).items():
        layout = None if traits.layout is None else LAYOUTS[traits.layout]
        if layout is not None:
            layout = layout._replace(transposed=isinstance(base_layer(getattr(module, layout.q)), Conv1D))
        q_norm, scale = _norm_name(module, "q"), getattr(module, "scaling", None)
        yield AttentionSite(
            path=path,
            module=module,
            own=Fuses(qk_norm=q_norm is not None, attention_cap=traits.attention_cap),
            shape=_heads_of(module),
            layout=layout,
            own_norm=None if q_norm is None else OwnNorm(q_norm, _norm_name(module, "k"), gain_base),
            scale=scale if isinstance(scale, float | int) else None,
            causal=getattr(module, "is_causal", True),
            eps=getattr(model.config, "rms_norm_eps", None) or 1e-6,  # so that it can be exported as a Qwen3
            rope_stretch=max(1.0, getattr(rope, "attention_scaling", 1.0)),
        )
