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


@pytest.mark.parametrize("projected_rows", [2, 1])
def test_splits_are_merged_and_projected_without_reading_an_empty_one(projected_rows, dtype, monkeypatch):
    monkeypatch.setattr("engine.kernels.latent.heads._TILE_PARTS", 64)
    monkeypatch.setattr("engine.kernels.latent.heads.MAX_PROJECTED_ROWS", projected_rows)
    parts = torch.randn(2, 3, 4, RANK)
    log_sums = torch.randn(2, 3, 4)
    log_sums[0, :, 3] = -torch.inf
    value_up = make_value_up(3, dtype)
    shares = log_sums.exp2() / log_sums.exp2().sum(2, keepdim=True)
    expected = project_heads_torch((parts * shares[..., None]).sum(2).to(dtype), value_up)
    parts[0, :, 3] = torch.nan
    assert_near(project_parts(parts, log_sums, value_up), expected, dtype)
