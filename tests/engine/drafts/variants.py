"""Tiny DFlash 2 and DSpark drafts, which are the tiny DFlash draft with their own tensors added."""

import torch
from safetensors.torch import load_file

from tests.engine.support import load_oracle
from tests.tiny import VOCAB, WIDTH, edit_checkpoint, save_tiny_draft


def save_draft(folder, target, algorithm, **overrides):
    """As `save_tiny_draft`, for every method that has a checkpoint."""
    additions = {"dflash2": _dflash2, "dspark": _dspark}.get(algorithm)
    if additions is None:
        return save_tiny_draft(folder, target, algorithm, **overrides)
    generator = torch.Generator().manual_seed(3)

    def noise(*shape, size):
        return torch.randn(shape, generator=generator) * size * shape[-1] ** -0.5

    config, tensors = additions(save_tiny_draft(folder, target, "dflash"), target, noise)
    return edit_checkpoint(folder, config | overrides, tensors)


def _dflash2(draft, target, noise):
    config = {"architectures": ["DFlash2DraftModel"], "conv_kernel_size": 2, "conv_group_size": 16}
    config |= {"selector_rank": 8, "selector_top_k": 16}
    tensors = {"candidate_selector.hidden_projection.weight": noise(8, WIDTH, size=3)}
    for side in ("predecessor", "successor"):
        tensors[f"candidate_selector.{side}_codebook"] = noise(VOCAB, 8, size=1.5)
    for module in ("layers.0.attention_conv", "layers.0.mlp_conv"):
        # Nearly equal across the channels, so that the mask's value stays near zero.
        tensors[f"{module}.base_kernel"] = torch.tensor([[1.0], [0.3]]) + noise(2, 2, WIDTH, size=0.1)
        tensors[f"{module}.kernel_projection.weight"] = noise(16, WIDTH, size=0.02)
    return config, tensors


def _dspark(draft, target, noise):
    """In DeepSpec's layout. The Markov head passes the previous token's embedding to the target's head."""
    config = {"architectures": ["Qwen3DSparkModel"], "markov_rank": WIDTH}
    config |= {"dflash_config": None, "mask_token_id": 0, "target_layer_ids": [0, 2]}
    oracle = load_oracle(target)
    embedding = torch.nn.functional.rms_norm(oracle.model.embed_tokens.weight.data, [WIDTH])
    norm = load_file(draft / "model.safetensors")["norm.weight"]
    tensors = {
        "norm.weight": 0.2 * norm,
        "markov_head.markov_w1.weight": 0.8 * norm * embedding,
        "markov_head.markov_w2.weight": oracle.lm_head.weight.data.clone(),
        "confidence_head.proj.weight": noise(1, 2 * WIDTH, size=1),
        "confidence_head.proj.bias": torch.zeros(1),
    }
    return config, tensors
