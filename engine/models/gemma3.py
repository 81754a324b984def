"""The text of Gemma 3: four norms a layer, GeGLU, and windowed layers with a RoPE of their own."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from engine.errors import ConfigError
from engine.kernels.gemm.activation import GEGLU
from engine.layers.decoder_layer import LayerSpec
from engine.layers.mlp import MlpSpec
from engine.layers.sandwich_layer import SandwichLayerSpec
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec

ARCHITECTURES = {"Gemma3ForCausalLM": "gemma3_text", "Gemma3ForConditionalGeneration": "gemma3"}

# As published, and as transformers 5 saves them when told not to keep the original format.
_VISION = ("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector.")


def parse(config: HfConfig) -> ModelSpec:
    text = config.text
    refuse_if_set(config, "use_bidirectional_attention", "attn_logit_softcapping")
    norm = config.norm(offset=1.0)
    layers = []
    for index, window in enumerate(config.windows()):
        attention = config.of_layer(index).attention(
            window=window,
            softmax_scale=config.positive("query_pre_attn_scalar") ** -0.5,
            qkv_bias=text.attention_bias,
            output_bias=text.attention_bias,
            qk_norm=norm,
        )
        layers.append(SandwichLayerSpec(mixer=attention, feed_forward=mlp(config), norm=norm))
    return model(config, layers, vision_prefix=_VISION)


def mlp(config: HfConfig) -> MlpSpec:
    activation = config.text.hidden_activation
    if activation != "gelu_pytorch_tanh":
        raise ConfigError(f"{config.source} uses the activation {activation}; only gelu_pytorch_tanh is supported")
    size = config.positive("intermediate_size")
    return MlpSpec(hidden_size=config.text.hidden_size, intermediate_size=size, activation=GEGLU)


def model(config: HfConfig, layers: Iterable[LayerSpec], **fields: Any) -> ModelSpec:
    is_capped = config.text.final_logit_softcapping is not None
    softcap = config.positive("final_logit_softcapping") if is_capped else None
    spec = config.model(layers, embedding_scale=config.text.hidden_size**0.5, logit_softcap=softcap, **fields)
    # Gemma's residual stream outgrows float16, which is the type that many quantised exports name.
    return replace(spec, dtype="bfloat16") if spec.dtype == "float16" else spec


def refuse_if_set(config: HfConfig, *keys: str) -> None:
    for key in keys:
        if value := getattr(config.text, key):
            raise ConfigError(f"{config.source} sets {key} to {value!r}, which is not supported")
