"""Multi-head latent attention (MLA). The cache holds one latent and one RoPE key a token, which all heads share.

It always runs in the absorbed form: the keys' up projection is applied to the queries, and the values' to the output.
The latent is cached at unit RMS, with its norm's weight folded into both, so an FP8 cache needs no scale.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine.cache import PagedCacheSpec
from engine.kernels.latent.dense import latent_attention
from engine.kernels.latent.heads import LatentQueries, absorb_queries
from engine.kernels.latent.store import Rotation, store_latents
from engine.layers.base import indivisible
from engine.layers.context import BuildContext
from engine.layers.linear import LinearMethod, LinearPart, LinearSpec
from engine.layers.norm import NormSpec, RMSNorm
from engine.layers.rotary import RopeSpec
from engine.metadata import BatchMetadata
from engine.parallel import ProcessGroup, Ranks


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    hidden_size: int
    num_heads: int
    q_lora_rank: int | None
    """`None` if the queries come straight from `q_proj`."""
    kv_lora_rank: int
    nope_dim: int
    """The part of a query or key head that does not rotate."""
    value_dim: int
    rope: RopeSpec
    """Of the part that does."""
    rope_interleaved: bool
    softmax_scale: float
    latent_norm: NormSpec

    def build(self, context: BuildContext, layer: str, norm: RMSNorm) -> "LatentAttention":
        return LatentAttention(self, context, layer, norm)

    def check_split(self, ranks: Ranks) -> str | None:
        return indivisible(self.num_heads, "attention heads", ranks.attn_tp_group.size)

    def cache_spec(self, ranks: Ranks, dtype: torch.dtype, kv_dtype: torch.dtype) -> PagedCacheSpec:
        """Every rank of a group holds all of it."""
        return PagedCacheSpec(planes=((self.entry_size,),), dtype=kv_dtype)

    def weight_bytes(self, layer: str, ranks: Ranks, method: LinearMethod) -> int:
        group = ranks.attn_tp_group
        linears = (self.input_proj(layer, group), self.q_b_proj(layer, group), self.o_proj(layer, group))
        up_projections = group.local_count(self.num_heads) * (self.nope_dim + self.value_dim) * self.kv_lora_rank
        return sum(map(method.weight_bytes, filter(None, linears))) + up_projections * method.dtype.itemsize

    def activations_per_row(self, ranks: Ranks) -> int:
        per_head = self.qk_dim + self.rope.rotary_dim + 2 * self.kv_lora_rank + self.value_dim
        return ranks.attn_tp_group.local_count(self.num_heads) * per_head + 2 * self.query_size(ranks) + self.entry_size

    def retained_per_row(self, ranks: Ranks) -> int:
        return 0

    def query_size(self, ranks: Ranks) -> int:
        """Of a row of what `store_kv` returns."""
        return self.q_lora_rank or ranks.attn_tp_group.local_count(self.num_heads) * self.qk_dim

    @property
    def qk_dim(self) -> int:
        return self.nope_dim + self.rope.rotary_dim

    @property
    def entry_size(self) -> int:
        return self.kv_lora_rank + self.rope.rotary_dim

    def input_proj(self, layer: str, group: ProcessGroup) -> LinearSpec:
        """The queries or their latent, and then the cache's entry."""
        if self.q_lora_rank is None:
            queries = self._query_heads(f"{layer}.self_attn.q_proj", group)
        else:
            queries = LinearPart(f"{layer}.self_attn.q_a_proj", self.q_lora_rank)
        entry = LinearPart(f"{layer}.self_attn.kv_a_proj_with_mqa", self.entry_size)
        return LinearSpec((queries, entry), self.hidden_size)

    def q_b_proj(self, layer: str, group: ProcessGroup) -> LinearSpec | None:
        if self.q_lora_rank is None:
            return None
        return LinearSpec((self._query_heads(f"{layer}.self_attn.q_b_proj", group),), self.q_lora_rank)

    def o_proj(self, layer: str, group: ProcessGroup) -> LinearSpec:
        in_features = self.num_heads * self.value_dim
        columns = group.partition(self.num_heads, self.value_dim)
        return LinearSpec.single(f"{layer}.self_attn.o_proj", self.hidden_size, in_features, columns=columns)

    def _query_heads(self, module: str, group: ProcessGroup) -> LinearPart:
        return LinearPart(module, self.num_heads * self.qk_dim, group.partition(self.num_heads, self.qk_dim))


class LatentAttention:
    """Its two halves, `store_kv` and `attend`, are separate so that a draft can stop between them."""

    plane: Tensor  # [pages, page_size, entry_size], set when the pool is allocated

    def __init__(self, spec: LatentAttentionSpec, context: BuildContext, layer: str, norm: RMSNorm) -> None:
        weights = context.weights
        group = context.ranks.attn_tp_group
        module = f"{layer}.self_attn"
        self.spec = spec
        self.cache_spec = spec.cache_spec(context.ranks, context.options.dtype, context.options.kv_dtype)
        self.input_proj = context.linear(spec.input_proj(layer, group), norm.weight)
        self.o_proj = context.linear(spec.o_proj(layer, group))
        self.rotation = Rotation(context.rope_table(spec.rope), spec.rope_interleaved)
        self.input_eps = norm.eps

        self.q_norm = None
        self.q_b_proj = None
        if q_b_proj := spec.q_b_proj(layer, group):
            self.q_norm = spec.latent_norm.build(weights, f"{module}.q_a_layernorm", q_b_proj.in_features).weight
            self.q_b_proj = context.linear(q_b_proj)

        # Each head has a product of its own with these, so they are expanded if the checkpoint quantises them.
        kv_norm = spec.latent_norm.build(weights, f"{module}.kv_a_layernorm", spec.kv_lora_rank)
        head_rows = spec.nope_dim + spec.value_dim
        shape = (spec.num_heads * head_rows, spec.kv_lora_rank)
        own_rows = group.partition(spec.num_heads, head_rows)
        up = weights.take(f"{module}.kv_b_proj.weight", *shape, scale=kv_norm.weight, part=(own_rows,))
        key_up, value_up = up.unflatten(0, (-1, head_rows)).tensor_split([spec.nope_dim], dim=1)
        self.key_up = key_up.mT.contiguous()  # [heads, kv_lora_rank, nope_dim]
        self.value_up = value_up.contiguous()  # [heads, value_dim, kv_lora_rank]

    def bind_planes(self, planes: list[Tensor]) -> None:
        self.plane = planes[0]

    def __call__(self, hidden: Tensor, metadata: BatchMetadata, residual: Tensor | None = None) -> Tensor:
        return self.attend(self.store_kv(hidden, metadata), metadata, residual)

    def store_kv(self, x: Tensor, metadata: BatchMetadata, normed: bool = False) -> Tensor:
        """Write the rows' entries. Returns the queries' latent, if they have one. `normed` says `x` has unit RMS."""
        projected = self.input_proj(x, norm_eps=None if normed else self.input_eps)
        return store_latents(projected, metadata, self.rotation, self.plane, self.spec.latent_norm.eps, self.q_norm)

    def attend(self, queries: Tensor, metadata: BatchMetadata, residual: Tensor | None = None) -> Tensor:
        """Attention and the output projection, for what `store_kv` returned."""
        if self.q_b_proj is not None:
            queries = self.q_b_proj(queries)
        heads = queries.unflatten(1, (-1, self.spec.qk_dim))
        absorbed = absorb_queries(heads, self.key_up, metadata.positions, self.rotation)
        return self.o_proj(self.attend_absorbed(absorbed, metadata).flatten(1), residual=residual)

    def attend_absorbed(self, queries: LatentQueries, metadata: BatchMetadata) -> Tensor:
        return latent_attention(self.plane, queries, metadata, self.spec.softmax_scale, self.value_up)
