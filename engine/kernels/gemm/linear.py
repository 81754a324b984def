"""A matrix product with what surrounds it: RMSNorm before; bias, SwiGLU and the residual after.

With few rows a product is bound by reading its weights, and one fused kernel does everything: the one here, for a
single row the one in `vector.py`, or for more rows the one in `tma.py`. With many rows, cuBLAS multiplies, and separate
kernels do the rest.
"""

from typing import cast

import torch
from torch import Tensor

from engine.integers import ceil_div
from engine.kernels.backend import Value, await_product, launch, prefetch_rows, tl, triton, twins, wait
from engine.kernels.gemm.cpu import Packed, product
from engine.kernels.gemm.model_tilings import AnyTiling, choose_tiling
from engine.kernels.gemm.swiglu import swiglu_torch, swiglu_triton
from engine.kernels.gemm.tma import tma_gemm
from engine.kernels.gemm.vector import VectorTiling, vector_product
from engine.kernels.norm import rms_norm_triton, unit_rms


def linear_torch(
    x: Tensor,
    weight: Packed,
    bias: Tensor | None = None,
    norm_eps: float | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    float_out: bool = False,
) -> Tensor:
    """`x @ weight.T + bias`, for contiguous `x`.

    `norm_eps` first scales each row of `x` to unit RMS; the norm's own weight is folded into `weight`.
    `gated` applies SwiGLU, where `weight` holds the gate's rows and then the up projection's.
    `residual` is added to in place and returned. `float_out` returns float32.
    """
    out = product(x if norm_eps is None else unit_rms(x, norm_eps), weight, bias)
    if gated:
        out = swiglu_torch(out)
    if residual is not None:
        return residual.add_(out)
    return out.to(torch.float32 if float_out else x.dtype)


@triton.jit(do_not_specialize=["rows", "prefetch"])
def _linear(
    x: Value, weight: Value, bias: Value, out: Value, rows: Value, eps: Value, N: Value, K: Value, prefetch: Value,
    NORM: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, EVEN_K: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    # The tile is transposed, [BN, BM]: Hopper's wgmma needs 64 rows on the left, and only the weight has that many.
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)
    weight_rows = weight + tl.minimum(n, N - 1).to(tl.int64)[:, None] * K
    up_rows = weight_rows + tl.cast(N, tl.int64) * K
    if PDL:
        prefetch_rows(weight_rows, prefetch)
        if GATED:
            prefetch_rows(up_rows, prefetch)
    wait(PDL)

    x_pointers = x + m[:, None] * K + k[None, :]
    total = tl.zeros([BN, BM], tl.float32)
    up = tl.zeros([BN, BM], tl.float32)
    squares = tl.zeros([BM, BK], tl.float32)
    for start in range(0, K, BK):
        inside = tl.full([1, BK], True, tl.int1) if EVEN_K else (start + k < K)[None, :]
        tile = tl.load(x_pointers + start, mask=(m < rows)[:, None] & inside, other=0.0)
        weights = tl.load(weight_rows + start + k[None, :], mask=inside, other=0.0, eviction_policy="evict_first")
        total = tl.dot(weights, tl.trans(tile), total, input_precision="ieee")
        if GATED:
            weights = tl.load(up_rows + start + k[None, :], mask=inside, other=0.0, eviction_policy="evict_first")
            up = tl.dot(weights, tl.trans(tile), up, input_precision="ieee")
        if NORM:
            squares += tile.to(tl.float32) * tile.to(tl.float32)
            total = await_product(total, PDL)
            if GATED:
                up = await_product(up, PDL)

    if NORM:
        scale = tl.rsqrt(tl.sum(squares, 1) / K + eps)[None, :]
        total *= scale
        up *= scale
    if bias is not None:
        total += tl.load(bias + n, mask=n < N).to(tl.float32)[:, None]
        if GATED:
            up += tl.load(bias + N + n, mask=n < N).to(tl.float32)[:, None]
    if GATED:
        total *= tl.sigmoid(total) * up
    targets = out + m[None, :] * N + n[:, None]
    live = (m < rows)[None, :] & (n < N)[:, None]
    if ADD:
        total += tl.load(targets, mask=live).to(tl.float32)
    tl.store(targets, total, mask=live)


def linear_triton(
    x: Tensor,
    weight: Packed,
    bias: Tensor | None = None,
    norm_eps: float | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    float_out: bool = False,
) -> Tensor:
    weight = cast(Tensor, weight)  # weights are packed only on a CPU
    tiling = choose_tiling(len(x), len(weight), x.shape[1], gated, x.element_size())
    return linear_tiled(tiling, x, weight, bias, norm_eps, gated, residual, float_out)


def linear_tiled(
    tiling: AnyTiling,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm_eps: float | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    float_out: bool = False,
) -> Tensor:
    """`linear_triton` at a given tiling, or through cuBLAS for `None`."""
    fuses_norm = isinstance(tiling, VectorTiling) or (tiling is not None and tiling.fuse_norm and tiling.splits == 1)
    if norm_eps is not None and not fuses_norm:
        x = rms_norm_triton(x, norm_eps)
        norm_eps = None
    if tiling is None:
        if residual is not None and bias is None and not gated:
            return residual.addmm_(x, weight.T)
        if float_out and bias is None and not gated and x.is_cuda and x.dtype != torch.float32:
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        out = torch.nn.functional.linear(x, weight, bias)
        out = swiglu_triton(out) if gated else out
        if residual is not None:
            return residual.add_(out)
        return out.float() if float_out else out

    rows, inputs = x.shape
    columns = len(weight) // (1 + gated)
    out_dtype = torch.float32 if float_out else x.dtype
    out = x.new_empty(rows, columns, dtype=out_dtype) if residual is None else residual
    if isinstance(tiling, VectorTiling):
        vector_product(tiling, x, weight, bias, norm_eps, out, add=residual is not None)
        return out
    if tiling.tma:
        tma_gemm(tiling, x, weight, bias, norm_eps, out, add=residual is not None)
        return out
    launch(
        _linear, (ceil_div(rows, tiling.rows), ceil_div(columns, tiling.columns)),
        x, weight, bias, out, rows, norm_eps or 0.0, columns, inputs, min(tiling.prefetch, inputs),
        NORM=norm_eps is not None, GATED=gated, ADD=residual is not None, EVEN_K=inputs % tiling.inputs == 0,
        BM=tiling.rows, BN=tiling.columns, BK=tiling.inputs,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out


linear = twins(linear_torch, linear_triton)
