import pytest
import torch

from engine.kernels.gemm.sigmoid_routes import SigmoidRouting, route_sigmoid_torch, route_sigmoid_triton
from tests.engine.kernels.gemm.test_experts import members


@pytest.mark.parametrize(
    ("experts", "routing", "renormalize", "local"),
    [
        (6, SigmoidRouting(), True, slice(0, 6)),
        (15, SigmoidRouting(5, 2, 2.5), True, slice(5, 10)),
        (42, SigmoidRouting(3, 1, 2), False, slice(0, 42)),
    ],
)
def test_sigmoid_routing_matches_its_twin_and_sends_no_pad_row_anywhere(experts, routing, renormalize, local):
    logits = torch.randn(20, experts)
    logits[0] = torch.nan
    bias = torch.randn(experts) / 4 - 2  # every biased score is negative, so a dropped group must score less than 0
    token_slots = torch.arange(20, dtype=torch.int32) % 5
    actual, expected = (
        route(logits, bias, token_slots, routing, 3, renormalize, local)
        for route in (route_sigmoid_triton, route_sigmoid_torch)
    )
    torch.testing.assert_close(actual.topk_weights, expected.topk_weights)
    assert members(actual) == members(expected)
    assert actual.counts.sum() > 0
    assert not actual.topk_weights[token_slots == 0].any()
