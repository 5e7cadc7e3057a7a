import pickle

import pytest
import torch

from qkfuse.runlog import read_run
from tests.processes import run_two_ranks
from tests.supervisor import two_ranks
from tests.supervisor.tiny import assert_identical
from tests.supervisor.two_ranks import ENGINES


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    for engine in ENGINES:
        two_ranks.first_half("one", folder / f"one-to-{engine}")
    run_two_ranks(two_ranks.__name__, folder)
    return [pickle.loads((folder / f"rank-{rank}.pickle").read_bytes()) for rank in range(2)]


def assert_same_run(actual, expected):
    torch.testing.assert_close(actual["weights"], expected["weights"], rtol=1e-5, atol=1e-6)
    for ours, theirs in zip(actual["results"], expected["results"][-len(actual["results"]) :], strict=True):
        assert (ours.step, ours.action) == (theirs.step, theirs.action)
        assert ours.scalars == pytest.approx(theirs.scalars, rel=1e-5, nan_ok=True)
        torch.testing.assert_close(ours.heads, theirs.heads, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("engine", "fuses"), two_ranks.CASES)
def test_two_ranks_equal_each_other_and_one_process(ranks, engine, fuses):
    first, second = (found[engine, fuses] for found in ranks)
    assert first["results"] == second["results"]
    assert_identical(first["weights"], second["weights"])
    assert_same_run(first, two_ranks.training(engine, fuses))


def test_one_rank_writes_the_record(ranks, folder):
    losses = read_run(folder / "record").series["loss"]
    assert losses.values.tolist() == [result.loss for result in ranks[1]["ddp", "every"]["results"]]


@pytest.mark.parametrize("engine", ENGINES)
def test_trouble_on_one_rank_gets_one_decision_that_names_it(ranks, engine):
    first, second = (found["trouble", engine] for found in ranks)
    assert_identical(first["weights"], second["weights"])
    assert_same_run(first, two_ranks.trouble(engine))
    alarms = [line for result in first["results"] for line in result.alarms if "loss" in line]
    rank = 0 if engine == "tensor" else 1  # there, both ranks have every micro-batch
    assert alarms[0].startswith(f"step 3: the loss is nan (rank {rank}); skipped")
    assert f"(rank {rank}); rolling back" in alarms[1]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_resume_on_the_same_ranks_is_exact(ranks, engine):
    for rank, found in enumerate(ranks):
        assert found["again", engine]["extra"] == {"rank": rank}
        assert_identical(found["again", engine]["weights"], found[engine, "every"]["weights"])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_resumes_on_another_number_of_ranks(ranks, folder, engine):
    unbroken = two_ranks.training("one", "every")
    assert_same_run(ranks[1]["from one", engine], unbroken)
    assert_same_run(two_ranks.second_half("one", folder / f"{engine}-to-one"), unbroken)
    assert read_run(folder / f"{engine}-to-one").series["loss"].steps.tolist() == [*range(1, 9)]


def test_a_head_that_peaks_on_one_rank_is_clipped_in_the_sharded_weights(ranks):
    found = ranks[0]["hot head"]
    _, hot, clipped = (result.heads["0"]["max_logit"] for result in found["results"])
    assert hot[0] > 200
    assert clipped == [pytest.approx(100), *hot[1:]]
    for name, before in found["before"].items():
        untouched = slice(4 if name.startswith("layers.0.q.") else 0, None)
        assert_identical(found["weights"][name][untouched], before[untouched])
    (alarm,) = [line for result in found["results"] for line in result.alarms]
    assert "layers.0.attention head 0" in alarm
    assert alarm.endswith("(rank 1)")


@pytest.mark.parametrize("recipe", ["pretrain", "qk-clip", "release"])
def test_an_ordinary_step_adds_one_collective(ranks, recipe):
    assert ranks[0]["collectives", recipe] == ["c10d::allreduce_"] * 2 + ["c10d::allgather_"]


def test_the_gains_of_a_sharded_bf16_model_train(ranks):
    name = "layers.0.attention.q_norm.gain_offset"
    assert not torch.equal(ranks[0]["bf16"]["weights"][name], ranks[0]["bf16"]["before"][name])


@pytest.mark.parametrize(
    ("case", "message"),
    [("disk", "No space left"), ("record", "already holds"), ("pipeline", "schedule"), ("total", "disagree")],
)
def test_an_error_on_one_rank_is_raised_on_both(ranks, case, message):
    assert all(message in found["errors"][case] for found in ranks)
