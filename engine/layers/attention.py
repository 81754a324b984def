"""Grouped-query attention over the paged pool."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import Weights
from engine.kernels.rope import KV, rope_store
from engine.kernels.rows import Rows
from engine.layers.projection import Projection

Attend = Callable[[Tensor, Rows, KV, int], Tensor]


class Attention:
    """`norm` is the weight of the norm ahead of the layer, and its length is the input's width."""

    # Set when the pool is allocated.
    kv: KV
    attend: Attend

    def __init__(
        self, weights: Weights, layer: str, spec: DecoderSpec, norm: Tensor, rope: Tensor, window: int = 0
    ) -> None:
        name, queries, keys = f"{layer}.self_attn", spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        parts = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self.qkv = Projection.load(weights, parts, len(norm), spec.qkv_bias, norm)
        self.output = Projection.load(weights, {f"{name}.o_proj": spec.width}, queries, spec.output_bias)
        self.qk_norms = None
        if spec.qk_norm:
            self.qk_norms = torch.stack([weights.take(f"{name}.{x}_norm.weight", spec.head_dim) for x in "qk"])
        self.spec, self.rope, self.window = spec, rope, window

    def store(self, x: Tensor, rows: Rows, normed: bool = False) -> Tensor:
        """Write the rows' KV and return their queries."""
        qkv = self.qkv(x, norm_eps=None if normed else self.spec.eps)
        return rope_store(qkv, rows, self.rope, self.kv, self.qk_norms, self.spec.eps)

    def add_to(self, hidden: Tensor, queries: Tensor, rows: Rows) -> None:
        self.output(self.attend(queries, rows, self.kv, self.window), residual=hidden)
