"""No package holds the first EAGLE, so its logits are compared with a dense reference that keeps no KV."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import linear, rms_norm, silu

from tests.engine.drafts.recording import record_rounds
from tests.engine.support import load_oracle, make_llm, random_prompts
from tests.tiny import VOCAB, WIDTH, edit_checkpoint, save_tiny_draft

HEADS = 4
KV_HEADS = 2
HEAD_DIM = 16
THETA = 500.0
EPS = 1e-2


def turn(x):
    """RoPE over [rows, heads, head_dim], as complex numbers."""
    angles = torch.arange(len(x))[:, None, None] * THETA ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    turned = torch.complex(*x.chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], dim=-1)


def dense_logits(tensors, oracle, text, drafts):
    def apply(name, x):
        return linear(x, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))

    embedding = tensors.get("embed_tokens.weight", oracle.model.embed_tokens.weight)
    features = oracle.model(torch.tensor([text[:-1]])).last_hidden_state[0]
    for step in range(len(drafts)):
        fused = apply("fc", torch.cat([embedding[text[1:] + drafts[:step]], features], dim=1))
        q, k, v = (apply(f"layers.0.self_attn.{x}_proj", fused).unflatten(1, (-1, HEAD_DIM)) for x in "qkv")
        scores = torch.einsum("hgd,khd->hgk", turn(q)[-1].view(KV_HEADS, -1, HEAD_DIM), turn(k)) / HEAD_DIM**0.5
        mixed = torch.einsum("hgk,khd->hgd", scores.softmax(-1), v).flatten()
        attended = fused[-1] + apply("layers.0.self_attn.o_proj", mixed)
        x = rms_norm(attended, [WIDTH], tensors["layers.0.post_attention_layernorm.weight"], EPS)
        gated = silu(apply("layers.0.mlp.gate_proj", x)) * apply("layers.0.mlp.up_proj", x)
        features = torch.cat([features, (attended + apply("layers.0.mlp.down_proj", gated))[None]])
    return oracle.lm_head(features[-len(drafts) :])


@pytest.mark.parametrize("variant", ["fc bias", "no bias", "qkv bias", "own embedding"])
@torch.no_grad()
def test_eagle_logits_equal_the_dense_reference(tiny_model, tmp_path, variant):
    torch.manual_seed(0)
    sizes = {"q": HEADS * HEAD_DIM, "k": KV_HEADS * HEAD_DIM, "v": KV_HEADS * HEAD_DIM}
    config = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "rope_theta": THETA, "rms_norm_eps": EPS}
    # The text outgrows the draft's own position limit, which must not matter.
    config |= {"max_position_embeddings": 32, "bias": variant != "no bias", "qkv_bias": variant == "qkv bias"}
    tensors = {f"layers.0.self_attn.{x}_proj.weight": torch.randn(size, WIDTH) / 4 for x, size in sizes.items()}
    tensors["fc.weight"] = torch.randn(WIDTH, 2 * WIDTH) / 16
    tensors |= {
        "fc bias": {},
        "no bias": {"fc.bias": None},
        "qkv bias": {f"layers.0.self_attn.{x}_proj.bias": torch.randn(size) for x, size in sizes.items()},
        "own embedding": {"embed_tokens.weight": torch.randn(VOCAB, WIDTH)},
    }[variant]
    edit_checkpoint(save_tiny_draft(tmp_path, tiny_model, "eagle"), config, tensors)

    llm = make_llm(tiny_model, tmp_path, chunked_prefill_size=7, page_size=4, disable_cuda_graph=True)
    oracle = load_oracle(tiny_model)
    tensors = load_file(tmp_path / "model.safetensors")
    for text, logits, drafts in record_rounds(llm, *random_prompts(23), tokens=100):
        torch.testing.assert_close(logits, dense_logits(tensors, oracle, text, drafts), atol=2e-3, rtol=0)
