"""Grouped-query attention over the paged pool."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import Weights
from engine.kernels.attention.rope import KVCache, rope_store
from engine.layers.projection import Projection
from engine.metadata import BatchMetadata
from engine.parallel import SOLO_GROUP, ProcessGroup

Attend = Callable[[Tensor, BatchMetadata, KVCache, int], Tensor]


class Attention:
    """`norm` is the weight of the norm ahead of the layer, and its length is the input's width."""

    # Set when the pool is allocated.
    kv: KVCache
    attend: Attend

    def __init__(
        self,
        weights: Weights,
        layer: str,
        spec: DecoderSpec,
        norm: Tensor,
        rope: Tensor,
        window: int = 0,
        team: ProcessGroup = SOLO_GROUP,
    ) -> None:
        self.rope, self.window, self.team = rope, window, team
        heads, kv_heads = (own.stop - own.start for own in (team.share(spec.heads), team.share(spec.kv_heads)))
        self.spec, name = replace(spec, heads=heads, kv_heads=kv_heads), f"{layer}.self_attn"
        self._load_inputs(weights, name, spec, norm)
        output, own = {f"{name}.o_proj": spec.width}, self._rows(spec.heads, spec.head_dim)
        self.output = Projection.load(weights, output, spec.heads * spec.head_dim, spec.output_bias, columns=own)

    def _load_inputs(self, weights: Weights, name: str, spec: DecoderSpec, norm: Tensor) -> None:
        dim = spec.head_dim
        parts = {f"{name}.q_proj": spec.heads * dim} | {f"{name}.{x}_proj": spec.kv_heads * dim for x in "kv"}
        own = self._rows(spec.heads, dim), *[self._rows(spec.kv_heads, dim)] * 2
        self.qkv = Projection.load(weights, parts, len(norm), spec.qkv_bias, norm, rows=own)
        self.qk_norms = None
        if spec.qk_norm:
            self.qk_norms = torch.stack([weights.take(f"{name}.{x}_norm.weight", dim) for x in "qk"])

    def _rows(self, heads: int, dim: int) -> slice:
        """This rank's, of a projection to so many heads."""
        own = self.team.share(heads)
        return slice(own.start * dim, own.stop * dim)

    @property
    def query_width(self) -> int:
        """Of what `store` returns."""
        return self.spec.heads * self.spec.head_dim

    def mix(self, hidden: Tensor, rows: BatchMetadata) -> None:
        """Add the layer's output to `hidden`."""
        self.add_to(hidden, self.store(hidden, rows), rows)

    def store(self, x: Tensor, rows: BatchMetadata, normed: bool = False) -> Tensor:
        """Write the rows' KV and return their queries."""
        qkv = self.qkv(x, norm_eps=None if normed else self.spec.eps)
        return rope_store(qkv, rows, self.rope, self.kv, self.qk_norms, self.spec.eps)

    def add_to(self, hidden: Tensor, queries: Tensor, rows: BatchMetadata) -> None:
        self.output.add_to(hidden, self.attend(queries, rows, self.kv, self.window), self.team)
