"""Prepacked weights for matrix products on a CPU.

torch's default `linear` repacks the weight in every call, and with few rows that costs more than the arithmetic. Most
of the remaining time goes into reading the weight, so one that is exact in 16 bits is stored in 16 bits, whatever the
engine's dtype.

torch has no public way to prepack. This is the one module that calls its private `mkldnn` and `quantized` operators,
and pyproject.toml bounds torch's version for that reason.
"""

import logging
import math
import platform
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from engine.kernels import backend

logger = logging.getLogger(__name__)

_TYPICAL_NUM_ROWS = 8  # oneDNN chooses the layout for this batch size
_NATIVE_INSTRUCTIONS = {torch.bfloat16: "avx512_bf16", torch.float16: "avx512_fp16"}


@dataclass(frozen=True)
class Fp16Packed:
    """A weight stored as float16 for FBGEMM, which computes in float32."""

    packed: torch.ScriptObject
    scale: Tensor  # [input size] float32: the true weight is the stored one with each column multiplied by this
    dtype: torch.dtype
    device: torch.device


@dataclass
class Deferred:
    """A float32 weight that can be used before it has been packed."""

    # The weight and any scale that it still lacks. They are one field, so that another thread replaces both at once.
    current: tuple[Tensor | Fp16Packed, Tensor | None]

    def finish(self) -> None:
        weight, scale = self.current
        assert isinstance(weight, Tensor)
        try:
            self.current = (_pack_now(weight, scale), None)
        except Exception:
            logger.exception("a weight of shape %s could not be packed, so its products stay slow", list(weight.shape))


Packed: TypeAlias = Tensor | Fp16Packed | Deferred

_deferred: ContextVar[list[Deferred] | None] = ContextVar("deferred", default=None)


@contextmanager
def deferred_packing() -> Iterator[list[Future[None]]]:
    """Leave the packing of this block's float32 CPU weights to a thread, which starts when the block ends.

    Packing is most of the time that a load takes. Until a weight's turn comes, its products are slower and add in
    another order. Yields the list that will hold the thread's jobs.
    """
    weights: list[Deferred] = []
    jobs: list[Future[None]] = []
    token = _deferred.set(weights)
    try:
        yield jobs
    finally:
        _deferred.reset(token)
    thread = ThreadPoolExecutor(1, thread_name_prefix="pack")
    jobs += [thread.submit(weight.finish) for weight in weights]
    thread.shutdown(wait=False)


def pack(weight: Tensor, scale: Tensor | None = None) -> Packed:
    """`weight * scale` in the form that `product` is fastest with. Only `product` may read the result."""
    waiting = _deferred.get()
    if waiting is None or backend.uses_triton(weight) or weight.dtype != torch.float32:
        return _pack_now(weight, scale)
    waiting.append(Deferred((weight, scale)))
    return waiting[-1]


def _pack_now(weight: Tensor, scale: Tensor | None) -> Tensor | Fp16Packed:
    on_x86 = not backend.uses_triton(weight) and platform.machine() == "x86_64"
    is_native = on_x86 and _cpu_computes_in(weight.dtype)
    if on_x86 and not is_native and (packed := _pack_as_fp16(weight, scale)):
        return packed
    if scale is not None:
        weight = (weight * scale).to(weight.dtype)
    if on_x86 and (is_native or weight.dtype == torch.float32) and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_NUM_ROWS)
    return weight


def _cpu_computes_in(dtype: torch.dtype) -> bool:
    """Whether `dtype` is a 16-bit type for which this CPU has instructions."""
    return dtype in _NATIVE_INSTRUCTIONS and torch.cpu.get_capabilities().get(_NATIVE_INSTRUCTIONS[dtype], False)


def _pack_as_fp16(weight: Tensor, scale: Tensor | None) -> Fp16Packed | None:
    """Return `None` if FBGEMM cannot run here, or if float16 would round the weight."""
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or not torch.cpu.get_capabilities().get("avx2"):
        return None
    # Multiply by a power of two that puts the largest value just under 2**15. Then every bfloat16 value of at least
    # 2**-32 times the largest is exact in float16, and smaller ones are off by at most 2**-39 times the largest.
    largest = max(abs(float(extreme)) for extreme in torch.aminmax(weight))
    _, exponent = math.frexp(largest)
    if abs(exponent) > 32:  # the inputs are divided by the same factor, and could leave float32's range
        return None
    factor = 2.0 ** (15 - exponent)
    scaled = weight.float() * factor
    rounding_error = scaled.half().float().sub_(scaled).abs_().max()
    if not rounding_error <= 2**-25:  # also true of NaN
        return None
    column_scale = torch.ones(weight.shape[1], device=weight.device) if scale is None else scale.float()
    packed = torch.ops.quantized.linear_prepack_fp16(scaled)
    return Fp16Packed(packed, column_scale / factor, weight.dtype, weight.device)


def product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`, whether or not `weight` is packed.

    `x` and the result may be float32, whatever the weight's dtype.
    """
    if isinstance(weight, Deferred):
        weight, scale = weight.current
        x = x if scale is None else x * scale
    if isinstance(weight, Fp16Packed):
        out = torch.ops.quantized.linear_dynamic_fp16(x * weight.scale, weight.packed)
        return out if bias is None else out.add_(bias)
    x = x.to(weight.dtype)
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)
