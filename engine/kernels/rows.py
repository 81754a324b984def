"""Where each row of a step sits: its slot, its position and its cell in the KV pool."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from engine.kernels.backend import Value, follow, launch, tl, triton, twins


@dataclass(frozen=True)
class Paging:
    """The tables, indexed by slot, that place a request's rows in the pool."""

    lengths: Tensor  # [slots] int32: rows that have KV
    pages: Tensor  # [slots, pages a request] int32
    page_size: int


@dataclass(frozen=True)
class Rows:
    """The rows of one forward pass. Every row belongs to a segment; indices are int32."""

    paging: Paging
    width: int  # rows in every segment, or 0 if segments differ
    slots: Tensor  # [segments]
    starts: Tensor  # [segments + 1]: each segment's first row
    ends: Tensor  # [segments]: each request's length with these rows
    row_slots: Tensor  # [rows]
    positions: Tensor  # [rows]
    cells: Tensor  # [rows]: page * page_size + place in the page
    # Attention is causal, except among each request's last `span` cells. There a row sees the cells whose bits
    # are set in its `ancestors`, or all of them if there is no tree.
    span: int = 0
    parents: Tensor | None = None  # [segments, span]
    ancestors: Tensor | None = None  # [rows] int64
    memo: dict[Any, Any] = field(default_factory=dict)  # what kernels work out once for all layers


def locate_torch(slots: Tensor, paging: Paging, count: int, starts: Tensor | None = None, offset: int = 0) -> Rows:
    """Lay `count` rows after each request's `length + offset`, split at `starts` or else evenly."""
    width = 0
    if starts is None:
        width = count // len(slots)
        starts = torch.arange(0, count + 1, width, dtype=torch.int32, device=slots.device)
    sizes = starts.diff()
    ends = paging.lengths[slots] + offset + sizes
    row_slots = slots.repeat_interleave(sizes)
    positions = torch.arange(count, dtype=torch.int32, device=slots.device)
    positions += (ends - starts[1:]).repeat_interleave(sizes)
    cells = paging.pages[row_slots, positions // paging.page_size] * paging.page_size + positions % paging.page_size
    return Rows(paging, width, slots, starts, ends, row_slots, positions, cells)


@triton.jit(do_not_specialize=["width", "offset", "table_width"], do_not_specialize_on_alignment=["slots", "starts"])
def _locate(
    slots: Value, lengths: Value, pages: Value, starts: Value, ends: Value,
    row_slots: Value, positions: Value, cells: Value, width: Value, offset: Value, table_width: Value,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    segment = tl.program_id(0)
    if width > 0:
        start = segment * width
        size = width
        tl.store(starts + segment + 1, start + size)
        tl.store(starts, 0, mask=segment == 0)
    else:
        start = tl.load(starts + segment)
        size = tl.load(starts + segment + 1) - start
    slot = tl.load(slots + segment)
    past = tl.load(lengths + slot) + offset
    tl.store(ends + segment, past + size)
    for first in range(0, size, BLOCK):
        row = first + tl.arange(0, BLOCK)
        live = row < size
        position = past + row
        page = tl.load(pages + slot * table_width + position // PAGE, mask=live)
        tl.store(row_slots + start + row, slot + 0 * row, mask=live)
        tl.store(positions + start + row, position, mask=live)
        tl.store(cells + start + row, page * PAGE + position % PAGE, mask=live)


def locate_triton(slots: Tensor, paging: Paging, count: int, starts: Tensor | None = None, offset: int = 0) -> Rows:
    width = 0
    if starts is None:
        width, starts = count // len(slots), slots.new_empty(len(slots) + 1)
    ends = torch.empty_like(slots)
    row_slots, positions, cells = (slots.new_empty(count) for _ in range(3))
    launch(
        _locate, (len(slots),), slots, paging.lengths, paging.pages, starts, ends, row_slots, positions, cells,
        width, offset, paging.pages.shape[1], PAGE=paging.page_size, BLOCK=128,
    )  # fmt: skip
    return Rows(paging, width, slots, starts, ends, row_slots, positions, cells)


locate = twins(locate_torch, locate_triton)
