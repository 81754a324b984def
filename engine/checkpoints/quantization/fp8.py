"""FP8 weights, with a scale for each block, row or tensor; MXFP8; and FP8 made from 16 bits while loading."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.checkpoints.quantization.codes import Fp8Codes, Part, TensorSource, join, local_groups
from engine.integers import ceil_div

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
E8M0_DTYPES = (torch.float8_e8m0fnu, torch.uint8)
_E4M3_MAX = 448.0


@dataclass(frozen=True)
class Fp8Format:
    """`name` is a tensor's, such as "m.weight". Its shape may have leading axes, as stacked experts do."""

    block_rows: int
    """The rows that share a scale, or 0 for all."""
    group_size: int
    """The columns that share a scale, or 0 for all."""
    scale_suffix: str = "_scale"
    """The writers' usual one. Despite its name, "_scale_inv" multiplies the codes too."""
    power_of_two_scales: bool = False
    weight_only: bool = False

    def describe(self) -> str:
        if self.power_of_two_scales and (self.block_rows, self.group_size) == (1, 32):
            return "MXFP8"
        if self.group_size:
            return f"FP8 in blocks of {self.block_rows} x {self.group_size}"
        return "FP8 by row" if self.block_rows else "FP8 by tensor"

    def tensor_names(self, name: str, source: TensorSource) -> list[str]:
        return [name, self._scale_name(name, source)]

    def read(self, source: TensorSource, name: str, shape: tuple[int, ...], part: Part) -> Fp8Codes:
        *leading, out_features, in_features = shape
        codes = source.stored(name, *shape, part=part, dtypes=[torch.float8_e4m3fn])
        row_blocks = ceil_div(out_features, self.block_rows or out_features)
        column_blocks = ceil_div(in_features, self.group_size or in_features)
        dtypes = E8M0_DTYPES + FLOAT_DTYPES if self.power_of_two_scales else (*FLOAT_DTYPES, torch.float8_e8m0fnu)
        scales = source.table(self._scale_name(name, source), *leading, row_blocks, column_blocks, dtypes=dtypes)
        return self._local(codes, scales.float()[part[:-2]], shape, part)

    def _local(self, codes: Tensor, scales: Tensor, shape: tuple[int, ...], part: Part) -> Fp8Codes:
        *_, out_features, in_features = shape
        *_, rows, columns = part
        block_of_row = torch.arange(out_features, device=scales.device)[rows] // (self.block_rows or out_features)
        scales = local_groups(scales, self.group_size, in_features, columns).index_select(-2, block_of_row)
        return Fp8Codes(codes=codes, scales=scales, weight_only=self.weight_only)

    def _scale_name(self, name: str, source: TensorSource) -> str:
        names = (name + suffix for suffix in (self.scale_suffix, "_scale_inv", "_scale"))
        return next((each for each in names if each in source), name + self.scale_suffix)


@dataclass(frozen=True)
class OnlineFp8Format(Fp8Format):
    """Quantises a 16-bit tensor as it is read. Blocks lie on the whole tensor, so every layout gets equal weights."""

    block_rows: int = 128
    group_size: int = 128

    def tensor_names(self, name: str, source: TensorSource) -> list[str]:
        return [name]

    def read(self, source: TensorSource, name: str, shape: tuple[int, ...], part: Part) -> Fp8Codes:
        if len(shape) == 2:
            return self._quantise(source.stored(name, *shape), shape, part)
        # One expert at a time: a large layer's experts would take tens of GB in float32.
        experts = [
            self._quantise(source.stored(name, *shape, part=(slice(index, index + 1),))[0], shape[1:], part[1:])
            for index in range(shape[0])[part[0]]
        ]
        return cast(Fp8Codes, join(experts, torch.stack))

    def _quantise(self, weight: Tensor, shape: tuple[int, ...], part: Part) -> Fp8Codes:
        out_features, in_features = shape
        weight = pad(weight.float(), (0, -in_features % self.group_size, 0, -out_features % self.block_rows))
        blocks = weight.unflatten(1, (-1, self.group_size)).unflatten(0, (-1, self.block_rows))
        scales = blocks.abs().amax((1, 3), keepdim=True).clamp_(min=1e-30) / _E4M3_MAX
        codes = (blocks / scales).clamp_(-_E4M3_MAX, _E4M3_MAX).view_as(weight)
        local_codes = codes[:out_features, :in_features][part].to(torch.float8_e4m3fn)
        return self._local(local_codes, scales.squeeze((1, 3)), shape, part)
