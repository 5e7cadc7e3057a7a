"""The contest's models, in plain torch and transformers, so that an entrant needs no place in qkfuse."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_DIM = 32
_SAMPLED_ROWS = 4


class Attend(nn.Module):
    """Causal attention that keeps what the entrants read: each head's max logit, and some rows' entropy."""

    def __init__(self, context: int, cap: float | None, entropy: bool) -> None:
        super().__init__()
        self.mask = torch.full((context, context), -math.inf).triu(1)
        self.cap, self.wants_entropy, self.factor = cap, entropy, 1.0

    @torch.autocast("cpu", enabled=False)
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = q.float(), k.float(), v.float()
        logits = (q * (self.factor * HEAD_DIM**-0.5)) @ k.mT  # [batch, heads, tokens, tokens]
        if self.cap:
            logits = self.cap * torch.tanh(logits / self.cap)
        logits = logits + self.mask
        self.logits = logits.detach()
        if self.wants_entropy:
            context = len(self.mask)
            log_p = logits[:, :, torch.randint(context // 2, context, (_SAMPLED_ROWS,))].log_softmax(-1)
            self.entropy = -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1).mean((0, 2))
        return logits.softmax(-1) @ v

    def max_logit(self) -> Tensor:
        return self.logits.amax((0, 2, 3))


class Block(nn.Module):
    def __init__(self, width: int, norm: bool, gain: bool, attend: Attend) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.qk_gain = nn.Parameter(torch.ones(2 * HEAD_DIM)) if norm and gain else None
        self.norm, self.attend = norm, attend

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        qkv = qkv.to(torch.float32, memory_format=torch.contiguous_format)
        qk, v = qkv.split([2, 1])  # [2 or 1, batch, heads, tokens, d]
        if self.norm:
            qk = qk * torch.rsqrt(qk.square().mean(-1, keepdim=True) + 1e-6)
        if self.qk_gain is not None:
            qk = qk * self.qk_gain.view(2, 1, 1, 1, HEAD_DIM)
        q, k = torch.view_as_real(torch.view_as_complex(qk.unflatten(-1, (-1, 2))) * turns).flatten(-2)
        x = x + self.out(self.attend(q, k, v.squeeze(0)).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Decoder(nn.Module):
    """The lab's decoder: pre-norm, RoPE, GELU, no biases, and a head of its own."""

    def __init__(self, width: int, vocab: int, norm: bool, gain: bool, attends: list[Attend]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab, width)
        self.blocks = nn.ModuleList(Block(width, norm, gain, attend) for attend in attends)
        self.norm, self.head = nn.LayerNorm(width, bias=False), nn.Linear(width, vocab, bias=False)
        angles = torch.arange(len(attends[0].mask))[:, None] * 1e4 ** (
            torch.arange(0, HEAD_DIM, 2) / -HEAD_DIM
        )
        self.turns = torch.polar(torch.ones_like(angles), angles)

    @torch.autocast("cpu", torch.bfloat16)
    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.turns)
        return self.head(self.norm(x)).float()

    def qk_rows(self, layer: int) -> list[Tensor]:
        return list(self.blocks[layer].qkv.weight.chunk(3)[:2])


def with_attention(config, attends: list[Attend]) -> nn.Module:
    import transformers

    def attention(module, q, k, v, *_, **__):
        return attends[module.layer_idx](q, k, v).transpose(1, 2), None

    transformers.AttentionInterface.register("contest", attention)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="contest")


class Llama(nn.Module):
    """transformers' Llama, with a tied head. With QK-norm it is Qwen3, which differs in nothing else."""

    def __init__(self, width: int, vocab: int, norm: bool, gain: bool, attends: list[Attend]) -> None:
        import transformers

        super().__init__()
        heads = width // HEAD_DIM
        config = (transformers.Qwen3Config if norm else transformers.LlamaConfig)(
            vocab_size=vocab,
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=len(attends),
            num_attention_heads=heads,
            num_key_value_heads=heads,
            head_dim=HEAD_DIM,
            tie_word_embeddings=True,
            use_cache=False,
        )
        self.inner = with_attention(config, attends)
        self.head = self.inner.lm_head
        for name, weight in self.named_parameters():
            weight.requires_grad_(gain or not name.endswith(("q_norm.weight", "k_norm.weight")))

    @torch.autocast("cpu", torch.bfloat16)
    def forward(self, tokens: Tensor) -> Tensor:
        return self.inner(tokens).logits.float()

    def qk_rows(self, layer: int) -> list[Tensor]:
        attention = self.inner.model.layers[layer].self_attn
        return [attention.q_proj.weight, attention.k_proj.weight]


class Gpt2(nn.Module):
    """transformers' GPT-2: biases, a table of positions, transposed matrices and a tied head. No QK-norm."""

    def __init__(self, width: int, vocab: int, norm: bool, gain: bool, attends: list[Attend]) -> None:
        import transformers

        super().__init__()
        assert not norm
        shape = {"n_embd": width, "n_head": width // HEAD_DIM, "n_layer": len(attends), "vocab_size": vocab}
        shape |= {"bos_token_id": 0, "eos_token_id": 0}
        no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = transformers.GPT2Config(
            **shape,
            **no_dropout,
            n_positions=len(attends[0].mask),
            activation_function="gelu",
            use_cache=False,
        )
        self.inner = with_attention(config, attends)
        self.head = self.inner.lm_head

    forward = Llama.forward
