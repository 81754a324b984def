"""Grouped-query attention over the paged pool."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import Weights
from engine.kernels.rope import KV, rope_store
from engine.kernels.rows import Rows
from engine.layers.projection import Projection
from engine.parallel import ALONE, Team

Attend = Callable[[Tensor, Rows, KV, int], Tensor]


class Attention:
    """`norm` is the weight of the norm ahead of the layer, and its length is the input's width."""

    # Set when the pool is allocated.
    kv: KV
    attend: Attend

    def __init__(
        self,
        weights: Weights,
        layer: str,
        spec: DecoderSpec,
        norm: Tensor,
        rope: Tensor,
        window: int = 0,
        team: Team = ALONE,
    ) -> None:
        name, dim, shares = f"{layer}.self_attn", spec.head_dim, (team.share(spec.heads), team.share(spec.kv_heads))
        queries, keys = (slice(share.start * dim, share.stop * dim) for share in shares)
        parts = {f"{name}.q_proj": spec.heads * dim} | {f"{name}.{x}_proj": spec.kv_heads * dim for x in "kv"}
        self.qkv = Projection.load(weights, parts, len(norm), spec.qkv_bias, norm, rows=(queries, keys, keys))
        output = {f"{name}.o_proj": spec.width}
        self.output = Projection.load(weights, output, spec.heads * dim, spec.output_bias, columns=queries)
        self.qk_norms = None
        if spec.qk_norm:
            self.qk_norms = torch.stack([weights.take(f"{name}.{x}_norm.weight", spec.head_dim) for x in "qk"])
        heads, kv_heads = (share.stop - share.start for share in shares)
        self.spec = replace(spec, heads=heads, kv_heads=kv_heads)
        self.rope, self.window, self.team = rope, window, team

    def store(self, x: Tensor, rows: Rows, normed: bool = False) -> Tensor:
        """Write the rows' KV and return their queries."""
        qkv = self.qkv(x, norm_eps=None if normed else self.spec.eps)
        return rope_store(qkv, rows, self.rope, self.kv, self.qk_norms, self.spec.eps)

    def add_to(self, hidden: Tensor, queries: Tensor, rows: Rows) -> None:
        mixed = self.attend(queries, rows, self.kv, self.window)
        if self.team.size == 1:
            self.output(mixed, residual=hidden)
        else:
            hidden += self.team.sum(self.output(mixed))
