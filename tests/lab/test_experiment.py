from dataclasses import fields
from pathlib import Path
from typing import get_args

import pytest

from qkfuse import Anneal, Fuses
from qkfuse.errors import InputError
from qkfuse.lab.experiment import Experiment
from qkfuse.lab.experiment_file import read_settings
from qkfuse.ops import Backend

STUDY = sorted((Path(__file__).parents[2] / "study").glob("*.toml"))


def test_the_default_is_the_demo():
    arms = Experiment().arms()
    assert [arm.recipe for arm in arms] == ["none", "qk-norm", "limit", "pretrain"]
    assert {(arm.lr, arm.seed) for arm in arms} == {(1e-2, 0)}


def test_the_default_rate_suits_the_model():
    assert Experiment(size="1.2b").arms()[0].lr == 8e-4
    assert Experiment(model="gpt2").arms()[0].lr == 1e-4


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"recipes": ("qknorm",)}, "Did you mean 'qk-norm'"),
        ({"recipes": ("none", "none")}, "twice"),
        ({"lr": (float("nan"),)}, "lr must be"),
        ({"lr": (0.0,)}, "lr must be"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"size": "tinny"}, "Did you mean 'tiny'"),
        ({"dtype": "fp8"}, "Unknown dtype"),
        ({"device": "tpu"}, "Unknown device"),
        ({"width": 30, "heads": 2}, "even head size"),
        ({"model": "gpt2", "size": "small"}, "cannot go with a model"),
        ({"from_scratch": True}, "needs a model"),
        ({"warmup_steps": 701}, "warmup_steps"),
        ({"independent_decay": 0.1}, "times the peak learning rate"),
        ({"fuses": {"../up": Fuses()}}, "cannot name"),
        ({"fuses": {"qk-norm": Fuses()}}, "cannot name"),
        ({"fuses": {"rescue": Fuses(qk_norm=True)}}, "cannot name"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(settings, cause):
    with pytest.raises(InputError, match=cause):
        Experiment(**settings)


def test_every_setting_is_in_the_identity_or_known_to_change_no_result():
    under_another_key = {"fuses", "size", "width", "layers", "heads"}
    in_the_data_fingerprint = {"data", "tokenizer", "token_dtype", "vocab_size"}
    of_the_machine = {"device", "jobs", "micro_batch", "parallel", "backend", "compile", "checkpoint_every"}
    left_out = {field.name for field in fields(Experiment)} - Experiment().identity().keys()
    assert left_out == under_another_key | in_the_data_fingerprint | of_the_machine


def test_a_file_defines_its_own_fuses_and_finds_data_beside_itself(tmp_path):
    text = """recipes = "none"\nlr = 1\nseeds = 2\ndata = "a.txt"
        [fuses.mine]
        qk_norm = true
        scale_factor = { start = 0.5, end = 1, window = [0, 0.5] }"""
    (tmp_path / "e.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    experiment = Experiment(**read_settings(tmp_path / "e.toml"))
    assert [arm.key for arm in experiment.arms()] == [(r, 1.0, s) for s in (0, 1) for r in ("none", "mine")]
    assert experiment.arms()[1].fuses == Fuses(qk_norm=True, scale_factor=Anneal(0.5, 1, window=(0, 0.5)))
    assert experiment.data == (str(tmp_path / "a.txt"),)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"step = 3", "Did you mean 'steps'"),
        (b'steps = "3"', "valid integer"),
        (b"steps = true", "valid integer"),
        (b"steps = 2020-01-01", "valid integer"),
        (b"steps = ", "Invalid value"),
        (b"[fuses.a]\nqknorm = true", "Did you mean 'qk_norm'"),
        (b"[fuses.a]\nattention_cap = 0", "above zero"),
        ("steps = 3".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, cause):
    (tmp_path / "e.toml").write_bytes(content)
    with pytest.raises(InputError, match=rf"e\.toml.*{cause}"):
        read_settings(tmp_path / "e.toml")


@pytest.mark.parametrize("path", STUDY, ids=lambda path: path.stem)
def test_the_study_files_are_valid(path):
    assert Experiment(**read_settings(path)).arms()


@pytest.mark.parametrize("model", [None, "a/trained-model"])
def test_no_two_default_recipes_train_the_same_run(model):
    arms = Experiment(model=model).arms()
    assert len({(arm.fuses, arm.is_rescued) for arm in arms}) == len(arms)


def test_every_back_end_of_the_ops_can_be_chosen():
    assert [Experiment(backend=name).backend for name in get_args(Backend)] == list(get_args(Backend))
