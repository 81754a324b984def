"""Mistral: Llama with a sliding window."""

from engine.layers.decoder_layer import LayerSpec
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec

ARCHITECTURES = {"MistralForCausalLM": "mistral"}


def parse(config: HfConfig) -> ModelSpec:
    return config.model(
        LayerSpec(mixer=config.attention(window=window), feed_forward=config.mlp(), norm=config.norm())
        for window in config.windows()
    )
