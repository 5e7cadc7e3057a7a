"""Layers that call FlexAttention, against the formula written by hand."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import qkfuse
from qkfuse import Anneal, Fuses
from qkfuse.errors import InputError
from tests.attach.models import (
    STYLES,
    TOKENS,
    Attention,
    Style,
    assert_same_loss_and_gradients,
    batch,
    built,
    by_hand,
    installed,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
GROUPED = STYLES["separate, grouped, RoPE by halves"]


@pytest.fixture(autouse=True)
def trainable_on_a_cpu(monkeypatch):
    """torch has no CPU kernel for its backward pass, but the uncompiled one runs anywhere."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


class Flex(Attention):
    def attend(self, q, k, v, decoding):
        if self.by_hand:
            return super().attend(q, k, v, decoding)
        mask = flex.create_block_mask(lambda b, h, i, j: i >= j, None, None, TOKENS, TOKENS, "cpu")
        return flex.flex_attention(q, k, v, block_mask=mask, enable_gqa=True)


def with_flex(style=GROUPED):
    model = built(style)
    model.blocks[0].attention.__class__ = Flex
    return model


def test_the_norm_and_a_factor_give_the_loss_and_gradients_of_their_formula():
    model = with_flex()
    oracle = by_hand(model, strength=0.5, factor=2.0)
    installed(model, Fuses(qk_norm=True, norm_strength=0.5, scale_factor=2.0))
    assert_same_loss_and_gradients(model, oracle, tolerance=1e-6)


def test_it_is_still_measured_and_comes_back_stock():
    model = installed(with_flex(), Fuses(qk_norm=True, norm_strength=Anneal(1, 0, window=(0.3, 0.9))))
    oracle = by_hand(with_flex(), strength=1)
    oracle(*batch(0))
    first, *_ = train(model, range(3))
    (measured,) = (heads for path, heads in first.heads.items() if path.startswith("blocks.0"))
    assert measured["max_logit"] == pytest.approx(oracle.blocks[0].attention.peaks.tolist(), 1e-4)
    stock = with_flex()
    stock.load_state_dict(qkfuse.stock_state_dict(model))
    torch.testing.assert_close(stock.eval()(batch(5)[0]), model.eval()(batch(5)[0]), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("style", "fuses", "reason"),
    [
        (GROUPED, "softcap", "inside FlexAttention"),
        (GROUPED, "qk-clip", "inside FlexAttention"),
        (Style(own_norm="gain"), Fuses(scale_factor=2.0), "no factor fits"),
    ],
)
def test_what_must_act_on_its_logits_is_refused(style, fuses, reason):
    with pytest.raises(InputError, match=rf"{reason}.*blocks\.0\.attention"):
        installed(with_flex(style), fuses)
