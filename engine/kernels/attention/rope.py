"""QK norm, RoPE and the write to the KV cache, in one pass over a fused QKV projection."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.e4m3 import encode, encode_torch
from engine.kernels.norm import unit_rms
from engine.metadata import BatchMetadata


class KVCache(NamedTuple):
    """One layer's share of the pool."""

    keys: Tensor  # [pages, page_size, kv_heads, head_dim]
    values: Tensor
    scales: Tensor | None = None
    """[2, kv_heads] float32, for an FP8 cache. It holds keys divided by row 0, and values divided by row 1."""

    def planes(self) -> tuple[Tensor, Tensor]:
        """The keys and values, with FP8 codes as bytes."""
        if self.scales is None:
            return self.keys, self.values
        return self.keys.view(torch.uint8), self.values.view(torch.uint8)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotate the halves of the last axis. `angles` holds the cosines and then the sines, and broadcasts over `x`."""
    cos, sin = angles.chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


def rope_store_torch(
    qkv: Tensor,
    metadata: BatchMetadata,
    cos_sin: Tensor,
    kv: KVCache,
    norm_weights: Tensor | None,
    eps: float,
    norm_values: bool = False,
) -> Tensor:
    """Write each row's key and value to the cache, and return the queries, [rows, heads * head_dim].

    `qkv` may be a column slice, and may hold no queries at all. `cos_sin` is [positions, head_dim] float32.
    `norm_weights` is [2, head_dim]: the weights of the query norm and the key norm. `norm_values` scales each head of
    the values to unit RMS.
    """
    kv_heads, head_dim = kv.keys.shape[2:]
    scratch_key = ("rope", id(cos_sin))
    if scratch_key not in metadata.scratch:
        angles = cos_sin.index_select(0, metadata.positions)
        cos, sin = angles[:, None].unflatten(2, (2, -1)).chunk(2, dim=2)
        metadata.scratch[scratch_key] = cos, torch.cat([-sin, sin], dim=2), metadata.slot_mapping.long()
    cos, signed_sin, slot_mapping = metadata.scratch[scratch_key]

    queries_and_keys, values = qkv.unflatten(1, (-1, head_dim)).tensor_split([-kv_heads], dim=1)
    if norm_weights is not None:
        queries_and_keys = unit_rms(queries_and_keys, eps)
        queries_and_keys[:, :-kv_heads] *= norm_weights[0]
        queries_and_keys[:, -kv_heads:] *= norm_weights[1]
    if norm_values:
        values = unit_rms(values, eps).to(qkv.dtype)
    halves = queries_and_keys.float().unflatten(2, (2, -1))
    rotated = (halves * cos).addcmul_(halves.flip(2), signed_sin).flatten(2).to(qkv.dtype)
    queries, keys = rotated.tensor_split([-kv_heads], dim=1)

    if kv.scales is not None:
        keys = encode_torch(keys / kv.scales[0, :, None])
        values = encode_torch(values / kv.scales[1, :, None])
    key_plane, value_plane = kv.planes()
    key_plane.view(-1, kv_heads, head_dim).index_copy_(0, slot_mapping, keys)
    value_plane.view(-1, kv_heads, head_dim).index_copy_(0, slot_mapping, values)
    return queries.flatten(1).contiguous()


@triton.jit
def _to_fp8(values: Value, scale: Value, DTYPE: tl.constexpr) -> Value:
    """The codes for `values`, which are first rounded to the model's type, as in a cache of that type."""
    return encode(tl.div_rn(values.to(DTYPE).to(tl.float32), scale))


@triton.jit
def _rope_store(
    qkv: Value, positions: Value, slot_mapping: Value, cos_sin: Value, norm_weights: Value,
    queries: Value, keys: Value, values: Value, kv_scales: Value, qkv_stride: Value, eps: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, NORM_VALUES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row and KV head."""
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    source = qkv + row * qkv_stride
    cache_offset = (tl.load(slot_mapping + row).to(tl.int64) * KV_HEADS + kv_head) * HEAD_DIM
    half_dims = tl.arange(0, BLOCK_HALF)[None, :]
    angles = cos_sin + tl.load(positions + row) * HEAD_DIM + half_dims
    cos = tl.load(angles, mask=half_dims < HEAD_DIM // 2, other=0.0)
    sin = tl.load(angles + HEAD_DIM // 2, mask=half_dims < HEAD_DIM // 2, other=0.0)
    dims = tl.arange(0, 2 * BLOCK_HALF)
    value = tl.load(source + ((GROUP + 1) * KV_HEADS + kv_head) * HEAD_DIM + dims, mask=dims < HEAD_DIM)
    if NORM_VALUES:
        value = tl.where(dims < HEAD_DIM, value.to(tl.float32), 0.0)
        value *= tl.rsqrt(tl.sum(value * value) / HEAD_DIM + eps)

    # One tile holds the GROUP query heads that share this KV head, and then the key.
    head = tl.arange(0, BLOCK_HEADS)[:, None]
    is_query = head < GROUP
    head_offset = tl.where(is_query, kv_head * GROUP + head, GROUP * KV_HEADS + kv_head) * HEAD_DIM
    target = queries + row * GROUP * KV_HEADS * HEAD_DIM + head_offset
    if kv_scales is None:
        target = tl.where(is_query, target, keys + cache_offset)
    live = (head <= GROUP) & (half_dims < HEAD_DIM // 2)
    low = tl.load(source + head_offset + half_dims, mask=live, other=0.0).to(tl.float32)
    high = tl.load(source + head_offset + HEAD_DIM // 2 + half_dims, mask=live, other=0.0).to(tl.float32)
    if norm_weights is not None:
        inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, 1) / HEAD_DIM + eps)[:, None]
        weights = norm_weights + tl.where(is_query, 0, HEAD_DIM) + half_dims
        low *= inverse_rms * tl.load(weights, mask=live).to(tl.float32)
        high *= inverse_rms * tl.load(weights + HEAD_DIM // 2, mask=live).to(tl.float32)
    rotated_low = low * cos - high * sin
    rotated_high = high * cos + low * sin

    if kv_scales is not None:
        DTYPE: tl.constexpr = qkv.dtype.element_ty
        key_scale = tl.load(kv_scales + kv_head)
        key_target = keys + cache_offset + tl.zeros_like(head) + half_dims
        tl.store(key_target, _to_fp8(rotated_low, key_scale, DTYPE), mask=live & ~is_query)
        tl.store(key_target + HEAD_DIM // 2, _to_fp8(rotated_high, key_scale, DTYPE), mask=live & ~is_query)
        live &= is_query
        value = _to_fp8(value, tl.load(kv_scales + KV_HEADS + kv_head), DTYPE)
    tl.store(target + half_dims, rotated_low, mask=live)
    tl.store(target + HEAD_DIM // 2 + half_dims, rotated_high, mask=live)
    tl.store(values + cache_offset + dims, value, mask=dims < HEAD_DIM)


def rope_store_triton(
    qkv: Tensor,
    metadata: BatchMetadata,
    cos_sin: Tensor,
    kv: KVCache,
    norm_weights: Tensor | None,
    eps: float,
    norm_values: bool = False,
) -> Tensor:
    kv_heads, head_dim = kv.keys.shape[2:]
    group = qkv.shape[1] // (kv_heads * head_dim) - 2
    queries = qkv.new_empty(len(qkv), group * kv_heads * head_dim)
    launch(
        _rope_store, (len(qkv), kv_heads), qkv, metadata.positions, metadata.slot_mapping, cos_sin, norm_weights,
        queries, *kv.planes(), kv.scales, qkv.stride(0), eps,
        KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, NORM_VALUES=norm_values,
        BLOCK_HEADS=next_power_of_2(group + 1), BLOCK_HALF=next_power_of_2(head_dim // 2), num_warps=2,
    )  # fmt: skip
    return queries


rope_store = twins(rope_store_torch, rope_store_triton)
