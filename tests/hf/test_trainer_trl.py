"""No recipe harms a policy under TRL, and what TRL would get wrong is refused before the first step."""

import pytest

import qkfuse
from qkfuse.errors import InputError
from qkfuse.runlog import read_run
from tests.hf.models import assert_same
from tests.hf.trainers import assert_identical, fresh_accelerate, weights  # noqa: F401
from tests.hf.trl_trainers import all_equal, trl_trainer

POLICIES = ["DPO", "KTO", "GRPO", "RLOO", "Distillation"]


def trained(trainer, supervised=True):
    if supervised:
        qkfuse.hf.supervise(trainer)
    before = weights(trainer.model)
    trainer.train()
    return {name: tensor - before[name] for name, tensor in weights(trainer.model).items()}


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO", "GRPO", "RLOO"])
def test_none_ends_where_stock_does_and_finetune_where_none_does(tmp_path, kind, lora):
    stock = trained(trl_trainer(kind, None, tmp_path, lora), supervised=False)
    assert max(change.abs().max() for change in stock.values()) > 1e-3
    watched = trained(trl_trainer(kind, "none", tmp_path, lora))
    assert_same(watched, stock)
    assert_identical(trained(trl_trainer(kind, "finetune", tmp_path, lora)), watched)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("recipe", ["finetune", "pretrain"])
def test_equal_rewards_leave_the_policy_as_it_was(tmp_path, recipe, lora):
    changes = trained(trl_trainer("GRPO", recipe, tmp_path, lora, all_equal, beta=0.0))
    assert not any(change.any() for change in changes.values())


@pytest.mark.parametrize("kind", POLICIES)
def test_a_checkpoints_z_loss_is_left_out_of_a_policy_loss_with_a_message(tmp_path, kind, caplog):
    trainer = trl_trainer(kind, "z-loss", tmp_path, reload=True, max_steps=1)
    changes = trained(trainer)
    assert caplog.text.count("left out z-loss") == 1
    assert not read_run(tmp_path / "run" / "qkfuse").header.fuses.z_loss_weight
    assert_identical(changes, trained(trl_trainer(kind, "none", tmp_path, reload=True, max_steps=1)))
    assert qkfuse.hf.fuses_of(trainer.model) == qkfuse.Fuses.of("z-loss")


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        *((kind, "z-loss") for kind in POLICIES),
        ("DPO", "pretrain+z-loss"),
        ("GRPO", qkfuse.Fuses.of("qk-norm+z-loss")),
    ],
)
def test_z_loss_by_name_is_refused_on_a_policy_loss(tmp_path, kind, recipe):
    with pytest.raises(InputError, match=f"Z-loss cannot join the loss of TRL's {kind}Trainer"):
        qkfuse.hf.supervise(trl_trainer(kind, recipe, tmp_path, lora=True))


def test_the_reference_under_lora_stays_fixed_while_a_norm_ramps_in(tmp_path):
    one_batch = {"per_device_train_batch_size": 8, "logging_steps": 1, "max_steps": 4}
    trainer = trl_trainer("DPO", "ramp", tmp_path, lora=True, **one_batch)
    trained(trainer)
    logs = trainer.state.log_history[:-1]
    reference = [row["logps/chosen"] - row["rewards/chosen"] / trainer.args.beta for row in logs]
    assert reference == pytest.approx([reference[0]] * 4, abs=1e-3)
    assert abs(logs[-1]["logps/chosen"] - logs[0]["logps/chosen"]) > 0.1


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_distillation_never_trains_without_the_output_cap(tmp_path, lora):
    trainer = trl_trainer("Distillation", "output-cap", tmp_path, lora)
    before = weights(trainer.model)
    with pytest.raises(qkfuse.errors.QkfuseError, match="without the output cap"):
        trained(trainer)
    assert_identical(weights(trainer.model), before)


@pytest.mark.parametrize(
    ("recipe", "lora", "stock"),
    [("ramp", False, False), ("softcap", False, False), ("qk-clip", True, False), ("qk-clip", False, True)],
)
def test_vllm_gets_a_stock_model_or_nothing(tmp_path, recipe, lora, stock):
    trainer = trl_trainer("GRPO", recipe, tmp_path, lora, beta=0.0, max_steps=1)
    trainer.args.use_vllm = True  # TRL has read it by now, and so generates with the model itself
    if stock:
        assert trained(trainer).keys() == weights(trl_trainer("GRPO", None, tmp_path).model).keys()
    else:
        with pytest.raises(InputError, match="vLLM runs the stock model"):
            trained(trainer)
        assert trainer.state.global_step == 0


def test_weights_are_not_synced_into_a_reference_that_lacks_their_fuses(tmp_path):
    syncing = {"sync_ref_model": True, "ref_model_sync_steps": 1}
    with pytest.raises(InputError, match="sync_ref_model"):
        qkfuse.hf.supervise(trl_trainer("DPO", "softcap", tmp_path, **syncing))
    stock = trained(trl_trainer("DPO", None, tmp_path, **syncing), supervised=False)
    assert_same(trained(trl_trainer("DPO", "none", tmp_path, **syncing)), stock)


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_a_policys_metrics_are_recorded_on_every_step(tmp_path, kind):
    trainer = trl_trainer(kind, "none", tmp_path, max_steps=4, logging_steps=2)
    trained(trainer)
    series = read_run(tmp_path / "run" / "qkfuse").series
    for name in ("reward", "entropy", "length", "kl"):
        logged = [
            row[name.replace("length", "completions/mean_length")] for row in trainer.state.log_history[:2]
        ]
        assert series[name].values.reshape(2, 2).mean(1).tolist() == pytest.approx(logged)
