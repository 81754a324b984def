"""Choosing among a draft block's candidates: a greedy walk for a chain, or a best-first search for a tree.

A candidate's score is its logit, plus the sum of `predecessor[token before] * projected * successor[candidate]`. Above
temperature 0 it also gets the noise that the target will give that token. The softmax of a position's scores is the
draft's confidence in each candidate.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.sampling.noise import uniform_torch, uniform_triton
from engine.kernels.sampling.sample import SamplingTable

_FLOOR = tl.constexpr(-1e4)  # of a log-probability, so that even NaN logits give a well-formed tree


class Lattice(NamedTuple):
    """The candidates at each position of a block. Without codebooks they do not depend on the token before."""

    logits: Tensor  # [segments, depth, k]
    candidates: Tensor  # [segments, depth, k] int32
    predecessor: Tensor | None = None  # [vocab_size, rank]
    successor: Tensor | None = None  # [vocab_size, rank]
    projected: Tensor | None = None  # [segments, depth, rank]; all ones if there is none


def _log_confidences(
    lattice: Lattice, steps: Tensor, previous: Tensor, table: SamplingTable, slots: Tensor, kv_lens: Tensor
) -> Tensor:
    """[segments, k]: of each request's candidates at its position in `steps`, after its token in `previous`."""
    at = (torch.arange(len(steps), device=steps.device), steps)
    tokens = lattice.candidates[at]
    scores = lattice.logits[at]
    if lattice.predecessor is not None and lattice.successor is not None:
        query = lattice.predecessor[previous].float()
        if lattice.projected is not None:
            query = query * lattice.projected[at]
        scores = scores + (lattice.successor[tokens] * query[:, None]).sum(2)
    temperature = table.settings[slots, :1]
    if temperature.any():
        uniform = uniform_torch(table.seeds[slots, None], (kv_lens[slots] + 1 + steps)[:, None], tokens)
        scores = (scores / temperature - uniform.log_().neg_().log_()).where(temperature > 0, scores)
    return scores.log_softmax(1).nan_to_num(-1e4).clamp(min=-1e4)


def select_path_torch(
    roots: Tensor, lattice: Lattice, table: SamplingTable, slots: Tensor, kv_lens: Tensor
) -> tuple[Tensor, Tensor]:
    """The drafts that follow each root, whose position is `kv_lens[slot]`, and their confidences: [segments, depth]."""
    path = [roots]
    confidences = []
    for step in range(lattice.logits.shape[1]):
        best, choice = _log_confidences(lattice, torch.full_like(roots, step), path[-1], table, slots, kv_lens).max(1)
        path.append(lattice.candidates[:, step].gather(1, choice[:, None])[:, 0])
        confidences.append(best.exp())
    return torch.stack(path[1:], dim=1), torch.stack(confidences, dim=1)


def select_tree_torch(
    roots: Tensor,
    lattice: Lattice,
    table: SamplingTable,
    slots: Tensor,
    kv_lens: Tensor,
    num_nodes: int,
    max_children: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The `num_nodes` likeliest prefixes, best first, as a `Proposal`'s tokens, parents and confidences.

    The lattice must hold so many, when each node has at most `max_children`.
    """
    num_segments, max_depth, k = lattice.logits.shape
    segments = torch.arange(num_segments, device=roots.device)
    # Of each node so far, with the root first. A score is the log-probability of the node's path.
    tokens = roots[:, None].repeat(1, 1 + num_nodes)
    parents = torch.full_like(tokens, -1)
    depths = torch.zeros_like(tokens)
    scores = lattice.logits.new_zeros(tokens.shape)
    frontier = scores.new_full((num_segments, num_nodes, k), -torch.inf)  # the scores of children not yet taken
    for node in range(num_nodes):
        steps = depths[:, node].clamp(max=max_depth - 1)
        children = _log_confidences(lattice, steps, tokens[:, node], table, slots, kv_lens)
        ranks = children.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        allowed = (ranks < max_children) & (depths[:, node, None] < max_depth)
        frontier[:, node] = (scores[:, node, None] + children).where(allowed, -torch.inf)
        scores[:, 1 + node], best = frontier.flatten(1).max(1)
        parent = best // k
        frontier[segments, parent, best % k] = -torch.inf
        tokens[:, 1 + node] = lattice.candidates[segments, depths[segments, parent], best % k]
        depths[:, 1 + node] = depths[segments, parent] + 1
        parents[:, 1 + node] = parent
    confidences = (scores[:, 1:] - scores.gather(1, parents[:, 1:].long())).exp()
    return tokens[:, 1:].contiguous(), parents, confidences


@triton.jit
def _request(seeds: Value, settings: Value, slot_pointer: Value, kv_lens: Value) -> tuple[Value, Value, Value]:
    """A request's temperature, its seed and the position of its root."""
    slot = tl.load(slot_pointer)
    return tl.load(settings + slot * 4), tl.load(seeds + slot), tl.load(kv_lens + slot)


@triton.jit
def _score(
    logits: Value, candidates: Value, predecessor: Value, successor: Value, projected: Value, row: Value,
    previous: Value, temperature: Value, seed: Value, position: Value,
    TOP_K: tl.constexpr, RANK: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_RANK: tl.constexpr,
) -> tuple[Value, Value]:  # fmt: skip
    """The candidates of one row of the lattice, and the log of the confidence in each."""
    choice = tl.arange(0, BLOCK_K)
    is_choice = choice < TOP_K
    tokens = tl.load(candidates + row * TOP_K + choice, mask=is_choice, other=0)
    scores = tl.load(logits + row * TOP_K + choice, mask=is_choice, other=float("-inf"))
    if predecessor is not None:
        feature = tl.arange(0, BLOCK_RANK)
        is_feature = feature < RANK
        query = tl.load(predecessor + previous.to(tl.int64) * RANK + feature, mask=is_feature, other=0.0).to(tl.float32)
        if projected is not None:
            query *= tl.load(projected + row * RANK + feature, mask=is_feature, other=0.0)
        key_offsets = tokens.to(tl.int64)[:, None] * RANK + feature[None, :]
        keys = tl.load(successor + key_offsets, mask=is_choice[:, None] & is_feature[None, :], other=0.0)
        scores += tl.sum(keys * query[None, :], 1)
    if temperature > 0:
        scores = scores / temperature - tl.log(-tl.log(uniform_triton(seed, position, tokens)))
    scores -= tl.max(scores)
    scores -= tl.log(tl.sum(tl.exp(scores)))
    return tokens, tl.where(is_choice, tl.where(scores > _FLOOR, scores, _FLOOR), float("-inf"))


@triton.jit(do_not_specialize=["max_depth"], do_not_specialize_on_alignment=["slots"])
def _select_path(
    roots: Value, logits: Value, candidates: Value, predecessor: Value, successor: Value, projected: Value,
    seeds: Value, settings: Value, slots: Value, kv_lens: Value, out: Value, confidences: Value, max_depth: Value,
    TOP_K: tl.constexpr, RANK: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_RANK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each request."""
    follow(PDL)
    segment = tl.program_id(0)
    temperature, seed, root_position = _request(seeds, settings, slots + segment, kv_lens)
    previous = tl.load(roots + segment)
    for step in range(max_depth):
        row = segment * max_depth + step
        tokens, scores = _score(
            logits, candidates, predecessor, successor, projected, row, previous, temperature, seed,
            root_position + 1 + step, TOP_K, RANK, BLOCK_K, BLOCK_RANK,
        )  # fmt: skip
        best = tl.max(scores)
        previous = tl.max(tl.where(scores == best, tokens, 0))
        tl.store(out + row, previous)
        tl.store(confidences + row, tl.exp(best))


@triton.jit(do_not_specialize=["max_depth", "num_nodes", "max_children"], do_not_specialize_on_alignment=["slots"])
def _select_tree(
    roots: Value, logits: Value, candidates: Value, predecessor: Value, successor: Value, projected: Value,
    seeds: Value, settings: Value, slots: Value, kv_lens: Value, out: Value, parents: Value, confidences: Value,
    max_depth: Value, num_nodes: Value, max_children: Value, BLOCK_NODES: tl.constexpr,
    TOP_K: tl.constexpr, RANK: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_RANK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each request. Each turn scores the newest node's children, and takes the best child left."""
    follow(PDL)
    segment = tl.program_id(0)
    temperature, seed, root_position = _request(seeds, settings, slots + segment, kv_lens)
    nodes = tl.arange(0, BLOCK_NODES)
    choices = tl.arange(0, BLOCK_K)
    depths = tl.zeros([BLOCK_NODES], tl.int32)
    scores = tl.zeros([BLOCK_NODES], tl.float32)
    frontier = tl.full([BLOCK_NODES, BLOCK_K], float("-inf"), tl.float32)
    token = tl.load(roots + segment)
    depth = 0
    score = 0.0
    tl.store(parents + segment * (1 + num_nodes), -1)
    for node in range(num_nodes):
        if depth < max_depth:
            _tokens, children = _score(
                logits, candidates, predecessor, successor, projected, segment * max_depth + depth, token, temperature,
                seed, root_position + 1 + depth, TOP_K, RANK, BLOCK_K, BLOCK_RANK,
            )  # fmt: skip
            if max_children < TOP_K:
                ties = (children[None, :] == children[:, None]) & (choices[None, :] < choices[:, None])
                ranks = tl.sum(((children[None, :] > children[:, None]) | ties).to(tl.int32), 1)
                children = tl.where(ranks < max_children, children, float("-inf"))
            frontier = tl.where(nodes[:, None] == node, score + children[None, :], frontier)
        score = tl.max(frontier)
        places = nodes[:, None] * BLOCK_K + choices[None, :]
        best = tl.min(tl.where(frontier == score, places, BLOCK_NODES * BLOCK_K))
        frontier = tl.where(places == best, float("-inf"), frontier)
        parent = best // BLOCK_K
        depth = tl.sum(tl.where(nodes == parent, depths, 0)) + 1
        token = tl.load(candidates + (segment * max_depth + depth - 1) * TOP_K + best % BLOCK_K)
        depths = tl.where(nodes == node + 1, depth, depths)
        scores = tl.where(nodes == node + 1, score, scores)
        tl.store(out + segment * num_nodes + node, token)
        tl.store(parents + segment * (1 + num_nodes) + 1 + node, parent)
        tl.store(confidences + segment * num_nodes + node, tl.exp(score - tl.sum(tl.where(nodes == parent, scores, 0))))


def _sizes(lattice: Lattice) -> dict[str, int]:
    top_k = lattice.logits.shape[2]
    rank = 1 if lattice.predecessor is None else lattice.predecessor.shape[1]
    sizes = {"TOP_K": top_k, "RANK": rank, "BLOCK_K": next_power_of_2(top_k), "BLOCK_RANK": next_power_of_2(rank)}
    return sizes | {"num_warps": 1 if top_k * rank <= 1024 and top_k <= 32 else 4}


def select_path_triton(
    roots: Tensor, lattice: Lattice, table: SamplingTable, slots: Tensor, kv_lens: Tensor
) -> tuple[Tensor, Tensor]:
    num_segments, depth, _ = lattice.logits.shape
    out = slots.new_empty(num_segments, depth)
    confidences = torch.empty_like(out, dtype=torch.float32)
    launch(
        _select_path, (num_segments,), roots, *lattice, *table, slots, kv_lens, out, confidences, depth,
        **_sizes(lattice),
    )  # fmt: skip
    return out, confidences


def select_tree_triton(
    roots: Tensor,
    lattice: Lattice,
    table: SamplingTable,
    slots: Tensor,
    kv_lens: Tensor,
    num_nodes: int,
    max_children: int,
) -> tuple[Tensor, Tensor, Tensor]:
    num_segments, depth, _ = lattice.logits.shape
    out = slots.new_empty(num_segments, num_nodes)
    parents = slots.new_empty(num_segments, 1 + num_nodes)
    confidences = torch.empty_like(out, dtype=torch.float32)
    launch(
        _select_tree, (num_segments,), roots, *lattice, *table, slots, kv_lens, out, parents, confidences,
        depth, num_nodes, max_children, BLOCK_NODES=next_power_of_2(num_nodes), **_sizes(lattice),
    )  # fmt: skip
    return out, parents, confidences


select_path = twins(select_path_torch, select_path_triton)
select_tree = twins(select_tree_torch, select_tree_triton)
