"""Grouped-query attention over the paged KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine.cache import PagedCacheSpec
from engine.kernels.attention.paged import AttentionParams
from engine.kernels.attention.rope import KVCache, rope_store
from engine.kernels.recurrent.gate import gate
from engine.layers.base import indivisible
from engine.layers.context import BuildContext
from engine.layers.kv_scales import read_kv_scales
from engine.layers.linear import LinearMethod, LinearPart, LinearSpec
from engine.layers.norm import NormSpec, RMSNorm
from engine.layers.rotary import RopeSpec
from engine.metadata import BatchMetadata
from engine.parallel import ProcessGroup, Ranks


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeSpec
    window: int = 0
    """The sliding window in tokens, or 0 for full attention."""
    softmax_scale: float | None = None
    """`None` is 1 / sqrt(head_dim)."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: NormSpec | None = None
    """A norm over each head of the queries and the keys."""
    value_norm: bool = False
    """Whether each head of the values is scaled to unit RMS too, with the `eps` of `qk_norm` and no weight."""
    values_from_keys: bool = False
    """Whether `k_proj` gives the values too, before their norm. The checkpoint then has no `v_proj`."""
    sinks: bool = False
    """Whether each head's softmax has one more logit, which is learnt and has no value."""
    output_gate: bool = False
    """Whether `q_proj` also gives each head a sigmoid gate for its output."""
    input_size: int | None = None
    """`None` is `hidden_size`. EAGLE-3's input is wider."""

    def build(self, context: BuildContext, layer: str, norm: RMSNorm) -> "Attention":
        return Attention(self, context, layer, norm)

    def check_split(self, ranks: Ranks) -> str | None:
        size = ranks.attn_tp_group.size
        replicated = size % self.num_kv_heads == 0
        kv_problem = None if replicated else indivisible(self.num_kv_heads, "KV heads", size)
        return indivisible(self.num_heads, "attention heads", size) or kv_problem

    def cache_spec(self, ranks: Ranks, dtype: torch.dtype, kv_dtype: torch.dtype) -> PagedCacheSpec:
        shape = (ranks.attn_tp_group.local_count(self.num_kv_heads), self.head_dim)
        return PagedCacheSpec(planes=(shape, shape), dtype=kv_dtype, window=self.window)

    def weight_bytes(self, layer: str, ranks: Ranks, method: LinearMethod) -> int:
        group = ranks.attn_tp_group
        return method.weight_bytes(self.qkv_proj(layer, group)) + method.weight_bytes(self.o_proj(layer, group))

    def activations_per_row(self, ranks: Ranks) -> int:
        return 4 * (self.num_heads + self.num_kv_heads) * self.head_dim

    def retained_per_row(self, ranks: Ranks) -> int:
        return 0

    def query_size(self, ranks: Ranks) -> int:
        """Of a row of what `store_kv` returns."""
        return ranks.attn_tp_group.local_count(self.num_heads) * self.query_head_size

    @property
    def query_head_size(self) -> int:
        """A head's query, and its gate if it has one."""
        return self.head_dim * (2 if self.output_gate else 1)

    def qkv_proj(self, layer: str, group: ProcessGroup) -> LinearSpec:
        kv_size = self.num_kv_heads * self.head_dim
        kv_rows = group.partition(self.num_kv_heads, self.head_dim)
        q_rows = group.partition(self.num_heads, self.query_head_size)
        v_proj = "k_proj" if self.values_from_keys else "v_proj"
        parts = (
            LinearPart(f"{layer}.self_attn.q_proj", self.num_heads * self.query_head_size, q_rows),
            LinearPart(f"{layer}.self_attn.k_proj", kv_size, kv_rows),
            LinearPart(f"{layer}.self_attn.{v_proj}", kv_size, kv_rows),
        )
        return LinearSpec(parts, self.input_size or self.hidden_size, self.qkv_bias, row_order=self._row_order(group))

    def o_proj(self, layer: str, group: ProcessGroup) -> LinearSpec:
        in_features = self.num_heads * self.head_dim
        columns = group.partition(self.num_heads, self.head_dim)
        return LinearSpec.single(f"{layer}.self_attn.o_proj", self.hidden_size, in_features, self.output_bias, columns)

    def _row_order(self, group: ProcessGroup) -> Tensor | None:
        """Puts the fused rows in the order queries, keys, values, gates, with heads permuted for partial RoPE."""
        if not self.output_gate and self.rope.rotary_dim == self.head_dim:
            return None
        q_size = group.local_count(self.num_heads) * self.query_head_size
        kv_size = group.local_count(self.num_kv_heads) * self.head_dim
        q_rows, k_rows, v_rows = torch.arange(q_size + 2 * kv_size).split([q_size, kv_size, kv_size])
        queries, gates = q_rows.view(-1, self.query_head_size).tensor_split([self.head_dim], dim=1)
        keys = k_rows.view(-1, self.head_dim)
        head_order = self.rope.head_order()
        return torch.cat([queries[:, head_order].flatten(), keys[:, head_order].flatten(), v_rows, gates.flatten()])


class Attention:
    """Its two halves, `store_kv` and `attend`, are separate so that a draft can stop between them."""

    kv: KVCache  # set when the pool is allocated

    def __init__(self, spec: AttentionSpec, context: BuildContext, layer: str, norm: RMSNorm) -> None:
        options = context.options
        group = context.ranks.attn_tp_group
        self.spec = spec
        self.cache_spec = spec.cache_spec(context.ranks, options.dtype, options.kv_dtype)
        self.qkv_proj = context.linear(spec.qkv_proj(layer, group), norm.weight)
        self.o_proj = context.linear(spec.o_proj(layer, group))
        self.cos_sin = context.rope_table(spec.rope)
        self._input_eps = norm.eps
        self._gate_size = group.local_count(spec.num_heads) * spec.head_dim if spec.output_gate else 0
        self._backend = options.attention_backend

        sinks = None
        if spec.sinks:
            own_part = (group.partition(spec.num_heads),)
            sinks = context.weights.stored(f"{layer}.self_attn.sinks", spec.num_heads, part=own_part).float()
        self._params = AttentionParams(spec.window, spec.softmax_scale, sinks)

        self._kv_scales = None
        if options.kv_dtype == torch.float8_e4m3fn:
            own_heads = group.partition(spec.num_kv_heads)
            self._kv_scales = read_kv_scales(context.weights, layer, spec.num_kv_heads, own_heads)

        self._qk_norm_weights = None  # [2, head_dim]
        self._qk_eps = 0.0
        if spec.qk_norm is not None:
            modules = (f"{layer}.self_attn.q_norm", f"{layer}.self_attn.k_norm")
            norms = [spec.qk_norm.build(context.weights, module, spec.head_dim).weight for module in modules]
            self._qk_norm_weights = torch.stack(norms)[:, spec.rope.head_order()].contiguous()
            self._qk_eps = spec.qk_norm.eps

    def bind_planes(self, planes: list[Tensor]) -> None:
        self.kv = KVCache(planes[0], planes[1], self._kv_scales)

    def __call__(self, hidden: Tensor, metadata: BatchMetadata, residual: Tensor | None = None) -> Tensor:
        return self.attend(self.store_kv(hidden, metadata), metadata, residual)

    def store_kv(self, x: Tensor, metadata: BatchMetadata, normed: bool = False) -> Tensor:
        """Write the rows' KV. Returns their queries, followed by any gates. `normed` says that `x` has unit RMS."""
        qkv = self.qkv_proj(x, norm_eps=None if normed else self._input_eps)
        if not self._gate_size:
            return self.store_projected(qkv, metadata)
        qkv, gates = qkv.tensor_split([-self._gate_size], dim=1)
        return torch.cat([self.store_projected(qkv, metadata), gates], dim=1)

    def store_projected(self, qkv: Tensor, metadata: BatchMetadata) -> Tensor:
        """QK norm, RoPE and the write to the cache. `qkv` may hold keys and values alone."""
        return rope_store(
            qkv, metadata, self.cos_sin, self.kv, self._qk_norm_weights, self._qk_eps, self.spec.value_norm
        )

    def attend(self, queries: Tensor, metadata: BatchMetadata, residual: Tensor | None = None) -> Tensor:
        """Attention and the output projection, for what `store_kv` returned."""
        if self._gate_size:
            queries, gates = queries.chunk(2, dim=1)
            attended = self._backend(queries.contiguous(), metadata, self.kv, self._params)
            attended = gate(attended, gates, self.spec.head_dim)
        else:
            attended = self._backend(queries, metadata, self.kv, self._params)
        return self.o_proj(attended, residual=residual)
