"""Where each row of a step sits: its slot, its position and its cell in the KV pool."""

import torch
from torch import Tensor

from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.metadata import BatchMetadata, Kinds, PageTables


def build_metadata_torch(
    slots: Tensor,
    page_tables: PageTables,
    kinds: Kinds,
    count: int,
    cu_seqlens_q: Tensor | None = None,
    offset: int = 0,
) -> BatchMetadata:
    """Lay `count` rows after each request's `length + offset`, split at `cu_seqlens_q` or else evenly."""
    width = 0
    if cu_seqlens_q is None:
        width = count // len(slots)
        cu_seqlens_q = torch.arange(0, count + 1, width, dtype=torch.int32, device=slots.device)
    sizes = cu_seqlens_q.diff()
    seq_lens = page_tables.kv_lens[slots] + offset + sizes
    token_slots = slots.repeat_interleave(sizes)
    positions = torch.arange(count, dtype=torch.int32, device=slots.device)
    positions += (seq_lens - cu_seqlens_q[1:]).repeat_interleave(sizes)
    cells = (
        page_tables.page_ids[token_slots, positions // page_tables.page_size] * page_tables.page_size
        + positions % page_tables.page_size
    )
    return BatchMetadata(page_tables, kinds, width, slots, cu_seqlens_q, seq_lens, token_slots, positions, cells)


@triton.jit(
    do_not_specialize=["width", "offset", "table_width"], do_not_specialize_on_alignment=["slots", "cu_seqlens_q"]
)
def _build_metadata(
    slots: Value, lengths: Value, pages: Value, cu_seqlens_q: Value, seq_lens: Value,
    token_slots: Value, positions: Value, cells: Value, width: Value, offset: Value, table_width: Value,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    segment = tl.program_id(0)
    if width > 0:
        start = segment * width
        size = width
        tl.store(cu_seqlens_q + segment + 1, start + size)
        tl.store(cu_seqlens_q, 0, mask=segment == 0)
    else:
        start = tl.load(cu_seqlens_q + segment)
        size = tl.load(cu_seqlens_q + segment + 1) - start
    slot = tl.load(slots + segment)
    past = tl.load(lengths + slot) + offset
    tl.store(seq_lens + segment, past + size)
    for first in range(0, size, BLOCK):
        row = first + tl.arange(0, BLOCK)
        live = row < size
        position = past + row
        page = tl.load(pages + slot * table_width + position // PAGE, mask=live)
        tl.store(token_slots + start + row, slot + 0 * row, mask=live)
        tl.store(positions + start + row, position, mask=live)
        tl.store(cells + start + row, page * PAGE + position % PAGE, mask=live)


def build_metadata_triton(
    slots: Tensor,
    page_tables: PageTables,
    kinds: Kinds,
    count: int,
    cu_seqlens_q: Tensor | None = None,
    offset: int = 0,
) -> BatchMetadata:
    width = 0
    if cu_seqlens_q is None:
        width, cu_seqlens_q = count // len(slots), slots.new_empty(len(slots) + 1)
    seq_lens = torch.empty_like(slots)
    token_slots, positions, cells = (slots.new_empty(count) for _ in range(3))
    launch(
        _build_metadata, (len(slots),), slots, page_tables.kv_lens, page_tables.page_ids, cu_seqlens_q, seq_lens,
        token_slots, positions, cells,
        width, offset, page_tables.page_ids.shape[1], PAGE=page_tables.page_size, BLOCK=128,
    )  # fmt: skip
    return BatchMetadata(page_tables, kinds, width, slots, cu_seqlens_q, seq_lens, token_slots, positions, cells)


build_metadata = twins(build_metadata_torch, build_metadata_triton)
