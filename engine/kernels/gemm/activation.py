"""The gated activations that no product fuses, as the products do SwiGLU: Gemma's GeGLU and gpt-oss's SwiGLU."""

from typing import Literal, NamedTuple

from torch import Tensor
from torch.nn.functional import gelu

from engine.integers import ceil_div
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.gemm.swiglu import swiglu_torch, swiglu_triton

_BLOCK = 1024


class Activation(NamedTuple):
    """How an MLP combines its gate projection g with its up projection u.

    swiglu is silu(g) * u. geglu is gelu(g) * u, with GELU's tanh approximation. clamped_swiglu first caps g at `limit`
    and clamps u to plus or minus `limit`, and is then g * sigmoid(`alpha` * g) * (u + 1).
    """

    kind: Literal["swiglu", "geglu", "clamped_swiglu"]
    alpha: float = 0.0
    limit: float = 0.0


SWIGLU = Activation("swiglu")
GEGLU = Activation("geglu")


def activate_torch(x: Tensor, activation: Activation) -> Tensor:
    """`x` is [rows, 2 * columns]: the gate projection, then the up projection."""
    if activation == SWIGLU:
        return swiglu_torch(x)
    gate, up = x.float().chunk(2, dim=-1)
    if activation == GEGLU:
        return (gelu(gate, approximate="tanh") * up).to(x.dtype)
    gate = gate.clamp(max=activation.limit)
    up = up.clamp(-activation.limit, activation.limit)
    return (gate * (activation.alpha * gate).sigmoid() * (up + 1)).to(x.dtype)


@triton.jit
def _activate(
    x: Value, out: Value, alpha: Value, limit: Value,
    KIND: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < COLUMNS
    gate = tl.load(x + row * 2 * COLUMNS + column, mask=live).to(tl.float32)
    up = tl.load(x + (row * 2 + 1) * COLUMNS + column, mask=live).to(tl.float32)
    if KIND == "geglu":
        # (1 + tanh(z)) / 2 is sigmoid(2z), and the constant is 2 * sqrt(2 / pi).
        logit = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    else:
        # A NaN must survive the clamps, so that the request fails and does not go on with wrong text.
        gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -limit, limit, propagate_nan=tl.PropagateNan.ALL) + 1
        logit = alpha * gate
    tl.store(out + row * COLUMNS + column, gate * tl.sigmoid(logit) * up, mask=live)


def activate_triton(x: Tensor, activation: Activation) -> Tensor:
    if activation == SWIGLU:
        return swiglu_triton(x)
    columns = x.shape[1] // 2
    out = x.new_empty(len(x), columns)
    launch(
        _activate, (len(x), ceil_div(columns, _BLOCK)), x, out, activation.alpha, activation.limit,
        KIND=activation.kind, COLUMNS=columns, BLOCK=_BLOCK,
    )  # fmt: skip
    return out


activate = twins(activate_torch, activate_triton)
