"""A transformers model with fuses beside the stock one: a training step, generation, install and files.

Run: python -m benchmarks.hf
"""

import copy
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import qkfuse
from benchmarks.formulas import ALL_FUSES, MODES
from benchmarks.timing import print_table, race
from qkfuse.integrations.transformers.families import FAMILIES

VOCABULARY = 32_000
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "eos_token_id": None,
    "bos_token_id": 1,
}
EXTRAS: dict[str, dict[str, Any]] = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 176},
    "vit": {"image_size": 128, "patch_size": 8},
}
ODD_HEADS = {
    "hidden_size": 288,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 80,
    "num_hidden_layers": 1,
}
# The batch, the sizes that differ, and the mode.
STEPS = {
    "1 × 1,024": ((1, 1024), {}, "fp32"),
    **{f"4 × 256, {mode}": ((4, 256), {}, mode) for mode in MODES},
    "4 × 256, padded": ((4, 256, "padded"), {}, "fp32"),
    "1 × 1,024, packed": ((1, 1024, "packed"), {}, "fp32"),
    "1 × 37": ((1, 37), {}, "fp32"),
    "1 × 3,000, 9:3 heads of 80": ((1, 3000), ODD_HEADS, "fp32"),
    "2 × 150, vocabulary 151,936": ((2, 150), {"vocab_size": 151_936}, "fp32"),
    "2 × 150, 64 layers": ((2, 150), {"num_hidden_layers": 64}, "fp32"),
}
AUTO = {"bert": transformers.AutoModelForMaskedLM, "vit": transformers.AutoModelForImageClassification}


def build(family: str, recipe: str | None = None, **sizes: Any) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **EXTRAS.get(family, {}), **sizes})
    model = AUTO.get(family, transformers.AutoModelForCausalLM).from_config(config)
    if recipe is not None:
        qkfuse.install(model, recipe, from_scratch=True)
    return model


def batch(rows: int, length: int, shape: str = "") -> dict[str, Any]:
    ids = torch.randint(2, VOCABULARY, (rows, length))
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    if shape == "padded":
        mask = torch.arange(length) < torch.linspace(length // 2, length, rows)[:, None]
        inputs |= {"attention_mask": mask, "labels": ids.masked_fill(~mask, -100)}
    if shape == "packed":
        inputs["position_ids"] = (torch.arange(length) % 300).expand(rows, -1)
    return inputs


def stepper(
    model: Any,
    inputs: dict[str, Any],
    z_loss_by_hand: bool = False,
    bf16: bool = False,
    compiled: bool = False,
) -> Callable[[], None]:
    """Forward, backward and AdamW."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def loss() -> torch.Tensor:
        output = model(**inputs)
        if not z_loss_by_hand:
            return output.loss
        return output.loss + 1e-4 * output.logits[:, :-1].float().logsumexp(-1).square().mean()

    forward = torch.autocast("cpu", enabled=bf16)(torch.compile(loss, dynamic=False) if compiled else loss)

    def step() -> None:
        forward().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def training_rows() -> Iterator[list[object]]:
    for name, (shape, sizes, mode) in STEPS.items():
        torch.compiler.reset()
        inputs, options = batch(*shape), MODES[mode]
        entrants = {
            "fused": stepper(build("llama", ALL_FUSES, **sizes), inputs, **options),
            "gemma2": stepper(build("gemma2", **sizes), inputs, z_loss_by_hand=True, **options),
            "llama": stepper(build("llama", **sizes), inputs, **options),
        }
        ours, *others = race(entrants, rounds=9 if shape[1] < 300 else 3, warmups=2).values()
        yield [name, ours, *(other / ours for other in others)]


def generation_rows() -> Iterator[list[object]]:
    prompt = torch.randint(2, VOCABULARY, (1, 64))
    cases = [("llama", recipe) for recipe in ("finetune", "pretrain", ALL_FUSES)]
    for family, recipe in (*cases, ("gemma2", ALL_FUSES), ("gpt2", "pretrain")):
        models = {"fused": build(family, recipe), "stock": build(family)}
        if (family, recipe) == ("llama", "pretrain"):  # the stock model that computes the same
            models["qwen3"] = build("qwen3")
        for cache in ("dynamic", "static"):
            options = {"max_new_tokens": 64, "do_sample": False, "cache_implementation": cache}
            ms = race({name: partial(m.eval().generate, prompt, **options) for name, m in models.items()})
            beside_qwen3 = ms["fused"] / ms["qwen3"] if "qwen3" in ms else ""
            yield [family, recipe, cache, ms["fused"], ms["fused"] / ms["stock"], beside_qwen3]


def install_and_remove(model: Any) -> None:
    qkfuse.install(model, "pretrain", from_scratch=True)
    qkfuse.uninstall(model)


def family_rows() -> Iterator[list[object]]:
    for family in FAMILIES:
        stock, fused, spare, inputs = build(family), build(family, "pretrain"), build(family), batch(4, 256)
        if family == "vit":
            inputs = {"pixel_values": torch.randn(4, 3, 128, 128), "labels": torch.tensor([0, 1, 1, 0])}
        entrants = {
            "install": partial(install_and_remove, spare),
            "stock": stepper(stock, inputs),
            "fused": stepper(fused, inputs),
            "stock bf16": stepper(stock, inputs, bf16=True),
            "fused bf16": stepper(fused, inputs, bf16=True),
        }
        ms = race(entrants, rounds=3)
        speed_ups = (ms[f"stock{mode}"] / ms[f"fused{mode}"] for mode in ("", " bf16"))
        yield [family, ms["install"], ms["fused"], *speed_ups]


def file_rows(folder: Path) -> Iterator[list[object]]:
    for layers in (4, 64):
        stock = build("llama", num_hidden_layers=layers)
        model = copy.deepcopy(stock)

        def export(model: Any = model) -> None:
            qkfuse.export(model, folder / "exported")
            shutil.rmtree(folder / "exported")

        qkfuse.install(model, "pretrain", from_scratch=True)
        build("qwen3", num_hidden_layers=layers).save_pretrained(folder / "qwen3")
        entrants = {
            "stock save": partial(stock.save_pretrained, folder / "stock"),
            "save": partial(model.save_pretrained, folder / "fused"),
            "stock load": partial(transformers.AutoModelForCausalLM.from_pretrained, folder / "stock"),
            "qwen3 load": partial(transformers.AutoModelForCausalLM.from_pretrained, folder / "qwen3"),
            "load": partial(qkfuse.load, folder / "fused"),
            "export": export,
        }
        yield [layers, *race(entrants).values()]


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print_table(
        "A step of a Llama with QK-norm, both caps and z-loss: the others' times as multiples of its own",
        ["batch", "fused Llama, ms", "stock Gemma2 + z-loss", "unprotected Llama"],
        training_rows(),
    )
    header = ["family", "recipe", "cache", "fused", "÷ stock", "÷ a stock Qwen3"]
    print_table("Generating 64 tokens after 64, in ms", header, generation_rows())
    header = ["family", "install + uninstall", "fused step", "speed-up on stock", "in bf16"]
    print_table("Each family with `pretrain` on 4 × 256 tokens, in ms", header, family_rows())
    with tempfile.TemporaryDirectory() as folder:
        header = [
            "layers",
            "stock save",
            "save",
            "stock load",
            "stock Qwen3 load",
            "load",
            "export, with its check",
        ]
        print_table("A Llama's checkpoint with `pretrain`, in ms", header, file_rows(Path(folder)))


if __name__ == "__main__":
    main()
