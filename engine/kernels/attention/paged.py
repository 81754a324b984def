"""Attention over paged KV, for prefill, decode and verify alike.

A tile packs the rows of one segment with the query heads that share a KV head, so a verify reads KV once, as a
decode does. When tiles are too few to fill the GPU, each tile's keys are split over several programs and merged.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.attention.rope import KVCache
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.tilings import AttentionTiling, attention_tiling
from engine.metadata import BatchMetadata


class AttentionParams(NamedTuple):
    window: int = 0  # each row sees only so many keys, its own included; 0 for all
    softmax_scale: float | None = None  # None is 1 / sqrt(head_dim)


AttentionBackend = Callable[[Tensor, BatchMetadata, KVCache, AttentionParams], Tensor]


class _Bundle(NamedTuple):
    """Segments of similar size, padded to one shape. Padding repeats a row or a cell of the same segment."""

    rows: Tensor  # [segments, width]
    cells: Tensor  # [segments * keys]
    mask: Tensor  # [segments, 1, width * group, keys], to add to the scores


def _bundle(rows: BatchMetadata, window: int, group: int, dtype: torch.dtype) -> list[_Bundle]:
    sizes, page_size, device = rows.cu_seqlens_q.diff(), rows.page_tables.page_size, rows.slots.device
    classes = defaultdict(list)
    for segment, (size, end) in enumerate(zip(sizes.tolist(), rows.seq_lens.tolist(), strict=True)):
        if size:
            classes[size.bit_length(), max(end, 128).bit_length()].append(segment)
    bundles = []
    for members in classes.values():
        size, end = sizes[members, None], rows.seq_lens[members, None]
        index = rows.cu_seqlens_q[members, None] + torch.arange(int(size.max()), device=device).minimum(size - 1)
        keys = torch.arange(int(end.max()), device=device)
        held = keys.minimum(end - 1)
        cells = rows.page_tables.page_ids[rows.slots[members, None], held // page_size] * page_size + held % page_size
        distance = rows.positions[index].repeat_interleave(group, dim=1)[:, None, :, None] - keys
        hidden = (distance < 0) | (distance >= window) if window else distance < 0
        if rows.span:
            node = (keys - (end - rows.span))[:, None, None]
            seen = node < rows.span
            if rows.ancestors is not None:
                bits = rows.ancestors[index].repeat_interleave(group, dim=1)[:, None, :, None]
                seen = seen & (bits >> node.clamp(0, 63) & 1).bool()
            hidden = hidden.where(node < 0, ~seen)
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)
        bundles.append(_Bundle(index, cells.flatten(), mask))
    return bundles


def attention_torch(queries: Tensor, rows: BatchMetadata, kv: KVCache, params: AttentionParams) -> Tensor:
    """Each row sees its request's keys up to its own position, the last `window` of them if that is set."""
    kv_heads, dim = kv.keys.shape[2:]
    group = queries.shape[1] // (kv_heads * dim)
    window = params.window
    if (window, group) not in rows.scratch:
        rows.scratch[window, group] = _bundle(rows, window, group, queries.dtype)
    bundles = rows.scratch[window, group]

    def attend(bundle: _Bundle, own: Tensor) -> Tensor:
        count, width = bundle.rows.shape
        packed = own.view(count, width, kv_heads, -1).transpose(1, 2).reshape(count, kv_heads, -1, dim)
        keys, values = (
            pool.view(-1, kv_heads, dim).index_select(0, bundle.cells).view(count, -1, kv_heads, dim).transpose(1, 2)
            for pool in kv
        )
        mixed = scaled_dot_product_attention(packed, keys, values, bundle.mask, scale=params.softmax_scale)
        return mixed.view(count, kv_heads, width, group, dim).transpose(1, 2).reshape(own.shape)

    if rows.query_len and len(bundles) == 1:
        return attend(bundles[0], queries)
    out = torch.empty_like(queries)
    for bundle in bundles:
        out[bundle.rows] = attend(bundle, queries[bundle.rows])
    return out


@triton.jit(
    do_not_specialize=["segments", "segment_tiles", "table_width", "window", "span"],
    do_not_specialize_on_alignment=["slots", "cu_seqlens_q"],
)
def _attention(
    queries: Value, keys: Value, values: Value, out: Value, weights: Value,
    slots: Value, cu_seqlens_q: Value, seq_lens: Value, pages: Value, positions: Value, ancestors: Value,
    segments: Value, segment_tiles: Value, table_width: Value, window: Value, span: Value, scale: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, SEARCH: tl.constexpr,
    SPAN: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    head, tile = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    if SEARCH > 0:
        # Segment s owns the tiles from starts[s] * GROUP // BM + s, which leaves each one enough.
        each = tl.arange(0, SEARCH)
        firsts = tl.load(cu_seqlens_q + each, mask=each < segments, other=0) * GROUP // BM + each
        segment = tl.sum(((firsts <= tile) & (each < segments)).to(tl.int32)) - 1
        start = tl.load(cu_seqlens_q + segment)
        tile -= start * GROUP // BM + segment
    else:
        segment = tile // segment_tiles
        start = tl.load(cu_seqlens_q + segment)
        tile = tile % segment_tiles
    size = tl.load(cu_seqlens_q + segment + 1) - start
    past = tl.load(seq_lens + segment) - size
    table = pages + tl.load(slots + segment) * table_width
    if tile * BM >= size * GROUP:
        return

    packed = tile * BM + tl.arange(0, BM)
    row = tl.minimum(packed // GROUP, size - 1)
    lane = tl.arange(0, BD)
    in_head = (lane < DIM)[None, :]
    # [BM]: an index into rows * heads.
    place = (start + row).to(tl.int64) * KV_HEADS * GROUP + head * GROUP + packed % GROUP
    query = tl.load(queries + place[:, None] * DIM + lane[None, :], mask=in_head, other=0.0)
    # All rows of the tile see the keys below `shared`, and so most blocks need no mask.
    if SPAN:
        position = tl.load(positions + start + row)
        high = past + size
        shared = high - span
        if ancestors is not None:
            bits = tl.load(ancestors + start + row)
    else:
        position = past + row
        high = past + tl.minimum((tile * BM + BM - 1) // GROUP + 1, size)
        shared = past + tile * BM // GROUP
    low, last = tl.maximum(shared + 1 - window, 0) // BN * BN, high - 1
    share = tl.cdiv(tl.cdiv(high - low, splits), BN) * BN
    low += split * share
    high = tl.minimum(high, low + share)

    peak = tl.full([BM], -1e30, tl.float32)
    mass = tl.zeros([BM], tl.float32)
    total = tl.zeros([BM, BD], tl.float32)
    for first in range(low, high, BN):
        key_position = first + tl.arange(0, BN)
        held = key_position < high
        page = tl.load(table + key_position // PAGE, mask=held, other=0)
        cells = ((page.to(tl.int64) * PAGE + key_position % PAGE) * KV_HEADS + head)[:, None] * DIM + lane[None, :]
        key = tl.load(keys + cells, mask=held[:, None] & in_head, other=0.0)
        value = tl.load(values + cells, mask=held[:, None] & in_head, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if (first + BN > shared) | (last - first >= window):
            distance = position[:, None] - key_position[None, :]
            if SPAN:
                node = (key_position - shared)[None, :]
                in_span = node < span
                if ancestors is not None:
                    in_span = in_span & (bits[:, None] >> (node & 63) & 1 != 0)
                visible = tl.where(node < 0, distance < window, in_span)
            else:
                visible = (distance >= 0) & (distance < window)
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp2(peak - new_peak)
        scores = tl.exp2(scores - new_peak[:, None])
        mass = mass * decay + tl.sum(scores, 1)
        total = tl.dot(scores.to(value.dtype), value, total * decay[:, None], input_precision="ieee")
        peak = new_peak

    live = packed < size * GROUP
    mass = tl.maximum(mass, 1e-30)
    if weights is not None:
        place = place * splits + split
        tl.store(weights + place, peak + tl.log2(mass), mask=live)
    tl.store(out + place[:, None] * DIM + lane[None, :], total / mass[:, None], mask=live[:, None] & in_head)


@triton.jit(do_not_specialize=["places"])
def _merge(
    parts: Value, weights: Value, out: Value, places: Value,
    SPLITS: tl.constexpr, DIM: tl.constexpr, BP: tl.constexpr, BD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    place, lane = tl.minimum(tl.program_id(0) * BP + tl.arange(0, BP), places - 1)[:, None], tl.arange(0, BD)[None, :]
    split = place * SPLITS + tl.arange(0, SPLITS)[None, :]
    weight = tl.load(weights + split)
    part = tl.load(parts + split[:, :, None] * DIM + lane[None, :, :], mask=(lane < DIM)[None, :, :])
    weight = tl.exp2(weight - tl.max(weight, 1)[:, None])
    tl.store(out + place * DIM + lane, tl.sum(part * weight[:, :, None], 1) / tl.sum(weight, 1)[:, None], lane < DIM)


def attention_triton(queries: Tensor, rows: BatchMetadata, kv: KVCache, params: AttentionParams) -> Tensor:
    kv_heads, dim = kv.keys.shape[2:]
    packed = rows.query_len * queries.shape[1] // (kv_heads * dim)
    tiling = attention_tiling(len(rows.slots) * kv_heads, packed, dim, queries.element_size())
    return attention_tiled(tiling, queries, rows, kv, params)


def attention_tiled(
    tiling: AttentionTiling, queries: Tensor, rows: BatchMetadata, kv: KVCache, params: AttentionParams
) -> Tensor:
    kv_heads, dim = kv.keys.shape[2:]
    group, segments, pages = queries.shape[1] // (kv_heads * dim), len(rows.slots), rows.page_tables.page_ids
    places, lanes = len(queries) * kv_heads * group, max(next_power_of_2(dim), 16)
    segment_tiles = ceil_div(rows.query_len * group, tiling.rows)
    tiles = segments * segment_tiles if rows.query_len else len(queries) * group // tiling.rows + segments
    out = parts = torch.empty_like(queries)
    scale = math.log2(math.e) * (params.softmax_scale or dim**-0.5)  # the kernel works in powers of 2
    weights = None
    if tiling.splits > 1:
        parts = queries.new_empty(places, tiling.splits, dim, dtype=torch.float32)
        weights = parts.new_empty(places, tiling.splits)
    launch(
        _attention, (tiles * kv_heads, tiling.splits), queries, *kv, parts, weights,
        rows.slots, rows.cu_seqlens_q, rows.seq_lens, pages, rows.positions, rows.ancestors,
        segments, segment_tiles, pages.shape[1], params.window or 1 << 30, rows.span, scale,
        KV_HEADS=kv_heads, GROUP=group, DIM=dim, PAGE=rows.page_tables.page_size,
        SEARCH=0 if rows.query_len else next_power_of_2(max(segments, len(pages))),
        SPAN=rows.span > 0, BM=tiling.rows, BN=tiling.keys, BD=lanes,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    if weights is not None:
        each, warps = (8, 4) if places > 512 else (1, 1)  # thousands of tiny programs take longer to start than to run
        launch(
            _merge, (ceil_div(places, each),), parts, weights, out, places,
            SPLITS=tiling.splits, DIM=dim, BP=each, BD=lanes, num_warps=warps,
        )  # fmt: skip
    return out


attention = twins(attention_torch, attention_triton)
