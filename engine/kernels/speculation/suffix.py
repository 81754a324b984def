"""Suffix lookup: find the longest earlier match of a request's last tokens, and propose the tokens that followed it.

It differs from the n-gram lookup in that a search ends as soon as no place still matches, so long matches are cheap.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.speculation.ngram import load_tokens, match_confidence_torch, match_confidence_triton
from engine.metadata import PageTables


class EarlierReplies(NamedTuple):
    """Text that is searched as if it came just before a request's own. A negative token ends each reply."""

    tokens: Tensor  # [slots, capacity] int32, at the end of each row
    lengths: Tensor  # [slots] int32


class Match(NamedTuple):
    tokens: Tensor  # [segments, draft_length] int32
    confidences: Tensor  # [segments, draft_length] float32
    lengths: Tensor  # [segments] int32: how many tokens matched


def suffix_lookup_torch(
    history: Tensor,
    slots: Tensor,
    page_tables: PageTables,
    draft_length: int,
    max_match: int,
    earlier: EarlierReplies | None = None,
) -> Match:
    """The tokens after the longest earlier match, or after the latest of several.

    Matches of `max_match` tokens or more count as equally long. `history` is as for `ngram_lookup`, and so is a
    continuation that reaches the end of the text. The end of an earlier reply becomes token 0, with no confidence.
    """
    lengths = page_tables.kv_lens[slots, None].long()
    page_size = page_tables.page_size
    positions = torch.arange(int(lengths.max()), device=slots.device).minimum(lengths - 1)
    tokens = history[page_tables.page_ids[slots[:, None], positions // page_size] * page_size + positions % page_size]
    num_earlier = 0 if earlier is None else int(earlier.lengths[slots].max())
    if earlier is not None and num_earlier:
        is_held = torch.arange(num_earlier, 0, -1, device=slots.device) <= earlier.lengths[slots, None]
        tokens = torch.cat([earlier.tokens[slots, -num_earlier:].where(is_held, -1), tokens], dim=1)
    last = num_earlier + lengths[:, 0] - 1
    # Every earlier position starts as the end of a match, and drops out at the first token that differs.
    segments, ends = (torch.arange(tokens.shape[1], device=slots.device) < last[:, None]).nonzero().unbind(1)
    match_ends = last - 1
    match_lens = torch.zeros_like(slots)
    for lag in range(max_match):
        own = last[segments] - lag
        matching = (ends >= lag) & (own >= num_earlier) & (tokens[segments, ends - lag] == tokens[segments, own])
        segments = segments[matching]
        ends = ends[matching]
        if not len(ends):
            break
        match_ends.scatter_reduce_(0, segments, ends, "amax", include_self=False)
        match_lens[segments] = lag + 1
    offsets = torch.arange(draft_length, device=slots.device)
    drafts = tokens.gather(1, match_ends[:, None] + 1 + offsets % (last - match_ends)[:, None])
    confidences = match_confidence_torch(match_lens[:, None] + offsets) * (drafts >= 0)
    return Match(drafts.clamp(min=0), confidences, match_lens)


@triton.jit
def _load_text(
    history: Value, page_table: Value, earlier_end: Value, position: Value, mask: Value, PAGE_SIZE: tl.constexpr
) -> Value:
    """The earlier replies have the negative positions."""
    tokens = load_tokens(history, page_table, tl.maximum(position, 0), mask & (position >= 0), PAGE_SIZE)
    if earlier_end is not None:
        tokens = tl.maximum(tokens, tl.load(earlier_end + position, mask=mask & (position < 0), other=-1))
    return tokens


@triton.jit(do_not_specialize=["max_pages", "capacity", "draft_length"], do_not_specialize_on_alignment=["slots"])
def _suffix_lookup(
    history: Value, slots: Value, kv_lens: Value, page_ids: Value, earlier: Value, earlier_lens: Value,
    out: Value, confidences: Value, match_lens: Value, max_pages: Value, capacity: Value, draft_length: Value,
    PAGE_SIZE: tl.constexpr, MAX_MATCH: tl.constexpr, BLOCK_DRAFTS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each request."""
    follow(PDL)
    segment = tl.program_id(0)
    slot = tl.load(slots + segment)
    length = tl.load(kv_lens + slot)
    page_table = page_ids + slot * max_pages
    start = 0
    if earlier is not None:
        start = -tl.load(earlier_lens + slot)
        earlier += (slot + 1).to(tl.int64) * capacity
    match_len = 0
    match_end = length - 2
    for first in range(start, length - 1, BLOCK):
        position = first + tl.arange(0, BLOCK)
        matching = position < length - 1
        lag = 0
        latest = first  # the last position of this block that still matches, or one before the start
        while (latest >= start) & (lag < tl.minimum(length, MAX_MATCH)):
            suffix_token = load_tokens(history, page_table, length - 1 - lag, lag < length, PAGE_SIZE)
            matching &= position - lag >= start
            matching &= _load_text(history, page_table, earlier, position - lag, matching, PAGE_SIZE) == suffix_token
            lag += 1
            latest = tl.max(tl.where(matching, position, start - 1))
            is_best = (latest >= start) & (lag >= match_len)
            match_end = tl.where(is_best, latest, match_end)
            match_len = tl.where(is_best, lag, match_len)
    draft = tl.arange(0, BLOCK_DRAFTS)
    is_draft = draft < draft_length
    source = match_end + 1 + draft % (length - 1 - match_end)
    tokens = _load_text(history, page_table, earlier, source, is_draft, PAGE_SIZE)
    confidence = tl.where(tokens >= 0, match_confidence_triton(match_len + draft), 0.0)
    tl.store(out + segment * draft_length + draft, tl.maximum(tokens, 0), mask=is_draft)
    tl.store(confidences + segment * draft_length + draft, confidence, mask=is_draft)
    tl.store(match_lens + segment, match_len)


def suffix_lookup_triton(
    history: Tensor,
    slots: Tensor,
    page_tables: PageTables,
    draft_length: int,
    max_match: int,
    earlier: EarlierReplies | None = None,
) -> Match:
    tokens = slots.new_empty(len(slots), draft_length)
    out = Match(tokens, torch.empty_like(tokens, dtype=torch.float32), slots.new_empty(len(slots)))
    launch(
        _suffix_lookup, (len(slots),), history, slots, page_tables.kv_lens, page_tables.page_ids,
        *(earlier or (None, None)), *out, page_tables.page_ids.shape[1], earlier.tokens.shape[1] if earlier else 0,
        draft_length,
        PAGE_SIZE=page_tables.page_size, MAX_MATCH=max_match, BLOCK_DRAFTS=max(next_power_of_2(draft_length), 32),
        BLOCK=2048, num_warps=8,
    )  # fmt: skip
    return out


suffix_lookup = twins(suffix_lookup_torch, suffix_lookup_triton)
