import torch

from engine.kernels.attention.rope import KVCache
from engine.kernels.attention.slot_mapping import build_metadata_torch
from engine.metadata import DECODE_KINDS, PREFILL_KINDS, VERIFY_KINDS, PageTables

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def assert_near(actual, expected, dtype):
    """By each row's relative error, which NaN never passes."""
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    error = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-6)
    assert bool((error < TOLERANCE[dtype]).all()), error.max()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def make_rows(context_lens, query_lens, page_size=16, build_metadata=build_metadata_torch, offset=0):
    """Segments in scattered slots and pages. `query_lens` is a list, or one length for all."""
    count = len(context_lens)
    uniform = isinstance(query_lens, int)
    query_lens = [query_lens] * count if uniform else query_lens
    max_pages = (max(context_lens) + max(query_lens) + 4) // page_size + 1
    generator = torch.Generator().manual_seed(0)
    pages = torch.randperm((count + 1) * max_pages, generator=generator, device="cpu").view(count + 1, max_pages)
    page_tables = PageTables(ints([1, *reversed(context_lens)]), ints(pages.tolist()), page_size)
    cu_seqlens_q = None if uniform else ints([0, *query_lens]).cumsum(0, dtype=torch.int32)
    kinds = PREFILL_KINDS if not uniform else VERIFY_KINDS if query_lens[0] > 1 else DECODE_KINDS
    return build_metadata(ints(range(count, 0, -1)), page_tables, kinds, sum(query_lens), cu_seqlens_q, offset)


def make_kv(metadata, kv_heads, head_dim, dtype):
    """Random where the segments have rows, and NaN everywhere else."""
    page_tables = metadata.page_tables
    pool = torch.full(
        (2, page_tables.page_ids.numel(), page_tables.page_size, kv_heads, head_dim), torch.nan, dtype=dtype
    )
    for slot, end in zip(metadata.slots.tolist(), metadata.seq_lens.tolist(), strict=True):
        positions = torch.arange(end)
        pages = page_tables.page_ids[slot, positions // page_tables.page_size]
        pool[:, pages, positions % page_tables.page_size] = torch.randn(2, end, kv_heads, head_dim, dtype=dtype)
    return KVCache(*pool)


def random_parents(segments, nodes):
    return (torch.rand(segments, nodes) * torch.arange(nodes)).int() - (torch.arange(nodes) == 0).int()


def without_nan(kv):
    return KVCache(kv.keys.nan_to_num(1), kv.values.nan_to_num(1))


def in_fp8(kv):
    """About the same keys and values as an FP8 cache, with a different scale for each head."""
    scales = (torch.rand(2, kv.keys.shape[2]) + 1) / 100
    keys, values = ((plane / scale[:, None]).clamp(-448, 448) for plane, scale in zip(kv.planes(), scales, strict=True))
    return KVCache(keys.to(torch.float8_e4m3fn), values.to(torch.float8_e4m3fn), scales)
