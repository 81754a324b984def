"""How products and attention are tiled for each shape. `benchmarks/tilings.py` measures the choices."""

import functools
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import is_hopper, processor_count

TABLE = Path(__file__).with_suffix(".json")
EXPERT_TABLE = TABLE.with_stem("expert_tilings")


class Tiling(NamedTuple):
    """A tile of `[rows, inputs] @ [columns, inputs].T`, and how its kernel is launched."""

    rows: int
    columns: int
    inputs: int
    warps: int
    stages: int
    prefetch: int = 0
    """Leading elements of each weight row to pull into L2 while the previous kernel still runs."""
    fuse_norm: bool = True
    tma: bool = False
    """For the kernel in `gemm/tma.py`, whose `columns` may be the sum of two powers of two."""
    splits: int = 1
    """Programs that share a TMA product's inputs (split-K)."""

    def fits(self, rows: int, columns: int, inputs: int) -> bool:
        """A TMA product needs aligned rows, and loses to cuBLAS unless one wave of its programs fills the GPU."""
        programs = ceil_div(rows, self.rows) * ceil_div(columns, self.columns) * self.splits
        return not self.tma or (inputs % 8 == 0 and 0.7 <= programs / processor_count() <= 1)


@functools.cache
def _nearest_measured(table: Path, outputs: int, inputs: int, gated: bool) -> dict[str, Any]:
    def distance(entry: dict[str, Any]) -> float:
        return abs(math.log(entry["outputs"] / outputs)) + abs(math.log(entry["inputs"] / inputs))

    return min((entry for entry in json.loads(table.read_text()) if entry["gated"] == gated), key=distance)


@functools.cache
def linear_tiling(rows: int, outputs: int, inputs: int, gated: bool, itemsize: int) -> Tiling | None:
    """The tiling for `[rows, inputs] @ [outputs, inputs].T`, or `None` where cuBLAS is faster.

    It comes from the nearest measured shape, at the smallest measured row count that holds `rows`.
    """
    if itemsize == 4 or not is_hopper():
        return Tiling(16, 32, 64, 4, 3) if rows <= 16 else None
    nearest = _nearest_measured(TABLE, outputs, inputs, gated)
    values = next((values for max_rows, values in nearest["by_rows"].items() if rows <= int(max_rows)), None)
    if values is None:
        return None
    tiling = Tiling(*values)
    columns = outputs // 2 if gated else outputs
    return tiling if tiling.fits(rows, columns, inputs) else None


@functools.cache
def expert_tiling(pairs_per_expert: float, outputs: int, inputs: int, gated: bool, itemsize: int) -> Tiling:
    """The tiling measured for the nearest shape, at the nearest average share of the pairs."""
    if itemsize == 4 or not is_hopper():
        return Tiling(16, 32, 64, 4, 3)
    by_pairs = _nearest_measured(EXPERT_TABLE, outputs, inputs, gated)["by_pairs"]
    return Tiling(*by_pairs[min(by_pairs, key=lambda share: abs(math.log(float(share) / pairs_per_expert)))])


class AttentionTiling(NamedTuple):
    rows: int
    keys: int
    splits: int
    """Programs that share a tile's keys."""
    warps: int
    stages: int


@functools.cache
def attention_tiling(
    kv_streams: int, packed_rows: int, head_dim: int, itemsize: int, fp8: bool = False
) -> AttentionTiling:
    """`kv_streams` is segments times KV heads, and `itemsize` is that of the queries. `fp8` is for an FP8 cache.

    `packed_rows` is a segment's rows times the query heads for each KV head, or 0 if segments differ in length.
    """
    small_head = is_hopper() and head_dim * itemsize <= 256
    large_head = is_hopper() and itemsize == 2 and 128 < head_dim <= 256
    if not packed_rows:
        if large_head:
            return AttentionTiling(128, 64, 1, 8, 3)
        return AttentionTiling(64, 128 if fp8 else 64, 1, 4, 3) if small_head else AttentionTiling(32, 32, 1, 4, 2)
    rows = min(max(next_power_of_2(packed_rows), 16), 64 if small_head else 32)
    # Split until each SM has several programs, which then hide each other's waits for memory.
    # Each split writes a whole tile for the merge, so tiles with many rows get fewer.
    programs = processor_count() * max(4096 // (rows * head_dim), 2)
    max_splits = 2048 // head_dim
    wanted_splits = min(programs // kv_streams, max_splits)
    splits = max(next_power_of_2(wanted_splits + 1) // 2, 1)  # rounded down to a power of two
    if not small_head:
        return AttentionTiling(rows, 64, splits, 4, 3) if large_head else AttentionTiling(rows, 32, splits, 4, 2)
    if fp8 and rows == 16:
        # A program has half as many bytes in flight, so it takes twice the programs, or else twice the keys.
        if 2 * splits > max_splits:
            return AttentionTiling(rows, 128, splits, 4, 5)
        return AttentionTiling(rows, 64, 2 * splits if kv_streams <= programs else 1, 2, 5)
    if rows == 16 and head_dim > 64 and kv_streams * max_splits <= processor_count():
        # With one program at most on each SM, a long context needs larger blocks to keep enough bytes in flight.
        fills_half = 2 * kv_streams * max_splits > processor_count()
        return AttentionTiling(rows, 128, splits if fills_half else 2 * splits, 4, 5)
    if rows > 16 or kv_streams <= programs:
        return AttentionTiling(rows, 64, splits, 4, 5)
    return AttentionTiling(rows, 64, splits, 2, 3)
