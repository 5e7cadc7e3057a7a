import json
import math
import signal
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from qkfuse import Fuses
from qkfuse.errors import InputError, RunError
from qkfuse.fuses import RECIPES
from qkfuse.lab.commands import compare, train, write_page
from qkfuse.lab.display import Display
from qkfuse.lab.folder import claim, default_folder
from qkfuse.lab.plan import Plan
from qkfuse.lab.ranks import Placement
from qkfuse.lab.trainer import Trainer, lr_share
from qkfuse.lab.workers import share_out
from qkfuse.runlog import read_run
from tests.lab.small import Notes, final_weights, small_plan

ALONE = Placement(torch.device("cpu"))


class CtrlC(Display):
    def __init__(self, step):
        self.step = step

    def progress(self, experiment, arms):
        return nullcontext(lambda arm, step, loss: step == self.step and signal.raise_signal(signal.SIGINT))


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_rate_warms_up_holds_and_decays():
    experiment = small_plan(steps=100, warmup_steps=4, decay_from=0.8).experiment
    shares = [lr_share(experiment, step) for step in (0, 3, 80, 90, 100)]
    assert shares == pytest.approx([0.25, 1, 1, 0.5, 0])


def test_an_arm_of_a_comparison_is_the_run_that_train_makes(tmp_path):
    results = compare(small_plan("none", "release", jobs=1, seeds=(3,)), tmp_path / "both")
    alone = train(small_plan("release", seeds=(3,)), tmp_path / "one", ALONE)
    assert results[0].val_loss != results[1].val_loss == pytest.approx(alone.val_loss, abs=1e-5)
    assert alone.val_loss < alone.initial_loss - 1
    assert alone.perplexity == pytest.approx(math.exp(alone.val_loss))
    assert not list((tmp_path / "both").rglob("*.pt"))


def test_validation_loss_has_no_z_loss(tmp_path):
    plain, fused = compare(small_plan("none", "z-loss", jobs=1, steps=1), tmp_path)
    assert plain.initial_loss == pytest.approx(fused.initial_loss, abs=1e-6)


def test_uneven_micro_batches_train_as_one_batch(tmp_path):
    whole = train(small_plan("pretrain", batch=7, lr=(1e-3,)), tmp_path / "a", ALONE)
    parts = train(small_plan("pretrain", batch=7, lr=(1e-3,), micro_batch=3), tmp_path / "b", ALONE)
    assert parts.val_loss == pytest.approx(whole.val_loss, abs=1e-5)


@pytest.mark.parametrize(("dtype", "name"), [("bf16", "bfloat16"), ("fp16", "float16")])
def test_half_precision_is_used_and_stays_near_fp32(tmp_path, dtype, name):
    exact = train(small_plan("qk-norm+softcap"), tmp_path / "a", ALONE)
    half = train(small_plan("qk-norm+softcap", dtype=dtype), tmp_path / "b", ALONE)
    assert 0 < abs(half.val_loss - exact.val_loss) < 0.1
    assert read_run(tmp_path / "b" / "record.jsonl").header.dtype == name


def test_ctrl_c_saves_and_the_run_resumes_to_the_same_bits(tmp_path):
    plan = small_plan("release")
    unbroken = train(plan, tmp_path / "a", ALONE)
    assert train(plan, tmp_path / "b", ALONE, CtrlC(15)) is None
    resumed = train(plan, tmp_path / "b", ALONE, notes := Notes())
    assert "after step 15" in notes.text
    assert replace(resumed, tokens_per_second=0) == replace(unbroken, tokens_per_second=0)
    torch.testing.assert_close(final_weights(tmp_path / "b"), final_weights(tmp_path / "a"), rtol=0, atol=0)


def test_a_rollback_goes_on_with_new_batches(tmp_path):
    plan = small_plan("qk-norm", steps=60, on_spike="rollback")
    trainer = Trainer(plan, plan.experiment.arms()[0], tmp_path, ALONE)

    def spoil_once(step, loss):
        if trainer.progress.batches == 40:
            trainer.model.head.weight.data.mul_(100)
        return True

    result = trainer.run(spoil_once, keep_weights=False)
    assert [event.kind for event in read_run(tmp_path).events].count("rollback") == 1
    assert trainer.progress.batches > result.steps == 60
    assert result.val_loss < result.initial_loss - 1


def test_an_arm_that_goes_nan_is_a_result(tmp_path):
    sound, dead = compare(small_plan("none", lr=(1e-2, 1e30), steps=40, jobs=1), tmp_path)
    assert (dead.verdict, dead.interrupted, dead.val_loss) == ("diverged", True, None)
    assert not sound.interrupted
    stored = json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    assert stored["lr_sensitivity"]["none"] == pytest.approx((dead.initial_loss - sound.val_loss) / 2)


def test_an_arm_that_raises_costs_the_others_nothing(tmp_path, monkeypatch):
    plan, build = small_plan("softcap", "none", steps=2, jobs=1), Plan.build_model
    with monkeypatch.context() as patch:
        patch.setattr(
            Plan, "build_model", lambda plan, arm: build(plan, arm) if arm.recipe == "none" else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            compare(plan, tmp_path)
    assert len(compare(plan, tmp_path, notes := Notes())) == 2
    assert "Already finished: 1 of 2" in notes.text


def test_a_folder_that_holds_anything_else_is_left_as_it_was(tmp_path):
    data, out = tmp_path / "a.txt", tmp_path / "out"
    data.write_text("one text " * 20)
    settings = {"steps": 2, "data": (str(data),)}
    compare(small_plan("none", **settings), out)
    before = files(out)
    for change, cause in (({"lr": (0.1,)}, r"lr: \[0.01\] there"), ({"layers": 1}, "model layers: 2 there")):
        with pytest.raises(InputError, match=cause):
            compare(small_plan("none", **settings, **change), out)
    with pytest.raises(InputError, match="command"):
        train(small_plan("none", **settings), out, ALONE)
    with pytest.raises(InputError, match="other files"):
        compare(small_plan("none", **settings), tmp_path)
    data.write_text("two text " * 20)
    with pytest.raises(InputError, match="data"):
        compare(small_plan("none", **settings), out)
    assert files(out) == before


def test_lack_of_memory_names_what_to_lower(tmp_path):
    with pytest.raises(RunError, match="Out of memory"):
        compare(small_plan("none", batch=2**58), tmp_path)


def test_two_commands_cannot_share_a_folder(tmp_path):
    plan = small_plan("none")
    with claim(tmp_path, plan.identity("compare")), pytest.raises(RunError, match="Another qkfuse command"):
        compare(plan, tmp_path)


@pytest.mark.parametrize(("text", "cause"), [("{", "damaged"), ('{"version": 2}', "later qkfuse")])
def test_results_that_cannot_be_read_are_not_overwritten(tmp_path, text, cause):
    compare(plan := small_plan("none", steps=1), tmp_path)
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        compare(plan, tmp_path)
    assert (tmp_path / "results.json").read_text() == text


def test_results_that_were_stored_without_log_z_std_still_open(tmp_path):
    (result,) = compare(plan := small_plan("none", steps=1), tmp_path)
    stored = json.loads((tmp_path / "results.json").read_text())
    assert stored["runs"][0].pop("log_z_std") > 0
    (tmp_path / "results.json").write_text(json.dumps(stored))
    assert compare(plan, tmp_path) == [replace(result, log_z_std=None)]


def edit_experiment(folder, change):
    path = folder / "qkfuse-experiment.json"
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


def test_a_folder_from_before_a_setting_or_a_fuse_existed_is_found_and_opens(tmp_path, monkeypatch):
    def plan(cap=20.0, **settings):
        return small_plan(
            "none", "mine", fuses={"mine": Fuses(attention_cap=cap)}, steps=1, jobs=1, **settings
        )

    monkeypatch.chdir(tmp_path)
    results = compare(plan(), folder := Path("runs/compare-1234abcd"))
    edit_experiment(folder, lambda stored: (stored.pop("betas"), stored["recipes"]["mine"].pop("output_cap")))
    Path("runs/compare-00000000").mkdir()
    Path("runs/compare-00000000/qkfuse-experiment.json").write_text('{"version": 1}')
    assert default_folder(plan().identity("compare")) == folder
    assert compare(plan(), folder) == results
    for other, cause in ((plan(betas=(0.8, 0.9)), "betas"), (plan(cap=21.0), "mine attention_cap")):
        assert default_folder(other.identity("compare")) != folder
        with pytest.raises(InputError, match=cause):
            compare(other, folder)


def test_a_folder_goes_on_with_the_fuses_that_a_retuned_recipe_had(tmp_path, monkeypatch):
    plan = small_plan("softcap", steps=6)
    unbroken = train(plan, tmp_path / "a", ALONE)
    assert train(plan, tmp_path / "b", ALONE, CtrlC(3)) is None
    monkeypatch.setitem(RECIPES, "softcap", Fuses(attention_cap=0.1))
    resumed = train(plan, tmp_path / "b", ALONE, notes := Notes())
    assert (resumed.val_loss, resumed.fuses) == (unbroken.val_loss, unbroken.fuses)
    assert "Here it stays Fuses(attention_cap=50.0)" in notes.text


def test_one_lost_record_does_not_cost_the_report(tmp_path, caplog):
    results = compare(plan := small_plan("none", "softcap", steps=2, jobs=1), tmp_path)
    (tmp_path / "none_lr0.01_seed0" / "record.jsonl").unlink()
    write_page(plan, tmp_path, results)
    assert "softcap" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "no charts of none" in caplog.text


@pytest.mark.parametrize(("parameters", "jobs"), [(50_000_000, 4), (50_000_001, 1)])
def test_runs_share_the_cores_up_to_50m_parameters(monkeypatch, parameters, jobs):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setattr(Plan, "count_parameters", lambda _: parameters)
    assert share_out(small_plan("none"), arms=5)[0] == jobs
