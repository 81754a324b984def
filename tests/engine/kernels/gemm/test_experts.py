import pytest
import torch

from engine.kernels.gemm.experts import fused_experts_torch, fused_experts_triton, route_torch, route_triton
from tests.engine.kernels.cases import assert_near


def members(routes):
    return [sorted(pairs[:count]) for pairs, count in zip(routes.pairs.tolist(), routes.counts.tolist(), strict=True)]


@pytest.mark.parametrize(("renormalised", "held"), [(True, slice(0, 6)), (False, slice(3, 6))])
def test_route_matches_its_twin_and_sends_no_pad_row_anywhere(renormalised, held):
    logits, owners = torch.randn(20, 6), torch.arange(20, dtype=torch.int32) % 5
    logits[0] = torch.nan
    actual, expected = (route(logits, owners, 3, renormalised, held) for route in (route_triton, route_torch))
    torch.testing.assert_close(actual.topk_weights, expected.topk_weights)
    assert members(actual) == members(expected)
    best = logits.topk(3).indices.flatten().tolist()
    assert members(actual) == [[p for p in range(60) if best[p] == e and p // 3 % 5] for e in range(6)[held]]


def check_mix(rows, experts, choices, width, inner, dtype, add):
    logits, owners = torch.randn(rows, experts + 2), (1 + torch.arange(rows, dtype=torch.int32)) % 9
    logits[:, 1] += 2  # a crowded expert
    logits[:, 2] -= 99  # and one with no rows
    x, residual = torch.randn(2, rows, width, dtype=dtype)
    x[owners == 0] = torch.nan
    gate_up = torch.randn(experts, 2 * inner, width, dtype=dtype) * width**-0.5
    down = torch.randn(experts, width, inner, dtype=dtype) * inner**-0.5
    actual, expected = (
        mix(
            x,
            route(logits, owners, choices, True, slice(1, 1 + experts)),
            gate_up,
            down,
            residual.clone() if add else None,
        )
        for mix, route in ((fused_experts_triton, route_triton), (fused_experts_torch, route_torch))
    )
    assert expected.isfinite().all()
    assert_near(actual, expected, dtype)


@pytest.mark.parametrize(("rows", "add"), [(1, True), (40, False)])
def test_mix_experts_matches_its_twin(rows, add, dtype):
    check_mix(rows, 4, 3, 72, 40, dtype, add)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 200, 500, 2000])
def test_mix_experts_matches_its_twin_at_the_size_of_a_real_model(rows):
    for _ in range(3):
        check_mix(rows, 128, 8, 2048, 768, torch.bfloat16, add=True)
