import pytest
import torch

from engine.kernels.gemm.expert_product import expert_product
from engine.kernels.gemm.experts import route_torch
from engine.kernels.gemm.swiglu import swiglu_torch
from engine.kernels.tilings import Tiling
from tests.engine.kernels.cases import assert_near


@pytest.mark.parametrize("tiling", [Tiling(16, 32, 64, 4, 3), Tiling(64, 64, 64, 4, 3)], ids=["few rows", "many rows"])
@pytest.mark.parametrize("gated", [True, False])
def test_each_pair_is_multiplied_by_its_own_expert(tiling, gated, dtype):
    rows = tiling.rows + 6
    logits = torch.randn(rows, 3)
    logits[:, 0] += 9  # so that one expert has more than a tile
    routes = route_torch(logits, torch.ones(rows, dtype=torch.int32), 2, True, slice(0, 3))
    weight = torch.randn(3, 80, 72, dtype=dtype) / 8
    bias = None if gated else torch.randn(3, 80, dtype=dtype)
    x = torch.randn(rows if gated else 2 * rows, 72, dtype=dtype)

    actual = expert_product(tiling, x, weight, bias, routes.counts, routes.pairs, 2, gated)

    chosen = logits.topk(2).indices.flatten()
    inputs = x.repeat_interleave(2, dim=0) if gated else x
    expected = torch.einsum("pnk,pk->pn", weight[chosen].float(), inputs.float())
    expected = swiglu_torch(expected) if gated else expected + bias[chosen]
    assert_near(actual, expected.to(dtype), dtype)
