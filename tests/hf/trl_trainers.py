"""TRL's trainers on a tiny model. It is loaded from a folder, where TRL looks for a reference."""

import datasets
import peft
import torch
import transformers
import trl

import qkfuse
from tests.hf.models import tiny
from tests.hf.trainers import ARGUMENTS, as_words, reloaded, rows, word_tokenizer

_GENERATING = {"max_completion_length": 4}
_POLICY = {**_GENERATING, "num_generations": 2, "beta": 0.1}
_SETTINGS = {"GRPO": _POLICY, "RLOO": _POLICY, "Distillation": _GENERATING}


def by_words(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def all_equal(completion_ids, **_):
    return [1.0] * len(completion_ids)


def _examples(kind):
    texts = [[as_words(part) for part in row["input_ids"].split([5, 10, 10])] for row in rows(8)]
    if kind == "SFT":
        return [{"prompt": prompt, "completion": f" {a}"} for prompt, a, _ in texts]
    if kind == "KTO":
        return [
            {"prompt": prompt, "completion": f" {a}", "label": index % 2 == 0}
            for index, (prompt, a, _) in enumerate(texts)
        ]
    if kind == "DPO":
        return [{"prompt": prompt, "chosen": f" {a}", "rejected": f" {b}"} for prompt, a, b in texts]
    return [{"prompt": prompt} for prompt, _, _ in texts]


def trl_trainer(kind, recipe, folder, lora=False, reward=by_words, reload=False, **arguments):
    """With a recipe of None, the model is a stock one."""
    if not (base := folder / "base").exists():
        tiny().save_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if recipe is not None:
        qkfuse.install(model, recipe, from_scratch=True)
    model = reloaded(model, folder) if reload else model
    settings = {**ARGUMENTS, "max_steps": 3, "bf16": False, "adam_epsilon": 1e-4, **_SETTINGS.get(kind, {})}
    options = {"reward_funcs": reward} if kind in ("GRPO", "RLOO") else {}
    if kind == "Distillation":
        options["teacher_model"] = tiny(initializer_range=0.3)
    if lora:
        options["peft_config"] = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    torch.manual_seed(3)
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(str(folder / "run"), **settings | arguments),
        train_dataset=datasets.Dataset.from_list(_examples(kind)),
        processing_class=word_tokenizer(),
        **options,
    )
