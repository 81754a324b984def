"""Where each row of a step sits: its request's slot, its position, and where its KV goes in the pool."""

import torch
from torch import Tensor

from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.metadata import BatchMetadata, Kinds, PageTables


def build_metadata_torch(
    slots: Tensor,
    page_tables: PageTables,
    kinds: Kinds,
    rows: int,
    cu_seqlens_q: Tensor | None = None,
    offset: int = 0,
) -> BatchMetadata:
    """Split `rows` rows into segments, at `cu_seqlens_q` or else evenly. Each starts at its `kv_lens + offset`."""
    query_len = 0
    if cu_seqlens_q is None:
        query_len = rows // len(slots)
        cu_seqlens_q = torch.arange(0, rows + 1, query_len, dtype=torch.int32, device=slots.device)
    query_lens = cu_seqlens_q.diff()
    seq_lens = page_tables.kv_lens[slots] + offset + query_lens
    token_slots = slots.repeat_interleave(query_lens)
    positions = torch.arange(rows, dtype=torch.int32, device=slots.device)
    positions += (seq_lens - cu_seqlens_q[1:]).repeat_interleave(query_lens)
    page_size = page_tables.page_size
    slot_mapping = page_tables.page_ids[token_slots, positions // page_size] * page_size + positions % page_size
    return BatchMetadata(
        page_tables, kinds, query_len, slots, cu_seqlens_q, seq_lens, token_slots, positions, slot_mapping
    )


@triton.jit(
    do_not_specialize=["query_len", "offset", "max_pages"], do_not_specialize_on_alignment=["slots", "cu_seqlens_q"]
)
def _build_metadata(
    slots: Value, kv_lens: Value, page_ids: Value, cu_seqlens_q: Value, seq_lens: Value, token_slots: Value,
    positions: Value, slot_mapping: Value, query_len: Value, offset: Value, max_pages: Value,
    PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    segment = tl.program_id(0)
    if query_len > 0:
        start = segment * query_len
        size = query_len
        tl.store(cu_seqlens_q + segment + 1, start + size)
        tl.store(cu_seqlens_q, 0, mask=segment == 0)
    else:
        start = tl.load(cu_seqlens_q + segment)
        size = tl.load(cu_seqlens_q + segment + 1) - start
    slot = tl.load(slots + segment)
    context_len = tl.load(kv_lens + slot) + offset
    tl.store(seq_lens + segment, context_len + size)
    for first in range(0, size, BLOCK):
        row = first + tl.arange(0, BLOCK)
        live = row < size
        position = context_len + row
        page = tl.load(page_ids + slot * max_pages + position // PAGE_SIZE, mask=live)
        tl.store(token_slots + start + row, slot + 0 * row, mask=live)
        tl.store(positions + start + row, position, mask=live)
        tl.store(slot_mapping + start + row, page * PAGE_SIZE + position % PAGE_SIZE, mask=live)


def build_metadata_triton(
    slots: Tensor,
    page_tables: PageTables,
    kinds: Kinds,
    rows: int,
    cu_seqlens_q: Tensor | None = None,
    offset: int = 0,
) -> BatchMetadata:
    query_len = 0
    if cu_seqlens_q is None:
        query_len = rows // len(slots)
        cu_seqlens_q = slots.new_empty(len(slots) + 1)
    seq_lens = torch.empty_like(slots)
    token_slots = slots.new_empty(rows)
    positions = slots.new_empty(rows)
    slot_mapping = slots.new_empty(rows)
    launch(
        _build_metadata, (len(slots),), slots, page_tables.kv_lens, page_tables.page_ids, cu_seqlens_q, seq_lens,
        token_slots, positions, slot_mapping, query_len, offset, page_tables.page_ids.shape[1],
        PAGE_SIZE=page_tables.page_size, BLOCK=128,
    )  # fmt: skip
    return BatchMetadata(
        page_tables, kinds, query_len, slots, cu_seqlens_q, seq_lens, token_slots, positions, slot_mapping
    )


build_metadata = twins(build_metadata_torch, build_metadata_triton)
