from functools import partial

import pytest
import torch

from engine.kernels.backend import is_hopper
from engine.kernels.gemm.linear import linear_tiled
from engine.kernels.tilings import Tiling
from tests.engine.kernels.gemm.checks import USES, check_linear


@pytest.mark.skipif(torch.cuda.is_available() and not is_hopper(), reason="needs a tensor memory accelerator")
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("use", "columns", "splits"),
    [*[(use, columns, 1) for use in USES for columns in (32, 48)], ("qkv", 32, 2), ("down", 48, 2), ("down", 32, 8)],
)
def test_a_tma_product_matches_its_twin_at_ragged_edges(use, columns, splits, biased):
    tiling = Tiling(64, columns, 64, 4, 3, 512, tma=True, splits=splits)
    check_linear(partial(linear_tiled, tiling), 70, 170, 200, use, biased, torch.float16)
