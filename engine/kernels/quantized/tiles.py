"""What the quantised products share: finding a program's rows, prefetching its weights, and writing its tile.

A tile is the transpose of the output, [BN weight rows, BM activation rows], since the tensor cores need many rows on
the left and only the weight is sure to have them. A gated tile holds BN / 2 gate rows, then the matching up rows.
"""

from torch import Tensor

from engine.integers import ceil_div
from engine.kernels.backend import Value, launch, tl, triton, wait


@triton.jit
def weight_rows(tile: Value, half_rows: Value, COUNT: tl.constexpr, GATED: tl.constexpr) -> Value:
    """The COUNT weight rows (or strips of rows) of a tile. Those past the edge repeat the last one."""
    index = tl.arange(0, COUNT)
    if GATED:
        HALF: tl.constexpr = COUNT // 2
        rows = tl.minimum(tile * HALF + index % HALF, half_rows - 1) + index // HALF * half_rows
    else:
        rows = tl.minimum(tile * COUNT + index, half_rows - 1)
    return rows


@triton.jit
def find_expert(counts: Value, experts: Value, LANES: tl.constexpr, BM: tl.constexpr) -> tuple[Value, Value]:
    """This program's expert (`experts` if it has none), and its first place in that expert's list of pairs.

    Row tiles are dealt out in the experts' order, as many to each as its pairs fill.
    """
    tile = tl.program_id(1)
    lane = tl.arange(0, LANES)
    tiles = (tl.load(counts + lane, mask=lane < experts, other=0) + BM - 1) // BM
    passed = tl.cumsum(tiles, 0) <= tile
    return tl.sum(passed.to(tl.int32)), (tile - tl.sum(tl.where(passed, tiles, 0))) * BM


@triton.jit
def prefetch(rows: Value, size: Value) -> None:
    """Pull the first `size` bytes behind each of the pointers `rows` into L2, while the kernel ahead still runs."""
    LINES: tl.constexpr = max(256 // rows.shape[0], 1)
    starts = rows.to(tl.pointer_type(tl.int8))[:, None]
    for offset in range(0, size, LINES * 128):
        lines = starts + tl.minimum(offset + tl.arange(0, LINES) * 128, size - 1)[None, :]
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], dtype=tl.int32, is_pure=False, pack=1
        )


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """Wait for the kernel ahead. Unlike `backend.wait`, this does not let the next one start."""
    if PDL:
        tl.extra.cuda.gdc_wait()


@triton.jit
def let_next_start(now: Value, PDL: tl.constexpr) -> None:
    if PDL:  # noqa: SIM102 (decided when the kernel is compiled)
        if now:
            tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def write_tile(
    total: Value, row_scales: Value, bias: Value, out: Value, tile: Value, m: Value, live: Value, N: Value, add: Value,
    GATED: tl.constexpr,
) -> None:  # fmt: skip
    """Scale, add the bias, apply SwiGLU, and store or add to rows `m` of `out`, which has N columns."""
    BN: tl.constexpr = total.shape[0]
    BM: tl.constexpr = total.shape[1]
    n = weight_rows(tile, N, BN, GATED)
    if row_scales is not None:
        total *= tl.load(row_scales + n)[:, None]
    if bias is not None:
        total += tl.load(bias + n).to(tl.float32)[:, None]
    if GATED:
        gate, up = total.reshape(2, BN // 2, BM).permute(1, 2, 0).split()
        result = gate * tl.sigmoid(gate) * up
    else:
        result = total
    column = tile * result.shape[0] + tl.arange(0, result.shape[0])
    targets = out + m.to(tl.int64)[None, :] * N + column[:, None]
    inside = live[None, :] & (column < N)[:, None]
    if add:
        result += tl.load(targets, mask=inside).to(tl.float32)
    tl.store(targets, result, mask=inside)


@triton.jit(do_not_specialize=["rows", "add", "early"])
def _finish(
    sums: Value, row_scales: Value, bias: Value, out: Value, rows: Value, N: Value, add: Value, early: Value,
    SPLITS: tl.constexpr, GATED: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(early, PDL)
    wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1)
    index = tl.arange(0, BN)
    HALF: tl.constexpr = BN // 2 if GATED else BN
    column = tile * HALF + index % HALF
    n = column + index // HALF * N
    width = 2 * N if GATED else N
    total = tl.zeros([BN], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(sums + (split * rows + row) * width + n, mask=column < N, other=0.0).to(tl.float32)
    m = row + tl.arange(0, 1)
    write_tile(total[:, None], row_scales, bias, out, tile, m, m < rows, N, add, GATED)


def finish(
    sums: Tensor, row_scales: Tensor | None, bias: Tensor | None, out: Tensor, add: bool, early: bool = True
) -> None:
    """Add up `sums` [splits, rows, weight rows], and finish them as `write_tile` does.

    With `early`, the next kernel may start before the one ahead of this has ended.
    """
    splits, rows, height = sums.shape
    block = 1024 if rows <= 256 else 4096
    launch(
        _finish, (rows, ceil_div(height, block)), sums, row_scales, bias, out, rows, out.shape[1], int(add), int(early),
        SPLITS=splits, GATED=height != out.shape[1], BN=block, num_warps=4,
    )  # fmt: skip
