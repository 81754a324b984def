"""The likeliest few tokens of each row. It takes two short launches, where `torch.topk` takes many."""

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins

_BLOCK = 1024
_MAX_K = 32  # the kernel finds one value at a time


def top_candidates_torch(logits: Tensor, k: int, vocabulary: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's `k` highest logits, in descending order, and their token ids as int32. Both are [rows, k].

    `vocabulary` gives the token id of each column, for a draft with a reduced vocabulary.
    """
    best, columns = logits.topk(k)
    return best, columns.int() if vocabulary is None else vocabulary[columns]


@triton.jit
def _top_of_blocks(
    values: Value, ids: Value, out_values: Value, out_ids: Value,
    WIDTH: tl.constexpr, IDS_STRIDE: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each block of each row. Without `ids`, a value's id is its column."""
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * BLOCK
    lane = tl.arange(0, BLOCK)
    left = tl.load(values + row * WIDTH + first + lane, mask=first + lane < WIDTH, other=float("-inf"))
    left = tl.where(left == left, left, float("-inf"))  # NaN
    out = (row * tl.num_programs(1) + tl.program_id(1)) * K
    for rank in range(K):
        best, place = tl.max(left, 0, return_indices=True)
        left = tl.where(lane == place, float("-inf"), left)
        found = tl.minimum(first + place, WIDTH - 1)
        if ids is not None:
            found = tl.load(ids + row * IDS_STRIDE + found)
        tl.store(out_values + out + rank, best)
        tl.store(out_ids + out + rank, found)


def _narrow(values: Tensor, ids: Tensor | None, k: int, block: int) -> tuple[Tensor, Tensor]:
    """The top `k` of every block of columns."""
    num_rows, width = values.shape
    num_blocks = ceil_div(width, block)
    best = values.new_empty(num_rows, num_blocks * k)
    best_ids = torch.empty_like(best, dtype=torch.int32)
    launch(
        _top_of_blocks, (num_rows, num_blocks), values, ids, best, best_ids,
        WIDTH=width, IDS_STRIDE=width if ids is not None and ids.ndim == 2 else 0, K=k, BLOCK=block,
        num_warps=max(block // _BLOCK, 1),
    )  # fmt: skip
    return best, best_ids


def top_candidates_triton(logits: Tensor, k: int, vocabulary: Tensor | None) -> tuple[Tensor, Tensor]:
    if k > _MAX_K:
        return top_candidates_torch(logits, k, vocabulary)
    best, tokens = _narrow(logits, vocabulary, k, _BLOCK)
    return _narrow(best, tokens, k, next_power_of_2(best.shape[1]))


top_candidates = twins(top_candidates_torch, top_candidates_triton)
