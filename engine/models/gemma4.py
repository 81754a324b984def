"""The text of Gemma 4, dense and MoE. Its full layers have wider and fewer KV heads than its windowed ones."""

from engine.errors import ConfigError
from engine.layers.base import FeedForwardSpec
from engine.layers.parallel_moe import ParallelMoeSpec
from engine.layers.sandwich_layer import SandwichLayerSpec
from engine.models import gemma3
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec

ARCHITECTURES = {"Gemma4ForCausalLM": "gemma4_text", "Gemma4ForConditionalGeneration": "gemma4"}

_VISION_AND_AUDIO = ("model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio.")


def parse(config: HfConfig) -> ModelSpec:
    text = config.text
    gemma3.refuse_if_set(config, "hidden_size_per_layer_input", "num_kv_shared_layers")  # E2B and E4B have these
    if text.use_bidirectional_attention == "all":  # "vision" leaves text causal
        gemma3.refuse_if_set(config, "use_bidirectional_attention")
    norm = config.norm()
    feed_forward = _feed_forward(config)
    layers = []
    for index, window in enumerate(config.windows()):
        attention = config.of_layer(index).attention(
            window=window,
            softmax_scale=1.0,
            qkv_bias=text.attention_bias,
            output_bias=text.attention_bias,
            qk_norm=norm,
            value_norm=True,
            values_from_keys=text.attention_k_eq_v and text.layer_types[index] == "full_attention",
        )
        layers.append(SandwichLayerSpec(mixer=attention, feed_forward=feed_forward, norm=norm, layer_scalar=True))
    return gemma3.model(config, layers, vision_prefix=_VISION_AND_AUDIO)


def _feed_forward(config: HfConfig) -> FeedForwardSpec:
    mlp = gemma3.mlp(config)
    if not config.text.enable_moe_block:
        return mlp
    num_experts = config.positive("num_experts")
    top_k = config.positive("top_k_experts")
    if top_k > num_experts:
        raise ConfigError(f"{config.source} sends each token to {top_k} experts, but has only {num_experts}")
    return ParallelMoeSpec(
        hidden_size=mlp.hidden_size,
        intermediate_size=config.positive("moe_intermediate_size"),
        num_experts=num_experts,
        top_k=top_k,
        shared_expert=mlp,
        activation=mlp.activation,
        norm=config.norm(),
    )
