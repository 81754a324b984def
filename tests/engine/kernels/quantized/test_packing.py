import pytest
import torch

from engine.kernels.quantized import fp8
from engine.kernels.quantized.four_bit import pack_four_bit
from engine.kernels.quantized.fp8 import pack_fp8
from tests.engine.kernels.quantized.formats import FORMATS, planned_bytes, random_weight


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("shape", "group_size"), [((200, 256), None), ((3, 130, 128), None), ((131, 21), 7)])
def test_a_packed_weight_expands_exactly_and_has_its_planned_size(name, shape, group_size):
    form = FORMATS[name]._replace(group_size=group_size) if group_size else FORMATS[name]
    weight, values = random_weight(form, *shape)
    assert weight.shape == shape
    assert torch.equal(weight.dequantize(), values)
    assert weight.nbytes == planned_bytes(form, *shape)
    if len(shape) == 3:
        assert torch.equal(weight.expert(2).dequantize(), values[2])


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("fp8-block", 8),
        ("fp8-row", 8),
        ("mxfp8", 8.25),
        ("w4a16", 4.125),
        ("awq", 4.625),
        ("nvfp4", 4.5),
        ("mxfp4", 4.25),
    ],
)
@pytest.mark.parametrize("shape", [(24576, 4096), (576, 1536), (128, 2048, 768)])
def test_a_packed_weight_is_within_three_percent_of_its_formats_size(name, bits, shape):
    true_bytes = torch.Size(shape).numel() * bits / 8
    assert true_bytes <= planned_bytes(FORMATS[name], *shape) <= 1.03 * true_bytes


@pytest.mark.parametrize(
    ("has_arithmetic", "groups", "weight_only", "expected"),
    [
        (True, 2, False, True),
        (True, 1, False, True),
        (True, 4, False, False),
        (True, 2, True, False),
        (False, 2, False, False),
    ],
)
def test_activations_are_quantised_only_for_whole_groups_on_a_gpu_that_can(
    monkeypatch, has_arithmetic, groups, weight_only, expected
):
    monkeypatch.setattr(fp8, "has_fp8_arithmetic", lambda: has_arithmetic)
    weight = pack_fp8(torch.zeros(4, 256, dtype=torch.float8_e4m3fn), torch.ones(4, groups), weight_only)
    assert weight.fp8_activations == expected


def test_tensors_that_do_not_belong_together_are_refused():
    codes = torch.zeros(4, 32, dtype=torch.uint8)
    scales = torch.ones(4, 2)
    with pytest.raises(ValueError, match="must be float8_e4m3fn"):
        pack_fp8(codes, scales)
    with pytest.raises(ValueError, match="a scale for each row"):
        pack_fp8(codes.view(torch.float8_e4m3fn), scales[:1])
    with pytest.raises(ValueError, match="must be uint8"):
        pack_four_bit(codes.int(), scales)
    with pytest.raises(ValueError, match="scales must be one of"):
        pack_four_bit(codes, scales.byte())
    with pytest.raises(ValueError, match="a scale for each row"):
        pack_four_bit(codes, torch.ones(4, 3))
    with pytest.raises(ValueError, match="integer codes only"):
        pack_four_bit(codes, scales, scales.byte(), e2m1=True)
    with pytest.raises(ValueError, match="row scales must have shape"):
        pack_four_bit(codes, scales, row_scales=torch.ones(1))
