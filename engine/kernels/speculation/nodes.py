"""Where a step's nodes are. A node is a row that has logits: a root, a draft, or the last row of a prefill chunk.

A segment's nodes are its last rows. Segments have equally many, unless the step is ragged.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.backend import Value, tl, triton
from engine.metadata import BatchMetadata


def max_nodes(metadata: BatchMetadata, total_nodes: int) -> int:
    """The most that one segment may have."""
    return total_nodes // len(metadata.slots) if metadata.ragged is None else metadata.ragged.max_nodes


class NodeGrid(NamedTuple):
    """For the torch twins: all segments' nodes, padded to [segments, max nodes] by repeating each one's last."""

    is_node: Tensor
    rows: Tensor
    logit_rows: Tensor
    is_ancestor: Tensor  # [segments, i, j]: node j is node i or one of its ancestors

    @classmethod
    def of(cls, metadata: BatchMetadata, total_nodes: int) -> "NodeGrid":
        num_segments = len(metadata.slots)
        node = torch.arange(max_nodes(metadata, total_nodes), device=metadata.slots.device)
        if metadata.ragged is None:
            cu_nodes = torch.arange(num_segments + 1, device=node.device) * len(node)
        else:
            cu_nodes = metadata.ragged.cu_nodes
        counts = cu_nodes.diff()[:, None]
        first_nodes = cu_nodes[:-1, None].where(counts > 0, 0)
        counts = counts.clamp(min=1)
        is_node = node < counts
        clamped = node.minimum(counts - 1)
        rows = metadata.cu_seqlens_q[1:, None] - counts + clamped
        is_ancestor = (node[:, None] >= node) & is_node[:, None]
        if metadata.ancestors is not None:
            is_ancestor &= (metadata.ancestors[rows, None] >> node & 1).bool()
        return cls(is_node, rows, first_nodes + clamped, is_ancestor)


@triton.jit
def node_range(segment: Value, cu_nodes: Value, max_nodes: Value) -> tuple[Value, Value]:
    """A segment's first logit row, and its number of nodes. Padding that has none borrows the step's first."""
    first = segment * max_nodes
    count = max_nodes
    if cu_nodes is not None:
        first = tl.load(cu_nodes + segment)
        count = tl.load(cu_nodes + segment + 1) - first
        first = tl.where(count > 0, first, 0)
        count = tl.maximum(count, 1)
    return first, count
