"""Routing rows to experts, and the experts' products. No shape depends on the routes, so CUDA graphs can capture them.

A pair is a row and one of its top-k experts, numbered `row * top_k + choice`. Each pair's result is stored apart and a
row's results are summed last, so the order in which rows reach an expert does not change the result.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.gemm.activation import SWIGLU, Activation, activate_torch, activate_triton
from engine.kernels.gemm.expert_product import expert_product
from engine.kernels.gemm.vector_experts import vector_experts, vector_tilings
from engine.kernels.tilings import expert_tiling


class Routes(NamedTuple):
    topk_weights: Tensor  # [rows, top_k] float32; 0 for a pad row, and for an expert that another rank holds
    counts: Tensor  # [local experts] int32
    pairs: Tensor  # [local experts, rows] int32: each expert's first `count` are its pairs, in any order


class ExpertParams(NamedTuple):
    activation: Activation = SWIGLU
    gate_up_bias: Tensor | None = None  # [experts, 2 * intermediate_size]
    down_bias: Tensor | None = None  # [experts, hidden_size]

    @property
    def is_fused(self) -> bool:
        """Whether the first product applies the activation itself."""
        return self.activation == SWIGLU and self.gate_up_bias is None

    def biases_of(self, expert: int) -> list[Tensor | None]:
        return [None if bias is None else bias[expert] for bias in (self.gate_up_bias, self.down_bias)]


PLAIN_EXPERTS = ExpertParams()


def route_torch(
    logits: Tensor, token_slots: Tensor, top_k: int, renormalize: bool, local: slice, scales: Tensor | None = None
) -> Routes:
    """Send each row to its likeliest experts. Rows of slot 0 are padding, and go to no expert.

    `scales`, [all experts] float32 and not negative, multiplies the chosen experts' weights last.
    """
    topk_weights, experts = logits.softmax(1).topk(top_k)
    if renormalize:
        topk_weights /= topk_weights.sum(1, keepdim=True)
    if scales is not None:
        topk_weights *= scales[experts]
    return routes_torch(topk_weights, experts, token_slots, local)


def routes_torch(topk_weights: Tensor, experts: Tensor, token_slots: Tensor, local: slice) -> Routes:
    """From each row's chosen `experts` and their weights, both [rows, top_k]."""
    topk_weights = topk_weights.where(
        (token_slots != 0)[:, None] & (experts >= local.start) & (experts < local.stop) & (topk_weights > 0), 0
    )
    numbers = torch.arange(local.start, local.stop, device=experts.device)
    chosen = (experts.flatten() == numbers[:, None]) & (topk_weights.flatten() > 0)
    pairs = (~chosen).byte().argsort(dim=1, stable=True)[:, : len(experts)]
    return Routes(topk_weights, chosen.sum(1).int(), pairs.int().contiguous())


def allocate_routes(token_slots: Tensor, top_k: int, local: slice) -> Routes:
    """For `store_routes` to fill. Several rows count their pairs with atomics, which need zeros to start from."""
    rows = len(token_slots)
    num_local = local.stop - local.start
    counts = token_slots.new_empty(num_local) if rows == 1 else token_slots.new_zeros(num_local)
    return Routes(
        token_slots.new_empty(rows, top_k, dtype=torch.float32), counts, token_slots.new_empty(num_local, rows)
    )


@triton.jit
def store_routes(
    topk_weight: Value, choice: Value, is_padding: Value, topk_weights: Value, counts: Value, pairs: Value,
    first: Value, last: Value, TOP_K: tl.constexpr, ONE_ROW: tl.constexpr,
) -> None:  # fmt: skip
    """Write this program's row. `choice` gives each expert's place among the row's best, or -1."""
    row = tl.program_id(0)
    expert = tl.arange(0, choice.shape[0])
    is_local = (expert >= first) & (expert < last)
    sent = (tl.where(is_padding, -1, choice) >= 0) & is_local & (topk_weight > 0)
    if ONE_ROW:
        tl.store(counts + expert - first, sent.to(tl.int32), mask=is_local)
        tl.store(pairs + expert - first, choice, mask=sent)
    else:
        index = tl.atomic_add(counts + expert - first, 1, mask=sent, sem="relaxed")
        tl.store(pairs + (expert - first) * tl.num_programs(0) + index, row * TOP_K + choice, mask=sent)
    for number in tl.static_range(TOP_K):
        tl.store(topk_weights + row * TOP_K + number, tl.sum(tl.where(sent & (choice == number), topk_weight, 0.0)))


@triton.jit(do_not_specialize=["first", "last"], do_not_specialize_on_alignment=["token_slots"])
def _route(
    logits: Value, token_slots: Value, scales: Value, topk_weights: Value, counts: Value, pairs: Value,
    first: Value, last: Value,
    N: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    ONE_ROW: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    row = tl.program_id(0)
    expert = tl.arange(0, BLOCK_EXPERTS)
    is_padding = tl.load(token_slots + row) == 0
    values = tl.load(logits + row * N + expert, mask=expert < N, other=float("-inf"))
    exps = tl.exp(values - tl.max(values))
    choice = tl.full([BLOCK_EXPERTS], -1, tl.int32)
    for number in tl.static_range(TOP_K):
        best = expert == tl.argmax(values, 0)
        choice = tl.where(best, number, choice)
        values = tl.where(best, float("-inf"), values)
    topk_weight = exps / tl.sum(tl.where(choice >= 0, exps, 0.0) if RENORMALIZE else exps)
    if scales is not None:
        topk_weight *= tl.load(scales + expert, mask=expert < N, other=0.0)
    store_routes(topk_weight, choice, is_padding, topk_weights, counts, pairs, first, last, TOP_K, ONE_ROW)


def route_triton(
    logits: Tensor, token_slots: Tensor, top_k: int, renormalize: bool, local: slice, scales: Tensor | None = None
) -> Routes:
    rows, experts = logits.shape
    routes = allocate_routes(token_slots, top_k, local)
    launch(
        _route, (rows,), logits, token_slots, scales, *routes, local.start, local.stop,
        N=experts, BLOCK_EXPERTS=max(next_power_of_2(experts), 32), TOP_K=top_k, RENORMALIZE=renormalize,
        ONE_ROW=rows == 1, num_warps=1,
    )  # fmt: skip
    return routes


def fused_experts_torch(
    x: Tensor,
    routes: Routes,
    gate_up: Tensor,
    down: Tensor,
    residual: Tensor | None,
    params: ExpertParams = PLAIN_EXPERTS,
) -> Tensor:
    """Each row's weighted sum of its experts' outputs. `residual` is added to in place and returned.

    `gate_up` is [experts, 2 * intermediate_size, hidden_size], and `down` is [experts, hidden_size, intermediate_size].
    """
    topk_weights = routes.topk_weights.flatten()
    top_k = routes.topk_weights.shape[1]
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert, count in enumerate(routes.counts.tolist()):
        if count:
            pairs = routes.pairs[expert, :count]
            gate_up_bias, down_bias = params.biases_of(expert)
            inner = activate_torch(linear(x[pairs // top_k], gate_up[expert], gate_up_bias), params.activation)
            results = linear(inner, down[expert], down_bias)
            out.index_add_(0, pairs // top_k, results * topk_weights[pairs, None])
    return out.to(x.dtype) if residual is None else residual.add_(out)


@triton.jit
def _combine(
    results: Value, topk_weights: Value, out: Value,
    N: tl.constexpr, TOP_K: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        topk_weight = tl.load(topk_weights + row * TOP_K + choice)
        written = column < tl.where(topk_weight > 0, N, 0)
        result = tl.load(results + (row * TOP_K + choice) * N + column, mask=written, other=0.0)
        total += topk_weight * result.to(tl.float32)
    if ADD:
        total += tl.load(out + row * N + column, mask=column < N).to(tl.float32)
    tl.store(out + row * N + column, total, mask=column < N)


def fused_experts_triton(
    x: Tensor,
    routes: Routes,
    gate_up: Tensor,
    down: Tensor,
    residual: Tensor | None,
    params: ExpertParams = PLAIN_EXPERTS,
) -> Tensor:
    rows, top_k = routes.topk_weights.shape
    if rows == 1 and params.is_fused and params.down_bias is None and (tilings := vector_tilings(down, top_k)):
        return vector_experts(tilings, x, *routes, gate_up, down, residual)

    def product(activations: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
        experts, outputs, inputs = weight.shape
        tiling = expert_tiling(rows * top_k / experts, outputs, inputs, gated, x.element_size())
        return expert_product(tiling, activations, weight, bias, routes.counts, routes.pairs, top_k, gated)

    inner = product(x, gate_up, params.gate_up_bias, gated=params.is_fused)
    if not params.is_fused:
        inner = activate_triton(inner, params.activation)
    return combine_triton(product(inner, down, params.down_bias, gated=False), routes, residual)


def combine_triton(results: Tensor, routes: Routes, residual: Tensor | None) -> Tensor:
    """Each row's weighted sum of its pairs' `results`, [rows * top_k, hidden_size], added to any `residual`."""
    rows, top_k = routes.topk_weights.shape
    hidden_size = results.shape[1]
    out = results.new_empty(rows, hidden_size) if residual is None else residual
    launch(
        _combine, (rows, ceil_div(hidden_size, 1024)), results, routes.topk_weights, out,
        N=hidden_size, TOP_K=top_k, ADD=residual is not None, BLOCK=1024,
    )  # fmt: skip
    return out


route = twins(route_torch, route_triton)
fused_experts = twins(fused_experts_torch, fused_experts_triton)
