"""DFlash 2's candidate selector: a greedy walk that takes one candidate at each position of a draft block."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.sampling.noise import uniform_torch, uniform_triton
from engine.kernels.sampling.sample import SamplingTable


class Codebooks(NamedTuple):
    predecessor: Tensor  # [vocab_size, rank]
    successor: Tensor  # [vocab_size, rank]


def select_path_torch(
    logits: Tensor,
    candidates: Tensor,
    projected: Tensor,
    codebooks: Codebooks,
    roots: Tensor,
    table: SamplingTable,
    slots: Tensor,
    kv_lens: Tensor,
) -> Tensor:
    """Return [segments, draft_length] int32: the drafts that follow each root, whose position is `kv_lens[slot]`.

    `candidates` (int32) and their `logits` are [segments, draft_length, k], and `projected` is the hidden states as
    [segments, draft_length, rank]. A candidate's score is its logit plus the sum of `predecessor[token before] *
    projected * successor[candidate]`. Above temperature 0 it also gets the noise that the target will give that token.
    """
    temperature = table.settings[slots, :1]
    previous = roots
    path = []
    for step in range(logits.shape[1]):
        tokens = candidates[:, step]
        query = codebooks.predecessor[previous].float() * projected[:, step]
        scores = logits[:, step] + (codebooks.successor[tokens] * query[:, None]).sum(2)
        if temperature.any():
            uniform = uniform_torch(table.seeds[slots, None], kv_lens[slots, None] + 1 + step, tokens)
            scores = (scores / temperature - uniform.log_().neg_().log_()).where(temperature > 0, scores)
        previous = tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0]
        path.append(previous)
    return torch.stack(path, dim=1)


@triton.jit(do_not_specialize=["draft_length"], do_not_specialize_on_alignment=["slots"])
def _select_path(
    logits: Value, candidates: Value, projected: Value, predecessor: Value, successor: Value, roots: Value,
    seeds: Value, settings: Value, slots: Value, kv_lens: Value, out: Value, draft_length: Value,
    TOP_K: tl.constexpr, RANK: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_RANK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each request."""
    follow(PDL)
    segment = tl.program_id(0)
    slot = tl.load(slots + segment)
    temperature = tl.load(settings + slot * 4)
    seed = tl.load(seeds + slot)
    root_position = tl.load(kv_lens + slot)
    choice = tl.arange(0, BLOCK_K)
    is_choice = choice < TOP_K
    feature = tl.arange(0, BLOCK_RANK)
    is_feature = feature < RANK
    previous = tl.load(roots + segment)
    for step in range(draft_length):
        row = segment * draft_length + step
        tokens = tl.load(candidates + row * TOP_K + choice, mask=is_choice, other=0)
        query = tl.load(predecessor + previous.to(tl.int64) * RANK + feature, mask=is_feature, other=0.0).to(tl.float32)
        query *= tl.load(projected + row * RANK + feature, mask=is_feature, other=0.0)
        key_offsets = tokens.to(tl.int64)[:, None] * RANK + feature[None, :]
        keys = tl.load(successor + key_offsets, mask=is_choice[:, None] & is_feature[None, :], other=0.0)
        scores = tl.load(logits + row * TOP_K + choice, mask=is_choice, other=float("-inf"))
        scores += tl.sum(keys * query[None, :], 1)
        if temperature > 0:
            scores = scores / temperature - tl.log(-tl.log(uniform_triton(seed, root_position + 1 + step, tokens)))
        previous = tl.max(tl.where(scores == tl.max(scores), tokens, 0))  # a token id, even if the scores are NaN
        tl.store(out + row, previous)


def select_path_triton(
    logits: Tensor,
    candidates: Tensor,
    projected: Tensor,
    codebooks: Codebooks,
    roots: Tensor,
    table: SamplingTable,
    slots: Tensor,
    kv_lens: Tensor,
) -> Tensor:
    num_segments, draft_length, top_k = logits.shape
    rank = projected.shape[2]
    out = slots.new_empty(num_segments, draft_length)
    launch(
        _select_path, (num_segments,), logits, candidates, projected, *codebooks, roots, *table, slots, kv_lens, out,
        draft_length, TOP_K=top_k, RANK=rank, BLOCK_K=next_power_of_2(top_k), BLOCK_RANK=next_power_of_2(rank),
    )  # fmt: skip
    return out


select_path = twins(select_path_torch, select_path_triton)
