"""MiniMax-M2: a QK norm over all heads at once, partial RoPE, and sigmoid routing with no shared expert."""

from dataclasses import replace

from engine.errors import ConfigError
from engine.kernels.gemm.sigmoid_routes import SigmoidRouting
from engine.layers.attention import AttentionSpec
from engine.layers.decoder_layer import LayerSpec
from engine.layers.moe import MoeNames
from engine.layers.wide_norm_attention import WideNormAttentionSpec
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec

ARCHITECTURES = {"MiniMaxM2ForCausalLM": "minimax_m2"}

# As published, and as transformers 5 saves it when told not to keep the original format.
_NAMES = (
    MoeNames("block_sparse_moe", ("w1", "w3", "w2"), correction_bias="e_score_correction_bias"),
    MoeNames(correction_bias="e_score_correction_bias"),
)


def parse(config: HfConfig) -> ModelSpec:
    # transformers ignores these keys, and the makers' own code does not.
    config.require(scoring_func="sigmoid", use_routing_bias=True, use_qk_norm=True, qk_norm_type="per_layer")
    attention = WideNormAttentionSpec(**vars(_attention(config)), wide_norm=config.norm())
    moe = config.moe("num_local_experts", "intermediate_size", sigmoid_routing=SigmoidRouting(), names=_NAMES)
    layer = LayerSpec(mixer=attention, feed_forward=moe, norm=config.norm())
    return config.model([layer] * config.text.num_hidden_layers)


def _attention(config: HfConfig) -> AttentionSpec:
    """The published configs give partial RoPE as `rotary_dim`, which older versions of transformers ignore."""
    attention = config.attention(partial_rope=True)
    rotary_dim = getattr(config.text, "rotary_dim", None)
    if rotary_dim is None:
        return attention
    if type(rotary_dim) is not int or rotary_dim % 2 or not 0 < rotary_dim <= attention.head_dim:
        raise ConfigError(
            f"rotary_dim of {config.source} is {rotary_dim!r}; it must be even, and from 2 to {attention.head_dim}"
        )
    return replace(attention, rope=replace(attention.rope, rotary_dim=rotary_dim))
