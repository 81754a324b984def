"""Cuts a step's attention into work items of about one size, on the device, once for all layers.

An item is a tile of queries and a range of keys. The queries are those of one segment, over its own keys, or those of
all the segments with one shared prefix, over that prefix. A row whose keys lie in several items is merged afterwards.
"""

from typing import NamedTuple

from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton
from engine.metadata import BatchMetadata

# The fields of an item.
SLOT = tl.constexpr(0)  # whose page table finds the keys
IS_SHARED = tl.constexpr(1)
FIRST_ROW = tl.constexpr(2)  # of the segment; or, for a shared prefix, where its rows start in `sharing_rows`
NUM_ROWS = tl.constexpr(3)
TILE_START = tl.constexpr(4)  # among those rows' queries for one KV head
BEGIN = tl.constexpr(5)
END = tl.constexpr(6)
CONTEXT_LEN = tl.constexpr(7)  # the keys before the first row
COUNTS_SINK = tl.constexpr(8)
FIRST_PART = tl.constexpr(9)  # where the first row's partial results go, or -1 if the results are final
ITEM_SIZE = tl.constexpr(16)

# The fields of a merge. The last three come twice: for the row's own keys, then for its shared prefix.
ROW = tl.constexpr(0)
PART = tl.constexpr(1)
PART_STRIDE = tl.constexpr(2)
NUM_PARTS = tl.constexpr(3)
MERGE_SIZE = tl.constexpr(8)


class WorkShape(NamedTuple):
    group: int  # query heads for each KV head
    tile_rows: int
    block_keys: int
    wanted_items: int  # so many items of full size would hold all the work
    min_blocks: int  # keys are not split into items smaller than this
    max_query_len: int  # longer segments are left to another kernel


class Work(NamedTuple):
    counts: Tensor  # [2]: how many items and merges there are
    items: Tensor  # [at most so many, ITEM_SIZE]
    merges: Tensor  # [at most so many, MERGE_SIZE]
    sharing_rows: Tensor  # the rows that share a prefix, group by group
    max_parts: int  # partial results for each KV head


@triton.jit(
    do_not_specialize=["segments", "span", "max_query_len"], do_not_specialize_on_alignment=["slots", "cu_seqlens_q"]
)
def _find_sharers(
    slots: Value, cu_seqlens_q: Value, seq_lens: Value, shared_prefixes: Value, sharers: Value, sharing_rows: Value,
    segments: Value, span: Value, max_query_len: Value,
    BLOCK_N: tl.constexpr, BLOCK_SEGMENTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each segment. A group's first segment is its leader, and stands for it in `_plan_work`."""
    follow(PDL)
    segment = tl.program_id(0)
    each = tl.arange(0, BLOCK_SEGMENTS)
    exists = each < segments
    query_lens = tl.load(cu_seqlens_q + each + 1, exists, 0) - tl.load(cu_seqlens_q + each, exists, 0)
    entries = shared_prefixes + 2 * tl.load(slots + each, exists, 0)
    groups = tl.load(entries)
    lengths = tl.load(entries + 1) // BLOCK_N * BLOCK_N
    # A request that is still writing the prefix cannot share it.
    is_past = tl.load(seq_lens + each, exists, 0) - tl.maximum(query_lens, span) >= lengths
    shares = (lengths > 0) & is_past & (query_lens > 0) & (query_lens <= max_query_len)
    num_rows = tl.where(shares, query_lens, 0)

    group = _at(groups, segment)
    in_group = shares & (groups == group)
    leader = tl.min(tl.where(in_group, each, BLOCK_SEGMENTS - 1))
    group_start = tl.sum(tl.where(groups < group, num_rows, 0))
    rows_before = tl.sum(tl.where(in_group & (each < segment), num_rows, 0))
    sharer = sharers + 5 * segment
    tl.store(sharer, _at(tl.where(shares, lengths, 0), segment))
    tl.store(sharer + 1, tl.sum(tl.where(in_group & (leader == segment), num_rows, 0)))
    tl.store(sharer + 2, group_start)
    tl.store(sharer + 3, leader)
    tl.store(sharer + 4, rows_before)
    own_rows = _at(num_rows, segment)
    first_row = tl.load(cu_seqlens_q + segment)
    for start in range(0, own_rows, 128):
        row = start + tl.arange(0, 128)
        tl.store(sharing_rows + group_start + rows_before + row, first_row + row, mask=row < own_rows)


@triton.jit(
    do_not_specialize=["segments", "span", "wanted_items", "min_blocks", "max_query_len"],
    do_not_specialize_on_alignment=["slots", "cu_seqlens_q"],
)
def _plan_work(
    slots: Value, cu_seqlens_q: Value, seq_lens: Value, sharers: Value, counts: Value, items: Value, merges: Value,
    segments: Value, span: Value, wanted_items: Value, min_blocks: Value, max_query_len: Value,
    GROUP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_SEGMENTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Program n writes item n and the merges of segment n. Each works out the whole plan, which is a few vectors.

    Those have an entry for the prefix that each segment leads, and then, last segment first, one for each segment's
    own keys. So the items with full tiles start first.
    """
    follow(PDL)
    program = tl.program_id(0)
    LAST: tl.constexpr = 2 * BLOCK_SEGMENTS - 1
    entries = tl.arange(0, 2 * BLOCK_SEGMENTS)
    are_shared = entries < BLOCK_SEGMENTS
    each = tl.where(are_shared, entries, LAST - entries)
    exists = each < segments
    query_lens = tl.load(cu_seqlens_q + each + 1, exists, 0) - tl.load(cu_seqlens_q + each, exists, 0)
    num_rows = tl.where(are_shared | (query_lens > max_query_len), 0, query_lens)
    prefix_lens = tl.zeros_like(each)
    if sharers is not None:
        prefix_lens = tl.load(sharers + 5 * each, exists, 0)
        num_rows += tl.load(sharers + 5 * each + 1, exists & are_shared, 0)
    mean_own_keys = tl.load(seq_lens + each, exists, 0) - query_lens // 2 - prefix_lens
    blocks = tl.cdiv(tl.where(are_shared, prefix_lens, mean_own_keys), BLOCK_N)
    tiles = tl.cdiv(num_rows * GROUP, BLOCK_M)
    item_blocks = tl.maximum(tl.cdiv(tl.sum(tiles * blocks), wanted_items), min_blocks)
    splits = tl.maximum((blocks + item_blocks // 2) // item_blocks, 1)
    num_items = tiles * splits
    item_ends = tl.cumsum(num_items)
    are_partial = (splits > 1) | (prefix_lens > 0)
    num_parts = tl.where(are_partial, splits * num_rows * GROUP, 0)
    first_parts = tl.where(are_partial, tl.cumsum(num_parts) - num_parts, -1)
    num_merges = tl.where(are_partial & ~are_shared, num_rows, 0)
    if program == 0:
        tl.store(counts, tl.sum(num_items))
        tl.store(counts + 1, tl.sum(num_merges))

    entry = tl.sum((item_ends <= program).to(tl.int32))
    if entry <= LAST:
        is_shared = entry < BLOCK_SEGMENTS
        segment = tl.where(is_shared, entry, LAST - entry)
        own_tiles = _at(tiles, entry)
        own_rows = _at(num_rows, entry)
        prefix_len = _at(prefix_lens, entry)
        from_end = _at(item_ends, entry) - 1 - program
        split = from_end // own_tiles
        tile_start = from_end % own_tiles * BLOCK_M
        seq_len = tl.load(seq_lens + segment)
        first_row = tl.load(cu_seqlens_q + segment)
        if sharers is not None:
            first_row = tl.where(is_shared, tl.load(sharers + 5 * segment + 2), first_row)
        visible_end = tl.minimum(seq_len - own_rows + tl.cdiv(tile_start + BLOCK_M, GROUP) + span, seq_len)
        begin = tl.where(is_shared, 0, prefix_len)
        end = tl.where(is_shared, prefix_len, visible_end)
        all_blocks = tl.cdiv(end - begin, BLOCK_N)
        own_splits = _at(splits, entry)
        first_part = _at(first_parts, entry)
        item = items + program * ITEM_SIZE
        tl.store(item + SLOT, tl.load(slots + segment))
        tl.store(item + IS_SHARED, is_shared.to(tl.int32))
        tl.store(item + FIRST_ROW, first_row)
        tl.store(item + NUM_ROWS, own_rows)
        tl.store(item + TILE_START, tile_start)
        tl.store(item + BEGIN, begin + split * all_blocks // own_splits * BLOCK_N)
        tl.store(item + END, tl.minimum(begin + (split + 1) * all_blocks // own_splits * BLOCK_N, end))
        tl.store(item + CONTEXT_LEN, tl.where(is_shared, prefix_len + span, seq_len - own_rows))
        tl.store(item + COUNTS_SINK, ((split == 0) & ~is_shared).to(tl.int32))
        tl.store(item + FIRST_PART, first_part + split * own_rows * GROUP)

    own_entry = LAST - program
    merged_rows = _at(num_merges, own_entry)
    if merged_rows > 0:
        first_merge = tl.sum(tl.where(entries > own_entry, num_merges, 0))
        own_part = _at(first_parts, own_entry)
        own_parts = _at(splits, own_entry)
        shared_part = 0
        shared_stride = 0
        shared_parts = 0
        if sharers is not None:
            leader = tl.load(sharers + 5 * program + 3)
            shared_part = _at(first_parts, leader) + tl.load(sharers + 5 * program + 4) * GROUP
            shared_stride = _at(num_rows, leader) * GROUP
            shared_parts = tl.where(tl.load(sharers + 5 * program) > 0, _at(splits, leader), 0)
        row_base = tl.load(cu_seqlens_q + program)
        for start in range(0, merged_rows, 128):
            row = start + tl.arange(0, 128)
            live = row < merged_rows
            merge = merges + (first_merge + row) * MERGE_SIZE
            tl.store(merge + ROW, row_base + row, live)
            tl.store(merge + PART, own_part + row * GROUP, live)
            tl.store(merge + PART_STRIDE, merged_rows * GROUP, live)
            tl.store(merge + NUM_PARTS, own_parts, live)
            tl.store(merge + 3 + PART, shared_part + row * GROUP, live)
            tl.store(merge + 3 + PART_STRIDE, shared_stride, live)
            tl.store(merge + 3 + NUM_PARTS, shared_parts, live)


@triton.jit
def _at(vector: Value, index: Value) -> Value:
    """`vector[index]`, or 0 if there is none."""
    return tl.sum(tl.where(tl.arange(0, vector.shape[0]) == index, vector, 0))


def plan_work(metadata: BatchMetadata, shape: WorkShape) -> Work:
    """All sizes are bounds that hold whatever the lengths and the groups are, so a CUDA graph can replay this."""
    slots = metadata.slots
    segments = len(slots)
    num_rows = min(len(metadata.positions), segments * shape.max_query_len)
    num_queries = num_rows * shape.group
    shared_prefixes = metadata.page_tables.shared_prefixes
    # Each query is in one tile for its own keys, and one for a prefix. Splits add fewer than `wanted_items` items.
    passes = 1 if shared_prefixes is None else 2
    max_items = passes * (num_queries // shape.tile_rows + segments) + shape.wanted_items
    work = Work(
        counts=slots.new_empty(2),
        items=slots.new_empty(max_items, ITEM_SIZE.value),
        merges=slots.new_empty(num_rows, MERGE_SIZE.value),
        sharing_rows=slots.new_empty(num_rows),
        max_parts=passes * num_queries + shape.wanted_items * min(shape.tile_rows, num_queries),
    )
    block_segments = next_power_of_2(max(segments, len(metadata.page_tables.page_ids)))
    sharers = None
    if shared_prefixes is not None:
        # For each segment: the length that it shares; if it leads, its group's rows; where those start in
        # `sharing_rows`; its leader; and how many of those rows come before its own.
        sharers = slots.new_empty(segments, 5)
        launch(
            _find_sharers, (segments,), slots, metadata.cu_seqlens_q, metadata.seq_lens, shared_prefixes, sharers,
            work.sharing_rows, segments, metadata.span, shape.max_query_len,
            BLOCK_N=shape.block_keys, BLOCK_SEGMENTS=block_segments,
        )  # fmt: skip
    launch(
        _plan_work, (max_items,), slots, metadata.cu_seqlens_q, metadata.seq_lens, sharers, work.counts, work.items,
        work.merges, segments, metadata.span, shape.wanted_items, shape.min_blocks, shape.max_query_len,
        GROUP=shape.group, BLOCK_M=shape.tile_rows, BLOCK_N=shape.block_keys, BLOCK_SEGMENTS=block_segments,
    )  # fmt: skip
    return work
