"""Measure the quantised products' tilings on this GPU, and rewrite `engine/kernels/quantized/tilings.json`.

    python -m benchmarks.quantized_tilings [--families NAME ...] [--rows N ...] [--expert-rows N ...]

Each candidate is first checked against the torch twin. It is then timed inside the layers of `benchmarks.quantized`,
one product at a time. The experts' best tilings are only printed: `expert_tiling` holds them as rules.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from triton.errors import TritonError

from benchmarks.quantized import (
    CHOICES,
    EXPERT_SHAPES,
    EXPERTS,
    NORMED,
    SHAPES,
    Choice,
    DenseLayers,
    ExpertLayers,
    product_options,
    random_routes,
    random_weight,
)
from engine.integers import ceil_div, next_power_of_2
from engine.kernels.quantized.experts import quantized_experts_tiled, quantized_experts_torch
from engine.kernels.quantized.fp8_gemm import fp8_gemm
from engine.kernels.quantized.linear import quantized_linear_tiled, quantized_linear_torch
from engine.kernels.quantized.tilings import SHARED_MEMORY, TABLE, Release, Tiling, measured_tiling, shared_bytes
from engine.kernels.quantized.weight_only import weight_only_gemm

FORMAT_OF = {"fp8": "fp8", "int4": "int4", "fp4": "nvfp4"}
PROCESSORS = 132  # an H100's or H200's. Asking the GPU would start CUDA before the workers fork.
PREFETCHES = (0, 512, 1024, 2048, 4096)


class Job(NamedTuple):
    family: str
    product: str  # or "experts"
    tiling: Tiling


def with_stages(family: str, tiling: Tiling, programs: int) -> set[Tiling]:
    """The longest pipelines that let all programs be resident, with and without room for the next kernel's."""
    resident = min(ceil_div(programs, PROCESSORS), 6)
    options = [tiling._replace(stages=stages) for stages in (8, 6, 5, 4, 3)]
    rooms = (SHARED_MEMORY // resident - 1024, SHARED_MEMORY // (2 * resident) - 1024)
    found = {next((each for each in options if shared_bytes(family, each) <= room), None) for room in rooms} - {None}
    if not found and shared_bytes(family, options[-1]) <= SHARED_MEMORY // 2:
        return {options[-1]}
    return found


def sliced_candidates(family: str, product: str, rows: int) -> Iterator[Tiling]:
    shapes = [(16, 512, 4), (32, 512, 4), (32, 1024, 8)]
    if family != "fp8":
        shapes += [(32, 256, 4), (32, 512, 8), (64, 256, 4), (64, 512, 8)]
    fusions = {False, family == "fp8" and product not in NORMED}
    for (outputs, inputs, slices), fuse in itertools.product(shapes, fusions):
        programs = SHAPES[product][0] // outputs
        if rows <= 8 and 96 <= programs <= 768:
            tiling = Tiling(8, outputs, inputs, slices, 0, slices, fuse_quantize=fuse, prefetch=512)
            yield from with_stages(family, tiling, programs)


def wide_candidates(family: str, product: str, rows: int) -> Iterator[Tiling]:
    if rows <= 32:
        shapes = [(64, 256, 4), (128, 128, 4), (64, 128, 4), (128, 128 if family == "fp8" else 256, 8)]
    else:
        shapes = [(64, 128, 4), (128, 128, 8), (128, 128, 4) if family == "fp8" else (128, 64, 8)]
    tallest = min(max(rows, 16), 128)
    heights = {tallest, 64} if rows == 128 else {tallest}
    for height, (outputs, inputs, warps), splits in itertools.product(heights, shapes, (1, 2, 3, 4, 8)):
        programs = ceil_div(rows, height) * SHAPES[product][0] // outputs * splits
        fills_gpu = programs >= 96 and (splits == 1 or programs <= (512 if rows <= 32 else 384))
        fits_registers = height * outputs <= 2048 * warps
        if fills_gpu and fits_registers and (splits != 3 or product == "qkv"):
            tiling = Tiling(height, outputs, inputs, warps, 0, splits=splits, tma=True, prefetch=512)
            yield from with_stages(family, tiling, programs)


def current_tiling(family: str, product: str, rows: int) -> Tiling | None:
    return measured_tiling(family, rows, *SHAPES[product], product == "gate_up")


def dense_candidates(family: str, product: str, rows: int) -> list[Tiling]:
    current = current_tiling(family, product, rows)
    return [
        *filter(None, [current]),
        *sliced_candidates(family, product, rows),
        *wide_candidates(family, product, rows),
    ]


def expert_candidates(family: str, rows: int) -> list[Tiling]:
    tallest = min(max(next_power_of_2(2 * ceil_div(rows * CHOICES, EXPERTS)), 8), 128)
    if tallest >= 64:
        inputs = 128 if family == "fp8" else 64
        shapes = [(64, 64, 128, 4), (64, 128, inputs, 4), (128, 128, inputs, 8), (128, 64, 128, 4)]
        return [Tiling(*shape, stages) for shape in shapes for stages in (3, 4) if shape[0] <= tallest]
    shapes = [(64, 128, 4, 4), (64, 256, 4, 3), (64, 256, 4, 4), (128, 128, 4, 3), (128, 128, 4, 4), (128, 128, 8, 3)]
    tilings = [Tiling(max(tallest, 16), *shape) for shape in shapes]
    slices = 2 if family == "fp8" else 4
    return tilings + [Tiling(8, outputs, 256, slices, 4, slices) for outputs in (32, 64) if tallest == 8]


def is_usable(job: Job) -> bool:
    """Compile a candidate into Triton's cache, and check it against the torch twin."""
    torch.set_default_device("cuda")
    name = FORMAT_OF[job.family]
    try:
        if job.product == "experts":
            x = torch.randn(5, 512, dtype=torch.bfloat16)
            weights = (random_weight(name, EXPERTS, 512, 512), random_weight(name, EXPERTS, 512, 256))
            routes = random_routes(5)
            actual = quantized_experts_tiled(job.tiling, job.tiling, x, routes, *weights, None)
            expected = quantized_experts_torch(x, routes, *weights, None)
        else:
            x = torch.randn(8, 4096, dtype=torch.bfloat16)
            weight = random_weight(name, 512, 4096)
            actual, expected = (
                multiply(x, weight, **product_options(job.product, x[:, :512].clone(), x[0]))
                for multiply in (functools.partial(quantized_linear_tiled, job.tiling), quantized_linear_torch)
            )
    except TritonError as error:
        print(f"{job} does not compile: {error}")
        return False
    is_right = bool((actual - expected).float().norm() < 0.02 * expected.float().norm())
    if not is_right:
        print(f"{job} gives a wrong result")
    return is_right


def tune_dense(time: Callable[[Choice], float], start: Choice, candidates: dict[str, list[Tiling | None]]) -> Choice:
    """Change one product at a time. A tiling's worth depends on its neighbours', so the best few get a second try."""
    best = dict(start)

    def rank(product: str, tilings: list[Tiling | None]) -> list[Tiling | None]:
        unique = dict.fromkeys([best[product], *tilings])
        ranked = sorted(unique, key=lambda each: time(best | {product: each}))
        best[product] = ranked[0]
        return ranked

    shortlists = {product: rank(product, tilings)[:6] for product, tilings in candidates.items()}
    for product, tilings in shortlists.items():
        rank(product, [each._replace(release=when) for each in tilings[:2] if each for when in Release])
    for product, tilings in shortlists.items():
        release = best[product].release if best[product] else Release.AT_START
        rank(product, [each._replace(release=release) for each in tilings if each])
        rank(product, [best[product] and best[product]._replace(prefetch=count) for count in PREFETCHES])
    return best


def tune_experts(time: Callable[[Choice], float], candidates: list[Tiling]) -> Choice:
    best: Choice = dict.fromkeys(EXPERT_SHAPES, candidates[0])
    for product in EXPERT_SHAPES:
        times = {each: time(best | {product: each}) for each in candidates}
        best[product] = min(times, key=times.__getitem__)
    return best


def save(family: str, rows: int, best: Choice) -> None:
    table = {(each["family"], each["outputs"], each["inputs"]): each for each in json.loads(TABLE.read_text())}
    for product, (outputs, inputs) in SHAPES.items():
        blank = {"family": family, "outputs": outputs, "inputs": inputs, "gated": product == "gate_up", "by_rows": {}}
        entry = table.setdefault((family, outputs, inputs), blank)
        by_rows = entry["by_rows"] | {str(rows): best[product]}
        entry["by_rows"] = {count: by_rows[count] for count in sorted(by_rows, key=int)}
    TABLE.write_text("[\n" + ",\n".join(map(json.dumps, table.values())) + "\n]\n")


def usable_jobs(families: list[str], row_counts: list[int], expert_row_counts: list[int]) -> set[Job]:
    jobs = set()
    for family in families:
        for product, rows in itertools.product(SHAPES, row_counts):
            jobs |= {Job(family, product, each) for each in dense_candidates(family, product, rows)}
        for rows in expert_row_counts:
            jobs |= {Job(family, "experts", each) for each in expert_candidates(family, rows)}
    print(f"checking {len(jobs)} candidates")
    # Triton 3.6's cache keys depend on the order in which kernels are first hashed, so fix it for all the workers.
    hash((weight_only_gemm, fp8_gemm))
    # Similar jobs share a kernel. Shuffled, they seldom compile it at the same time.
    shuffled = random.sample(sorted(jobs), len(jobs))
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("fork")) as pool:
        return set(itertools.compress(shuffled, pool.map(is_usable, shuffled)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--families", nargs="+", choices=FORMAT_OF, default=list(FORMAT_OF))
    parser.add_argument("--rows", nargs="*", type=int, default=[1, 8, 16, 32, 64, 128, 256, 512])
    parser.add_argument("--expert-rows", nargs="*", type=int, default=[])
    given = parser.parse_args()
    usable = usable_jobs(given.families, given.rows, given.expert_rows)
    torch.set_default_device("cuda")

    for family in given.families:
        experts = ExpertLayers(FORMAT_OF[family])
        for rows in given.expert_rows:
            tilings = [each for each in expert_candidates(family, rows) if Job(family, "experts", each) in usable]
            best = tune_experts(functools.partial(experts.time, rows), tilings)
            print(f"{family} experts, {rows} rows: {experts.time(rows, best):.1f} us with {json.dumps(best)}")

    layers = {family: DenseLayers(FORMAT_OF[family]) for family in given.families}
    for rows, family in itertools.product(given.rows, given.families):
        start = {product: current_tiling(family, product, rows) for product in SHAPES}
        candidates = {
            product: [each for each in dense_candidates(family, product, rows) if Job(family, product, each) in usable]
            + [None] * (rows >= 128)
            for product in SHAPES
        }
        time = functools.partial(layers[family].time, rows)
        best = tune_dense(time, start, candidates)
        print(f"{family}, {rows} rows: {time(start):.1f} -> {time(best):.1f} us a layer")
        save(family, rows, best)


if __name__ == "__main__":
    main()
