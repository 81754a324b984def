"""Qwen3-MoE: Qwen3 with experts in some or all layers."""

from engine.layers.base import FeedForwardSpec
from engine.layers.decoder_layer import LayerSpec
from engine.layers.moe import MoeSpec
from engine.models import qwen3
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec

ARCHITECTURES = {"Qwen3MoeForCausalLM": "qwen3_moe"}


def parse(config: HfConfig) -> ModelSpec:
    moe = config.moe("num_local_experts", "moe_intermediate_size", renormalize=config.text.norm_topk_prob)
    return config.model(
        LayerSpec(mixer=qwen3.attention(config, window), feed_forward=feed_forward, norm=config.norm())
        for window, feed_forward in zip(config.windows(), feed_forwards(config, moe), strict=True)
    )


def feed_forwards(config: HfConfig, moe: MoeSpec) -> list[FeedForwardSpec]:
    """`moe` in every `decoder_sparse_step`-th layer that is not among `mlp_only_layers`, and an MLP in the others."""
    step = config.positive("decoder_sparse_step")
    return [
        moe if (index + 1) % step == 0 and index not in config.text.mlp_only_layers else config.mlp()
        for index in range(config.text.num_hidden_layers)
    ]
