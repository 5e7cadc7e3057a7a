"""Each name that we use of the Trainer, Accelerate and TRL beyond their documentation."""

import dataclasses
import inspect

import pytest
import torch
import transformers
import trl
from accelerate.utils.constants import FSDP_MODEL_NAME
from packaging.version import Version
from trl.trainer.utils import add_fused_lm_head

from qkfuse.integrations.trainer import private
from qkfuse.integrations.trainer import trl as ours
from tests.hf.models import tiny, tokens
from tests.hf.trainers import fresh_accelerate, trainer_for  # noqa: F401
from tests.hf.trl_trainers import trl_trainer

FIRST_ARGUMENTS = {
    "grad_norm": ["model"],
    "load_weights": ["resume_from_checkpoint"],
    "load_optimizer": ["checkpoint"],
    "load_best": [],
    "save_checkpoint": ["model"],
}

needs_newer_trl = pytest.mark.skipif(Version(trl.__version__) < Version("1.21"), reason="TRL 1.15 lacks it")


def test_the_trainer_calls_each_private_method_that_we_wrap(tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    trainer = trainer_for(tiny(), tmp_path, max_steps=2, save_strategy="steps", save_steps=1, **best)
    called = set()

    def note(method, *args, **kwargs):
        called.add(method.__name__)
        return method(*args, **kwargs)

    for name, method in private.METHODS.items():
        assert list(inspect.signature(getattr(trainer, method)).parameters)[:1] == FIRST_ARGUMENTS[name]
        private.wrap(trainer, name, note)
    trainer.train()
    trainer.train(str(tmp_path / "checkpoint-1"))
    assert called == set(private.METHODS.values())


def test_the_trainers_attributes(tmp_path):
    trainer = trainer_for(tiny(), tmp_path, max_steps=1, gradient_accumulation_steps=2)
    trainer.train()
    assert (private.micro_batches(trainer), private.ranks_counted(trainer)) == (2, 1)
    assert (private.loss_factor(trainer, 5), private.loss_factor(trainer, None)) == (1, 0.5)
    assert private.scaler_of(trainer) is None
    assert type(private.torch_optimizer(trainer)) is torch.optim.AdamW
    assert private.checkpoint_folder(trainer, None) == tmp_path
    assert trainer.get_tp_size() == 1


def test_the_names_of_fsdps_files():
    names = (private.FSDP_FULL_WEIGHTS, private.FSDP_SHARDED_WEIGHTS)
    assert names == (f"{FSDP_MODEL_NAME}.bin", f"{FSDP_MODEL_NAME}_0")


def test_trls_fused_head():
    model, seen, ids = tiny(), [], tokens()
    assert not ours.has_own_forward(model)
    add_fused_lm_head(model)
    assert ours.has_own_forward(model)
    ours.after_fused_head(model, lambda inputs, output: seen.append(output))
    expected = model(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    model(ids, labels=ids, fused_lm_head=True)
    (output,) = seen
    torch.testing.assert_close(output.log_probs, expected)
    assert torch.equal(output.label_mask, torch.ones_like(expected, dtype=torch.bool))


@needs_newer_trl
def test_trls_fused_head_can_narrow_the_vocabulary():
    model = tiny()
    add_fused_lm_head(model)
    assert "support_ids" in inspect.signature(model.forward.__func__, follow_wrapped=False).parameters


def test_trls_trainers(tmp_path):
    assert ours.is_sft_loss(trl.SFTTrainer.compute_loss)
    assert not ours.is_sft_loss(transformers.Trainer.compute_loss)
    assert ours.trains_on_labels(trl_trainer("SFT", None, tmp_path))
    policy = trl_trainer("GRPO", None, tmp_path, sync_ref_model=True, temperature=0.7)
    assert (ours.trainer_name(policy), ours.trains_on_labels(policy)) == ("GRPOTrainer", False)
    assert isinstance(ours.synced_reference(policy), transformers.LlamaForCausalLM)
    assert not ours.gives_plain_log_probs(policy, {})


@pytest.mark.parametrize(
    "kind", ["GRPO", "RLOO", "Distillation", pytest.param("AsyncGRPO", marks=needs_newer_trl)]
)
def test_trls_vllm_settings(kind):
    fields = {field.name for field in dataclasses.fields(getattr(trl, f"{kind}Config"))}
    assert "vllm_server_base_url" in fields
    assert ("use_vllm" in fields) == (kind != "AsyncGRPO")
