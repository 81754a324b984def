import pytest
import torch

from engine.kernels.gemm.activation import GEGLU, SWIGLU, Activation, activate_torch, activate_triton
from tests.engine.kernels.cases import assert_near


@pytest.mark.parametrize(
    "activation", [SWIGLU, GEGLU, Activation("clamped_swiglu", 1.702, 2.0)], ids=lambda each: each.kind
)
def test_an_activation_matches_its_twin_and_keeps_nan(activation, dtype):
    x = torch.randn(3, 2 * 1100, dtype=dtype) * 2
    assert_near(activate_triton(x, activation), activate_torch(x, activation), dtype)
    x[0, 5] = torch.nan  # a gate
    x[1, 1100 + 7] = torch.nan  # an up projection
    for activate in (activate_torch, activate_triton):
        assert activate(x, activation).isnan().nonzero().tolist() == [[0, 5], [1, 7]]
