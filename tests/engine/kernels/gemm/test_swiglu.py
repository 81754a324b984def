import torch

from engine.kernels.gemm.swiglu import swiglu_torch, swiglu_triton
from tests.engine.kernels.cases import assert_near


def test_swiglu_matches_its_twin(dtype):
    x = torch.randn(3, 2 * 2100, dtype=dtype)
    assert_near(swiglu_triton(x), swiglu_torch(x), dtype)
