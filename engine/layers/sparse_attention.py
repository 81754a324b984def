"""DeepSeek sparse attention (DSA): latent attention over the tokens that a small indexer selects for each row."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from engine.cache import PagedCacheSpec
from engine.kernels.latent.heads import LatentQueries
from engine.kernels.latent.selection import Selection, select_tokens
from engine.kernels.latent.sparse import sparse_attention
from engine.kernels.latent.store import Rotation, rotate_heads, store_keys
from engine.layers.context import BuildContext
from engine.layers.latent_attention import LatentAttention, LatentAttentionSpec
from engine.layers.linear import LinearMethod, LinearSpec
from engine.layers.linear.dense import DenseMethod
from engine.layers.norm import RMSNorm
from engine.layers.rotary import RopeSpec
from engine.metadata import BatchMetadata
from engine.parallel import Ranks

_KEY_NORM_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class IndexerSpec:
    """It is not split: every rank of a group makes the same selection."""

    hidden_size: int
    q_lora_rank: int
    num_heads: int
    head_dim: int
    top_k: int
    rope: RopeSpec
    """Of a head's leading dimensions."""
    rope_interleaved: bool

    def linears(self, layer: str) -> tuple[LinearSpec, LinearSpec, LinearSpec]:
        """The projections to the queries, the key and the heads' weights."""
        module = f"{layer}.self_attn.indexer"
        return (
            LinearSpec.single(f"{module}.wq_b", self.num_heads * self.head_dim, self.q_lora_rank),
            LinearSpec.single(f"{module}.wk", self.head_dim, self.hidden_size),
            LinearSpec.single(f"{module}.weights_proj", self.num_heads, self.hidden_size),
        )


@dataclass(frozen=True, kw_only=True)
class SparseAttentionSpec(LatentAttentionSpec):
    indexer: IndexerSpec | None
    """`None` for a layer that reuses the selection of the last layer that has one."""

    def build(self, context: BuildContext, layer: str, norm: RMSNorm) -> "SparseAttention":
        return SparseAttention(self, context, layer, norm)

    def cache_spec(self, ranks: Ranks, dtype: torch.dtype, kv_dtype: torch.dtype) -> PagedCacheSpec:
        latent = super().cache_spec(ranks, dtype, kv_dtype)
        return latent if self.indexer is None else replace(latent, planes=(*latent.planes, (self.indexer.head_dim,)))

    def weight_bytes(self, layer: str, ranks: Ranks, method: LinearMethod) -> int:
        linears = self.indexer.linears(layer) if self.indexer else ()
        return super().weight_bytes(layer, ranks, method) + sum(map(method.weight_bytes, linears))

    def activations_per_row(self, ranks: Ranks) -> int:
        total = super().activations_per_row(ranks)
        if self.indexer is not None:
            total += 2 * (self.indexer.num_heads + 1) * self.indexer.head_dim
            total += 4 * self.indexer.top_k  # this selection and the one before, in int32
        return total

    def query_size(self, ranks: Ranks) -> int:
        return super().query_size(ranks) + (self.indexer.num_heads if self.indexer else 0)


class Indexer:
    plane: Tensor  # [pages, page_size, head_dim], set when the pool is allocated

    def __init__(self, spec: IndexerSpec, context: BuildContext, layer: str, norm: RMSNorm) -> None:
        weights = context.weights
        q_proj, k_proj, weights_proj = spec.linears(layer)
        self.spec = spec
        self.q_proj = context.linear(q_proj)
        self.k_proj = context.linear(k_proj, norm.weight)
        # As a router, it is small and decides much, so it is never quantised.
        self.weights_proj = DenseMethod(context.options.dtype).load(weights, weights_proj, norm.weight)
        self.k_norm_weight = weights.take(f"{layer}.self_attn.indexer.k_norm.weight", spec.head_dim)
        self.k_norm_bias = weights.take(f"{layer}.self_attn.indexer.k_norm.bias", spec.head_dim)
        self.rotation = Rotation(context.rope_table(spec.rope), spec.rope_interleaved)

    def store_keys(self, x: Tensor, norm_eps: float | None, metadata: BatchMetadata) -> Tensor:
        """Write the rows' keys, and return their heads' weights. No constant factor is applied: none would reorder."""
        keys = self.k_proj(x, norm_eps)
        keys = layer_norm(keys, keys.shape[1:], self.k_norm_weight, self.k_norm_bias, _KEY_NORM_EPS)
        store_keys(keys, metadata, self.rotation, self.plane)
        return self.weights_proj(x, norm_eps)

    def select(self, query_latent: Tensor, head_weights: Tensor, metadata: BatchMetadata) -> Selection:
        heads = self.q_proj(query_latent).unflatten(1, (-1, self.spec.head_dim))
        queries = rotate_heads(heads, metadata.positions, self.rotation)
        return select_tokens(queries, head_weights, metadata, self.plane, self.spec.top_k)


class SparseAttention(LatentAttention):
    def __init__(self, spec: SparseAttentionSpec, context: BuildContext, layer: str, norm: RMSNorm) -> None:
        super().__init__(spec, context, layer, norm)
        self.indexer = None if spec.indexer is None else Indexer(spec.indexer, context, layer, norm)

    def bind_planes(self, planes: list[Tensor]) -> None:
        super().bind_planes(planes)
        if self.indexer is not None:
            self.indexer.plane = planes[1]

    def store_kv(self, x: Tensor, metadata: BatchMetadata, normed: bool = False) -> Tensor:
        """The queries' latent is followed by the weights of any indexer's heads."""
        query_latent = super().store_kv(x, metadata, normed)
        if self.indexer is None:
            return query_latent
        head_weights = self.indexer.store_keys(x, None if normed else self.input_eps, metadata)
        return torch.cat([query_latent, head_weights], dim=1)

    def attend(self, queries: Tensor, metadata: BatchMetadata, residual: Tensor | None = None) -> Tensor:
        if self.indexer is not None:
            queries, head_weights = queries.tensor_split([self.indexer.spec.q_lora_rank], dim=1)
            queries = queries.contiguous()
            metadata.scratch[Selection] = self.indexer.select(queries, head_weights, metadata)
        return super().attend(queries, metadata, residual)

    def attend_absorbed(self, queries: LatentQueries, metadata: BatchMetadata) -> Tensor:
        return sparse_attention(
            self.plane, queries, metadata.scratch[Selection], self.spec.softmax_scale, self.value_up
        )
