"""The experts of a single row, with the weights in registers as in `vector.py`. The second kernel combines them."""

from typing import NamedTuple

from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, is_hopper, launch, tl, triton, wait
from engine.kernels.gemm.vector import INPUTS_PER_WARP, VectorTiling, load_chunk


class ExpertTilings(NamedTuple):
    gate_up: VectorTiling
    down: VectorTiling


MEASURED = {(2048, 1536, 4): ExpertTilings(VectorTiling(4, 8), VectorTiling(4, 8))}
"""By hidden size, intermediate size and top-k. This one is GLM-4.7-Flash's."""


def vector_tilings(down: Tensor, top_k: int) -> ExpertTilings | None:
    """`None` if these kernels have not been timed for such experts."""
    _, hidden_size, intermediate_size = down.shape
    return MEASURED.get((hidden_size, intermediate_size, top_k)) if is_hopper() and down.itemsize == 2 else None


@triton.jit
def _load_choices(counts: Value, pairs: Value, experts: Value, LANES: tl.constexpr) -> Value:
    """Each local expert's place among the row's choices, or -1."""
    lane = tl.arange(0, LANES)
    count = tl.load(counts + lane, mask=lane < experts, other=0, cache_modifier=".cg")
    return tl.where(count > 0, tl.load(pairs + lane, mask=lane < experts, other=0, cache_modifier=".cg"), -1)


@triton.jit
def _expert_of(choices: Value, choice: Value) -> Value:
    """-1 if another rank holds it, or if the row is padding."""
    return tl.max(tl.where(choices == choice, tl.arange(0, choices.shape[0]), -1)).to(tl.int64)


@triton.jit(do_not_specialize=["experts"])
def _vector_gate_up(
    x: Value, weight: Value, inner: Value, counts: Value, pairs: Value, experts: Value,
    N: tl.constexpr, K: tl.constexpr, LANES: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The grid's second axis is the choice. The next kernel starts only once the routes are written."""
    wait(PDL)
    choice = tl.program_id(1)
    expert = _expert_of(_load_choices(counts, pairs, experts, LANES), choice)
    if expert < 0:
        return
    n = tl.program_id(0) * BN + tl.arange(0, BN)[:, None]
    k = tl.arange(0, BK)[None, :]
    gate_rows = weight + (expert * 2 * N + tl.minimum(n, N - 1)) * K
    gates = tl.zeros([BN, BK], tl.float32)
    ups = tl.zeros([BN, BK], tl.float32)
    for start in tl.static_range(0, K, BK):
        values = load_chunk(x, k, start, K, "").to(tl.float32)
        gates += load_chunk(gate_rows, k, start, K, "evict_first").to(tl.float32) * values
        ups += load_chunk(gate_rows + N * K, k, start, K, "evict_first").to(tl.float32) * values
    gate = tl.sum(gates, 1, keep_dims=True)
    tl.store(inner + choice * N + n, gate * tl.sigmoid(gate) * tl.sum(ups, 1, keep_dims=True), mask=n < N)


@triton.jit(do_not_specialize=["experts"])
def _vector_down(
    inner: Value, weight: Value, out: Value, topk_weights: Value, counts: Value, pairs: Value, experts: Value,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, ADD: tl.constexpr,
    LANES: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """It must follow `_vector_gate_up`, which lets it read the routes, and so its weights, before it waits."""
    CHUNKS: tl.constexpr = (K + BK - 1) // BK
    choices = _load_choices(counts, pairs, experts, LANES)
    n = tl.program_id(0) * BN + tl.arange(0, BN)[:, None]
    k = tl.arange(0, BK)[None, :]
    weights = ()  # type: tuple[Value, ...]
    for choice in tl.static_range(TOP_K):
        expert = _expert_of(choices, choice)
        weight_rows = weight + (expert * N + tl.minimum(n, N - 1)) * K
        for start in tl.static_range(0, K, BK):
            present = start + k < tl.where(expert >= 0, K, 0)
            weights += (tl.load(weight_rows + start + k, mask=present, other=0.0, eviction_policy="evict_first"),)
    follow(PDL)

    products = tl.zeros([BN, BK], tl.float32)
    for choice in tl.static_range(TOP_K):
        topk_weight = tl.load(topk_weights + choice)
        for chunk in tl.static_range(CHUNKS):
            values = load_chunk(inner + choice * K, k, chunk * BK, K, "").to(tl.float32)
            values = tl.where(topk_weight > 0, topk_weight * values, 0.0)  # an absent expert's row was not written
            products += weights[choice * CHUNKS + chunk].to(tl.float32) * values
    total = tl.sum(products, 1, keep_dims=True)
    if ADD:
        total += tl.load(out + n, mask=n < N).to(tl.float32)
    tl.store(out + n, total, mask=n < N)


def vector_experts(
    tilings: ExpertTilings,
    x: Tensor,
    topk_weights: Tensor,
    counts: Tensor,
    pairs: Tensor,
    gate_up: Tensor,
    down: Tensor,
    residual: Tensor | None,
) -> Tensor:
    """As `fused_experts`, for one row and SwiGLU experts without biases. The three after `x` are its `Routes`."""
    experts, hidden_size, intermediate_size = down.shape
    top_k = topk_weights.shape[1]
    inner = x.new_empty(top_k, intermediate_size)
    out = x.new_empty(1, hidden_size) if residual is None else residual

    def options(tiling: VectorTiling) -> dict[str, int]:
        lanes = max(next_power_of_2(experts), 32)
        return {"LANES": lanes, "BN": tiling.columns, "BK": tiling.warps * INPUTS_PER_WARP, "num_warps": tiling.warps}

    launch(
        _vector_gate_up, (ceil_div(intermediate_size, tilings.gate_up.columns), top_k),
        x, gate_up, inner, counts, pairs, experts, N=intermediate_size, K=hidden_size, **options(tilings.gate_up),
    )  # fmt: skip
    launch(
        _vector_down, (ceil_div(hidden_size, tilings.down.columns),),
        inner, down, out, topk_weights, counts, pairs, experts,
        N=hidden_size, K=intermediate_size, TOP_K=top_k, ADD=residual is not None, **options(tilings.down),
    )  # fmt: skip
    return out
