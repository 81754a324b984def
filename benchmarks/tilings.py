"""Measure the tilings of the fused product on this GPU, and rewrite `engine/kernels/tilings.json`.

    python -m benchmarks.tilings [MODEL_SHAPE ...] [--rows N ...]

Neighbouring kernels overlap, so each product is timed inside a graph of whole layers, one choice at a time.
"""

import argparse
import itertools
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from triton.errors import TritonError

from benchmarks.timing import microseconds, random_step
from engine.kernels.attention.paged import AttentionParams, attention
from engine.kernels.attention.rope import rope_store
from engine.kernels.gemm.linear import linear_tiled
from engine.kernels.tilings import TABLE, Tiling


class Model(NamedTuple):
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    layers: int  # enough that their weights do not fit in L2
    rows: tuple[int, ...]
    experts: int = 0  # with any, the router stands for the feed-forward block; `expert_tilings.py` tunes the rest

    def shapes(self) -> dict[str, tuple[int, int]]:
        mlp = {
            "gate_up": (2 * self.intermediate_size, self.hidden_size),
            "down": (self.hidden_size, self.intermediate_size),
        }
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden_size),
            "output": (self.hidden_size, self.heads * self.head_dim),
            **({"router": (self.experts, self.hidden_size)} if self.experts else mlp),
            "head": (self.vocab_size, self.hidden_size),
        }


MODELS = {
    "8b": Model(4096, 12288, 32, 8, 128, 151936, 4, (8, 16, 32, 64, 128)),
    "30b-a3b": Model(2048, 768, 32, 4, 128, 151936, 6, (8, 16, 32, 64), experts=128),
    "135m": Model(576, 1536, 9, 3, 64, 49152, 16, (8, 16, 64, 128, 320, 640)),
    "360m": Model(960, 2560, 15, 5, 64, 49152, 8, (16, 64, 128, 192, 384)),
}
OPTIONS: dict[str, dict[str, Any]] = {
    "qkv": {"norm_eps": 1e-6},
    "gate_up": {"norm_eps": 1e-6, "gated": True},
    "router": {"float_out": True},
    "head": {"float_out": True},
}
PREFETCHES = (0, 512, 1024, 2048, 4096)


def plain_candidates(model: Model, product: str, rows: int) -> Iterator[Tiling]:
    outputs, inputs = model.shapes()[product]
    if outputs * inputs < 1 << 22:
        for height, columns, step in itertools.product((8, 16, 32, 64), (16, 32, 64), (64, 256)):
            tile = (columns * (1 + (product == "gate_up")) + height) * step * 2
            if rows / 20 <= height <= rows and tile * 3 < 200_000:
                yield Tiling(height, columns, step, 4, max(min(100_000 // tile, 10 if step == 64 else 4), 3), 2048)
        return
    for height, columns, step in itertools.product({rows, max(rows, 16)}, (16, 32, 64, 128), (64, 128, 256, 512)):
        weights = columns * (1 + (product == "gate_up")) * step * 2
        if not 8192 <= weights <= 32768 or 2 * columns < height or (product == "head" and columns < 64):
            continue
        stage_counts = {min(room // (weights + height * step * 2), 8) for room in (68_000, 106_000, 200_000)}
        for stages in stage_counts - {0, 1, 2}:
            for fuse_norm in {height < 128, height < 32} if "norm_eps" in OPTIONS.get(product, {}) else {True}:
                yield Tiling(height, columns, step, 8 if columns == 128 else 4, stages, 512, fuse_norm)


def tma_candidates(model: Model, product: str, rows: int) -> Iterator[Tiling]:
    outputs, inputs = model.shapes()[product]
    halves = 1 + (product == "gate_up")
    normed = "norm_eps" in OPTIONS.get(product, {})
    choices = {64, max(rows, 64)}, (48, 64, 96, 128), (64, 128), (1,) if normed else (1, 2, 4), {True, not normed}
    for height, columns, step, splits, fuse_norm in itertools.product(*choices):
        stages = min(225_000 // ((height + halves * columns) * step * 2), 8)
        tiling = Tiling(height, columns, step, height // 16, stages, 512, fuse_norm, True, splits)
        if 16 < rows <= 128 and stages > 2 and tiling.fits(rows, outputs // halves, inputs):
            yield tiling


def candidates(model: Model, product: str, rows: int) -> list[Tiling]:
    return [*plain_candidates(model, product, rows), *tma_candidates(model, product, rows)]


def compiles(job: tuple[str, int, Tiling]) -> bool:
    product, inputs, tiling = job
    x, weight, residual = (
        torch.ones(shape, dtype=torch.bfloat16, device="cuda") for shape in ((2, inputs), (64, inputs), (2, 64))
    )
    try:
        linear_tiled(tiling, x, weight, **OPTIONS.get(product, {"residual": residual}))
    except TritonError:
        return False
    return True


def make_pass(model: Model, rows: int) -> Callable[[dict[str, Tiling | None], bool], None]:
    """A function that runs the layers, or the head, at the given tilings."""
    segments = max(rows // 4, 1)
    metadata, caches = random_step(segments, rows // segments, 550, model.kv_heads, model.head_dim, model.layers)
    weights = {
        product: [torch.randn(shape, dtype=torch.bfloat16) * 0.01 for _ in caches[: 3 if product == "head" else None]]
        for product, shape in model.shapes().items()
    }
    start = torch.randn(rows, model.hidden_size, dtype=torch.bfloat16)
    rope = torch.randn(1024, model.head_dim)

    def run(tilings: dict[str, Tiling | None], head: bool) -> None:
        hidden = start.clone()

        def apply(product: str, layer: int, x: torch.Tensor) -> torch.Tensor:
            return linear_tiled(
                tilings[product], x, weights[product][layer], **OPTIONS.get(product, {"residual": hidden})
            )

        for layer, kv in enumerate(caches[: 3 if head else None]):
            if head:
                apply("head", layer, hidden)
                continue
            queries = rope_store(apply("qkv", layer, hidden), metadata, rope, kv, None, 1e-6)
            apply("output", layer, attention(queries, metadata, kv, AttentionParams()))
            if model.experts:
                apply("router", layer, hidden)
            else:
                apply("down", layer, apply("gate_up", layer, hidden))

    return run


def tune(model: Model, rows: int, usable: set[tuple[str, int, Tiling]]) -> dict[str, Tiling | None]:
    run = make_pass(model, rows)
    best = dict.fromkeys(model.shapes())

    def cost(product: str, tiling: Tiling | None) -> float:
        head = product == "head"
        return microseconds(lambda: run(best | {product: tiling}, head)) / (3 if head else model.layers)

    before = cost("qkv", None), cost("head", None)
    shortlists = {
        product: [each for each in candidates(model, product, rows) if (product, inputs, each) in usable]
        for product, (_, inputs) in model.shapes().items()
    }
    # A fused product gains most between fused neighbours, so the first pass takes one even where cuBLAS is ahead.
    for product, tilings in shortlists.items():
        shortlists[product] = sorted(tilings, key=lambda each: cost(product, each))[:5]
        best[product] = next(iter(shortlists[product]), None)
    for product, tilings in shortlists.items():
        variants = [each._replace(prefetch=prefetch) for each in tilings for prefetch in PREFETCHES]
        best[product] = min([None, *variants], key=lambda each: cost(product, each))
    after = cost("qkv", best["qkv"]), cost("head", best["head"])
    changes = (
        f"{name} {old:.1f} -> {new:.1f} us" for name, old, new in zip(("layer", "head"), before, after, strict=True)
    )
    print(f"hidden_size {model.hidden_size}, {rows} rows:", ", ".join(changes))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=list(MODELS), help=f"Of {', '.join(MODELS)}.")
    parser.add_argument("--rows", nargs="+", type=int, help="Measure these row counts alone, and keep the others.")
    given = parser.parse_args()
    models = [MODELS[name]._replace(rows=given.rows or MODELS[name].rows) for name in given.shapes]
    jobs = {
        (product, inputs, tiling)
        for model in models
        for (product, (_, inputs)), rows in itertools.product(model.shapes().items(), model.rows)
        for tiling in candidates(model, product, rows)
    }
    print(f"compiling {len(jobs)} kernels")
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
        usable = set(itertools.compress(jobs, pool.map(compiles, jobs)))

    torch.set_default_device("cuda")
    table = {(each["outputs"], each["inputs"], each["gated"]): each for each in json.loads(TABLE.read_text())}
    for model in models:
        tuned = {rows: tune(model, rows, usable) for rows in model.rows}
        for product, (outputs, inputs) in model.shapes().items():
            shape = {"outputs": outputs, "inputs": inputs, "gated": product == "gate_up"}
            entry = table.setdefault(tuple(shape.values()), shape | {"by_rows": {}})
            by_rows = entry["by_rows"] | {str(rows): best[product] for rows, best in tuned.items()}
            entry["by_rows"] = {rows: by_rows[rows] for rows in sorted(by_rows, key=int)}
        TABLE.write_text("[\n" + ",\n".join(map(json.dumps, table.values())) + "\n]\n")


if __name__ == "__main__":
    main()
