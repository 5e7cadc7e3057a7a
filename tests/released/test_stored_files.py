"""What the first release stored still opens, and a run goes on from it as it did then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file

import qkfuse
from qkfuse.runlog import read_run
from tests.released import programs

HERE = Path(__file__).parent
# The stored adapters have options that an older PEFT does not know.
pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning", "ignore:Unexpected keyword arguments:UserWarning:peft"
)


@pytest.fixture(autouse=True)
def _settings_of_the_process_are_put_back(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    threads = torch.get_num_threads()
    yield
    torch.set_flush_denormal(False)
    torch.set_num_threads(threads)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def enter_a_copy_of(name, tmp_path, monkeypatch):
    if name.startswith("trainer") and np.__version__.startswith("1."):
        pytest.skip("the Trainer stored its random state with NumPy 2, and cannot load that with NumPy 1")
    monkeypatch.chdir(shutil.copytree(HERE / "stored" / name, tmp_path / name))


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_a_program_goes_on_as_it_did_in_the_release(name, tmp_path, monkeypatch):
    enter_a_copy_of(name, tmp_path, monkeypatch)
    expected = load_file(HERE / "next" / f"{name}.safetensors")
    # A step moves a weight by about 1e-2. The release's `finetune` had a z-loss of about 1e-4 in its loss.
    tolerance = 2e-4 if "finetune" in name or "lab" in name else 2e-5
    if name in ("checkpoint-pretrain", "trainer-pretrain"):  # its `pretrain` had one of about 1e-3
        tolerance = 2e-3
    torch.testing.assert_close(programs.run(name, resume=True), expected, rtol=0, atol=tolerance)


UPGRADES = {
    "pretrain": "qk-norm+z-loss",
    "finetune": qkfuse.Fuses(z_loss_weight=1e-5, center_output=True, qk_clip=100, qk_clip_growth=2),
}


@pytest.mark.parametrize("name", [name for name, each in programs.PROGRAMS.items() if each[1] in UPGRADES])
def test_with_the_changelogs_fuses_a_changed_recipe_goes_on_as_closely_as_any(name, tmp_path, monkeypatch):
    program, recipe, options = programs.PROGRAMS[name]
    monkeypatch.setitem(programs.PROGRAMS, name, (program, UPGRADES[recipe], options))
    enter_a_copy_of(name, tmp_path, monkeypatch)
    expected = load_file(HERE / "next" / f"{name}.safetensors")
    torch.testing.assert_close(programs.run(name, resume=True), expected, rtol=0, atol=2e-5)


def test_a_model_under_the_first_pretrain_takes_todays():
    model = qkfuse.load(HERE / "stored/model-pretrain/saved")
    assert qkfuse.install(model, "pretrain").fuses == qkfuse.Fuses.of("pretrain")
    expected = load_file(HERE / "next/model-pretrain.safetensors")["logits"]
    torch.testing.assert_close(programs.logits(model), expected, rtol=0, atol=2e-5)


def test_a_record_keeps_its_steps_samples_and_events():
    folder = HERE / "stored/record/run"
    lines = [json.loads(line) for line in (folder / "record.jsonl").read_text().splitlines()]
    losses = {line["step"]: line["loss"] for line in lines if "loss" in line}  # the last line of a step holds
    samples = {line["sample"]: line["heads"]["0"]["max_logit"] for line in lines if "sample" in line}
    run = read_run(folder)
    assert dict(zip(*run.series["loss"], strict=True)) == losses
    assert [values.tolist() for values in run.series["val_loss"]] == [[20], [2.5]]
    steps, logits = run.heads["0"]["max_logit"]
    np.testing.assert_allclose(logits, [samples[step] for step in steps], rtol=1e-6)
    assert {"spike", "rollback", "resume"} <= {event.kind for event in run.events}
    assert qkfuse.diagnose(folder).spikes >= 1
