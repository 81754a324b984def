import platform
from functools import partial

import pytest
import torch

from engine.kernels.attention.rope import KVCache, rope_store_torch, rope_store_triton
from engine.kernels.attention.slot_mapping import build_metadata_triton
from engine.kernels.backend import is_hopper
from engine.kernels.e4m3 import encode_torch
from engine.kernels.gemm.cpu import Fp16Packed, pack, product
from engine.kernels.gemm.linear import linear_tiled, linear_torch, linear_triton
from engine.kernels.gemm.swiglu import swiglu_torch, swiglu_triton
from engine.kernels.norm import rms_norm_torch, rms_norm_triton
from engine.kernels.tilings import Tiling
from tests.engine.kernels.cases import assert_near, in_fp8, ints, make_kv, make_rows, without_nan


@pytest.mark.parametrize(("sizes", "offset"), [(1, 0), (1, -1), (5, 2), ([1, 300, 0], 0)])
@pytest.mark.parametrize("page_size", [1, 16])
def test_build_metadata_matches_its_twin(sizes, offset, page_size):
    expected = make_rows([3, 16, 47], sizes, page_size, offset=offset)
    actual = make_rows([3, 16, 47], sizes, page_size, build_metadata_triton, offset)
    assert actual.query_len == expected.query_len
    for name in ("cu_seqlens_q", "seq_lens", "token_slots", "positions", "slot_mapping"):
        assert getattr(actual, name).tolist() == getattr(expected, name).tolist(), name


def test_rms_norm_matches_its_twin(dtype):
    x = torch.randn(7, 200, dtype=dtype) * 30
    weight = torch.randn(200, dtype=dtype)
    index = ints([6, 0, 0, 3])
    assert_near(rms_norm_triton(x, 1e-5), rms_norm_torch(x, 1e-5), dtype)
    wide = torch.zeros(4, 2, 200, dtype=dtype)
    rms_norm_triton(x, 1e-5, weight, index, wide[:, 1])
    assert_near(wide[:, 1], rms_norm_torch(x, 1e-5, weight, index), dtype)
    assert not wide[:, 0].any()


def test_swiglu_matches_its_twin(dtype):
    x = torch.randn(3, 2 * 2100, dtype=dtype)
    assert_near(swiglu_triton(x), swiglu_torch(x), dtype)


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


@pytest.mark.skipif(torch.cuda.is_available() and not is_hopper(), reason="needs a tensor memory accelerator")
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("use", "columns", "splits"),
    [*[(use, columns, 1) for use in USES for columns in (32, 48)], ("qkv", 32, 2), ("down", 48, 2), ("down", 32, 8)],
)
def test_a_tma_product_matches_its_twin_at_ragged_edges(use, columns, splits, biased):
    tiling = Tiling(64, columns, 64, 4, 3, 512, tma=True, splits=splits)
    check_linear(partial(linear_tiled, tiling), 70, 170, 200, use, biased, torch.float16)


def test_a_tma_tiling_is_used_only_for_shapes_that_fill_one_wave(monkeypatch):
    monkeypatch.setattr("engine.kernels.tilings.processor_count", lambda: 132)
    tiling = Tiling(128, 96, 64, 8, 5, tma=True)
    assert [tiling.fits(128, columns, 4096) for columns in (4096, 11008, 12288, 14336)] == [False, True, True, False]
    assert not tiling.fits(128, 12288, 4100)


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


@pytest.mark.parametrize(("group", "dim", "normed"), [(3, 64, False), (4, 128, True), (1, 80, True), (0, 64, True)])
def test_rope_store_matches_its_twin(group, dim, normed, dtype):
    metadata = make_rows([0, 30], [3, 4])
    qkv = torch.randn(7, 2, (group + 2) * 2 * dim, dtype=dtype)[:, 1]
    cos_sin = torch.randn(40, dim)
    norms = torch.randn(2, dim, dtype=dtype) if normed else None
    expected = without_nan(make_kv(metadata, 2, dim, dtype))
    actual = KVCache(*(pool.clone() for pool in expected.planes()))
    queries = rope_store_triton(qkv, metadata, cos_sin, actual, norms, 1e-6)
    assert_near(queries, rope_store_torch(qkv, metadata, cos_sin, expected, norms, 1e-6), dtype)
    assert_near(actual.keys, expected.keys, dtype)
    assert torch.equal(actual.values, expected.values)


@pytest.mark.parametrize("store", [rope_store_torch, rope_store_triton])
@pytest.mark.parametrize(("group", "dim"), [(3, 64), (0, 80)])
def test_an_fp8_cache_gets_the_nearest_codes_to_what_a_wide_one_gets(store, group, dim, dtype):
    metadata = make_rows([0, 30], [3, 4])
    qkv = torch.randn(7, (group + 2) * 2 * dim, dtype=dtype) * 3  # some too large for the scales
    cos_sin = torch.rand(40, dim)
    wide = without_nan(make_kv(metadata, 2, dim, dtype))
    fp8 = in_fp8(wide)
    assert_near(store(qkv, metadata, cos_sin, fp8, None, 1e-6), store(qkv, metadata, cos_sin, wide, None, 1e-6), dtype)
    for codes, exact, scales in zip(fp8.planes(), wide.planes(), fp8.scales, strict=True):
        assert (exact / scales[:, None]).abs().max() > 448
        assert torch.equal(codes, encode_torch(exact / scales[:, None]))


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


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_weight_that_is_not_finite_spoils_its_own_output_alone(value):
    with torch.device("cpu"):
        weight = torch.full((2, 4), 3.0)
        weight[0, 0] = value
        spoilt, sound = product(torch.ones(1, 4), pack(weight), None)[0]
    assert not spoilt.isfinite()
    assert sound == 12
