import inspect
import math

import lightning
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from qkfuse import Fuses, Supervisor
from qkfuse.errors import InputError
from qkfuse.lightning import Supervise
from qkfuse.runlog import read_run
from qkfuse.supervisor import RunStopped
from tests.supervisor.tiny import EVERY_FUSE, Tiny, adamw, assert_identical, batch, supervised, train, weights

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Module(lightning.LightningModule):
    def __init__(self, fuses=EVERY_FUSE, factors=None, **options):
        super().__init__()
        self.model, self.factors, self.options = Tiny(fuses), factors or {}, options

    def training_step(self, seed):
        return self.model(*batch(seed)) * self.factors.get(seed, 1)

    def validation_step(self, seed):
        self.model(*batch(100 + seed))

    def configure_optimizers(self):
        return adamw(self.model, **self.options)


class Manual(Module):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, seed):
        self.manual_backward(super().training_step(seed))
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.5)
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        matrices, others = ([p for p in self.parameters() if (p.ndim == 2) == kind] for kind in (True, False))
        return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others)]


def fit(module, folder, seeds, supervise=None, ckpt_path=None, **options):
    defaults = {"max_epochs": 1, "logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(
        default_root_dir=folder,
        callbacks=[supervise or Supervise()],
        enable_progress_bar=False,
        enable_model_summary=False,
        **defaults | options,
    )
    loaders = (DataLoader(items, batch_size=None) for items in (seeds, range(2)))
    # Before 2.6, Lightning has no such option.
    safely = {"weights_only": True} if "weights_only" in inspect.signature(trainer.fit).parameters else {}
    trainer.fit(module, *loaders, ckpt_path=ckpt_path, **safely)
    return trainer


@pytest.mark.parametrize("fuses", [EVERY_FUSE, Fuses(qk_clip=0.8)])
def test_it_equals_the_supervisor_with_accumulation_clipping_and_a_nan(fuses, tmp_path):
    factors = {5: math.nan}
    module, logger = Module(fuses, factors), CSVLogger(tmp_path)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "val_check_interval": 4}
    fit(module, tmp_path, range(16), logger=logger, log_every_n_steps=1, **options)
    model = Tiny(fuses)
    supervisor, losses = supervised(model, total_steps=8, max_grad_norm=0.5), []
    for seed in range(16):
        supervisor.backward(model(*batch(seed)) * factors.get(seed, 1))
        if seed % 2:
            losses.append(supervisor.step().loss)
    assert_identical(weights(module.model), weights(model))
    run = read_run(f"{logger.log_dir}/qkfuse")
    assert run.series["loss"].values == pytest.approx(losses, nan_ok=True)
    assert (run.events[0].step, run.events[0].kind) == (3, "non_finite")
    metrics = (tmp_path / "lightning_logs/version_0/metrics.csv").read_text()
    assert str(losses[-1]) in metrics
    assert f"qkfuse/max_logit/{run.header.layers[0]}" in metrics


def test_manual_optimization_with_muon_and_adamw_records_the_unclipped_norm(tmp_path):
    module, expected = Manual(factors={2: math.nan}), Manual()
    fit(module, tmp_path, range(6))
    supervisor = Supervisor(expected, expected.configure_optimizers(), total_steps=6, max_grad_norm=0.5)
    norms = [result.grad_norm for result in train(expected.model, supervisor, range(6), {2: math.nan})]
    assert read_run(tmp_path / "qkfuse").series["grad_norm"].values == pytest.approx(
        norms, rel=1e-3, nan_ok=True
    )
    torch.testing.assert_close(weights(module), weights(expected), rtol=0, atol=1e-3)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_is_seen_through(fused, tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    module = Module("pretrain", {10: 9}, fused=fused)
    fit(
        module,
        tmp_path,
        range(12),
        Supervise(on_spike="skip"),
        plugins=MixedPrecision("16-mixed", "cpu", scaler),
    )
    run = read_run(tmp_path / "qkfuse")
    skipped = run.series["skipped"].values
    assert (skipped[0], skipped[10], skipped[11], run.header.dtype) == (1, 1, 0, "float16")
    assert [(event.step, event.kind) for event in run.events] == [(11, "spike")]
    assert 3 < run.series["loss"].values[0] < 4
    assert 0.1 < run.series["grad_norm"].values[-1] < 10
    assert module.trainer.optimizers[0].state[module.model.head.weight]["step"] == 12 - skipped.sum()


def test_a_resume_is_exact_and_goes_on_in_the_same_record(tmp_path):
    unbroken, resumed = Module(), Module()
    fit(unbroken, tmp_path / "unbroken", range(4), max_epochs=3)
    trainer = fit(Module(), tmp_path, range(4), Supervise(total_steps=12), max_epochs=2)
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    fit(resumed, tmp_path, range(4), ckpt_path=tmp_path / "saved.ckpt", max_epochs=3)
    assert_identical(weights(resumed), weights(unbroken))
    assert read_run(tmp_path / "qkfuse").series["loss"].steps.tolist() == [*range(1, 13)]


def test_a_second_run_gets_its_own_record(tmp_path):
    supervise = Supervise()
    for steps in (2, 3):
        fit(Module(), tmp_path, range(steps), supervise)
    assert [len(read_run(tmp_path / name).series["loss"].steps) for name in ("qkfuse", "qkfuse-2")] == [2, 3]


def test_a_spike_can_stop_the_fit(tmp_path):
    with pytest.raises(RunStopped, match="step 11"):
        fit(Module(factors={10: 9}), tmp_path, range(12), Supervise(on_spike="stop"))


def test_a_rollback_restores_the_weights(tmp_path):
    module, expected = Module("qk-norm", {10: 9}), Module("qk-norm")
    fit(module, tmp_path, range(13), Supervise(on_spike="rollback", max_rollbacks=3, snapshot_every=8))
    fit(expected, tmp_path, [*range(8), 11, 12])
    assert_identical(weights(module), weights(expected))


def test_a_resume_says_that_the_checkpoints_learning_rate_is_in_force(tmp_path, caplog):
    fit(Module("none"), tmp_path, range(2)).save_checkpoint(tmp_path / "saved.ckpt")
    fit(Module("none", lr=1e-4), tmp_path, range(2), ckpt_path=tmp_path / "saved.ckpt", max_epochs=2)
    assert "the checkpoint's, 0.01, and not 0.0001" in caplog.text


def test_an_unknown_option_is_refused_at_once():
    with pytest.raises(InputError, match="Did you mean 'max_skips'"):
        Supervise(max_skip=3)
