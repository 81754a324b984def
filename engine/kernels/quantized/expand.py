"""Expanding a tile of a packed weight to the activations' type, in registers.

Only loads, elementwise operations and reshapes lie between a weight and its product. Triton then reads the packed
bytes from shared memory straight into the tensor cores' layout. An `arange` on that path would stop it from doing so.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, tl, triton
from engine.kernels.e4m3 import decode, has_fp8_arithmetic
from engine.kernels.quantized.four_bit import FourBitWeight
from engine.kernels.quantized.fp8 import Fp8Weight
from engine.kernels.quantized.pairs import BF16_SHORTFALL, place_pair, scale_pairs, stretch
from engine.kernels.quantized.tiles import prefetch, weight_rows

QuantizedWeight = Fp8Weight | FourBitWeight

_SCALE_KINDS = {
    torch.float32: "float32",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e8m0fnu: "e8m0",
}


class Operands(NamedTuple):
    """A packed weight as a kernel's arguments."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    row_scales: Tensor | None
    constants: dict[str, Any]
    """CODE and SCALE name their types. GROUP is 0 for a whole row. NATIVE allows the GPU's own instructions for the
    format: converting E4M3, or the packed arithmetic of `pairs.py`."""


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
        scales = weight.scales
        if scales.itemsize == 1:
            # Whole words are copied ahead of their use. The tiles of 16-bit products hold at least 128 inputs.
            in_words = scales.shape[-1] % 4 == 0 and weight.group_size <= 32 and dtype != torch.float32
            scales = scales.view(torch.int32 if in_words else torch.uint8)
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
        value = decode(bits)
    else:  # E2M1, placed as `decode` places E4M3
        value = (((bits << 28) >> 6) & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126  # 0x81C00000
    return value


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
def _in_input_order(first: Value, second: Value, third: Value, fourth: Value) -> Value:
    """[rows, inputs / 2] from the four pairs of each of [strips, words]. `four_bit.py` describes the order."""
    STRIPS: tl.constexpr = first.shape[0]
    FRAGMENTS: tl.constexpr = first.shape[1] // 128
    # [strip, fragment, lane_row, lane_column, word, half, pair]
    pairs = tl.join(tl.join(first, third), tl.join(second, fourth)).reshape(STRIPS, FRAGMENTS, 8, 4, 2, 2, 4)
    return pairs.permute(0, 5, 2, 1, 4, 6, 3).reshape(STRIPS * 16, FRAGMENTS * 32)


@triton.jit
def _expand_four_bit(
    words: Value, scales: Value, zeros: Value, strips: Value, start: Value, K: Value,
    CODE: tl.constexpr, SCALE: tl.constexpr, GROUP: tl.constexpr, NATIVE: tl.constexpr, DTYPE: tl.constexpr,
    BK: tl.constexpr, EVEN_K: tl.constexpr,
) -> Value:  # fmt: skip
    strip_words = tl.cdiv(K, 64) * 128
    word = start * 2 + tl.arange(0, BK * 2)[None, :]
    pointers = words + strips[:, None] * strip_words + word
    if EVEN_K:
        packed = tl.load(pointers, eviction_policy="evict_first")
    else:
        packed = tl.load(pointers, mask=word < strip_words, other=0, eviction_policy="evict_first")

    SCALE_BITS: tl.constexpr = 32 if SCALE == "float32" else 8 if SCALE == "e4m3" or SCALE == "e8m0" else 16
    factors = _to_float(_load_table(scales, strips, start, K, SCALE_BITS, GROUP, BK, EVEN_K), SCALE)
    zero_points = None if zeros is None else _load_table(zeros, strips, start, K, 8, GROUP, BK, EVEN_K) & 0xFF
    if NATIVE:
        pairs = _in_input_order(
            place_pair(packed, 0, CODE, DTYPE),
            place_pair(packed, 1, CODE, DTYPE),
            place_pair(packed, 2, CODE, DTYPE),
            place_pair(packed, 3, CODE, DTYPE),
        )
        tile = scale_pairs(pairs, factors, zero_points, CODE, DTYPE)
    else:
        pairs = _in_input_order(packed, packed >> 4, packed >> 8, packed >> 12)
        codes = tl.join(pairs, pairs >> 16).reshape(pairs.shape[0], BK) & 15
        if CODE == "e2m1":
            values = _to_float(codes, CODE)
        elif zeros is None:
            values = (codes - 8).to(tl.float32)
        else:
            values = (codes - stretch(zero_points, BK)).to(tl.float32)
        tile = (values * stretch(factors, BK)).to(DTYPE)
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
    values = bits.to(tl.float8e4nv, bitcast=True).to(tl.float32) if NATIVE else decode(bits)
    IN_WORDS: tl.constexpr = scales.dtype.element_ty == tl.int32
    if GROUP:
        COVERED: tl.constexpr = 4 * GROUP if IN_WORDS else GROUP  # the inputs that one element of `scales` covers
        tl.static_assert(BK >= COVERED or not IN_WORDS)
        entry = start // COVERED + tl.arange(0, max(BK // COVERED, 1))[None, :]
        places = scales + scale_rows[:, None] * (K // COVERED) + entry
        factors = tl.load(places) if EVEN_K else tl.load(places, mask=entry < K // COVERED, other=0)
        if IN_WORDS:
            halves = tl.join(factors, factors >> 16)
            factors = tl.join(halves, halves >> 8).reshape(rows.shape[0], BK // GROUP)
    else:
        factors = tl.load(scales + scale_rows[:, None])
    if SCALE == "e8m0":
        factors = _to_float(factors.to(tl.int32), SCALE)
    return (values * stretch(factors, BK)).to(DTYPE)


@triton.jit
def expand_tile(
    codes: Value, scales: Value, zeros: Value, expert: Value, tile: Value, start: Value, N: Value, K: Value,
    CODE: tl.constexpr, SCALE: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr, NATIVE: tl.constexpr,
    DTYPE: tl.constexpr, GATED: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, EVEN_K: tl.constexpr,
) -> Value:  # fmt: skip
    """[BN, BK] of the weight, from input `start`. Its row scales and `make_up` are still to be applied."""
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
def make_up(values: Value, CODE: tl.constexpr, NATIVE: tl.constexpr, DTYPE: tl.constexpr) -> Value:
    """Apply the constant factor that `expand_tile` left out, to float32 weights or their sums."""
    if CODE != "e4m3" and NATIVE and tl.bfloat16 == DTYPE:
        values *= BF16_SHORTFALL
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
