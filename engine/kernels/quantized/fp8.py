"""FP8 weights: E4M3 codes, with a scale for each block of rows and inputs."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.integers import ceil_div
from engine.kernels.e4m3 import has_fp8_arithmetic

ACTIVATION_GROUP = 128
"""Inputs that share a scale when activations are quantised."""

_BLOCK_ROWS = (128, 64, 32, 16)


@dataclass(frozen=True)
class Fp8Weight:
    """Made by `pack_fp8`. For experts, both tensors have a leading axis."""

    codes: Tensor  # [outputs, inputs] E4M3
    scales: Tensor  # [ceil(outputs / block_rows), inputs / group_size], float32 or E8M0
    block_rows: int
    fp8_activations: bool
    """Whether 16-bit activations are quantised too. If so they are at every row count, so that a token's result does
    not depend on the batch or the draft length."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    @property
    def group_size(self) -> int:
        return self.codes.shape[-1] // self.scales.shape[-1]

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def expert(self, index: int) -> "Fp8Weight":
        return replace(self, codes=self.codes[index], scales=self.scales[index])

    def row_group_scales(self) -> Tensor:
        """[outputs, inputs / group_size] in float32, as `pack_fp8` was given them."""
        return self.scales.float().repeat_interleave(self.block_rows, dim=-2)[..., : self.shape[-2], :]

    def dequantize(self) -> Tensor:
        """The weight in float32."""
        groups = self.codes.float().unflatten(-1, (-1, self.group_size))
        return groups.mul_(self.row_group_scales()[..., None]).flatten(-2)


def pack_fp8(codes: Tensor, scales: Tensor, weight_only: bool = False) -> Fp8Weight:
    """Pack E4M3 `codes` [outputs, inputs] and `scales` [outputs, inputs / group size], on the device that holds them.

    Experts add a leading axis. Scales that repeat over a block of rows are stored once, and MXFP8's powers of two are
    stored as bytes. Unless `weight_only`, activations are quantised where the GPU has FP8 arithmetic and the group size
    is a multiple of 128.
    """
    if codes.dtype != torch.float8_e4m3fn:
        raise ValueError(f"FP8 codes must be float8_e4m3fn, not {codes.dtype}")
    if scales.shape[:-1] != codes.shape[:-1] or codes.shape[-1] % scales.shape[-1]:
        raise ValueError(
            f"FP8 codes of shape {tuple(codes.shape)} need a scale for each row and each group of inputs, "
            f"not scales of shape {tuple(scales.shape)}"
        )
    group_size = codes.shape[-1] // scales.shape[-1]
    scales = scales.float()
    block_rows = next((rows for rows in _BLOCK_ROWS if _repeats(scales, rows)), 1)
    scales = scales[..., ::block_rows, :].clone(memory_format=torch.contiguous_format)
    if _could_be_bytes(group_size, block_rows):
        exponents = scales.to(torch.float8_e8m0fnu)
        if torch.equal(exponents.float(), scales):
            scales = exponents
    fp8_activations = not weight_only and group_size % ACTIVATION_GROUP == 0 and has_fp8_arithmetic()
    return Fp8Weight(codes.contiguous(), scales, block_rows, fp8_activations)


def fp8_bytes(shape: tuple[int, ...], group_size: int, block_rows: int = 1, power_of_two_scales: bool = False) -> int:
    """The size of a packed weight of `shape` whose scales repeat over `block_rows` rows."""
    *experts, outputs, inputs = shape
    block_rows = next((rows for rows in _BLOCK_ROWS if block_rows % rows == 0 or block_rows >= outputs), 1)
    scale_bytes = 1 if power_of_two_scales and _could_be_bytes(group_size, block_rows) else 4
    scale_count = ceil_div(outputs, block_rows) * (inputs // group_size)
    return math.prod(experts) * (outputs * inputs + scale_count * scale_bytes)


def _repeats(scales: Tensor, block_rows: int) -> bool:
    block_starts = torch.arange(scales.shape[-2], device=scales.device) // block_rows * block_rows
    return torch.equal(scales, scales.index_select(-2, block_starts))


def _could_be_bytes(group_size: int, block_rows: int) -> bool:
    """Whether float32 scales would take enough room to matter."""
    return block_rows == 1 and group_size < ACTIVATION_GROUP
