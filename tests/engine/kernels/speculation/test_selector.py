import pytest
import torch

from engine.kernels.sampling.sample import SamplingTable, sample_torch
from engine.kernels.speculation.selector import Codebooks, select_path_torch, select_path_triton
from tests.engine.kernels.cases import ints

VOCAB = 50
LENGTH = 5
RANK = 12
both = pytest.mark.parametrize("select_path", [select_path_torch, select_path_triton])


def make_case(top_k, dtype):
    slots = ints([3, 1, 2, 4])
    settings = torch.zeros(5, 4)
    settings[:, 0] = torch.tensor([0, 0, 0.7, 4, 0])
    return {
        "logits": torch.randn(len(slots), LENGTH, top_k),
        "candidates": torch.rand(len(slots), LENGTH, VOCAB).topk(top_k).indices.int(),
        "projected": torch.randn(len(slots), LENGTH, RANK, dtype=dtype),
        "codebooks": Codebooks(*torch.randn(2, VOCAB, RANK, dtype=dtype)),
        "roots": ints([7, 0, 49, 7]),
        "table": SamplingTable(torch.tensor([0, 5, -(2**40), 2**50, 1]), settings),
        "slots": slots,
        "kv_lens": ints([1, 9, 300, 20, 2]),
    }


@both
@pytest.mark.parametrize("top_k", [1, 11])
def test_each_draft_is_the_targets_sample_from_the_scores_given_the_draft_before(select_path, top_k, dtype):
    case = make_case(top_k, dtype)
    path = select_path(*case.values())
    predecessor, successor = (codebook.float() for codebook in case["codebooks"])
    slots = case["slots"]
    previous = torch.cat([case["roots"][:, None], path], dim=1)
    for step in range(LENGTH):
        scores = torch.full((len(slots), VOCAB), -torch.inf)
        scores.scatter_(1, case["candidates"][:, step].long(), case["logits"][:, step])
        scores += (predecessor[previous[:, step]] * case["projected"][:, step]) @ successor.T
        expected = sample_torch(scores, case["table"], slots, case["kv_lens"][slots] + step, filtered=False)
        assert path[:, step].tolist() == expected.tolist()


@both
def test_nan_scores_give_token_ids_and_spare_the_other_requests(select_path):
    case = make_case(11, torch.float32)
    clean = select_path(*case.values())
    case["logits"][0] = case["projected"][0] = torch.nan
    path = select_path(*case.values())
    assert torch.equal(path[1:], clean[1:])
    assert set(path[0].tolist()) <= set(range(VOCAB))
