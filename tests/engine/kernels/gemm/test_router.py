import pytest
import torch

from engine.kernels.gemm.router import norm_and_score_torch, norm_and_score_triton
from tests.engine.kernels.cases import assert_near


@pytest.mark.parametrize("float32_router", [False, True])
def test_norm_and_score_matches_its_twin(float32_router, dtype):
    router = torch.randn(7, 44, dtype=torch.float32 if float32_router else dtype)
    bias = None if float32_router else torch.randn(7, dtype=dtype)
    arguments = (torch.randn(3, 44, dtype=dtype), 1e-2, torch.randn(44), router, bias)
    for actual, expected in zip(norm_and_score_triton(*arguments), norm_and_score_torch(*arguments), strict=True):
        assert_near(actual, expected, dtype)
