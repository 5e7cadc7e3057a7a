"""What `install` accepts and refuses on a model outside transformers, and what it leaves behind."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qkfuse
from qkfuse import Fuses
from qkfuse.errors import InputError
from tests.attach.models import (
    HEADS,
    TOKENS,
    WIDTH,
    Attention,
    D,
    Model,
    Style,
    assert_same_loss_and_gradients,
    batch,
    built,
    by_hand,
    installed,
    train,
)
from tests.attach.test_stock_state import Encoder, assert_stock


def description(model):
    hooks = [
        (
            type(each),
            sorted(vars(each)),
            len(each._forward_hooks),
            len(each._forward_pre_hooks),
            each.training,
        )
        for each in model.modules()
    ]
    return hooks, {name: each.tolist() for name, each in model.state_dict().items()}


class SharedValue(Attention):
    def project(self, x):
        q, k, _ = super().project(x)
        return q, k, k


class BiasedQuery(Attention):
    def project(self, x):
        q, k, v = super().project(x)
        return q + 0.5, k, v


class BareWeights(Attention):
    def project(self, x):
        return F.linear(x, self.a.weight).unflatten(-1, (3, HEADS, D)).unbind(2)


class Fading(Attention):
    def project(self, x):
        q, k, v = super().project(x)
        return q * 0.9 ** torch.arange(q.shape[1])[:, None, None], k, v


class LearntKeys(Attention):
    def project(self, x):
        q, k, v = super().project(x)
        return q, k + self.keys, v


class OwnCap(Attention):
    def attend(self, q, k, v, decoding):
        return (20 * torch.tanh(q @ k.mT / 20)).softmax(-1) @ v


def with_second(kind):
    model = built(second=kind if isinstance(kind, Style) else None)
    if isinstance(kind, type):
        model.blocks[1].attention.__class__ = kind
    return model


@pytest.mark.parametrize(
    ("kind", "recipe", "reason"),
    [
        (SharedValue, "qk-norm", "also make something else"),
        (SharedValue, "qk-clip", "also make something else"),
        (BiasedQuery, "qk-clip", "does not grow in step"),
        (BareWeights, "release", "not made by calling linear layers"),
        (Fading, "release", "length of its q changes"),
        (OwnCap, "softcap", "cap of its own"),
        (Style("latent"), "release", "latent attention"),
        (Style(own_norm="gain"), "release", "QK-norm of its own"),
        (Style(own_norm="no gain"), "qk-clip", "own QK-norm would cancel it"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name_and_layer(kind, recipe, reason):
    model = with_second(kind)
    before = description(model)
    with pytest.raises(InputError, match=rf"cannot take .*{reason}.*\(in blocks\.1\.attention\).*targets="):
        installed(model, recipe)
    assert description(model) == before
    summary = qkfuse.install(model, recipe, from_scratch=True, sample=batch(), targets="blocks.0")
    assert summary.layers == ("blocks.0.attention",)


def test_a_table_that_is_added_to_k_is_refused_even_while_it_is_zero():
    model = with_second(LearntKeys)
    model.blocks[1].attention.keys = nn.Parameter(torch.zeros(TOKENS, HEADS, D))
    with pytest.raises(InputError, match="not made by calling linear layers"):
        installed(model, "release")


def test_layers_that_share_weights_cannot_each_rescale_them():
    model = built()
    model.blocks[1].attention.a.weight = model.blocks[0].attention.a.weight
    with pytest.raises(InputError, match="shares the weights"):
        installed(model, "qk-clip")


def test_a_recipe_for_a_purpose_leaves_out_what_does_not_fit_and_says_so():
    model = with_second(Style("latent"))
    oracle = by_hand(model, z=1e-4)
    oracle.blocks[0].attention.by_hand = by_hand(model, strength=1).by_hand
    summary = qkfuse.install(model, "qk-norm+z-loss", from_scratch=True, sample=batch(), targets=["*.0.*"])
    assert_same_loss_and_gradients(model, oracle)
    summary = qkfuse.install(with_second(Style("latent")), "pretrain", from_scratch=True, sample=batch())
    assert any("Left out QK-norm in 1 of 2 layers" in note for note in summary.notes)


class WithAdapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(WIDTH, 2).double(), nn.Linear(2, 3 * WIDTH).double()

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@pytest.mark.parametrize("adapter_first", [False, True])
def test_the_norm_covers_an_adapter(adapter_first):
    model, oracle = built(), by_hand(built(), strength=1)
    if not adapter_first:
        installed(model, "qk-norm")
    for each in (model, oracle):
        torch.manual_seed(1)
        each.blocks[0].attention.a = WithAdapter(each.blocks[0].attention.a)
    assert_same_loss_and_gradients(installed(model, "qk-norm"), oracle)


class Remembering(Model):
    """Its forward pass writes to a buffer, to an attribute and to its argument, and draws random numbers."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.seen = []

    def forward(self, tokens):
        self.calls += 1
        self.seen.append(tokens)
        return super().forward(tokens.clamp_(max=5)) + torch.randn(())


def test_tracing_leaves_the_model_the_sample_and_the_random_numbers_alone():
    model, tokens = Remembering(), batch()[0]
    generator = torch.get_rng_state()
    installed(model, "release", sample=tokens)
    assert (model.calls, model.seen) == (0, [])
    assert torch.equal(tokens, batch()[0])
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(each.grad is None for each in model.parameters())


def test_weights_of_zero_hide_nothing_from_the_trace():
    model = built()
    for weight in model.parameters():
        nn.init.zeros_(weight)
    installed(model, "qk-norm").load_state_dict(built().state_dict(), strict=False)
    assert_same_loss_and_gradients(model, by_hand(built(), strength=1))


@pytest.mark.parametrize("make", [built, Encoder])
def test_uninstall_gives_back_the_model_until_it_has_trained(make):
    model = make()
    before = description(model)
    qkfuse.uninstall(installed(model, "release+softcap" + ("+output-cap" if make is built else "")))
    assert description(model) == before
    train(installed(model, "qk-norm"), range(1))
    with pytest.raises(InputError, match="have been trained with"):
        qkfuse.uninstall(model)


@pytest.mark.parametrize("recipe", ["none", "limit", "finetune"])
def test_recipes_with_no_site_need_no_sample_and_no_attention(recipe):
    model = nn.Sequential(nn.Linear(2, 2))
    before = description(model)
    assert qkfuse.install(model, recipe).fuses == Fuses.of(recipe)
    qkfuse.uninstall(model)
    assert description(model) == before


@pytest.mark.parametrize(
    ("recipe", "options", "reason"),
    [
        ("release", {"sample": None}, "Pass sample="),
        ("release", {"sample": "text"}, "not str"),
        ("release", {"sample": {"ids": batch()[0]}}, "cannot run the sample"),
        ("release", {"targets": "decoder.*"}, r"No attention layer .* 'decoder\.\*'"),
        ("release", {"targets": []}, "targets must be"),
        ("release", {"fused_loss": True}, "for transformers models"),
        ("output-cap", {}, "no vocabulary head"),
    ],
)
def test_bad_input_is_named(recipe, options, reason):
    with pytest.raises(InputError, match=reason):
        installed(Encoder(), recipe, **options)


def test_fuses_do_not_stack():
    model = installed(built(), "release")
    assert "already" in qkfuse.install(model, "release").notes[-1]
    with pytest.raises(InputError, match="do not stack"):
        installed(model, "softcap")


@pytest.mark.parametrize("sample", ["with labels", "logits", "hidden states"])
def test_harm_is_judged_by_the_loss_or_else_by_the_outputs(sample):
    model = built()
    model.embedding.requires_grad_(False)
    model.head.requires_grad_(False)  # so that attention has to do the learning
    train(model, [0] * 20)
    inputs = batch() if sample == "with labels" else batch()[0]
    if sample == "hidden states":
        model.head = nn.Identity()
    before = description(model)
    with pytest.raises(
        InputError, match="raise the loss" if sample == "with labels" else "outputs would move"
    ):
        qkfuse.install(model, "qk-norm", sample=inputs)
    assert description(model) == before
    outputs = model.eval()(batch()[0])
    qkfuse.install(model, "ramp", sample=inputs)
    torch.testing.assert_close(model(batch()[0]), outputs, atol=1e-12, rtol=0)


def test_a_model_outside_transformers_does_not_import_it():
    script = (
        "import sys, torch, qkfuse; x = torch.randn(3, 2, 8); model = torch.nn.MultiheadAttention(8, 2);"
        "qkfuse.install(model, qkfuse.Fuses(scale_factor=2), from_scratch=True, sample=(x, x, x));"
        "qkfuse.stock_state_dict(model); sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


class TakesBatch(Model):
    def __init__(self):
        super().__init__()
        self.spare = Attention(Style())

    def forward(self, batch):
        SEEN.append((len(batch["tokens"]), torch.is_grad_enabled()))
        return super().forward(batch["tokens"])


SEEN = []


def test_a_large_batch_is_traced_on_two_rows_and_a_layer_that_did_not_run_is_named():
    sample = {"tokens": batch()[0].repeat(60, 1)}
    summary = qkfuse.install(TakesBatch(), "release", from_scratch=True, sample=sample)
    assert {rows for rows, has_graph in SEEN if has_graph} == {2}
    assert any("(in spare)" in note for note in summary.notes)


def test_a_merged_adapter_folds():
    model = built()
    layer = model.blocks[0].attention
    layer.a = WithAdapter(layer.a)
    with torch.inference_mode():
        installed(model, Fuses(scale_factor=2))
    with pytest.raises(InputError, match="Merge any adapter"):
        qkfuse.stock_state_dict(model)
    layer.a = layer.a.base
    assert_stock(model, built())


def test_a_last_layer_is_not_taken_for_a_vocabulary_head():
    model = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 48))
    with pytest.raises(InputError, match="no vocabulary head"):
        installed(model, "output-cap", sample=torch.arange(6).view(2, 3))


def test_a_product_with_v_is_not_taken_for_the_next_layers_logits():
    model = built(Style(kernel="matmul"))
    oracle = by_hand(model, strength=1)
    square = tuple(each[:, :D].contiguous() for each in batch())  # as many tokens as a head has channels
    assert_same_loss_and_gradients(installed(model, "qk-norm", sample=square), oracle)
