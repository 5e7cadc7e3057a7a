"""Models of other packages, as they are."""

import pytest
import torch

import qkfuse
from qkfuse import Anneal, Fuses

RELEASE = Fuses(qk_norm=True, norm_strength=Anneal(1, 0, window=(0.3, 0.9)))


def x_transformer():
    from x_transformers import Decoder, TransformerWrapper

    layers = Decoder(dim=32, depth=1, heads=4, attn_dim_head=8, attn_kv_heads=2, alibi_pos_bias=True)
    model = TransformerWrapper(num_tokens=40, max_seq_len=8, attn_layers=layers)
    return model, {"x": torch.randint(40, (2, 8))}, lambda output: output


def joint_diffusion_transformer():
    """Its q and k each come from two layers: one for the image and one for the text."""
    from diffusers import SD3Transformer2DModel

    model = SD3Transformer2DModel(
        sample_size=8,
        patch_size=4,
        in_channels=3,
        out_channels=3,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=8,
        caption_projection_dim=16,
        pooled_projection_dim=8,
    )
    sample = {
        "hidden_states": torch.randn(2, 3, 8, 8),
        "encoder_hidden_states": torch.randn(2, 3, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.tensor([1, 2]),
    }
    return model, sample, lambda output: output.sample


def roformer():
    """Its table of rotations is the weight of an `nn.Embedding`."""
    from transformers import RoFormerConfig, RoFormerModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    plain = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = RoFormerModel(RoFormerConfig(vocab_size=40, initializer_range=0.3, **sizes, **plain))
    return model, {"input_ids": torch.randint(40, (2, 8))}, lambda output: output.last_hidden_state


@pytest.mark.parametrize("fuses", [RELEASE, Fuses(qk_clip=0.1)])
@pytest.mark.parametrize("make", [x_transformer, joint_diffusion_transformer, roformer])
def test_a_model_trains_with_a_fuse_and_comes_back_stock(make, fuses):
    torch.manual_seed(0)
    model, sample, read = make()
    unfused = read(model(**sample))
    qkfuse.install(model, fuses, from_scratch=True, sample=sample)
    supervisor = qkfuse.Supervisor(model, torch.optim.SGD(model.parameters(), 0.0), total_steps=3)
    for _ in range(3):
        supervisor.backward(read(model(**sample)).sin().mean())
        supervisor.step()
    stock = make()[0]
    stock.load_state_dict(qkfuse.stock_state_dict(model))
    outputs = read(stock.eval()(**sample))
    torch.testing.assert_close(outputs, read(model.eval()(**sample)), atol=1e-5, rtol=0)
    assert (outputs - unfused).abs().max() > 1e-3
