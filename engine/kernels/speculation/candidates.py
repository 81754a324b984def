"""The best few tokens at each position of a block, in two short launches where `torch.topk` takes many.

The best k tokens lie in the k groups of columns that have the highest maxima. So the logits are read once, for those
maxima, and only a few groups are searched.

Above temperature 0, tokens compete with the noise that the target will give them. The target often samples a token of
low probability, and only its noise shows which.
"""

import math

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.sampling.noise import uniform_triton
from engine.kernels.sampling.sample import SamplingTable, perturb_torch

_BLOCK = 2048  # columns of one program that finds maxima
_VALUES_PER_WARP = 1024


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


@triton.jit
def _scores(
    logits: Value, vocabulary: Value, seeds: Value, settings: Value, slots: Value, kv_lens: Value, depth: Value,
    columns: Value, WIDTH: tl.constexpr,
) -> Value:  # fmt: skip
    """Of these columns in this program's row. A column that is past the end or NaN scores -inf."""
    row = tl.program_id(0)
    scores = tl.load(logits + row.to(tl.int64) * WIDTH + columns, mask=columns < WIDTH, other=float("-inf"))
    scores = tl.where(scores == scores, scores, float("-inf"))
    slot = tl.load(slots + row // depth)
    temperature = tl.load(settings + slot * 4)
    if temperature > 0:
        tokens = columns
        if vocabulary is not None:
            tokens = tl.load(vocabulary + columns, mask=columns < WIDTH, other=0)
        uniform = uniform_triton(tl.load(seeds + slot), tl.load(kv_lens + slot) + 1 + row % depth, tokens)
        scores = scores * (1 / temperature) - tl.log(-tl.log(uniform))
    return scores


@triton.jit
def _top(scores: Value, indices: Value, NONE: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr) -> Value:
    """The indices of the `K` best scores, best first, and `NONE` once no score is above -inf."""
    ranks = tl.arange(0, BLOCK_K)
    found = tl.full([BLOCK_K], NONE, tl.int32)
    for rank in range(K):
        best = tl.max(scores)
        winner = tl.min(tl.where((scores == best) & (scores > float("-inf")), indices, NONE))
        scores = tl.where(indices == winner, float("-inf"), scores)
        found = tl.where(ranks == rank, winner, found)
    return found


@triton.jit(do_not_specialize=["depth"], do_not_specialize_on_alignment=["slots"])
def _group_maxima(
    logits: Value, vocabulary: Value, seeds: Value, settings: Value, slots: Value, kv_lens: Value, depth: Value,
    maxima: Value, WIDTH: tl.constexpr, GROUP_SIZE: tl.constexpr, NUM_GROUPS: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each block of groups in each row."""
    follow(PDL)
    groups = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    columns = groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    scores = _scores(logits, vocabulary, seeds, settings, slots, kv_lens, depth, columns, WIDTH)
    tl.store(maxima + tl.program_id(0) * NUM_GROUPS + groups, tl.max(scores, 1), mask=groups < NUM_GROUPS)


@triton.jit(do_not_specialize=["depth"], do_not_specialize_on_alignment=["slots"])
def _top_of_best_groups(
    logits: Value, vocabulary: Value, seeds: Value, settings: Value, slots: Value, kv_lens: Value, depth: Value,
    maxima: Value, out_logits: Value, out_tokens: Value,
    WIDTH: tl.constexpr, GROUP_SIZE: tl.constexpr, NUM_GROUPS: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
    K: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row."""
    follow(PDL)
    row = tl.program_id(0)
    groups = tl.arange(0, BLOCK_GROUPS)
    group_scores = tl.load(maxima + row * NUM_GROUPS + groups, mask=groups < NUM_GROUPS, other=float("-inf"))
    best_groups = _top(group_scores, groups, NUM_GROUPS, K, BLOCK_K)
    columns = best_groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    scores = _scores(logits, vocabulary, seeds, settings, slots, kv_lens, depth, columns, WIDTH)
    found = _top(scores, columns, WIDTH, K, BLOCK_K)

    ranks = tl.arange(0, BLOCK_K)
    best = tl.load(logits + row.to(tl.int64) * WIDTH + found, mask=found < WIDTH, other=float("-inf"))
    tl.store(out_logits + row * K + ranks, best, mask=ranks < K)
    tokens = tl.minimum(found, WIDTH - 1)
    if vocabulary is not None:
        tokens = tl.load(vocabulary + tokens)
    tl.store(out_tokens + row * K + ranks, tokens, mask=ranks < K)


def top_candidates_triton(
    logits: Tensor, k: int, vocabulary: Tensor | None, table: SamplingTable, slots: Tensor, kv_lens: Tensor
) -> tuple[Tensor, Tensor]:
    num_segments, depth, width = logits.shape
    num_rows = num_segments * depth
    # This makes the two searches, among the groups and within the best of them, about equally long.
    group_size = next_power_of_2(math.isqrt(width // k))
    num_groups = ceil_div(width, group_size)
    maxima = logits.new_empty(num_rows, num_groups)
    inputs = (logits, vocabulary, *table, slots, kv_lens, depth, maxima)
    sizes = {"WIDTH": width, "GROUP_SIZE": group_size, "NUM_GROUPS": num_groups}
    block_groups = _BLOCK // group_size
    launch(_group_maxima, (num_rows, ceil_div(num_groups, block_groups)), *inputs, **sizes, BLOCK_GROUPS=block_groups)

    best = logits.new_empty(num_segments, depth, k)
    tokens = torch.empty_like(best, dtype=torch.int32)
    all_groups = next_power_of_2(num_groups)
    launch(
        _top_of_best_groups, (num_rows,), *inputs, best, tokens, **sizes, BLOCK_GROUPS=all_groups, K=k,
        BLOCK_K=next_power_of_2(k), num_warps=max(all_groups // _VALUES_PER_WARP, 1),
    )  # fmt: skip
    return best, tokens


top_candidates = twins(top_candidates_torch, top_candidates_triton)
