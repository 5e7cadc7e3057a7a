import math
import shutil

import pytest
import torch
import transformers

import qkfuse
from qkfuse.errors import InputError
from qkfuse.runlog import read_run
from qkfuse.supervisor import RunStopped
from tests.hf.models import fused, gains, tiny
from tests.hf.trainers import (
    assert_identical,
    fresh_accelerate,  # noqa: F401
    joined,
    rows,
    spoil,
    trainer_for,
    weights,
)


class Snapshots(transformers.TrainerCallback):
    def __init__(self):
        self.after, self.logs = {}, []

    def on_step_end(self, args, state, control, model, optimizer, **_):
        moments = [x.clone() for each in optimizer.state.values() for x in each.values()]
        self.after[state.global_step] = (weights(model), moments)

    def on_log(self, args, state, control, logs, **_):
        self.logs.append((state.global_step, dict(logs)))


def watched(model, folder, options=None, **arguments):
    snapshots = Snapshots()
    trainer = trainer_for(model, folder, trainer_options={"callbacks": [snapshots]}, **arguments)
    qkfuse.hf.supervise(trainer, **(options or {}))
    return trainer, snapshots


def test_watching_changes_nothing_and_records_the_trainers_own_numbers(tmp_path):
    settings = {"gradient_accumulation_steps": 2, "logging_steps": 1, "max_grad_norm": 0.1}
    plain = trainer_for(fused("qk-norm+z-loss", attention_dropout=0.2), tmp_path / "plain", **settings)
    plain.train()
    model = fused("qk-norm+z-loss", attention_dropout=0.2)
    watched(model, tmp_path, {"sample_every": 3}, **settings)[0].train()
    assert_identical(weights(model), weights(plain.model))
    run = read_run(tmp_path / "qkfuse")
    for ours, theirs in {"loss": "loss", "grad_norm": "grad_norm", "lr": "learning_rate"}.items():
        expected = [row[theirs] for row in plain.state.log_history[:-1]]
        assert run.series[ours].values.tolist() == pytest.approx(expected, rel=1e-6)
    assert run.series["grad_norm"].values.min() > 0.1
    assert run.heads["1"]["max_logit"].steps.tolist() == run.series["log_z"].steps.tolist() == [1, 2, 3, 6]


def test_a_nan_loss_is_reported_at_its_step_and_never_applied(tmp_path, caplog):
    trainer, snapshots = watched(fused("pretrain"), tmp_path, gradient_accumulation_steps=4, weight_decay=0.1)
    spoil(trainer, step=3, factor=math.nan, micro_batch=1)
    trainer.train()
    assert_identical(snapshots.after[3], snapshots.after[2])
    assert not torch.equal(snapshots.after[4][0]["lm_head.weight"], snapshots.after[3][0]["lm_head.weight"])
    assert "step 3: the loss is nan (rank 0); skipped" in caplog.text
    step, logged = snapshots.logs[0]
    assert (step, logged["qkfuse/skipped"]) == (3, 1)
    assert math.isnan(logged["qkfuse/loss"])
    assert read_run(tmp_path / "qkfuse").series["skipped"].values.tolist() == [0, 0, 1, 0, 0, 0]


@pytest.mark.parametrize(("on_spike", "skipped"), [("record", False), ("skip", True)])
def test_a_spike_is_recorded_or_skipped(tmp_path, on_spike, skipped):
    trainer, snapshots = watched(fused("none"), tmp_path, {"on_spike": on_spike})
    spoil(trainer, step=4, factor=30)
    trainer.train()
    before, after = (snapshots.after[step][0]["lm_head.weight"] for step in (3, 4))
    assert torch.equal(before, after) == skipped
    assert [(event.kind, event.step) for event in read_run(tmp_path / "qkfuse").events] == [("spike", 4)]


def test_a_rollback_restores_the_weights_and_moments_and_the_schedule_goes_on(tmp_path):
    options = {"on_spike": "rollback", "snapshot_every": 2}
    trainer, snapshots = watched(fused("none"), tmp_path, options, logging_steps=1)
    spoil(trainer, step=4, factor=30)
    trainer.train()
    assert_identical(snapshots.after[4], snapshots.after[2])
    assert not torch.equal(snapshots.after[5][0]["lm_head.weight"], snapshots.after[4][0]["lm_head.weight"])
    expected = [0.01 * (6 - step) / 6 for step in range(6)]
    assert read_run(tmp_path / "qkfuse").series["lr"].values.tolist() == pytest.approx(expected)


def test_a_skipped_step_leaves_buffers_as_they_were(tmp_path):
    class Normed(torch.nn.Sequential):
        def forward(self, x, labels):
            return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}

    data = [{"x": x, "labels": 1.0} for x in torch.randn(12, 3, generator=torch.Generator().manual_seed(0))]
    data[4]["x"] = torch.full((3,), math.nan)
    snapshots = Snapshots()
    model = Normed(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))
    trainer = trainer_for(model, tmp_path, trainer_options={"train_dataset": data, "callbacks": [snapshots]})
    qkfuse.hf.supervise(trainer)
    trainer.train()
    assert_identical(snapshots.after[3], snapshots.after[2])
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


def test_an_epsilon_that_vanishes_in_fp16_is_refused_before_the_first_update(tmp_path):
    trainer, snapshots = watched(fused("none").half(), tmp_path, optim="adamw_torch")
    with pytest.raises(InputError, match="eps"):
        trainer.train()
    assert not snapshots.after


@pytest.mark.parametrize("mishap", ["logger", "record"])
def test_a_failing_logger_or_a_deleted_record_does_not_end_the_run(tmp_path, caplog, mishap):
    def log(step, scalars):
        if mishap == "logger":
            raise ConnectionError
        if step == 2:
            shutil.rmtree(tmp_path / "qkfuse")

    watched(fused("none"), tmp_path, {"log": log}, save_strategy="steps")[0].train()
    assert (tmp_path / "checkpoint-6" / "trainer_state.json").exists()
    assert caplog.text.count("Training goes on") == 1


def test_a_new_run_beside_a_live_one_leaves_its_record_alone(tmp_path):
    def start_another(step, scalars):
        if step == 3:
            other.train()

    other, _ = watched(fused("none"), tmp_path, max_steps=2)
    watched(fused("none"), tmp_path, {"log": start_another})[0].train()
    lengths = [len(read_run(tmp_path / name).series["loss"].values) for name in ("qkfuse", "qkfuse-2")]
    assert lengths == [6, 2]


def test_a_stop_raises_and_leaves_the_last_healthy_weights(tmp_path):
    trainer, snapshots = watched(fused("none"), tmp_path, {"on_spike": "stop"})
    spoil(trainer, step=4, factor=30)
    with pytest.raises(RunStopped, match="step 4"):
        trainer.train()
    assert_identical(weights(trainer.model), snapshots.after[3][0])


def test_a_model_without_fuses_is_still_guarded_and_measured(tmp_path):
    trainer, snapshots = watched(tiny(), tmp_path)
    spoil(trainer, step=2, factor=math.inf)
    trainer.train()
    assert_identical(snapshots.after[2], snapshots.after[1])
    assert read_run(tmp_path / "qkfuse").heads


def test_scalars_reach_the_trainers_loggers_and_the_doctor_still_reads_its_state(tmp_path):
    arguments = {"logging_steps": 3, "max_steps": 7, "report_to": ["tensorboard"], "save_strategy": "steps"}
    trainer, snapshots = watched(fused("anneal+z-loss"), tmp_path, **arguments)
    trainer.train()
    (_, first), (_, second), _ = snapshots.logs
    run = read_run(tmp_path / "qkfuse")
    assert second["qkfuse/z_loss"] == run.series["z_loss"].values[5] > 0
    assert first["qkfuse/max_logit"] == run.series["max_logit"].values[1]  # of step 2, the last sampled
    assert "qkfuse/max_logit" not in second
    events = next(tmp_path.rglob("*tfevents*")).read_bytes()
    assert b"qkfuse/scale_factor" in events
    assert b"qkfuse/max_logit/model.layers.0.self_attn" in events
    assert not any("self_attn" in name for name in first)
    assert read_run(tmp_path / "checkpoint-7").columns["loss"] == "loss"


def test_evaluation_loss_has_no_z_loss_and_is_recorded(tmp_path):
    model = fused(qkfuse.Fuses(z_loss_weight=0.1))
    watched(model, tmp_path, eval_strategy="steps", eval_steps=3, eval_on_start=True)[0].train()
    batch = joined(rows(4))
    logits = model.eval()(batch["input_ids"]).logits
    expected = torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:])
    recorded = read_run(tmp_path / "qkfuse").series["val_loss"]
    assert recorded.steps.tolist() == [3, 6]
    assert recorded.values[-1] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("accumulation", [1, 4])
def test_the_anneal_counts_optimizer_steps(tmp_path, accumulation):
    anneal = qkfuse.Anneal(2, 1, window=(0, 0.5), curve="linear")
    model = fused(qkfuse.Fuses(scale_factor=anneal))
    watched(model, tmp_path, gradient_accumulation_steps=accumulation, max_steps=4)[0].train()
    assert read_run(tmp_path / "qkfuse").series["scale_factor"].values.tolist() == [2, 1.5, 1, 1]


@pytest.mark.parametrize("steps_done", [0, 3])
def test_an_anneals_window_follows_the_batch_size_that_fits(tmp_path, steps_done):
    sizes = {"per_device_train_batch_size": 16, "max_steps": -1, "num_train_epochs": 1}
    trainer, _ = watched(fused("release"), tmp_path / "found", auto_find_batch_size=True, **sizes)
    compute_loss = trainer.compute_loss

    def with_little_memory(model, inputs, **options):
        size = len(inputs["input_ids"])
        if size > 6 and (size < 16 or trainer.state.global_step == steps_done):
            raise RuntimeError("CUDA out of memory.")
        return compute_loss(model, inputs, **options)

    trainer.compute_loss = with_little_memory
    trainer.train()
    sizes["per_device_train_batch_size"] = trainer.state.train_batch_size
    watched(fused("release"), tmp_path / "given", **sizes)[0].train()
    found, given = (read_run(tmp_path / name / "qkfuse").series for name in ("found", "given"))
    assert len(given["loss"].values) > 10
    assert found["norm_strength"].values.tolist() == given["norm_strength"].values.tolist()


def test_gains_are_not_decayed(tmp_path):
    trainer = trainer_for(fused("qk-norm"), tmp_path, weight_decay=0.1)
    decayed = {p for g in trainer.create_optimizer().param_groups if g["weight_decay"] for p in g["params"]}
    assert decayed
    assert decayed.isdisjoint(gains(trainer.model).values())


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_a_grad_scalers_back_off_is_no_alarm(tmp_path, optim):
    plain = watched(fused("pretrain"), tmp_path / "plain", optim=optim, max_steps=1)[0]
    plain.train()
    trainer, snapshots = watched(fused("pretrain"), tmp_path, optim=optim)
    # Accelerate makes a scaler only for a GPU.
    accelerator = trainer.accelerator
    accelerator.scaler, accelerator.native_amp = (
        torch.amp.GradScaler("cpu", 2.0**127, backoff_factor=2**-110),
        True,
    )
    accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(trainer.optimizer.optimizer)
    spoil(trainer, step=3, factor=math.nan)
    trainer.train()
    run, expected = read_run(tmp_path / "qkfuse"), read_run(tmp_path / "plain" / "qkfuse")
    assert run.series["skipped"].values.tolist()[:4] == [1, 0, 1, 0]
    assert [event.step for event in run.events] == [3]
    assert run.series["grad_norm"].values[0] < 100
    assert run.series["loss_scale"].values.tolist()[:2] == [2.0**127, 2.0**17]
    assert run.series["z_loss"].values[0] == pytest.approx(expected.series["z_loss"].values[0], 0.01)
    assert_identical(snapshots.after[3], snapshots.after[2])


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # dynamo reads it at a graph break in accelerate
def test_autocast_checkpointing_and_compile(tmp_path):
    settings = {"bf16": True, "max_steps": 3}
    for name, extra in {
        "eager": {"gradient_checkpointing": True},
        "compiled": {"torch_compile_backend": "aot_eager"},
    }.items():
        watched(fused("anneal+z-loss"), tmp_path / name, **settings, **extra)[0].train()
    eager, compiled = (read_run(tmp_path / name / "qkfuse") for name in ("eager", "compiled"))
    assert eager.header.dtype == compiled.header.dtype == "bfloat16"
    for name in ("loss", "z_loss", "max_logit"):
        assert compiled.series[name].values == pytest.approx(eager.series[name].values, rel=0.02)


def test_each_run_in_one_output_folder_keeps_its_own_record(tmp_path):
    trainer = trainer_for(None, tmp_path, trainer_options={"model_init": lambda: fused("anneal+z-loss")})
    assert qkfuse.hf.supervise(trainer) is qkfuse.hf.supervise(trainer)
    trainer.train()
    trainer.train()
    first, second = (read_run(tmp_path / name).series["z_loss"] for name in ("qkfuse", "qkfuse-2"))
    assert first.values.tolist() == second.values.tolist()
    assert len(first.values) == 6


def test_what_cannot_be_supervised_is_refused_by_name(tmp_path):
    trainer = trainer_for(fused("none"), tmp_path)
    with pytest.raises(InputError, match="Did you mean 'on_spike'"):
        qkfuse.hf.supervise(trainer, on_spikes="skip")
    with pytest.raises(InputError, match="not a LlamaForCausalLM"):
        qkfuse.hf.supervise(trainer.model)
    with pytest.raises(InputError, match="Did you mean 'rollback'"):
        qkfuse.hf.supervise(trainer, on_spike="rolback")
    trainer.args.optim = "galore_adamw_layerwise"
    with pytest.raises(InputError, match="galore_adamw_layerwise"):
        qkfuse.hf.supervise(trainer)
