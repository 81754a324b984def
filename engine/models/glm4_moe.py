"""GLM-4.5 to 4.7: grouped-query attention with partial RoPE, and DeepSeek-V3's experts and MTP layer."""

from engine.models import deepseek_moe
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec

ARCHITECTURES = {"Glm4MoeForCausalLM": "glm4_moe"}


def parse(config: HfConfig) -> ModelSpec:
    text = config.text
    qk_norm = config.norm() if text.use_qk_norm else None
    attention = config.attention(partial_rope=True, qkv_bias=text.attention_bias, qk_norm=qk_norm)
    return deepseek_moe.model(config, [attention] * text.num_hidden_layers)
