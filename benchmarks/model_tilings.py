"""Tune a model's dense products inside its own layers, and add them to `engine/kernels/gemm/model_tilings.json`.

    python -m benchmarks.model_tilings [--rows N ...] [the model flags of `outrider serve`]

A few layers with dummy weights are enough. What suits a product depends on the kernels around it, so all layers run as
one graph, and one shape's tiling changes at a time.
"""

import argparse
import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from triton.errors import TritonError

from benchmarks.timing import microseconds
from engine import LLM, EngineConfig
from engine.config import Settings, setting
from engine.integers import ceil_div
from engine.kernels.attention.slot_mapping import build_metadata
from engine.kernels.gemm import linear
from engine.kernels.gemm.model_tilings import TABLE, AnyTiling, choose_tiling, measured, parse_key, table_key
from engine.kernels.gemm.vector import INPUTS_PER_WARP, VectorTiling
from engine.kernels.precompile import precompile
from engine.kernels.tilings import Tiling
from engine.metadata import DECODE_KINDS, PageTables
from raydeploy.launch import add_flags
from raydeploy.settings import pick

Choices = dict[str, Any]
CONTEXT = 540
MIN_GAIN = 0.998
"""A candidate must bring the time below this share, or noise would choose."""


@dataclass(frozen=True, kw_only=True)
class TuningConfig(Settings):
    rows: tuple[int, ...] = setting((1, 8, 16, 32), "Row counts to tune.")


def make_pass(llm: LLM, rows: int, context: int = CONTEXT) -> Callable[[Choices], Tensor]:
    """A function that runs the layers for `rows` decoding requests, with the given tilings by `table_key`."""
    report = llm.shard.report
    page_size = llm.config.page_size
    pages = context // page_size + 1
    slots = torch.arange(rows + 1, dtype=torch.int32, device=llm.shard.device)
    page_ids = (slots[:, None] * pages + torch.arange(pages).to(slots)) % (report.window_pages or report.pages) + 1
    page_tables = PageTables(torch.full_like(slots, context), page_ids, page_size)
    metadata = build_metadata(slots[1:].clone(), page_tables, DECODE_KINDS, rows)
    tokens = torch.randint_like(slots[1:], report.vocab_size)

    def run(choices: Choices) -> Tensor:
        def choose(*shape: Any) -> AnyTiling:
            return choices.setdefault(table_key(*shape[:4]), choose_tiling(*shape))

        metadata.scratch.clear()
        with patch.object(linear, "choose_tiling", choose):
            return llm.shard.step.target(tokens, metadata)[0]

    return run


def vector_candidates(inputs: int, gated: bool) -> list[VectorTiling]:
    """Those whose weights fit in registers, with the likeliest first."""

    def registers(tiling: VectorTiling) -> int:
        return 4 * ceil_div(inputs, tiling.warps * INPUTS_PER_WARP) * tiling.columns * (1 + gated)

    def waste(tiling: VectorTiling) -> float:
        return -inputs % (tiling.warps * INPUTS_PER_WARP) / inputs

    tilings = itertools.starmap(VectorTiling, itertools.product((1, 2, 4, 8), (1, 2, 4, 8)))
    usable = [each for each in tilings if 16 <= registers(each) <= 128 and waste(each) < 0.35]
    return sorted(usable, key=lambda each: abs(registers(each) - 60) + 100 * waste(each))[:9]


def tile_candidates(rows: int, outputs: int, inputs: int, gated: bool) -> Iterator[Tiling]:
    height = max(rows, 16)
    wide = [(64, 128, 4, 3), (64, 128, 4, 5), (64, 256, 4, 4), (32, 256, 4, 3), (32, 128, 2, 6)]
    narrow = [(16, 256, 4, 4), (16, 128, 2, 6)]
    for columns, step, warps, stages in wide:
        for fuse_norm in {True, rows <= 8}:
            yield Tiling(height, columns, step, warps, stages, 512, fuse_norm)
    for columns, step, warps, stages in narrow:
        yield Tiling(min(max(rows, 8), 16), columns, step, warps, stages, 512)
    if rows > 1:
        for columns, splits in itertools.product((48, 64, 96, 128, 192), (1, 2, 3, 4)):
            tiling = Tiling(height, columns, 128, 4, 6 if columns <= 64 else 4, 512, False, True, splits)
            if not gated and inputs >= 1024 * splits and tiling.fits(rows, outputs, inputs):
                yield tiling


def candidates(key: str) -> list[AnyTiling]:
    rows, outputs, inputs, gated = parse_key(key)
    others = vector_candidates(inputs, gated) if rows == 1 else [None]
    return [*others, *tile_candidates(rows, outputs, inputs, gated)]


def descend(run: Callable[[Choices], Tensor], start: Choices, options: Mapping[str, Sequence[Any]]) -> Choices:
    """Improve one choice at a time, twice over. A candidate that fails to compile or changes the result is skipped."""
    expected = run(start).float()

    def cost(choices: Choices) -> float:
        with contextlib.suppress(TritonError):
            if (run(choices) - expected).norm() <= 0.05 * expected.norm():
                return microseconds(lambda: run(choices))
        return float("inf")

    with precompile():
        for key, values in options.items():
            for value in values:
                run(start | {key: value})
    best = dict(start)
    shortlists = dict(options)
    for key in [*options] * 2:
        current = cost(best)
        ranked = sorted(((cost(best | {key: each}), each) for each in shortlists[key]), key=lambda pair: pair[0])
        shortlists[key] = [each for _, each in ranked[:5]]
        if ranked[0][0] < MIN_GAIN * current:
            best[key] = ranked[0][1]
        print(f"{key}: {current:.1f} us;", *(f"{time:.1f} {each}" for time, each in ranked[:3]), flush=True)
    return best


def tune(run: Callable[[Choices], Tensor], more_options: Mapping[str, Sequence[Any]]) -> Choices:
    """`more_options` are further choices that `run` understands."""
    before: Choices = {}
    run(before)
    options = {key: candidates(key) for key in before}
    # Products of one row gain most beside each other, so all start as such.
    start = before | {key: each[0] for key, each in options.items() if isinstance(each[0], VectorTiling)}
    best = descend(run, start, {key: [*each, before[key]] for key, each in options.items()} | dict(more_options))
    old = microseconds(lambda: run(before))
    new = microseconds(lambda: run(best))
    print(f"{old:.1f} -> {new:.1f} us: {best}", flush=True)
    return best if new < old else before


def save(tilings: Choices) -> None:
    measured.cache_clear()
    lines = (f"{json.dumps(key)}: {json.dumps(tiling)}" for key, tiling in sorted((measured() | tilings).items()))
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    measured.cache_clear()
    choose_tiling.cache_clear()


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_flags(parser, EngineConfig, "model and engine")
    add_flags(parser, TuningConfig, "benchmark")
    given = vars(parser.parse_args())
    llm = LLM(pick(EngineConfig, given))
    for rows in pick(TuningConfig, given).rows:
        save(tune(make_pass(llm, rows), {}))


if __name__ == "__main__":
    main()
