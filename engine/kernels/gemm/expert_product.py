"""One matrix product for all 16-bit experts at once, each over the pairs that were routed to it."""

from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton
from engine.kernels.tilings import Tiling


@triton.jit(do_not_specialize=["rows", "experts", "pairs_per_row"])
def _expert_product(
    x: Value, weight: Value, bias: Value, out: Value, counts: Value, pairs: Value,
    rows: Value, experts: Value, pairs_per_row: Value, N: Value, K: Value,
    GATED: tl.constexpr, EVEN_K: tl.constexpr, BLOCK_EXPERTS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    # Tiles are dealt out in the experts' order, as many to each as its pairs fill.
    tile = tl.program_id(1)
    lane = tl.arange(0, BLOCK_EXPERTS)
    tiles = (tl.load(counts + lane, mask=lane < experts, other=0) + BM - 1) // BM
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32))
    if expert >= experts:
        return
    m = (tile - tl.sum(tl.where(passed, tiles, 0))) * BM + tl.arange(0, BM)
    live = m < tl.load(counts + expert)
    pair = tl.load(pairs + expert * rows + m, mask=live, other=0)
    n = tl.program_id(0) * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)
    x_pointers = x + (pair // pairs_per_row).to(tl.int64)[:, None] * K + k[None, :]

    if BM >= 64:
        # Bound by arithmetic. The gate's and the up projection's rows alternate in one wide tile, which reads `x` once.
        column = tl.arange(0, (1 + GATED) * BN)
        weight_rows = tl.minimum(tl.program_id(0) * BN + column // (1 + GATED), N - 1) + column % (1 + GATED) * N
        weight_rows += expert.to(tl.int64) * (1 + GATED) * N
        weight_pointers = weight + weight_rows[:, None] * K + k[None, :]
        total = tl.zeros([BM, (1 + GATED) * BN], tl.float32)
        for start in range(0, K, BK):
            inside = tl.full([1, BK], True, tl.int1) if EVEN_K else (start + k < K)[None, :]
            values = tl.load(x_pointers + start, mask=live[:, None] & inside, other=0.0)
            weights = tl.load(weight_pointers + start, mask=inside, other=0.0)
            total = tl.dot(values, tl.trans(weights), total, input_precision="ieee")
        if GATED:
            total, up = total.reshape(BM, BN, 2).split()
    else:
        # Bound by reading the weights. They go on the left, where Hopper's wgmma needs 64 rows.
        weight_rows = expert.to(tl.int64) * (1 + GATED) * N + tl.minimum(n, N - 1)
        weight_pointers = weight + weight_rows[:, None] * K + k[None, :]
        up_pointers = weight_pointers + tl.cast(N, tl.int64) * K
        total = tl.zeros([BN, BM], tl.float32)
        up = tl.zeros([BN, BM], tl.float32)
        for start in range(0, K, BK):
            inside = tl.full([1, BK], True, tl.int1) if EVEN_K else (start + k < K)[None, :]
            values = tl.trans(tl.load(x_pointers + start, mask=live[:, None] & inside, other=0.0))
            weights = tl.load(weight_pointers + start, mask=inside, other=0.0, eviction_policy="evict_first")
            total = tl.dot(weights, values, total, input_precision="ieee")
            if GATED:
                weights = tl.load(up_pointers + start, mask=inside, other=0.0, eviction_policy="evict_first")
                up = tl.dot(weights, values, up, input_precision="ieee")
        total = tl.trans(total)
        up = tl.trans(up)

    if GATED:
        total *= tl.sigmoid(total) * up
    elif bias is not None:
        total += tl.load(bias + weight_rows).to(tl.float32)[None, :]
    tl.store(out + pair.to(tl.int64)[:, None] * N + n[None, :], total, mask=live[:, None] & (n < N)[None, :])


def expert_product(
    tiling: Tiling,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    counts: Tensor,
    pairs: Tensor,
    top_k: int,
    gated: bool,
) -> Tensor:
    """[pairs, outputs]. `x` has a row for each pair, or for each row's `top_k` pairs. `gated` applies SwiGLU."""
    experts, rows = pairs.shape
    num_pairs = rows * top_k
    columns = weight.shape[1] // (1 + gated)
    inputs = weight.shape[2]
    max_tiles = min(experts, num_pairs) + (num_pairs // tiling.rows if rows > tiling.rows else 0)
    out = x.new_empty(num_pairs, columns)
    launch(
        _expert_product, (ceil_div(columns, tiling.columns), max_tiles), x, weight, bias, out, counts, pairs,
        rows, experts, num_pairs // len(x), columns, inputs,
        GATED=gated, EVEN_K=inputs % tiling.inputs == 0, BLOCK_EXPERTS=max(next_power_of_2(experts), 128),
        BM=tiling.rows, BN=tiling.columns, BK=tiling.inputs, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out
