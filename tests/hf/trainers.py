"""Tiny Trainers on rows with uneven numbers of counted tokens."""

import peft
import pytest
import tokenizers
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState

import qkfuse
from tests.hf.models import VOCABULARY, tokens

COUNTS = [1, 7, 0, 24]
LENGTH = 25
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "max_steps": 6,
    "learning_rate": 1e-2,
    "train_sampling_strategy": "sequential",
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "use_cpu": True,
}
ONE_SGD_STEP = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "max_steps": 1}
"""After it, each weight has moved by its gradient."""


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    """Accelerate keeps its precision in the process and in the environment."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # or TRL reports its use
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def reloaded(model, folder):
    """Its fuses then come with a checkpoint, and nobody has asked for them."""
    model.save_pretrained(folder / "saved")
    return qkfuse.load(folder / "saved")


def rows(count=64):
    made = []
    for index, ids in enumerate(tokens(count, LENGTH)):
        labels = ids.clone()
        labels[: LENGTH - COUNTS[index % 4]] = -100
        made.append({"input_ids": ids, "labels": labels})
    return made


def joined(some_rows):
    return transformers.default_data_collator(some_rows)


def trainer_for(model, folder, kind=transformers.Trainer, trainer_options=None, **arguments):
    args = transformers.TrainingArguments(str(folder), **{**ARGUMENTS, **arguments})
    return kind(model, args, **{"train_dataset": rows(), "eval_dataset": rows(4), **(trainer_options or {})})


def spoil(trainer, step, factor, micro_batch=0):
    """Multiplies the loss of one micro-batch."""
    compute_loss, calls = trainer.compute_loss, []

    def spoilt(*args, **kwargs):
        loss = compute_loss(*args, **kwargs)
        if trainer.state.global_step + 1 != step or not trainer.model.training:
            return loss
        calls.append(None)
        return loss * factor if len(calls) == micro_batch + 1 else loss

    trainer.compute_loss = spoilt


def with_lora(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def weights(model):
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def word_tokenizer():
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w3")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "w0", "eos_token": "w1", "mask_token": "w2"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def as_words(ids):
    return " ".join(f"w{max(int(each), 30)}" for each in ids)
