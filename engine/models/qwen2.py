"""Qwen2 and Qwen2.5: biases on q, k and v, and optionally a sliding window in the later layers."""

from engine.layers.decoder_layer import LayerSpec
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec

ARCHITECTURES = {"Qwen2ForCausalLM": "qwen2"}


def parse(config: HfConfig) -> ModelSpec:
    return config.model(
        LayerSpec(mixer=config.attention(window=window, qkv_bias=True), feed_forward=config.mlp(), norm=config.norm())
        for window in config.windows()
    )
