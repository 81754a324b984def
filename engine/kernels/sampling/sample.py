"""Gumbel-max sampling under temperature, top-k, top-p and min-p, without sorting.

A token's score is its logit divided by the temperature, plus its Gumbel noise. The sample is the allowed token with the
highest score. Every filter allows just the tokens above some logit. So if the winner is not allowed, neither is any
token with a lower or equal logit, and the search repeats among the tokens above it. With top-p, the first winner is
allowed with probability at least p.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.sampling.noise import uniform_torch, uniform_triton

_PERTURB_BLOCK = 1024
_REDUCE_BLOCK = 2048


class SamplingTable(NamedTuple):
    """Each slot's sampling parameters. Pad rows belong to slot 0, and always sample token 0."""

    seeds: Tensor  # [slots] int64
    settings: Tensor  # [slots, 4] float32: temperature (0 is greedy), top-k (0 is off), top-p, min-p


def perturb_torch(
    logits: Tensor, table: SamplingTable, slots: Tensor, positions: Tensor, ahead: int, vocabulary: Tensor | None
) -> Tensor:
    """Every token's score for the sample at `position + ahead`. A greedy row's scores are its logits."""
    temperature = table.settings[slots, :1]
    if not temperature.any():
        return logits
    tokens = torch.arange(logits.shape[1], device=logits.device).int() if vocabulary is None else vocabulary
    negative_gumbel = uniform_torch(table.seeds[slots, None], positions[:, None] + ahead, tokens).log_().neg_().log_()
    return (logits * (1 / temperature) - negative_gumbel).where(temperature > 0, logits)


def sample_torch(
    logits: Tensor,
    table: SamplingTable,
    slots: Tensor,
    positions: Tensor,
    ahead: int = 1,
    vocabulary: Tensor | None = None,
    filtered: bool = True,
) -> Tensor:
    """Sample each row's token for `position + ahead`, as int32.

    `vocabulary` gives the token id of each column, for a draft with a reduced vocabulary. Top-k, top-p and min-p apply
    only if `filtered`.
    """
    vocab_size = logits.shape[1]
    tokens = torch.arange(vocab_size, dtype=torch.int32, device=logits.device) if vocabulary is None else vocabulary
    winners = logits.argmax(1)
    random_rows = (table.settings[slots, 0] > 0).nonzero()[:, 0]
    if len(random_rows):
        temperature, top_k, top_p, min_p = table.settings[slots[random_rows]].T[:, :, None]
        scaled = logits[random_rows] * (1 / temperature)
        scores = perturb_torch(
            logits[random_rows], table, slots[random_rows], positions[random_rows], ahead, vocabulary
        )
        if filtered and bool(((top_k > 0) | (top_p < 1) | (min_p > 0)).any()):
            top_k = top_k.clamp(max=vocab_size).long() % vocab_size  # the whole vocabulary becomes 0, which is off
            _drop_filtered(scores, scaled, top_k, top_p, min_p)
        winners[random_rows] = scores.argmax(1)
    return tokens[winners].masked_fill_(slots == 0, 0)


def _drop_filtered(scores: Tensor, scaled: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> None:
    """Set the scores of filtered tokens to -inf, until each row's highest score belongs to an allowed token."""
    max_logit = scaled.amax(1, keepdim=True)
    top_k_floor = torch.full_like(max_logit, -math.inf)
    if top_k.any():
        kth_logit = scaled.topk(int(top_k.max())).values.gather(1, (top_k - 1).clamp(min=0))
        top_k_floor = kth_logit.where(top_k > 0, top_k_floor)
    mass = (scaled - max_logit).exp_().masked_fill_(scaled < top_k_floor, 0)
    top_p_mass = (top_p * mass.sum(1, keepdim=True)).where(top_p < 1, math.inf)
    scores.masked_fill_(scaled < top_k_floor.maximum(max_logit + min_p.log()), -math.inf)
    while True:
        winner_logit = scaled.gather(1, scores.argmax(1, keepdim=True))
        mass_above = (mass * (scaled > winner_logit)).sum(1, keepdim=True)
        refused = (mass_above >= top_p_mass) & (winner_logit < max_logit)
        if not refused.any():
            return
        scores.masked_fill_(refused & (scaled <= winner_logit), -math.inf)


@triton.jit
def _add_noise(
    scaled: Value, column: Value, vocabulary: Value, seed: Value, position: Value, VOCAB_SIZE: tl.constexpr
) -> Value:
    token = column
    if vocabulary is not None:
        token = tl.load(vocabulary + column, mask=column < VOCAB_SIZE, other=0)
    return scaled - tl.log(-tl.log(uniform_triton(seed, position, token)))


@triton.jit
def _load_scaled(logits: Value, column: Value, inverse_temperature: Value, VOCAB_SIZE: tl.constexpr) -> Value:
    return tl.load(logits + column, mask=column < VOCAB_SIZE, other=float("-inf")) * inverse_temperature


@triton.jit(do_not_specialize=["ahead"])
def _perturb(
    logits: Value, seeds: Value, settings: Value, slots: Value, positions: Value, vocabulary: Value, out: Value,
    ahead: Value, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + row)
    temperature = tl.load(settings + slot * 4)
    row_logits = logits + row * VOCAB_SIZE
    scores = _load_scaled(row_logits, column, 1 / tl.where(temperature > 0, temperature, 1.0), VOCAB_SIZE)
    if temperature > 0:
        seed = tl.load(seeds + slot)
        scores = _add_noise(scores, column, vocabulary, seed, tl.load(positions + row) + ahead, VOCAB_SIZE)
    tl.store(out + row * VOCAB_SIZE + column, scores, mask=column < VOCAB_SIZE)


def perturb_triton(
    logits: Tensor, table: SamplingTable, slots: Tensor, positions: Tensor, ahead: int, vocabulary: Tensor | None
) -> Tensor:
    num_rows, vocab_size = logits.shape
    out = torch.empty_like(logits)
    launch(
        _perturb, (num_rows, ceil_div(vocab_size, _PERTURB_BLOCK)), logits, *table, slots, positions, vocabulary, out,
        ahead, VOCAB_SIZE=vocab_size, BLOCK=_PERTURB_BLOCK,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["ahead"], do_not_specialize_on_alignment=["slots"])
def _reduce_blocks(
    logits: Value, seeds: Value, settings: Value, slots: Value, positions: Value, vocabulary: Value,
    block_winners: Value, block_stats: Value, ahead: Value,
    VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The first pass, with one program for each block of each row. It finds the block's winner, ignoring the filters.

    The four `block_stats` are the winner's score and, of the scaled logits, the maximum, the sum of
    exp(logit - maximum), and the finite minimum. A greedy row has only the first.
    """
    follow(PDL)
    row = tl.program_id(0)
    block = tl.program_id(1)
    slot = tl.load(slots + row)
    if slot == 0:
        return
    temperature = tl.load(settings + slot * 4)
    column = block * BLOCK + tl.arange(0, BLOCK)
    row_logits = logits + row.to(tl.int64) * VOCAB_SIZE
    scores = _load_scaled(row_logits, column, 1 / tl.where(temperature > 0, temperature, 1.0), VOCAB_SIZE)
    out_index = row * tl.num_programs(1) + block
    if temperature > 0:
        max_logit = tl.maximum(tl.max(scores), -1e30)
        tl.store(block_stats + out_index * 4 + 1, max_logit)
        tl.store(block_stats + out_index * 4 + 2, tl.sum(tl.exp(scores - max_logit)))
        tl.store(block_stats + out_index * 4 + 3, tl.min(tl.where(scores > float("-inf"), scores, float("inf"))))
        seed = tl.load(seeds + slot)
        scores = _add_noise(scores, column, vocabulary, seed, tl.load(positions + row) + ahead, VOCAB_SIZE)
    best_score, winner = tl.max(scores, 0, return_indices=True)
    tl.store(block_stats + out_index * 4, best_score)
    tl.store(block_winners + out_index, tl.minimum(block * BLOCK + winner, VOCAB_SIZE - 1))


@triton.jit
def _count_and_mass_above(
    logits: Value, inverse_temperature: Value, threshold: Value, max_logit: Value,
    VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[Value, Value]:  # fmt: skip
    """How many tokens have a scaled logit above `threshold`, and their unnormalised probability."""
    count = tl.zeros([BLOCK], tl.int32)
    mass = tl.zeros([BLOCK], tl.float32)
    for first in tl.range(0, VOCAB_SIZE, BLOCK, num_stages=3):
        scaled = _load_scaled(logits, first + tl.arange(0, BLOCK), inverse_temperature, VOCAB_SIZE)
        count += (scaled > threshold).to(tl.int32)
        mass += tl.where(scaled > threshold, tl.exp(scaled - max_logit), 0.0)
    return tl.sum(count), tl.sum(mass)


@triton.jit
def _winner_above(
    logits: Value, inverse_temperature: Value, threshold: Value, min_p_floor: Value,
    vocabulary: Value, seed: Value, position: Value, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> Value:  # fmt: skip
    """The column with the highest score, among those above `threshold` that min-p allows."""
    best_scores = tl.full([BLOCK], float("-inf"), tl.float32)
    winners = tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCAB_SIZE, BLOCK):
        column = first + tl.arange(0, BLOCK)
        scaled = _load_scaled(logits, column, inverse_temperature, VOCAB_SIZE)
        scores = _add_noise(scaled, column, vocabulary, seed, position, VOCAB_SIZE)
        better = (scaled > threshold) & (scaled >= min_p_floor) & (scores > best_scores)
        best_scores = tl.where(better, scores, best_scores)
        winners = tl.where(better, column, winners)
    return tl.min(tl.where(best_scores == tl.max(best_scores), winners, VOCAB_SIZE - 1))


@triton.jit(do_not_specialize=["ahead"], do_not_specialize_on_alignment=["slots"])
def _pick_token(
    logits: Value, seeds: Value, settings: Value, slots: Value, positions: Value, vocabulary: Value,
    block_winners: Value, block_stats: Value, out: Value, ahead: Value,
    VOCAB_SIZE: tl.constexpr, NUM_BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr, FILTERED: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The second pass, with one program for each row. It takes the best block's winner, unless a filter refuses it."""
    follow(PDL)
    row = tl.program_id(0)
    slot = tl.load(slots + row)
    if slot == 0:
        tl.store(out + row, 0)
        return
    block = tl.arange(0, PADDED_BLOCKS)
    is_block = block < NUM_BLOCKS
    block_stats += (row * NUM_BLOCKS + block) * 4
    best_block = tl.minimum(tl.argmax(tl.load(block_stats, mask=is_block, other=float("-inf")), 0), NUM_BLOCKS - 1)
    winner = tl.load(block_winners + row * NUM_BLOCKS + best_block)

    if FILTERED:
        temperature = tl.load(settings + slot * 4)
        top_k = tl.load(settings + slot * 4 + 1)
        top_p = tl.load(settings + slot * 4 + 2)
        min_p = tl.load(settings + slot * 4 + 3)
        if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
            logits += row.to(tl.int64) * VOCAB_SIZE
            inverse_temperature = 1 / temperature
            block_maxima = tl.load(block_stats + 1, mask=is_block, other=-1e30)
            max_logit = tl.max(block_maxima)
            total_mass = tl.sum(tl.load(block_stats + 2, mask=is_block, other=0.0) * tl.exp(block_maxima - max_logit))
            min_logit = tl.min(tl.load(block_stats + 3, mask=is_block, other=float("inf")))
            # Bisect for a cutoff with top-k tokens above it, or as few more as ties allow.
            cutoff = min_logit - tl.abs(min_logit) * 1e-6 - 1
            high = max_logit
            middle = (cutoff + high) / 2
            searching = (top_k > 0) & (top_k < VOCAB_SIZE)
            while searching & (cutoff < middle) & (middle < high):
                count, mass = _count_and_mass_above(logits, inverse_temperature, middle, max_logit, VOCAB_SIZE, BLOCK)
                enough = count >= top_k
                cutoff = tl.where(enough, middle, cutoff)
                high = tl.where(enough, high, middle)
                total_mass = tl.where(enough, mass, total_mass)
                middle = (cutoff + high) / 2
                searching = count != top_k

            min_p_floor = max_logit + tl.log(tl.maximum(min_p, 1e-37)) + tl.where(min_p > 0, 0.0, float("-inf"))
            seed = tl.load(seeds + slot)
            position = tl.load(positions + row) + ahead
            winner_logit = tl.load(logits + winner) * inverse_temperature
            refused = winner_logit < max_logit  # every filter allows the most likely token
            while refused:
                refused = (winner_logit <= cutoff) | (winner_logit < min_p_floor)
                if (top_p < 1) & (refused == 0):
                    _, mass = _count_and_mass_above(
                        logits, inverse_temperature, winner_logit, max_logit, VOCAB_SIZE, BLOCK
                    )
                    refused = mass >= top_p * total_mass
                if refused:
                    threshold = tl.maximum(winner_logit, cutoff)
                    winner = _winner_above(
                        logits, inverse_temperature, threshold, min_p_floor, vocabulary, seed, position,
                        VOCAB_SIZE, BLOCK,
                    )  # fmt: skip
                    winner_logit = tl.load(logits + winner) * inverse_temperature
                    # The winner's logit must rise, so that not even NaN logits can keep this loop going.
                    refused = (threshold < winner_logit) & (winner_logit < max_logit)

    if vocabulary is not None:
        winner = tl.load(vocabulary + winner)
    tl.store(out + row, winner)


def sample_triton(
    logits: Tensor,
    table: SamplingTable,
    slots: Tensor,
    positions: Tensor,
    ahead: int = 1,
    vocabulary: Tensor | None = None,
    filtered: bool = True,
) -> Tensor:
    num_rows, vocab_size = logits.shape
    num_blocks = ceil_div(vocab_size, _REDUCE_BLOCK)
    out = slots.new_empty(num_rows)
    block_winners = slots.new_empty(num_rows, num_blocks)
    block_stats = logits.new_empty(num_rows, num_blocks, 4)
    common_args = (logits, *table, slots, positions, vocabulary, block_winners, block_stats)
    launch(_reduce_blocks, (num_rows, num_blocks), *common_args, ahead, VOCAB_SIZE=vocab_size, BLOCK=_REDUCE_BLOCK)
    launch(
        _pick_token, (num_rows,), *common_args, out, ahead,
        VOCAB_SIZE=vocab_size, NUM_BLOCKS=num_blocks, PADDED_BLOCKS=next_power_of_2(num_blocks), FILTERED=filtered,
        BLOCK=min(next_power_of_2(vocab_size), 4096), num_warps=16 if filtered else 1,
    )  # fmt: skip
    return out


def best_candidates_torch(
    logits: Tensor, table: SamplingTable, slots: Tensor, positions: Tensor, vocabulary: Tensor
) -> Tensor:
    """[rows, 3] float32: each row's highest score with no filter, the token that has it, and the row's first logit.

    The logits are those of the tokens in `vocabulary`. Over all parts of the vocabulary, the best candidate is the
    sample. Token ids are exact in float32 up to 2^24.
    """
    scores, columns = perturb_torch(logits, table, slots, positions, 1, vocabulary).max(1)
    best = torch.stack([scores, vocabulary[columns].float()], dim=1).masked_fill_(slots[:, None] == 0, 0)
    return torch.cat([best, logits[:, :1]], dim=1)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _pick_candidate(
    logits: Value, slots: Value, vocabulary: Value, block_winners: Value, block_stats: Value, out: Value,
    VOCAB_SIZE: tl.constexpr, NUM_BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    row = tl.program_id(0)
    out += row * 3
    tl.store(out + 2, tl.load(logits + row.to(tl.int64) * VOCAB_SIZE))
    if tl.load(slots + row) == 0:
        tl.store(out + tl.arange(0, 2), 0.0)
        return
    block = tl.arange(0, PADDED_BLOCKS)
    scores = tl.load(block_stats + (row * NUM_BLOCKS + block) * 4, mask=block < NUM_BLOCKS, other=float("-inf"))
    best_score, best_block = tl.max(scores, 0, return_indices=True)
    winner = tl.load(block_winners + row * NUM_BLOCKS + tl.minimum(best_block, NUM_BLOCKS - 1))
    tl.store(out, best_score)
    tl.store(out + 1, tl.load(vocabulary + winner).to(tl.float32))


def best_candidates_triton(
    logits: Tensor, table: SamplingTable, slots: Tensor, positions: Tensor, vocabulary: Tensor
) -> Tensor:
    num_rows, vocab_size = logits.shape
    num_blocks = ceil_div(vocab_size, _REDUCE_BLOCK)
    out = logits.new_empty(num_rows, 3)
    block_winners = slots.new_empty(num_rows, num_blocks)
    block_stats = logits.new_empty(num_rows, num_blocks, 4)
    launch(
        _reduce_blocks, (num_rows, num_blocks), logits, *table, slots, positions, vocabulary, block_winners,
        block_stats, 1, VOCAB_SIZE=vocab_size, BLOCK=_REDUCE_BLOCK,
    )  # fmt: skip
    launch(
        _pick_candidate, (num_rows,), logits, slots, vocabulary, block_winners, block_stats, out,
        VOCAB_SIZE=vocab_size, NUM_BLOCKS=num_blocks, PADDED_BLOCKS=next_power_of_2(num_blocks), num_warps=1,
    )  # fmt: skip
    return out


best_candidates = twins(best_candidates_torch, best_candidates_triton)
perturb = twins(perturb_torch, perturb_triton)
sample = twins(sample_torch, sample_triton)
