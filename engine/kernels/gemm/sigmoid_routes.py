"""DeepSeek-V3's routing: sigmoid scores, a bias that steers the choice but not the weights, and groups of experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.gemm.experts import Routes, allocate_routes, routes_torch, store_routes


class SigmoidRouting(NamedTuple):
    num_groups: int = 1
    """The experts lie in so many equal, consecutive groups. A group scores the sum of its two best experts."""
    top_groups: int = 1
    """A row's experts all come from its best groups, so many of them."""
    scale: float = 1.0
    """Multiplies the weights, after any renormalising."""


def route_sigmoid_torch(
    logits: Tensor,
    bias: Tensor,
    token_slots: Tensor,
    routing: SigmoidRouting,
    top_k: int,
    renormalize: bool,
    local: slice,
) -> Routes:
    """Choose experts by `sigmoid(logits) + bias`, and weight them by the sigmoid alone. Pad rows go to no expert."""
    scores = logits.sigmoid()
    biased = scores + bias
    if routing.top_groups < routing.num_groups:
        by_group = biased.unflatten(1, (routing.num_groups, -1))
        group_scores = by_group.topk(2).values.sum(2)
        best_groups = group_scores.topk(routing.top_groups).indices
        dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, best_groups, False)
        biased = by_group.masked_fill(dropped[:, :, None], -torch.inf).flatten(1)
    experts = biased.topk(top_k).indices
    topk_weights = scores.gather(1, experts)
    if renormalize:
        topk_weights /= topk_weights.sum(1, keepdim=True) + 1e-20
    return routes_torch(topk_weights * routing.scale, experts, token_slots, local)


@triton.jit
def _keep_best_groups(
    biased: Value, expert: Value, GROUP_SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr, BLOCK_GROUPS: tl.constexpr
) -> Value:
    """`biased`, with minus infinity for the experts of the other groups."""
    group = tl.arange(0, BLOCK_GROUPS)
    members = tl.where(expert[None, :] // GROUP_SIZE == group[:, None], biased[None, :], float("-inf"))
    is_best = expert[None, :] == tl.argmax(members, 1)[:, None]
    group_scores = tl.max(members, 1) + tl.max(tl.where(is_best, float("-inf"), members), 1)
    kept = tl.full(biased.shape, float("-inf"), tl.float32)
    for _ in tl.static_range(TOP_GROUPS):
        best_group = tl.argmax(group_scores, 0)
        kept = tl.where(expert // GROUP_SIZE == best_group, biased, kept)
        group_scores = tl.where(group == best_group, float("-inf"), group_scores)
    return kept


@triton.jit(do_not_specialize=["first", "last"], do_not_specialize_on_alignment=["token_slots"])
def _route_sigmoid(
    logits: Value, bias: Value, token_slots: Value, topk_weights: Value, counts: Value, pairs: Value,
    first: Value, last: Value, scale: Value,
    N: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_GROUPS: tl.constexpr, ONE_ROW: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    expert = tl.arange(0, BLOCK_EXPERTS)
    biases = tl.load(bias + expert, mask=expert < N, other=float("-inf"))
    follow(PDL)
    is_padding = tl.load(token_slots + row) == 0
    scores = tl.sigmoid(tl.load(logits + row * N + expert, mask=expert < N, other=0.0))
    biased = scores + biases
    if TOP_GROUPS < GROUPS:
        biased = _keep_best_groups(biased, expert, N // GROUPS, TOP_GROUPS, BLOCK_GROUPS)
    choice = tl.full([BLOCK_EXPERTS], -1, tl.int32)
    for number in tl.static_range(TOP_K):
        best = expert == tl.argmax(biased, 0)
        choice = tl.where(best, number, choice)
        biased = tl.where(best, float("-inf"), biased)
    topk_weight = scores * scale
    if RENORMALIZE:
        topk_weight /= tl.sum(tl.where(choice >= 0, scores, 0.0)) + 1e-20
    store_routes(topk_weight, choice, is_padding, topk_weights, counts, pairs, first, last, TOP_K, ONE_ROW)


def route_sigmoid_triton(
    logits: Tensor,
    bias: Tensor,
    token_slots: Tensor,
    routing: SigmoidRouting,
    top_k: int,
    renormalize: bool,
    local: slice,
) -> Routes:
    rows, experts = logits.shape
    routes = allocate_routes(token_slots, top_k, local)
    launch(
        _route_sigmoid, (rows,), logits, bias, token_slots, *routes, local.start, local.stop, float(routing.scale),
        N=experts, GROUPS=routing.num_groups, TOP_GROUPS=routing.top_groups, TOP_K=top_k, RENORMALIZE=renormalize,
        BLOCK_EXPERTS=max(next_power_of_2(experts), 32), BLOCK_GROUPS=next_power_of_2(routing.num_groups),
        ONE_ROW=rows == 1, num_warps=1,
    )  # fmt: skip
    return routes


route_sigmoid = twins(route_sigmoid_torch, route_sigmoid_triton)
