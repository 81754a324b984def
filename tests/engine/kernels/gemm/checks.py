import torch

from engine.kernels.gemm.linear import linear_torch
from tests.engine.kernels.cases import assert_near

USES = {
    "qkv": {"norm_eps": 1e-5},
    "gate_up": {"norm_eps": 1e-5, "gated": True},
    "down": {"residual": True},
    "head": {"float_out": True},
}


def check_linear(product, rows, outputs, inputs, use, biased, dtype):
    x = torch.randn(rows, inputs, dtype=dtype) * 3
    weight = torch.randn(outputs, inputs, dtype=dtype) * inputs**-0.5
    bias = torch.randn(outputs, dtype=dtype) if biased else None
    residual = torch.randn(rows, outputs, dtype=dtype)
    results = []
    for function in (product, linear_torch):
        options = USES[use] | ({"residual": residual.clone()} if use == "down" else {})
        results.append(function(x, weight, bias, **options))
        assert use != "down" or results[-1] is options["residual"]
    assert_near(*results, dtype)
