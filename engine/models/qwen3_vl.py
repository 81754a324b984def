"""The text of Qwen3-VL, dense and MoE. Without images its three RoPE axes are equal, which makes it Qwen3."""

from collections.abc import Sequence

from engine.layers.base import FeedForwardSpec
from engine.layers.decoder_layer import LayerSpec
from engine.models import qwen3, qwen3_moe
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec

ARCHITECTURES = {
    "Qwen3VLForConditionalGeneration": "qwen3_vl",
    "Qwen3VLMoeForConditionalGeneration": "qwen3_vl_moe",
}


def parse(config: HfConfig) -> ModelSpec:
    feed_forwards: Sequence[FeedForwardSpec]
    if config.text.model_type == "qwen3_vl_moe_text":
        config.require(norm_topk_prob=True)
        moe = config.moe("num_experts", "moe_intermediate_size", transposed_stacks=True)
        feed_forwards = qwen3_moe.feed_forwards(config, moe)
    else:
        feed_forwards = [config.mlp()] * config.text.num_hidden_layers
    attention = qwen3.attention(config, window=0)
    layers = [LayerSpec(mixer=attention, feed_forward=block, norm=config.norm()) for block in feed_forwards]
    # Only the outer config says whether the head is tied. The text's lacks the key, or has a default that is wrong.
    return config.model(layers, vision_prefix="model.visual.", tie_word_embeddings=config.whole.tie_word_embeddings)
