"""Accept drafts: starting at the root, follow the drafts that equal the target's samples. A chain is a simple tree."""

from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.speculation.nodes import NodeGrid, max_nodes, node_range
from engine.metadata import BatchMetadata


class Accepted(NamedTuple):
    """All int32. A segment's nodes are the rows that the target sampled after: its root and its drafts.

    Row numbers are those that hold after a tree's accepted path has been compacted to the segment's first nodes.
    """

    emitted: Tensor  # [segments, 1 + 2 * max nodes]: read it with `split_emitted`
    num_kept: Tensor  # [segments]: how many rows join the request; 0 for padding
    last_rows: Tensor  # [segments]: the last of those rows
    last_tokens: Tensor  # [segments]: the token after that row
    next_tokens: Tensor  # [rows]: the token after each row, valid for the kept rows only
    source_rows: Tensor  # [rows]: the row whose KV and hidden states compaction moves to each row


Array = TypeVar("Array", Tensor, np.ndarray)


def split_emitted(emitted: Array) -> tuple[Array, Array, Array]:
    """Views of `Accepted.emitted`: each path's length, the tokens along it, and a 1 for each node that is on it."""
    num_nodes = emitted.shape[1] // 2
    return emitted[:, 0], emitted[:, 1 : 1 + num_nodes], emitted[:, 1 + num_nodes :]


def accept_torch(
    tokens: Tensor,
    sampled: Tensor,
    metadata: BatchMetadata,
    speculating: Tensor,
    forced_tokens: Tensor | None = None,
    nan_probes: Tensor | None = None,
) -> Accepted:
    """`tokens` is [rows]. `sampled` has the target's sample after each node.

    A slot whose entry in `speculating` is 0 accepts no draft. An entry of `forced_tokens` other than -1 replaces its
    segment's sample, as a prompt's next token does after a chunk. `nan_probes` holds one logit of each node. If one on
    the accepted path is not finite, `emitted` shows no node on the path, not even the root.
    """
    grid = NodeGrid.of(metadata, sampled.numel())
    num_segments, num_nodes = grid.rows.shape
    starts = metadata.cu_seqlens_q[:-1]
    sampled = sampled.flatten()[grid.logit_rows].where(grid.is_node, 0)
    if forced_tokens is not None:
        sampled = torch.where(forced_tokens[:, None] < 0, sampled, forced_tokens[:, None])
    node = torch.arange(num_nodes, device=tokens.device)
    parents = (node - 1).expand(num_segments, -1) if metadata.parents is None else metadata.parents.flatten()[grid.rows]

    differs = tokens[grid.rows] != sampled.gather(1, parents.long().clamp(min=0))
    rejected = (differs | (speculating[metadata.slots, None] == 0)) & (node > 0)
    reachable = grid.is_node & ~(grid.is_ancestor & rejected[:, None]).any(2)
    path_lens, last_nodes = (grid.is_ancestor.sum(2) * reachable).max(1)
    on_path = grid.is_ancestor[torch.arange(num_segments), last_nodes]
    # The accepted nodes in order. Past the path's end, each node stays where it is.
    path = (~on_path).int().argsort(dim=1, stable=True).where(node < path_lens[:, None], node)
    if nan_probes is not None:
        on_path = on_path & (nan_probes[grid.logit_rows].isfinite() | ~on_path).all(1, keepdim=True)

    path_tokens = sampled.gather(1, path)
    is_row = grid.is_node & (grid.rows >= starts[:, None])
    next_tokens = tokens.roll(-1)
    next_tokens[grid.rows[is_row]] = path_tokens[is_row]
    source_rows = torch.arange(len(tokens), device=tokens.device)
    source_rows[grid.rows[is_row]] = grid.rows.gather(1, path)[is_row]
    last_rows = (grid.rows[:, 0] + path_lens - 1).int()
    return Accepted(
        emitted=torch.cat([path_lens[:, None], path_tokens, on_path], dim=1).int(),
        num_kept=(last_rows + 1 - starts).masked_fill_(metadata.slots == 0, 0),
        last_rows=last_rows,
        last_tokens=path_tokens.gather(1, path_lens[:, None] - 1)[:, 0],
        next_tokens=next_tokens,
        source_rows=source_rows.int(),
    )


@triton.jit(
    do_not_specialize=["max_nodes", "probe_stride"],
    do_not_specialize_on_alignment=["forced_tokens", "slots", "cu_seqlens_q"],
)
def _accept(
    tokens: Value, sampled: Value, forced_tokens: Value, speculating: Value, nan_probes: Value, probe_stride: Value,
    slots: Value, cu_seqlens_q: Value, cu_nodes: Value, parents: Value, ancestors: Value,
    emitted: Value, num_kept: Value, last_rows: Value, last_tokens: Value, next_tokens: Value, source_rows: Value,
    max_nodes: Value, BLOCK_NODES: tl.constexpr, BLOCK_ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each segment."""
    follow(PDL)
    segment = tl.program_id(0)
    node = tl.arange(0, BLOCK_NODES)
    first_node, num_nodes = node_range(segment, cu_nodes, max_nodes)
    is_node = node < num_nodes
    slot = tl.load(slots + segment)
    start = tl.load(cu_seqlens_q + segment)
    root_row = tl.load(cu_seqlens_q + segment + 1) - num_nodes
    if ancestors is not None:
        parent = tl.load(parents + root_row + node, mask=is_node, other=0)
        ancestor_bits = tl.load(ancestors + root_row + node, mask=is_node, other=0)
        is_ancestor = (ancestor_bits[:, None] >> node[None, :] & 1).to(tl.int32) * is_node[None, :].to(tl.int32)
    else:
        parent = node - 1
        is_ancestor = (node[:, None] >= node[None, :]).to(tl.int32)
    is_draft = is_node & (node > 0)
    differs = tl.load(tokens + root_row + node, mask=is_draft) != tl.load(sampled + first_node + parent, mask=is_draft)
    rejected = is_draft.to(tl.int32) * tl.where(differs, 1, 1 - tl.load(speculating + slot))
    level = tl.sum(is_ancestor, 1)  # 1 for the root
    reachable_level = tl.where(is_node & (tl.sum(is_ancestor * rejected[None, :], 1) == 0), level, 0)
    path_len, last_node = tl.max(reachable_level, 0, return_indices=True)
    on_path = tl.sum(tl.where(node[:, None] == last_node, is_ancestor, 0), 0)
    # path[i] is the accepted node of level i + 1. Past the path's end, each node stays where it is.
    path = tl.sum(tl.where((on_path * level)[None, :] == node[:, None] + 1, node[None, :], 0), 1)
    path = tl.where(node < path_len, path, node)
    if nan_probes is not None:
        probe = tl.load(nan_probes + (first_node + node).to(tl.int64) * probe_stride, mask=on_path > 0, other=0.0)
        on_path *= tl.min((tl.abs(probe) < float("inf")).to(tl.int32))

    path_tokens = tl.load(sampled + first_node + path, mask=is_node, other=0)
    if forced_tokens is not None:
        forced = tl.load(forced_tokens + segment)
        path_tokens = tl.where(forced < 0, path_tokens, forced)
    emitted += segment * (1 + 2 * max_nodes)
    tl.store(emitted, path_len)
    tl.store(emitted + 1 + node, path_tokens, mask=node < max_nodes)
    tl.store(emitted + 1 + max_nodes + node, on_path, mask=node < max_nodes)
    tl.store(num_kept + segment, tl.where(slot == 0, 0, root_row + path_len - start))
    tl.store(last_rows + segment, root_row + path_len - 1)
    tl.store(last_tokens + segment, tl.sum(tl.where(node == path_len - 1, path_tokens, 0)))
    is_row = is_node & (root_row + node >= start)
    tl.store(source_rows + root_row + node, root_row + path, mask=is_row)
    tl.store(next_tokens + root_row + node, path_tokens, mask=is_row)
    for first in range(start, root_row, BLOCK_ROWS):  # a prompt's rows are followed by the prompt's next token
        row = first + tl.arange(0, BLOCK_ROWS)
        tl.store(next_tokens + row, tl.load(tokens + row + 1, mask=row < root_row), mask=row < root_row)
        tl.store(source_rows + row, row, mask=row < root_row)


def accept_triton(
    tokens: Tensor,
    sampled: Tensor,
    metadata: BatchMetadata,
    speculating: Tensor,
    forced_tokens: Tensor | None = None,
    nan_probes: Tensor | None = None,
) -> Accepted:
    num_segments = len(metadata.slots)
    num_nodes = max_nodes(metadata, sampled.numel())
    out = Accepted(
        emitted=tokens.new_empty(num_segments, 1 + 2 * num_nodes),
        num_kept=tokens.new_empty(num_segments),
        last_rows=tokens.new_empty(num_segments),
        last_tokens=tokens.new_empty(num_segments),
        next_tokens=tokens.new_empty(len(tokens)),
        source_rows=tokens.new_empty(len(tokens)),
    )
    probe_stride = 0 if nan_probes is None else nan_probes.stride(0)
    block_nodes = max(next_power_of_2(num_nodes), 8)
    launch(
        _accept, (num_segments,), tokens, sampled, forced_tokens, speculating, nan_probes, probe_stride,
        metadata.slots, metadata.cu_seqlens_q, metadata.cu_nodes, metadata.parents, metadata.ancestors, *out, num_nodes,
        BLOCK_NODES=block_nodes, BLOCK_ROWS=256, num_warps=max(block_nodes // 16, 1),
    )  # fmt: skip
    return out


accept = twins(accept_torch, accept_triton)
