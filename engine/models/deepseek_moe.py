"""What DeepSeek-V3 shares with the families that follow it, whatever their attention: its experts and its MTP layer."""

from collections.abc import Sequence
from typing import Any

from engine.errors import ConfigError
from engine.kernels.gemm.sigmoid_routes import SigmoidRouting
from engine.layers.base import FeedForwardSpec, MixerSpec
from engine.layers.decoder_layer import LayerSpec
from engine.layers.mlp import MlpSpec
from engine.layers.moe import MoeSpec
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec, MtpSpec, layer_prefix


def model(config: HfConfig, mixers: Sequence[MixerSpec], **fields: Any) -> ModelSpec:
    """`mixers` has one for each layer. The MTP layer's is like the first."""
    moe = _moe(config)
    layers = [
        LayerSpec(mixer=mixer, feed_forward=feed_forward, norm=config.norm())
        for mixer, feed_forward in zip(mixers, _feed_forwards(config, moe), strict=True)
    ]
    mtp = None
    if getattr(config.text, "num_nextn_predict_layers", 1):
        mtp = _mtp(LayerSpec(mixer=mixers[0], feed_forward=moe, norm=config.norm()), layer_prefix(len(layers)))
    return config.model(layers, mtp=mtp, **fields)


def _moe(config: HfConfig) -> MoeSpec:
    text = config.text
    # transformers ignores these keys, and the makers' own code does not.
    config.require(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    shared_expert = None
    if text.n_shared_experts:
        size = config.positive("n_shared_experts") * config.positive("moe_intermediate_size")
        shared_expert = MlpSpec(hidden_size=text.hidden_size, intermediate_size=size, module="mlp.shared_experts")
    return config.moe(
        "n_routed_experts",
        "moe_intermediate_size",
        renormalize=bool(text.norm_topk_prob),
        sigmoid_routing=_routing(config),
        shared_expert=shared_expert,
        shared_expert_gate=False,
    )


def _routing(config: HfConfig) -> SigmoidRouting:
    num_experts = config.positive("n_routed_experts")
    top_k = config.positive("num_experts_per_tok")
    num_groups = config.positive("n_group")
    top_groups = config.positive("topk_group")
    group_size = num_experts // num_groups
    if num_experts % num_groups or group_size < 2:
        raise ConfigError(
            f"the {num_experts} experts of {config.source} do not make {num_groups} equal groups (n_group) of 2 or more"
        )
    if top_groups > num_groups or top_groups * group_size < top_k:
        raise ConfigError(
            f"{config.source} cannot choose {top_k} experts from {top_groups} (topk_group) "
            f"of its {num_groups} groups of {group_size}"
        )
    return SigmoidRouting(num_groups, top_groups, config.positive("routed_scaling_factor"))


def _feed_forwards(config: HfConfig, moe: MoeSpec) -> list[FeedForwardSpec]:
    text = config.text
    types = getattr(text, "mlp_layer_types", None)
    if types is None:
        num_dense = text.first_k_dense_replace or 0
        types = ["dense" if index < num_dense else "sparse" for index in range(text.num_hidden_layers)]
    if len(types) != text.num_hidden_layers or not set(types) <= {"dense", "sparse"}:
        raise ConfigError(
            f"mlp_layer_types of {config.source} must say dense or sparse for each of {text.num_hidden_layers} layers"
        )
    return [moe if each == "sparse" else config.mlp() for each in types]


def _mtp(layer: LayerSpec, module: str) -> MtpSpec:
    """It is stored as one more layer, after the model's last."""
    return MtpSpec(
        layer=layer,
        prefix=f"{module}.",
        layer_module=module,
        fc_module=f"{module}.eh_proj",
        embedding_norm_module=f"{module}.enorm",
        hidden_norm_module=f"{module}.hnorm",
        final_norm_module=f"{module}.shared_head.norm",
        repeated_modules=(f"{module}.embed_tokens", f"{module}.shared_head.head"),
    )
