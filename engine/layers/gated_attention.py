"""The attention of hybrid models: each head has a gate, and RoPE turns only the start of it."""

import torch
from torch import Tensor

from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import Weights
from engine.kernels.attention.rope import rope_store
from engine.kernels.recurrent.gate import gate
from engine.layers.attention import Attention
from engine.layers.projection import Projection
from engine.layers.rotary import lane_order
from engine.metadata import BatchMetadata


class GatedAttention(Attention):
    """Its queries carry their gates behind them."""

    def _load_inputs(self, weights: Weights, name: str, spec: DecoderSpec, norm: Tensor) -> None:
        dim, heads, kv_heads, lanes = spec.head_dim, self.spec.heads, self.spec.kv_heads, lane_order(spec)
        parts = {f"{name}.q_proj": 2 * spec.heads * dim} | {f"{name}.{x}_proj": spec.kv_heads * dim for x in "kv"}
        own = self._rows(spec.heads, 2 * dim), *[self._rows(spec.kv_heads, dim)] * 2
        stacked = torch.arange(2 * (heads + kv_heads) * dim).view(-1, dim)
        both, keys, values = stacked.split([2 * heads, kv_heads, kv_heads])
        order = torch.cat([both[::2, lanes], keys[:, lanes], values, both[1::2]]).flatten()
        self.qkv = Projection.load(weights, parts, len(norm), spec.qkv_bias, norm, rows=own, order=order)
        norms = [weights.norm(f"{name}.{x}_norm.weight", dim, spec.norm_offset) for x in "qk"]
        self.qk_norms = torch.stack(norms)[:, lanes].contiguous()

    @property
    def query_width(self) -> int:
        return 2 * super().query_width

    def store(self, x: Tensor, rows: BatchMetadata, normed: bool = False) -> Tensor:
        projected = self.qkv(x, norm_eps=None if normed else self.spec.eps)
        qkv, gates = projected.tensor_split([-self.spec.heads * self.spec.head_dim], dim=1)
        return torch.cat([rope_store(qkv, rows, self.rope, self.kv, self.qk_norms, self.spec.eps), gates], dim=1)

    def add_to(self, hidden: Tensor, queries: Tensor, rows: BatchMetadata) -> None:
        queries, gates = queries.chunk(2, dim=1)
        mixed = self.attend(queries.contiguous(), rows, self.kv, self.window)
        self.output.add_to(hidden, gate(mixed, gates, self.spec.head_dim), self.team)
