"""DeepSeek-V3 and R1, and the models with the same layers: Kimi K2, the text of Kimi K2.5, and GLM-4.7-Flash."""

import math

from engine.errors import ConfigError
from engine.layers.latent_attention import LatentAttentionSpec
from engine.layers.norm import NormSpec
from engine.models import deepseek_moe
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec

ARCHITECTURES = {
    "DeepseekV3ForCausalLM": "deepseek_v3",
    "Glm4MoeLiteForCausalLM": "glm4_moe_lite",
    "KimiK25ForConditionalGeneration": "kimi_k25",
    "Kimi_K25ForConditionalGeneration": "kimi_k25",  # as transformers saves it
}
ALIASES = {"kimi_k2": "deepseek_v3"}

# As published, and as transformers 5 saves them when told not to keep the original format.
_VISION_PREFIXES = ("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector.")
_LATENT_NORM = NormSpec(eps=1e-6)  # whatever `rms_norm_eps` says, as in transformers and in DeepSeek's code


def parse(config: HfConfig) -> ModelSpec:
    mixers = [attention(config, bool(config.text.rope_interleave))] * config.text.num_hidden_layers
    has_vision = config.whole.model_type == "kimi_k25"
    return deepseek_moe.model(config, mixers, vision_prefix=_VISION_PREFIXES if has_vision else None)


def attention(config: HfConfig, rope_interleaved: bool) -> LatentAttentionSpec:
    text = config.text
    config.require(attention_bias=False)
    nope_dim = config.positive("qk_nope_head_dim")
    rope_dim = config.positive("qk_rope_head_dim")
    if rope_dim % 2:
        raise ConfigError(f"qk_rope_head_dim of {config.source} is {rope_dim}, but RoPE needs an even number")
    rope = config.rope(rope_dim)
    mscale = 1.0
    if rope.parameters["rope_type"] != "default":  # it scales whole heads, and not only their rotating part
        mscale += 0.1 * (rope.parameters.get("mscale_all_dim") or 0) * math.log(max(rope.parameters["factor"], 1))
    return LatentAttentionSpec(
        hidden_size=text.hidden_size,
        num_heads=text.num_attention_heads,
        q_lora_rank=None if text.q_lora_rank is None else config.positive("q_lora_rank"),
        kv_lora_rank=config.positive("kv_lora_rank"),
        nope_dim=nope_dim,
        value_dim=config.positive("v_head_dim"),
        rope=rope,
        rope_interleaved=rope_interleaved,
        softmax_scale=mscale**2 / math.sqrt(nope_dim + rope.rotary_dim),
        latent_norm=_LATENT_NORM,
    )
