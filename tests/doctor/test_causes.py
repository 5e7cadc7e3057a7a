"""The first cause, from real runs of the failure bench and from logs with few columns."""

import json
import math

import numpy as np
import pytest

from qkfuse.doctor import diagnose
from qkfuse.runlog import DriftRule, Event, Series, read_run
from study.failures import Setup, cases, train
from study.failures.twists import Twist
from tests.made_up_runs import falling_loss, run_of, spiking_loss, write_record

BENCH = {case.name: case for case in cases("tune")}
STEP = np.arange(1, 601)


def names(run):
    return [cause.cause for cause in diagnose(run).causes]


@pytest.mark.parametrize(
    "name",
    [
        "cnn-3/lr-jump-in-one-group",
        "cnn-3/no-warm-up",
        "cnn-3/lost-second-moment",
        "cnn-3/fp16-weights",
        "cnn-3/nan-weights",
        "cnn-3/garbage",
        "cnn-3/side-term",
        "cnn-3/bf16-weights",
        "cnn-3/schedule-ends-early",
        "cnn-3/all-batches-empty",
        "cnn-3/flipped-bit",
        "gpt-1/lr-jump",
        "gpt-1/fp16-range",
        "gpt-1/root-of-zero",
        "policy-32-6/policy-collapses",
    ],
)
def test_the_first_cause_of_a_real_failure_is_what_was_done_to_it(name, tmp_path):
    outcome = train(BENCH[name].setup, tmp_path)
    diagnosis = diagnose(tmp_path)
    first = json.loads(json.dumps(diagnosis.to_dict()))["causes"][0]
    assert list(first) == ["cause", "step", "where", "evidence", "fix"]
    assert first["cause"] == BENCH[name].cause
    assert first["cause"] == "unknown" or outcome.where in (None, first["where"])
    assert f"1. {first['cause']}, step {first['step']}" in str(diagnosis)
    assert "QK-norm" not in str(diagnosis)


@pytest.mark.parametrize("name", ["cnn-3/batch-of-one", "cnn-3/lr-raised", "gpt-1/new-optimizer-warmed-up"])
def test_an_awkward_run_has_no_cause_and_no_finding(name, tmp_path):
    train(BENCH[name].setup, tmp_path)
    assert (diagnose(tmp_path).causes, diagnose(tmp_path).findings) == ([], [])


@pytest.mark.parametrize(
    ("logits_grow_at", "lr_jumps_at", "expected"),
    [
        (200, None, ["attention_logits"]),
        (402, 400, ["learning_rate"]),
        (200, 400, ["learning_rate", "attention_logits"]),
        (395, None, ["attention_logits"]),
        (402, None, ["unknown"]),
        (math.inf, 100, ["unknown"]),
    ],
)
def test_what_came_just_before_a_spike_is_its_cause(tmp_path, logits_grow_at, lr_jumps_at, expected):
    write_record(tmp_path, spiking_loss(), logit=lambda step: 10 + 500 * (step > logits_grow_at))
    run = read_run(tmp_path)
    run.series["lr"] = Series(STEP, np.where((lr_jumps_at or math.inf) <= STEP, 0.1, 1e-3))
    assert names(run) == expected


@pytest.mark.parametrize("ends_at", [300, 395])
def test_a_decay_that_runs_past_zero_is_the_cause_of_the_rise_that_follows(ends_at):
    loss = falling_loss() + np.maximum(STEP - 400, 0) / 20
    (cause,) = diagnose(run_of(loss, lr=1e-3 * (1 - STEP / ends_at))).causes
    assert cause.cause == "learning_rate"
    assert cause.evidence.startswith("The learning rate was negative at step")


@pytest.mark.parametrize(
    ("run", "cause", "offers_qk_norm"),
    [
        (run_of(spiking_loss()), "unknown", True),
        (run_of(spiking_loss() / 4), "unknown", False),
        (run_of(spiking_loss(), lr=np.ones(600)), "learning_rate", False),
        (run_of(spiking_loss(), lr=np.where(STEP < 400, 1e-3, 0.1)), "learning_rate", False),
        (run_of(spiking_loss(), lr=STEP * 1e-6), "unknown", True),
        (run_of([*falling_loss(), math.nan]), "unknown", False),
        (run_of([*spiking_loss(), math.nan]), "unknown", True),
        (run_of([4.2, 4.3, 5, 7, 6.5, 6, *np.linspace(5.6, 5.2, 54)]), "learning_rate", False),
        (run_of(falling_loss(), grad_norm=np.where(STEP < 500, 1, math.nan)), "backward_nan", False),
    ],
)
def test_a_log_with_few_columns_gets_only_the_cause_that_it_shows(run, cause, offers_qk_norm):
    diagnosis = diagnose(run)
    assert names(run) == [cause]
    assert ("add QK-norm" in " ".join(str(diagnosis).split())) == offers_qk_norm
    assert cause != "unknown" or diagnosis.next_step.startswith("qkfuse run train.py")


def test_a_count_of_rows_is_not_taken_for_a_count_of_updates():
    run = run_of([4.2, 4.3, 5, 7, 6.5, 6, *np.linspace(5.6, 5.2, 54)])
    run.columns["step"] = "(row number)"
    assert names(run) == ["unknown"]


@pytest.mark.parametrize(("cure", "expected"), [("clip_logits", ["attention_logits"]), ("accept", [])])
def test_a_rescue_gives_its_cause(cure, expected):
    run = run_of(falling_loss())
    run.events.append(Event(50, "rescue", "it was cured", {"cure": cure, "cause": "attention_logits"}))
    assert names(run) == expected


@pytest.mark.parametrize(
    ("max_logit", "spread", "entropy", "has_collapsed"),
    [
        (1627, 1500, 0.02, True),
        (49, 131, 0.18, False),  # the sharpest heads of gpt2, pythia-70m and SmolLM2-135M, on 256 tokens
        (75_775, 259, 0.16, False),
        (9, 33, 0.0, False),
        (75_775, 700, 0.02, False),
    ],
)
def test_a_head_that_collapsed_before_the_first_step_is_found(max_logit, spread, entropy, has_collapsed):
    head = {"max_logit": [max_logit], "spread": [spread], "entropy": [entropy]}
    rule = DriftRule()
    kinds = [alarm.kind for step in (1, 2, 3) for alarm in rule.update(step, {"0": head})]
    assert kinds == ["collapsed_attention"] * has_collapsed


class SpoiltHead(Twist):
    def before_step(self, task, optimizer, step):
        if step == 25:
            task.model.get_submodule(task.head).weight.data *= -3


def test_weights_that_were_changed_from_outside_are_not_blamed_on_the_learning_rate(tmp_path):
    train(Setup("cnn", 0, twist=SpoiltHead(), steps=40), tmp_path)
    assert names(tmp_path) == ["unknown"]


@pytest.mark.parametrize(
    ("total", "cause"),
    [
        (lambda main: main - 1e-3 * 1.03**STEP, "auxiliary_loss"),
        (lambda main: main + 9, "unknown"),
        (lambda main: main / 4, "unknown"),
    ],
)
def test_a_term_that_runs_away_is_named_and_a_steady_one_is_not(total, cause):
    main = falling_loss()
    assert names(run_of(total(main), cross_entropy=main, grad_norm=np.where(STEP < 400, 1, 99))) == [cause]


@pytest.mark.parametrize(("peak", "expected"), [(80, []), (120, ["attention_logits"])])
def test_a_head_that_only_touches_its_limit_is_cleared(tmp_path, peak, expected):
    write_record(tmp_path, logit=lambda step: peak if 200 < step < 300 else 10)
    assert names(tmp_path) == expected


@pytest.mark.parametrize(("script", "typed"), [("my train.py", "'my train.py'"), ("-m a.b", "-m a.b")])
def test_a_script_is_never_given_a_recipe_that_run_refuses(tmp_path, script, typed):
    write_record(tmp_path, logit=lambda step: step, metadata={"script": script})
    lines = diagnose(tmp_path).next_step
    assert 'qkfuse.install(model, "qk-norm", sample=batch)' in lines
    assert lines.endswith(f"qkfuse run {typed}")
