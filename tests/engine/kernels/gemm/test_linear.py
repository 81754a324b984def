from functools import partial

import pytest
import torch

from engine.kernels.gemm.linear import linear_tiled, linear_triton
from engine.kernels.gemm.model_tilings import measured, parse_key, table_key
from engine.kernels.gemm.vector import VectorTiling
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


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("tiling", "inputs", "biased"), [(VectorTiling(8, 1), 600, True), (VectorTiling(4, 2), 512, False)]
)
def test_the_product_of_one_row_matches_its_twin(tiling, inputs, biased, use, dtype):
    check_linear(partial(linear_tiled, tiling), 1, 22, inputs, use, biased, dtype)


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


def test_each_tiling_of_a_model_is_filed_under_the_rows_that_it_can_serve():
    assert [parse_key(table_key(rows, 90, 70, True))[0] for rows in (1, 2, 8, 9, 16, 17)] == [1, 8, 8, 16, 16, 32]
    for key, tiling in measured().items():
        assert table_key(*parse_key(key)) == key
        assert parse_key(key)[0] == 1 or not isinstance(tiling, VectorTiling)


@pytest.mark.gpu
@pytest.mark.parametrize("key", measured())
def test_linear_matches_its_twin_at_the_tilings_measured_inside_models(key):
    rows, outputs, inputs, gated = parse_key(key)
    for use in ("gate_up",) if gated else ("qkv", "down"):
        for fewer in (0, rows // 3, 0):
            check_linear(linear_triton, rows - fewer, outputs, inputs, use, use == "qkv", torch.bfloat16)
