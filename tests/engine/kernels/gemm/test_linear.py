from functools import partial

import pytest
import torch

from engine.kernels.gemm.linear import linear_tiled, linear_triton
from engine.kernels.tilings import Tiling
from tests.engine.kernels.gemm.checks import USES, check_linear


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("tiling", "rows", "inputs", "biased"),
    [
        (Tiling(16, 32, 64, 4, 3, 128), 21, 200, True),
        (Tiling(16, 64, 64, 4, 3, fuse_norm=False), 1, 128, False),
        (None, 21, 128, True),
        (None, 21, 128, False),
    ],
)
def test_linear_matches_its_twin(tiling, rows, inputs, biased, use, dtype):
    check_linear(partial(linear_tiled, tiling), rows, 90, inputs, use, biased, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 5, 16, 24, 64, 128, 320, 640])
@pytest.mark.parametrize(
    ("use", "outputs", "inputs"),
    [
        *[("qkv", 960, 576), ("gate_up", 3072, 576), ("down", 576, 1536), ("head", 49152, 576)],
        *[("qkv", 6144, 4096), ("gate_up", 24576, 4096), ("down", 4096, 12288), ("head", 151936, 4096)],
        *[("down", 576, 576), ("down", 4096, 4096)],
    ],
)
def test_linear_matches_its_twin_at_the_tilings_of_real_models(rows, use, outputs, inputs):
    for _ in range(10):  # a race in the kernel's pipeline does not show every time
        check_linear(linear_triton, rows, outputs, inputs, use, False, torch.bfloat16)
