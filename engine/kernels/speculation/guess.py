"""A draft's guess at the target's sample, with its confidence in that guess."""

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.sampling.noise import uniform_triton
from engine.kernels.sampling.sample import SamplingTable, perturb_torch

_BLOCK = 2048


def rated_guess_torch(
    logits: Tensor, table: SamplingTable, slots: Tensor, positions: Tensor, ahead: int, vocabulary: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's unfiltered sample for `position + ahead`, as int32, and that token's share of the scores' softmax.

    The scores include the target's noise, so a token that wins only narrowly with it gets a low confidence.
    """
    scores = perturb_torch(logits, table, slots, positions, ahead, vocabulary)
    best, columns = scores.max(1)
    tokens = columns.int() if vocabulary is None else vocabulary[columns]
    return tokens, (best - scores.logsumexp(1)).exp().nan_to_num(0)


@triton.jit(do_not_specialize=["ahead"], do_not_specialize_on_alignment=["slots"])
def _guess_blocks(
    logits: Value, seeds: Value, settings: Value, slots: Value, positions: Value, vocabulary: Value,
    block_winners: Value, block_stats: Value, ahead: Value,
    VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each block of each row. Its stats are its best score, and the sum of exp(score - best)."""
    follow(PDL)
    row = tl.program_id(0)
    first = tl.program_id(1) * BLOCK
    column = first + tl.arange(0, BLOCK)
    scores = tl.load(logits + row.to(tl.int64) * VOCAB_SIZE + column, mask=column < VOCAB_SIZE, other=float("-inf"))
    scores = tl.where(scores == scores, scores, float("-inf"))  # NaN
    slot = tl.load(slots + row)
    temperature = tl.load(settings + slot * 4)
    if temperature > 0:
        tokens = column
        if vocabulary is not None:
            tokens = tl.load(vocabulary + column, mask=column < VOCAB_SIZE, other=0)
        uniform = uniform_triton(tl.load(seeds + slot), tl.load(positions + row) + ahead, tokens)
        scores = scores * (1 / temperature) - tl.log(-tl.log(uniform))
    best, winner = tl.max(scores, 0, return_indices=True)
    out = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(block_winners + out, tl.minimum(first + winner, VOCAB_SIZE - 1))
    tl.store(block_stats + out * 2, best)
    tl.store(block_stats + out * 2 + 1, tl.sum(tl.exp(scores - tl.maximum(best, -1e30))))


@triton.jit
def _guess_rows(
    block_winners: Value, block_stats: Value, vocabulary: Value, tokens: Value, confidences: Value,
    NUM_BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    row = tl.program_id(0)
    block = tl.arange(0, PADDED_BLOCKS)
    stats = block_stats + (row * NUM_BLOCKS + block) * 2
    maxima = tl.load(stats, mask=block < NUM_BLOCKS, other=float("-inf"))
    best, best_block = tl.max(maxima, 0, return_indices=True)
    total = tl.sum(tl.load(stats + 1, mask=block < NUM_BLOCKS, other=0.0) * tl.exp(maxima - best))
    winner = tl.load(block_winners + row * NUM_BLOCKS + tl.minimum(best_block, NUM_BLOCKS - 1))
    if vocabulary is not None:
        winner = tl.load(vocabulary + winner)
    tl.store(tokens + row, winner)
    tl.store(confidences + row, tl.where(total > 0, 1 / tl.maximum(total, 1.0), 0.0))  # 0 if the logits are NaN


def rated_guess_triton(
    logits: Tensor, table: SamplingTable, slots: Tensor, positions: Tensor, ahead: int, vocabulary: Tensor | None
) -> tuple[Tensor, Tensor]:
    num_rows, vocab_size = logits.shape
    num_blocks = ceil_div(vocab_size, _BLOCK)
    block_winners = slots.new_empty(num_rows, num_blocks)
    block_stats = logits.new_empty(num_rows, num_blocks, 2)
    tokens = slots.new_empty(num_rows)
    confidences = torch.empty_like(tokens, dtype=torch.float32)
    launch(
        _guess_blocks, (num_rows, num_blocks), logits, *table, slots, positions, vocabulary, block_winners, block_stats,
        ahead, VOCAB_SIZE=vocab_size, BLOCK=_BLOCK,
    )  # fmt: skip
    launch(
        _guess_rows, (num_rows,), block_winners, block_stats, vocabulary, tokens, confidences,
        NUM_BLOCKS=num_blocks, PADDED_BLOCKS=next_power_of_2(num_blocks), num_warps=1,
    )  # fmt: skip
    return tokens, confidences


rated_guess = twins(rated_guess_torch, rated_guess_triton)
