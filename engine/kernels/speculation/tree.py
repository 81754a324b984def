"""Draft trees: giving rows their places in a tree, and afterwards moving the accepted path's KV into line."""

from dataclasses import replace

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.metadata import BatchMetadata


def tree_metadata_torch(parents: Tensor, rows: BatchMetadata) -> BatchMetadata:
    """Make each request's last cells the nodes of a tree, with these rows as the last of them.

    `parents` is [segments, nodes] int32. A parent comes before its child, and -1 is the text before the tree.
    """
    segments, nodes = parents.shape
    # Column 0 stands for the parent -1.
    ancestors = parents.new_zeros(segments, 1 + nodes, dtype=torch.int64)
    levels = parents.new_zeros(segments, 1 + nodes)
    bits = 1 << torch.arange(nodes, device=parents.device)
    for node in range(nodes):
        above = parents[:, node, None].long() + 1
        ancestors[:, 1 + node] = ancestors.gather(1, above)[:, 0] | bits[node]
        levels[:, 1 + node] = levels.gather(1, above)[:, 0] + 1
    positions = rows.seq_lens[:, None] - nodes - 1 + levels[:, -rows.query_len :]
    own = ancestors[:, -rows.query_len :]
    return replace(
        rows, positions=positions.flatten(), span=nodes, parents=parents, ancestors=own.flatten(), scratch={}
    )


@triton.jit(do_not_specialize=["nodes", "width"])
def _tree_metadata(
    parents: Value, seq_lens: Value, positions: Value, ancestors: Value, nodes: Value, width: Value, PDL: tl.constexpr
) -> None:
    follow(PDL)
    segment, node = tl.program_id(0), tl.arange(0, 64)
    bits, level = tl.zeros([64], tl.int64), tl.zeros([64], tl.int32)
    cursor = tl.where(node < nodes, node, -1)
    while tl.max(cursor) >= 0:
        climbing = cursor >= 0
        bits |= climbing.to(tl.int64) << tl.maximum(cursor, 0).to(tl.int64)
        level += climbing.to(tl.int32)
        cursor = tl.minimum(tl.load(parents + segment * nodes + cursor, mask=climbing, other=-1), cursor - 1)
    row, own = segment * width + node - (nodes - width), (node >= nodes - width) & (node < nodes)
    tl.store(positions + row, tl.load(seq_lens + segment) - nodes - 1 + level, mask=own)
    tl.store(ancestors + row, bits, mask=own)


def tree_metadata_triton(parents: Tensor, rows: BatchMetadata) -> BatchMetadata:
    segments, nodes = parents.shape
    positions, ancestors = torch.empty_like(rows.positions), torch.empty_like(rows.positions, dtype=torch.int64)
    launch(
        _tree_metadata, (segments,), parents, rows.seq_lens, positions, ancestors, nodes, rows.query_len, num_warps=1
    )
    return replace(rows, positions=positions, span=nodes, parents=parents, ancestors=ancestors, scratch={})


def compact_kv_torch(pool: Tensor, cells: Tensor, sources: Tensor, width: int) -> None:
    """Give each row's cell the KV of the row `sources[row]`, which is the same row or a later one of its segment.

    `pool` is [planes, pages, page_size, ...].
    """
    flat = pool.flatten(1, 2)
    flat[:, cells] = flat[:, cells[sources]]


@triton.jit(do_not_specialize=["width", "plane_cells"])
def _compact_kv(
    pool: Value, cells: Value, sources: Value, width: Value, plane_cells: Value,
    CELL: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    first, lane = tl.program_id(0) * width, tl.arange(0, BLOCK)
    plane = tl.program_id(1).to(tl.int64) * plane_cells
    # In order, so that a cell is read before it is overwritten.
    for row in range(first + 1, first + width):
        source = tl.load(sources + row)
        if source != row:
            moved = tl.load(pool + (plane + tl.load(cells + source)) * CELL + lane, mask=lane < CELL)
            tl.store(pool + (plane + tl.load(cells + row)) * CELL + lane, moved, mask=lane < CELL)
            tl.debug_barrier()


def compact_kv_triton(pool: Tensor, cells: Tensor, sources: Tensor, width: int) -> None:
    planes, pages, page_size, entry_size = pool.flatten(3).shape
    launch(
        _compact_kv, (len(cells) // width, planes), pool, cells, sources, width, pages * page_size,
        CELL=entry_size, BLOCK=next_power_of_2(entry_size), num_warps=1,
    )  # fmt: skip


tree_metadata = twins(tree_metadata_torch, tree_metadata_triton)
compact_kv = twins(compact_kv_torch, compact_kv_triton)
