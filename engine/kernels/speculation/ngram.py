"""N-gram lookup: find where a request's last tokens appeared before, and propose the tokens that followed them."""

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.metadata import PageTables


def match_confidence_torch(lengths: Tensor) -> Tensor:
    """That a match of so many tokens goes on for one more. It is rough, and is calibrated while serving."""
    return (lengths + 0.1) / (lengths + 3.0)


@triton.jit
def match_confidence_triton(lengths: Value) -> Value:
    return (lengths + 0.1) / (lengths + 3.0)


def ngram_lookup_torch(
    history: Tensor, slots: Tensor, page_tables: PageTables, draft_length: int, max_match: int
) -> tuple[Tensor, Tensor]:
    """The tokens after the longest earlier match, or the latest of several, and their confidences.

    Both are [segments, draft_length]. A match is up to `max_match` tokens long. `history` holds the requests' tokens,
    paged like their KV. A continuation that reaches the end of the text starts again from the match, as the text would
    if it were repeating itself.
    """
    lengths = page_tables.kv_lens[slots, None]
    page_size = page_tables.page_size
    index = torch.arange(int(lengths.max()), device=slots.device)
    positions = index.minimum(lengths - 1)
    tokens = history[page_tables.page_ids[slots[:, None], positions // page_size] * page_size + positions % page_size]
    is_earlier = index < lengths - 1
    matching = is_earlier
    match_lens = torch.zeros_like(positions)  # of the match that ends at each position
    for lag in range(max_match):
        suffix_token = tokens.gather(1, (lengths.long() - 1 - lag).clamp(min=0))
        matching = matching & (index >= lag) & (tokens.roll(lag, 1) == suffix_token)
        match_lens += matching
    # The score orders matches by length, and then by position.
    best_score = (match_lens * lengths + index).where(is_earlier, -1).amax(1, keepdim=True)
    match_end = (best_score % lengths).where(best_score >= 0, -1)
    period = lengths - 1 - match_end
    offsets = torch.arange(draft_length, device=slots.device)
    confidences = match_confidence_torch(best_score.clamp(min=0) // lengths + offsets)
    return tokens.gather(1, match_end + 1 + offsets % period), confidences


@triton.jit
def load_tokens(history: Value, page_table: Value, position: Value, mask: Value, PAGE_SIZE: tl.constexpr) -> Value:
    page = tl.load(page_table + position // PAGE_SIZE, mask=mask, other=0)
    return tl.load(history + page * PAGE_SIZE + position % PAGE_SIZE, mask=mask, other=-1)


@triton.jit(do_not_specialize=["max_pages", "draft_length"], do_not_specialize_on_alignment=["slots"])
def _ngram_lookup(
    history: Value, slots: Value, kv_lens: Value, page_ids: Value, out: Value, confidences: Value,
    max_pages: Value, draft_length: Value,
    PAGE_SIZE: tl.constexpr, MAX_MATCH: tl.constexpr, BLOCK_DRAFTS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each request."""
    follow(PDL)
    slot = tl.load(slots + tl.program_id(0))
    length = tl.load(kv_lens + slot)
    page_table = page_ids + slot * max_pages
    best_scores = tl.full([BLOCK], -1, tl.int32)
    for first in range(0, length - 1, BLOCK):
        position = first + tl.arange(0, BLOCK)
        is_earlier = position < length - 1
        matching = is_earlier
        score = position  # plus `length` for each matching token
        for lag in tl.static_range(MAX_MATCH):
            suffix_token = load_tokens(history, page_table, length - 1 - lag, lag < length, PAGE_SIZE)
            in_text = is_earlier & (position >= lag)
            matching &= in_text
            matching &= load_tokens(history, page_table, position - lag, in_text, PAGE_SIZE) == suffix_token
            score += matching.to(tl.int32) * length
        best_scores = tl.maximum(best_scores, tl.where(is_earlier, score, -1))
    best_score = tl.max(best_scores)
    match_end = tl.where(best_score >= 0, best_score % length, -1)
    draft = tl.arange(0, BLOCK_DRAFTS)
    source = match_end + 1 + draft % (length - 1 - match_end)
    tokens = load_tokens(history, page_table, source, draft < draft_length, PAGE_SIZE)
    tl.store(out + tl.program_id(0) * draft_length + draft, tokens, mask=draft < draft_length)
    confidence = match_confidence_triton(tl.maximum(best_score, 0) // length + draft)
    tl.store(confidences + tl.program_id(0) * draft_length + draft, confidence, mask=draft < draft_length)


def ngram_lookup_triton(
    history: Tensor, slots: Tensor, page_tables: PageTables, draft_length: int, max_match: int
) -> tuple[Tensor, Tensor]:
    out = slots.new_empty(len(slots), draft_length)
    confidences = torch.empty_like(out, dtype=torch.float32)
    launch(
        _ngram_lookup, (len(slots),), history, slots, page_tables.kv_lens, page_tables.page_ids, out, confidences,
        page_tables.page_ids.shape[1], draft_length,
        PAGE_SIZE=page_tables.page_size, MAX_MATCH=max_match, BLOCK_DRAFTS=max(next_power_of_2(draft_length), 32),
        BLOCK=1024, num_warps=8,
    )  # fmt: skip
    return out, confidences


ngram_lookup = twins(ngram_lookup_torch, ngram_lookup_triton)
