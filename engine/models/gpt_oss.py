"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from engine.kernels.gemm.activation import Activation
from engine.layers.biased_moe import BiasedMoeSpec
from engine.layers.decoder_layer import LayerSpec
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec

ARCHITECTURES = {"GptOssForCausalLM": "gpt_oss"}

_DEFAULT_SWIGLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # older versions of transformers do not fill these in


def parse(config: HfConfig) -> ModelSpec:
    text = config.text
    alpha, limit = (config.positive(key) if hasattr(text, key) else value for key, value in _DEFAULT_SWIGLU.items())
    activation = Activation("clamped_swiglu", float(alpha), float(limit))
    plain = config.moe("num_local_experts", "intermediate_size")
    moe = BiasedMoeSpec(**vars(plain), activation=activation)
    bias = text.attention_bias
    return config.model(
        LayerSpec(
            mixer=config.attention(window=window, qkv_bias=bias, output_bias=bias, sinks=True),
            feed_forward=moe,
            norm=config.norm(),
        )
        for window in config.windows()
    )
