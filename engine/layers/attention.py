"""Grouped-query attention over the paged pool."""

import torch
from torch import Tensor

from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import Weights
from engine.kernels.attention import attention
from engine.kernels.rope import KV, rope_store
from engine.kernels.rows import Rows
from engine.layers.projection import Projection
from engine.protocol import SCRATCH_PAGE


class Attention:
    """`norm` is the weight of the norm ahead of the layer, and its length is the input's width."""

    kv: KV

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

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.spec.kv_heads * self.spec.head_dim * self.qkv.weight.element_size()

    def allocate(self, pages: int, page_size: int) -> None:
        """Make this layer's share of the pool. Only written cells are ever read, so it is not cleared."""
        pool = self.qkv.weight.new_empty(2, pages, page_size, self.spec.kv_heads, self.spec.head_dim)
        pool[:, SCRATCH_PAGE] = 0
        self.kv = KV(*pool)

    def store(self, x: Tensor, rows: Rows, normed: bool = False) -> Tensor:
        """Write the rows' KV and return their queries."""
        qkv = self.qkv(x, norm_eps=None if normed else self.spec.eps)
        return rope_store(qkv, rows, self.rope, self.kv, self.qk_norms, self.spec.eps)

    def add_to(self, hidden: Tensor, queries: Tensor, rows: Rows) -> None:
        self.output(attention(queries, rows, self.kv, self.window), residual=hidden)
