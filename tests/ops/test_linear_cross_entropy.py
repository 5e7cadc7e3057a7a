import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from qkfuse import ops
from qkfuse.ops.linear_cross_entropy import chunks, library
from tests.ops.checks import (
    BACKENDS,
    DEVICE,
    FAST_BACKENDS,
    FAST_PATHS,
    assert_as_exact_as_plain,
    assert_same_in_float64,
    error,
    needs_gpu,
    opcheck_warns,
    outputs_and_gradients,
    randn,
    tensor,
)

EVERYTHING = {
    "softcap": 5.0,
    "z_loss_weight": 0.05,
    "center": True,
    "logit_scale": 0.7,
    "label_smoothing": 0.1,
}


def problem(tokens=40, vocabulary=301, width=24, dtype=torch.float32):
    hidden, weight = (
        randn(tokens, width + 8)[:, :width],
        (randn(vocabulary, width, seed=1) + 0.3) * 4 / width**0.5,
    )
    labels = torch.randint(vocabulary, (tokens,), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    labels[::7] = -100
    return [x.to(dtype) for x in (hidden, weight, randn(vocabulary))], labels


def loss_of(labels, **options):
    def function(backend, hidden, weight, bias=None):
        out = ops.linear_cross_entropy(
            hidden, weight, labels, bias=bias, stats=True, backend=backend, **options
        )
        return out.loss, out.cross_entropy, out.z_loss, out.log_z.per_token

    return function


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_chunk_rows", lambda *_: 16)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("backend", "dtype"), FAST_PATHS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"softcap": 30.0, "z_loss_weight": 1e-4},
        {"softcap": 100.0},
        {**EVERYTHING, "label_smoothing": 0.0},
        {"center": True, "z_loss_weight": 0.05},
        EVERYTHING,
        {**EVERYTHING, "reduction": "none"},
        {"softcap": 5.0, "z_loss_weight": 0.05, "logit_scale": 0.7, "reduction": "none"},
        {"z_loss_weight": 0.05, "logit_scale": 40.0},
    ],
    ids=lambda options: "+".join(options) or "plain",
)
def test_loss_is_as_exact_as_plain(backend, dtype, options):
    inputs, labels = problem(dtype=dtype)
    assert_as_exact_as_plain(loss_of(labels, **options), inputs, backend)


@pytest.mark.parametrize(("backend", "dtype"), FAST_PATHS)
@pytest.mark.parametrize("cap", [None, 30.0])
def test_real_vocabulary(backend, dtype, cap):
    inputs, labels = problem(512 if DEVICE == "cuda" else 8, 50257, 64, dtype)
    assert_as_exact_as_plain(loss_of(labels, softcap=cap, z_loss_weight=1e-4), inputs[:2], backend)


@pytest.mark.parametrize("tokens", [100, 700])
@pytest.mark.parametrize("transposed", [False, True])
def test_products_large_enough_to_be_cut_into_blocks(tokens, transposed):
    (hidden, weight, _), labels = problem(tokens, 20001, 96)
    inputs = [hidden, weight.T.contiguous().T if transposed else weight]
    assert_as_exact_as_plain(loss_of(labels, softcap=30.0), inputs, "cpu")


@settings(max_examples=60)
@given(
    st.integers(1, 150),
    st.integers(2, 70),
    st.sets(st.sampled_from(sorted(EVERYTHING))),
    st.sampled_from(["mean", "sum", "none"]),
    st.booleans(),
)
def test_chunks_equal_the_reference(tokens, vocabulary, names, reduction, transposed):
    (hidden, weight, bias), labels = problem(tokens, vocabulary)
    function = loss_of(labels, reduction=reduction, **{name: EVERYTHING[name] for name in names})
    assert_same_in_float64(function, [hidden, weight.T.contiguous().T if transposed else weight, bias], "cpu")


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_reference_equals_the_formula_in_stock_torch(reduction):
    (hidden, weight, bias), labels = problem(dtype=torch.float64)
    raw = 0.7 * F.linear(hidden, weight, bias)
    logits = 5 * torch.tanh((raw - raw.mean(-1, keepdim=True)) / 5)
    counted = labels >= 0
    z_loss = 0.05 * logits.logsumexp(-1).square() * counted
    z_loss = {"mean": z_loss[counted].mean(), "sum": z_loss.sum(), "none": z_loss}[reduction]
    cross_entropy = F.cross_entropy(logits, labels, label_smoothing=0.1, reduction=reduction)
    expected = (cross_entropy + z_loss, cross_entropy, z_loss, raw.logsumexp(-1) * counted)
    assert_close(
        loss_of(labels, reduction=reduction, **EVERYTHING)("reference", hidden, weight, bias), expected
    )
    assert_close(ops.cross_entropy(raw / 0.7, labels, reduction=reduction, **EVERYTHING)[:3], expected[:3])


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("mix", [(0, 1, 0), (0, 0, 1), (2, -1, 3)])
def test_each_part_has_its_own_gradient(backend, mix):
    inputs, labels = problem()

    def function(*args):
        parts = loss_of(labels, **EVERYTHING)(*args)
        return sum(share * part for share, part in zip(mix, parts, strict=False) if share)

    assert_close(*(outputs_and_gradients(function, inputs, name) for name in (backend, "reference")))


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("z_loss_weight", [0.0, 0.1])
def test_row_weights_reach_the_gradients(backend, z_loss_weight):
    function = loss_of(tensor([-100, 3, 7, 1]), reduction="none", softcap=5.0, z_loss_weight=z_loss_weight)

    def weighted(*args):
        return function(*args)[0] @ tensor([0, 2, 0.5, -1])

    inputs, _ = problem(4, 8)
    assert_close(*(outputs_and_gradients(weighted, inputs, name) for name in (backend, "reference")))


@pytest.mark.parametrize("backend", BACKENDS)
def test_z_loss_averages_over_the_tokens_that_count(backend):
    out = ops.linear_cross_entropy(
        randn(4, 3) * 0, randn(8, 3), tensor([1, 2, -100, -100]), z_loss_weight=1e-4, backend=backend
    )
    assert (out.z_loss.item(), out.cross_entropy.item()) == pytest.approx((4.324e-4, math.log(8)), rel=1e-4)


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_micro_batches_with_a_token_count_add_up(backend):
    inputs, labels = problem()

    def split(backend, hidden, *head):
        parts = zip(hidden.split([1, 8, 31]), labels.split([1, 8, 31]), strict=True)
        count = (labels >= 0).sum()
        return sum(loss_of(y, num_tokens=count, **EVERYTHING)(backend, x, *head)[0] for x, y in parts)

    whole = outputs_and_gradients(lambda *args: loss_of(labels, **EVERYTHING)(*args)[0], inputs, "reference")
    assert_close(outputs_and_gradients(split, inputs, backend), whole)


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("trained", list(itertools.product([False, True], repeat=3)), ids=str)
def test_every_mix_of_frozen_inputs(backend, trained):
    (hidden, *head), labels = problem(12, 20)
    results = []
    for name in (backend, "reference"):
        inputs = [
            x.clone().requires_grad_(on)
            for x, on in zip([hidden.reshape(2, 6, -1), *head], trained, strict=True)
        ]
        function = loss_of(labels.view(2, 6)[:, 1:], **EVERYTHING)
        loss = function(name, inputs[0][:, :-1], *inputs[1:])[0]
        with torch.no_grad():
            assert torch.equal(function(name, inputs[0][:, :-1], *inputs[1:])[0], loss)
        if any(trained):
            loss.backward(tensor(0.5), retain_graph=True)
            loss.backward(tensor(2.0))
        results.append([loss, *(x.grad for x in inputs)])
    assert_close(*results)


def test_frozen_head_gets_no_gradient_buffer():
    (hidden, weight, _), labels = problem()
    loss = ops.linear_cross_entropy(hidden.requires_grad_(), weight, labels).loss
    held = [x for x in loss.grad_fn.saved_tensors if x is not None and x.data_ptr() != weight.data_ptr()]
    assert max(x.numel() for x in held) == hidden.numel()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tokens", [0, 5])
def test_nothing_to_count_gives_zero_tied_to_the_graph(backend, tokens):
    inputs, labels = problem(tokens)
    results = outputs_and_gradients(loss_of(torch.full_like(labels, -100), **EVERYTHING), inputs, backend)
    assert not any(x.any() for x in results)


@pytest.mark.parametrize("label", [301, -1])
def test_label_outside_the_vocabulary_raises(label):
    (hidden, weight, _), labels = problem()
    labels[3] = label
    with pytest.raises(ValueError, match=f"Label {label} is outside"):
        ops.linear_cross_entropy(hidden.cpu(), weight.cpu(), labels.cpu())


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=needs_gpu)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_fp16_loss_scale_flushes_no_row(backend, reduction):
    (hidden, weight, _), labels = problem(4096, 32000, 8)
    weight = weight / 8

    def weight_gradient(dtype, backend):
        inputs = [x.half().to(dtype).requires_grad_() for x in (hidden, weight)]
        loss = ops.linear_cross_entropy(*inputs, labels, reduction=reduction, backend=backend).loss
        return torch.autograd.grad(loss.mean() * 65536, inputs[1])[0]

    exact, ours = weight_gradient(torch.float64, "cpu"), weight_gradient(torch.float16, backend)
    assert ours.any(-1).all()
    assert error(ours, exact) <= 2 * error(weight_gradient(torch.float16, "reference"), exact)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=needs_gpu)])
def test_bf16_error_does_not_grow_with_the_chunks(backend, monkeypatch):
    inputs, labels = problem(2048, 50, dtype=torch.bfloat16)
    exact = outputs_and_gradients(loss_of(labels), [x.double() for x in inputs], "reference")[-2]
    errors = []
    for rows in (2048, 16):
        monkeypatch.setattr(chunks, "_chunk_rows", lambda *_, rows=rows: rows)
        errors.append(error(outputs_and_gradients(loss_of(labels), inputs, backend)[-2], exact))
    assert errors[1] < 1.2 * errors[0]


@needs_gpu
def test_offsets_past_two_to_the_31(monkeypatch):
    monkeypatch.setattr(chunks, "_chunk_rows", lambda *_: 14200)
    (hidden, weight, _), labels = problem(14200, 151936, 64, torch.bfloat16)
    results = []
    for rows in (slice(None), slice(-64, None)):
        x = hidden[rows].clone().requires_grad_()
        out = ops.linear_cross_entropy(
            x, weight, labels[rows], softcap=30.0, reduction="sum", stats=True, backend="triton"
        )
        results.append([out.log_z.per_token[-64:], torch.autograd.grad(out.loss, x)[0][-64:]])
    assert_close(*results, rtol=1e-2, atol=1e-3)


@needs_gpu
@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_host_never_waits(backend):
    inputs, labels = problem(dtype=torch.float16)
    function = loss_of(labels, **EVERYTHING)
    torch.cuda.set_sync_debug_mode("error")
    try:
        function(backend, *(x.requires_grad_() for x in inputs))[0].backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert inputs[1].grad.any()


def test_autocast_keeps_the_weight_gradient_in_fp32():
    (hidden, weight, _), labels = problem()
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = ops.linear_cross_entropy(hidden.bfloat16(), weight.requires_grad_(), labels).loss
    loss.backward()
    assert loss == ops.linear_cross_entropy(hidden.bfloat16(), weight.bfloat16(), labels).loss
    assert weight.grad.dtype == loss.dtype == torch.float32


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@opcheck_warns
def test_opcheck(backend):
    inputs, labels = problem(6, 11)
    rows = (labels.clamp(min=-1), randn(6), randn(6) * 0, torch.tensor(2))
    options = ([True] * 3, torch.float32, backend, 0.7, True, 5.0, 0.05, 0.1)
    results = torch.library.opcheck(
        library.linear_cross_entropy, (*(x.clone().requires_grad_() for x in inputs), *rows, *options)
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"softcap": -1.0}, "softcap"),
        ({"z_loss_weight": math.nan}, "z_loss_weight"),
        ({"label_smoothing": 2}, "label_smoothing"),
        ({"logit_scale": 0}, "logit_scale"),
        ({"reduction": "avg"}, "Unknown reduction"),
        ({"reduction": "sum", "num_tokens": 3}, "num_tokens"),
        ({"bias": torch.zeros(3)}, "bias"),
    ],
)
def test_bad_input_names_its_cause(options, cause):
    (hidden, weight, _), labels = problem()
    with pytest.raises(ValueError, match=cause):
        ops.linear_cross_entropy(hidden, weight, labels, **options)
