"""QK norm, RoPE and the KV store, in one pass over a fused QKV projection."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.norm import unit_rms
from engine.metadata import BatchMetadata


class KVCache(NamedTuple):
    """One layer's share of the pool."""

    keys: Tensor  # [pages, page_size, kv_heads, head_dim]
    values: Tensor


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotate the halves of the last axis. `angles` holds the cosines and then the sines, and broadcasts over `x`."""
    cos, sin = angles.chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


def rope_store_torch(
    qkv: Tensor, rows: BatchMetadata, table: Tensor, kv: KVCache, norms: Tensor | None, eps: float
) -> Tensor:
    """Store each row's key and value in its cell and return the queries, [rows, heads * head_dim].

    `qkv` may be a column slice, and may hold no queries at all.
    `table` is [positions, head_dim] float32. `norms` is [2, head_dim]: the weights of the query and key norms.
    """
    kv_heads, dim = kv.keys.shape[2:]
    if (key := ("rope", id(table))) not in rows.scratch:
        cos, sin = table.index_select(0, rows.positions)[:, None].unflatten(2, (2, -1)).chunk(2, dim=2)
        rows.scratch[key] = cos, torch.cat([-sin, sin], dim=2), rows.slot_mapping.long()
    cos, sin, cells = rows.scratch[key]
    both, values = qkv.unflatten(1, (-1, dim)).tensor_split([-kv_heads], dim=1)
    if norms is not None:
        both = unit_rms(both, eps)
        both[:, :-kv_heads] *= norms[0]
        both[:, -kv_heads:] *= norms[1]
    halves = both.float().unflatten(2, (2, -1))
    both = (halves * cos).addcmul_(halves.flip(2), sin).flatten(2).to(qkv.dtype)
    queries, keys = both.tensor_split([-kv_heads], dim=1)
    kv.keys.view(-1, kv_heads, dim).index_copy_(0, cells, keys)
    kv.values.view(-1, kv_heads, dim).index_copy_(0, cells, values)
    return queries.flatten(1).contiguous()


@triton.jit
def _rope_store(
    qkv: Value, positions: Value, cells: Value, table: Value, norms: Value,
    queries: Value, keys: Value, values: Value, stride: Value, eps: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    MEMBERS: tl.constexpr, HALF: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source = qkv + row * stride
    cell = (tl.load(cells + row).to(tl.int64) * KV_HEADS + head) * DIM
    lane = tl.arange(0, HALF)[None, :]
    angles = table + tl.load(positions + row) * DIM + lane
    cos = tl.load(angles, mask=lane < DIM // 2, other=0.0)
    sin = tl.load(angles + DIM // 2, mask=lane < DIM // 2, other=0.0)
    whole = tl.arange(0, 2 * HALF)
    value = tl.load(source + ((GROUP + 1) * KV_HEADS + head) * DIM + whole, mask=whole < DIM)

    # The group's queries and its key turn together, as the members of one tile.
    member = tl.arange(0, MEMBERS)[:, None]
    is_query = member < GROUP
    place = tl.where(is_query, head * GROUP + member, GROUP * KV_HEADS + head) * DIM
    target = tl.where(is_query, queries + row * GROUP * KV_HEADS * DIM + place, keys + cell)
    live = (member <= GROUP) & (lane < DIM // 2)
    low = tl.load(source + place + lane, mask=live, other=0.0).to(tl.float32)
    high = tl.load(source + place + DIM // 2 + lane, mask=live, other=0.0).to(tl.float32)
    if norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        weights = norms + tl.where(is_query, 0, DIM) + lane
        low *= scale * tl.load(weights, mask=live).to(tl.float32)
        high *= scale * tl.load(weights + DIM // 2, mask=live).to(tl.float32)
    tl.store(target + lane, low * cos - high * sin, mask=live)
    tl.store(target + DIM // 2 + lane, high * cos + low * sin, mask=live)
    tl.store(values + cell + whole, value, mask=whole < DIM)


def rope_store_triton(
    qkv: Tensor, rows: BatchMetadata, table: Tensor, kv: KVCache, norms: Tensor | None, eps: float
) -> Tensor:
    kv_heads, dim = kv.keys.shape[2:]
    group = qkv.shape[1] // (kv_heads * dim) - 2
    queries = qkv.new_empty(len(qkv), group * kv_heads * dim)
    launch(
        _rope_store, (len(qkv), kv_heads), qkv, rows.positions, rows.slot_mapping, table, norms, queries, *kv,
        qkv.stride(0), eps,
        KV_HEADS=kv_heads, GROUP=group, DIM=dim, MEMBERS=next_power_of_2(group + 1), HALF=next_power_of_2(dim // 2),
        num_warps=2,
    )  # fmt: skip
    return queries


rope_store = twins(rope_store_torch, rope_store_triton)
