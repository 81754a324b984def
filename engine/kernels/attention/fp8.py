"""Reading tiles of an FP8 KV cache. They are expanded to float16, which holds every E4M3 value, or to float32.

With `NATIVE`, the GPU converts two codes to float16 in one instruction.
"""

from engine.kernels.backend import Value, tl, triton
from engine.kernels.e4m3 import decode

# The register $1 holds two tokens' codes for two dimensions. $0 gets both tokens' values for one of them.
_PICK_PTX = """{
    .reg .b32 sorted;
    .reg .b16 even, odd;
    prmt.b32 sorted, $1, 0, 0x3120;
    mov.b32 {even, odd}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, WHICH;
}"""
_EVEN_PTX = tl.constexpr(_PICK_PTX.replace("WHICH", "even"))
_ODD_PTX = tl.constexpr(_PICK_PTX.replace("WHICH", "odd"))


@triton.jit
def expand_codes(codes: Value, DTYPE: tl.constexpr, NATIVE: tl.constexpr) -> Value:
    return codes.to(tl.float8e4nv, bitcast=True).to(DTYPE) if NATIVE else decode(codes).to(DTYPE)


@triton.jit
def load_value_pairs(
    starts: Value, in_range: Value, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, DTYPE: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tuple[Value, Value]:  # fmt: skip
    """The even and the odd dimensions, each [tokens, BLOCK_D / 2], of the values behind `starts` [tokens, 1].

    The tensor cores need values transposed, which shared memory does for 16-bit elements but not for bytes. So
    neighbouring dimensions travel as one element, and are taken apart in registers.
    """
    pair = tl.arange(0, BLOCK_D // 2)[None, :]
    ALIGNMENT: tl.constexpr = min(HEAD_DIM & -HEAD_DIM, 16)
    pointers = tl.multiple_of(starts.to(tl.pointer_type(tl.int16)), [ALIGNMENT, ALIGNMENT]) + pair
    pairs = tl.load(pointers, mask=in_range[:, None] & (pair < HEAD_DIM // 2), other=0)
    if NATIVE:
        even = tl.inline_asm_elementwise(_EVEN_PTX, "=r,r", [pairs], dtype=tl.float16, is_pure=True, pack=2)
        odd = tl.inline_asm_elementwise(_ODD_PTX, "=r,r", [pairs], dtype=tl.float16, is_pure=True, pack=2)
    else:
        even = decode(pairs).to(DTYPE)
        odd = decode(pairs >> 8).to(DTYPE)
    return even, odd
