"""What every kernel shares: the choice between twins, and dependent launch."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch

try:
    import triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:  # Triton is built for Linux alone; elsewhere the kernels are defined and never called.
    triton = SimpleNamespace(jit=lambda function=None, **options: function or (lambda function: function))
    tl = SimpleNamespace(tensor=object, constexpr=lambda value: value)
    TensorDescriptor = None

Value: TypeAlias = tl.tensor
"""A kernel's run-time argument: a pointer or a scalar."""

stand_in: ContextVar[Callable[..., None] | None] = ContextVar("stand_in", default=None)
"""Is given the kernels in place of the device, during a rehearsal."""

P = ParamSpec("P")
R = TypeVar("R")


def uses_triton(tensor: Any) -> bool:
    return tensor.is_cuda


def twins(in_torch: Callable[P, R], in_triton: Callable[P, R]) -> Callable[P, R]:
    """One function that picks a twin by the device of its first argument."""

    @functools.wraps(in_torch)
    def choose(*args: P.args, **kwargs: P.kwargs) -> R:
        return (in_triton if uses_triton(args[0]) else in_torch)(*args, **kwargs)

    return choose


@functools.cache
def is_hopper() -> bool:
    """Whether the GPU is a Hopper or later, with dependent launch and its large shared memory."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] in (9, 10)


@functools.cache
def processor_count() -> int:
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 16


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Launch a kernel so that it may start before the one ahead of it has ended.

    Every program of such a kernel calls `follow` or `wait` before it touches anything but weights, even a program
    with no work: the kernel after it relies on that to know that all earlier kernels are done.
    """
    run = functools.partial(instead, kernel) if (instead := stand_in.get()) else kernel[grid]
    run(*args, PDL=is_hopper(), launch_pdl=is_hopper(), enable_fp_fusion=True, **options)


@triton.jit
def wait(PDL: tl.constexpr) -> None:
    """Wait for the kernel ahead, then let the next one start."""
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def follow(PDL: tl.constexpr) -> None:
    """As `wait`, for short kernels: the next matrix product starts fetching its weights straight away."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch_rows(rows: Value, count: Value) -> None:
    """Pull the first `count` 16-bit elements of each of [n, 1] rows into L2.

    Weights do not depend on the kernel ahead, so memory can stay busy while that one drains.
    """
    for start in range(0, count, 512):
        lines = rows + tl.minimum(start + tl.arange(0, 8) * 64, count - 1)[None, :]
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], dtype=tl.int32, is_pure=False, pack=1
        )


@triton.jit
def await_product(total: Value, HOPPER: tl.constexpr) -> Value:
    """A use that the compiler cannot remove, which makes it finish the product here.

    Triton gives a tile with a second reader one buffer too few, and so would refill it while Hopper's asynchronous
    product is still reading it.
    """
    if HOPPER:
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], dtype=tl.float32, is_pure=False, pack=1)
    return total
