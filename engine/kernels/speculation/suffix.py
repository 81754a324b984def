"""Suffix lookup: find the longest earlier match of a request's last tokens, and propose the tokens that followed it.

It differs from the n-gram lookup in that a search ends as soon as no place still matches, so long matches are cheap.
"""

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.speculation.ngram import load_tokens
from engine.metadata import PageTables


def suffix_lookup_torch(
    history: Tensor, slots: Tensor, page_tables: PageTables, draft_length: int, max_match: int
) -> Tensor:
    """Return [segments, draft_length]: the tokens after the longest earlier match, or the latest of several.

    Matches of `max_match` tokens or more count as equally long. `history` is as for `ngram_lookup`, and so is a
    continuation that reaches the end of the text.
    """
    lengths = page_tables.kv_lens[slots, None].long()
    page_size = page_tables.page_size
    index = torch.arange(int(lengths.max()), device=slots.device)
    positions = index.minimum(lengths - 1)
    tokens = history[page_tables.page_ids[slots[:, None], positions // page_size] * page_size + positions % page_size]
    # Every earlier position starts as the end of a match, and drops out at the first token that differs.
    segments, ends = (index < lengths - 1).nonzero().unbind(1)
    lengths = lengths[:, 0]
    match_ends = lengths - 2
    for lag in range(max_match):
        matching = (ends >= lag) & (tokens[segments, ends - lag] == tokens[segments, lengths[segments] - 1 - lag])
        segments = segments[matching]
        ends = ends[matching]
        if not len(ends):
            break
        match_ends.scatter_reduce_(0, segments, ends, "amax", include_self=False)
    periods = lengths - 1 - match_ends
    sources = match_ends[:, None] + 1 + torch.arange(draft_length, device=slots.device) % periods[:, None]
    return tokens.gather(1, sources)


@triton.jit(do_not_specialize=["max_pages", "draft_length"], do_not_specialize_on_alignment=["slots"])
def _suffix_lookup(
    history: Value, slots: Value, kv_lens: Value, page_ids: Value, out: Value, max_pages: Value, draft_length: Value,
    PAGE_SIZE: tl.constexpr, MAX_MATCH: tl.constexpr, BLOCK_DRAFTS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each request."""
    follow(PDL)
    segment = tl.program_id(0)
    slot = tl.load(slots + segment)
    length = tl.load(kv_lens + slot)
    page_table = page_ids + slot * max_pages
    match_len = 0
    match_end = length - 2
    for first in range(0, length - 1, BLOCK):
        position = first + tl.arange(0, BLOCK)
        matching = position < length - 1
        lag = 0
        latest = first  # the last position of this block that still matches, or -1
        while (latest >= 0) & (lag < MAX_MATCH):
            suffix_token = load_tokens(history, page_table, length - 1 - lag, lag < length, PAGE_SIZE)
            matching &= position >= lag
            matching &= load_tokens(history, page_table, position - lag, matching, PAGE_SIZE) == suffix_token
            lag += 1
            latest = tl.max(tl.where(matching, position, -1))
            is_best = (latest >= 0) & (lag >= match_len)
            match_end = tl.where(is_best, latest, match_end)
            match_len = tl.where(is_best, lag, match_len)
    draft = tl.arange(0, BLOCK_DRAFTS)
    source = match_end + 1 + draft % (length - 1 - match_end)
    tokens = load_tokens(history, page_table, source, draft < draft_length, PAGE_SIZE)
    tl.store(out + segment * draft_length + draft, tokens, mask=draft < draft_length)


def suffix_lookup_triton(
    history: Tensor, slots: Tensor, page_tables: PageTables, draft_length: int, max_match: int
) -> Tensor:
    out = slots.new_empty(len(slots), draft_length)
    launch(
        _suffix_lookup, (len(slots),), history, slots, page_tables.kv_lens, page_tables.page_ids, out,
        page_tables.page_ids.shape[1], draft_length,
        PAGE_SIZE=page_tables.page_size, MAX_MATCH=max_match, BLOCK_DRAFTS=max(next_power_of_2(draft_length), 32),
        BLOCK=2048, num_warps=8,
    )  # fmt: skip
    return out


suffix_lookup = twins(suffix_lookup_torch, suffix_lookup_triton)
