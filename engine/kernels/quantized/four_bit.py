"""4-bit weights: integer or E2M1 codes, with a scale for each group of a row's inputs.

Codes are stored in the order in which the tensor cores take them, so that a thread expands its own 16 bytes and
exchanges nothing with its neighbours. Rows are padded to strips of 16, and inputs to fragments of 64. In a fragment,

    row   = 8 * half + lane_row                          half < 2, lane_row < 8
    input = 32 * word + 8 * pair + 2 * lane_column + odd   word < 2, pair < 4, lane_column < 4, odd < 2

The int32 words are ordered by (lane_row, lane_column, word, half), and a word's nibbles by (odd, pair). One shift and
one mask then put two neighbouring inputs into the halves of a register. Scales and zero points are ordered by
(strip, group, lane_row, half).
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.integers import ceil_div

STRIP_ROWS = 16
FRAGMENT_INPUTS = 64
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e8m0fnu)

_SYMMETRIC_ZERO = 8


@dataclass(frozen=True)
class FourBitWeight:
    """Made by `pack_four_bit`. For experts, `shape` and every tensor have a leading axis."""

    shape: tuple[int, ...]  # (outputs, inputs), without padding
    words: Tensor  # [strips, fragments * 128] int32
    scales: Tensor  # [strips, groups * 16], in one of `SCALE_DTYPES`
    zeros: Tensor | None  # [strips, groups * 16] uint8
    row_scales: Tensor | None  # [outputs] float32
    e2m1: bool

    @property
    def group_size(self) -> int:
        return self.shape[-1] * STRIP_ROWS // self.scales.shape[-1]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.words, self.scales, self.zeros, self.row_scales) if each is not None)

    def expert(self, index: int) -> "FourBitWeight":
        return replace(
            self,
            shape=self.shape[1:],
            words=self.words[index],
            scales=self.scales[index],
            zeros=None if self.zeros is None else self.zeros[index],
            row_scales=None if self.row_scales is None else self.row_scales[index],
        )

    def dequantize(self) -> Tensor:
        """The weight in float32."""
        codes = _unpack_codes(self.words, self.shape).unflatten(-1, (-1, self.group_size))
        if self.e2m1:
            values = _e2m1_values(codes)
        elif self.zeros is None:
            values = codes.float().sub_(_SYMMETRIC_ZERO)
        else:
            values = codes.float().sub_(_unpack_table(self.zeros, self.shape)[..., None])
        scales = _unpack_table(self.scales.float(), self.shape)
        if self.row_scales is not None:
            # NVFP4's writers multiply the two scales first, and the order shows in the last bit.
            scales = scales * self.row_scales[..., None]
        return values.mul_(scales[..., None]).flatten(-2)


def pack_four_bit(
    codes: Tensor, scales: Tensor, zeros: Tensor | None = None, e2m1: bool = False, row_scales: Tensor | None = None
) -> FourBitWeight:
    """Pack a weight on the device that holds it. Experts add a leading axis to every tensor.

    `codes` is uint8 [outputs, inputs], from 0 to 15. `scales` is [outputs, inputs / group size] in one of
    `SCALE_DTYPES`; view E8M0 bytes as `float8_e8m0fnu`. An integer code stands for (code - zero) * scale, where `zeros`
    is shaped like `scales` and is 8 if absent. With `e2m1`, a code is a float. `row_scales` [outputs] is a further
    factor, such as NVFP4's tensor scale.
    """
    if codes.dtype != torch.uint8:
        raise ValueError(f"4-bit codes must be uint8, one to a byte, not {codes.dtype}")
    if scales.dtype not in SCALE_DTYPES:
        raise ValueError(f"4-bit scales must be one of {', '.join(map(str, SCALE_DTYPES))}, not {scales.dtype}")
    if scales.shape[:-1] != codes.shape[:-1] or codes.shape[-1] % scales.shape[-1]:
        raise ValueError(
            f"4-bit codes of shape {tuple(codes.shape)} need a scale for each row and each group of inputs, "
            f"not scales of shape {tuple(scales.shape)}"
        )
    if zeros is not None and (e2m1 or zeros.shape != scales.shape):
        raise ValueError("zero points go with integer codes only, and need the shape of the scales")
    if row_scales is not None and row_scales.shape != codes.shape[:-1]:
        raise ValueError(f"row scales must have shape {tuple(codes.shape[:-1])}, not {tuple(row_scales.shape)}")
    return FourBitWeight(
        shape=tuple(codes.shape),
        words=_pack_codes(codes),
        scales=_pack_table(scales),
        zeros=None if zeros is None else _pack_table(zeros.to(torch.uint8)),
        row_scales=None if row_scales is None else row_scales.float().contiguous(),
        e2m1=e2m1,
    )


def four_bit_bytes(
    shape: tuple[int, ...], group_size: int, scale_dtype: torch.dtype, zeros: bool = False, row_scales: bool = False
) -> int:
    """The size of a packed weight of `shape`."""
    *experts, outputs, inputs = shape
    padded_outputs = ceil_div(outputs, STRIP_ROWS) * STRIP_ROWS
    code_bytes = ceil_div(inputs, FRAGMENT_INPUTS) * FRAGMENT_INPUTS // 2
    table_bytes = inputs // group_size * (scale_dtype.itemsize + zeros)
    return math.prod(experts) * (padded_outputs * (code_bytes + table_bytes) + 4 * outputs * row_scales)


def _pack_codes(codes: Tensor) -> Tensor:
    *experts, outputs, inputs = codes.shape
    codes = pad(codes, (0, -inputs % FRAGMENT_INPUTS, 0, -outputs % STRIP_ROWS))
    fragments = codes.shape[-1] // FRAGMENT_INPUTS
    # [strip, half, lane_row, fragment, word, pair, lane_column, odd]
    nibbles = codes.reshape(-1, 2, 8, fragments, 2, 4, 4, 2)
    # [strip, fragment, lane_row, lane_column, word, half, odd, pair]
    nibbles = nibbles.permute(0, 3, 2, 6, 4, 1, 7, 5)
    packed = nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)
    return packed.reshape(*experts, -1, fragments * 512).view(torch.int32)


def _unpack_codes(words: Tensor, shape: tuple[int, ...]) -> Tensor:
    *experts, outputs, inputs = shape
    fragments = ceil_div(inputs, FRAGMENT_INPUTS)
    packed = words.view(torch.uint8)
    nibbles = torch.stack((packed & 15, packed >> 4), dim=-1).view(-1, fragments, 8, 4, 2, 2, 2, 4)
    codes = nibbles.permute(0, 5, 2, 1, 4, 7, 3, 6).reshape(*experts, -1, fragments * FRAGMENT_INPUTS)
    return codes[..., :outputs, :inputs]


def _pack_table(table: Tensor) -> Tensor:
    """[outputs, groups] to [strips, groups * 16]. It moves bytes, since torch has few operations on 8-bit floats."""
    *experts, outputs, groups = table.shape
    raw = table.flatten().contiguous().view(torch.uint8).view(-1, outputs, groups * table.itemsize)
    raw = pad(raw, (0, 0, 0, -outputs % STRIP_ROWS)).view(-1, 2, 8, groups, table.itemsize)
    return raw.permute(0, 3, 2, 1, 4).reshape(*experts, -1, groups * STRIP_ROWS * table.itemsize).view(table.dtype)


def _unpack_table(table: Tensor, shape: tuple[int, ...]) -> Tensor:
    *experts, outputs, _ = shape
    groups = table.shape[-1] // STRIP_ROWS
    return table.view(-1, groups, 8, 2).permute(0, 3, 2, 1).reshape(*experts, -1, groups)[..., :outputs, :]


def _e2m1_values(codes: Tensor) -> Tensor:
    """In a float16's sign, two lowest exponent bits and highest mantissa bit, E2M1 reads as its value / 2**14."""
    codes = codes.to(torch.int16)
    bits = ((codes & 8) << 12) | ((codes & 7) << 9)
    return bits.view(torch.float16).float().mul_(2.0**14)
