import torch

from engine.kernels.norm import rms_norm_torch, rms_norm_triton
from tests.engine.kernels.cases import assert_near, ints


def test_rms_norm_matches_its_twin(dtype):
    x = torch.randn(7, 200, dtype=dtype) * 30
    weight = torch.randn(200, dtype=dtype)
    index = ints([6, 0, 0, 3])
    assert_near(rms_norm_triton(x, 1e-5), rms_norm_torch(x, 1e-5), dtype)
    wide = torch.zeros(4, 2, 200, dtype=dtype)
    rms_norm_triton(x, 1e-5, weight, index, wide[:, 1])
    assert_near(wide[:, 1], rms_norm_torch(x, 1e-5, weight, index), dtype)
    assert not wide[:, 0].any()
