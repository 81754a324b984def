"""Time attention's tilings on this GPU, beside the one that `attention_tiling` picks.

python -m benchmarks.attention
"""

import itertools

import torch

from benchmarks.timing import microseconds, random_step
from engine.kernels.attention import attention_tiled
from engine.kernels.tilings import AttentionTiling, attention_tiling

HEADS = ((8, 4, 128), (3, 3, 64))  # KV heads, group, head_dim
LOADS = ((1, 550), (8, 550), (32, 550), (128, 550), (1, 8000), (8, 8000))  # batch, context
LAYERS = 12


def report(kv_heads: int, group: int, dim: int, batch: int, context: int, width: int = 4) -> None:
    rows, pools = random_step(batch, width, context, kv_heads, dim, LAYERS)
    queries = torch.randn(batch * width, kv_heads * group * dim, dtype=torch.bfloat16)

    def cost(tiling: AttentionTiling) -> float:
        return microseconds(lambda: [attention_tiled(tiling, queries, rows, kv) for kv in pools]) / LAYERS

    picked = attention_tiling(batch * kv_heads, width * group, dim, 2)
    shapes = ((32, 2, 3), (32, 2, 5), (64, 2, 3), (64, 4, 3), (64, 4, 5), (128, 4, 3), (128, 4, 5))
    splits = [count for count in (1, 2, 4, 8, 16, 32) if count == 1 or count * batch * kv_heads <= 2048]
    others = [AttentionTiling(16, keys, count, *rest) for (keys, *rest), count in itertools.product(shapes, splits)]
    fastest = sorted((cost(each), tuple(each[1:])) for each in others)[:4]
    print(
        f"head_dim {dim}, batch {batch}, context {context}: {cost(picked):.1f} us at {tuple(picked[1:])};",
        *(f"{time:.1f} {tiling}" for time, tiling in fastest),
    )


if __name__ == "__main__":
    torch.set_default_device("cuda")
    for heads, load in itertools.product(HEADS, LOADS):
        report(*heads, *load)
