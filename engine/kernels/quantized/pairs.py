"""Expanding 4-bit codes two at a time, with a GPU's packed 16-bit arithmetic.

With few rows a 4-bit product is bound by this work as much as by memory, so every instruction counts. A code's bits are
masked into place in a float, and one or two multiply-adds make that the scaled weight, rounded once. Here an int32
tensor holds a pair of 16-bit floats in each element.

In bfloat16 a placed code is a subnormal number: an integer code times 2**-133, or an E2M1 value times 2**-126. The
scale cannot undo all of that without overflowing, so the weights come out 2**32 times too small, and their sums are
corrected afterwards. float16 has too little range for this, and takes one more multiply-add.
"""

from engine.kernels.backend import Value, tl, triton

BF16_SHORTFALL = tl.constexpr(2.0**32)

_BOTH_HALVES = tl.constexpr(0x00010001)
_SIGNS = tl.constexpr(-0x7FFF8000)  # 0x80008000
_FP16_1024 = tl.constexpr(0x64006400)  # its last bit is worth 1


@triton.jit
def stretch(table: Value, WIDTH: tl.constexpr) -> Value:
    """Repeat each column of [rows, groups], to make [rows, WIDTH]."""
    ROWS: tl.constexpr = table.shape[0]
    GROUPS: tl.constexpr = table.shape[1]
    return table[:, :, None].broadcast_to(ROWS, GROUPS, WIDTH // GROUPS).reshape(ROWS, WIDTH)


@triton.jit
def place_pair(words: Value, PAIR: tl.constexpr, CODE: tl.constexpr, DTYPE: tl.constexpr) -> Value:
    """One of each word's four pairs of codes, as the floats that `scale_pairs` takes."""
    if tl.bfloat16 == DTYPE:
        # An odd pair is masked where it lies, four bits up, which saves its shift.
        OFFSET: tl.constexpr = PAIR % 2 * 4
        bits = (words >> (PAIR // 2 * 8)) & (0x000F000F << OFFSET)
        if CODE == "e2m1":
            # One multiplication copies the code to the sign's place and to the exponent's.
            bits = (bits * (0x1040 >> OFFSET)) & (_SIGNS + 0x01C001C0)
    elif CODE == "e2m1":
        codes = words >> (PAIR * 4)
        bits = ((codes & 0x00080008) << 12) | ((codes & 0x00070007) << 9)
    else:
        # (codes & mask) | 1024 in one instruction
        bits = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, 0x000f000f, $2, 0xea;", "=r,r,r",
            [words >> (PAIR * 4), tl.full(words.shape, _FP16_1024, tl.int32)], dtype=tl.int32, is_pure=True, pack=1,
        )  # fmt: skip
    return bits


@triton.jit
def scale_pairs(pairs: Value, scales: Value, zeros: Value, CODE: tl.constexpr, DTYPE: tl.constexpr) -> Value:
    """[rows, 2 * width] weights from placed `pairs` [rows, width], float32 `scales` and int32 `zeros`."""
    WIDTH: tl.constexpr = pairs.shape[1]
    minus_zero = tl.full(pairs.shape, _SIGNS, tl.int32)  # adding it leaves a product as it is
    if tl.float16 == DTYPE:
        if CODE == "e2m1":
            values = _fma(pairs, tl.full(pairs.shape, 0x74007400, tl.int32), minus_zero, DTYPE)  # times 2**14
        else:
            if zeros is None:
                offsets = tl.full(pairs.shape, _SIGNS + _FP16_1024 + 8 * _BOTH_HALVES, tl.int32)
            else:
                offsets = stretch(zeros * _BOTH_HALVES + (_SIGNS + _FP16_1024), WIDTH)
            values = _fma(pairs, tl.full(pairs.shape, 0x3C003C00, tl.int32), offsets, DTYPE)  # times 1
        weights = _fma(values, stretch(_twice(scales, DTYPE), WIDTH), minus_zero, DTYPE)
    elif CODE == "e2m1":
        factors = _twice(scales * (2.0**126 / BF16_SHORTFALL), DTYPE)
        weights = _fma(pairs, stretch(factors, WIDTH), minus_zero, DTYPE)
    else:
        even_factors = _twice(scales * (2.0**133 / BF16_SHORTFALL), DTYPE)
        odd_factors = _twice(scales * (2.0**129 / BF16_SHORTFALL), DTYPE)
        factors = _by_pair(even_factors, odd_factors, WIDTH)
        if zeros is None:
            # Eight times a scale is exact, so the same instruction can subtract it.
            weights = _fma(pairs, factors, stretch(_twice(scales * (-8 / BF16_SHORTFALL), DTYPE), WIDTH), DTYPE)
        else:
            offsets = _by_pair(zeros * _BOTH_HALVES + _SIGNS, zeros * (16 * _BOTH_HALVES) + _SIGNS, WIDTH)
            values = _fma(pairs, tl.full(pairs.shape, 0x3F803F80, tl.int32), offsets, DTYPE)  # times 1
            weights = _fma(values, factors, minus_zero, DTYPE)
    low, high = tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [weights], dtype=(tl.int16, tl.int16), is_pure=True, pack=1
    )
    return tl.join(low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)).reshape(pairs.shape[0], 2 * WIDTH)


@triton.jit
def _by_pair(even: Value, odd: Value, WIDTH: tl.constexpr) -> Value:
    """Stretch two tables to WIDTH, taking turns. Four lanes in a row hold the same pair of their words."""
    alternating = tl.join(stretch(even, WIDTH // 8), stretch(odd, WIDTH // 8)).reshape(even.shape[0], WIDTH // 4)
    return stretch(alternating, WIDTH)


@triton.jit
def _twice(value: Value, DTYPE: tl.constexpr) -> Value:
    """A pair that has float32 `value` in both halves."""
    PTX: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $1;" if tl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32 $0, $1, $1;"
    return tl.inline_asm_elementwise(PTX, "=r,f", [value], dtype=tl.int32, is_pure=True, pack=1)


@triton.jit
def _fma(a: Value, b: Value, c: Value, DTYPE: tl.constexpr) -> Value:
    PTX: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if tl.bfloat16 == DTYPE else "fma.rn.f16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r", [a, b, c], dtype=tl.int32, is_pure=True, pack=1)
