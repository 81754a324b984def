"""Tilings that were measured inside a model, for its exact shapes. `benchmarks/model_tilings.py` writes them."""

import functools
import json
from pathlib import Path
from typing import TypeAlias

from engine.kernels.backend import is_hopper
from engine.kernels.gemm.vector import VectorTiling
from engine.kernels.tilings import Tiling, linear_tiling

TABLE = Path(__file__).with_suffix(".json")

AnyTiling: TypeAlias = Tiling | VectorTiling | None
"""`None` stands for cuBLAS."""


def table_key(rows: int, outputs: int, inputs: int, gated: bool) -> str:
    """The entries serve 1 row, 2 to 8, 9 to 16, 17 to 32 and so on."""
    most_rows = rows if rows == 1 else max(1 << (rows - 1).bit_length(), 8)
    return f"{outputs}x{inputs}{' gated' * gated}, {most_rows}"


def parse_key(key: str) -> tuple[int, int, int, bool]:
    """The arguments of `table_key`, with the most rows that the entry serves."""
    shape, rows = key.split(", ")
    outputs, inputs = shape.removesuffix(" gated").split("x")
    return int(rows), int(outputs), int(inputs), shape.endswith(" gated")


@functools.cache
def measured() -> dict[str, AnyTiling]:
    def parse(values: list[int] | None) -> AnyTiling:
        if values is None:
            return None
        return VectorTiling(*values) if len(values) == len(VectorTiling._fields) else Tiling._make(values)

    return {key: parse(values) for key, values in json.loads(TABLE.read_text()).items()}


@functools.cache
def choose_tiling(rows: int, outputs: int, inputs: int, gated: bool, itemsize: int) -> AnyTiling:
    """The tiling measured for this very shape, or else that of the nearest shape in `engine/kernels/tilings.py`."""
    key = table_key(rows, outputs, inputs, gated)
    if itemsize == 2 and is_hopper() and key in measured():
        tiling = measured()[key]
        if not isinstance(tiling, Tiling) or tiling.fits(rows, outputs // (1 + gated), inputs):
            return tiling
    return linear_tiling(rows, outputs, inputs, gated, itemsize)
