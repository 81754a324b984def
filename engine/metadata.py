"""x"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class PageTables:
    """The tables, indexed by slot, that place a request's rows in the pool."""

    kv_lens: Tensor  # [slots] int32: rows that have KV
    page_ids: Tensor  # [slots, pages a request] int32
    page_size: int


@dataclass(frozen=True)
class BatchMetadata:
    """The rows of one forward pass. Every row belongs to a segment; indices are int32."""

    page_tables: PageTables
    query_len: int  # rows in every segment, or 0 if segments differ
    slots: Tensor  # [segments]
    cu_seqlens_q: Tensor  # [segments + 1]: each segment's first row
    seq_lens: Tensor  # [segments]: each request's length with these rows
    token_slots: Tensor  # [rows]
    positions: Tensor  # [rows]
    slot_mapping: Tensor  # [rows]: page * page_size + place in the page
    # Attention is causal, except among each request's last `span` cells. There a row sees the cells whose bits
    # are set in its `ancestors`, or all of them if there is no tree.
    span: int = 0
    parents: Tensor | None = None  # [segments, span]
    ancestors: Tensor | None = None  # [rows] int64
    scratch: dict[Any, Any] = field(default_factory=dict)  # what kernels work out once for all layers
