"""What the kernel benchmarks share."""

import functools
from collections.abc import Callable
from itertools import pairwise

import torch

from engine.kernels.attention.rope import KVCache
from engine.kernels.attention.slot_mapping import build_metadata
from engine.metadata import VERIFY_KINDS, BatchMetadata, PageTables


@functools.cache
def _capture_state() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream, and a graph that keeps one memory pool alive for all the others."""
    keeper = torch.cuda.CUDAGraph()
    with torch.cuda.graph(keeper):
        torch.zeros(1, device="cuda")
    return torch.cuda.Stream(), keeper


def microseconds(work: Callable[[], object], replays: int = 7) -> float:
    """The median time of `work` as a CUDA graph."""
    stream, keeper = _capture_state()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
        graph.capture_begin(keeper.pool())
        work()
        graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for event in events:
            graph.replay()
            event.record()
    stream.synchronize()
    milliseconds = sorted(start.elapsed_time(end) for start, end in pairwise(events))
    return 1000 * milliseconds[replays // 2]


def random_step(
    segments: int, query_len: int, context: int, kv_heads: int, head_dim: int, layers: int, fp8: bool = False
) -> tuple[BatchMetadata, list[KVCache]]:
    """Segments of `query_len` rows after `context` tokens each, in scattered pages, and each layer's cache."""
    pages = (context + query_len) // 16 + 1
    page_ids = torch.randperm(segments * pages, dtype=torch.int32).view(segments, pages)
    page_tables = PageTables(torch.full((segments,), context, dtype=torch.int32), page_ids, 16)
    metadata = build_metadata(
        torch.arange(segments, dtype=torch.int32), page_tables, VERIFY_KINDS, segments * query_len
    )

    def random_cache() -> KVCache:
        planes = torch.randn(2, segments * pages, 16, kv_heads, head_dim, dtype=torch.bfloat16)
        return KVCache(*planes.to(torch.float8_e4m3fn), torch.ones(2, kv_heads)) if fp8 else KVCache(*planes)

    return metadata, [random_cache() for _ in range(layers)]
