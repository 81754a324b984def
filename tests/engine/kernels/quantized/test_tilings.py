import itertools

import pytest

from engine.kernels.quantized import tilings

ROWS = (1, 2, 8, 9, 32, 50, 128, 300, 512, 2000)
SHAPES = ((6144, 4096), (24576, 4096), (4096, 12288), (576, 1536), (1280, 640), (51200, 5120), (96, 384), (7168, 128))


@pytest.mark.parametrize("family", ["fp8", "fp8-weight-only", "int4", "fp4"])
def test_every_shape_gets_a_tiling_that_its_kernel_can_run_on_hopper(family, monkeypatch):
    monkeypatch.setattr(tilings, "is_hopper", lambda: True)
    for rows, (outputs, inputs), gated in itertools.product(ROWS, SHAPES, (False, True)):
        dense = tilings.linear_tiling.__wrapped__(family, rows, outputs, inputs, gated, False)
        routed = tilings.expert_tiling(family, rows * 8, 128, inputs, gated)
        assert routed.splits == 1
        assert not routed.tma
        for tiling in (dense, routed):
            assert tilings.shared_bytes(family, tiling) <= tilings.SHARED_MEMORY
            assert tiling.outputs >= 32 or not gated
            if family == "fp8":
                assert inputs % tiling.inputs == 0
                assert tiling.slices in (1, tiling.inputs // 128)
            if family == "fp8-weight-only":
                assert tiling.inputs >= 128
