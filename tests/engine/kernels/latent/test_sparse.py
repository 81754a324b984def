import pytest
import torch

from engine.kernels.latent.dense import latent_attention_torch
from engine.kernels.latent.selection import select_tokens_torch, select_tokens_triton
from engine.kernels.latent.sparse import sparse_attention_torch, sparse_attention_triton
from tests.engine.kernels.cases import assert_near, make_rows
from tests.engine.kernels.latent.cases import (
    RANK,
    ROPE_DIM,
    make_plane,
    make_published_sizes,
    make_queries,
    make_step,
    make_value_up,
    steps,
)

INDEX_HEADS = 3
INDEX_DIM = 20


def make_indexer_inputs(metadata, dtype=torch.float32, kv_dtype=torch.float32):
    """Small integers, so that every score is exact in any order of summing, and many are tied."""
    rows = len(metadata.positions)
    queries = torch.randint(-2, 3, (rows, INDEX_HEADS, INDEX_DIM)).to(dtype)
    head_weights = torch.randint(-2, 3, (rows, 1 + INDEX_HEADS)).to(dtype)[:, 1:]
    plane = make_plane(metadata, INDEX_DIM, torch.float32).round().to(kv_dtype)
    return queries, head_weights, metadata, plane


def selected(selection):
    return [row[:count] for row, count in zip(selection.kv_indices.tolist(), selection.counts.tolist(), strict=True)]


def check_selection(inputs, top_k):
    assert selected(select_tokens_triton(*inputs, top_k)) == selected(select_tokens_torch(*inputs, top_k))


@pytest.mark.parametrize("case", steps("decode", "tree, last level"))
def test_the_selection_equals_its_twins_ties_included(case, monkeypatch):
    monkeypatch.setattr("engine.kernels.latent.selection.MAX_SCORE_BYTES", 1500)  # a few rows at a time
    check_selection(make_indexer_inputs(make_step(case)[0]), 17)


@pytest.mark.slow
@pytest.mark.parametrize("fp8", [False, True])
def test_the_selection_equals_its_twins_in_each_type(dtype, fp8):
    check_selection(make_indexer_inputs(make_rows([70], 1), dtype, torch.float8_e4m3fn if fp8 else dtype), 19)


@pytest.mark.gpu
@pytest.mark.parametrize("query_lens", [1, 4, [1, 300, 2, 1]], ids=str)
def test_the_selection_equals_its_twins_at_long_contexts(query_lens):
    check_selection(make_indexer_inputs(make_rows([40000, 1900, 2047, 5001], query_lens)), 2048)


@pytest.mark.parametrize("sign", [pytest.param(1, marks=pytest.mark.slow), -1])
@pytest.mark.parametrize("spread", [pytest.param(2, marks=pytest.mark.slow), 300, 70000])
def test_scores_that_differ_only_in_their_last_bytes_are_told_apart(spread, sign):
    queries, head_weights, _, plane = inputs = make_indexer_inputs(make_rows([90], 1))
    queries.zero_()[0, 0, 0] = 1
    head_weights.fill_(sign)
    last_bits = 0x3F800100 - torch.randint(spread, plane.shape[:2], dtype=torch.int32)
    plane[:, :, 0] = last_bits.view(torch.float32)
    check_selection(inputs, 23)


def test_a_pad_row_with_nan_scores_selects_only_its_own_entries():
    queries, head_weights, metadata, plane = inputs = make_indexer_inputs(make_rows([30, 40], 1))
    own_entries = selected(select_tokens_torch(*inputs, 99))[0]
    expected = selected(select_tokens_torch(*inputs, 11))[1]
    head_weights[0] = torch.nan
    pad_row, real_row = selected(select_tokens_triton(queries, head_weights, metadata, plane, 11))
    assert set(pad_row) <= set(own_entries)
    assert real_row == expected


@pytest.mark.parametrize("case", ["decode", "prefill beside decodes", "tree", "tree, last level"])
def test_selecting_every_token_gives_dense_attention(case):
    metadata, heads = make_step(case)
    plane = make_plane(metadata, RANK + ROPE_DIM, torch.float32)
    queries = make_queries(metadata, heads, torch.float32)
    everything = select_tokens_torch(*make_indexer_inputs(metadata), 101)
    value_up = make_value_up(heads, torch.float32)
    expected = latent_attention_torch(plane, queries, metadata, 0.2, value_up)
    assert_near(sparse_attention_torch(plane, queries, everything, 0.2, value_up), expected, torch.float32)


@pytest.mark.parametrize(
    ("case", "fp8"), [("decode", True), pytest.param("tree, last level", False, marks=pytest.mark.slow)]
)
def test_sparse_attention_matches_its_twin_and_reads_only_the_selected_entries(case, fp8, dtype):
    metadata, heads = make_step(case)
    selection = select_tokens_torch(*make_indexer_inputs(metadata), 37)
    plane = make_plane(metadata, RANK + ROPE_DIM, torch.float32)
    unselected = torch.ones(plane.shape[:2], dtype=torch.bool)
    unselected.view(-1)[[index for row in selected(selection) for index in row]] = False
    plane[unselected] = torch.nan
    plane = plane.to(torch.float8_e4m3fn if fp8 else dtype)
    arguments = (plane, make_queries(metadata, heads, dtype), selection, 0.2, make_value_up(heads, dtype))
    assert_near(sparse_attention_triton(*arguments), sparse_attention_torch(*arguments), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("query_lens", "kv_dtype"), [(1, torch.bfloat16), ([1, 90], torch.float8_e4m3fn)], ids=str)
def test_the_selection_and_sparse_attention_match_their_twins_at_published_sizes(query_lens, kv_dtype):
    metadata = make_rows([9001, 2000], query_lens)
    rows = len(metadata.positions)
    index_queries = torch.randint(-2, 3, (rows, 32, 128)).bfloat16()
    head_weights = torch.randint(-2, 3, (rows, 32)).bfloat16()
    inputs = (index_queries, head_weights, metadata, make_plane(metadata, 128, torch.float32).round().to(kv_dtype))
    check_selection(inputs, 2048)
    plane, queries, value_up = make_published_sizes(metadata, 64, kv_dtype)
    arguments = (plane, queries, select_tokens_triton(*inputs, 2048), 0.06, value_up)
    assert_near(sparse_attention_triton(*arguments), sparse_attention_torch(*arguments), torch.bfloat16)
