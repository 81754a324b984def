import platform
from unittest.mock import Mock

import pytest
import torch

from engine.kernels.gemm.cpu import Fp16Packed, deferred_packing, pack, product
from engine.kernels.gemm.linear import linear_torch
from tests.engine.kernels.gemm.checks import USES, check_linear


@pytest.fixture(params=["this CPU", "no 16-bit arithmetic"])
def instructions(request, monkeypatch):
    if request.param != "this CPU":
        narrowed = {**torch.cpu.get_capabilities(), "avx512_bf16": False, "avx512_fp16": False}
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: narrowed)


@pytest.mark.parametrize("rows", [1, 5, 130])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_packed_weights_give_the_same_product(rows, use, dtype, instructions):
    with torch.device("cpu"):
        check_linear(lambda x, w, b, **more: linear_torch(x, pack(w), b, **more), rows, 90, 200, use, True, dtype)


@pytest.mark.parametrize("size", [0, 1e-25, 1e-6, 1, 1e6, 1e25])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32], ids=str)
def test_packing_costs_float32_no_precision(stored, size):
    with torch.device("cpu"):
        spread = torch.logspace(-8, 0, 90)[:, None]  # wider than float16's normal numbers
        weight = (torch.randn(90, 200).sign() * (1 + torch.rand(90, 200)) * spread * size).to(stored).float()
        x = torch.randn(5, 200)
        scale = torch.randn(200)
        packed = pack(weight, scale)
        error = product(x, packed, None) - x.double() @ (weight.double() * scale).T
    assert (error.abs() <= 1e-4 * size * spread.T).all()
    if platform.machine() == "x86_64" and 1e-6 <= size <= 1e6:
        assert isinstance(packed, Fp16Packed) == (stored == torch.bfloat16)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_deferred_weight_works_at_once_and_ends_up_packed(scaled):
    with torch.device("cpu"):
        weight = torch.randn(90, 200).bfloat16().float()
        scale = torch.randn(200) if scaled else None
        x = torch.randn(5, 200)
        bias = torch.randn(90)
        expected = product(x, pack(weight, scale), bias)
        with deferred_packing() as jobs:
            deferred = pack(weight, scale)
            assert deferred.current[0] is weight
            torch.testing.assert_close(product(x, deferred, bias), expected, atol=1e-4, rtol=1e-4)
        (job,) = jobs
        job.result()
        assert torch.equal(product(x, deferred, bias), expected)
        assert type(deferred.current[0]) is type(pack(weight, scale))


def test_a_deferred_weight_that_cannot_be_packed_is_logged_and_still_works(monkeypatch, caplog):
    monkeypatch.setattr("engine.kernels.gemm.cpu._pack_now", Mock(side_effect=MemoryError("no room")))
    with torch.device("cpu"):
        with deferred_packing() as jobs:
            deferred = pack(torch.ones(2, 4))
        jobs[0].result()
        assert product(torch.ones(1, 4), deferred, None).tolist() == [[4, 4]]
    assert "could not be packed" in caplog.text
    assert "no room" in caplog.text


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_weight_that_is_not_finite_spoils_its_own_output_alone(value):
    with torch.device("cpu"):
        weight = torch.full((2, 4), 3.0)
        weight[0, 0] = value
        spoilt, sound = product(torch.ones(1, 4), pack(weight), None)[0]
    assert not spoilt.isfinite()
    assert sound == 12
