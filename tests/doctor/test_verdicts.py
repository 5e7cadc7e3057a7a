"""Verdicts for any unit of loss, for noisy batches, for RL, and for any signal."""

import math

import numpy as np
import pytest

from qkfuse.doctor import diagnose
from qkfuse.report import write_report
from qkfuse.runlog import Series, SpikeRule
from tests.made_up_runs import falling_loss, run_of, spiking_loss

STEP = np.arange(600)


def noisy_runs(seed):
    """Name -> a sound run's losses. Their gradient norms follow the size of the loss."""
    random = np.random.default_rng(seed)
    clean = (0.02 + 0.67 * np.exp(-STEP / 25)) * random.lognormal(0, 0.3, 600)
    margins = 2 * (1 - np.exp(-STEP / 150))[:, None] * random.normal(1, 1.2, (600, 4))
    return {
        "wrong labels": clean + random.binomial(8, 0.02, 600) * 0.5 * (1 - np.exp(-STEP / 25)),
        "diffusion": np.exp(-6 * random.random(600)),
        "preferences": np.log1p(np.exp(-margins)).mean(1),
        "a policy that rises to 0": -0.5 * np.exp(-STEP / 100) + random.normal(0, 0.01, 600),
        "a policy that ends at 0": random.normal(0, 0.05, 600) * (STEP < 500),
        "single hard batches": falling_loss(seed=seed) + 0.9 * (STEP % 170 == 169),
    }


@pytest.mark.parametrize("seed", range(5))
def test_sound_but_noisy_runs_are_healthy_and_raise_no_alarm(seed):
    for name, losses in noisy_runs(seed).items():
        norms, rule = np.abs(losses) ** 0.5, SpikeRule()
        assert "spike" not in map(rule.update, losses, norms), name
        assert diagnose(run_of(losses, grad_norm=norms)).verdict == "healthy", name
        assert diagnose(run_of(losses)).verdict == "healthy", name


@pytest.mark.parametrize("name", ["wrong labels", "diffusion", "preferences"])
def test_a_real_spike_is_found_under_the_noise(name):
    losses = noisy_runs(0)[name]
    losses[400:430] += 1.0
    (finding,) = diagnose(run_of(losses)).findings
    assert (finding.kind, finding.step) == ("spike", pytest.approx(401, abs=10))


@pytest.mark.parametrize("unit", [1e-6, 0.006, 1, 1e4])
def test_no_verdict_depends_on_the_unit_of_the_loss(unit):
    curves = {
        "healthy": falling_loss(),
        "spikes": spiking_loss(),
        "diverged": falling_loss() * np.where(STEP < 400, 1, 40),
    }
    for verdict, losses in curves.items():
        assert diagnose(run_of(unit * losses)).verdict == verdict
        assert list(map(SpikeRule().update, unit * losses)) == list(map(SpikeRule().update, losses))


@pytest.mark.parametrize(("start", "end", "points"), [(5.06, 5.38, 60), (3.0, 3.3, 2000)])
def test_a_loss_that_climbs_slowly_is_found(start, end, points):
    losses = np.linspace(start, end, points) + np.random.default_rng(0).normal(0, 0.04, points)
    assert [finding.kind for finding in diagnose(run_of(losses)).findings] == ["rising_loss"]


@pytest.mark.parametrize(
    "run",
    [
        run_of(np.full(50, 10.8)),
        run_of(falling_loss()[300:], grad_norm=np.zeros(300)),
        run_of(falling_loss()[300:], lr=np.zeros(300)),
        run_of(np.zeros(50), grad_norm=np.zeros(50)),
    ],
)
def test_a_run_that_learns_nothing_has_stalled(run):
    diagnosis = diagnose(run)
    assert diagnosis.verdict == "stalled"
    assert [cause.cause for cause in diagnosis.causes] == ["not_learning"]
    assert "install" not in diagnosis.next_step


@pytest.mark.parametrize(("gain", "verdict"), [(0.6, "healthy"), (0, "stalled")])
def test_a_fall_in_entropy_is_a_collapse_only_if_the_reward_did_not_gain(gain, verdict):
    random = np.random.default_rng(0)
    reward = 0.2 + gain * STEP / 600 + random.normal(0, 0.1, 600)
    assert diagnose(run_of(STEP * 1e-4, reward=reward, entropy=np.exp(-STEP / 100))).verdict == verdict


def test_the_trained_loss_is_judged_and_the_term_at_fault_is_named():
    main = falling_loss()
    diagnosis = diagnose(run_of(main + 3000 * (STEP > 400), cross_entropy=main))
    assert (diagnosis.verdict, diagnosis.findings[0].evidence["term"]) == (
        "diverged",
        "a term beside the cross-entropy",
    )
    assert "QK-norm" not in str(diagnosis)
    assert diagnose(run_of(main, cross_entropy=main * np.where(STEP < 400, 1, 2))).verdict == "healthy"


def test_a_nan_after_one_update_is_not_blamed_on_the_logits():
    text = str(diagnose(run_of([5.0] + [math.nan] * 8)))
    assert "epsilon" in text
    assert "QK-norm" not in text


def test_any_signal_reaches_the_findings_the_json_and_the_report(tmp_path):
    run, steps = run_of(falling_loss(), tokens_seen=STEP), np.array([1, 2, 3])
    run.signals["<gate> load"] = {
        "blocks.0": Series(steps, np.array([[1.0, 2], [1, 2], [3, 4]])),
        "blocks.1": Series(steps, np.array([1, math.inf, 5])),
    }
    diagnosis = diagnose(run)
    result = diagnosis.to_dict()
    assert [(x["kind"], x["step"], x["where"]) for x in result["findings"]] == [("non_finite", 2, "blocks.1")]
    assert result["signals"] == {"<gate> load": {"blocks.0": [3, 4], "blocks.1": 5}}
    write_report(tmp_path / "r.html", [diagnosis])
    page = (tmp_path / "r.html").read_text()
    assert all(
        text in page for text in ("<h3>&lt;gate&gt; load</h3>", "[2.0, null, 5.0]", "<h3>tokens_seen</h3>")
    )


LONG = np.arange(1, 3001)


def long_run(change, **series):
    """Pre-training with `change` added to its loss. The gradient is calm unless `series` says otherwise."""
    random = np.random.default_rng(0)
    loss = 2.6 + 8 * (1 + LONG / 30) ** -0.8 + change + random.normal(0, 0.02, 3000)
    return run_of(loss, **{"grad_norm": random.lognormal(0, 0.1, 3000), **series})


@pytest.mark.parametrize(("damage", "verdict"), [(0, "healthy"), (3, "diverged")])
def test_a_warm_restart_is_sound_unless_it_undoes_the_training(damage, verdict):
    share = (1 + np.cos(np.pi * (LONG % 900) / 900)) / 2
    diagnosis = diagnose(long_run(0.9 * share + damage * (LONG > 2700), lr=1e-3 * share))
    assert diagnosis.verdict == verdict
    assert ("usual at a warm restart" in " ".join(diagnosis.remarks())) == (verdict == "healthy")


@pytest.mark.parametrize("rise", [0.3, 0.8])
def test_a_step_up_under_a_calm_gradient_is_a_change_of_data(rise):
    change = rise * (LONG > 2000)
    diagnosis = diagnose(long_run(change))
    assert (diagnosis.verdict, "new_level" in [x.kind for x in diagnosis.harmless]) == ("healthy", True)


def test_a_step_up_with_any_sign_of_damage_is_not():
    change, is_near = 0.8 * (LONG > 2000), abs(LONG - 2002) < 4
    for run in (
        long_run(change, grad_norm=np.where(is_near, 30, 1)),
        long_run(change, lr=np.where(LONG >= 2000, 1e-2, 1e-3)),
        long_run(change + 3 * is_near),
        long_run(change + np.maximum(LONG - 2300, 0) / 300),
    ):
        assert diagnose(run).verdict == "diverged"
    assert "the data changed" in diagnose(run_of(long_run(change).series["loss"].values)).advice[0].text


@pytest.mark.parametrize(("creep", "verdict"), [(0.12, "healthy"), (1.5, "diverged")])
def test_the_loss_may_creep_up_after_the_drop_of_a_second_epoch(creep, verdict):
    loss = np.where(LONG > 1500, 0.6 * (1 + creep * (LONG - 1500) / 1500), 1.1)
    assert diagnose(run_of(loss * np.random.default_rng(0).lognormal(0, 0.05, 3000))).verdict == verdict


@pytest.mark.parametrize("name", ["lr", "grad_norm"])
def test_a_logged_zero_is_no_stall_while_the_loss_falls(name):
    assert diagnose(long_run(0, **{name: 0 * LONG})).verdict == "healthy"


def test_a_learning_rate_that_the_log_rounds_to_zero_is_no_stall():
    flat, lr = falling_loss(3300)[300:], 2e-4 * np.maximum(1 - LONG / 3000, 0) ** 2
    assert diagnose(run_of(flat, lr=lr.round(4))).verdict == "healthy"
    assert diagnose(run_of(flat, lr=lr * (LONG < 1500))).verdict == "stalled"


@pytest.mark.parametrize(("level", "verdict"), [(10.83, "stalled"), (0.693, "stalled"), (1.2, "healthy")])
def test_a_flat_loss_has_stalled_only_at_the_level_of_a_guess(level, verdict):
    assert diagnose(run_of(level * np.random.default_rng(0).lognormal(0, 0.003, 600))).verdict == verdict


def test_a_policy_loss_that_is_only_a_growing_kl_term_is_sound():
    assert diagnose(run_of((0.002 * (1 - np.exp(-STEP / 200))).round(4))).verdict == "healthy"
