"""4-bit weights: integers as AWQ, GPTQ and compressed-tensors pack them, and NVFP4 and MXFP4."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from engine.checkpoints.quantization.codes import FourBitCodes, Part, TensorSource, local_groups, unpack_nibbles
from engine.checkpoints.quantization.fp8 import E8M0_DTYPES
from engine.errors import ConfigError
from engine.integers import ceil_div

_SCALE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_INT32 = (torch.int32,)
_AWQ_NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


@dataclass(frozen=True)
class Int4Format:
    """`name` is that of the tensor that a 16-bit checkpoint would have, such as "m.weight"."""

    packing: Literal["awq", "gptq", "gptq_v2", "compressed-tensors"]
    group_size: int
    """0 is a whole row."""
    symmetric: bool

    def describe(self) -> str:
        return f"INT4 in groups of {self.group_size}" if self.group_size else "INT4 by row"

    def tensor_names(self, name: str, source: TensorSource) -> list[str]:
        module = name.removesuffix(".weight")
        if self.packing == "compressed-tensors":
            needed = ["weight_packed", "weight_scale"]
            optional = ["weight_shape", "weight_zero_point", "weight_g_idx"]
        else:
            needed = ["qweight", "scales"]
            optional = ["qzeros", "g_idx"]
        return [f"{module}.{each}" for each in needed + optional if each in needed or f"{module}.{each}" in source]

    def read(self, source: TensorSource, name: str, shape: tuple[int, ...], part: Part) -> FourBitCodes:
        module = name.removesuffix(".weight")
        out_features, in_features = _matrix_shape(name, shape)
        rows, columns = part
        num_groups = ceil_div(in_features, self.group_size or in_features)
        self._check_group_order(source, module, in_features)
        read = self._read_row_major if self.packing == "compressed-tensors" else self._read_column_major
        codes, scales, zeros = read(source, module, out_features, in_features, num_groups)

        def local(table: Tensor) -> Tensor:
            return local_groups(table[:out_features][rows], self.group_size, in_features, columns)

        codes = codes[:out_features, :in_features][rows, columns].contiguous()
        return FourBitCodes(codes=codes, scales=local(scales), zeros=None if zeros is None else local(zeros))

    def _read_row_major(
        self, source: TensorSource, module: str, out_features: int, in_features: int, num_groups: int
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        packed = source.stored(f"{module}.weight_packed", out_features, ceil_div(in_features, 8), dtypes=_INT32)
        scales = source.table(f"{module}.weight_scale", out_features, num_groups, dtypes=_SCALE_DTYPES)
        if self.symmetric:
            return unpack_nibbles(packed), scales, None
        zeros = source.stored(f"{module}.weight_zero_point", ceil_div(out_features, 8), num_groups, dtypes=_INT32)
        return unpack_nibbles(packed), scales, unpack_nibbles(zeros.T).T

    def _read_column_major(
        self, source: TensorSource, module: str, out_features: int, in_features: int, num_groups: int
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """AWQ packs its codes along the outputs, and GPTQ along the inputs. Both pack zero points along the outputs."""
        scales = source.table(f"{module}.scales", num_groups, out_features, dtypes=_SCALE_DTYPES).T
        output_words = ceil_div(out_features, 8)
        if self.packing == "awq":
            codes = _unpack_awq(source.stored(f"{module}.qweight", in_features, output_words, dtypes=_INT32)).T
        else:
            packed = source.stored(f"{module}.qweight", ceil_div(in_features, 8), out_features, dtypes=_INT32)
            codes = unpack_nibbles(packed.T)
        if self.symmetric:  # some files are mislabelled as to how they store zero points, and these are all 8
            return codes, scales, None
        packed = source.stored(f"{module}.qzeros", num_groups, output_words, dtypes=_INT32)
        if self.packing == "awq":
            return codes, scales, _unpack_awq(packed).T
        if self.packing == "gptq":
            # The first GPTQ format stores each zero point less 1. Writers subtract from the whole word.
            packed = packed + 0x11111111
        return codes, scales, unpack_nibbles(packed).T

    def _check_group_order(self, source: TensorSource, module: str, in_features: int) -> None:
        for name in (f"{module}.g_idx", f"{module}.weight_g_idx"):
            if name in source:
                groups = source.stored(name, in_features)
                in_order = torch.arange(in_features, device=groups.device) // (self.group_size or in_features)
                if not torch.equal(groups.long(), in_order):
                    raise ConfigError(f"the tensor {name} reorders the inputs (desc_act), which is not supported")


@dataclass(frozen=True)
class Fp4Format:
    """E2M1 codes, two to a byte. NVFP4 has an E4M3 scale for 16 inputs and one for the tensor; MXFP4, E8M0 for 32."""

    packing: Literal["modelopt", "compressed-tensors", "mx"]

    @property
    def group_size(self) -> int:
        return 32 if self.packing == "mx" else 16

    def describe(self) -> str:
        return "MXFP4" if self.packing == "mx" else "NVFP4"

    def tensor_names(self, name: str, source: TensorSource) -> list[str]:
        suffixes = {
            "modelopt": ("", "_scale", "_scale_2"),
            "compressed-tensors": ("_packed", "_scale", "_global_scale"),
            "mx": ("_packed", "_scale"),
        }
        return [name + suffix for suffix in suffixes[self.packing]]

    def read(self, source: TensorSource, name: str, shape: tuple[int, ...], part: Part) -> FourBitCodes:
        out_features, in_features = _matrix_shape(name, shape)
        rows, columns = part
        codes_name, scales_name, *tensor_scale_name = self.tensor_names(name, source)
        packed = source.stored(codes_name, out_features, ceil_div(in_features, 2), part=(rows,), dtypes=[torch.uint8])
        codes = unpack_nibbles(packed)[:, :in_features][:, columns].contiguous()
        dtypes = E8M0_DTYPES if self.packing == "mx" else (torch.float8_e4m3fn,)
        scales = source.table(scales_name, out_features, ceil_div(in_features, self.group_size), dtypes=dtypes)
        scales = local_groups(scales[rows], self.group_size, in_features, columns)
        if not tensor_scale_name:
            return FourBitCodes(codes=codes, scales=scales, e2m1=True)
        tensor_scale = source.table(tensor_scale_name[0], 1, 1, dtypes=(torch.float32, *_SCALE_DTYPES)).float()
        divides = self.packing == "compressed-tensors"
        if divides and not tensor_scale.all():
            raise ConfigError(f"the tensor {tensor_scale_name[0]} is 0, so the checkpoint is damaged")
        tensor_scales = tensor_scale.expand(len(codes), 1)
        return FourBitCodes(codes=codes, scales=scales, e2m1=True, tensor_scales=tensor_scales, divides=divides)


@dataclass(frozen=True)
class StackedMxfp4Format:
    """MXFP4 as gpt-oss stores a projection of all its experts: [experts, outputs, groups, 16 bytes], and the scales."""

    group_size: int = 32

    def describe(self) -> str:
        return "MXFP4"

    def tensor_names(self, name: str, source: TensorSource) -> list[str]:
        return [f"{name}_blocks", f"{name}_scales"]

    def read(self, source: TensorSource, name: str, shape: tuple[int, ...], part: Part) -> FourBitCodes:
        *leading, in_features = shape
        columns = part[-1]
        num_groups = ceil_div(in_features, self.group_size)
        blocks_name, scales_name = self.tensor_names(name, source)
        blocks_shape = (*leading, num_groups, self.group_size // 2)
        blocks = source.stored(blocks_name, *blocks_shape, part=part[:-1], dtypes=[torch.uint8])
        codes = unpack_nibbles(blocks.flatten(-2))[..., :in_features][..., columns].contiguous()
        scales = source.table(scales_name, *leading, num_groups, dtypes=E8M0_DTYPES)[part[:-1]]
        return FourBitCodes(codes=codes, scales=local_groups(scales, self.group_size, in_features, columns), e2m1=True)


def _unpack_awq(packed: Tensor) -> Tensor:
    return unpack_nibbles(packed).unflatten(-1, (-1, 8))[..., _AWQ_NIBBLE_OF_OUTPUT].flatten(-2)


def _matrix_shape(name: str, shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) != 2:
        raise ConfigError(f"the tensor {name} is in 4 bits but is not a matrix; experts must be stored one by one")
    return shape[0], shape[1]
