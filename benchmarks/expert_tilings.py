"""Measure the tilings of the 16-bit experts' products on this GPU, and rewrite `engine/kernels/expert_tilings.json`.

    python -m benchmarks.expert_tilings [SHAPE ...]

Each product is timed in a graph that routes several different batches in turn, so that no weight stays in L2.
"""

import argparse
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.timing import microseconds
from engine.kernels.gemm.expert_product import expert_product
from engine.kernels.gemm.experts import route_torch
from engine.kernels.precompile import precompile
from engine.kernels.tilings import EXPERT_TABLE, Tiling


class Shape(NamedTuple):
    """One rank's share of a layer."""

    experts: int
    top_k: int
    hidden_size: int
    intermediate_size: int


SHAPES = {
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "qwen3-30b-tp2": Shape(128, 8, 2048, 384),
    "qwen3-30b-tp4": Shape(128, 8, 2048, 192),
    "qwen3-235b-tp4": Shape(128, 8, 4096, 384),
    "qwen3-235b-tp8": Shape(128, 8, 4096, 192),
    "glm-4.7-flash": Shape(64, 4, 2048, 1536),
    "mixtral-tp4": Shape(8, 2, 4096, 3584),
}
PAIRS_PER_EXPERT = (1 / 16, 1 / 4, 1, 4, 16, 40, 80, 160, 512)
# Rows, columns of the weight (both halves, if it is gated), inputs, warps and stages.
CANDIDATES = (
    (16, 32, 256, 4, 4), (16, 32, 256, 2, 3), (16, 64, 64, 4, 5), (16, 64, 128, 4, 3), (16, 64, 128, 4, 5),
    (16, 64, 256, 4, 3), (16, 64, 256, 4, 5), (16, 128, 64, 4, 3), (16, 128, 64, 4, 5), (16, 128, 128, 4, 3),
    (16, 128, 128, 4, 4), (16, 128, 128, 4, 6), (32, 64, 128, 4, 4), (32, 128, 64, 4, 3), (32, 128, 64, 4, 5),
    (32, 128, 128, 4, 4), (64, 64, 64, 4, 4), (64, 128, 64, 4, 3), (64, 128, 64, 4, 4), (64, 256, 64, 4, 4),
    (64, 256, 64, 8, 4), (128, 128, 64, 4, 3), (128, 128, 64, 8, 3), (128, 256, 64, 8, 3), (128, 256, 64, 8, 4),
)  # fmt: skip


def candidates(pairs_per_expert: float, gated: bool) -> list[Tiling]:
    tilings = [Tiling(rows, columns // (1 + gated), *rest) for rows, columns, *rest in CANDIDATES]
    return [each for each in tilings if min(pairs_per_expert / 2, 128) <= each.rows <= max(4 * pairs_per_expert, 16)]


def make_work(shape: Shape, weight: torch.Tensor, rows: int, gated: bool) -> tuple[Callable[[Tiling], None], int]:
    """A function that runs some products at a tiling, and how many it runs."""
    count = 8 if rows * shape.top_k < 2 * shape.experts else 2
    slots = torch.ones(rows, dtype=torch.int32)
    batches = [
        route_torch(torch.randn(rows, shape.experts), slots, shape.top_k, True, slice(0, shape.experts))
        for _ in range(count)
    ]
    x = torch.randn(rows if gated else rows * shape.top_k, weight.shape[2], dtype=torch.bfloat16)

    def run(tiling: Tiling) -> None:
        for routes in batches:
            expert_product(tiling, x, weight, None, routes.counts, routes.pairs, shape.top_k, gated)

    return run, count


def random_weight(shape: Shape, gated: bool) -> torch.Tensor:
    sizes = (2 * shape.intermediate_size, shape.hidden_size) if gated else (shape.hidden_size, shape.intermediate_size)
    return torch.empty(shape.experts, *sizes, dtype=torch.bfloat16).normal_(std=0.02)


def compile_candidates(shapes: list[Shape]) -> None:
    with precompile():
        for shape in shapes:
            for gated in (True, False):
                run, _ = make_work(shape, random_weight(shape, gated), 1, gated)
                for tiling in {each for share in PAIRS_PER_EXPERT for each in usable(shape, share, gated)}:
                    run(tiling)


def usable(shape: Shape, pairs_per_expert: float, gated: bool) -> list[Tiling]:
    inputs = shape.hidden_size if gated else shape.intermediate_size
    return [each for each in candidates(pairs_per_expert, gated) if inputs % each.inputs == 0]


def tune(shape: Shape, gated: bool) -> dict[str, Any]:
    weight = random_weight(shape, gated)
    by_pairs = {}
    for share in PAIRS_PER_EXPERT:
        rows = int(share * shape.experts / shape.top_k)
        if not rows:
            continue
        run, count = make_work(shape, weight, rows, gated)
        times = sorted(
            (microseconds(lambda: run(each), replays=3) / count, each)  # noqa: B023
            for each in usable(shape, share, gated)
        )
        by_pairs[f"{share:g}"] = times[0][1][:5]
        print(*shape, "gate_up" if gated else "down", f"{rows} rows:", *(f"{us:.1f} {t[:5]}" for us, t in times[:4]))
    return {"outputs": weight.shape[1], "inputs": weight.shape[2], "gated": gated, "by_pairs": by_pairs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=f"Of {', '.join(SHAPES)}.")
    shapes = [SHAPES[name] for name in parser.parse_args().shapes]
    torch.set_default_device("cuda")
    compile_candidates(shapes)
    entries = json.loads(EXPERT_TABLE.read_text()) + [tune(shape, gated) for shape in shapes for gated in (True, False)]
    table = {(each["outputs"], each["inputs"], each["gated"]): each for each in entries}
    EXPERT_TABLE.write_text("[\n" + ",\n".join(map(json.dumps, table.values())) + "\n]\n")


if __name__ == "__main__":
    main()
