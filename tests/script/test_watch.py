"""`qkfuse.watch` with fuses, the script's own checkpoints, other libraries' loops, and bad input."""

import copy
import gc
import io
import math
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import qkfuse
from qkfuse import Fuses
from qkfuse.errors import InputError, RunError
from qkfuse.runlog import read_run
from qkfuse.supervisor import RunStopped
from tests.script import loops
from tests.script.checks import assert_same_state
from tests.supervisor import test_rescue as rescue
from tests.supervisor import tiny

CLIP = Fuses(qk_clip=0.5, qk_clip_growth=1.01)


def train(model, optimizer, seeds):
    for seed in seeds:
        model(*tiny.batch(seed)).backward()
        optimizer.step()
        optimizer.zero_grad()


def built(fuses):
    model = tiny.Tiny(fuses)
    return model, tiny.adamw(model)


def stored(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("fuses", [tiny.EVERY_FUSE, CLIP, "limit"])
def test_fuses_are_driven_as_a_supervisor_drives_them(fuses, watch):
    supervised = tiny.Tiny(fuses)
    results = tiny.train(supervised, tiny.supervised(supervised, total_steps=8), range(8))
    model, optimizer = built(fuses)
    loop = watch(model, optimizer, total_steps=8)
    train(model, optimizer, range(8))
    tiny.assert_identical(tiny.weights(model), tiny.weights(supervised))
    assert loop.result.scalars == pytest.approx(results[-1].scalars)
    assert fuses != CLIP or sum(result.scalars["clipped_heads"] for result in results) > 0


def test_a_rescue_is_a_supervisors_and_leaves_the_scripts_learning_rate_alone(watch, tmp_path):
    def fault(step, model, group, x, y):
        group["lr"] *= 1.12 if 40 < step <= 85 else 1
        if step == 120:
            model[2].weight.data.neg_()

    model, optimizer = rescue.build()
    watch(model, optimizer, on_spike="rescue")
    for step in range(1, rescue.STEPS + 1):
        x, y = rescue.rows(step)
        fault(step, model, optimizer.param_groups[0], x, y)
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert "restore" in rescue.actions(tmp_path)[rescue.actions(tmp_path).index("lower_learning_rate") :]
    assert optimizer.param_groups[0]["lr"] == pytest.approx(1e-2 * 1.12**45)
    tiny.assert_identical(tiny.weights(model), tiny.weights(rescue.run(fault)))


@pytest.mark.parametrize("style", ["divided", "undivided", "over_all_tokens"])
def test_the_parts_of_the_loss_add_up_under_accumulation(style, watch):
    model, optimizer = built("z-loss")
    loop, batches = watch(model, optimizer), [tiny.batch(1, counted=5), tiny.batch(2, counted=20)]
    expected = 0
    for tokens, labels in batches:
        if style == "over_all_tokens":
            loss = model.loss(model.embedding(tokens), model.head, labels, num_tokens=25) / 1
        else:
            loss = model(tokens, labels) / 2 if style == "divided" else model(tokens, labels)
        loss.backward()
        expected += loss.item() / (2 if style == "undivided" else 1)
    optimizer.step()
    assert loop.result.loss == pytest.approx(expected)
    assert loop.result.cross_entropy + loop.result.z_loss == pytest.approx(loop.result.loss)


@pytest.mark.parametrize("by_tokens", [True, False])
def test_an_epochs_short_last_step_records_the_mean_also_if_the_script_undoes_a_division(by_tokens, watch):
    """Accelerate divides every loss, so a script that weights its own by tokens multiplies it first."""
    model = nn.Linear(4, 5)
    optimizer, inputs, labels = torch.optim.SGD(model.parameters(), 0.1), torch.eye(4), torch.arange(4)
    loop = watch(model, optimizer)
    for count in (3, 2, 1):
        expected = nn.functional.cross_entropy(model(inputs), labels).item()
        for _ in range(count):
            total = nn.functional.cross_entropy(model(inputs), labels, reduction="sum")
            loss = total / (4 * count) * 3 if by_tokens else total / 4
            (loss / 3).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loop.result.loss == pytest.approx(expected)


def test_the_scaler_of_an_unwatched_run_does_not_reach_the_next(watch):
    watch(*built("none")).close()
    torch.amp.GradScaler("cpu").scale(torch.ones((), requires_grad=True) * 2).backward()
    model, optimizer = built("none")
    loop, loss = watch(model, optimizer), model(*tiny.batch(0))
    loss.backward()
    optimizer.step()
    assert loop.result.loss == pytest.approx(loss.item())


@pytest.mark.parametrize("loads_first", [False, True])
@pytest.mark.parametrize("fuses", [tiny.EVERY_FUSE, CLIP, "limit"])
def test_the_run_and_its_record_go_on_from_the_scripts_own_checkpoint(fuses, loads_first, watch, tmp_path):
    whole, optimizer = built(fuses)
    watch(whole, optimizer, total_steps=8)
    train(whole, optimizer, range(4))
    checkpoint = stored({"model": whole.state_dict(), "optimizer": optimizer.state_dict()})
    train(whole, optimizer, range(4, 8))
    losses = read_run(tmp_path).series["loss"].values.tolist()

    model, optimizer = built(fuses)
    if not loads_first:
        watch(model, optimizer, total_steps=8)
    saved = torch.load(io.BytesIO(checkpoint))
    assert saved["optimizer"].keys() == {"state", "param_groups"}
    optimizer.load_state_dict(saved["optimizer"])
    model.load_state_dict(saved["model"])
    if loads_first:
        watch(model, optimizer, total_steps=8)
    train(model, optimizer, range(4, 8))
    tiny.assert_identical(tiny.weights(model), tiny.weights(whole))
    assert read_run(tmp_path).series["loss"].values.tolist() == losses
    assert [event.step for event in read_run(tmp_path).events if event.kind == "resume"] == [4]


def test_an_anneal_goes_on_in_a_new_folder_from_the_optimizers_step(watch, tmp_path):
    whole, optimizer = built(tiny.EVERY_FUSE)
    watch(whole, optimizer, total_steps=8, run_dir=None)
    train(whole, optimizer, range(4))
    saved = copy.deepcopy([whole.state_dict(), optimizer.state_dict()])
    train(whole, optimizer, range(4, 8))
    model, optimizer = built(tiny.EVERY_FUSE)
    watch(model, optimizer, total_steps=8)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    train(model, optimizer, range(4, 8))
    tiny.assert_identical(tiny.weights(model), tiny.weights(whole))
    assert read_run(tmp_path).series["loss"].steps.tolist() == [5, 6, 7, 8]


def test_the_step_that_creates_the_state_for_a_distributed_checkpoint_is_not_counted(watch):
    def prepare(model, optimizer):
        get_optimizer_state_dict(model, optimizer)
        watch(model, optimizer)

    loops.plain(prepare)
    assert watch.loops[0].steps == loops.STEPS


def test_a_new_run_sets_the_old_record_aside(watch, tmp_path):
    loops.plain(watch, steps=3)
    loops.plain(watch, steps=2)
    assert len(read_run(tmp_path).series["loss"].steps) == 2
    assert len(read_run(tmp_path / "record-1.jsonl").series["loss"].steps) == 3


def test_a_pickle_of_the_model_and_the_optimizer_needs_no_qkfuse(watch):
    model = loops.Decoder()
    optimizer = torch.optim.Adam(model.parameters())
    watch(model, optimizer)
    for seed in range(3):
        assert b"qkfuse" not in stored([model, optimizer])
        loops.one_batch(model, [seed], lambda loss: loss)
        optimizer.step()


def test_a_first_step_that_is_skipped_keeps_the_buffers_that_were_loaded(watch):
    model = nn.BatchNorm1d(2)
    optimizer = torch.optim.SGD(model.parameters())
    watch(model, optimizer)
    model.load_state_dict({**model.state_dict(), "running_mean": torch.tensor([3.0, 4.0])})
    model(torch.full((4, 2), math.nan)).sum().backward()
    optimizer.step()
    assert model.running_mean.tolist() == [3, 4]


def test_a_model_that_the_script_drops_is_freed(tmp_path):
    models = []

    def prepare(model, optimizer):
        qkfuse.watch(model, optimizer, run_dir=tmp_path)
        models.append(weakref.ref(model))

    loops.plain(prepare, steps=3)
    gc.collect()
    assert models[0]() is None


def test_options_reach_the_guard_and_values_reach_the_record(watch, tmp_path):
    with pytest.raises(RunStopped, match="2 skipped steps in a row"):
        loops.plain(lambda *given: watch(*given, max_skips=2), lambda step, loss: loss * math.nan)
    watch.loops[0].record(val_loss=1.5)
    assert read_run(tmp_path).series["val_loss"].values.tolist() == [1.5]


def test_a_closed_loop_leaves_the_script_alone(watch):
    trained = loops.plain(lambda *given: watch(*given).close(), lambda step, loss: loss * math.nan, 1)
    assert trained.state[0]["head.weight"].isnan().all()


def test_an_optimizer_that_is_built_later_is_pointed_out(watch, caplog):
    model, optimizer = built("none")
    watch(model, optimizer)
    train(model, tiny.adamw(model), range(2))
    assert caplog.text.count("another AdamW now trains the model") == 1


def test_a_step_inside_the_backward_pass_is_refused(watch):
    model = nn.Linear(2, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    model.weight.register_post_accumulate_grad_hook(lambda weight: optimizer.step())
    watch(model, optimizer)
    with pytest.raises(RunError, match="inside the backward pass"):
        model(torch.ones(2)).sum().backward()


def test_updates_with_no_loss_are_refused(watch):
    model = nn.Linear(2, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    watch(model, optimizer)
    model.weight.grad = torch.ones(2, 2)
    with pytest.raises(RunError, match="no loss was seen"):
        [optimizer.step() for _ in range(5)]


def test_a_second_update_on_the_same_nan_gradient_is_withheld_too(watch):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    watch(model, optimizer)
    model(torch.full((2,), math.nan)).sum().backward()
    optimizer.step()
    optimizer.step()
    assert model.weight.isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_spiek": "skip"}, "Did you mean 'on_spike'"),
        ({"scheduler": None}, "your loop steps the scheduler"),
        ({"max_grad_norm": -1}, "max_grad_norm must be"),
        ({"model": nn.Linear(1, 1)}, "trains none of this model's weights"),
        ({"optimizer": "adam"}, "must be a torch optimizer"),
    ],
)
def test_bad_input_is_refused(options, message):
    model, optimizer = built("none")
    with pytest.raises(InputError, match=message):
        qkfuse.watch(**{"model": model, "optimizer": optimizer, **options})


def test_accelerate_accumulates_and_skips(watch, tmp_path):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    def run(prepare, batches):
        accelerator, model = Accelerator(gradient_accumulation_steps=2, cpu=True), loops.Decoder()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        prepare(model, optimizer)
        losses = []
        for seed in range(batches):
            with accelerator.accumulate(model):
                losses.append(loops.loss_of(model, seed) * (math.nan if seed == 6 else 1))
                accelerator.backward(losses[-1])
                optimizer.step()
                optimizer.zero_grad()
        return loops.state_of(model, optimizer), torch.stack(losses).view(-1, 2).mean(1).tolist()

    try:
        (expected, losses), (state, _) = run(lambda *given: None, 6), run(watch, 8)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    assert_same_state(state, expected)
    assert read_run(tmp_path).series["loss"].values.tolist() == pytest.approx(
        [*losses, math.nan], nan_ok=True
    )


def test_a_batch_that_the_script_drops_leaves_no_trace(watch):
    def run(drops):
        model, optimizer = built(Fuses(qk_clip=0.5, qk_clip_growth=1.01, z_loss_weight=0.01))
        loop = watch(model, optimizer, run_dir=None)
        for seed in range(5):
            if drops:
                model(*tiny.batch(seed + 100)).backward()
                optimizer.zero_grad()
            train(model, optimizer, [seed])
        return tiny.weights(model), loop.result.scalars

    (weights, scalars), (expected_weights, expected) = run(True), run(False)
    assert scalars == pytest.approx(expected)
    tiny.assert_identical(weights, expected_weights)
