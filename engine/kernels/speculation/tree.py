"""Draft trees: the positions and attention mask of a tree's rows, and compacting the accepted path's KV afterwards."""

from dataclasses import replace

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.metadata import BatchMetadata


def tree_metadata_torch(parents: Tensor, metadata: BatchMetadata) -> BatchMetadata:
    """Treat each request's last tokens as the nodes of a tree. This pass's rows are the last of those nodes.

    `parents` is [segments, nodes] int32. A parent comes before its child, and -1 stands for the text before the tree.
    In a ragged step it is [rows], and a row that is not a node becomes a tree of its own, which makes it causal.
    """
    device = parents.device
    num_segments = len(metadata.slots)
    if metadata.ragged is None:
        node_parents = parents
        counts = parents.new_full((num_segments,), parents.shape[1])
    else:
        counts = metadata.ragged.cu_nodes.diff()
        rows = (
            metadata.cu_seqlens_q[1:, None] - counts[:, None] + torch.arange(metadata.ragged.max_nodes, device=device)
        )
        node_parents = parents[rows.clamp(max=len(parents) - 1)]
    num_nodes = node_parents.shape[1]
    # Column 0 stands for the parent -1.
    ancestors = parents.new_zeros(num_segments, 1 + num_nodes, dtype=torch.int64)
    levels = parents.new_zeros(num_segments, 1 + num_nodes)
    bits = 1 << torch.arange(num_nodes, device=device)
    for node in range(num_nodes):
        parent_column = node_parents[:, node, None].long() + 1
        ancestors[:, 1 + node] = ancestors.gather(1, parent_column)[:, 0] | bits[node]
        levels[:, 1 + node] = levels.gather(1, parent_column)[:, 0] + 1

    segments = torch.arange(num_segments, device=device).repeat_interleave(metadata.cu_seqlens_q.diff())
    span_starts = (metadata.seq_lens - counts)[segments].minimum(metadata.positions)
    columns = 1 + metadata.positions - span_starts
    return replace(
        metadata,
        positions=span_starts + levels[segments, columns] - 1,
        span=num_nodes,
        span_starts=span_starts,
        parents=parents,
        ancestors=ancestors[segments, columns],
        scratch={},
    )


@triton.jit(do_not_specialize=["max_nodes"], do_not_specialize_on_alignment=["cu_seqlens_q"])
def _tree_metadata(
    parents: Value, cu_seqlens_q: Value, seq_lens: Value, cu_nodes: Value, positions: Value, span_starts: Value,
    ancestors: Value, max_nodes: Value, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each segment. All of its nodes, which are at most 64, climb to the root together."""
    follow(PDL)
    segment = tl.program_id(0)
    start = tl.load(cu_seqlens_q + segment)
    end = tl.load(cu_seqlens_q + segment + 1)
    seq_len = tl.load(seq_lens + segment)
    if cu_nodes is not None:
        num_nodes = tl.load(cu_nodes + segment + 1) - tl.load(cu_nodes + segment)
        parents += end - num_nodes
    else:
        num_nodes = max_nodes
        parents += segment * num_nodes
    node = tl.arange(0, 64)
    ancestor_bits = tl.zeros([64], tl.int64)
    level = tl.zeros([64], tl.int32)
    cursor = tl.where(node < num_nodes, node, -1)
    while tl.max(cursor) >= 0:
        climbing = cursor >= 0
        ancestor_bits |= climbing.to(tl.int64) << tl.maximum(cursor, 0).to(tl.int64)
        level += climbing.to(tl.int32)
        # The minimum makes the loop end whatever `parents` holds.
        cursor = tl.minimum(tl.load(parents + cursor, mask=climbing, other=-1), cursor - 1)
    row = end - num_nodes + node
    is_row = (row >= start) & (row < end)
    tl.store(positions + row, seq_len - num_nodes - 1 + level, mask=is_row)
    tl.store(span_starts + row, seq_len - num_nodes + 0 * node, mask=is_row)
    tl.store(ancestors + row, ancestor_bits, mask=is_row)
    for first in range(start, end - num_nodes, 64):
        other_row = first + node
        is_other = other_row < end - num_nodes
        tl.store(positions + other_row, seq_len - end + other_row, mask=is_other)
        tl.store(span_starts + other_row, seq_len - end + other_row, mask=is_other)
        tl.store(ancestors + other_row, tl.full([64], 1, tl.int64), mask=is_other)


def tree_metadata_triton(parents: Tensor, metadata: BatchMetadata) -> BatchMetadata:
    span = parents.shape[1] if metadata.ragged is None else metadata.ragged.max_nodes
    positions = torch.empty_like(metadata.positions)
    span_starts = torch.empty_like(metadata.positions)
    ancestors = torch.empty_like(metadata.positions, dtype=torch.int64)
    launch(
        _tree_metadata, (len(metadata.slots),), parents, metadata.cu_seqlens_q, metadata.seq_lens, metadata.cu_nodes,
        positions, span_starts, ancestors, span, num_warps=1,
    )  # fmt: skip
    return replace(
        metadata,
        positions=positions,
        span=span,
        span_starts=span_starts,
        parents=parents,
        ancestors=ancestors,
        scratch={},
    )


def compact_kv_torch(pool: Tensor, slot_mapping: Tensor, source_rows: Tensor, cu_seqlens_q: Tensor) -> None:
    """Overwrite each row's KV with that of `source_rows[row]`, which is the same row or a later one of its segment.

    `pool` is [planes, pages, page_size, ...].
    """
    flat = pool.flatten(1, 2)
    flat[:, slot_mapping] = flat[:, slot_mapping[source_rows]]


@triton.jit(do_not_specialize=["tokens_per_plane"], do_not_specialize_on_alignment=["cu_seqlens_q"])
def _compact_kv(
    pool: Value, slot_mapping: Value, source_rows: Value, cu_seqlens_q: Value, tokens_per_plane: Value,
    ENTRY_SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each segment and plane. An entry is one token's values in one plane."""
    follow(PDL)
    end = tl.load(cu_seqlens_q + tl.program_id(0) + 1)
    root_row = tl.maximum(tl.load(cu_seqlens_q + tl.program_id(0)), end - 64)  # a longer segment is no tree
    column = tl.arange(0, BLOCK)
    plane_start = tl.program_id(1).to(tl.int64) * tokens_per_plane
    # Rows go in order, so that each entry is read before it is overwritten.
    for row in range(root_row + 1, end):
        source_row = tl.load(source_rows + row)
        if source_row != row:
            source = pool + (plane_start + tl.load(slot_mapping + source_row)) * ENTRY_SIZE + column
            entry = tl.load(source, mask=column < ENTRY_SIZE)
            destination = pool + (plane_start + tl.load(slot_mapping + row)) * ENTRY_SIZE + column
            tl.store(destination, entry, mask=column < ENTRY_SIZE)
            tl.debug_barrier()


def compact_kv_triton(pool: Tensor, slot_mapping: Tensor, source_rows: Tensor, cu_seqlens_q: Tensor) -> None:
    num_planes, num_pages, page_size, entry_size = pool.flatten(3).shape
    launch(
        _compact_kv, (len(cu_seqlens_q) - 1, num_planes),
        pool, slot_mapping, source_rows, cu_seqlens_q, num_pages * page_size,
        ENTRY_SIZE=entry_size, BLOCK=next_power_of_2(entry_size), num_warps=1,
    )  # fmt: skip


tree_metadata = twins(tree_metadata_torch, tree_metadata_triton)
compact_kv = twins(compact_kv_torch, compact_kv_triton)
