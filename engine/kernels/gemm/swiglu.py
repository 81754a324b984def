"""SwiGLU on its own, for products too large for the fused kernel."""

from torch import Tensor
from torch.nn.functional import silu

from engine.integers import ceil_div
from engine.kernels.backend import Value, follow, launch, tl, triton


def swiglu_torch(x: Tensor) -> Tensor:
    """`x` is [rows, 2 * columns]: the gate projection, then the up projection."""
    gate, up = x.chunk(2, dim=-1)
    return silu(gate) * up


@triton.jit
def _swiglu(x: Value, out: Value, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr) -> None:
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < COLUMNS
    gate = tl.load(x + row * 2 * COLUMNS + column, mask=live).to(tl.float32)
    up = tl.load(x + (row * 2 + 1) * COLUMNS + column, mask=live).to(tl.float32)
    tl.store(out + row * COLUMNS + column, gate * tl.sigmoid(gate) * up, mask=live)


def swiglu_triton(x: Tensor) -> Tensor:
    columns = x.shape[1] // 2
    block = 2048
    out = x.new_empty(len(x), columns)
    launch(_swiglu, (len(x), ceil_div(columns, block)), x, out, COLUMNS=columns, BLOCK=block)
    return out
