"""Granite: Llama's layers, with a multiplier each for the embeddings, attention scores, residuals and logits."""

from engine.layers.decoder_layer import LayerSpec
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec

ARCHITECTURES = {"GraniteForCausalLM": "granite"}


def parse(config: HfConfig) -> ModelSpec:
    attention = config.attention(
        softmax_scale=config.positive("attention_multiplier"),
        qkv_bias=config.text.attention_bias,
        output_bias=config.text.attention_bias,
    )
    layer = LayerSpec(
        mixer=attention,
        feed_forward=config.mlp(bias=config.text.mlp_bias),
        norm=config.norm(),
        residual_scale=config.positive("residual_multiplier"),
    )
    return config.model(
        [layer] * config.positive("num_hidden_layers"),
        embedding_scale=config.positive("embedding_multiplier"),
        logit_scale=1 / config.positive("logits_scaling"),
    )
