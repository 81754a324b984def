"""Mixtral: Mistral with experts in every layer."""

from engine.layers.decoder_layer import LayerSpec
from engine.layers.moe import MoeNames
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec

ARCHITECTURES = {"MixtralForCausalLM": "mixtral"}

# As published, and as transformers 5 saves it when told not to keep the original format.
_NAMES = (MoeNames("block_sparse_moe", ("w1", "w3", "w2")), MoeNames())


def parse(config: HfConfig) -> ModelSpec:
    moe = config.moe("num_local_experts", "intermediate_size", names=_NAMES)
    return config.model(
        LayerSpec(mixer=config.attention(window=window), feed_forward=moe, norm=config.norm())
        for window in config.windows()
    )
