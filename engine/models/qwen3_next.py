"""Qwen3-Next: Gated DeltaNet in most layers and gated attention in the rest, with a shared expert and an MTP head."""

from collections.abc import Sequence

from engine.errors import ConfigError
from engine.layers.base import FeedForwardSpec
from engine.layers.decoder_layer import LayerSpec
from engine.layers.deltanet import DeltaNetSpec
from engine.layers.moe import MoeSpec
from engine.models import qwen3_moe
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec, MtpSpec

ARCHITECTURES = {"Qwen3NextForCausalLM": "qwen3_next"}


def parse(config: HfConfig) -> ModelSpec:
    feed_forwards: Sequence[FeedForwardSpec]
    if config.text.num_experts:
        feed_forwards = qwen3_moe.feed_forwards(config, moe(config, renormalize=config.text.norm_topk_prob))
    else:
        feed_forwards = [config.mlp()] * config.text.num_hidden_layers
    return model(config, feed_forwards, grouped_input=True)


def moe(config: HfConfig, renormalize: bool) -> MoeSpec:
    shared_expert = config.mlp("shared_expert_intermediate_size", module="mlp.shared_expert")
    return config.moe("num_experts", "moe_intermediate_size", renormalize=renormalize, shared_expert=shared_expert)


def model(config: HfConfig, feed_forwards: Sequence[FeedForwardSpec], grouped_input: bool) -> ModelSpec:
    layer_types = config.layer_types("full_attention", "linear_attention")
    if "full_attention" not in layer_types:
        raise ConfigError(f"{config.source} has no full_attention layer, and at least one is needed")
    norm = config.norm(offset=1.0)
    bias = config.text.attention_bias
    attention = config.attention(partial_rope=True, output_gate=True, qk_norm=norm, qkv_bias=bias, output_bias=bias)
    deltanet = _deltanet(config, grouped_input)
    layers = [
        LayerSpec(mixer=attention if layer_type == "full_attention" else deltanet, feed_forward=block, norm=norm)
        for layer_type, block in zip(layer_types, feed_forwards, strict=True)
    ]
    mtp_feed_forward = next((block for block in feed_forwards if isinstance(block, MoeSpec)), feed_forwards[0])
    mtp = MtpSpec(
        layer=LayerSpec(mixer=attention, feed_forward=mtp_feed_forward, norm=norm),
        prefix="mtp.",
        layer_module="mtp.layers.0",
        fc_module="mtp.fc",
        embedding_norm_module="mtp.pre_fc_norm_embedding",
        hidden_norm_module="mtp.pre_fc_norm_hidden",
        final_norm_module="mtp.norm",
    )
    return config.model(layers, mtp=mtp, vision_prefix="model.visual.")


def _deltanet(config: HfConfig, grouped_input: bool) -> DeltaNetSpec:
    num_key_heads = config.positive("linear_num_key_heads")
    num_value_heads = config.positive("linear_num_value_heads")
    if num_value_heads % num_key_heads:
        raise ConfigError(
            f"{config.source} has {num_value_heads} linear value heads, not a multiple of its {num_key_heads} key heads"
        )
    return DeltaNetSpec(
        hidden_size=config.text.hidden_size,
        num_key_heads=num_key_heads,
        num_value_heads=num_value_heads,
        key_head_dim=config.positive("linear_key_head_dim"),
        value_head_dim=config.positive("linear_value_head_dim"),
        conv_kernel_size=config.positive("linear_conv_kernel_dim"),
        output_norm=config.norm(),
        grouped_input=grouped_input,
    )
