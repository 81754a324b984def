"""A decoder layer: a mixer and a feed-forward block, each after a norm, each added to the residual stream."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from engine.layers.base import FeedForwardSpec, Mixer, MixerSpec
from engine.layers.context import BuildContext
from engine.layers.linear import LinearMethod
from engine.layers.norm import NormSpec
from engine.metadata import BatchMetadata
from engine.parallel import DpCommunicator, Ranks

INPUT_NORM = "input_layernorm"
POST_ATTENTION_NORM = "post_attention_layernorm"


class Layer(Protocol):
    mixer: Mixer

    def __call__(self, hidden: Tensor, metadata: BatchMetadata, dp: DpCommunicator, token_slots: Tensor) -> Tensor:
        """The new residual stream, which may overwrite `hidden`. `token_slots` is for the rows that `dp` gathers."""


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    mixer: MixerSpec
    feed_forward: FeedForwardSpec
    norm: NormSpec
    """Of the norm before each block."""
    residual_scale: float = 1.0
    """Multiplies each block's output before it joins the residual stream."""

    def build(self, context: BuildContext, layer: str, hidden_size: int) -> Layer:
        return DecoderLayer(self, context, layer, hidden_size)

    def check_split(self, ranks: Ranks) -> str | None:
        return self.mixer.check_split(ranks) or self.feed_forward.check_split(ranks)

    def weight_bytes(self, layer: str, ranks: Ranks, method: LinearMethod) -> int:
        return self.mixer.weight_bytes(layer, ranks, method) + self.feed_forward.weight_bytes(layer, ranks, method)


class DecoderLayer:
    def __init__(self, spec: LayerSpec, context: BuildContext, layer: str, hidden_size: int) -> None:
        input_norm = spec.norm.build(context.weights, f"{layer}.{INPUT_NORM}", hidden_size)
        post_attention_norm = spec.norm.build(context.weights, f"{layer}.{POST_ATTENTION_NORM}", hidden_size)
        self.mixer = spec.mixer.build(context, layer, input_norm)
        self.feed_forward = spec.feed_forward.build(context, layer, post_attention_norm)
        self._attn_tp_group = context.ranks.attn_tp_group
        self._scale = spec.residual_scale
        # A block's last product can do the residual add unless a scale, or DP attention's exchange, comes between.
        self._mixer_adds = self._scale == 1
        self._feed_forward_adds = self._scale == 1 and context.ranks.dp_group.size == 1

    def __call__(self, hidden: Tensor, metadata: BatchMetadata, dp: DpCommunicator, token_slots: Tensor) -> Tensor:
        # The first rank alone adds the residual, so the all-reduce gives the new stream. The next product norms it.
        group = self._attn_tp_group
        if self._mixer_adds:
            hidden = group.all_reduce(self.mixer(hidden, metadata, residual=None if group.rank else hidden))
        else:
            hidden.add_(group.all_reduce(self.mixer(hidden, metadata)), alpha=self._scale)

        if self._feed_forward_adds:
            return group.all_reduce(self.feed_forward(hidden, token_slots, residual=None if group.rank else hidden))
        output = dp.combine(self.feed_forward(dp.gather(hidden), token_slots))
        hidden[: len(output)].add_(output, alpha=self._scale)
        return hidden
