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
    """
    num_segments, num_nodes = parents.shape
    # Column 0 stands for the parent -1.
    ancestors = parents.new_zeros(num_segments, 1 + num_nodes, dtype=torch.int64)
    levels = parents.new_zeros(num_segments, 1 + num_nodes)
    bits = 1 << torch.arange(num_nodes, device=parents.device)
    for node in range(num_nodes):
        parent_column = parents[:, node, None].long() + 1
        ancestors[:, 1 + node] = ancestors.gather(1, parent_column)[:, 0] | bits[node]
        levels[:, 1 + node] = levels.gather(1, parent_column)[:, 0] + 1
    positions = metadata.seq_lens[:, None] - num_nodes - 1 + levels[:, -metadata.query_len :]
    ancestors = ancestors[:, -metadata.query_len :].flatten()
    return replace(
        metadata, positions=positions.flatten(), span=num_nodes, parents=parents, ancestors=ancestors, scratch={}
    )


@triton.jit(do_not_specialize=["num_nodes", "query_len"])
def _tree_metadata(
    parents: Value, seq_lens: Value, positions: Value, ancestors: Value, num_nodes: Value, query_len: Value,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each segment. All of its nodes, which are at most 64, climb to the root together."""
    follow(PDL)
    segment = tl.program_id(0)
    node = tl.arange(0, 64)
    ancestor_bits = tl.zeros([64], tl.int64)
    level = tl.zeros([64], tl.int32)
    cursor = tl.where(node < num_nodes, node, -1)
    while tl.max(cursor) >= 0:
        climbing = cursor >= 0
        ancestor_bits |= climbing.to(tl.int64) << tl.maximum(cursor, 0).to(tl.int64)
        level += climbing.to(tl.int32)
        # The minimum makes the loop end whatever `parents` holds.
        cursor = tl.minimum(tl.load(parents + segment * num_nodes + cursor, mask=climbing, other=-1), cursor - 1)
    row = segment * query_len + node - (num_nodes - query_len)
    is_row = (node >= num_nodes - query_len) & (node < num_nodes)
    tl.store(positions + row, tl.load(seq_lens + segment) - num_nodes - 1 + level, mask=is_row)
    tl.store(ancestors + row, ancestor_bits, mask=is_row)


def tree_metadata_triton(parents: Tensor, metadata: BatchMetadata) -> BatchMetadata:
    num_segments, num_nodes = parents.shape
    positions = torch.empty_like(metadata.positions)
    ancestors = torch.empty_like(metadata.positions, dtype=torch.int64)
    launch(
        _tree_metadata, (num_segments,), parents, metadata.seq_lens, positions, ancestors, num_nodes,
        metadata.query_len, num_warps=1,
    )  # fmt: skip
    return replace(metadata, positions=positions, span=num_nodes, parents=parents, ancestors=ancestors, scratch={})


def compact_kv_torch(pool: Tensor, slot_mapping: Tensor, source_rows: Tensor, query_len: int) -> None:
    """Overwrite each row's KV with that of `source_rows[row]`, which is the same row or a later one of its segment.

    `pool` is [planes, pages, page_size, ...].
    """
    flat = pool.flatten(1, 2)
    flat[:, slot_mapping] = flat[:, slot_mapping[source_rows]]


@triton.jit(do_not_specialize=["query_len", "tokens_per_plane"])
def _compact_kv(
    pool: Value, slot_mapping: Value, source_rows: Value, query_len: Value, tokens_per_plane: Value,
    ENTRY_SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each segment and plane. An entry is one token's values in one plane."""
    follow(PDL)
    root_row = tl.program_id(0) * query_len
    column = tl.arange(0, BLOCK)
    plane_start = tl.program_id(1).to(tl.int64) * tokens_per_plane
    # Rows go in order, so that each entry is read before it is overwritten.
    for row in range(root_row + 1, root_row + query_len):
        source_row = tl.load(source_rows + row)
        if source_row != row:
            source = pool + (plane_start + tl.load(slot_mapping + source_row)) * ENTRY_SIZE + column
            entry = tl.load(source, mask=column < ENTRY_SIZE)
            destination = pool + (plane_start + tl.load(slot_mapping + row)) * ENTRY_SIZE + column
            tl.store(destination, entry, mask=column < ENTRY_SIZE)
            tl.debug_barrier()


def compact_kv_triton(pool: Tensor, slot_mapping: Tensor, source_rows: Tensor, query_len: int) -> None:
    num_planes, num_pages, page_size, entry_size = pool.flatten(3).shape
    launch(
        _compact_kv, (len(slot_mapping) // query_len, num_planes),
        pool, slot_mapping, source_rows, query_len, num_pages * page_size,
        ENTRY_SIZE=entry_size, BLOCK=next_power_of_2(entry_size), num_warps=1,
    )  # fmt: skip


tree_metadata = twins(tree_metadata_torch, tree_metadata_triton)
compact_kv = twins(compact_kv_torch, compact_kv_triton)
