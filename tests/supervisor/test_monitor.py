import math
import re

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from qkfuse import Anneal, Fuses
from qkfuse.runlog import read_run
from qkfuse.signals import numbers
from tests.supervisor.tiny import (
    EVERY_FUSE,
    TOKENS,
    Tiny,
    assert_identical,
    batch,
    supervised,
    train,
    weights,
)

CLIP = Fuses(qk_clip=0.8, z_loss_weight=0.01)


def test_statistics_cover_every_micro_batch_and_match_the_formulas():
    model = Tiny(Fuses(attention_cap=0.2), layers=1).double()
    seen = []
    model.layers[0].attention.register_forward_pre_hook(lambda module, inputs: seen.append(inputs))
    model.loss.register_forward_pre_hook(lambda module, inputs: seen.append(inputs))
    model(*map(torch.cat, zip(batch(0), batch(1), strict=True)))
    (q, k, _, cos, sin), (hidden, head, labels) = seen
    supervisor = supervised(model, lr=0.0)
    for seed in (0, 1):
        supervisor.backward(model(*batch(seed)))
    result = supervisor.step()

    def rotated(x):
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    scores = rotated(q) @ rotated(k).repeat_interleave(2, 1).mT / 2
    visible = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril()
    peaks = scores.where(visible, -math.inf).amax(-1)
    entropy = torch.special.entr((0.2 * (scores / 0.2).tanh()).where(visible, -math.inf).softmax(-1)).sum(-1)
    expected = {
        "max_logit": peaks.amax((0, 2)),
        "spread": (peaks - (scores * visible).sum(-1) / visible.sum(-1)).amax((0, 2)),
        "entropy": entropy.mean((0, 2)),
        "entropy_share": entropy.mean((0, 2)) / visible.sum(-1).log().mean(),
        "saturation": ((scores.abs() > 0.4) & visible).sum((0, 2, 3)) / (8 * visible.sum()),
        "q_rms": q.square().mean((0, 2, 3)).sqrt(),
        "k_rms": k.square().mean((0, 2, 3)).sqrt(),
    }
    assert result.heads == {
        "layers.0.attention": {name: pytest.approx(x.tolist(), rel=1e-5) for name, x in expected.items()}
    }
    log_z = head(hidden).logsumexp(-1)[labels != -100]
    assert result.log_z == pytest.approx(log_z.mean().item())
    assert result.scalars["log_z_std"] == pytest.approx(log_z.std(correction=0).item(), rel=1e-3)


def test_each_step_reports_its_own_maximum():
    model = Tiny(layers=1)
    supervisor = supervised(model, lr=0.0)
    first = train(model, supervisor, [0])[0].scalars["max_logit"]
    for parameter in model.layers[0].q.parameters():
        parameter.data /= 16
    assert train(model, supervisor, [0])[0].scalars["max_logit"] == pytest.approx(first / 16)


def test_drift_is_sampled_densely_and_named_in_one_line(tmp_path, caplog):
    model = Tiny()
    supervisor = supervised(model, lr=0.0, sample_every=10, total_steps=35, run_dir=tmp_path)
    results = train(model, supervisor, range(12))
    model.layers[1].q.weight.data[8:12] *= 200
    results += train(model, supervisor, range(12, 35))
    assert [result.step for result in results if result.heads] == [1, 2, 10, 20, 22, 24, 30, 35]
    (line,) = caplog.messages
    assert re.fullmatch(
        r"qkfuse: step 22: layer layers.1.attention head 2: spread has grown .* \(rank 0\)", line
    )
    (event,) = read_run(tmp_path).events
    assert (event.step, event.data) == (22, {"layer": "layers.1.attention", "head": 2, "rank": 0})


def test_a_head_that_starts_collapsed_and_large_is_named_once_and_raises_no_alarm(caplog):
    model = Tiny()
    model.layers[0].q.weight.data *= 500
    results = train(model, supervised(model, lr=1e-4, sample_every=1), range(20))
    assert results[-1].scalars["max_logit"] > 200
    assert ["already collapsed" in line for line in caplog.messages] == [True]
    assert not any(result.alarms for result in results)


def test_autocast_is_seen_and_recorded(tmp_path):
    model = Tiny("pretrain")
    supervisor = supervised(model, run_dir=tmp_path)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(*batch(0))
    supervisor.backward(loss)
    supervisor.step()
    assert read_run(tmp_path).header.dtype == "bfloat16"


@pytest.mark.parametrize("fuses", [EVERY_FUSE, CLIP])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_evaluation_change_no_statistic_or_weight(fuses, reentrant):
    plain, model = Tiny(fuses), Tiny(fuses, reentrant=reentrant)
    supervisor = supervised(model, sample_every=3)
    for expected in train(plain, supervised(plain, sample_every=3), range(8)):
        model.reentrant = None
        with torch.no_grad():
            model(*batch(50))
        model.eval()(*batch(51))
        model.train().reentrant = reentrant
        result = train(model, supervisor, [expected.step - 1])[0]
        assert (result.scalars, result.heads) == (expected.scalars, expected.heads)
    assert_identical(weights(model), weights(plain))


@pytest.mark.parametrize(
    ("strength", "size"), [(Anneal(1, 0, window=(0.1, 1)), 4), (Anneal(0, 1, window=(0.1, 1)), 1)]
)
def test_the_typical_rms_is_a_geometric_mean_frozen_when_the_anneal_begins(strength, size):
    model = Tiny(Fuses(qk_norm=True, norm_strength=strength), layers=1)
    train(model, supervised(model, lr=0.0), range(8))
    q, _, _ = model.layers[0].heads(model.embedding(torch.cat([batch(seed)[0] for seed in range(3)])))
    expected = q.square().mean(-1).sqrt().log().mean((0, 2)).view(size, -1).mean(1)
    torch.testing.assert_close(model.layers[0].attention.q_norm.log_rms, expected)


def test_a_ramp_whose_first_step_is_nan_still_measures_the_rms():
    model = Tiny("ramp", layers=1)
    supervisor = supervised(model)
    hook = model.embedding.register_forward_hook(lambda module, inputs, output: output * math.nan)
    assert train(model, supervisor, [0])[0].skipped
    hook.remove()
    train(model, supervisor, range(3))
    assert model.layers[0].attention.k_norm.rms_updates == 1


@pytest.mark.parametrize(("fuses", "reentrant"), [(EVERY_FUSE, None), (EVERY_FUSE, False), (CLIP, False)])
def test_sampling_and_anneals_recompile_nothing(fuses, reentrant):
    torch.compiler.reset()
    eager, model = Tiny(fuses, layers=1), Tiny(fuses, layers=1, reentrant=reentrant)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    options = {"lr": 1e-3, "total_steps": 50, "sample_every": 7}
    results = train(compiled, supervised(compiled, **options), range(50))
    assert counter.frame_count == 1
    for result, expected in zip(results, train(eager, supervised(eager, **options), range(50)), strict=True):
        assert result.scalars == pytest.approx(expected.scalars, rel=1e-4)


@pytest.mark.parametrize("recipe", ["pretrain", "release", "anneal", "qk-clip"])
def test_an_ordinary_step_reads_the_device_once(recipe, monkeypatch):
    monkeypatch.setattr(numbers, "_is_on_host", lambda _: False)
    model = Tiny(recipe)
    supervisor = supervised(model, total_steps=10)
    train(model, supervisor, range(3))
    monkeypatch.setattr(supervisor.optimizers[0], "step", lambda: None)  # it reads its own step counts
    on_device = {t.untyped_storage().data_ptr() for t in (*model.parameters(), *model.buffers())}
    fetched, gather = [], supervisor.watch.ranks.gather
    monkeypatch.setattr(supervisor.watch.ranks, "gather", lambda values: fetched.append(1) or gather(values))

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten._local_scalar_dense.default:
                assert args[0].untyped_storage().data_ptr() not in on_device
            return op(*args, **(kwargs or {}))

    for seed in range(5):
        loss = model(*batch(seed))
        with Reads():
            supervisor.backward(loss, tokens=torch.tensor(31))
            supervisor.step()
    assert len(fetched) == 5


@pytest.mark.parametrize("as_count", [int, torch.tensor])
def test_numbers_that_stay_on_a_device_give_the_hosts_record(as_count, monkeypatch):
    def run():
        model, rows = Tiny(EVERY_FUSE), []
        supervisor = supervised(model)
        for step in range(5):
            for seed, tokens in enumerate([7 + step, 0, 20]):
                supervisor.backward(model(*batch(seed + step)) * (1 + 9 * (not tokens)), as_count(tokens))
            rows.append(supervisor.step().scalars)
        return rows

    on_host = run()
    monkeypatch.setattr(numbers, "_is_on_host", lambda _: False)
    assert {"z_loss", "labels", "grad_norm"} <= on_host[-1].keys()
    assert run() == [pytest.approx(row, rel=1e-5) for row in on_host]


def test_the_default_samples_the_first_steps_a_few_early_ones_every_hundredth_and_the_last():
    model = Tiny(layers=1)
    results = train(model, supervised(model, lr=0.0, total_steps=205), [0] * 205)
    assert [result.step for result in results if result.heads] == [1, 2, 10, 25, 50, 100, 200, 205]


@pytest.mark.parametrize("factor", [9, math.nan])
def test_the_step_after_a_bad_one_is_sampled(factor):
    model = Tiny(layers=1)
    results = train(model, supervised(model, sample_every=100), range(15), {11: factor})
    assert [result.step for result in results if result.heads] == [1, 2, 13]


def test_a_run_that_trains_in_evaluation_mode_is_measured():
    model = Tiny().eval()
    assert [bool(result.heads) for result in train(model, supervised(model), range(4))] == [
        False,
        True,
        True,
        False,
    ]


def test_a_layer_is_found_by_its_path_or_its_number(tmp_path):
    model = Tiny()
    (result,) = train(model, supervised(model, run_dir=tmp_path), [0])
    for heads in (result.heads, read_run(tmp_path).heads):
        assert list(heads) == ["layers.0.attention", "layers.1.attention"]
        assert heads["1"] is heads["layers.1.attention"]
