"""Accepting drafts, moving their KV, and looking drafts up."""

import pytest
import torch

from engine.kernels.speculation.accept import accept_torch, accept_triton
from engine.kernels.speculation.ngram import ngram_lookup_torch, ngram_lookup_triton
from engine.kernels.speculation.tree import (
    compact_kv_torch,
    compact_kv_triton,
    tree_metadata_torch,
    tree_metadata_triton,
)
from tests.engine.kernels.cases import ints, make_rows, random_parents

both_accepts = pytest.mark.parametrize("accept", [accept_torch, accept_triton])


@both_accepts
def test_the_walk_stops_at_the_first_wrong_draft(accept):
    rows = make_rows([4] * 5, 3)
    rows.slots[3] = 0
    drawn = ints([[1, 2, 3], [1, 7, 3], [7, 2, 3], [1, 2, 3], [1, 2, 3]])
    # The last request has turned speculation off.
    accepted = accept(ints([9, 1, 2] * 5), drawn, rows, ints([0, 0, 1, 1, 1, 1]))
    assert accepted.emitted[:, 0].tolist() == [3, 2, 1, 1, 1]
    assert torch.equal(accepted.emitted[:, 1:4], drawn)
    assert accepted.emitted[:, 4:].tolist() == [[1, 1, 1], [1, 1, 0], [1, 0, 0], [1, 0, 0], [1, 0, 0]]
    assert accepted.num_kept.tolist() == [3, 2, 1, 0, 1]
    assert accepted.last_rows.tolist() == [2, 4, 6, 9, 12]
    assert accepted.last_tokens.tolist() == [3, 7, 7, 1, 1]
    assert torch.equal(accepted.next_tokens, drawn.flatten())


@both_accepts
def test_a_chunk_is_followed_by_its_next_prompt_token_or_its_draw(accept):
    rows = make_rows([9, 0, 5, 1], [1, 300, 2, 0])
    rows.slots[3] = 0
    accepted = accept(ints(range(303)), ints([[500], [501], [502], [0]]), rows, ints([1] * 5), ints([-1, -1, 77, 0]))
    assert accepted.next_tokens.tolist() == [500, *range(2, 301), 501, 302, 77]
    assert accepted.num_kept.tolist() == [1, 300, 2, 0]
    assert accepted.last_rows.tolist() == [0, 300, 302, 302]
    assert accepted.last_tokens.tolist() == [500, 501, 77, 0]


@both_accepts
def test_the_walk_follows_the_branch_that_the_target_drew(accept):
    rows = tree_metadata_torch(ints([[-1, 0, 0, 1, 2, 2]]), make_rows([4], 6))
    # Row 3 holds what its parent drew, but that parent is wrong.
    accepted = accept(ints([9, 10, 20, 11, 21, 22]), ints([[20, 11, 22, 0, 0, 33]]), rows, ints([1, 1]))
    assert accepted.emitted[0, :4].tolist() == [3, 20, 22, 33]
    assert accepted.emitted[0, 7:].tolist() == [1, 0, 1, 0, 0, 1]
    assert accepted.source_rows.tolist() == [0, 2, 5, 3, 4, 5]
    assert (accepted.last_rows.item(), accepted.last_tokens.item()) == (2, 33)


@both_accepts
def test_a_logit_that_is_not_finite_marks_its_segment_only_if_its_row_is_on_the_path(accept):
    logits, drawn = torch.zeros(4, 3, 5), ints([[1, 7, 7]] * 4)
    logits[0, 0, 0], logits[1, 1, 0], logits[2, 2, 0] = torch.nan, -torch.inf, torch.nan
    accepted = accept(ints([9, 1, 2] * 4), drawn, make_rows([5] * 4, 3), ints([1] * 5), None, logits.view(12, 5)[:, 0])
    assert accepted.emitted[:, 4:].tolist() == [[0, 0, 0], [0, 0, 0], [1, 1, 0], [1, 1, 0]]


@pytest.mark.parametrize("nodes", [7, 64])
def test_tree_kernels_match_their_twins_on_random_trees(nodes):
    in_line, parents = make_rows([3, 40, 17, 9], nodes), random_parents(4, nodes)
    rows, expected = tree_metadata_triton(parents, in_line), tree_metadata_torch(parents, in_line)
    assert torch.equal(rows.positions, expected.positions)
    assert torch.equal(rows.ancestors, expected.ancestors)

    tokens, drawn = torch.randint(2, (2, 4, nodes), dtype=torch.int32)
    arguments = tokens.flatten(), drawn, rows, ints([1] * 5)
    accepted = accept_torch(*arguments)
    assert accepted.num_kept.max() > 2
    assert [each.tolist() for each in accept_triton(*arguments)] == [each.tolist() for each in accepted]

    before = torch.randn(4, in_line.page_tables.page_ids.numel(), 16, 3, 16)
    pools = before.clone(), before.clone()
    compact_kv_torch(pools[0], rows.slot_mapping, accepted.source_rows, nodes)
    compact_kv_triton(pools[1], rows.slot_mapping, accepted.source_rows, nodes)
    assert torch.equal(*pools)
    assert not torch.equal(pools[0], before)


def test_branch_matches_its_twin_when_the_rows_are_the_last_level():
    in_line, parents = make_rows([30, 40], 4), random_parents(2, 12).where(torch.arange(12) >= 4, -1)
    rows, expected = tree_metadata_triton(parents, in_line), tree_metadata_torch(parents, in_line)
    assert torch.equal(rows.positions, expected.positions)
    assert torch.equal(rows.ancestors, expected.ancestors)


@pytest.mark.parametrize("ngram_lookup", [ngram_lookup_torch, ngram_lookup_triton])
def test_lookup_continues_the_longest_and_then_the_latest_match(ngram_lookup):
    cases = [
        ([1, 2, 3, 4, 5, 6, 9, 2, 7, 7, 7, 1, 2], [3, 4, 5, 6]),
        ([1, 2, 3, 3, 3, 3, 1, 2, 4, 5, 6, 7, 1, 2], [4, 5, 6, 7]),
        ([8, 1, 2, 1], [2, 1, 2, 1]),
        ([5], [5, 5, 5, 5]),
        ([1, 2, 3], [3, 3, 3, 3]),
        ([*range(1500), 1100], [1101, 1102, 1103, 1104]),
    ]
    rows = make_rows([0] * len(cases), [len(text) for text, _ in cases])
    history = torch.full((rows.page_tables.page_ids.numel() * 16,), 2, dtype=torch.int32)
    history[rows.slot_mapping] = ints([token for text, _ in cases for token in text])
    rows.page_tables.kv_lens[rows.slots] = rows.seq_lens
    assert ngram_lookup(history, rows.slots, rows.page_tables, 4, 3).tolist() == [expected for _, expected in cases]
