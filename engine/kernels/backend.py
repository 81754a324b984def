"""What every kernel shares: the choice between its torch and Triton versions, and how it is launched."""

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

launch_hook: ContextVar[Callable[..., None] | None] = ContextVar("launch_hook", default=None)
"""While it is set, `launch` passes each kernel and its arguments to it, and runs nothing. `precompile` sets it."""

P = ParamSpec("P")
R = TypeVar("R")


def uses_triton(tensor: Any) -> bool:
    return tensor.is_cuda


def twins(in_torch: Callable[P, R], in_triton: Callable[P, R]) -> Callable[P, R]:
    """Return a function that calls `in_triton` if its first argument is on a GPU, and `in_torch` if not."""

    @functools.wraps(in_torch)
    def choose(*args: P.args, **kwargs: P.kwargs) -> R:
        return (in_triton if uses_triton(args[0]) else in_torch)(*args, **kwargs)

    return choose


@functools.cache
def is_hopper() -> bool:
    """Whether the GPU is of compute capability 9 or 10, with programmatic dependent launch and large shared memory."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] in (9, 10)


@functools.cache
def has_wgmma() -> bool:
    """Whether the GPU has the warpgroup matrix instructions, which only compute capability 9 has."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9


@functools.cache
def processor_count() -> int:
    """The GPU's number of streaming multiprocessors. Without a GPU, a small number for Triton's interpreter."""
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 16


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Launch a kernel with programmatic dependent launch (PDL), so that it may start before the previous one has ended.

    Every program of the kernel must call `follow` or `wait` before it touches anything but weights. That includes
    programs with no work, because the next kernel takes the end of this one to mean that all earlier ones have ended.
    """
    hook = launch_hook.get()
    run = kernel[grid] if hook is None else functools.partial(hook, kernel)
    run(*args, PDL=is_hopper(), launch_pdl=is_hopper(), enable_fp_fusion=True, **options)


@triton.jit
def wait(PDL: tl.constexpr) -> None:
    """Wait for the previous kernel to end, then let the next one start."""
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def follow(PDL: tl.constexpr) -> None:
    """Let the next kernel start, then wait for the previous one.

    Short kernels use this order, so that the next GEMM can start to prefetch its weights at once.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch_rows(rows: Value, count: Value) -> None:
    """Prefetch the first `count` 16-bit elements of each row into L2. `rows` is [n, 1] pointers.

    Weights do not depend on the previous kernel, so they can be read while it is still finishing.
    """
    for start in range(0, count, 512):
        lines = rows + tl.minimum(start + tl.arange(0, 8) * 64, count - 1)[None, :]
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], dtype=tl.int32, is_pure=False, pack=1
        )


@triton.jit
def await_product(total: Value, HOPPER: tl.constexpr) -> Value:
    """Make the compiler wait here for an asynchronous `tl.dot`, by using its result in a way that it cannot remove.

    When a tile has a second reader, Triton's pipeliner gives it one buffer too few. Without this wait it would refill
    the buffer while Hopper's asynchronous matrix instruction was still reading it.
    """
    if HOPPER:
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], dtype=tl.float32, is_pure=False, pack=1)
    return total
