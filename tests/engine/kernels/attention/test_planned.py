"""Attention that reads shared prefixes once, against the twin's attention that shares nothing."""

from dataclasses import replace

import pytest
import torch

from engine.kernels.attention import paged
from engine.kernels.attention.paged import AttentionParams, attention_torch, attention_triton
from engine.kernels.attention.planned import PlannedTiling, attend_planned
from engine.kernels.attention.slot_mapping import build_metadata_torch
from engine.kernels.speculation.tree import tree_metadata_torch
from tests.engine.kernels.cases import assert_near, in_fp8, make_kv, make_rows, random_parents

ON_GPU = torch.cuda.is_available()
# Context lengths, query lengths, each segment's prefix as (id, length), KV heads, group and head size.
CASES = {
    "decode": ([70, 9, 40, 64, 33], 1, [(7, 64), None, (3, 32), (7, 64), (3, 32)], 1, 3, 16),
    "verify, sinks": ([50, 48], 5, [(1, 48)] * 2, 2, 2, 16),
    "ragged, with a prefix's writer": ([50, 20, 48, 3, 1], [1, 35, 4, 2, 0], [(1, 48)] * 3 + [None] * 2, 1, 2, 16),
    "tree": ([48, 60], 6, [(1, 48)] * 2, 1, 3, 16),
    "tree, last level": ([56, 60], 4, [(1, 48)] * 2, 1, 1, 16),
    "block": ([32, 40], 7, [(1, 32)] * 2, 1, 7, 16),
    "one sharer, and a length that ends inside a block": ([100, 5], 1, [(1, 56), None], 1, 5, 80),
}
if ON_GPU:
    CASES |= {
        "agents": ([2100 + 9 * n for n in range(33)], [1] * 32 + [300], [(5, 2048)] * 33, 4, 8, 128),
        "many groups": ([600 + n for n in range(60)], 4, [(n % 20, 320 + n % 20 * 8) for n in range(60)], 3, 3, 64),
        "large step": ([900, 800, 512, 0], [1, 16, 700, 600], [(1, 512)] * 3 + [None], 2, 4, 128),
        "tree of 64": ([700, 800, 900], 64, [(1, 640)] * 3, 2, 4, 128),
        "wide heads": ([700, 800, 900], [1, 5, 70], [(1, 640)] * 3, 2, 8, 256),
        "widest heads": ([700, 800], 2, [(1, 640)] * 2, 1, 8, 512),
    }
SMALL_TILES = PlannedTiling(32, 16, 4, 2, pages_ahead=True, items_per_processor=1, min_item_keys=16, merge_parts=2)


def build(context_lens, query_lens, prefixes, kv_heads, group, head_dim, dtype=torch.float32, name=""):
    """The arguments of attention, and the same metadata with the table of shared prefixes."""
    plain = make_rows(context_lens, query_lens, page_size=8)
    tables = plain.page_tables
    table = torch.zeros(len(tables.page_ids), 2, dtype=torch.int32)
    owners = {}
    for slot, prefix in zip(plain.slots.tolist(), prefixes, strict=True):
        if prefix is not None:
            table[slot] = torch.tensor(prefix)
            tables.page_ids[slot, : prefix[1] // 8] = tables.page_ids[owners.setdefault(prefix, slot), : prefix[1] // 8]
    offsets = None if plain.query_len else plain.cu_seqlens_q
    plain = build_metadata_torch(plain.slots, tables, plain.kinds, len(plain.positions), offsets)
    if name.startswith("block"):
        plain = replace(plain, span=query_lens)
    if name.startswith("tree"):
        plain = tree_metadata_torch(random_parents(len(context_lens), 12 if "last" in name else query_lens), plain)
    queries = torch.randn(len(plain.positions), kv_heads * group * head_dim, dtype=dtype)
    sinks = torch.randn(kv_heads * group, dtype=dtype).float() * 3 if "sinks" in name else None
    sharing = replace(plain, page_tables=replace(tables, shared_prefixes=table), scratch={})
    return (queries, plain, make_kv(plain, kv_heads, head_dim, dtype), AttentionParams(sinks=sinks)), sharing


@pytest.mark.parametrize("case", CASES)
def test_the_twin_gives_the_same_with_shared_prefixes(case):
    (queries, plain, kv, params), sharing = build(*CASES[case], name=case)
    expected = attention_torch(queries, plain, kv, params)
    assert_near(attention_torch(queries, sharing, kv, params), expected, torch.float32)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (index > 2)) for index, case in enumerate(CASES)]
)
def test_small_items_match_the_twin(case):
    (queries, plain, kv, params), sharing = build(*CASES[case], name=case)
    out = torch.full_like(queries, torch.nan)
    attend_planned(SMALL_TILES, out, queries, sharing, kv, params, len(queries))
    assert_near(out, attention_torch(queries, plain, kv, params), torch.float32)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("case", CASES if ON_GPU else [pytest.param("verify, sinks", marks=pytest.mark.slow)])
def test_attention_with_shared_prefixes_matches_its_twin(case, dtype, fp8):
    (queries, plain, kv, params), sharing = build(*CASES[case], dtype, case)
    kv = in_fp8(kv) if fp8 else kv
    assert_near(attention_triton(queries, sharing, kv, params), attention_torch(queries, plain, kv, params), dtype)


@pytest.mark.parametrize("attend", [attention_torch, attention_triton])
def test_a_shared_prefix_is_read_through_one_requests_pages_alone(attend):
    (queries, plain, kv, params), sharing = build([130, 129], 1, [(1, 128)] * 2, 1, 2, 16)
    expected = attention_torch(queries, plain, kv, params)
    unwritten_page = plain.page_tables.page_ids[0, 0]
    sharing.page_tables.page_ids[sharing.slots[1], : 128 // 8] = unwritten_page
    assert_near(attend(queries, sharing, kv, params), expected, torch.float32)


@pytest.mark.parametrize("attend", [attention_torch, attention_triton])
def test_a_windowed_layer_declines_shared_prefixes(attend):
    (queries, plain, kv, _), sharing = build([70, 65], 1, [(1, 64)] * 2, 1, 2, 16)
    params = AttentionParams(window=20)
    assert_near(attend(queries, sharing, kv, params), attention_torch(queries, plain, kv, params), torch.float32)


def test_a_large_step_gives_short_and_long_segments_to_different_kernels(monkeypatch):
    monkeypatch.setattr(paged, "_MAX_PLANNED_ROWS", 8)
    monkeypatch.setattr(paged, "_SHORT_SEGMENT", 4)
    (queries, plain, kv, params), sharing = build([70, 65, 64], [1, 4, 5], [(1, 64)] * 3, 1, 2, 16)
    expected = attention_torch(queries, plain, kv, params)
    assert_near(attention_triton(queries, sharing, kv, params), expected, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize(("kv_heads", "group", "query_len"), [(8, 4, 1), (8, 4, 4), (4, 8, 1), (1, 4, 1)])
@pytest.mark.parametrize("context_len", [5, 550, 32_001])
def test_one_request_is_split_over_the_whole_gpu(context_len, kv_heads, group, query_len):
    (queries, plain, kv, params), _ = build([context_len], query_len, [None], kv_heads, group, 128, torch.bfloat16)
    queries *= 4
    expected = attention_torch(queries.float(), plain, type(kv)(kv.keys.float(), kv.values.float()), params)
    assert_near(attention_triton(queries, plain, kv, params).float(), expected, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("query_lens", [1, 5, [1, 5, 300], [1, 5, 1100]], ids=str)
@pytest.mark.parametrize("shares", [False, True])
def test_contexts_of_32000_tokens_and_more_match_the_twin(query_lens, shares, dtype):
    (queries, plain, kv, params), sharing = build(
        [131_000, 32_000, 40_003], query_lens, [(1, 32_000)] * 3, 2, 4, 128, dtype
    )
    # Sharp scores let a few keys decide each output, so that one wrong block among hundreds would show.
    queries *= 4
    actual = attention_triton(queries, sharing if shares else plain, kv, params)
    widened = type(kv)(kv.keys.float(), kv.values.float())
    expected = attention_torch(queries.float(), plain, widened, params)
    assert_near(actual.float(), expected, dtype)
