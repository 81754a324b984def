"""The best few tokens at each position of a block, in about two short launches where `torch.topk` takes many.

Above temperature 0, tokens compete with the noise that the target will give them. The target often samples a token of
low probability, and only its noise shows which.
"""

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.sampling.noise import uniform_triton
from engine.kernels.sampling.sample import SamplingTable, perturb_torch

_BLOCK = 1024
_MAX_LAST_BLOCK = 4096


def top_candidates_torch(
    logits: Tensor, k: int, vocabulary: Tensor | None, table: SamplingTable, slots: Tensor, kv_lens: Tensor
) -> tuple[Tensor, Tensor]:
    """The logits of each position's `k` best tokens, best first, and their ids as int32: [segments, depth, k].

    `logits` is [segments, depth, columns], for the positions after each root, which is at `kv_lens[slot]`.
    `vocabulary` gives the token id of each column, for a draft with a reduced vocabulary.
    """
    depth = logits.shape[1]
    positions = kv_lens[slots, None] + torch.arange(depth, dtype=torch.int32, device=slots.device)
    scores = perturb_torch(
        logits.flatten(0, 1), table, slots.repeat_interleave(depth), positions.flatten(), 1, vocabulary
    )
    columns = scores.view_as(logits).topk(k).indices
    return logits.gather(2, columns), columns.int() if vocabulary is None else vocabulary[columns]


@triton.jit(do_not_specialize=["depth"], do_not_specialize_on_alignment=["slots"])
def _top_of_blocks(
    logits: Value, ids: Value, seeds: Value, settings: Value, slots: Value, kv_lens: Value,
    out_logits: Value, out_ids: Value, depth: Value,
    WIDTH: tl.constexpr, IDS_STRIDE: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each block of each row. Without `ids`, a token's id is its column."""
    follow(PDL)
    row = tl.program_id(0)
    logits += row.to(tl.int64) * WIDTH
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    left = tl.load(logits + column, mask=column < WIDTH, other=float("-inf"))
    left = tl.where(left == left, left, float("-inf"))  # NaN
    slot = tl.load(slots + row // depth)
    temperature = tl.load(settings + slot * 4)
    if temperature > 0:
        tokens = column
        if ids is not None:
            tokens = tl.load(ids + row * IDS_STRIDE + column, mask=column < WIDTH, other=0)
        uniform = uniform_triton(tl.load(seeds + slot), tl.load(kv_lens + slot) + 1 + row % depth, tokens)
        left = left * (1 / temperature) - tl.log(-tl.log(uniform))
    ranks = tl.arange(0, BLOCK_K)
    found = tl.full([BLOCK_K], WIDTH, tl.int32)  # stays so where the block has too few tokens
    for rank in range(K):
        best = tl.max(left)
        winner = tl.min(tl.where((left == best) & (left > float("-inf")), column, WIDTH))
        left = tl.where(column == winner, float("-inf"), left)
        found = tl.where(ranks == rank, winner, found)
    out = (row * tl.num_programs(1) + tl.program_id(1)) * K + ranks
    tl.store(out_logits + out, tl.load(logits + found, mask=found < WIDTH, other=float("-inf")), mask=ranks < K)
    found = tl.minimum(found, WIDTH - 1)
    if ids is not None:
        found = tl.load(ids + row * IDS_STRIDE + found)
    tl.store(out_ids + out, found, mask=ranks < K)


def top_candidates_triton(
    logits: Tensor, k: int, vocabulary: Tensor | None, table: SamplingTable, slots: Tensor, kv_lens: Tensor
) -> tuple[Tensor, Tensor]:
    num_segments, depth, _ = logits.shape

    def narrow(logits: Tensor, ids: Tensor | None, block: int) -> tuple[Tensor, Tensor]:
        """The top `k` of every block of columns."""
        width = logits.shape[2]
        num_blocks = ceil_div(width, block)
        best = logits.new_empty(num_segments, depth, num_blocks * k)
        best_ids = torch.empty_like(best, dtype=torch.int32)
        launch(
            _top_of_blocks, (num_segments * depth, num_blocks), logits, ids, *table, slots, kv_lens, best, best_ids,
            depth, WIDTH=width, IDS_STRIDE=width if ids is not None and ids.ndim == 3 else 0, K=k, BLOCK=block,
            BLOCK_K=next_power_of_2(k), num_warps=max(block // _BLOCK, 1),
        )  # fmt: skip
        return best, best_ids

    ids = vocabulary
    while logits.shape[2] > _MAX_LAST_BLOCK:
        logits, ids = narrow(logits, ids, _BLOCK)
    return narrow(logits, ids, next_power_of_2(logits.shape[2]))


top_candidates = twins(top_candidates_torch, top_candidates_triton)
