"""Routing rows to experts, and the experts' products. No shape depends on the routes, so a graph can capture it all.

A pair is one of a row's choices, numbered `row * choices + choice`. Each pair's result has a place of its own and the
sum over a row's pairs comes last, so the order in which the rows reach an expert changes nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.gemm.swiglu import swiglu_torch
from engine.kernels.tilings import expert_tiling


class Routes(NamedTuple):
    topk_weights: Tensor  # [rows, choices] float32; 0 for a pad row, and for an expert that another rank holds
    counts: Tensor  # [held experts] int32
    pairs: Tensor  # [held experts, rows] int32: each expert's first `count` are those with a gain, in any order


def route_torch(logits: Tensor, owners: Tensor, choices: int, renormalised: bool, held: slice) -> Routes:
    """Send each row to its likeliest experts. Rows whose owner is slot 0 are padding, and go nowhere (I6)."""
    topk_weights, experts = logits.softmax(1).topk(choices)
    if renormalised:
        topk_weights /= topk_weights.sum(1, keepdim=True)
    topk_weights = topk_weights.where(
        (owners != 0)[:, None] & (experts >= held.start) & (experts < held.stop) & (topk_weights > 0), 0
    )
    numbers = torch.arange(held.start, held.stop, device=logits.device)
    chosen = (experts.flatten() == numbers[:, None]) & (topk_weights.flatten() > 0)
    pairs = (~chosen).byte().argsort(dim=1, stable=True)[:, : len(logits)]
    return Routes(topk_weights, chosen.sum(1).int(), pairs.int().contiguous())


@triton.jit(do_not_specialize=["first", "last"], do_not_specialize_on_alignment=["owners"])
def _route(
    logits: Value, owners: Value, topk_weights: Value, counts: Value, pairs: Value, first: Value, last: Value,
    N: tl.constexpr, LANES: tl.constexpr, CHOICES: tl.constexpr, RENORMALISED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    row, expert = tl.program_id(0), tl.arange(0, LANES)
    if tl.load(owners + row) == 0:
        return
    values = tl.load(logits + row * N + expert, mask=expert < N, other=float("-inf"))
    mass = tl.exp(values - tl.max(values))
    choice = tl.full([LANES], -1, tl.int32)
    for number in tl.static_range(CHOICES):
        best = expert == tl.argmax(values, 0)
        choice, values = tl.where(best, number, choice), tl.where(best, float("-inf"), values)
    gain = mass / tl.sum(tl.where(choice >= 0, mass, 0.0) if RENORMALISED else mass)
    sent = (choice >= 0) & (expert >= first) & (expert < last) & (gain > 0)
    tl.store(topk_weights + row * CHOICES + choice, gain, mask=sent)
    place = tl.atomic_add(counts + expert - first, 1, mask=sent, sem="relaxed")
    tl.store(pairs + (expert - first) * tl.num_programs(0) + place, row * CHOICES + choice, mask=sent)


def route_triton(logits: Tensor, owners: Tensor, choices: int, renormalised: bool, held: slice) -> Routes:
    (rows, experts), own = logits.shape, held.stop - held.start
    routes = Routes(logits.new_zeros(rows, choices), owners.new_zeros(own), owners.new_empty(own, rows))
    launch(
        _route, (rows,), logits, owners, *routes, held.start, held.stop,
        N=experts, LANES=max(next_power_of_2(experts), 32), CHOICES=choices, RENORMALISED=renormalised, num_warps=1,
    )  # fmt: skip
    return routes


def fused_experts_torch(x: Tensor, routes: Routes, gate_up: Tensor, down: Tensor, residual: Tensor | None) -> Tensor:
    """Each row's sum of its experts' outputs, by their gains. `residual` is added to in place and returned.

    `gate_up` is [experts, 2 * inner, width], and `down` is [experts, width, inner].
    """
    topk_weights, choices = routes.topk_weights.flatten(), routes.topk_weights.shape[1]
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert, count in enumerate(routes.counts.tolist()):
        if count:
            pairs = routes.pairs[expert, :count]
            results = swiglu_torch(x[pairs // choices] @ gate_up[expert].T) @ down[expert].T
            out.index_add_(0, pairs // choices, results * topk_weights[pairs, None])
    return out.to(x.dtype) if residual is None else residual.add_(out)


@triton.jit(do_not_specialize=["rows", "experts"])
def _expert_product(
    x: Value, weight: Value, out: Value, counts: Value, pairs: Value, rows: Value, experts: Value, N: Value, K: Value,
    PAIRS_AN_INPUT: tl.constexpr, GATED: tl.constexpr, EVEN_K: tl.constexpr, LANES: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    # Tiles are dealt out in the experts' order, as many to each as its pairs fill.
    tile, lane = tl.program_id(1), tl.arange(0, LANES)
    tiles = (tl.load(counts + lane, mask=lane < experts, other=0) + BM - 1) // BM
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32))
    if expert >= experts:
        return
    m = (tile - tl.sum(tl.where(passed, tiles, 0))) * BM + tl.arange(0, BM)
    live = m < tl.load(counts + expert)
    pair = tl.load(pairs + expert * rows + m, mask=live, other=0).to(tl.int64)
    n, k = tl.program_id(0) * BN + tl.arange(0, BN), tl.arange(0, BK)
    first = weight + (expert.to(tl.int64) * (2 * N if GATED else N) + tl.minimum(n, N - 1))[:, None] * K + k[None, :]
    second = first + tl.cast(N, tl.int64) * K
    inputs = x + (pair // PAIRS_AN_INPUT)[:, None] * K + k[None, :]

    total = tl.zeros([BN, BM], tl.float32)
    up = tl.zeros([BN, BM], tl.float32)
    for start in range(0, K, BK):
        inside = tl.full([1, BK], True, tl.int1) if EVEN_K else (start + k < K)[None, :]
        values = tl.trans(tl.load(inputs + start, mask=live[:, None] & inside, other=0.0))
        total = tl.dot(tl.load(first + start, mask=inside, other=0.0), values, total, input_precision="ieee")
        if GATED:
            up = tl.dot(tl.load(second + start, mask=inside, other=0.0), values, up, input_precision="ieee")
    if GATED:
        total *= tl.sigmoid(total) * up
    tl.store(out + pair[None, :] * N + n[:, None], total, mask=live[None, :] & (n < N)[:, None])


@triton.jit
def _combine(
    results: Value, topk_weights: Value, out: Value,
    N: tl.constexpr, CHOICES: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(CHOICES):
        gain = tl.load(topk_weights + row * CHOICES + choice)
        written = column < tl.where(gain > 0, N, 0)
        total += gain * tl.load(results + (row * CHOICES + choice) * N + column, mask=written, other=0.0).to(tl.float32)
    if ADD:
        total += tl.load(out + row * N + column, mask=column < N).to(tl.float32)
    tl.store(out + row * N + column, total, mask=column < N)


def fused_experts_triton(x: Tensor, routes: Routes, gate_up: Tensor, down: Tensor, residual: Tensor | None) -> Tensor:
    rows, choices = routes.topk_weights.shape
    experts = len(down)
    tiling, results = expert_tiling(ceil_div(rows * choices, experts), x.element_size()), x
    most_tiles = min(experts, rows * choices) + rows * choices // tiling.rows
    for weight, gated in ((gate_up, True), (down, False)):
        columns, depth = weight.shape[1] // (1 + gated), weight.shape[2]
        inputs, results = results, x.new_empty(rows * choices, columns)
        launch(
            _expert_product, (ceil_div(columns, tiling.columns), most_tiles),
            inputs, weight, results, routes.counts, routes.pairs, rows, experts, columns, depth,
            PAIRS_AN_INPUT=choices if gated else 1, GATED=gated, EVEN_K=depth % tiling.depth == 0,
            LANES=max(next_power_of_2(experts), 32), BM=tiling.rows, BN=tiling.columns, BK=tiling.depth,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
    return combine_triton(results, routes, residual)


def combine_triton(results: Tensor, routes: Routes, residual: Tensor | None) -> Tensor:
    """Each row's weighted sum of its pairs' `results`, [rows * top_k, hidden_size], added to any `residual`."""
    rows, choices = routes.topk_weights.shape
    width = results.shape[1]
    out = results.new_empty(rows, width) if residual is None else residual
    launch(
        _combine, (rows, ceil_div(width, 1024)), results, routes.topk_weights, out,
        N=width, CHOICES=choices, ADD=residual is not None, BLOCK=1024,
    )  # fmt: skip
    return out


route = twins(route_torch, route_triton)
fused_experts = twins(fused_experts_torch, fused_experts_triton)
