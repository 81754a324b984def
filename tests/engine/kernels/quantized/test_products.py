from functools import partial

import pytest
import torch

from engine.kernels.e4m3 import has_fp8_arithmetic
from engine.kernels.gemm.activation import GEGLU, Activation
from engine.kernels.gemm.experts import PLAIN_EXPERTS, ExpertParams, fused_experts_torch, route
from engine.kernels.gemm.linear import linear_torch
from engine.kernels.quantized.activations import quantize_torch, quantize_triton
from engine.kernels.quantized.experts import quantized_experts_torch, quantized_experts_triton
from engine.kernels.quantized.linear import quantized_linear_tiled, quantized_linear_torch, quantized_linear_triton
from engine.kernels.quantized.product import quantizes_activations
from engine.kernels.quantized.tilings import Tiling
from engine.kernels.quantized.weight_only import expand_triton
from tests.engine.kernels.cases import assert_near
from tests.engine.kernels.quantized.formats import FORMATS, random_weight

ON_GPU = torch.cuda.is_available()
USES = ("qkv", "gate_up", "down", "head")


def skip_unless_supported(form):
    if form.fp8_activations and ON_GPU and not has_fp8_arithmetic():
        pytest.skip("needs FP8 arithmetic")


def random_options(use, rows, outputs, inputs, dtype, biased=True):
    options = {"bias": torch.randn(outputs, dtype=dtype) if biased else None}
    if use in ("qkv", "gate_up"):
        options |= {"norm_eps": 1e-5, "norm_weight": torch.rand(inputs, dtype=dtype) + 0.5, "gated": use == "gate_up"}
    if use == "down":
        options["residual"] = torch.randn(rows, outputs, dtype=dtype)
    return options | {"float_out": use == "head"}


def check_linear(product, weight, rows, use, dtype, biased=True):
    x = torch.randn(rows, weight.shape[1], dtype=dtype) * 3
    options = random_options(use, rows, *weight.shape, dtype, biased)
    expected = quantized_linear_torch(
        x, weight, **options | ({"residual": options["residual"].clone()} if use == "down" else {})
    )
    actual = product(x, weight, **options)
    assert use != "down" or actual is options["residual"]
    assert_near(actual, expected, dtype)


@pytest.mark.parametrize("name", ["fp8-block", "awq"])
@pytest.mark.parametrize("use", USES)
def test_the_twin_in_float32_is_the_product_with_the_expanded_weight(name, use):
    weight, values = random_weight(FORMATS[name], 90, 256)
    x = torch.randn(5, 256)
    options = random_options(use, 5, 90, 256, torch.float32)
    plain = {key: value.clone() if torch.is_tensor(value) else value for key, value in options.items()}
    expected = linear_torch(x, values * plain.pop("norm_weight", 1), **plain)
    assert_near(quantized_linear_torch(x, weight, **options), expected, torch.float32)


@pytest.mark.parametrize("quantize", [quantize_torch, quantize_triton])
@pytest.mark.parametrize("normed", [False, True])
def test_quantised_activations_are_the_nearest_e4m3_values(quantize, normed):
    skip_unless_supported(FORMATS["fp8-block"])
    x = torch.randn(5, 128 * 19, dtype=torch.float16) * torch.logspace(-2, 3, 19).repeat_interleave(128).half()
    x[1, :128] = 0
    gains = torch.rand(x.shape[1], dtype=torch.float16) + 0.5
    expected = torch.rms_norm(x.float(), x.shape[1:], gains.float(), 1e-5) if normed else x.float()
    quantised = quantize(x, 1e-5, gains) if normed else quantize(x)
    half_step = torch.maximum(expected.abs() / 16, quantised.scales.T[:5].repeat_interleave(128, 1) / 1024)
    assert ((quantised.dequantize()[:5] - expected).abs() <= half_step * 1.001).all()
    peaks = quantised.codes[:5].float().abs().unflatten(1, (19, 128)).amax(2)
    assert (peaks == 448).sum() == 5 * 19 - 1


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_matches_its_twin(name, dtype):
    form = FORMATS[name]
    skip_unless_supported(form)
    weight, _ = random_weight(form, 160, 384 if form.group_size == 128 or form.fp8_activations else 160)
    for rows, use in ((3, "gate_up"), (17, "down")):
        check_linear(quantized_linear_triton, weight, rows, use, dtype)


@pytest.mark.parametrize("name", [name for name, form in FORMATS.items() if not form.fp8_activations])
def test_each_format_expands_for_a_product_with_many_rows(name, dtype):
    weight, _ = random_weight(FORMATS[name], 42, 384)
    check_linear(partial(quantized_linear_tiled, None), weight, 5, "qkv", dtype)


TILINGS = {
    "plain": Tiling(16, 64, 128, 4, 3, prefetch=256),
    "split": Tiling(16, 64, 256, 4, 3, splits=2),
    "sliced": Tiling(8, 32, 512, 4, 3, slices=4),
    "fused": Tiling(8, 32, 256, 2, 3, slices=2, splits=2, fuse_quantize=True),
    "tma": Tiling(64, 64, 128, 4, 3, tma=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp8-block", "nvfp4"])
@pytest.mark.parametrize("tiling", TILINGS)
def test_each_kind_of_tiling_matches_the_twin(name, tiling):
    skip_unless_supported(FORMATS[name])
    for use, outputs in (("qkv", 90), ("gate_up", 160), ("gate_up", 192), ("down", 192), ("head", 33)):
        weight, _ = random_weight(FORMATS[name], outputs, 512)
        check_linear(partial(quantized_linear_tiled, TILINGS[tiling]), weight, 9, use, torch.float16)


@pytest.mark.parametrize("name", ["fp8-block-weight-only", "awq", "nvfp4"])
@pytest.mark.parametrize(("outputs", "inputs", "group_size"), [(22, 21, 7), (34, 37, 37), (32, 48, 16), (32, 24, 8)])
def test_odd_shapes_match_the_twin(name, outputs, inputs, group_size):
    weight, _ = random_weight(FORMATS[name]._replace(group_size=group_size), outputs, inputs)
    for use in ("gate_up", "down"):
        check_linear(quantized_linear_triton, weight, 3, use, torch.float16)


def random_routes(rows, experts, choices, width, dtype):
    """Inputs and their routes. Some rows are padding, and two more experts are on other ranks."""
    logits = torch.randn(rows, experts + 2)
    logits[:, 1] += 2  # a crowded expert
    logits[:, 2] -= 99  # and one with no rows
    owners = (1 + torch.arange(rows, dtype=torch.int32)) % 9
    x = torch.randn(rows, width, dtype=dtype)
    x[owners == 0] = torch.nan
    return x, route(logits, owners, choices, True, slice(1, 1 + experts))


def check_experts(gate_up, down, rows, choices, dtype, add, params=PLAIN_EXPERTS):
    x, routes = random_routes(rows, down.shape[0], choices, down.shape[1], dtype)
    residual = torch.randn_like(x)
    actual = quantized_experts_triton(x, routes, gate_up, down, residual.clone() if add else None, params)
    expected = quantized_experts_torch(x, routes, gate_up, down, residual if add else None, params)
    assert expected.isfinite().all()
    if quantizes_activations(down, dtype):
        # The inner activations are quantised again, where a difference in the last bit can move a code by 12%.
        error = (actual - expected).float().norm(dim=1) / expected.float().norm(dim=1).clamp(min=1e-6)
        assert error.max() < 0.04
        assert error.mean() < 0.015
    else:
        assert_near(actual, expected, dtype)


def test_the_experts_twin_in_float32_is_the_product_with_the_expanded_weights():
    gate_up, gate_up_values = random_weight(FORMATS["fp8-block"], 3, 64, 128)
    down, down_values = random_weight(FORMATS["nvfp4"], 3, 128, 32)
    x, routes = random_routes(10, 3, 2, 128, torch.float32)
    expected = fused_experts_torch(x, routes, gate_up_values, down_values, None)
    assert_near(quantized_experts_torch(x, routes, gate_up, down, None), expected, torch.float32)


@pytest.mark.parametrize(
    ("name", "width", "inner", "rows"),
    [
        ("fp8-block", 128, 128, 20),
        ("fp8-row", 256, 128, 1),
        ("mxfp8", 96, 32, 20),
        ("awq", 96, 32, 1),
        ("nvfp4", 80, 48, 20),
        ("gptq-row", 24, 10, 3),
    ],
)
def test_experts_match_their_twin(name, width, inner, rows, dtype):
    skip_unless_supported(FORMATS[name])
    gate_up, _ = random_weight(FORMATS[name], 3, 2 * inner, width)
    down, _ = random_weight(FORMATS[name], 3, width, inner)
    check_experts(gate_up, down, rows, 3, dtype, add=rows == 1)


@pytest.mark.parametrize(
    ("name", "width", "inner"), [("mxfp4", 96, 32), pytest.param("fp8-block", 128, 128, marks=pytest.mark.slow)]
)
def test_experts_with_biases_and_an_unfused_activation_match_their_twin(name, width, inner, dtype):
    skip_unless_supported(FORMATS[name])
    gate_up, _ = random_weight(FORMATS[name], 3, 2 * inner, width)
    down, _ = random_weight(FORMATS[name], 3, width, inner)
    params = ExpertParams(GEGLU, torch.randn(3, 2 * inner, dtype=dtype), torch.randn(3, width, dtype=dtype))
    check_experts(gate_up, down, 3, 3, dtype, True, params)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("w4a16", torch.bfloat16), ("mxfp4", torch.bfloat16), ("awq", torch.float16), ("mxfp8", torch.bfloat16)],
)
def test_kernels_expand_to_the_nearest_16_bit_value(name, dtype):
    weight, values = random_weight(FORMATS[name], 100, 640)
    assert torch.equal(expand_triton(weight, dtype), values.to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("use", "outputs", "inputs"),
    [("qkv", 6144, 4096), ("gate_up", 24576, 4096), ("down", 4096, 12288), ("gate_up", 3072, 640), ("head", 576, 1536)],
)
def test_real_shapes_match_the_twin_at_every_row_count(name, use, outputs, inputs):
    skip_unless_supported(FORMATS[name])
    weight, _ = random_weight(FORMATS[name], outputs, inputs)
    for rows in (1, 7, 16, 30, 64, 100, 250, 509, 2001):
        check_linear(quantized_linear_triton, weight, rows, use, torch.bfloat16, biased=False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8-block", "fp8-row", "mxfp8", "w4a16", "awq", "nvfp4", "mxfp4"])
def test_real_experts_match_the_twin_at_every_row_count(name):
    skip_unless_supported(FORMATS[name])
    gate_up, _ = random_weight(FORMATS[name], 32, 1536, 2048)
    down, _ = random_weight(FORMATS[name], 32, 2048, 768)
    for rows in (1, 30, 100, 1000):
        check_experts(gate_up, down, rows, 8, torch.bfloat16, add=True)


@pytest.mark.gpu
def test_gpt_oss_experts_match_the_twin_at_each_tiling():
    gate_up, _ = random_weight(FORMATS["mxfp4"], 32, 5760, 2880)
    down, _ = random_weight(FORMATS["mxfp4"], 32, 2880, 2880)
    biases = (torch.randn(32, size, dtype=torch.bfloat16) for size in (5760, 2880))
    params = ExpertParams(Activation("clamped_swiglu", 1.702, 7.0), *biases)
    for rows in (1, 2, 8, 32):
        check_experts(gate_up, down, rows, 4, torch.bfloat16, True, params)
