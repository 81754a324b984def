"""The 8-bit float E4M3. Kernels handle its codes as bytes, since Triton has no such type on GPUs before sm_89."""

import functools

import torch
from torch import Tensor

from engine.kernels.backend import Value, tl, triton

E4M3_MAX = 448.0
_MAX = tl.constexpr(E4M3_MAX)


@functools.cache
def has_fp8_arithmetic() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)


def encode_torch(values: Tensor) -> Tensor:
    """The nearest E4M3 codes, as bytes. The type has no infinity, so larger values are clamped."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


@triton.jit
def encode(values: Value) -> Value:
    """`encode_torch` for float32 `values`, on any GPU."""
    magnitudes = tl.minimum(tl.abs(values), _MAX)
    # Adding and removing a large number rounds to E4M3's spacing, with ties to even.
    power_of_two = (magnitudes.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    large = tl.maximum(power_of_two, 2.0**-6) * 2.0**20
    rounded = (magnitudes + large) - large
    bits = (rounded * 2.0**-120).to(tl.int32, bitcast=True) >> 20
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (bits | sign).to(tl.uint8)


@triton.jit
def decode(codes: Value) -> Value:
    """The float32 value of the lowest byte of integer `codes`, on any GPU."""
    # The sign goes to the top, and the rest to the low end of the exponent. The factor corrects the bias.
    bits = ((codes.to(tl.int32) << 24) >> 4) & -0x78100000  # 0x87F00000
    return bits.to(tl.float32, bitcast=True) * 2.0**120
