"""The norm before a mixture of experts, and its router's logits."""

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.gemm.linear import linear
from engine.kernels.norm import rms_norm

MAX_FUSED_PRODUCTS = 1 << 21
"""Up to so many multiplications, one kernel does both, with a program for each logit. A router is too small a matrix
for a tiled product to fill the GPU."""


def norm_and_score_torch(
    hidden: Tensor, eps: float, norm_weight: Tensor, router: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The norm of contiguous `hidden`, and its float32 logits. A `router` in float32 multiplies in float32."""
    x = rms_norm(hidden, eps, norm_weight)
    if router.dtype == x.dtype:
        return x, linear(x, router, bias, float_out=True)
    return x, torch.nn.functional.linear(x.float(), router, bias)


@triton.jit
def _norm_and_score(
    hidden: Value, norm_weight: Value, router: Value, bias: Value, x: Value, logits: Value, eps: Value,
    HIDDEN_SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each expert and row."""
    expert = tl.program_id(0)
    row = tl.program_id(1)
    column = tl.arange(0, BLOCK)
    inside = column < HIDDEN_SIZE
    scale = tl.load(norm_weight + column, mask=inside, other=0.0)
    weights = tl.load(router + expert * HIDDEN_SIZE + column, mask=inside, other=0.0)
    logit = 0.0 if bias is None else tl.load(bias + expert).to(tl.float32)
    follow(PDL)
    values = tl.load(hidden + row * HIDDEN_SIZE + column, mask=inside, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / HIDDEN_SIZE + eps)
    normed = (values * scale).to(x.dtype.element_ty)
    if expert == 0:
        tl.store(x + row * HIDDEN_SIZE + column, normed, mask=inside)
    logit += tl.sum(normed.to(tl.float32) * weights.to(tl.float32))
    tl.store(logits + row * tl.num_programs(0) + expert, logit)


def norm_and_score_triton(
    hidden: Tensor, eps: float, norm_weight: Tensor, router: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    rows, hidden_size = hidden.shape
    if rows * router.numel() > MAX_FUSED_PRODUCTS:
        return norm_and_score_torch(hidden, eps, norm_weight, router, bias)  # its two steps have kernels of their own
    x = torch.empty_like(hidden)
    logits = hidden.new_empty(rows, len(router), dtype=torch.float32)
    block = next_power_of_2(hidden_size)
    launch(
        _norm_and_score, (len(router), rows), hidden, norm_weight, router, bias, x, logits, eps,
        HIDDEN_SIZE=hidden_size, BLOCK=block, num_warps=min(max(block // 512, 1), 8),
    )  # fmt: skip
    return x, logits


norm_and_score = twins(norm_and_score_torch, norm_and_score_triton)
