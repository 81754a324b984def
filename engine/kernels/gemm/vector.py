"""The fused product of `linear.py` for a single row.

A program loads its few weight rows whole into registers, and only then waits for the previous kernel. So the weights
of the next few products are read while short kernels run, and little work is left once the input is there. Tensor
cores would not help: with one row their instructions form one long chain, each waiting for the last.
"""

from typing import NamedTuple

from torch import Tensor

from engine.integers import ceil_div
from engine.kernels.backend import Value, follow, launch, tl, triton

INPUTS_PER_WARP = 256
"""A warp's threads load 16 bytes each at once."""


class VectorTiling(NamedTuple):
    columns: int
    warps: int


@triton.jit
def load_chunk(pointers: Value, k: Value, START: tl.constexpr, K: tl.constexpr, POLICY: tl.constexpr) -> Value:
    if START + k.shape[1] <= K:
        chunk = tl.load(pointers + START + k, eviction_policy=POLICY)
    else:
        chunk = tl.load(pointers + START + k, mask=START + k < K, other=0.0, eviction_policy=POLICY)
    return chunk


@triton.jit
def _vector_product(
    x: Value, weight: Value, bias: Value, out: Value, eps: Value, N: Value,
    K: tl.constexpr, NORM: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    CHUNKS: tl.constexpr = (K + BK - 1) // BK
    n = tl.program_id(0) * BN + tl.arange(0, BN)[:, None]
    k = tl.arange(0, BK)[None, :]
    weight_rows = weight + tl.minimum(n, N - 1).to(tl.int64) * K
    weights = ()  # type: tuple[Value, ...]
    up_weights = ()  # type: tuple[Value, ...]
    for chunk in tl.static_range(CHUNKS):
        weights += (load_chunk(weight_rows, k, chunk * BK, K, "evict_first"),)
        if GATED:
            up_weights += (load_chunk(weight_rows + tl.cast(N, tl.int64) * K, k, chunk * BK, K, "evict_first"),)
    if bias is not None:
        own_bias = tl.load(bias + n, mask=n < N)
        if GATED:
            up_bias = tl.load(bias + N + n, mask=n < N)
    follow(PDL)

    if ADD:
        residual = tl.load(out + n, mask=n < N)
    products = tl.zeros([BN, BK], tl.float32)
    up_products = tl.zeros([BN, BK], tl.float32)
    squares = tl.zeros([1, BK], tl.float32)
    for chunk in tl.static_range(CHUNKS):
        values = load_chunk(x, k, chunk * BK, K, "").to(tl.float32)
        products += weights[chunk].to(tl.float32) * values
        if GATED:
            up_products += up_weights[chunk].to(tl.float32) * values
        squares += values * values

    scale = tl.rsqrt(tl.sum(squares) / K + eps) if NORM else 1.0
    total = tl.sum(products, 1, keep_dims=True) * scale
    if bias is not None:
        total += own_bias.to(tl.float32)
    if GATED:
        up = tl.sum(up_products, 1, keep_dims=True) * scale
        if bias is not None:
            up += up_bias.to(tl.float32)
        total *= tl.sigmoid(total) * up
    if ADD:
        total += residual.to(tl.float32)
    tl.store(out + n, total, mask=n < N)


def vector_product(
    tiling: VectorTiling, x: Tensor, weight: Tensor, bias: Tensor | None, norm_eps: float | None, out: Tensor, add: bool
) -> None:
    """Write or add the product to `out`, [1, columns]. It is gated if `out` is half as wide as `weight` is tall."""
    outputs, inputs = weight.shape
    columns = out.shape[1]
    launch(
        _vector_product, (ceil_div(columns, tiling.columns),), x, weight, bias, out, norm_eps or 0.0, columns,
        K=inputs, NORM=norm_eps is not None, GATED=columns != outputs, ADD=add,
        BN=tiling.columns, BK=tiling.warps * INPUTS_PER_WARP, num_warps=tiling.warps,
    )  # fmt: skip
