"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with sparse attention. From GLM-5.2 on, several layers share a selection."""

from engine.errors import ConfigError
from engine.layers.sparse_attention import IndexerSpec, SparseAttentionSpec
from engine.models import deepseek_moe, deepseek_v3
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec

ARCHITECTURES = {"DeepseekV32ForCausalLM": "deepseek_v32", "GlmMoeDsaForCausalLM": "glm_moe_dsa"}


def parse(config: HfConfig) -> ModelSpec:
    text = config.text
    is_glm = text.model_type == "glm_moe_dsa"
    # transformers ignores these keys, and other servers do not.
    config.require(rope_interleave=True, indexer_rope_interleave=is_glm)
    latent = deepseek_v3.attention(config, rope_interleaved=True)
    indexer = IndexerSpec(
        hidden_size=text.hidden_size,
        q_lora_rank=config.positive("q_lora_rank"),
        num_heads=config.positive("index_n_heads"),
        head_dim=config.positive("index_head_dim"),
        top_k=config.positive("index_topk"),
        rope=latent.rope,
        rope_interleaved=is_glm,
    )
    if indexer.head_dim < latent.rope.rotary_dim:
        raise ConfigError(
            f"index_head_dim of {config.source} is {indexer.head_dim}, "
            f"less than the {latent.rope.rotary_dim} dimensions that RoPE rotates"
        )
    types = text.indexer_types if is_glm else ["full"] * text.num_hidden_layers
    if len(types) != text.num_hidden_layers or types[0] != "full" or not set(types) <= {"full", "shared"}:
        raise ConfigError(
            f"indexer_types of {config.source} must say full or shared for each of {text.num_hidden_layers} layers, "
            "and full for the first"
        )
    mixers = [SparseAttentionSpec(**vars(latent), indexer=indexer if each == "full" else None) for each in types]
    return deepseek_moe.model(config, mixers)
