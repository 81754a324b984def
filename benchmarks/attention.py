"""Time attention on this GPU: as the engine runs it, FlashAttention 3, and the tiled kernel at several tilings.

python -m benchmarks.attention [--fp8-cache]
"""

import argparse
import itertools
from functools import partial

import torch

from benchmarks.timing import microseconds, random_step
from engine.kernels.attention import flash
from engine.kernels.attention.paged import AttentionBackend, AttentionParams, attention_tiled, attention_triton
from engine.kernels.attention.slot_mapping import build_metadata
from engine.kernels.tilings import AttentionTiling, attention_tiling
from engine.metadata import PREFILL_KINDS

HEADS = ((8, 4, 128), (3, 3, 64))  # KV heads, group, head_dim
CONTEXTS = ((1, 550), (8, 550), (32, 550), (128, 550), (1, 8000), (8, 8000))
# Batch, context and rows a request. With no context, the step is a prefill.
LOADS = [(*load, query_len) for query_len in (1, 4, 16) for load in CONTEXTS] + [
    (1, 0, 512),
    (16, 0, 512),
    (1, 0, 8000),
]
SHAPES = (
    (32, 2, 3),
    (32, 4, 5),
    (64, 2, 3),
    (64, 4, 2),
    (64, 4, 3),
    (64, 4, 5),
    (128, 4, 3),
    (128, 4, 5),
)  # keys, warps, stages
PREFILL_SHAPES = ((64, 64, 4, 2), (64, 64, 4, 3), (128, 64, 4, 2), (128, 64, 8, 3), (128, 128, 8, 2), (128, 128, 8, 3))
LAYERS = 12


def rivals(picked: AttentionTiling, kv_streams: int, prefill: bool) -> list[AttentionTiling]:
    if prefill:
        return [AttentionTiling(rows, keys, 1, *rest) for rows, keys, *rest in PREFILL_SHAPES]
    splits = [count for count in (1, 2, 4, 8, 16, 32) if count == 1 or count * kv_streams <= 2048]
    return [AttentionTiling(picked.rows, keys, n, *rest) for (keys, *rest), n in itertools.product(SHAPES, splits)]


def report(
    kv_heads: int,
    group: int,
    head_dim: int,
    batch: int,
    context: int,
    query_len: int,
    search: bool = True,
    fp8: bool = False,
) -> None:
    metadata, caches = random_step(batch, query_len, context, kv_heads, head_dim, LAYERS, fp8)
    if not context:
        metadata = build_metadata(
            metadata.slots, metadata.page_tables, PREFILL_KINDS, batch * query_len, metadata.cu_seqlens_q
        )
    queries = torch.randn(batch * query_len, kv_heads * group * head_dim, dtype=torch.bfloat16)

    def cost(attend: AttentionBackend) -> float:
        return microseconds(lambda: [attend(queries, metadata, kv, AttentionParams()) for kv in caches]) / LAYERS

    picked = attention_tiling(batch * kv_heads, metadata.query_len * group, head_dim, 2, fp8)
    others = rivals(picked, batch * kv_heads, not context) if search else []
    print(
        f"head_dim {head_dim}, batch {batch}, context {context}, {query_len} rows:",
        f"{cost(attention_triton):.1f} us;",
        f"tiled {cost(partial(attention_tiled, picked)):.1f} at {tuple(picked)};",
        f"flash {cost(flash.flash_attention):.1f};" if flash.is_installed() and not fp8 else "",
        *(f"{us:.1f} {each}" for us, each in sorted((cost(partial(attention_tiled, t)), tuple(t)) for t in others)[:4]),
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fp8-cache", action="store_true")
    given = parser.parse_args()
    torch.set_default_device("cuda")
    for heads, load in itertools.product(HEADS, LOADS):
        report(*heads, *load, fp8=given.fp8_cache)
