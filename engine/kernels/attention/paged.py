"""Attention over the paged KV cache, for prefill, decode and verify alike.

A tile packs one segment's rows together with the query heads that share a KV head, so a verify step reads the cache
once, as a decode step does. When there are too few tiles to fill the GPU, each tile's keys are split over several
programs, and a second kernel merges their results. The kernel here has a fixed grid. Steps whose segments differ in
length or share a prefix go to the one in `planned.py`.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.attention.planned import attend_planned, planned_tiling
from engine.kernels.attention.rope import KVCache
from engine.kernels.attention.tile import AttentionParams, attend_tile, cache_constants
from engine.kernels.backend import Value, follow, has_wgmma, launch, tl, triton, twins
from engine.kernels.tilings import AttentionTiling, attention_tiling
from engine.metadata import BatchMetadata

_NO_WINDOW = 1 << 30
_MAX_PLANNED_ROWS = 1024  # a larger step's prefill chunks fill the GPU with no plan
_MERGE_VALUES = 1024  # the most that one warp merges
_SHORT_SEGMENT = 64  # rows; no verify segment is longer

AttentionBackend = Callable[[Tensor, BatchMetadata, KVCache, AttentionParams], Tensor]


class _PaddedBatch(NamedTuple):
    """Segments of similar size, padded to one shape. Padding repeats a row or a key of the same segment."""

    rows: Tensor  # [segments, query_len]
    kv_indices: Tensor  # [segments, keys]: each key's place in the cache, as in `slot_mapping`
    mask: Tensor | None  # [segments, 1, query_len * group, keys], to add to the scores
    follows_prefix: bool = False  # whether the keys start after a shared prefix


def _find_prefixes(metadata: BatchMetadata, window: int) -> tuple[list[_PaddedBatch], Tensor]:
    """Each shared prefix as one segment with all its sharers' rows, and the length that each segment shares."""
    tables = metadata.page_tables
    if tables.shared_prefixes is None or window:
        return [], torch.zeros_like(metadata.seq_lens)
    query_lens = metadata.cu_seqlens_q.diff()
    groups, lengths = tables.shared_prefixes[metadata.slots].T
    is_past = metadata.seq_lens - query_lens.clamp(min=metadata.span) >= lengths
    lengths = lengths * (is_past & (query_lens > 0) & (query_lens <= _SHORT_SEGMENT))
    prefixes = []
    for group in groups[lengths > 0].unique():
        in_group = (groups == group) & (lengths > 0)
        rows = in_group.repeat_interleave(query_lens).nonzero().T
        positions = torch.arange(int(lengths[in_group][0]), device=rows.device)
        pages = tables.page_ids[metadata.slots[in_group][0], positions // tables.page_size]
        prefixes.append(_PaddedBatch(rows, (pages * tables.page_size + positions % tables.page_size)[None], None))
    return prefixes, lengths


def _pad_segments(
    metadata: BatchMetadata, prefix_lens: Tensor, window: int, group: int, dtype: torch.dtype
) -> list[_PaddedBatch]:
    query_lens = metadata.cu_seqlens_q.diff()
    key_counts = metadata.seq_lens - prefix_lens
    page_size = metadata.page_tables.page_size
    device = metadata.slots.device
    by_size = defaultdict(list)
    sizes = zip(query_lens.tolist(), key_counts.tolist(), prefix_lens.tolist(), strict=True)
    for segment, (query_len, key_count, prefix_len) in enumerate(sizes):
        if query_len:
            by_size[prefix_len > 0, query_len.bit_length(), max(key_count, 128).bit_length()].append(segment)

    batches = []
    for (follows_prefix, *_), segments in by_size.items():
        own_query_lens = query_lens[segments, None]
        seq_lens = metadata.seq_lens[segments, None]
        row_offsets = torch.arange(int(own_query_lens.max()), device=device).minimum(own_query_lens - 1)
        rows = metadata.cu_seqlens_q[segments, None] + row_offsets
        key_positions = prefix_lens[segments, None] + torch.arange(int(key_counts[segments].max()), device=device)
        clamped = key_positions.minimum(seq_lens - 1)
        if metadata.page_tables.frees_passed_pages:
            clamped = clamped.maximum(seq_lens - own_query_lens + 1 - window)
        pages = metadata.page_tables.page_ids[metadata.slots[segments, None], clamped // page_size]
        kv_indices = pages * page_size + clamped % page_size

        key_positions = key_positions[:, None, None]
        distance = metadata.positions[rows].repeat_interleave(group, dim=1)[:, None, :, None] - key_positions
        masked = (distance < 0) | (distance >= window) if window else distance < 0
        if metadata.span:
            span_starts = seq_lens - metadata.span
            if metadata.span_starts is not None:
                span_starts = metadata.span_starts[rows].repeat_interleave(group, dim=1)
            node = key_positions - span_starts[:, None, :, None]
            visible = node < metadata.span
            if metadata.ancestors is not None:
                ancestors = metadata.ancestors[rows].repeat_interleave(group, dim=1)[:, None, :, None]
                visible = visible & (ancestors >> node.clamp(0, 63) & 1).bool()
            masked = masked.where(node < 0, ~visible)
        mask = torch.zeros_like(masked, dtype=dtype).masked_fill_(masked, -math.inf)
        batches.append(_PaddedBatch(rows, kv_indices, mask, follows_prefix))
    return batches


def attention_torch(queries: Tensor, metadata: BatchMetadata, kv: KVCache, params: AttentionParams) -> Tensor:
    """Each row attends to its request's keys up to its own position, or to the last `window` of them."""
    kv_heads, head_dim = kv.keys.shape[2:]
    group = queries.shape[1] // (kv_heads * head_dim)
    if (params.window, group) not in metadata.scratch:
        prefixes, prefix_lens = _find_prefixes(metadata, params.window)
        batches = _pad_segments(metadata, prefix_lens, params.window, group, queries.dtype)
        metadata.scratch[params.window, group] = prefixes, batches
    prefixes, batches = metadata.scratch[params.window, group]

    def gather(batch: _PaddedBatch, plane: int) -> Tensor:
        """[segments, kv_heads, keys, head_dim] of the keys (plane 0) or the values (plane 1)."""
        gathered = kv.planes()[plane].view(-1, kv_heads, head_dim).index_select(0, batch.kv_indices.flatten())
        if kv.scales is not None:
            gathered = (gathered.view(torch.float8_e4m3fn).float() * kv.scales[plane, :, None]).to(queries.dtype)
        return gathered.view(len(batch.rows), -1, kv_heads, head_dim).transpose(1, 2)

    def pack(by_row: Tensor) -> Tensor:
        """From [segments, query_len, heads * size] to [segments, kv_heads, query_len * group, size]."""
        return by_row.unflatten(2, (kv_heads, group, -1)).transpose(1, 2).flatten(2, 3)

    def unpack(packed: Tensor) -> Tensor:
        return packed.unflatten(2, (-1, group)).transpose(1, 2).flatten(2)

    def score(batch: _PaddedBatch) -> Tensor:
        scale = params.softmax_scale or head_dim**-0.5
        return pack(queries[batch.rows]).float() @ gather(batch, 0).float().transpose(2, 3) * scale

    def attend(batch: _PaddedBatch, own_queries: Tensor) -> Tensor:
        segments, query_len = batch.rows.shape
        keys = gather(batch, 0)
        values = gather(batch, 1)
        mask = batch.mask
        if params.sinks is not None and mask is not None:
            # A key and a value of zeros, so that the mask gives the sink's whole logit.
            keys = pad(keys, (0, 0, 0, 1))
            values = pad(values, (0, 0, 0, 1))
            sinks = params.sinks.to(mask.dtype).view(kv_heads, group).repeat(segments, 1, query_len)
            mask = torch.cat([mask.expand(-1, kv_heads, -1, -1), sinks[..., None]], dim=-1)
        return unpack(scaled_dot_product_attention(pack(own_queries), keys, values, mask, scale=params.softmax_scale))

    if metadata.query_len and len(batches) == 1 and not prefixes:
        return attend(batches[0], queries.view(len(metadata.slots), metadata.query_len, -1)).flatten(0, 1)

    # To each row that shares it, a prefix is like one key: the log of its softmax's sum, with its output as the value.
    prefix_logits = queries.new_empty(len(queries), kv_heads * group, dtype=torch.float32)
    out = torch.empty_like(queries)
    for prefix in prefixes:
        scores = score(prefix)
        prefix_logits[prefix.rows] = unpack(scores.logsumexp(-1, keepdim=True))
        out[prefix.rows] = unpack(scores.softmax(-1) @ gather(prefix, 1).float()).to(out.dtype)
    for batch in batches:
        if not batch.follows_prefix:
            out[batch.rows] = attend(batch, queries[batch.rows])
            continue
        logits = [pack(prefix_logits[batch.rows]), score(batch) + batch.mask]
        if params.sinks is not None:
            logits.append(pack(params.sinks.expand(*batch.rows.shape, -1)))
        weights = torch.cat(logits, dim=-1).softmax(-1)
        of_own_keys = weights[..., 1 : 1 + batch.kv_indices.shape[1]] @ gather(batch, 1).float()
        out[batch.rows] = unpack(weights[..., :1] * pack(out[batch.rows]) + of_own_keys).to(out.dtype)
    return out


@triton.jit(
    do_not_specialize=["segments", "tiles_per_segment", "max_pages", "window", "span", "min_query_len"],
    do_not_specialize_on_alignment=["slots", "cu_seqlens_q"],
)
def _attention(
    queries: Value, keys: Value, values: Value, kv_scales: Value, sinks: Value, out: Value, log_sums: Value,
    slots: Value, cu_seqlens_q: Value, seq_lens: Value, page_ids: Value, positions: Value, span_starts: Value,
    ancestors: Value, segments: Value, tiles_per_segment: Value, max_pages: Value, window: Value, span: Value,
    min_query_len: Value, scale: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK_SEGMENTS: tl.constexpr, HAS_SPAN: tl.constexpr, NATIVE_FP8: tl.constexpr, FREES_PAGES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each tile, KV head and split. BLOCK_SEGMENTS is 0 if all segments have one length."""
    follow(PDL)
    kv_head = tl.program_id(0) % KV_HEADS
    tile = tl.program_id(0) // KV_HEADS
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    if BLOCK_SEGMENTS > 0:
        # Segment s owns the tiles from cu_seqlens_q[s] * GROUP // BLOCK_M + s, which leaves each segment enough.
        each = tl.arange(0, BLOCK_SEGMENTS)
        first_tiles = tl.load(cu_seqlens_q + each, mask=each < segments, other=0) * GROUP // BLOCK_M + each
        segment = tl.sum(((first_tiles <= tile) & (each < segments)).to(tl.int32)) - 1
        first_row = tl.load(cu_seqlens_q + segment)
        tile -= first_row * GROUP // BLOCK_M + segment
    else:
        segment = tile // tiles_per_segment
        first_row = tl.load(cu_seqlens_q + segment)
        tile = tile % tiles_per_segment
    query_len = tl.load(cu_seqlens_q + segment + 1) - first_row
    context_len = tl.load(seq_lens + segment) - query_len
    page_table = page_ids + tl.load(slots + segment) * max_pages
    if (tile * BLOCK_M >= query_len * GROUP) | (query_len < min_query_len):
        return

    packed = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    row = tl.minimum(packed // GROUP, query_len - 1)
    # [BLOCK_M]: an index into rows * heads.
    query_index = (first_row + row).to(tl.int64) * KV_HEADS * GROUP + kv_head * GROUP + packed % GROUP
    position = context_len + row
    end = context_len + tl.minimum((tile * BLOCK_M + BLOCK_M - 1) // GROUP + 1 + span, query_len)
    unmasked_end = context_len + tile * BLOCK_M // GROUP
    span_start = None
    ancestor_bits = None
    if HAS_SPAN:
        position = tl.load(positions + first_row + row)
        if span_starts is not None:
            span_start = tl.load(span_starts + first_row + row)
            unmasked_end = tl.load(span_starts + first_row + tile * BLOCK_M // GROUP)
        else:
            unmasked_end = context_len + query_len - span
            span_start = tl.full([BLOCK_M], unmasked_end, tl.int32)
        if ancestors is not None:
            ancestor_bits = tl.load(ancestors + first_row + row)
    begin = tl.maximum(unmasked_end + 1 - window, 0) // BLOCK_N * BLOCK_N
    last_position = end - 1
    keys_per_split = tl.cdiv(tl.cdiv(end - begin, splits), BLOCK_N) * BLOCK_N
    begin += split * keys_per_split
    end = tl.minimum(end, begin + keys_per_split)

    attended, log_sum = attend_tile(
        queries, keys, values, kv_scales, sinks, page_table, kv_head, query_index, position, span_start, ancestor_bits,
        begin, end, unmasked_end, split == 0, window, last_position, span, scale,
        KV_HEADS, GROUP, HEAD_DIM, PAGE_SIZE, NATIVE_FP8, FREES_PAGES, False, BLOCK_N, BLOCK_D,
    )  # fmt: skip
    live = packed < query_len * GROUP
    out_index = query_index
    if log_sums is not None:
        out_index = query_index * splits + split
        tl.store(log_sums + out_index, log_sum, mask=live)
    dims = tl.arange(0, BLOCK_D)[None, :]
    tl.store(out + out_index[:, None] * HEAD_DIM + dims, attended, mask=live[:, None] & (dims < HEAD_DIM))


@triton.jit(do_not_specialize=["num_queries"])
def _merge_splits(
    parts: Value, log_sums: Value, out: Value, num_queries: Value,
    SPLITS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Average each query's parts, each weighted by its split's share of the softmax."""
    follow(PDL)
    query = tl.minimum(tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), num_queries - 1)[:, None]
    dims = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    index = query * SPLITS + tl.arange(0, SPLITS)[None, :]
    log_sum = tl.load(log_sums + index)
    part = tl.load(parts + index[:, :, None] * HEAD_DIM + dims[None, :, :], mask=(dims < HEAD_DIM)[None, :, :])
    weight = tl.exp2(log_sum - tl.max(log_sum, 1)[:, None])
    targets = out + query * HEAD_DIM + dims
    tl.store(targets, tl.sum(part * weight[:, :, None], 1) / tl.sum(weight, 1)[:, None], mask=dims < HEAD_DIM)


def attention_triton(queries: Tensor, metadata: BatchMetadata, kv: KVCache, params: AttentionParams) -> Tensor:
    kv_heads, head_dim = kv.keys.shape[2:]
    group = queries.shape[1] // (kv_heads * head_dim)
    kv_streams = len(metadata.slots) * kv_heads
    fp8 = kv.scales is not None
    packed_rows = metadata.typical_query_len * group
    tiling = attention_tiling(kv_streams, packed_rows, head_dim, queries.element_size(), fp8)
    is_regular = metadata.query_len and metadata.page_tables.shared_prefixes is None
    if is_regular or params.window:  # a window leaves few keys to split, and none to share
        return attention_tiled(tiling, queries, metadata, kv, params)

    out = torch.empty_like(queries)
    planned = planned_tiling(metadata.has_prefill, head_dim, queries.element_size(), fp8)
    if metadata.query_len or not metadata.has_prefill or len(queries) <= _MAX_PLANNED_ROWS:
        attend_planned(planned, out, queries, metadata, kv, params, len(queries))
        return out
    attend_planned(planned, out, queries, metadata, kv, params, _SHORT_SEGMENT)
    if not suits_prefill_kernel(queries, metadata, kv, params):
        return attention_tiled(tiling, queries, metadata, kv, params, out, _SHORT_SEGMENT + 1)
    from engine.kernels.attention.prefill import prefill_attention  # a CPU install has no Gluon

    prefill_attention(queries, metadata, kv, params, _SHORT_SEGMENT + 1, out)
    return out


def suits_prefill_kernel(queries: Tensor, metadata: BatchMetadata, kv: KVCache, params: AttentionParams) -> bool:
    """Whether `prefill.py` can take the step's long segments."""
    is_causal = not metadata.span or metadata.ancestors is not None  # a tree's span is in short segments alone
    is_16_bit = queries.element_size() == 2 and kv.scales is None
    has_wide_heads = kv.keys.shape[3] in (128, 256)  # narrower ones are bound by the softmax in either kernel
    return has_wgmma() and is_causal and is_16_bit and has_wide_heads and params.sinks is None


def attention_tiled(
    tiling: AttentionTiling,
    queries: Tensor,
    metadata: BatchMetadata,
    kv: KVCache,
    params: AttentionParams,
    out: Tensor | None = None,
    min_query_len: int = 0,
) -> Tensor:
    """Without splits, segments under `min_query_len` rows can be skipped, leaving their rows of `out` as they are."""
    kv_heads, head_dim = kv.keys.shape[2:]
    group = queries.shape[1] // (kv_heads * head_dim)
    segments = len(metadata.slots)
    page_ids = metadata.page_tables.page_ids
    num_queries = len(queries) * kv_heads * group
    constants = cache_constants(queries, kv)
    tiles_per_segment = ceil_div(metadata.query_len * group, tiling.rows)
    if metadata.query_len:
        tiles = segments * tiles_per_segment
        block_segments = 0
    else:
        tiles = len(queries) * group // tiling.rows + segments
        block_segments = next_power_of_2(max(segments, len(page_ids)))

    if out is None:
        out = torch.empty_like(queries)
    parts = out
    log_sums = None
    if tiling.splits > 1:
        parts = queries.new_empty(num_queries, tiling.splits, head_dim, dtype=torch.float32)
        log_sums = parts.new_empty(num_queries, tiling.splits)
    launch(
        _attention, (tiles * kv_heads, tiling.splits), queries, *kv.planes(), kv.scales, params.sinks, parts, log_sums,
        metadata.slots, metadata.cu_seqlens_q, metadata.seq_lens, page_ids, metadata.positions, metadata.span_starts,
        metadata.ancestors, segments, tiles_per_segment, page_ids.shape[1], params.window or _NO_WINDOW, metadata.span,
        min_query_len, params.log2_scale(head_dim),
        BLOCK_SEGMENTS=block_segments, HAS_SPAN=metadata.span > 0, FREES_PAGES=metadata.page_tables.frees_passed_pages,
        BLOCK_M=tiling.rows, BLOCK_N=tiling.keys, num_warps=tiling.warps, num_stages=tiling.stages, **constants,
    )  # fmt: skip
    if log_sums is not None:
        # Thousands of tiny programs take longer to start than to run.
        many = num_queries > 512
        block_m = 8 if many else 1
        block_d = constants["BLOCK_D"] if many else min(constants["BLOCK_D"], _MERGE_VALUES // tiling.splits)
        launch(
            _merge_splits, (ceil_div(num_queries, block_m), ceil_div(head_dim, block_d)), parts, log_sums, out,
            num_queries, SPLITS=tiling.splits, HEAD_DIM=head_dim, BLOCK_M=block_m, BLOCK_D=block_d,
            num_warps=4 if many else 1,
        )  # fmt: skip
    return out


attention = twins(attention_torch, attention_triton)
