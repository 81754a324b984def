"""The two forms that every format is read into: FP8 codes and 4-bit codes, each with scales for every row.

With a scale for each row, slicing, fusing and reordering rows are exact, whatever blocks the checkpoint had.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

import torch
from torch import Tensor

Part = tuple[slice, ...]
"""A slice for each of a tensor's leading axes."""
ALL = slice(None)

_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LOOKUP_ROWS = 4096


class TensorSource(Protocol):
    """The part of `Weights` that a format reads through."""

    def __contains__(self, name: str) -> bool: ...

    def stored(self, name: str, *shape: int, part: Part = (), dtypes: Sequence[torch.dtype] = ()) -> Tensor: ...

    def table(self, name: str, *shape: int, dtypes: Sequence[torch.dtype]) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class _Codes:
    codes: Tensor  # [..., outputs, inputs]
    scales: Tensor  # [..., outputs, inputs / group size]

    @property
    def layout(self) -> tuple[Any, ...]:
        """Weights of equal layout can be fused."""
        values = [getattr(self, field.name) for field in fields(self)]
        described = [value.dtype if isinstance(value, Tensor) else value for value in values]
        return type(self), self.scales.shape[-1], *described

    def _scaled(self, values: Tensor, scales: Tensor) -> Tensor:
        return values.unflatten(-1, (scales.shape[-1], -1)).mul_(scales[..., None]).flatten(-2)


@dataclass(frozen=True, kw_only=True)
class Fp8Codes(_Codes):
    weight_only: bool = False
    """Whether the checkpoint asks for 16-bit activations."""

    def expand(self) -> Tensor:
        """The weight in float32."""
        return self._scaled(self.codes.float(), self.scales)


@dataclass(frozen=True, kw_only=True)
class FourBitCodes(_Codes):
    """`codes` is uint8, one to a byte: integers less their zero point (8 if there is none), or E2M1 floats."""

    zeros: Tensor | None = None  # uint8, shaped like `scales`
    e2m1: bool = False
    tensor_scales: Tensor | None = None  # [..., outputs, 1] float32: NVFP4's second scale
    divides: bool = False
    """Whether `tensor_scales` divides the group scales, rather than multiplying them."""

    def expand(self) -> Tensor:
        """The weight in float32."""
        if self.e2m1:
            table = torch.tensor([*_E2M1_VALUES, *(-value for value in _E2M1_VALUES)], device=self.codes.device)
            values = self.codes.new_empty(self.codes.shape, dtype=torch.float32)
            # In pieces, since an index is 8 times the size of its code: 10 GB for a large LM head.
            for piece, codes in zip(values.split(_LOOKUP_ROWS), self.codes.split(_LOOKUP_ROWS), strict=True):
                piece.copy_(table[codes.long()])
        elif self.zeros is None:
            values = self.codes.float().sub_(8)
        else:
            values = (
                self.codes.float().unflatten(-1, (self.zeros.shape[-1], -1)).sub_(self.zeros[..., None]).flatten(-2)
            )
        scales = self.scales.float()
        if self.tensor_scales is not None:
            scales = scales / self.tensor_scales if self.divides else scales * self.tensor_scales
        return self._scaled(values, scales)


Codes = Fp8Codes | FourBitCodes


def join(parts: Sequence[Codes], operation: Callable[[list[Tensor]], Tensor]) -> Codes:
    """Apply `operation` to each of the parts' tensors. It sees bytes, since torch does little with 8-bit floats."""
    joined: dict[str, Any] = {}
    for field in fields(parts[0]):
        tensors = [getattr(part, field.name) for part in parts]
        if isinstance(tensors[0], Tensor):
            joined[field.name] = operation([_bytes(tensor) for tensor in tensors]).view(tensors[0].dtype)
    return replace(parts[0], **joined)


def local_group_size(group_size: int, in_features: int, columns: slice) -> int:
    """The largest group that neither a rank's `columns` nor a partial last group cuts. 0 means a whole row."""
    local = range(in_features)[columns]
    if not 0 < group_size < in_features:
        return len(local)
    return math.gcd(group_size, local.start, len(local))


def local_groups(table: Tensor, group_size: int, in_features: int, columns: slice) -> Tensor:
    """From an entry for each of the checkpoint's groups, to one for each group of `local_group_size` in `columns`."""
    starts = torch.arange(in_features, device=table.device)[columns][
        :: local_group_size(group_size, in_features, columns)
    ]
    return _bytes(table).index_select(-1, starts // (group_size or in_features)).view(table.dtype)


def unpack_nibbles(packed: Tensor) -> Tensor:
    """uint8, with the last axis 2 times longer for bytes and 8 times for int32. The lowest nibble comes first."""
    raw = packed.contiguous().view(torch.uint8)
    return torch.stack([raw & 15, raw >> 4], dim=-1).flatten(-2)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
