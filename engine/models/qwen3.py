"""Qwen3: a norm over each query and key head."""

from engine.layers.attention import AttentionSpec
from engine.layers.decoder_layer import LayerSpec
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec

ARCHITECTURES = {"Qwen3ForCausalLM": "qwen3"}


def parse(config: HfConfig) -> ModelSpec:
    return config.model(
        LayerSpec(mixer=attention(config, window), feed_forward=config.mlp(), norm=config.norm())
        for window in config.windows()
    )


def attention(config: HfConfig, window: int) -> AttentionSpec:
    bias = config.text.attention_bias
    return config.attention(window=window, qkv_bias=bias, output_bias=bias, qk_norm=config.norm())
