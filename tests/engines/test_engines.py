"""Each engine on two CPU ranks does what one process does. That also pins the engines' private names."""

import sys
from functools import cache

import accelerate
import pytest
import torch
import transformers
from packaging.version import Version

import qkfuse
from tests.engines import in_lightning, in_trainer, other_loops, own_loop, scripts
from tests.engines.two_ranks import LOOP_CASES, TRAINER_CASES
from tests.hf.models import assert_same
from tests.processes import as_torchrun_sets, outcomes_in, run_two_ranks
from tests.supervisor.tiny import assert_identical

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed only on Linux")
ESTIMATES = {"update_ratio", "adam_rms", "unchanged_share"}
"""They come from a sample of each rank's entries. Only a tiny tensor is read whole."""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """A case's name -> its result on each rank."""
    folder = tmp_path_factory.mktemp("engines")
    on_cpu = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    run_two_ranks(
        "tests.engines.two_ranks", folder, lambda rank: as_torchrun_sets(rank) | on_cpu, timeout=900
    )
    return outcomes_in(folder)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return cache(lambda train, engine, scenario: train(engine, scenario, tmp_path_factory.mktemp("alone")))


def causes(results):
    """The alarms, without the rank and the figures."""
    return [[alarm.partition("The cause is ")[2].partition(":")[0] for alarm in x.alarms] for x in results]


def assert_same_steps(results, expected, tolerance):
    assert [each.action for each in results] == [each.action for each in expected]
    assert causes(results) == causes(expected)
    for ours, theirs in zip(results, expected, strict=True):
        if ours.action != "rollback":  # weights that are ruined magnify any rounding
            assert ours.scalars == pytest.approx(theirs.scalars, rel=tolerance, nan_ok=True)


@pytest.mark.parametrize(("engine", "scenario"), LOOP_CASES)
def test_a_supervisor_gives_the_weights_and_the_record_of_one_process(outcome, alone, engine, scenario):
    first, second = outcome(f"loop/{engine}/{scenario}")
    expected = alone(own_loop.train, "alone, flat" if "flat" in engine else "alone", scenario)
    assert_identical(first["weights"], second["weights"])
    assert not first["built_logits"]
    if "resumed" in first:
        assert_identical(first["resumed"]["weights"], first["weights"])
    if "bfloat16" in engine:
        assert_same_steps(
            first["results"], expected["results"], tolerance=2 * torch.finfo(torch.bfloat16).eps
        )
        assert {x.dtype for name, x in first["weights"].items() if name.endswith("log_rms")} == {
            torch.float32
        }
        return
    assert_same(first["weights"], expected["weights"])
    if "flat" in engine:  # a unit is one tensor, so what is measured by tensor differs
        for results in (first["results"], expected["results"]):
            for name, result in ((name, result) for name in ESTIMATES for result in results):
                result.scalars.pop(name, None)
    else:
        for name, by_path in expected["results"][0].signals.items():
            assert first["results"][0].signals[name] == pytest.approx(by_path, rel=1e-3)
    assert_same_steps(first["results"], expected["results"], tolerance=1e-3)


def test_each_scenario_brings_about_what_it_is_for(alone):
    results = {name: alone(own_loop.train, "alone", name)["results"] for name in own_loop.SCENARIOS}
    assert [each.step for each in results["faults"] if each.skipped] == [2, 5]
    assert causes(results["faults"])[1] + causes(results["faults"])[4] == ["forward_nan", "backward_nan"]
    assert results["clip"][0].scalars["clipped_heads"] > 0
    assert [each.step for each in results["clip"]] == [1, 2, 3, 4, 5, 6, 5]
    assert results["rescue"][7].action == "rollback"
    assert results["rescue"][9].scalars["lr_factor"] < 0.01
    assert results["limit"][0].scalars["update_ratio"] < results["rescue"][0].scalars["update_ratio"] / 2


@pytest.mark.parametrize(("engine", "scenario"), TRAINER_CASES)
def test_the_trainer_gives_the_weights_and_the_record_of_one_process(outcome, alone, engine, scenario):
    if engine == "distributed_config" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("the Trainer of transformers 5.17 wraps such a model in DDP")
    if engine == "tensor parallel" and Version(accelerate.__version__) < Version("1.13"):
        pytest.skip("the Trainer needs a newer Accelerate for tensor parallel")
    first, second = outcome(f"trainer/{engine}/{scenario}")
    expected = alone(in_trainer.train, None, scenario)
    assert_identical(first["weights"], second["weights"])
    assert_same(first["weights"], expected["weights"])
    skipped = [step for step, skip in enumerate(first["series"]["skipped"], 1) if skip]
    assert skipped == ([2, 8] if "rescue" in scenario else [2, 4])
    assert first["restored"] == {"rescue": [(8, 6)], "rollback": [(4, 3)]}.get(scenario.split()[0], [])
    assert first["built_logits"] == (engine == "tensor parallel")
    for name in expected["series"].keys() - ESTIMATES:
        assert first["series"][name] == pytest.approx(expected["series"][name], rel=1e-3, nan_ok=True), name
    if "LoRA" not in scenario:
        assert_identical(
            own_loop.whole_weights(
                qkfuse.load(first["folder"] / f"checkpoint-{len(first['series']['skipped'])}")
            ),
            first["weights"],
        )
    if engine == "FSDP1" and "LoRA" in scenario and Version(accelerate.__version__) < Version("1.16"):
        pytest.skip("Accelerate 1.10 does not resume LoRA exactly under FSDP")
    if "resumed" in first:
        assert_identical(first["resumed"]["weights"], first["weights"])
        assert first["resumed"]["series"]["skipped"] == first["series"]["skipped"]


@pytest.mark.parametrize("way", other_loops.WAYS)
def test_other_loops_give_the_weights_and_the_record_of_one_process(outcome, way):
    expected = other_loops.train(None)
    for rank in outcome(f"other/{way}"):
        assert_same(rank["weights"], expected["weights"])
        assert_same_steps(rank["results"], expected["results"], tolerance=1e-3)


def test_what_an_engine_cannot_do_is_refused_by_name(outcome):
    assert outcome("refusals") == [None, None]


def test_deepspeeds_loss_scale_backs_off_with_no_alarm_and_is_resumed(outcome):
    results = outcome("float16")[0]
    overflows = sum(each.skipped for each in results)
    assert 0 < overflows < 7
    assert [each.scalars["loss_scale"] for each in results] == [
        2.0 ** (20 - min(i, overflows)) for i in range(8)
    ]
    assert not any(each.alarms for each in results)
    assert results[overflows].grad_norm == pytest.approx(other_loops.first_grad_norm(), rel=0.01)


def test_a_pass_under_context_parallel_is_not_run_again_on_one_ranks_tokens(outcome):
    assert outcome("context parallel") == [("spike", 0)] * 2


@pytest.mark.parametrize("strategy", in_lightning.STRATEGIES)
def test_lightning_gives_the_weights_and_the_record_of_one_process(outcome, alone, strategy):
    first, second = outcome(f"lightning/{strategy}")
    expected = alone(lambda _, __, folder: in_lightning.train(None, folder), None, None)
    assert [each.step for each in expected["results"] if each.skipped] == [2, 5, 8]
    assert expected["results"][9].scalars["lr_factor"] < 0.01
    assert_identical(first["weights"], second["weights"])
    assert_same_steps(first["results"], expected["results"], tolerance=1e-3)
    assert_same(first["weights"], expected["weights"])
    assert_identical(first["resumed"]["weights"], first["weights"])


@pytest.mark.parametrize("script", scripts.SCRIPTS)
def test_run_skips_a_nan_in_a_deepspeed_script_and_changes_no_other_bit(outcome, script):
    expected, ranks = outcome(f"script/{script}/alone"), outcome(f"script/{script}/run")
    for rank in ranks:
        assert_identical(rank["weights"], expected[0]["weights"])
    (run,) = ranks[0]["runs"]
    assert run.series["skipped"].values.tolist() == [0] * scripts.STEPS + [1]
    losses = torch.tensor([rank["losses"] for rank in expected]).mean(0).tolist()
    assert run.series["loss"].values[:-1].tolist() == pytest.approx(losses, rel=1e-5)
    assert run.heads
