"""One policy meets bad data, a change of data, damaged weights and a learning rate that is too high."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from examples.plain_script import GPT
from examples.plain_script import batch as text_batch
from qkfuse import Supervisor
from qkfuse.runlog import read_run
from qkfuse.supervisor import RunStopped, Watch
from tests.supervisor.tiny import Tiny, assert_identical, supervised, train, weights

STEPS, FAULT = 140, 70


def build(lr=1e-2):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))
    return model, torch.optim.AdamW(model.parameters(), lr)


def rows(seed, count=256):
    """A tenth of the labels are random, so that the loss settles."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 8, generator=generator)
    y = x.argmax(1)
    y[::10] = torch.randint(8, y[::10].shape, generator=generator)
    return x, y


def held_out(model, shift=0):
    x, y = rows(-1, 4096)
    return F.cross_entropy(model(x), (y + shift) % 8).item()


def own_loss(logits, y):
    """Nothing in its graph says what it is."""
    return -(logits.log_softmax(1) * F.one_hot(y, 8)).sum(1).mean()


def run(fault, folder=None, on_spike="rescue", criterion=F.cross_entropy, steps=STEPS, **options):
    model, optimizer = build()
    supervisor = Supervisor(model, optimizer, run_dir=folder, on_spike=on_spike, **options)
    for step in range(1, steps + 1):
        x, y = rows(step)
        fault(step, model, optimizer.param_groups[0], x, y)
        supervisor.backward(criterion(model(x), y))
        supervisor.step()
    assert supervisor.steps == steps
    return model


def actions(folder):
    events = read_run(folder).events
    return [event.data.get("cure", event.kind) for event in events if event.kind in ("restore", "rescue")]


def nothing(*_):
    pass


def garbage(step, model, group, x, y):
    if FAULT <= step < FAULT + 10:
        y.copy_(x.argmin(1))


def nan_inputs(step, model, group, x, y):
    if FAULT <= step < FAULT + 5:
        x[0] = math.nan


def jump(step, model, group, x, y):
    group["lr"] = 1.0 if FAULT <= step < FAULT + 3 else 1e-2


def lasting_jump(step, model, group, x, y):
    group["lr"] = 1.0 if step >= FAULT else 1e-2


def corruption(factor):
    return lambda step, model, *_: step == FAULT and model[2].weight.data.mul_(factor)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (garbage, []),
        (nan_inputs, []),
        (jump, ["restore", "hold_learning_rate"]),
        (lasting_jump, ["restore", "hold_learning_rate"]),
        (corruption(-1), ["restore"]),
        (corruption(math.nan), ["restore"]),
    ],
)
@pytest.mark.parametrize("memory", [8, 0])
def test_each_fault_gets_its_own_cure_and_the_run_ends_near_its_twin(fault, expected, memory, tmp_path):
    model = run(fault, tmp_path, snapshot_memory=memory)
    assert actions(tmp_path) == expected
    assert held_out(model) == pytest.approx(held_out(run(nothing)), abs=0.02)
    assert not list(tmp_path.glob(".snapshot*"))


def test_a_decay_that_runs_past_its_end_stops_there(tmp_path):
    def decay(floor):
        return lambda step, model, group, *_: group.update(lr=max(1e-2 * (1 - step / 100), floor))

    assert_identical(weights(run(decay(-1), tmp_path)), weights(run(decay(0), on_spike="record")))
    assert actions(tmp_path) == ["hold_learning_rate"]


def test_a_sound_run_is_left_alone_bit_for_bit(tmp_path):
    assert_identical(weights(run(nothing, tmp_path)), weights(run(nothing, on_spike="record")))
    assert not read_run(tmp_path).events


@pytest.mark.parametrize("criterion", [F.cross_entropy, own_loss])
def test_a_lasting_change_of_data_is_accepted(criterion, tmp_path):
    def other_labels(step, model, group, x, y):
        y.add_(step >= FAULT).remainder_(8)

    model = run(other_labels, tmp_path, criterion=criterion, steps=200)
    assert actions(tmp_path) == (["accept"] if criterion is F.cross_entropy else ["restore", "accept"])
    assert held_out(model, shift=1) < 1


def test_damage_is_undone_under_a_loss_that_cannot_be_computed_again(tmp_path):
    model = run(corruption(-1), tmp_path, criterion=own_loss)
    assert held_out(model) == pytest.approx(held_out(run(nothing)), abs=0.02)


def too_high(step, model, group, x, y):
    group["lr"] = 1e-2 * 1.12 ** min(max(step - 40, 0), 45)


def test_a_learning_rate_that_climbs_too_high_is_lowered(tmp_path):
    sound, hot = held_out(run(nothing)), held_out(run(too_high, on_spike="record"))
    assert held_out(run(too_high, tmp_path)) - sound < 0.2 * (hot - sound)
    assert "lower_learning_rate" in actions(tmp_path)
    recorded = read_run(tmp_path).series
    assert recorded["lr"].values[-1] == pytest.approx(1e-2 * 1.12**45 * recorded["lr_factor"].values[-1])


@pytest.mark.parametrize("in_closure", [False, True])
def test_a_cure_survives_a_resume_and_leaves_the_users_groups_alone(in_closure):
    model, optimizer = build()
    watch = Watch(model, optimizer, on_spike="rescue")

    def step(number):
        def passes():
            x, y = rows(number)
            loss = F.cross_entropy(model(x), y)
            watch.before_backward(loss)
            loss.backward()
            watch.add_loss(loss)
            watch.judge()

        lasting_jump(number, model, optimizer.param_groups[0], None, None)
        optimizer.step(passes) if in_closure else (passes(), optimizer.step())
        optimizer.zero_grad()
        assert optimizer.param_groups[0]["lr"] == (1.0 if number >= FAULT else 1e-2)
        return watch.finish()

    assert sum(step(number).rolled_back for number in range(1, FAULT + 5)) == 1
    state = watch.state_dict()
    watch.close()
    watch = Watch(model, optimizer, on_spike="rescue")
    watch.load_state_dict(state)
    before = model[2].weight.detach().clone()
    assert step(FAULT + 5).lr == pytest.approx(1e-2)
    assert (model[2].weight - before).abs().max() < 0.03


def test_what_cannot_be_cured_stops_the_run_with_the_cause_and_sound_weights():
    seen = []

    def no_labels(step, model, group, x, y):
        seen[:] = [model]
        y.masked_fill_(torch.tensor(step >= FAULT), -100)

    def endless_damage(step, model, *_):
        seen[:] = [model]
        model[2].weight.data.mul_(-1 if step >= FAULT else 1)

    for fault, words in ((no_labels, "The cause is no_labels"), (endless_damage, "after 3 rollbacks")):
        with pytest.raises(RunStopped, match=words):
            run(fault, max_rollbacks=3)
        assert held_out(seen[0]) < 1


def test_a_fine_tune_that_is_too_hot_from_its_first_step_is_lowered_until_it_holds(tmp_path):
    model = run(nothing)
    start = held_out(model)
    supervisor = Supervisor(
        model, torch.optim.AdamW(model.parameters(), 3.0), on_spike="rescue", run_dir=tmp_path
    )
    for step in range(1000, 1060):
        x, y = rows(step)
        supervisor.backward(F.cross_entropy(model(x), y))
        supervisor.step()
    assert actions(tmp_path)[:4] == ["restore", "lower_learning_rate"] * 2
    assert held_out(model) < start + 0.05


@pytest.mark.parametrize(("peak", "held"), [(59, False), (61, True)])
def test_logits_that_take_off_are_held_and_the_model_stays_stock(peak, held):
    model = Tiny(layers=1)
    supervisor = supervised(model, lr=0.0, on_spike="rescue", sample_every=1, total_steps=None)
    names, start = weights(model).keys(), train(model, supervisor, [0, 0])[-1].scalars["max_logit"]
    for weight in model.layers[0].q.parameters():
        weight.data *= peak / start
    grown, after = train(model, supervisor, [0, 0])
    assert any("QK-clip now holds" in alarm for alarm in grown.alarms) == held
    assert after.scalars["max_logit"] == pytest.approx(20 if held else peak, rel=1e-4)
    assert weights(model).keys() == names


def test_logits_that_take_off_under_huge_updates_get_a_lower_learning_rate_from_before(tmp_path):
    def end(lr, **options):
        torch.manual_seed(0)
        model, losses = GPT(32, 2, 1, 16), []
        optimizer = torch.optim.AdamW(model.parameters(), lr)
        supervisor = Supervisor(model, optimizer, max_grad_norm=1.0, **options)
        for step in range(1, 121):
            optimizer.param_groups[0]["lr"] = lr * min(step / 20, 1)
            tokens, labels = text_batch(16, 16)
            supervisor.backward(F.cross_entropy(model(tokens).mT, labels))
            losses.append(supervisor.step().loss)
        return sum(losses[-20:]) / 20

    safe, unguarded, rescued = end(0.01), end(0.5), end(0.5, on_spike="rescue", run_dir=tmp_path)
    assert actions(tmp_path)[:2] == ["restore", "lower_learning_rate"]
    assert rescued - safe < 0.3 * (unguarded - safe)
