import pytest
import torch

from engine.kernels.attention import attention_tiled, attention_torch, attention_triton
from engine.kernels.tilings import AttentionTiling
from tests.engine.kernels.cases import assert_near, make_kv, make_rows

CASES = {
    "decode": ([0, 17, 200], 1, 3, 64, 16, 0),
    "verify": ([1, 62, 130], 5, 4, 128, 16, 0),
    "verify over several tiles": ([5, 90], 19, 4, 64, 1, 0),
    "windowed verify": ([3, 150], 5, 2, 80, 4, 40),
    "prefill beside decodes": ([70, 9, 0, 33, 1], [1, 1, 75, 20, 0], 3, 64, 16, 0),
    "windowed prefill": ([0, 100], [90, 7], 1, 16, 16, 24),
}


def build(case, dtype):
    pasts, sizes, group, dim, page_size, window = CASES[case]
    rows = make_rows(pasts, sizes, page_size)
    return torch.randn(len(rows.cells), 2 * group * dim, dtype=dtype), rows, make_kv(rows, 2, dim, dtype), window


@pytest.mark.parametrize("case", CASES)
def test_attention_matches_its_twin(case, dtype):
    arguments = build(case, dtype)
    assert_near(attention_triton(*arguments), attention_torch(*arguments), dtype)


@pytest.mark.parametrize("splits", [1, 8])
def test_splitting_the_keys_changes_nothing(splits):
    arguments = build("windowed verify", torch.float32)
    actual = attention_tiled(AttentionTiling(16, 16, splits, 4, 2), *arguments)
    assert_near(actual, attention_torch(*arguments), torch.float32)


@pytest.mark.parametrize("case", CASES)
def test_the_twin_matches_attention_worked_row_by_row(case):
    queries, rows, kv, window = build(case, torch.float32)
    size, dim = rows.paging.page_size, kv.keys.shape[-1]
    expected = []
    for query, slot, position in zip(queries, rows.row_slots.tolist(), rows.positions.tolist(), strict=True):
        seen = torch.arange(position + 1)[-window:]
        keys, values = (pool[rows.paging.pages[slot, seen // size], seen % size] for pool in kv)
        weights = (torch.einsum("hgd,khd->hgk", query.view(2, -1, dim), keys) / dim**0.5).softmax(-1)
        expected.append(torch.einsum("hgk,khd->hgd", weights, values).flatten())
    assert_near(attention_torch(queries, rows, kv, window), torch.stack(expected), torch.float32)
