"""Grouped-query attention whose QK norm spans all heads at once, as in MiniMax-M2."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine.kernels.norm import rms_norm
from engine.layers.attention import Attention, AttentionSpec
from engine.layers.context import BuildContext
from engine.layers.norm import NormSpec, RMSNorm
from engine.metadata import BatchMetadata


@dataclass(frozen=True, kw_only=True)
class WideNormAttentionSpec(AttentionSpec):
    wide_norm: NormSpec
    """One norm over all of a row's queries, and one over all of its keys."""

    def build(self, context: BuildContext, layer: str, norm: RMSNorm) -> "WideNormAttention":
        return WideNormAttention(self, context, layer, norm)


class WideNormAttention(Attention):
    def __init__(self, spec: WideNormAttentionSpec, context: BuildContext, layer: str, norm: RMSNorm) -> None:
        super().__init__(spec, context, layer, norm)
        self._group = context.ranks.attn_tp_group
        self._wide_eps = spec.wide_norm.eps
        self._wide_weights = []  # of this rank's queries and keys, in the order of the projection's rows
        for module, num_heads in (("q_norm", spec.num_heads), ("k_norm", spec.num_kv_heads)):
            whole = spec.wide_norm.build(context.weights, f"{layer}.self_attn.{module}", num_heads * spec.head_dim)
            own_heads = whole.weight.view(num_heads, -1)[self._group.partition(num_heads)]
            self._wide_weights.append(own_heads[:, spec.rope.head_order()].flatten())

    def store_projected(self, qkv: Tensor, metadata: BatchMetadata) -> Tensor:
        sizes = [len(weight) for weight in self._wide_weights]
        parts = qkv[:, : sum(sizes)].split(sizes, dim=1)
        if self._group.size == 1:
            for part, weight in zip(parts, self._wide_weights, strict=True):
                rms_norm(part, self._wide_eps, weight, out=part)
        else:
            # The mean of the ranks' means is the mean over all heads, even where KV heads are repeated.
            mean_squares = torch.stack([part.float().square().mean(1, keepdim=True) for part in parts])
            scales = (self._group.all_reduce(mean_squares) / self._group.size + self._wide_eps).rsqrt()
            for part, scale, weight in zip(parts, scales, self._wide_weights, strict=True):
                part.copy_(part * scale * weight)
        return super().store_projected(qkv, metadata)
