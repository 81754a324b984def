"""Causal attention for long segments on Hopper, where arithmetic is the limit. Its twin is `paged.attention_torch`.

A program has three warpgroups. One copies blocks of keys and values from their pages into a ring in shared memory. The
other two attend with 64 query rows each, and compute one block's softmax while the tensor cores multiply the previous
block's values. This is the schedule of FlashAttention 3 (Shah et al., 2024). Triton's own language cannot express it,
so the kernel is in Gluon, Triton's lower-level one, which has no interpreter.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from engine.integers import next_power_of_2
from engine.kernels.attention.rope import KVCache
from engine.kernels.attention.tile import AttentionParams
from engine.kernels.backend import Value, launch
from engine.metadata import BatchMetadata

_TILE_ROWS = gl.constexpr(128)
_WARPGROUP_ROWS = gl.constexpr(64)
_BLOCK_VALUES = 128 * 128  # in one block of keys
_STAGES = 2  # three are no faster

# Triton renamed this after 3.6.
_copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.constexpr_function
def _row_layout(head_dim: int) -> gl.BlockedLayout:
    """Each thread moves 16 bytes of a row."""
    return gl.BlockedLayout([1, 8], [256 // head_dim, head_dim // 8], [4, 1], [1, 0])


@gluon.jit
def _fill(ring: Value, block: Value, sources: Value, mask: Value) -> None:
    """Start a copy into the ring's next buffer, once that is free. Masked rows become zeros."""
    buffers, filled, freed = ring
    stage = block % buffers.shape[0]
    mbarrier.wait(freed.index(stage), (block // buffers.shape[0] + 1) & 1)
    _copy_async(buffers.index(stage), sources, mask)
    async_copy.mbarrier_arrive(filled.index(stage), increment_count=False)


@gluon.jit
def _acquire(ring: Value, block: Value) -> Value:
    buffers, filled, _ = ring
    stage = block % buffers.shape[0]
    mbarrier.wait(filled.index(stage), (block // buffers.shape[0]) & 1)
    return buffers.index(stage)


@gluon.jit
def _release(ring: Value, block: Value) -> None:
    buffers, _, freed = ring
    mbarrier.arrive(freed.index(block % buffers.shape[0]))


@gluon.jit
def _load_blocks(
    key_ring: Value, value_ring: Value, keys: Value, values: Value, page_table: Value, end: Value,
    KV_HEADS: gl.constexpr, PAGE_SIZE: gl.constexpr,
) -> None:  # fmt: skip
    """Blocks run backwards from `end`, so the first holds the diagonal and only the last is partial."""
    BLOCK_N: gl.constexpr = key_ring[0].shape[1]
    HEAD_DIM: gl.constexpr = key_ring[0].shape[2]
    LAYOUT: gl.constexpr = _row_layout(HEAD_DIM)
    dims = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, LAYOUT))[None, :]
    for block in range(gl.cdiv(end, BLOCK_N)):
        position = end - (block + 1) * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(1, LAYOUT))
        live = (position >= 0)[:, None]
        position = gl.maximum(position, 0).to(gl.uint32)
        kv_index = gl.load(page_table + position // PAGE_SIZE).to(gl.uint32) * PAGE_SIZE + position % PAGE_SIZE
        row_starts = kv_index.to(gl.int64)[:, None] * (KV_HEADS * HEAD_DIM)
        _fill(key_ring, block, keys + dims + row_starts, live)
        _fill(value_ring, block, values + dims + row_starts, live)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _mask(scores: Value, block_start: Value, position: Value) -> Value:
    column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    distance = (position - block_start)[:, None] - column[None, :]
    # Unsigned, so that one comparison also hides the keys after the row's own.
    visible = distance.to(gl.uint32) < (position + 1).to(gl.uint32)[:, None]
    return gl.where(visible, scores, float("-inf"))


@gluon.jit
def _softmax(scores: Value, max_score: Value, exp_sum: Value, scale: Value) -> Value:
    """One block's step of an online softmax, in powers of two. Returns its weights and the old ones' decay too."""
    new_max = gl.maximum(max_score, gl.max(scores, 1) * scale)
    decay = gl.exp2(max_score - new_max)
    weights = gl.exp2(scores * scale - new_max[:, None])
    return weights, decay, new_max, exp_sum * decay + gl.sum(weights, 1)


@gluon.jit
def _attend(
    key_ring: Value, value_ring: Value, staging: Value, turns: Value, tensors: Value, tile: Value,
    scale: Value, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    """One warpgroup's half of a tile."""
    queries, out = tensors
    first_packed, query_len, context_len, end = tile
    first_position = context_len + first_packed // GROUP
    first_packed += WARPGROUP * _WARPGROUP_ROWS
    staging = staging.index(WARPGROUP)
    BLOCK_N: gl.constexpr = key_ring[0].shape[1]
    HEAD_DIM: gl.constexpr = key_ring[0].shape[2]
    ROWS: gl.constexpr = _row_layout(HEAD_DIM)
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    TOTAL: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD_DIM, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, TOTAL, 2)

    packed = first_packed + gl.arange(0, _WARPGROUP_ROWS, gl.SliceLayout(1, ROWS))[:, None]
    dims = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, ROWS))[None, :]
    offsets = (packed // GROUP * KV_HEADS * GROUP + packed % GROUP).to(gl.int64) * HEAD_DIM + dims
    live = packed < query_len * GROUP
    staging.store(gl.load(queries + offsets, mask=live, other=0.0))
    hopper.fence_async_shared()

    score_rows = first_packed + gl.arange(0, _WARPGROUP_ROWS, gl.SliceLayout(1, SCORES))
    position = context_len + gl.minimum(score_rows // GROUP, query_len - 1)
    max_score = gl.full([_WARPGROUP_ROWS], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
    exp_sum = gl.zeros_like(max_score)
    no_scores = gl.zeros([_WARPGROUP_ROWS, BLOCK_N], gl.float32, SCORES)
    total = gl.zeros([_WARPGROUP_ROWS, HEAD_DIM], gl.float32, TOTAL)

    scores = hopper.warpgroup_mma(staging, _acquire(key_ring, 0).permute((1, 0)), no_scores, use_acc=False)
    _release(key_ring, 0)
    scores = _mask(scores, end - BLOCK_N, position)
    exps, decay, max_score, exp_sum = _softmax(scores, max_score, exp_sum, scale)
    weights = gl.convert_layout(exps.to(staging.dtype), WEIGHTS)
    # Every row sees all the keys of the blocks from 1 to `first_masked`.
    num_blocks = gl.cdiv(end, BLOCK_N)
    first_masked = gl.maximum(end // BLOCK_N, 1)
    first_masked = gl.where(end - BLOCK_N > first_position + 1, 1, first_masked)  # the diagonal may reach block 1
    for masked in gl.static_range(2):
        for block in range(first_masked if masked else 1, num_blocks if masked else first_masked):
            key = _acquire(key_ring, block)
            value = _acquire(value_ring, block - 1)
            # The warpgroups take turns, so that one's products run during the other's softmax.
            mbarrier.wait(turns.index(WARPGROUP), (block + WARPGROUP) & 1)
            coming_scores = hopper.warpgroup_mma(staging, key.permute((1, 0)), no_scores, use_acc=False, is_async=True)
            coming_total = hopper.warpgroup_mma(weights, value, total, is_async=True)
            mbarrier.arrive(turns.index(1 - WARPGROUP))
            scores = hopper.warpgroup_mma_wait(1, deps=[coming_scores])
            _release(key_ring, block)
            if masked:
                scores = _mask(scores, end - (block + 1) * BLOCK_N, position)
            exps, decay, max_score, exp_sum = _softmax(scores, max_score, exp_sum, scale)
            # This passes at once. Its branch keeps the assembler from moving the next wait above the softmax.
            _acquire(value_ring, block - 1)
            total, weights = hopper.warpgroup_mma_wait(0, deps=[coming_total, weights])
            _release(value_ring, block - 1)
            total *= gl.convert_layout(decay, gl.SliceLayout(1, TOTAL))[:, None]
            weights = gl.convert_layout(exps.to(staging.dtype), WEIGHTS)
    total = hopper.warpgroup_mma(weights, _acquire(value_ring, num_blocks - 1), total)

    total *= gl.convert_layout(1 / exp_sum, gl.SliceLayout(1, TOTAL))[:, None]
    staging.store(total.to(staging.dtype))
    gl.store(out + offsets, staging.load(ROWS), mask=live)


@gluon.jit
def _make_ring(DTYPE: gl.constexpr, STAGES: gl.constexpr, BLOCK_N: gl.constexpr, HEAD_DIM: gl.constexpr) -> Value:
    """Buffers, each with a barrier that the 128 loading threads pass and one that the two readers pass."""
    buffers = gl.allocate_shared_memory(DTYPE, [STAGES, BLOCK_N, HEAD_DIM], gl.NVMMASharedLayout(128, 16))
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=128)
        mbarrier.init(freed.index(stage), count=2)
    return buffers, filled, freed


@gluon.jit(
    do_not_specialize=["segments", "max_pages", "min_query_len"],
    do_not_specialize_on_alignment=["slots", "cu_seqlens_q"],
)
def _prefill_attention(
    queries: Value, keys: Value, values: Value, out: Value,
    slots: Value, cu_seqlens_q: Value, seq_lens: Value, page_ids: Value,
    segments: Value, max_pages: Value, min_query_len: Value, scale: Value,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, HEAD_DIM: gl.constexpr, PAGE_SIZE: gl.constexpr,
    BLOCK_SEGMENTS: gl.constexpr, BLOCK_N: gl.constexpr, STAGES: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """One program for each KV head and tile. A tile packs a segment's rows with the query heads of that KV head."""
    gl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; griddepcontrol.wait; // $0", "=r", [], gl.int32, is_pure=False, pack=1
    )
    kv_head = gl.program_id(0) % KV_HEADS
    # Last tiles first: they have the most keys, so the short ones are left to fill the gaps.
    tile = (gl.num_programs(0) - 1 - gl.program_id(0)) // KV_HEADS
    each = gl.arange(0, BLOCK_SEGMENTS, gl.BlockedLayout([1], [32], [4], [0]))
    exists = each < segments
    query_lens = gl.load(cu_seqlens_q + each + 1, exists, 0) - gl.load(cu_seqlens_q + each, exists, 0)
    tile_counts = gl.where(query_lens >= min_query_len, gl.cdiv(query_lens * GROUP, _TILE_ROWS), 0)
    passed = gl.associative_scan(tile_counts, 0, _add) <= tile
    segment = gl.sum(passed.to(gl.int32), 0)
    if segment >= segments:
        return
    first_packed = (tile - gl.sum(gl.where(passed, tile_counts, 0), 0)) * _TILE_ROWS
    first_row = gl.load(cu_seqlens_q + segment)
    query_len = gl.load(cu_seqlens_q + segment + 1) - first_row
    context_len = gl.load(seq_lens + segment) - query_len
    page_table = page_ids + gl.load(slots + segment) * max_pages
    end = context_len + gl.minimum((first_packed + _TILE_ROWS - 1) // GROUP + 1, query_len)

    DTYPE: gl.constexpr = queries.dtype.element_ty
    key_ring = _make_ring(DTYPE, STAGES, BLOCK_N, HEAD_DIM)
    value_ring = _make_ring(DTYPE, STAGES, BLOCK_N, HEAD_DIM)
    staging = gl.allocate_shared_memory(DTYPE, [2, _WARPGROUP_ROWS, HEAD_DIM], gl.NVMMASharedLayout(128, 16))
    turns = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for warpgroup in gl.static_range(2):
        mbarrier.init(turns.index(warpgroup), count=1)

    first_query = (first_row.to(gl.int64) * KV_HEADS + kv_head) * GROUP * HEAD_DIM
    tensors = (queries + first_query, out + first_query)
    rows = (first_packed, query_len, context_len, end)
    head_keys = keys + kv_head * HEAD_DIM
    head_values = values + kv_head * HEAD_DIM
    gl.warp_specialize(
        [
            (_attend, (key_ring, value_ring, staging, turns, tensors, rows, scale, KV_HEADS, GROUP, gl.constexpr(0))),
            (_attend, (key_ring, value_ring, staging, turns, tensors, rows, scale, KV_HEADS, GROUP, gl.constexpr(1))),
            (_load_blocks, (key_ring, value_ring, head_keys, head_values, page_table, end, KV_HEADS, PAGE_SIZE)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[224, 56] if HEAD_DIM > 128 else [216, 72],
    )  # fmt: skip


@gluon.jit
def _add(first: Value, second: Value) -> Value:
    return first + second


def prefill_attention(
    queries: Tensor, metadata: BatchMetadata, kv: KVCache, params: AttentionParams, min_query_len: int, out: Tensor
) -> None:
    """Write the rows of `out` that belong to segments of at least `min_query_len` rows."""
    kv_heads, head_dim = kv.keys.shape[2:]
    group = queries.shape[1] // (kv_heads * head_dim)
    segments = len(metadata.slots)
    page_ids = metadata.page_tables.page_ids
    tiles = len(queries) * group // _TILE_ROWS.value + min(segments, len(queries) // min_query_len)
    launch(
        _prefill_attention, (tiles * kv_heads,), queries, kv.keys, kv.values, out,
        metadata.slots, metadata.cu_seqlens_q, metadata.seq_lens, page_ids,
        segments, page_ids.shape[1], min_query_len, params.log2_scale(head_dim),
        KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, PAGE_SIZE=metadata.page_tables.page_size,
        BLOCK_SEGMENTS=max(next_power_of_2(max(segments, len(page_ids))), 128),
        BLOCK_N=_BLOCK_VALUES // head_dim, STAGES=_STAGES, num_warps=4, maxnreg=168,
    )  # fmt: skip
