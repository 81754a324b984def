"""N-gram lookup: find where a request's last tokens appeared before, and read on from there."""

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.metadata import PageTables


def ngram_lookup_torch(history: Tensor, slots: Tensor, page_tables: PageTables, depth: int, longest: int) -> Tensor:
    """[segments, depth] tokens after the longest, then latest, earlier match of up to `longest` tokens.

    `history` holds one token a cell. A continuation that reaches the present starts over, as a loop would.
    """
    lengths, size = page_tables.kv_lens[slots, None], page_tables.page_size
    index = torch.arange(int(lengths.max()), device=slots.device)
    held = index.minimum(lengths - 1)
    tokens = history[page_tables.page_ids[slots[:, None], held // size] * size + held % size]
    matching, matched = index < lengths - 1, torch.zeros_like(held)
    for back in range(longest):
        wanted = tokens.gather(1, (lengths.long() - 1 - back).clamp(min=0))
        matching = matching & (index >= back) & (tokens.roll(back, 1) == wanted)
        matched += matching
    found = (matched * lengths + index).where(index < lengths - 1, -1).amax(1, keepdim=True)
    found = (found % lengths).where(found >= 0, -1)
    return tokens.gather(1, found + 1 + torch.arange(depth, device=slots.device) % (lengths - 1 - found))


@triton.jit
def _token(history: Value, table: Value, index: Value, live: Value, PAGE: tl.constexpr) -> Value:
    page = tl.load(table + index // PAGE, mask=live, other=0)
    return tl.load(history + page * PAGE + index % PAGE, mask=live, other=-1)


@triton.jit(do_not_specialize=["table_width", "depth"], do_not_specialize_on_alignment=["slots"])
def _ngram_lookup(
    history: Value, slots: Value, lengths: Value, pages: Value, out: Value, table_width: Value, depth: Value,
    PAGE: tl.constexpr, LONGEST: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    slot = tl.load(slots + tl.program_id(0))
    length, table = tl.load(lengths + slot), pages + slot * table_width
    best = tl.full([BLOCK], -1, tl.int32)
    for first in range(0, length - 1, BLOCK):
        index = first + tl.arange(0, BLOCK)
        live = index < length - 1
        matching, score = live, index
        for back in tl.static_range(LONGEST):
            wanted = _token(history, table, length - 1 - back, back < length, PAGE)
            reaches = live & (index >= back)
            matching = matching & reaches & (_token(history, table, index - back, reaches, PAGE) == wanted)
            score += matching.to(tl.int32) * length
        best = tl.maximum(best, tl.where(live, score, -1))
    found = tl.max(best)
    found = tl.where(found >= 0, found % length, -1)
    lane = tl.arange(0, LANES)
    tokens = _token(history, table, found + 1 + lane % (length - 1 - found), lane < depth, PAGE)
    tl.store(out + tl.program_id(0) * depth + lane, tokens, mask=lane < depth)


def ngram_lookup_triton(history: Tensor, slots: Tensor, page_tables: PageTables, depth: int, longest: int) -> Tensor:
    out = slots.new_empty(len(slots), depth)
    launch(
        _ngram_lookup, (len(slots),), history, slots, page_tables.kv_lens, page_tables.page_ids, out,
        page_tables.page_ids.shape[1], depth,
        PAGE=page_tables.page_size, LONGEST=longest, LANES=max(next_power_of_2(depth), 32), BLOCK=1024, num_warps=8,
    )  # fmt: skip
    return out


ngram_lookup = twins(ngram_lookup_torch, ngram_lookup_triton)
