from dataclasses import replace

import pytest
import torch

from engine.kernels.attention import flash
from engine.kernels.attention.paged import AttentionParams, attention_tiled, attention_torch, attention_triton
from engine.kernels.attention.rope import KVCache
from engine.kernels.speculation.tree import tree_metadata_torch
from engine.kernels.tilings import AttentionTiling
from tests.engine.kernels.cases import assert_near, in_fp8, make_kv, make_rows, random_parents, without_nan

CASES = {
    "decode": ([0, 17, 200], 1, 3, 64, 16, 0),
    "verify": ([1, 62, 130], 5, 4, 128, 16, 0),
    "verify over several tiles": ([5, 90], 19, 4, 64, 1, 0),
    "scaled verify": ([1, 62], 5, 4, 16, 16, 0),
    "many rows": ([20], 37, 7, 16, 16, 0),
    "windowed verify": ([3, 150], 5, 2, 80, 4, 40),
    "a window of several blocks": ([255, 290], 5, 2, 16, 16, 131),
    "prefill beside decodes": ([70, 9, 0, 33, 1], [1, 1, 75, 20, 0], 3, 64, 16, 0),
    "windowed prefill": ([0, 100], [90, 7], 1, 16, 16, 24),
    "decode, wide heads": ([0, 150], 1, 4, 256, 16, 0),
    "verify, wide heads": ([1, 150], 9, 4, 256, 16, 0),
    "prefill, wide heads": ([70, 0], [1, 70], 4, 256, 16, 0),
    "windowed verify, sinks": ([50], 2, 2, 16, 4, 40),
    "prefill, sinks": ([0, 9], [7, 1], 3, 16, 16, 0),
    "block": ([1, 70], 16, 4, 64, 16, 0),
    "windowed block": ([2, 130], 6, 1, 64, 16, 20),
    "tree": ([1, 100], 64, 2, 16, 16, 0),
    "windowed tree, last level": ([20, 125], 4, 3, 64, 4, 30),
}


def build(case, dtype):
    context_lens, query_lens, group, head_dim, page_size, window = CASES[case]
    metadata = make_rows(context_lens, query_lens, page_size)
    if "block" in case:
        metadata = replace(metadata, span=query_lens)
    if "tree" in case:
        metadata = tree_metadata_torch(random_parents(len(context_lens), max(query_lens, 12)), metadata)
    queries = torch.randn(len(metadata.slot_mapping), 2 * group * head_dim, dtype=dtype)
    sinks = torch.randn(2 * group, dtype=dtype).float() * 3 if "sinks" in case else None
    return (
        queries,
        metadata,
        make_kv(metadata, 2, head_dim, dtype),
        AttentionParams(window, 0.1 if "scaled" in case else None, sinks),
    )


# These take the interpreter longest.
_LARGE_CASES = ("many rows", "tree", "verify over several tiles")


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case in _LARGE_CASES)) for case in CASES]
)
def test_attention_matches_its_twin(case, dtype):
    arguments = build(case, dtype)
    assert_near(attention_triton(*arguments), attention_torch(*arguments), dtype)


# The interpreter is slow, so a CPU runs one case for each path through the kernel.
_SLOW_FP8_CASES = [pytest.param(case, marks=pytest.mark.slow) for case in ("decode", "windowed verify", "tree")]
FP8_CASES = CASES if torch.cuda.is_available() else ["windowed prefill", *_SLOW_FP8_CASES]


@pytest.mark.parametrize("case", FP8_CASES)
def test_attention_over_an_fp8_cache_matches_its_twin(case, dtype):
    queries, metadata, kv, params = build(case, dtype)
    arguments = queries, metadata, in_fp8(kv), params
    assert_near(attention_triton(*arguments), attention_torch(*arguments), dtype)


def test_the_twin_reads_an_fp8_cache_as_codes_times_scales():
    queries, metadata, kv, params = build("verify", torch.float32)
    fp8 = in_fp8(kv)
    expanded = KVCache(fp8.keys.float() * fp8.scales[0, :, None], fp8.values.float() * fp8.scales[1, :, None])
    assert torch.equal(
        attention_torch(queries, metadata, fp8, params), attention_torch(queries, metadata, expanded, params)
    )


@pytest.mark.parametrize("splits", [1, 8])
@pytest.mark.parametrize("case", ["windowed verify", "many rows", "windowed verify, sinks"])
def test_splitting_the_keys_changes_nothing(case, splits):
    arguments = build(case, torch.float32)
    actual = attention_tiled(AttentionTiling(16, 16, splits, 4, 2), *arguments)
    assert_near(actual, attention_torch(*arguments), torch.float32)


@pytest.mark.parametrize("case", ["windowed verify", "windowed prefill", "windowed tree"])
def test_keys_before_the_window_are_not_read_where_their_pages_are_freed(case):
    metadata = make_rows([37], [5] if "prefill" in case else 5, page_size=4)
    if "tree" in case:
        metadata = tree_metadata_torch(random_parents(1, 5), metadata)
    queries = torch.randn(5, 2 * 2 * 16)
    kv = make_kv(metadata, 2, 16, torch.float32)
    params = AttentionParams(window=10)
    expected = attention_torch(queries, metadata, kv, params)

    passed_pages = metadata.page_tables.page_ids[metadata.slots[0], : (37 + 1 - 10) // 4]
    for plane in kv.planes():
        plane[passed_pages] = torch.nan
    metadata = replace(metadata, page_tables=replace(metadata.page_tables, frees_passed_pages=True), scratch={})
    assert_near(attention_torch(queries, metadata, kv, params), expected, torch.float32)
    actual = attention_tiled(AttentionTiling(16, 16, 2, 4, 2), queries, metadata, kv, params)
    assert_near(actual, expected, torch.float32)


@pytest.mark.gpu
@pytest.mark.skipif(not flash.is_installed(), reason="needs the flash extra")
@pytest.mark.parametrize("case", [case for case in CASES if "sinks" not in case])
def test_flash_attention_matches_triton(case):
    queries, metadata, kv, params = build(case, torch.bfloat16)
    arguments = queries, metadata, without_nan(kv), params
    assert_near(flash.flash_attention(*arguments), attention_triton(*arguments), torch.bfloat16)


def positions_seen(metadata, row, window):
    position = int(metadata.positions[row])
    first = max(position + 1 - window, 0) if window else 0
    if not metadata.span:
        return list(range(first, position + 1))
    segment = row // metadata.query_len
    base = int(metadata.seq_lens[row // metadata.query_len]) - metadata.span
    if metadata.parents is None:
        return list(range(first, base + metadata.span))
    path = [metadata.span - metadata.query_len + row % metadata.query_len]
    while (parent := int(metadata.parents[segment, path[-1]])) >= 0:
        path.append(parent)
    assert position == base + len(path) - 1
    return [*range(first, base), *(base + node for node in path)]


@pytest.mark.parametrize("case", CASES)
def test_the_twin_matches_attention_worked_row_by_row(case):
    queries, metadata, kv, params = build(case, torch.float32)
    size = metadata.page_tables.page_size
    head_dim = kv.keys.shape[-1]
    expected = []
    for row, (query, slot) in enumerate(zip(queries, metadata.token_slots.tolist(), strict=True)):
        seen = torch.tensor(positions_seen(metadata, row, params.window))
        keys, values = (plane[metadata.page_tables.page_ids[slot, seen // size], seen % size] for plane in kv.planes())
        scores = torch.einsum("hgd,khd->hgk", query.view(2, -1, head_dim), keys)
        scores *= params.softmax_scale or head_dim**-0.5
        if params.sinks is not None:
            scores = torch.cat([scores, params.sinks.view(2, -1, 1)], dim=-1)
        weights = scores.softmax(-1)[..., : len(seen)]
        expected.append(torch.einsum("hgk,khd->hgd", weights, values).flatten())
    assert_near(attention_torch(queries, metadata, kv, params), torch.stack(expected), torch.float32)
