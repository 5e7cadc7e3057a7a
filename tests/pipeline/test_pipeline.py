"""Pipeline and context parallel on CPU ranks do what one process does."""

import math
import os
import re
import subprocess
import sys

import pytest
import torch

from qkfuse.runlog import read_run
from tests.pipeline import context, script, two_stages
from tests.pipeline.models import SEVERAL_STAGES, Run, batch, whole_state
from tests.processes import LOOPBACK, outcomes_in, run_two_ranks
from tests.supervisor.tiny import assert_identical

ESTIMATES = {"unchanged_share", "moments_lost"}
"""The stages' own shares are joined, and not their counts."""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """A case's name -> its result on each rank."""
    folder = tmp_path_factory.mktemp("stages")
    run_two_ranks("tests.pipeline.two_stages", folder)
    return outcomes_in(folder)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5, equal_nan=True)


def assert_same_run(ranks, expected, names=None, unmeasured=()):
    """`names` are the scalars to compare. By default all are, with every layer's and tensor's values."""
    assert_close(ranks[0]["state"] | ranks[1]["state"], expected["state"])
    for rank in ranks:
        assert [step.action for step in rank["results"]] == [step.action for step in expected["results"]]
        for step, alone in zip(rank["results"], expected["results"], strict=True):
            ours, theirs = step.flat(), alone.flat()
            every = (ours.keys() | theirs.keys()) - ESTIMATES
            compared = names or [name for name in every if not name.startswith(unmeasured)]
            assert_close({name: ours[name] for name in compared}, {name: theirs[name] for name in compared})
            assert names or list(step.heads or ()) == list(alone.heads or ())


def causes_in(run):
    return [
        (event.step, event.data["cause"]) for event in read_run(run["folder"]).events if "cause" in event.data
    ]


@pytest.mark.parametrize(("schedule", "scenario"), two_stages.CASES)
def test_the_stages_train_skip_and_resume_as_one_model(outcome, schedule, scenario, tmp_path):
    straight, resumed = zip(*outcome(f"{schedule}/{scenario}"), strict=True)
    expected = two_stages.train(None, scenario, tmp_path)
    assert [step.step for step in expected["results"] if step.skipped] == [2, 4]
    assert expected["results"][0].grad_norm > two_stages.MAX_GRAD_NORM
    # A traced stage hides its blocks and its head. A lone layer in a ModuleDict is not taken for a block.
    unmeasured = {"traced": ("activation", "log_z"), **dict.fromkeys(SEVERAL_STAGES, "activation")}
    assert_same_run(straight, expected, unmeasured=unmeasured.get(schedule, ()))
    for first, second in zip(straight, resumed, strict=True):
        assert [step.step for step in second["results"]] == [4, 5, 6]
        assert_identical(second["state"], first["state"])
    record, alone = read_run(straight[0]["folder"]), read_run(tmp_path)
    assert (record.header.layers, record.header.plan) == (alone.header.layers, alone.header.plan)
    assert_close(record.series["loss"].values, alone.series["loss"].values)


def test_a_plain_loop_is_watched_through_accumulation_a_dropped_batch_and_a_resume(outcome, tmp_path):
    ranks, expected = outcome("watched"), two_stages.watched(None, tmp_path)
    assert [step.step for step in expected["results"] if step.skipped] == [5]
    assert_same_run(ranks, expected, ["loss", "cross_entropy", "grad_norm", "lr"])
    assert read_run(ranks[0]["folder"]).series["loss"].steps.tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.skipif(sys.platform != "linux", reason="the script forks its ranks")
def test_qkfuse_run_finds_the_schedule_and_skips_on_every_stage(tmp_path):
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    subprocess.run(
        [sys.executable, "-m", "qkfuse", "run", "--out", "out", script.__file__, tmp_path],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"},
        check=True,
        timeout=240,
    )
    alone, results = Run(None, None), []
    supervisor = alone.supervisor()
    for step in range(1, script.STEPS + 1):
        alone.spoil = math.nan if step == script.BAD_STEP else 1
        alone.passes(*batch(step), supervisor.backward)
        results.append(supervisor.step())
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in "01")
    assert_close(first | second, whole_state(alone.parts))
    record = read_run(tmp_path / "out")
    for name in ("loss", "grad_norm"):
        assert_close(record.series[name].values.tolist(), [step.scalars[name] for step in results])
    assert list(record.heads) == list(results[0].heads)


@pytest.mark.parametrize("on_spike", ["rescue", "rollback"])
def test_bad_data_and_damage_in_another_stage_than_the_loss_are_told_apart(outcome, on_spike, tmp_path):
    ranks, expected = outcome(on_spike), two_stages.troubled(None, tmp_path, on_spike)
    assert_same_run(ranks, expected, ["loss", "grad_norm"])
    assert causes_in(ranks[0]) == causes_in(expected)
    actions = [ranks[0]["results"][step - 1].action for step in (31, 35, 40)]
    assert actions == ["skip" if on_spike == "rescue" else "rollback", "rollback", "skip"]
    assert "the weights are sound" in ranks[0]["results"][30].alarms[0]
    assert "layers.0.out's output is the first" in ranks[1]["results"][39].alarms[-1]


def test_the_rescue_holds_the_logits_of_any_stage(outcome, tmp_path):
    ranks, expected = outcome("logits"), two_stages.logits_that_take_off(None, tmp_path)
    assert_same_run(ranks, expected, ["loss", "max_logit"])
    assert any("layers.3.attention's logits" in line for step in ranks[0]["results"] for line in step.alarms)


def test_compiled_stages_that_use_the_same_names_are_kept_apart(outcome):
    assert outcome("alike") == [["stage0.0", "stage1.0"]] * 2


def test_accumulating_under_a_schedule_that_divides_the_gradients_is_reported(outcome):
    assert outcome("two passes") == [[0, 1]] * 2


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("module", "give the schedule"),
        ("scaler", "GradScaler"),
        ("backward", r"leave backward\(\) out"),
        ("no passes", r"schedule.step\(\) first"),
        ("traced fuses", "Split the model by hand"),
        ("tied", "embedding is tied"),
        ("other split", "4 stages on 2 ranks"),
    ],
)
def test_what_a_pipeline_cannot_do_is_refused_on_every_rank(outcome, case, message):
    assert all(re.search(message, rank[case]) for rank in outcome("refusals")), outcome("refusals")


@pytest.mark.parametrize("way", context.WAYS)
def test_ranks_that_split_the_tokens_train_as_one_process(outcome, way, tmp_path):
    ranks, expected = outcome(f"context/{way}"), context.train(way, tmp_path, split=False)
    assert [step.step for step in expected["results"] if step.skipped] == [context.BAD_STEP]
    in_ring = way.startswith("ring")
    names = ["loss", "grad_norm", "labels", "log_z"] + ["z_loss"] * (context.WAYS[way] is not None)
    assert_same_run(ranks, expected, names if in_ring else [*names, "max_logit", "min_entropy"])
    for step, alone in zip(ranks[0]["results"], expected["results"], strict=True):
        assert list(step.heads) == list(alone.heads) != []
        for path, statistics in step.heads.items():  # in a ring, a rank measures on its own keys
            assert_close(statistics["k_rms"], alone.heads[path]["k_rms"])
            assert max(statistics["max_logit"]) <= max(alone.heads[path]["max_logit"]) + 1e-4
    events = read_run(ranks[0]["folder"]).events
    assert sum("other ranks' keys" in event.message for event in events) == in_ring


@pytest.mark.parametrize("fuse", context.REFUSED)
def test_a_fuse_that_needs_every_logit_is_refused_in_a_ring(outcome, fuse):
    assert all(
        f"context parallel cannot run with {fuse}" in rank[fuse] for rank in outcome("context/refusals")
    )
