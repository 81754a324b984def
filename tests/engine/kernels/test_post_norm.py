import torch

from engine.kernels.post_norm import add_rms_norm_torch, add_rms_norm_triton
from tests.engine.kernels.cases import assert_near


def test_add_rms_norm_matches_its_twin_and_works_in_place(dtype):
    residual = torch.randn(7, 200, dtype=dtype)
    x = (torch.randn(7, 2, 200, dtype=dtype) * 30)[:, 1]
    weight = torch.randn(200)
    expected = add_rms_norm_torch(residual.clone(), x, 1e-5, weight, 0.7)
    add_rms_norm_triton(residual, x, 1e-5, weight, 0.7)
    assert_near(residual, expected, dtype)
