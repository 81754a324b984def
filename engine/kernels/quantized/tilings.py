"""How quantised products are tiled for each shape. `benchmarks/quantized.py` measures the choices."""

import enum
import functools
import json
import math
from pathlib import Path
from typing import Any, Literal, NamedTuple

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import is_hopper

TABLE = Path(__file__).with_suffix(".json")

Family = Literal["fp8", "fp8-weight-only", "int4", "fp4", "float32"]
"""Products that are tiled alike. "fp8" has FP8 activations, and "float32" has float32 ones with any weight."""

SHARED_MEMORY = 227 * 1024
"""The bytes that the programs on one of Hopper's processors share."""

_LEAST_SPLIT_INPUTS = 512
_MOST_SPLITS = 8


class Release(enum.IntEnum):
    """When the next kernel may start. An early start hides its launch, but spreads its programs unevenly."""

    AT_START = 0
    AFTER_SUMS = 1
    AT_END = 2


class Tiling(NamedTuple):
    rows: int
    outputs: int
    """Weight rows in a tile. A gated tile has half as many output columns."""
    inputs: int
    warps: int
    stages: int
    slices: int = 1
    """Warps that share a tile's inputs, so that a few outputs can keep a processor busy. For FP8, 128 inputs each."""
    splits: int = 1
    """Programs that share a tile's inputs. A second kernel adds up their sums."""
    tma: bool = False
    fuse_quantize: bool = False
    """Whether a sliced FP8 product quantises its own activations, where they need no norm."""
    prefetch: int = 0
    """Leading inputs of each weight row to pull into L2 while the kernel ahead still runs."""
    release: int = Release.AT_START


def shared_bytes(family: Family, tiling: Tiling) -> int:
    """About how much shared memory a program's pipeline takes, with the family's usual scales."""
    weights = tiling.outputs * tiling.inputs
    activations = tiling.rows * tiling.inputs
    if family == "fp8":
        scales = (tiling.outputs + tiling.rows) * tiling.inputs // 32
        stage = weights + activations * (2 if tiling.fuse_quantize else 1) + scales
        return stage * (tiling.stages if tiling.slices == 1 else tiling.stages - 1)
    weight_bits = {"int4": 4.125, "fp4": 4.5}.get(family, 8.25)
    activation_buffers = tiling.stages if tiling.slices == 1 else tiling.stages - 1
    return int(weights * weight_bits / 8) * (tiling.stages - 1) + 2 * activations * activation_buffers


@functools.cache
def _measured() -> list[dict[str, Any]]:
    return json.loads(TABLE.read_text())


@functools.cache
def linear_tiling(family: Family, rows: int, outputs: int, inputs: int, gated: bool, use_cublas: bool) -> Tiling | None:
    """The tiling for `[rows, inputs] @ [outputs, inputs].T`, or `None` where cuBLAS is faster and `use_cublas`."""
    if family == "float32" or not is_hopper():
        return None if use_cublas and rows > 64 else _portable_tiling(family, rows)
    if family == "fp8-weight-only":
        return _weight_only_fp8_tiling(rows, outputs, inputs, use_cublas)
    tiling = measured_tiling(family, rows, outputs, inputs, gated)
    if tiling is None and not use_cublas:
        return _fitted(family, Tiling(128, 64, 128, 4, 3, tma=True), inputs)
    return tiling


def measured_tiling(family: Family, rows: int, outputs: int, inputs: int, gated: bool) -> Tiling | None:
    """Adapted from the nearest measured shape, at the least measured row count that holds `rows`."""

    def distance(entry: dict[str, Any]) -> tuple[bool, float]:
        log_ratio = abs(math.log(entry["outputs"] / outputs)) + abs(math.log(entry["inputs"] / inputs))
        return entry["family"] != family, log_ratio

    kin = [entry for entry in _measured() if (entry["family"] == "fp8") == (family == "fp8")]
    nearest = min((entry for entry in kin if entry["gated"] == gated), key=distance)
    values = next((values for most, values in nearest["by_rows"].items() if rows <= int(most)), None)
    if values is None:
        return None
    tiling = Tiling(*values)
    if (outputs, inputs) != (nearest["outputs"], nearest["inputs"]):
        # Keep the number of programs about the same.
        tiling = tiling._replace(splits=_bounded_splits(tiling.splits * nearest["outputs"] / outputs, inputs))
    return _fitted(family, tiling, inputs)


def expert_tiling(family: Family, pairs: int, experts: int, inputs: int, gated: bool) -> Tiling:
    """Tiles about twice as tall as an expert's average share of the pairs, so that its weights are read once."""
    share = ceil_div(pairs, experts)
    rows = max(next_power_of_2(2 * share), 16)
    if family == "float32" or not is_hopper():
        return _portable_tiling(family, rows)
    if pairs <= 24:  # so few experts are read that only narrow tiles fill the GPU
        tiling = Tiling(16, 64, 256, 4, 4)
    elif family == "fp8" and gated and share <= 2:
        tiling = Tiling(8, 32, 256, 2, 4, slices=2)
    elif rows <= 32:
        tiling = Tiling(rows, 128, 128, 4, 4 if gated and family in ("int4", "fp4") else 3)
    elif family == "fp8":
        tiling = Tiling(64, 128, 128, 4, 4)
    elif family == "fp8-weight-only":
        tiling = Tiling(64, 64, 128, 4, 3)
    elif gated and share >= 128:
        tiling = Tiling(128, 128, 64, 8, 3)
    else:
        tiling = Tiling(64, 128, 64, 4, 4)
    return _fitted(family, tiling, inputs)


def wide_expert_tilings(family: Family, pairs: int, experts: int, inputs: int) -> tuple[Tiling, Tiling] | None:
    """For the two products of a few rows with unfused FP4 experts. Both have at least so many `inputs`.

    They were timed in gpt-oss-20b at 1 and 8 rows. `None` leaves the choice to `expert_tiling`.
    """
    if family != "fp4" or not is_hopper() or inputs < 2048 or pairs > experts:
        return None
    if pairs <= 8:
        return Tiling(16, 64, 256, 4, 4), Tiling(8, 32, 1024, 4, 3, slices=4)
    return Tiling(8, 64, 128, 2, 4, slices=2), Tiling(8, 64, 256, 2, 3, slices=2)


def _portable_tiling(family: Family, rows: int) -> Tiling:
    """Not tuned, and small enough for any GPU's shared memory."""
    if family == "float32":
        return Tiling(16, 32, 64, 4, 2)
    if family in ("int4", "fp4") and rows <= 16:
        return Tiling(16, 32, 256, 4, 4, slices=4)
    return Tiling(min(max(next_power_of_2(rows), 16), 64), 64, 128, 4, 3)


def _weight_only_fp8_tiling(rows: int, outputs: int, inputs: int, use_cublas: bool) -> Tiling | None:
    if use_cublas and rows > 256:
        return None
    tile_rows = min(max(next_power_of_2(rows), 16), 128)
    tiles = ceil_div(rows, tile_rows) * ceil_div(outputs, 64)
    tiling = Tiling(tile_rows, 64, 128, 4, 4 if tile_rows <= 64 else 3, tma=True, prefetch=512)
    return _fitted("fp8-weight-only", tiling._replace(splits=_bounded_splits(320 / tiles - 0.5, inputs)), inputs)


def _bounded_splits(wanted: float, inputs: int) -> int:
    """A short product does not repay the second kernel."""
    most = min(inputs // _LEAST_SPLIT_INPUTS, _MOST_SPLITS) if inputs >= 4 * _LEAST_SPLIT_INPUTS else 1
    return max(min(round(wanted), most), 1)


def _fitted(family: Family, tiling: Tiling, inputs: int) -> Tiling:
    """Change what `inputs` rules out. An FP8 tile must divide them, and TMA needs rows that start at whole 16 bytes."""
    if family != "fp8":
        return tiling._replace(tma=tiling.tma and inputs % 8 == 0)
    tile_inputs = math.gcd(tiling.inputs, inputs)
    if tile_inputs == tiling.inputs:
        return tiling
    if tiling.slices == 1:
        return tiling._replace(inputs=tile_inputs)
    return Tiling(max(tiling.rows, 16), 64, tile_inputs, 4, 6, splits=tiling.splits, prefetch=tiling.prefetch)
