"""What the layers and kernels need to know about a forward pass: where each row sits, and what kind of row it is."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from engine.integers import ceil_div
from engine.protocol import SegmentKind

Kinds = frozenset[SegmentKind]
"""The kinds of segment that a forward pass may hold. It is fixed for a CUDA graph, so code may branch on it."""

PREFILL_KINDS: Kinds = frozenset({SegmentKind.PREFILL, SegmentKind.DECODE})
DECODE_KINDS: Kinds = frozenset({SegmentKind.DECODE})
VERIFY_KINDS: Kinds = frozenset({SegmentKind.VERIFY})
MIXED_KINDS: Kinds = frozenset({SegmentKind.PREFILL, SegmentKind.VERIFY})


@dataclass(frozen=True)
class PageTables:
    """Every request's place in the KV pool, indexed by slot."""

    kv_lens: Tensor  # [slots] int32: tokens that have KV
    page_ids: Tensor  # [slots, max pages] int32
    page_size: int
    frees_passed_pages: bool = False
    """Whether these are the windowed layers' tables, whose entries before a window may name another request's pages."""
    shared_prefixes: Tensor | None = None
    """[slots, 2] int32: an id and a length. Requests with one id start with the same tokens, so attention may read
    their KV once. The length is 0 for a request that shares nothing."""


class Ragged(NamedTuple):
    """For a step whose requests each verify their own number of drafts. A node is a row that has logits."""

    max_nodes: int  # of one segment
    cu_nodes: Tensor  # [segments + 1]: each segment's first node. A prefill chunk has one, and padding has none
    node_segments: Tensor  # [nodes]
    num_verifying: Tensor  # [1]: the segments that verify come first


@dataclass(frozen=True)
class BatchMetadata:
    """One forward pass. Its rows are grouped into segments, one for each request. Indices are int32."""

    page_tables: PageTables
    kinds: Kinds
    query_len: int  # the length of every segment, or 0 if they may differ; it says nothing of their kind
    slots: Tensor  # [segments]: each request's slot
    cu_seqlens_q: Tensor  # [segments + 1]: each segment's first row
    seq_lens: Tensor  # [segments]: each request's length, these rows included
    token_slots: Tensor  # [rows]: the slot of each row's request
    positions: Tensor  # [rows]
    slot_mapping: Tensor  # [rows]: where each row's KV goes, as page * page_size + offset
    # Attention is causal, except in a span. A draft block is each request's last `span` tokens, which all see each
    # other. In a pass with trees, a row sees the tokens before its `span_starts`, and of the `span` from there on,
    # those whose bits are set in its `ancestors`.
    span: int = 0
    span_starts: Tensor | None = None  # [rows]
    parents: Tensor | None = None  # [segments, span], or [rows] in a ragged step
    ancestors: Tensor | None = None  # [rows] int64
    ragged: Ragged | None = None
    windowed: "BatchMetadata | None" = None  # the same pass for windowed layers, if they have a pool of their own
    scratch: dict[Any, Any] = field(default_factory=dict)  # values that later layers or stages of this step reuse

    @property
    def typical_query_len(self) -> int:
        """The segment length for kernels to choose their tiles by, or 0 if some segments may be long."""
        if self.query_len or self.ragged is None or self.has_prefill:
            return self.query_len
        # Twice the mean, since some segments are padding, and a longer one than a tile holds reads its KV again.
        return min(ceil_div(2 * len(self.positions), len(self.slots)), self.ragged.max_nodes)

    @property
    def cu_nodes(self) -> Tensor | None:
        return None if self.ragged is None else self.ragged.cu_nodes

    @property
    def has_prefill(self) -> bool:
        return SegmentKind.PREFILL in self.kinds

    @property
    def has_drafts(self) -> bool:
        """Whether some rows may yet be rejected, and so must not change state that cannot be overwritten."""
        return SegmentKind.VERIFY in self.kinds
