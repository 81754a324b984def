"""Gemma's decoder layer, in which each block has a norm after it as well as before it."""

from dataclasses import dataclass

from torch import Tensor

from engine.kernels.post_norm import add_rms_norm
from engine.layers.context import BuildContext
from engine.layers.decoder_layer import INPUT_NORM, POST_ATTENTION_NORM, LayerSpec
from engine.layers.norm import RMSNorm
from engine.layers.parallel_moe import ParallelMoE
from engine.metadata import BatchMetadata
from engine.parallel import DpCommunicator


@dataclass(frozen=True, kw_only=True)
class SandwichLayerSpec(LayerSpec):
    layer_scalar: bool = False
    """Whether the checkpoint has a number by which the layer's output is multiplied."""

    def build(self, context: BuildContext, layer: str, hidden_size: int) -> "SandwichLayer":
        return SandwichLayer(self, context, layer, hidden_size)


class SandwichLayer:
    """A norm needs the sum of all ranks' outputs, so no product here does the residual add."""

    def __init__(self, spec: SandwichLayerSpec, context: BuildContext, layer: str, hidden_size: int) -> None:
        weights = context.weights

        def norm(module: str) -> RMSNorm:
            return spec.norm.build(weights, f"{layer}.{module}", hidden_size)

        self.mixer = spec.mixer.build(context, layer, norm(INPUT_NORM))
        self.feed_forward = spec.feed_forward.build(context, layer, norm("pre_feedforward_layernorm"))
        self._mixer_norm = norm(POST_ATTENTION_NORM).weight
        self._feed_forward_norm = norm("post_feedforward_layernorm").weight
        self._eps = spec.norm.eps
        self._scalar = float(weights.stored(f"{layer}.layer_scalar", 1)) if spec.layer_scalar else 1.0
        self._attn_tp_group = context.ranks.attn_tp_group

    def __call__(self, hidden: Tensor, metadata: BatchMetadata, dp: DpCommunicator, token_slots: Tensor) -> Tensor:
        output = self._attn_tp_group.all_reduce(self.mixer(hidden, metadata))
        add_rms_norm(hidden, output, self._eps, self._mixer_norm)

        output = dp.combine(self.feed_forward(dp.gather(hidden), token_slots))
        if not len(output):  # an idle group
            return hidden
        if isinstance(self.feed_forward, ParallelMoE):
            output = self.feed_forward.merge(output)
        add_rms_norm(hidden[: len(output)], output, self._eps, self._feed_forward_norm, self._scalar)
        return hidden
