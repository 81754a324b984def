"""Time layers with quantised weights against bf16 on this GPU.

    python -m benchmarks.quantized [--formats NAME ...] [--rows N ...] [--expert-rows N ...]

A dense layer has Qwen3-8B's shapes. Up to 512 rows it includes attention over 550 tokens, as in a decode round; beyond,
it is the products alone. Experts have Qwen3-30B-A3B's shapes. Neighbouring kernels overlap, so several layers with
distinct weights run as one CUDA graph. Figures are microseconds a layer, and the share of bf16's time.
"""

import argparse
import functools
from typing import Any

import torch
from torch import Tensor

from benchmarks.timing import microseconds, random_step
from engine.kernels.attention.paged import AttentionParams, attention
from engine.kernels.attention.rope import rope_store
from engine.kernels.gemm.experts import Routes, fused_experts, route
from engine.kernels.gemm.linear import linear
from engine.kernels.quantized.experts import quantized_experts, quantized_experts_tiled
from engine.kernels.quantized.four_bit import pack_four_bit
from engine.kernels.quantized.fp8 import pack_fp8
from engine.kernels.quantized.linear import quantized_linear, quantized_linear_tiled
from engine.kernels.quantized.tilings import Tiling

SHAPES = {"qkv": (6144, 4096), "output": (4096, 4096), "gate_up": (24576, 4096), "down": (4096, 12288)}
EXPERT_SHAPES = {"gate_up": (1536, 2048), "down": (2048, 768)}
NORMED = ("qkv", "gate_up")
EXPERTS = 128
CHOICES = 8
LAYERS = 4  # enough that their weights do not fit in L2
FORMATS = ("fp8", "fp8-row", "mxfp8", "int4", "awq", "nvfp4", "mxfp4")

Choice = dict[str, Tiling | None]
"""A tiling for each product, by its name."""


def random_weight(name: str, *shape: int) -> Any:
    """A weight in the named format whose outputs are about as large as its inputs."""
    *experts, outputs, inputs = shape
    size = inputs**-0.5
    if name == "bf16":
        return torch.randn(shape, dtype=torch.bfloat16) * size
    group_size = {"fp8-row": inputs, "mxfp8": 32, "nvfp4": 16, "mxfp4": 32}.get(name, 128)
    scales = (torch.rand(*experts, outputs, inputs // group_size) + 0.5) * size
    if "fp8" in name:
        codes = (torch.randn(shape, dtype=torch.bfloat16) * 64).clamp_(-448, 448).to(torch.float8_e4m3fn)
        if name == "fp8":
            scales = scales[..., ::128, :].repeat_interleave(128, -2)
        if name == "mxfp8":
            scales = scales.to(torch.float8_e8m0fnu).float()
        return pack_fp8(codes, scales / 64)
    codes = torch.randint(16, shape, dtype=torch.uint8)
    if name == "nvfp4":
        row_scales = torch.full(shape[:-1], size / 3)
        return pack_four_bit(codes, (scales / size).to(torch.float8_e4m3fn), e2m1=True, row_scales=row_scales)
    if name == "mxfp4":
        return pack_four_bit(codes, (scales / 3).to(torch.float8_e8m0fnu), e2m1=True)
    if name == "awq":
        return pack_four_bit(codes, (scales / 5).half(), torch.randint(6, 10, scales.shape))
    return pack_four_bit(codes, (scales / 5).bfloat16())


def random_routes(rows: int) -> Routes:
    return route(torch.randn(rows, EXPERTS), torch.ones(rows, dtype=torch.int32), CHOICES, True, slice(0, EXPERTS))


def product_options(product: str, residual: Tensor, norm_weight: Tensor | None) -> dict[str, Any]:
    if product not in NORMED:
        return {"residual": residual}
    options = {"norm_eps": 1e-6, "gated": product == "gate_up"}
    return options if norm_weight is None else options | {"norm_weight": norm_weight}


@functools.lru_cache(maxsize=1)
def _attention_state(rows: int) -> tuple[Any, ...]:
    segments = min(rows, 128)
    metadata, caches = random_step(segments, rows // segments, 550, 8, 128, LAYERS)
    return metadata, caches, torch.randn(1024, 128)


class DenseLayers:
    def __init__(self, name: str) -> None:
        self.name = name
        self.layers = [{key: random_weight(name, *shape) for key, shape in SHAPES.items()} for _ in range(LAYERS)]
        self.norm_weight = None if name == "bf16" else torch.ones(4096, dtype=torch.bfloat16)

    def time(self, rows: int, choice: Choice | None = None) -> float:
        """At the given tilings, or at the engine's own."""
        hidden, prefill_attended = torch.randn(2, rows, 4096, dtype=torch.bfloat16)

        def apply(product: str, layer: int, x: Tensor) -> Tensor:
            weight = self.layers[layer][product]
            options = product_options(product, hidden, self.norm_weight)
            if choice is not None:
                return quantized_linear_tiled(choice[product], x, weight, **options)
            return (linear if self.name == "bf16" else quantized_linear)(x, weight, **options)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            if rows > 512:
                return prefill_attended
            metadata, caches, rope = _attention_state(rows)
            queries = rope_store(qkv, metadata, rope, caches[layer], None, 1e-6)
            return attention(queries, metadata, caches[layer], AttentionParams())

        def run() -> None:
            for layer in range(LAYERS):
                apply("output", layer, attend(layer, apply("qkv", layer, hidden)))
                apply("down", layer, apply("gate_up", layer, hidden))

        return microseconds(run) / LAYERS


class ExpertLayers:
    def __init__(self, name: str) -> None:
        self.name = name
        self.layers = [[random_weight(name, EXPERTS, *shape) for shape in EXPERT_SHAPES.values()] for _ in range(2)]

    def time(self, rows: int, choice: Choice | None = None) -> float:
        """At the given tilings, or at the engine's own."""
        torch.manual_seed(rows)
        x, hidden = torch.randn(2, rows, 2048, dtype=torch.bfloat16)
        # A few rows read few experts, so it takes more steps to overflow L2.
        steps = [(random_routes(rows), *weights) for weights in self.layers * (4 if rows <= 8 else 1)]

        def run() -> None:
            for step in steps:
                if choice is not None:
                    quantized_experts_tiled(choice["gate_up"], choice["down"], x, *step, hidden)
                else:
                    (fused_experts if self.name == "bf16" else quantized_experts)(x, *step, hidden)

        return microseconds(run) / len(steps)


def report(title: str, kind: type[DenseLayers | ExpertLayers], names: list[str], row_counts: list[int]) -> None:
    print(f"{title + ', rows':14}" + "".join(f"{rows:>15}" for rows in row_counts))
    baseline: list[float] = []
    for name in ["bf16", *names]:
        layers = kind(name)
        times = [layers.time(rows) for rows in row_counts]
        baseline = baseline or times
        cells = (f"{own:8.1f} ({own / base:.2f})" for own, base in zip(times, baseline, strict=True))
        print(f"{name:14}" + "".join(cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rows", nargs="*", type=int, default=[1, 8, 32, 128, 512, 8192])
    parser.add_argument("--expert-rows", nargs="*", type=int, default=[1, 8, 32, 128, 512, 8192])
    given = parser.parse_args()
    torch.set_default_device("cuda")
    if given.rows:
        report("dense", DenseLayers, given.formats, given.rows)
    if given.expert_rows:
        report("experts", ExpertLayers, given.formats, given.expert_rows)


if __name__ == "__main__":
    main()
