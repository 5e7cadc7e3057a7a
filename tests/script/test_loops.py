"""`qkfuse.watch` on loops of many kinds, each against the same loop alone."""

import math

import pytest
import torch
from torch._dynamo.utils import counters

from qkfuse.runlog import read_run
from qkfuse.signals import numbers
from tests.script import loops
from tests.script.checks import assert_recorded, assert_same_state
from tests.script.loops import LOOPS, STEPS


def alone(model, optimizer):
    pass


def nan_at_the_end(step, loss):
    return loss * math.nan if step == STEPS else loss


@pytest.mark.parametrize("on_host", [True, False], ids=["as on the CPU", "as on a GPU"])
@pytest.mark.parametrize("name", LOOPS)
def test_a_sound_run_is_unchanged_and_its_own_numbers_are_recorded(
    name, on_host, watch, tmp_path, monkeypatch
):
    monkeypatch.setattr(numbers, "_is_on_host", lambda _: on_host)
    expected = LOOPS[name](alone)
    assert_same_state(LOOPS[name](watch).state, expected.state)
    assert_recorded(tmp_path, expected)
    assert not read_run(tmp_path).events
    if name.startswith("scaled"):
        assert not math.isfinite(expected.norms[0])
        assert math.isfinite(expected.norms[-1])


@pytest.mark.parametrize("name", LOOPS)
def test_a_nan_step_reaches_neither_the_weights_nor_the_optimizer(name, watch):
    expected = LOOPS[name](alone, steps=STEPS - 1)
    assert_same_state(LOOPS[name](watch, nan_at_the_end).state, expected.state)
    assert (watch.loops[0].steps, watch.loops[0].result.skipped) == (STEPS, True)


@pytest.mark.parametrize("clips", [False, True])
def test_a_gradient_that_is_spoilt_just_before_the_update_is_caught(clips, watch):
    steps = iter(range(1, STEPS + 1))

    def change(model):
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        if next(steps) == STEPS:
            model.blocks[1].out.bias.grad[0] = math.inf

    assert_same_state(loops.plain(watch, clip=change).state, loops.plain(alone, steps=STEPS - 1).state)


def test_each_tensors_norm_is_taken_from_torchs_clipping(watch, monkeypatch):
    model = loops.Decoder()
    model.unused = torch.nn.Parameter(torch.ones(3))
    weights = dict(model.named_parameters())
    optimizer = torch.optim.SGD([{"params": [weight]} for weight in reversed(weights.values())])
    loop = watch(model, optimizer, sample_every=1)
    for seed in range(3):
        optimizer.zero_grad()
        loops.loss_of(model, seed).backward()
        expected = {name: 0 if x.grad is None else float(x.grad.norm()) for name, x in weights.items()}
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        monkeypatch.setattr(loop.watch.engine, "gradient_norms", None)  # only the first step needs it
    assert loop.result.signals["grad_norm"] == pytest.approx(expected, rel=1e-5)


def test_max_grad_norm_clips_as_torch_does(watch):
    clipped = loops.plain(lambda *given: watch(*given, max_grad_norm=0.1), backward=loops.divided)
    assert_same_state(clipped.state, LOOPS["clipped"](alone).state)


def test_models_that_take_turns_get_a_record_each(watch, tmp_path):
    expected = loops.adversarial(alone)
    for run, unwatched in zip(loops.adversarial(watch), expected, strict=True):
        assert_same_state(run.state, unwatched.state)
    critic, generator = expected
    critic.norms[0] = read_run(tmp_path).series["grad_norm"].values[0]  # of both, until they take turns
    assert_recorded(tmp_path, critic)
    assert_recorded(tmp_path / "model-2", generator)


def test_one_model_of_two_is_watched_with_its_own_loss(watch, tmp_path):
    _, generator = loops.adversarial(lambda pair, optimizers: watch(pair.generator, optimizers[1]))
    assert_recorded(tmp_path, generator)


@pytest.mark.filterwarnings("ignore:::torch")
def test_a_compiled_model_and_update_are_unchanged_and_compile_nothing_later(watch, tmp_path):
    expected, graphs = loops.plain(alone, steps=12, compiled=True), []
    torch.compiler.reset()

    def count_graphs(step, loss):
        graphs.append(counters["stats"]["unique_graphs"])
        return loss

    assert_same_state(loops.plain(watch, count_graphs, 12, compiled=True).state, expected.state)
    assert_recorded(tmp_path, expected)
    assert graphs[0] < graphs[2] == graphs[-1]
