import pytest
import torch

from engine.kernels.gemm.activation import GEGLU, SWIGLU
from engine.kernels.gemm.experts import (
    PLAIN_EXPERTS,
    ExpertParams,
    fused_experts_torch,
    fused_experts_triton,
    route_torch,
    route_triton,
)
from tests.engine.kernels.cases import assert_near


def members(routes):
    return [sorted(pairs[:count]) for pairs, count in zip(routes.pairs.tolist(), routes.counts.tolist(), strict=True)]


@pytest.mark.parametrize(("renormalize", "local"), [(True, slice(0, 6)), (False, slice(3, 6))])
def test_route_matches_its_twin_and_sends_no_pad_row_anywhere(renormalize, local):
    logits = torch.randn(20, 6)
    token_slots = torch.arange(20, dtype=torch.int32) % 5
    logits[0] = torch.nan
    actual, expected = (route(logits, token_slots, 3, renormalize, local) for route in (route_triton, route_torch))
    torch.testing.assert_close(actual.topk_weights, expected.topk_weights)
    assert members(actual) == members(expected)
    best = logits.topk(3).indices.flatten().tolist()
    assert members(actual) == [[p for p in range(60) if best[p] == e and p // 3 % 5] for e in range(6)[local]]


@pytest.mark.parametrize("slot", [0, 3])
def test_a_single_row_is_routed_without_zeroed_counts(slot):
    arguments = torch.randn(1, 6), torch.tensor([slot], dtype=torch.int32), 4, True, slice(1, 5)
    actual, expected = (route(*arguments) for route in (route_triton, route_torch))
    torch.testing.assert_close(actual.topk_weights, expected.topk_weights)
    assert members(actual) == members(expected)
    assert bool(actual.counts.any()) == bool(slot)


def test_an_experts_scale_multiplies_its_weight_and_does_not_change_the_choice():
    logits = torch.randn(5, 6)
    scales = torch.rand(6) * 4
    arguments = logits, torch.ones(5, dtype=torch.int32), 3, True, slice(2, 6)
    expected = route_torch(*arguments).topk_weights * scales[logits.topk(3).indices]
    for route in (route_triton, route_torch):
        torch.testing.assert_close(route(*arguments, scales).topk_weights, expected)


def check_experts(rows, experts, top_k, hidden_size, intermediate_size, dtype, add, params=PLAIN_EXPERTS):
    logits = torch.randn(rows, experts + 2)
    token_slots = (1 + torch.arange(rows, dtype=torch.int32)) % 9
    logits[:, 1] += 2  # a crowded expert
    logits[:, 2] -= 99  # and one with no rows
    x, residual = torch.randn(2, rows, hidden_size, dtype=dtype)
    x[token_slots == 0] = torch.nan
    gate_up = torch.randn(experts, 2 * intermediate_size, hidden_size, dtype=dtype) * hidden_size**-0.5
    down = torch.randn(experts, hidden_size, intermediate_size, dtype=dtype) * intermediate_size**-0.5
    actual, expected = (
        multiply(
            x,
            route(logits, token_slots, top_k, True, slice(1, 1 + experts)),
            gate_up,
            down,
            residual.clone() if add else None,
            params,
        )
        for multiply, route in ((fused_experts_triton, route_triton), (fused_experts_torch, route_torch))
    )
    assert expected.isfinite().all()
    assert_near(actual, expected, dtype)


@pytest.mark.parametrize(("rows", "add"), [(1, True), (40, False)])
def test_fused_experts_matches_its_twin(rows, add, dtype):
    check_experts(rows, 4, 3, 72, 40, dtype, add)


@pytest.mark.parametrize(
    "activation", [GEGLU, pytest.param(SWIGLU, marks=pytest.mark.slow)], ids=lambda each: each.kind
)
def test_experts_with_biases_match_their_twin(activation, dtype):
    params = ExpertParams(activation, torch.randn(4, 80, dtype=dtype), torch.randn(4, 72, dtype=dtype))
    check_experts(3, 4, 3, 72, 40, dtype, True, params)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 200, 500, 2000])
def test_fused_experts_matches_its_twin_at_the_size_of_a_real_model(rows):
    for _ in range(3):
        check_experts(rows, 128, 8, 2048, 768, torch.bfloat16, add=True)
