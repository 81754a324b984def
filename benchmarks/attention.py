"""Time attention on this GPU: the tiling that `attention_tiling` picks, FlashAttention 3, and other tilings.

python -m benchmarks.attention
"""

import itertools
from functools import partial

import torch

from benchmarks.timing import microseconds, random_step
from engine.kernels.attention import flash
from engine.kernels.attention.paged import AttentionBackend, AttentionParams, attention_tiled
from engine.kernels.attention.slot_mapping import build_metadata
from engine.kernels.tilings import AttentionTiling, attention_tiling
from engine.metadata import PREFILL_KINDS

HEADS = ((8, 4, 128), (3, 3, 64))  # KV heads, group, head_dim
CONTEXTS = ((1, 550), (8, 550), (32, 550), (128, 550), (1, 8000), (8, 8000))
# Batch, context and rows a request. With no context, the step is a prefill.
LOADS = [(*load, width) for width in (4, 16) for load in CONTEXTS] + [(1, 0, 512), (16, 0, 512), (1, 0, 8000)]
SHAPES = ((32, 2, 3), (32, 4, 5), (64, 2, 3), (64, 4, 2), (64, 4, 3), (64, 4, 5), (128, 4, 3))  # keys, warps, stages
PREFILL_SHAPES = ((64, 64, 4, 2), (64, 64, 4, 3), (128, 64, 4, 2), (128, 64, 8, 3), (128, 128, 8, 2), (128, 128, 8, 3))
LAYERS = 12


def rivals(picked: AttentionTiling, streams: int, prefill: bool) -> list[AttentionTiling]:
    if prefill:
        return [AttentionTiling(rows, keys, 1, *rest) for rows, keys, *rest in PREFILL_SHAPES]
    splits = [count for count in (1, 2, 4, 8, 16, 32) if count == 1 or count * streams <= 2048]
    return [AttentionTiling(picked.rows, keys, n, *rest) for (keys, *rest), n in itertools.product(SHAPES, splits)]


def report(kv_heads: int, group: int, dim: int, batch: int, context: int, width: int, search: bool = True) -> None:
    rows, pools = random_step(batch, width, context, kv_heads, dim, LAYERS)
    if not context:
        rows = build_metadata(rows.slots, rows.page_tables, PREFILL_KINDS, batch * width, rows.cu_seqlens_q)
    queries = torch.randn(batch * width, kv_heads * group * dim, dtype=torch.bfloat16)

    def cost(attend: AttentionBackend) -> float:
        return microseconds(lambda: [attend(queries, rows, kv, AttentionParams()) for kv in pools]) / LAYERS

    picked = attention_tiling(batch * kv_heads, rows.query_len * group, dim, 2)
    others = rivals(picked, batch * kv_heads, not context) if search else []
    print(
        f"head_dim {dim}, batch {batch}, context {context}, {width} rows:",
        f"{cost(partial(attention_tiled, picked)):.1f} us at {tuple(picked)};",
        f"flash {cost(flash.flash_attention):.1f};" if flash.is_installed() else "",
        *(f"{us:.1f} {each}" for us, each in sorted((cost(partial(attention_tiled, t)), tuple(t)) for t in others)[:4]),
        flush=True,
    )


if __name__ == "__main__":
    torch.set_default_device("cuda")
    for heads, load in itertools.product(HEADS, LOADS):
        report(*heads, *load)
