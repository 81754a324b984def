"""Expanding a tile of a packed weight to the activations' type, in registers.

Only loads, elementwise operations and reshapes lie between a weight and its product. Triton then reads the packed
bytes from shared memory straight into the tensor cores' layout. An `arange` on that path would stop it from doing so.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, tl, triton
from engine.kernels.quantized.four_bit import FourBitWeight
from engine.kernels.quantized.fp8 import Fp8Weight, has_fp8_arithmetic
from engine.kernels.quantized.tiles import prefetch, weight_rows

QuantizedWeight = Fp8Weight | FourBitWeight

_SCALE_KINDS = {
    torch.float32: "float32",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e8m0fnu: "e8m0",
}

# ($2 * $3 + $4) * $5 on pairs of 16-bit floats. Adding -0 stands in for a packed multiplication, which sm_80 lacks.
_SCALE_PTX = """{
    .reg .b32 value, minus_zero;
    mov.b32 minus_zero, 0x80008000;
    fma.rn.PAIR value, $2, $3, $4;
    fma.rn.PAIR value, value, $5, minus_zero;
    mov.b32 {$0, $1}, value;
}"""
_BF16_SCALE_PTX = tl.constexpr(_SCALE_PTX.replace("PAIR", "bf16x2"))
_FP16_SCALE_PTX = tl.constexpr(_SCALE_PTX.replace("PAIR", "f16x2"))


class Operands(NamedTuple):
    """A packed weight as a kernel's arguments."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    row_scales: Tensor | None
    constants: dict[str, Any]


def expands_in_tiles(weight: QuantizedWeight) -> bool:
    """Whether every tile holds whole groups or lies within one. Other weights are expanded by torch, slowly."""
    group_size = weight.group_size
    return group_size == weight.shape[-1] or (group_size >= 16 and group_size == next_power_of_2(group_size))


def operands(weight: QuantizedWeight, dtype: torch.dtype) -> Operands:
    whole_row = weight.group_size == weight.shape[-1]
    constants: dict[str, Any] = {
        "GROUP": 0 if whole_row else weight.group_size,
        "SCALE": _SCALE_KINDS[weight.scales.dtype],
    }
    if isinstance(weight, Fp8Weight):
        constants |= {"CODE": "e4m3", "BLOCK_ROWS": weight.block_rows, "NATIVE": has_fp8_arithmetic()}
        scales = weight.scales if weight.scales.itemsize == 4 else weight.scales.view(torch.uint8)
        return Operands(weight.codes.view(torch.uint8), scales, None, None, constants)
    native = dtype != torch.float32 and not triton.knobs.runtime.interpret
    constants |= {"CODE": "e2m1" if weight.e2m1 else "int4", "BLOCK_ROWS": 1, "NATIVE": native}
    zeros = None if weight.zeros is None else weight.zeros.view(torch.int32)
    return Operands(weight.words, weight.scales.view(torch.int32), zeros, weight.row_scales, constants)


@triton.jit
def _to_float(bits: Value, KIND: tl.constexpr) -> Value:
    """The float32 value of the number in the low end of int32 `bits`."""
    if KIND == "float32":
        value = bits.to(tl.float32, bitcast=True)
    elif KIND == "bfloat16":
        value = (bits << 16).to(tl.float32, bitcast=True)
    elif KIND == "float16":
        value = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == "e8m0":
        value = ((bits & 0xFF) << 23).to(tl.float32, bitcast=True)
    elif KIND == "e4m3":
        # The sign goes to the top, and the rest to the low end of the exponent. The factor corrects the bias.
        value = (((bits << 24) >> 4) & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120  # 0x87F00000
    else:  # E2M1, likewise
        value = (((bits << 28) >> 6) & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126  # 0x81C00000
    return value


@triton.jit
def _repeat(table: Value, WIDTH: tl.constexpr) -> Value:
    """Stretch [rows, groups] to [rows, WIDTH]."""
    ROWS: tl.constexpr = table.shape[0]
    GROUPS: tl.constexpr = table.shape[1]
    return table[:, :, None].broadcast_to(ROWS, GROUPS, WIDTH // GROUPS).reshape(ROWS, WIDTH)


@triton.jit
def _load_table(
    table: Value, strips: Value, start: Value, K: Value,
    BITS: tl.constexpr, GROUP: tl.constexpr, BK: tl.constexpr, EVEN_K: tl.constexpr,
) -> Value:  # fmt: skip
    """A tile's scales or zero points, as [rows, groups] int32 with each entry in the low end.

    They are loaded as whole words, since Triton copies nothing narrower ahead of its use.
    """
    STRIPS: tl.constexpr = strips.shape[0]
    GROUPS: tl.constexpr = max(BK // GROUP, 1) if GROUP else 1
    GROUP_WORDS: tl.constexpr = BITS // 2
    row_words = K // GROUP * GROUP_WORDS if GROUP else GROUP_WORDS
    word = tl.arange(0, GROUPS * GROUP_WORDS)[None, :]
    if GROUP:
        word += start // GROUP * GROUP_WORDS
    pointers = table + strips[:, None] * row_words + word
    entries = tl.load(pointers) if EVEN_K else tl.load(pointers, mask=word < row_words, other=0)
    if BITS <= 16:
        entries = tl.join(entries, entries >> 16)
    if BITS == 8:
        entries = tl.join(entries, entries >> 8)
    return entries.reshape(STRIPS, GROUPS, 8, 2).permute(0, 3, 2, 1).reshape(STRIPS * 16, GROUPS)


@triton.jit
def _twice(value: Value, DTYPE: tl.constexpr) -> Value:
    """An int32 that holds `value` as a 16-bit float in both halves."""
    PTX: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $1;" if tl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32 $0, $1, $1;"
    return tl.inline_asm_elementwise(PTX, "=r,f", [value], dtype=tl.int32, is_pure=True, pack=1)


@triton.jit
def _scale_pairs(
    pairs: Value, zeros: Value, scales: Value, CODE: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[Value, Value]:
    """Expand the codes in bits 0-3 and 16-19 of `pairs`, both at once, with packed 16-bit arithmetic.

    A code's bits are placed in a float, one exact multiply-add makes that the code's value, and a second scales it.
    """
    BF16: tl.constexpr = tl.bfloat16 == DTYPE
    WIDTH: tl.constexpr = pairs.shape[1]
    if CODE == "int4":
        # In the lowest mantissa bits of 128 (1024 in float16), a code adds itself.
        BASE: tl.constexpr = 0x43004300 if BF16 else 0x64006400
        bits = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, 0x000f000f, $2, 0xea;", "=r,r,r", [pairs, tl.full(pairs.shape, BASE, tl.int32)],
            dtype=tl.int32, is_pure=True, pack=1,
        )  # fmt: skip
        factor = tl.full(pairs.shape, 0x3F803F80 if BF16 else 0x3C003C00, tl.int32)  # 1
        MINUS_BASE: tl.constexpr = BASE - 0x7FFF8000  # both sign bits set
        if zeros is None:
            addend = tl.full(pairs.shape, MINUS_BASE + 0x00080008, tl.int32)
        else:
            addend = _repeat((zeros & 0xFF) * 0x10001 + MINUS_BASE, WIDTH)
    else:
        if BF16:  # noqa: SIM108
            # One multiplication copies the code to the sign's place and to the exponent's.
            bits = ((pairs & 0x000F000F) * 0x1040) & -0x7E3F7E40  # 0x81C081C0
        else:
            bits = ((pairs & 0x00080008) << 12) | ((pairs & 0x00070007) << 9)
        factor = tl.full(pairs.shape, 0x7E807E80 if BF16 else 0x74007400, tl.int32)  # 2**126 or 2**14
        addend = tl.full(pairs.shape, -0x7FFF8000, tl.int32)  # -0
    even, odd = tl.inline_asm_elementwise(
        _BF16_SCALE_PTX if BF16 else _FP16_SCALE_PTX, "=h,=h,r,r,r,r", [bits, factor, addend, _repeat(scales, WIDTH)],
        dtype=(tl.int16, tl.int16), is_pure=True, pack=1,
    )  # fmt: skip
    return even.to(DTYPE, bitcast=True), odd.to(DTYPE, bitcast=True)


@triton.jit
def _expand_four_bit(
    words: Value, scales: Value, zeros: Value, strips: Value, start: Value, K: Value,
    CODE: tl.constexpr, SCALE: tl.constexpr, GROUP: tl.constexpr, NATIVE: tl.constexpr, DTYPE: tl.constexpr,
    BK: tl.constexpr, EVEN_K: tl.constexpr,
) -> Value:  # fmt: skip
    STRIPS: tl.constexpr = strips.shape[0]
    ROWS: tl.constexpr = STRIPS * 16
    strip_words = tl.cdiv(K, 64) * 128
    word = start * 2 + tl.arange(0, BK * 2)[None, :]
    pointers = words + strips[:, None] * strip_words + word
    if EVEN_K:
        packed = tl.load(pointers, eviction_policy="evict_first")
    else:
        packed = tl.load(pointers, mask=word < strip_words, other=0, eviction_policy="evict_first")
    pairs = tl.join(tl.join(packed, packed >> 8), tl.join(packed >> 4, packed >> 12))
    # From (strip, fragment, lane_row, lane_column, word, half, pair) to rows by pairs of inputs; see four_bit.py.
    pairs = pairs.reshape(STRIPS, BK // 64, 8, 4, 2, 2, 4).permute(0, 5, 2, 1, 4, 6, 3).reshape(ROWS, BK // 2)

    SCALE_BITS: tl.constexpr = 32 if SCALE == "float32" else 8 if SCALE == "e4m3" or SCALE == "e8m0" else 16
    scale_bits = _load_table(scales, strips, start, K, SCALE_BITS, GROUP, BK, EVEN_K)
    zero_points = None if zeros is None else _load_table(zeros, strips, start, K, 8, GROUP, BK, EVEN_K)
    if NATIVE:
        if (SCALE == "bfloat16" and tl.bfloat16 == DTYPE) or (SCALE == "float16" and tl.float16 == DTYPE):
            scale_pairs = (scale_bits & 0xFFFF) * 0x10001
        else:
            scale_pairs = _twice(_to_float(scale_bits, SCALE), DTYPE)
        even, odd = _scale_pairs(pairs, zero_points, scale_pairs, CODE, DTYPE)
        tile = tl.join(even, odd).reshape(ROWS, BK)
    else:
        codes = tl.join(pairs, pairs >> 16).reshape(ROWS, BK) & 15
        if CODE == "e2m1":
            values = _to_float(codes, CODE)
        elif zeros is None:
            values = (codes - 8).to(tl.float32)
        else:
            values = (codes - _repeat(zero_points & 0xFF, BK)).to(tl.float32)
        tile = (values * _repeat(_to_float(scale_bits, SCALE), BK)).to(DTYPE)
    return tile


@triton.jit
def _expand_fp8(
    codes: Value, scales: Value, rows: Value, scale_rows: Value, start: Value, K: Value,
    SCALE: tl.constexpr, GROUP: tl.constexpr, NATIVE: tl.constexpr, DTYPE: tl.constexpr,
    BK: tl.constexpr, EVEN_K: tl.constexpr,
) -> Value:  # fmt: skip
    k = start + tl.arange(0, BK)[None, :]
    pointers = codes + rows[:, None] * K + k
    bits = tl.load(pointers) if EVEN_K else tl.load(pointers, mask=k < K, other=0)
    values = bits.to(tl.float8e4nv, bitcast=True).to(tl.float32) if NATIVE else _to_float(bits.to(tl.int32), "e4m3")
    if GROUP:
        group = start // GROUP + tl.arange(0, max(BK // GROUP, 1))[None, :]
        places = scales + scale_rows[:, None] * (K // GROUP) + group
        factors = tl.load(places) if EVEN_K else tl.load(places, mask=group < K // GROUP, other=0)
    else:
        factors = tl.load(scales + scale_rows[:, None])
    if SCALE == "e8m0":
        factors = _to_float(factors.to(tl.int32), SCALE)
    return (values * _repeat(factors, BK)).to(DTYPE)


@triton.jit
def expand_tile(
    codes: Value, scales: Value, zeros: Value, expert: Value, tile: Value, start: Value, N: Value, K: Value,
    CODE: tl.constexpr, SCALE: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr, NATIVE: tl.constexpr,
    DTYPE: tl.constexpr, GATED: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, EVEN_K: tl.constexpr,
) -> Value:  # fmt: skip
    """[BN, BK] of the weight, from input `start`, without its row scales. A GROUP of 0 is a whole row."""
    height = 2 * N if GATED else N
    if CODE == "e4m3":
        n = weight_rows(tile, N, BN, GATED)
        rows = expert * height + n
        scale_rows = expert * tl.cdiv(height, BLOCK_ROWS) + n // BLOCK_ROWS
        values = _expand_fp8(codes, scales, rows, scale_rows, start, K, SCALE, GROUP, NATIVE, DTYPE, BK, EVEN_K)
    else:
        strips = expert * tl.cdiv(height, 16) + weight_rows(tile, tl.cdiv(N, 16), BN // 16, GATED)
        values = _expand_four_bit(codes, scales, zeros, strips, start, K, CODE, SCALE, GROUP, NATIVE, DTYPE, BK, EVEN_K)
    return values


@triton.jit
def prefetch_tile(
    codes: Value, scales: Value, tile: Value, start: Value, count: Value, N: Value, K: Value,
    CODE: tl.constexpr, SCALE: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Prefetch `count` inputs of a dense weight's tile."""
    if CODE == "e4m3":
        prefetch(codes + weight_rows(tile, N, BN, GATED).to(tl.int64) * K + start, count)
    else:
        strips = weight_rows(tile, tl.cdiv(N, 16), BN // 16, GATED).to(tl.int64)
        prefetch(codes + strips * (tl.cdiv(K, 64) * 128) + start * 2, count * 8)
        if GROUP:
            WORDS: tl.constexpr = 16 if SCALE == "float32" else 4 if SCALE == "e4m3" or SCALE == "e8m0" else 8
            prefetch(scales + (strips * (K // GROUP) + start // GROUP) * WORDS, count // GROUP * WORDS * 4)
