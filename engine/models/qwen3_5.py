"""The text of Qwen3.5, dense and MoE: Qwen3-Next's layers, with DeltaNet's input projections stored apart."""

from engine.models import qwen3_next
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec

ARCHITECTURES = {
    "Qwen3_5ForCausalLM": "qwen3_5_text",
    "Qwen3_5ForConditionalGeneration": "qwen3_5",
    "Qwen3_5MoeForCausalLM": "qwen3_5_moe_text",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe",
}


def parse(config: HfConfig) -> ModelSpec:
    has_experts = config.text.model_type == "qwen3_5_moe_text"
    feed_forward = qwen3_next.moe(config, renormalize=True) if has_experts else config.mlp()
    return qwen3_next.model(config, [feed_forward] * config.text.num_hidden_layers, grouped_input=False)
