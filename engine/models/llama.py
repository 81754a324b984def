"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2."""

from engine.layers.decoder_layer import LayerSpec
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec

ARCHITECTURES = {"LlamaForCausalLM": "llama"}


def parse(config: HfConfig) -> ModelSpec:
    bias = config.text.attention_bias
    layer = LayerSpec(
        mixer=config.attention(qkv_bias=bias, output_bias=bias),
        feed_forward=config.mlp(bias=config.text.mlp_bias),
        norm=config.norm(),
    )
    return config.model(layer for _ in config.layer_types("full_attention", "sliding_attention"))
