"""Wherever the loss is built, the step equals one joined batch with z-loss written out by hand."""

import weakref
from dataclasses import replace

import datasets
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
import trl

import qkfuse
from qkfuse.errors import InputError, RunError
from tests.hf.models import assert_same, fused, tiny
from tests.hf.trainers import (
    ARGUMENTS,
    ONE_SGD_STEP,
    assert_identical,
    fresh_accelerate,  # noqa: F401
    joined,
    reloaded,
    rows,
    trainer_for,
    weights,
    word_tokenizer,
)

Z_LOSS = qkfuse.Fuses(z_loss_weight=0.02)
CENTRED = replace(Z_LOSS, center_output=True)
CAPPED = replace(CENTRED, output_cap=15.0)
FOUR_MICRO_BATCHES = {**ONE_SGD_STEP, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
TRL_ARGUMENTS = {**ARGUMENTS, **FOUR_MICRO_BATCHES, "bf16": False}


def by_hand(model, fuses, batch, smoothing=0.0):
    """Cross-entropy, z-loss and raw log Z, from a stock model."""
    logits, labels = model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
    logits, labels = logits[labels != -100], labels[labels != -100]
    log_z = logits.logsumexp(-1).mean()
    if fuses.center_output:
        logits = logits - logits.mean(-1, keepdim=True)
    if fuses.output_cap:
        logits = fuses.output_cap * torch.tanh(logits / fuses.output_cap)
    cross_entropy = F.cross_entropy(logits, labels, label_smoothing=smoothing)
    return cross_entropy, fuses.z_loss_weight * logits.logsumexp(-1).square().mean(), log_z


def assert_one_joined_step(trainer, fuses, stock, smoothing=0.0):
    supervision = qkfuse.hf.supervise(trainer)
    reported = trainer.train().training_loss
    cross_entropy, z_loss, log_z = by_hand(stock, fuses, joined(rows(4)), smoothing)
    (cross_entropy + z_loss).backward()
    result = supervision.result
    assert (result.cross_entropy, result.z_loss) == pytest.approx((cross_entropy.item(), z_loss.item()), 1e-5)
    assert reported == pytest.approx(result.loss) == pytest.approx(result.cross_entropy + result.z_loss)
    if trainer.model.qkfuse.fuses.output_cap is None:
        assert result.log_z == pytest.approx(log_z.item(), 1e-5)
    stepped = {
        name: p.detach() if p.grad is None else p.detach() - p.grad for name, p in stock.named_parameters()
    }
    assert_same(dict(trainer.model.named_parameters()), stepped)


def token_loss(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum") / num_items_in_batch


class KeepsLabelsBack(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return token_loss(model(**inputs), labels, num_items_in_batch)


class DropsTheModelsLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return token_loss(model(**inputs), inputs["labels"], num_items_in_batch)


ROUTES = {
    "in the model": {},
    "label smoothing": {"label_smoothing_factor": 0.1},
    "label smoothing in a subclass": {
        "label_smoothing_factor": 0.1,
        "kind": type("Own", (transformers.Trainer,), {}),
    },
    "compute_loss_func": {"trainer_options": {"compute_loss_func": token_loss}},
    "labels kept back": {"kind": KeepsLabelsBack},
    "model's loss dropped": {"kind": DropsTheModelsLoss},
}


@pytest.mark.parametrize("fuses", [Z_LOSS, CENTRED, CAPPED], ids=["plain", "centred", "capped"])
@pytest.mark.parametrize("route", ROUTES)
def test_uneven_micro_batches_equal_one_joined_batch(tmp_path, route, fuses):
    model = fused(fuses, "granite", fused_loss=route != "model's loss dropped")
    trainer = trainer_for(model, tmp_path, **FOUR_MICRO_BATCHES, **ROUTES[route])
    assert_one_joined_step(trainer, fuses, tiny("granite"), trainer.args.label_smoothing_factor)


@pytest.mark.parametrize(("family", "builds_logits"), [("llama", False), ("mixtral", True)])
def test_label_smoothing_takes_the_fused_loss_only_where_that_changes_nothing(
    tmp_path, family, builds_logits
):
    model, built = fused(Z_LOSS, family), []
    model.register_forward_hook(lambda _, __, output: built.append(torch.is_tensor(output.logits)))
    trainer = trainer_for(model, tmp_path, label_smoothing_factor=0.1, **FOUR_MICRO_BATCHES)
    assert_one_joined_step(trainer, Z_LOSS, tiny(family), 0.1)
    assert built == [builds_logits] * 4
    assert (trainer.label_smoother.epsilon, model.qkfuse.label_smoothing) == (0.1, 0)


def test_the_logits_are_freed_before_the_backward_pass(tmp_path):
    model, logits, alive = fused("none", fused_loss=False), [], []
    model.register_forward_hook(lambda _, __, output: logits.append(weakref.ref(output.logits)))
    model.lm_head.weight.register_hook(lambda _: alive.append(logits[-1]() is not None))
    trainer = trainer_for(model, tmp_path, **FOUR_MICRO_BATCHES)
    qkfuse.hf.supervise(trainer)
    trainer.train()
    assert alive == [False] * 4


def test_a_routers_loss_is_kept_apart_from_cross_entropy(tmp_path):
    trainer = trainer_for(fused(Z_LOSS, "mixtral"), tmp_path, **FOUR_MICRO_BATCHES)
    supervision = qkfuse.hf.supervise(trainer)
    trainer.train()
    cross_entropy, z_loss, _ = by_hand(tiny("mixtral"), Z_LOSS, joined(rows(4)))
    result = supervision.result
    assert (result.cross_entropy, result.z_loss) == pytest.approx((cross_entropy.item(), z_loss.item()), 1e-5)
    assert result.loss > result.cross_entropy + result.z_loss + 0.1


def test_a_hand_written_models_loss_is_recorded_in_its_parts(tmp_path):
    class Bigram(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.loss = torch.nn.Embedding(96, 8), qkfuse.nn.HeadLoss(Z_LOSS)

        def forward(self, input_ids, labels):
            return {"loss": self.loss(self.embedding(input_ids), self.embedding.weight, labels)}

    trainer = trainer_for(Bigram(), tmp_path, **FOUR_MICRO_BATCHES)
    supervision = qkfuse.hf.supervise(trainer)
    loss = trainer.train().training_loss
    assert supervision.result.cross_entropy + supervision.result.z_loss == pytest.approx(loss)


def test_z_loss_with_no_labels_anywhere_is_an_error(tmp_path):
    class Unlabelled(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["input_ids"]).logits.square().mean()

    data = {"train_dataset": [{"input_ids": row["input_ids"]} for row in rows()]}
    trainer = trainer_for(fused(Z_LOSS), tmp_path, Unlabelled, data)
    qkfuse.hf.supervise(trainer)
    with pytest.raises(RunError, match="computed none"):
        trainer.train()
    trainer = trainer_for(fused("anneal"), tmp_path, Unlabelled, data)
    supervision = qkfuse.hf.supervise(trainer)
    trainer.train()
    assert (supervision.result.step, supervision.result.cross_entropy) == (6, None)


def sft_trainer(model, folder, **arguments):
    data = [{name: x.tolist() for name, x in row.items()} for row in rows(4)]
    args = trl.SFTConfig(
        str(folder), **TRL_ARGUMENTS, dataset_kwargs={"skip_prepare_dataset": True}, **arguments
    )
    return trl.SFTTrainer(
        model, args, train_dataset=datasets.Dataset.from_list(data), processing_class=word_tokenizer()
    )


@pytest.mark.parametrize(
    ("family", "fuses"), [("llama", Z_LOSS), ("granite", CENTRED), ("gemma2", Z_LOSS), ("phi", CENTRED)]
)
def test_trls_own_head_gets_z_loss(tmp_path, family, fuses):
    assert_one_joined_step(sft_trainer(fused(fuses, family), tmp_path), fuses, tiny(family))


def test_trls_own_head_gets_z_loss_under_lora(tmp_path):
    def with_lora(model):
        torch.manual_seed(3)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    assert_one_joined_step(sft_trainer(with_lora(fused(CENTRED)), tmp_path), CENTRED, with_lora(tiny()))


def test_an_output_cap_that_trl_would_bypass_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"TRL's fused head .* output cap"):
        qkfuse.hf.supervise(sft_trainer(fused("output-cap"), tmp_path))


class Prefers(transformers.Trainer):
    """The first row of each batch, to the second."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        ids = inputs["input_ids"]
        chosen, rejected = -F.cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:], reduction="none").sum(1)
        return -F.logsigmoid(0.1 * (chosen - rejected))


def asked_for_again(folder):
    qkfuse.install(model := reloaded(fused(Z_LOSS), folder), Z_LOSS)
    return model


def after_training(model, folder, **route):
    trainer = trainer_for(model, folder, max_steps=2, gradient_accumulation_steps=2, **route)
    supervision = qkfuse.hf.supervise(trainer)
    trainer.train()
    return weights(trainer.model), supervision.result.z_loss


@pytest.mark.parametrize("labelled", [True, False])
def test_a_checkpoints_z_loss_is_left_out_of_the_users_preference_loss(tmp_path, caplog, labelled):
    data = rows() if labelled else [{"input_ids": row["input_ids"]} for row in rows()]
    route = {"kind": Prefers, "trainer_options": {"train_dataset": data}}
    trained, z_loss = after_training(reloaded(fused(Z_LOSS), tmp_path), tmp_path, **route)
    assert_identical(trained, after_training(reloaded(fused("none"), tmp_path), tmp_path, **route)[0])
    assert (z_loss, caplog.text.count("left out z-loss")) == (0 if labelled else None, 1)


@pytest.mark.parametrize("route", ["compute_loss_func", "labels kept back", "label smoothing in a subclass"])
def test_a_checkpoints_z_loss_stays_on_the_users_cross_entropy(tmp_path, route):
    trained, z_loss = after_training(reloaded(fused(Z_LOSS), tmp_path), tmp_path, **ROUTES[route])
    assert_identical(trained, after_training(asked_for_again(tmp_path), tmp_path, **ROUTES[route])[0])
    assert z_loss > 0


def test_z_loss_that_is_installed_again_joins_any_loss_of_the_users(tmp_path):
    assert after_training(asked_for_again(tmp_path), tmp_path, kind=Prefers)[1] > 0


def test_z_loss_is_never_maximised_with_the_models_own_loss(tmp_path):
    class Unlearns(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return -model(**inputs).loss

    with pytest.raises(InputError, match="subtracts the model's own"):
        after_training(fused(Z_LOSS), tmp_path, kind=Unlearns)
