import math

import pytest
import torch

from engine.kernels.sampling.sample import SamplingTable, perturb_torch, sample_torch
from engine.kernels.speculation.candidates import top_candidates_torch, top_candidates_triton
from engine.kernels.speculation.guess import rated_guess_torch, rated_guess_triton
from engine.kernels.speculation.selector import (
    Lattice,
    select_path_torch,
    select_path_triton,
    select_tree_torch,
    select_tree_triton,
)
from tests.engine.kernels.cases import ints

VOCAB = 50
RANK = 12
paths = pytest.mark.parametrize("select_path", [select_path_torch, select_path_triton])
trees = pytest.mark.parametrize("select_tree", [select_tree_torch, select_tree_triton])


def make_case(depth, top_k, dtype=torch.float32):
    """The roots, the lattice, the sampling table, the slots and the lengths."""
    slots = ints([3, 1, 2])
    settings = torch.zeros(4, 4)
    settings[:, 0] = torch.tensor([0, 0, 0.7, 4])
    lattice = Lattice(
        torch.randn(len(slots), depth, top_k),
        torch.rand(len(slots), depth, VOCAB).topk(top_k).indices.int(),
        *(0.5 * torch.randn(2, VOCAB, RANK, dtype=dtype)),
        torch.randn(len(slots), depth, RANK, dtype=dtype),
    )
    table = SamplingTable(torch.tensor([0, 5, -(2**40), 2**50]), settings)
    return ints([7, 0, 49]), lattice, table, slots, ints([1, 9, 300, 20])


def confidences_after(case, segment, path):
    """Over the whole vocabulary, by the target's own noise, for the draft after `path`."""
    roots, lattice, table, slots, kv_lens = case
    at = (segment, len(path))
    scores = torch.full((VOCAB,), -torch.inf).scatter_(0, lattice.candidates[at].long(), lattice.logits[at])
    if lattice.predecessor is not None:
        query = lattice.predecessor[path[-1] if path else roots[segment]].float()
        scores += lattice.successor.float() @ (query if lattice.projected is None else query * lattice.projected[at])
    slot = slots[segment, None]
    return perturb_torch(scores[None], table, slot, kv_lens[slot] + len(path), 1, None)[0].softmax(0)


@paths
@pytest.mark.parametrize("top_k", [1, 11])
def test_each_draft_is_the_targets_sample_from_the_scores_given_the_draft_before(select_path, top_k, dtype):
    case = make_case(5, top_k, dtype)
    tokens, confidences = select_path(*case)
    for segment, path in enumerate(tokens.tolist()):
        best, expected = torch.stack([confidences_after(case, segment, path[:step]) for step in range(5)]).max(1)
        assert path == expected.tolist()
        torch.testing.assert_close(confidences[segment], best, atol=1e-4, rtol=0)


@trees
@pytest.mark.parametrize(
    ("missing", "max_children", "num_nodes"),
    [((), 5, 13), (("projected",), 2, 14), (("predecessor", "successor", "projected"), 3, 6)],
)
def test_a_tree_holds_the_likeliest_of_all_prefixes_in_order(select_tree, missing, max_children, num_nodes):
    roots, lattice, *rest = make_case(3, 5)
    case = (roots, lattice._replace(**dict.fromkeys(missing)), *rest)

    def prefixes(segment, path, chance):
        if len(path) < 3:
            best, tokens = confidences_after(case, segment, path).topk(max_children)
            for confidence, token in zip(best.tolist(), tokens.tolist(), strict=True):
                yield chance * confidence, [*path, token], confidence
                yield from prefixes(segment, [*path, token], chance * confidence)

    tokens, parents, confidences = (each.tolist() for each in select_tree(*case, num_nodes, max_children))
    for segment in range(len(roots)):
        _, expected, rated = zip(*sorted(prefixes(segment, [], 1), reverse=True)[:num_nodes], strict=True)
        found = [[]]
        for token, parent in zip(tokens[segment], parents[segment][1:], strict=True):
            found.append([*found[parent], token])
        assert parents[segment][0] == -1
        assert found[1:] == list(expected)
        assert confidences[segment] == pytest.approx(rated, abs=1e-4)


@pytest.mark.parametrize("select", [select_path_torch, select_path_triton, select_tree_torch, select_tree_triton])
def test_nan_scores_give_well_formed_drafts_and_spare_the_other_requests(select):
    case = make_case(3, 11)
    sizes = (7, 2) if select in (select_tree_torch, select_tree_triton) else ()
    clean = select(*case, *sizes)
    case[1].logits[0] = case[1].projected[0] = torch.nan
    tokens, *parents, confidences = select(*case, *sizes)
    assert torch.equal(tokens[1:], clean[0][1:])
    assert set(tokens[0].tolist()) <= set(range(VOCAB))
    assert all(0 <= each <= 1 for each in confidences[0].tolist())
    for each in parents:
        assert all(0 <= parent <= node for node, parent in enumerate(each[0, 1:].tolist()))


@pytest.mark.parametrize("top_candidates", [top_candidates_torch, top_candidates_triton])
@pytest.mark.parametrize(("width", "k", "reduced"), [(4099, 5, True), (7, 7, False), (259, 16, False)])
def test_the_candidates_are_the_best_tokens_with_the_targets_noise(top_candidates, width, k, reduced):
    _, _, table, slots, kv_lens = make_case(1, 1)
    logits = torch.randn(len(slots), 2, width)
    logits[:, 1, -k:] += 9  # the best may all be neighbours
    vocabulary = torch.randperm(2 * width)[:width].int() if reduced else None
    best, tokens = top_candidates(logits, k, vocabulary, table, slots, kv_lens)
    for step in range(2):
        columns = perturb_torch(logits[:, step], table, slots, kv_lens[slots], 1 + step, vocabulary).topk(k).indices
        assert torch.equal(best[:, step], logits[:, step].gather(1, columns))
        assert tokens[:, step].tolist() == (vocabulary[columns] if reduced else columns).tolist()
    _, tokens = top_candidates(logits * torch.nan, k, vocabulary, table, slots, kv_lens)
    assert set(tokens.flatten().tolist()) <= set(vocabulary.tolist() if reduced else range(width))


@pytest.mark.parametrize("rated_guess", [rated_guess_torch, rated_guess_triton])
@pytest.mark.parametrize(("width", "reduced"), [(4200, True), (VOCAB, False)])
def test_a_rated_guess_is_the_plain_guess_with_its_share_of_the_noised_scores(rated_guess, width, reduced):
    _, _, table, slots, positions = make_case(1, 1)
    logits = 3 * torch.randn(len(slots), width)
    arguments = (table, slots, positions[:3], 2, torch.randperm(9000)[:width].int() if reduced else None)
    tokens, confidences = rated_guess(logits, *arguments)
    assert tokens.tolist() == sample_torch(logits, *arguments, filtered=False).tolist()
    torch.testing.assert_close(confidences, perturb_torch(logits, *arguments).softmax(1).amax(1), atol=1e-4, rtol=0)
    assert rated_guess(logits * math.nan, *arguments)[1].tolist() == [0, 0, 0]
