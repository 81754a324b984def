import pytest
import torch

from engine.kernels.latent.heads import absorb_queries_torch, absorb_queries_triton, project_heads_torch, project_parts
from tests.engine.kernels.cases import assert_near
from tests.engine.kernels.latent.cases import RANK, ROPE_DIM, make_rotation, make_value_up


@pytest.mark.parametrize(("rows", "interleaved"), [(1, True), (19, False)])
def test_absorb_queries_matches_its_twin(rows, interleaved, dtype):
    queries = torch.randn(rows, 3, 18 + ROPE_DIM, dtype=dtype)
    positions = torch.randint(40, (rows,), dtype=torch.int32)
    arguments = (queries, torch.randn(3, RANK, 18, dtype=dtype), positions, make_rotation(interleaved))
    for actual, expected in zip(absorb_queries_triton(*arguments), absorb_queries_torch(*arguments), strict=True):
        assert_near(actual, expected, dtype)


@pytest.mark.parametrize(("merged_queries", "projected_rows"), [(6, 2), (5, 2), (5, 1)])
def test_each_way_to_merge_splits_and_project_them_gives_the_same(merged_queries, projected_rows, dtype, monkeypatch):
    monkeypatch.setattr("engine.kernels.latent.heads.MAX_MERGED_QUERIES", merged_queries)
    monkeypatch.setattr("engine.kernels.latent.heads.MAX_PROJECTED_ROWS", projected_rows)
    parts = torch.randn(2, 3, 4, RANK)
    log_sums = torch.randn(2, 3, 4)
    value_up = make_value_up(3, dtype)
    shares = log_sums.exp2() / log_sums.exp2().sum(2, keepdim=True)
    expected = project_heads_torch((parts * shares[..., None]).sum(2).to(dtype), value_up)
    assert_near(project_parts(parts, log_sums, value_up), expected, dtype)
