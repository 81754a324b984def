"""Counter-based noise: a function of (seed, position, token) and nothing else, bit for bit the same in both twins.

Changing it changes the text of every seeded request.
"""

import torch
from torch import Tensor

from engine.kernels.backend import Value, tl, triton


def _mix_torch(x: Tensor) -> Tensor:
    # A 32-bit permutation with Chris Wellons's hash-prospector constants. The masks make the signed shifts logical.
    x = (x ^ (x >> 16 & 0xFFFF)) * 0x21F0AAAD
    x = (x ^ (x >> 15 & 0x1FFFF)) * 0x735A2D97
    return x ^ (x >> 15 & 0x1FFFF)


def uniform_torch(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """Uniforms strictly inside (0, 1). `seeds` is int64, the others int32, and the three broadcast."""
    low = seeds.to(torch.int32)
    high = (seeds >> 32).to(torch.int32)
    inner = _mix_torch(_mix_torch(low + 0x3C6EF372) + positions)
    outer = _mix_torch(_mix_torch(high + inner) + low)
    bits = _mix_torch(_mix_torch(tokens + inner) ^ outer)
    # A 23-bit integer plus 0.5 is exact in float32, so the result never rounds to 0 or 1.
    return ((bits & 0x7FFFFF).float() + 0.5) * 2.0**-23


@triton.jit
def _mix(x: Value) -> Value:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def uniform_triton(seeds: Value, positions: Value, tokens: Value) -> Value:
    low = seeds.to(tl.uint32)
    high = (seeds >> 32).to(tl.uint32)
    inner = _mix(_mix(low + 0x3C6EF372) + positions.to(tl.uint32))
    outer = _mix(_mix(high + inner) + low)
    bits = _mix(_mix(tokens.to(tl.uint32) + inner) ^ outer)
    return ((bits & 0x7FFFFF).to(tl.float32) + 0.5) * (1.0 / 8388608.0)
