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


def make_rows(pasts, sizes, page_size=16, build_metadata=build_metadata_torch, offset=0):
    """Segments in scattered slots and pages. `sizes` is a list, or one width for all."""
    count, uniform = len(pasts), isinstance(sizes, int)
    sizes = [sizes] * count if uniform else sizes
    width = (max(pasts) + max(sizes) + 4) // page_size + 1
    generator = torch.Generator().manual_seed(0)
    pages = torch.randperm((count + 1) * width, generator=generator, device="cpu").view(count + 1, width)
    page_tables = PageTables(ints([1, *reversed(pasts)]), ints(pages.tolist()), page_size)
    cu_seqlens_q = None if uniform else ints([0, *sizes]).cumsum(0, dtype=torch.int32)
    kinds = PREFILL_KINDS if not uniform else VERIFY_KINDS if sizes[0] > 1 else DECODE_KINDS
    return build_metadata(ints(range(count, 0, -1)), page_tables, kinds, sum(sizes), cu_seqlens_q, offset)


def make_kv(rows, kv_heads, dim, dtype):
    """Random where the segments have rows, and NaN everywhere else."""
    page_tables = rows.page_tables
    pool = torch.full((2, page_tables.page_ids.numel(), page_tables.page_size, kv_heads, dim), torch.nan, dtype=dtype)
    for slot, end in zip(rows.slots.tolist(), rows.seq_lens.tolist(), strict=True):
        held = torch.arange(end)
        pages = page_tables.page_ids[slot, held // page_tables.page_size]
        pool[:, pages, held % page_tables.page_size] = torch.randn(2, end, kv_heads, dim, dtype=dtype)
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
