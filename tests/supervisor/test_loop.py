import copy
import gc
import json
import math

import pytest
import torch
from torch import nn

from qkfuse import Anneal, Fuses, Supervisor
from qkfuse.errors import InputError, RunError
from qkfuse.nn import Attention, HeadLoss
from qkfuse.runlog import read_run
from qkfuse.supervisor import Watch
from tests.supervisor.tiny import EVERY_FUSE, Tiny, adamw, assert_identical, batch, supervised, train, weights


@pytest.mark.parametrize("recipe", ["none", "qk-norm+softcap+z-loss"])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_weights_and_random_state_are_those_of_a_plain_loop(recipe, micro_batches, tmp_path):
    plain = Tiny(recipe, dropout=0.1)
    optimizer = adamw(plain)
    for step in range(6):
        for part in range(micro_batches):
            (plain(*batch(2 * step + part)) / micro_batches).backward()
        nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], 0.9)
        optimizer.step()
        optimizer.zero_grad()
    random_state = torch.get_rng_state()

    model = Tiny(recipe, dropout=0.1)
    supervisor = supervised(model, max_grad_norm=0.9, sample_every=1, run_dir=tmp_path)
    for step in range(6):
        for part in range(micro_batches):
            supervisor.backward(model(*batch(2 * step + part)))
        assert supervisor.step().heads
    assert_identical(weights(model), weights(plain))
    assert_identical(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("count", [int, torch.tensor])
def test_uneven_micro_batches_equal_one_joined_batch(count):
    counts = [1, 7, 0, 24]
    parts = [batch(seed, counted=counted) for seed, counted in enumerate(counts)]
    joined, split = Tiny(EVERY_FUSE).double(), Tiny(EVERY_FUSE).double()
    whole, pieces = (
        Supervisor(m, torch.optim.SGD(m.parameters(), 0.1), total_steps=5) for m in (joined, split)
    )
    for _ in range(2):
        whole.backward(joined(*map(torch.cat, zip(*parts, strict=True))))
        for part, counted in zip(parts, counts, strict=True):
            pieces.backward(split(*part), tokens=count(counted))
        expected, result = whole.step(), pieces.step()
        assert result.scalars == pytest.approx(expected.scalars, rel=1e-6)
        assert result.z_loss > 0.01
        assert result.loss == pytest.approx(result.cross_entropy + result.z_loss)
    torch.testing.assert_close(weights(split), weights(joined))


def test_the_nan_mean_of_a_micro_batch_with_no_labels_counts_for_nothing():
    model = nn.Linear(4, 3)
    supervisor = supervised(model)
    inputs = torch.ones(2, 4)
    losses = [nn.functional.cross_entropy(model(inputs), torch.tensor(y)) for y in ([-100, -100], [0, 1])]
    for loss, tokens in zip(losses, (0, 2), strict=True):
        supervisor.backward(loss, tokens=tokens)
    result = supervisor.step()
    assert (result.skipped, result.loss) == (False, losses[1].item())


def test_the_anneal_counts_optimizer_steps_whatever_the_accumulation():
    def curve(micro_batches):
        model = Tiny(Fuses(scale_factor=Anneal(1, 3, window=(0.25, 0.75), curve="linear")))
        supervisor, values = supervised(model, total_steps=8), []
        for step in range(10):
            for _ in range(micro_batches):
                supervisor.backward(model(*batch(step)) * (math.nan if step == 3 else 1))
            values.append(supervisor.step().scalars["scale_factor"])
        return values

    assert curve(1) == curve(4) == [1, 1, 1, 1.5, 2, 2.5, 3, 3, 3, 3]


def test_several_optimizers_and_schedulers_move_together():
    def build():
        model = Tiny("qk-norm")
        groups = [[p for p in model.parameters() if (p.ndim == 2) == matrix] for matrix in (True, False)]
        optimizers = [torch.optim.Muon(groups[0], lr=0.02), torch.optim.AdamW(groups[1], lr=0.01)]
        return model, optimizers, [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in optimizers]

    plain, optimizers, schedulers = build()
    for seed in range(3):
        plain(*batch(seed)).backward()
        for part in (*optimizers, *schedulers):
            part.step()
        plain.zero_grad()
    model, optimizers, schedulers = build()
    results = train(model, Supervisor(model, optimizers, scheduler=schedulers), range(3))
    assert [result.lr for result in results] == [0.02, 0.01, 0.005]
    assert_identical(weights(model), weights(plain))


def test_sparse_gradients_are_measured_and_clipped():
    model = nn.Embedding(4, 2, sparse=True)
    before = model.weight.detach().clone()
    supervisor = Supervisor(model, torch.optim.SGD(model.parameters(), 1.0), max_grad_norm=1.0)
    supervisor.backward(model(torch.tensor([1, 1])).sum())
    assert supervisor.step().grad_norm == pytest.approx(8**0.5)
    assert (model.weight.detach() - before).norm() == pytest.approx(1, rel=1e-5)


def test_the_record_and_every_logger_get_the_same_scalars(tmp_path):
    tensorboard = pytest.importorskip("torch.utils.tensorboard", exc_type=ImportError)
    model, logged = Tiny(EVERY_FUSE), {}
    with tensorboard.SummaryWriter(tmp_path / "board") as board:
        sinks = [board, lambda step, scalars: logged.setdefault(step, {}).update(scalars)]
        supervisor = supervised(model, run_dir=tmp_path / "run", log=sinks)
        results = train(model, supervisor, range(4))
        supervisor.record(val_loss=torch.tensor(2.5))
    run = read_run(tmp_path / "run")
    assert (run.header.fuses, run.header.dtype) == (EVERY_FUSE, "float32")
    assert logged[4] == {**results[3].scalars, "val_loss": 2.5}
    assert {
        name: series.values[-1] for name, series in run.series.items() if series.steps[-1] == 4
    } == logged[4]
    assert read_run(tmp_path / "board").series["loss"].values == pytest.approx([r.loss for r in results])


def test_a_model_without_fuses_gets_the_guard_and_the_record(tmp_path):
    model = nn.Linear(2, 1)
    supervisor = supervised(model, run_dir=tmp_path)
    for value in (1.0, math.nan, 1.0):
        supervisor.backward(model(torch.full((2,), value)).square().sum())
        supervisor.step()
    assert model.weight.isfinite().all()
    assert read_run(tmp_path).series["skipped"].values.tolist() == [0, 1, 0]


def test_a_folder_with_another_run_is_refused_before_the_update(tmp_path):
    first, second = Tiny(), Tiny()
    train(first, supervised(first, run_dir=tmp_path), [0])
    record, before = (tmp_path / "record.jsonl").read_bytes(), weights(second)
    with pytest.raises(RunError, match="already holds a run"):
        train(second, supervised(second, run_dir=tmp_path), [0])
    assert (tmp_path / "record.jsonl").read_bytes() == record
    assert_identical(weights(second), before)


def test_no_graph_or_history_is_kept():
    model = Tiny("qk-clip+z-loss", layers=1)
    supervisor = supervised(model, sample_every=2)

    def held_after(steps):
        train(model, supervisor, range(steps))
        gc.collect()
        values = json.dumps(supervisor.state_dict()).count(",")
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects()), values

    assert held_after(20) == held_after(200)


def test_a_framework_can_drive_the_watch():
    expected = Tiny(EVERY_FUSE)
    supervisor, model = supervised(expected), Tiny(EVERY_FUSE)
    optimizer = adamw(model)
    watch = Watch(model, optimizer, total_steps=20)
    for result in train(expected, supervisor, range(8), {3: math.nan}):
        loss = model(*batch(result.step - 1)) * (math.nan if result.step == 4 else 1)
        loss.backward()
        watch.add_loss(loss)
        watch.judge()
        optimizer.step()
        optimizer.zero_grad()
        assert watch.finish().scalars == pytest.approx(result.scalars, nan_ok=True)
    assert_identical(weights(model), weights(expected))


def test_an_optimizer_without_the_gains_is_refused():
    model = Tiny("qk-norm")
    with pytest.raises(InputError, match="lacks the QK-norm gains"):
        Supervisor(model, torch.optim.AdamW([p for n, p in model.named_parameters() if "gain" not in n]))


@pytest.mark.parametrize(
    ("recipe", "cause"), [("z-loss", "computed none"), ("qk-clip", "QK-clip"), ("release", "anneal")]
)
def test_a_fuse_that_would_idle_in_evaluation_mode_is_an_error(recipe, cause):
    model = Tiny(recipe).eval()
    with pytest.raises(RunError, match=cause):
        train(model, supervised(model), [0])


def test_a_loss_from_outside_the_model_cannot_drop_the_z_loss():
    model = Tiny("z-loss")
    supervisor = supervised(model)
    supervisor.backward(model.embedding.weight.sum())
    with pytest.raises(RunError, match="Z-loss is set"):
        supervisor.step()


@pytest.mark.parametrize("module", [Attention("qk-norm+z-loss", 2, 4), HeadLoss("pretrain")])
def test_a_fuse_with_no_module_to_apply_it_is_refused(module):
    with pytest.raises(InputError, match="the model has no qkfuse"):
        supervised(nn.ModuleList([nn.Linear(2, 2), module]))


def test_a_copy_of_a_supervised_model_is_not_supervised():
    model = Tiny("anneal")
    train(model, supervised(model), [0])
    with pytest.raises(RunError, match="Supervisor"):
        copy.deepcopy(model)(*batch(0))


@pytest.mark.parametrize(
    ("home", "name"),
    [
        ("deepspeed.runtime.pipe.engine", "DeepSpeed's pipeline parallel"),
        ("torch.distributed.pipelining._IR", "give the schedule"),
    ],
)
def test_an_unsupported_engine_is_refused_by_name(home, name):
    with pytest.raises(InputError, match=name):
        supervised(type("Engine", (nn.Linear,), {"__module__": home})(2, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_spike": "rolback"}, "Did you mean 'rollback'"),
        ({"total_steps": 0}, "total_steps"),
        ({"total_steps": None}, "pass total_steps"),
        ({"sample_every": 2.5}, "sample_every"),
        ({"max_grad_norm": -1}, "max_grad_norm"),
        ({"dtype": "bf16"}, "bfloat16"),
        ({"log": "runs/a"}, "log must be"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        supervised(Tiny("anneal"), **options)


def test_calls_out_of_order_are_refused():
    model = Tiny()
    supervisor = supervised(model)
    with pytest.raises(RunError, match="has no loss"):
        supervisor.step()
    with pytest.raises(InputError, match="one number"):
        supervisor.backward(None)
    supervisor.backward(model(*batch(0)))
    with pytest.raises(InputError, match="for all of a step's micro-batches"):
        supervisor.backward(model(*batch(0)), tokens=3)
    supervised(model)
    with pytest.raises(RunError, match="taken over"):
        supervisor.backward(model(*batch(0)))


@pytest.mark.parametrize(
    ("leftover", "cause"), [("step", "remove that call"), ("zero_grad", "has a gradient")]
)
def test_a_line_left_from_a_plain_loop_cannot_double_or_lose_the_update(leftover, cause):
    model = Tiny()
    supervisor = supervised(model)
    train(model, supervisor, range(2))
    supervisor.backward(model(*batch(2)))
    getattr(supervisor.optimizers[0], leftover)()
    with pytest.raises(RunError, match=cause):
        supervisor.step()


def test_another_models_optimizer_and_one_that_needs_a_closure_are_refused():
    model = Tiny()
    with pytest.raises(RunError, match="from this model"):
        train(model, Supervisor(model, adamw(Tiny())), [0])
    with pytest.raises(InputError, match="LBFGS"):
        Supervisor(model, torch.optim.LBFGS(model.parameters()))


def test_closing_an_older_supervisor_leaves_the_newer_one_in_charge():
    model = Tiny("anneal")
    older, newer = supervised(model), supervised(model)
    older.close()
    assert train(model, newer, [0])[0].heads
