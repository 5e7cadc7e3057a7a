"""What `inspect` reads: checkpoints, with no remote code and no pickles, their tokenizer, and the text."""

import json
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HFValidationError
from torch import Tensor

from qkfuse.errors import InputError
from qkfuse.integrations.transformers.families import find_model
from qkfuse.integrations.transformers.loading import find_file, load
from qkfuse.integrations.transformers.preprocessors import find_tokenizer
from qkfuse.integrations.transformers.record import RECORD_FILE, Record
from qkfuse.integrations.transformers.running import on_device
from qkfuse.runlog.locate import checkpoints_in

_CHARACTERS_PER_TOKEN = 32  # far more than any tokenizer packs
_FEWEST_TOKENS = 8
_MASK_EVERY = 7


def expand(name: str) -> list[str]:
    """A Trainer's output folder stands for its checkpoints, and any other name for itself."""
    path = Path(name).expanduser()
    if path.is_dir():
        return [str(each) for each in checkpoints_in(path) or [path]]
    if path.exists():
        raise InputError(f"{name} is not a folder. Name the folder that save_pretrained wrote.")
    if path.is_absolute() or name.startswith(".") or (len(path.parts) > 1 and path.parent.is_dir()):
        raise InputError(f"{name} does not exist.")
    return [name]


def open_model(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    """The checkpoint in evaluation mode, with its fuses, and with any adapter merged."""
    try:
        _check_safetensors(name)
    except (OSError, HFValidationError, json.JSONDecodeError, UnicodeError) as error:
        raise InputError(f"Cannot load {name}: {error}") from error
    # A config may name an attention kernel on the Hub, which is remote code too.
    model = load(
        name, dtype=dtype, use_safetensors=True, trust_remote_code=False, attn_implementation="eager"
    )
    model = find_model(model.merge_and_unload() if hasattr(model, "merge_and_unload") else model)
    if model.main_input_name != "input_ids":
        raise InputError(f"{name} takes {model.main_input_name}, and inspect runs a model on text.")
    return model.to(device)


def _read_json(name: str, filename: str) -> dict[str, Any] | None:
    path = find_file(name, filename)
    values = None if path is None else json.loads(path.read_bytes())
    return values if isinstance(values, dict) else None


def _check_safetensors(name: str) -> None:
    """A config or an index can point transformers at a pickle, and PEFT falls back to one."""
    record_path = find_file(name, RECORD_FILE)
    if (adapter := _read_json(name, "adapter_config.json")) is not None:
        weights = ["adapter_model.safetensors"]
        base = Record.read(record_path).source if record_path else adapter.get("base_model_name_or_path")
        if base and _read_json(base, "adapter_config.json") is not None:
            raise InputError(f"The base model of {name} is itself an adapter: {base}.")
        if base:
            _check_safetensors(base)
    elif (config := _read_json(name, "config.json")) is None:
        return  # `load` says so
    else:
        named = None if config.get("model_type") == "qkfuse" else config.get("transformers_weights")
        index_name = named or "model.safetensors.index.json"
        index = _read_json(name, index_name) if index_name.endswith(".json") else None
        weights = [named or "model.safetensors"] if index is None else index.get("weight_map", {}).values()
    for filename in set(weights):
        if not filename.endswith(".safetensors"):
            raise InputError(f"{name} keeps weights in {filename}, and inspect never unpickles.")
        if find_file(name, filename) is None:
            raise InputError(
                f"{name} has no {filename}. inspect reads safetensors only, and never unpickles."
            )


def open_tokenizer(names: list[str], model: Any) -> Any:
    tokenizer = find_tokenizer(names, model)
    if tokenizer is None:
        raise InputError(f"{names[0]} has no tokenizer. Name one with --tokenizer.")
    return tokenizer


def read_text(path: Path | None, tokens: int) -> str:
    """As much of the file as `tokens` can need. By default, a passage of plain English."""
    source = files(__package__) / "sample.txt" if path is None else path
    try:
        with source.open("r", encoding="utf-8-sig") as file:
            text = file.read(_CHARACTERS_PER_TOKEN * tokens)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    if "\0" in text or not text.strip():
        raise InputError(f"{path} is {'not UTF-8 text: it holds NUL bytes' if text.strip() else 'empty'}.")
    return text.strip()


def encode(text: str, tokenizer: Any, model: Any, task: str | None, tokens: int) -> dict[str, Tensor]:
    """One row of at most `tokens`, with labels where the model has a vocabulary head."""
    limits = (tokens, getattr(model.config, "max_position_embeddings", None), tokenizer.model_max_length)
    length = min(limit for limit in limits if limit)
    ids = torch.tensor([tokenizer(text, truncation=True, max_length=length)["input_ids"]])
    if ids.shape[1] < _FEWEST_TOKENS:
        raise InputError(
            f"The text gives {ids.shape[1]} tokens, and inspect needs at least {_FEWEST_TOKENS}."
        )
    if ids.max() >= (known := model.get_input_embeddings().weight.shape[0]):
        raise InputError(f"The tokenizer gives the id {int(ids.max())}, but the model knows {known} tokens.")
    inputs = {"input_ids": ids}
    if task in ("causal", "seq2seq"):  # an encoder-decoder is asked to repeat the text
        inputs["labels"] = ids
    elif model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    elif task == "masked" and tokenizer.mask_token_id is not None:
        hidden = torch.arange(ids.shape[1]) % _MASK_EVERY == _MASK_EVERY // 2
        inputs = {
            "input_ids": ids.masked_fill(hidden, tokenizer.mask_token_id),
            "labels": ids.where(hidden, -100),
        }
    return on_device(inputs, model)
