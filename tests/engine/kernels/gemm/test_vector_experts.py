import pytest
import torch

from engine.kernels.gemm.experts import fused_experts_torch, fused_experts_triton, route_triton
from engine.kernels.gemm.vector import VectorTiling
from engine.kernels.gemm.vector_experts import MEASURED, ExpertTilings, vector_experts
from tests.engine.kernels.cases import assert_near


def random_experts(count, hidden_size, intermediate_size, dtype):
    gate_up = torch.randn(count, 2 * intermediate_size, hidden_size, dtype=dtype) * hidden_size**-0.5
    return gate_up, torch.randn(count, hidden_size, intermediate_size, dtype=dtype) * intermediate_size**-0.5


@pytest.mark.parametrize(("slot", "add"), [(1, True), (1, False), (0, True)], ids=["added", "alone", "padding"])
def test_one_rows_experts_match_their_twin_when_another_rank_holds_one(slot, add, dtype):
    logits = torch.tensor([[2.0, 1.5, -9.0, 2.5, -9.0]])
    routes = route_triton(logits, torch.tensor([slot], dtype=torch.int32), 3, True, slice(1, 5))
    x, residual = torch.randn(2, 1, 300, dtype=dtype)
    weights = random_experts(4, 300, 22, dtype)
    for unread in (*(each[1::2] for each in weights), *[x] * (slot == 0)):
        unread.fill_(torch.nan)
    tilings = ExpertTilings(VectorTiling(8, 1), VectorTiling(64, 8))
    actual = vector_experts(tilings, x, *routes, *weights, residual.clone() if add else None)
    expected = fused_experts_torch(x, routes, *weights, residual if add else None)
    assert expected.isfinite().all()
    assert_near(actual, expected, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden_size", "intermediate_size", "top_k"), MEASURED)
def test_each_layer_of_a_graph_reads_its_own_routes(hidden_size, intermediate_size, top_k):
    """The second kernel reads them before it waits, from memory that held the last layer's."""
    weights = random_experts(12, hidden_size, intermediate_size, torch.bfloat16)
    x = torch.randn(1, hidden_size, dtype=torch.bfloat16)
    logits = torch.randn(20, 1, 14)
    slots = torch.ones(1, dtype=torch.int32)

    def run(experts):
        return [experts(x, route_triton(each, slots, top_k, True, slice(0, 12)), *weights, None) for each in logits]

    run(fused_experts_triton)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run(fused_experts_triton)
    for _ in range(3):
        logits.normal_()
        graph.replay()
        assert_near(torch.cat(outputs), torch.cat(run(fused_experts_torch)), torch.bfloat16)
