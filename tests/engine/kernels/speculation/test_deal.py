from dataclasses import replace

import pytest
import torch

from engine.kernels.attention.paged import AttentionParams, attention_torch, attention_triton
from engine.kernels.sampling.logits import MASKED, PROCESSED, LogitsTable, process_logits_torch, process_logits_triton
from engine.kernels.speculation import deal
from engine.kernels.speculation.accept import accept_torch, accept_triton
from engine.kernels.speculation.tree import tree_metadata_torch, tree_metadata_triton
from engine.metadata import MIXED_KINDS, Ragged
from tests.engine.kernels.cases import assert_near, ints, make_kv, make_rows, random_parents

LENGTH = 6


def rated_table(rate, count, tree=False):
    torch.manual_seed(0)
    table = torch.zeros(count, deal.NUM_PLANES, LENGTH + 1, dtype=torch.int32)
    confidences = torch.rand(count, LENGTH)
    confidences[0, :3] = torch.tensor([1, torch.nan, 0])
    proposal = torch.randint(2, (count, LENGTH)).int(), random_parents(count, 1 + LENGTH) if tree else None, confidences
    from_suffix = torch.randint(2, (count,)).int()
    speculating = (torch.arange(count + 1) != 2).int()
    temperatures = torch.randint(2, (count + 1, 4)).float()[:, 0]
    chances = torch.randint(8, 17, deal.CALIBRATION_SHAPE).flatten() / 16  # their products are exact in any order
    rate(table, ints(range(count, 0, -1)), *proposal, from_suffix, speculating, temperatures, chances)
    return table


@pytest.mark.parametrize("tree", [False, True])
def test_levels_match_their_twin_and_never_rise(tree):
    table = rated_table(deal.rate_drafts_torch, 5, tree)
    assert torch.equal(rated_table(deal.rate_drafts_triton, 5, tree), table)
    levels = table[:, deal.LEVELS, :LENGTH]
    assert (levels.diff() <= 0).all()
    assert (levels[:, -1] > 0).tolist() == [True, True, True, False, True]


@pytest.mark.parametrize("budget", [0, 1, 157, 69 * LENGTH + 2, 70 * LENGTH])
def test_exactly_the_budget_is_dealt_and_to_the_highest_levels(budget):
    table = rated_table(deal.rate_drafts_torch, 70)
    actual = table.clone()
    deal.deal_rows_torch(table, LENGTH, ints([budget]))
    deal.deal_rows_triton(actual, LENGTH, ints([budget]))
    assert torch.equal(actual, table)
    levels = table[:, deal.LEVELS, :LENGTH]
    is_dealt = torch.arange(LENGTH) < table[:, deal.HEADER, deal.NUM_DEALT, None]
    assert sorted(levels[is_dealt].tolist(), reverse=True) == sorted(levels.flatten().tolist(), reverse=True)[:budget]


@pytest.mark.parametrize("tree", [False, True])
def test_a_step_that_verifies_beside_prefills_matches_the_twins(tree):
    """Four requests verify 13 drafts. Two chunks follow, and then three pad segments, of which two are empty."""
    table = rated_table(deal.rate_drafts_torch, 4, tree)
    deal.deal_rows_torch(table, LENGTH, ints([13]))
    slots = ints([9, 8, 7, 6, 5, 4, 0, 0, 0])
    planned = ints([0, 1, 2, 3, 17, 87, 88, 88, 91, 91])
    arguments = table, ints([4, 6]), slots, planned, ints(range(91)), ints(range(10, 20)), 91, 24
    layout = deal.lay_out_torch(*arguments)
    assert [each.tolist() for each in deal.lay_out_triton(*arguments)] == [each.tolist() for each in layout]
    assert layout.node_rows.tolist() == [*range(17), 86, 87] + [90] * 5

    metadata = make_rows([9, 70, 4, 30, 5, 0, 1, 1, 1], layout.cu_seqlens_q.diff().tolist())
    ragged = Ragged(1 + LENGTH, layout.cu_nodes, layout.node_segments, ints([4]))
    metadata = replace(metadata, kinds=MIXED_KINDS, ragged=ragged)
    kv = make_kv(metadata, 2, 16, torch.float32)
    queries = torch.randn(91, 64)
    causal = attention_torch(queries, metadata, kv, AttentionParams())
    if tree:
        actual = tree_metadata_triton(layout.parents, metadata)
        metadata = tree_metadata_torch(layout.parents, metadata)
        for name in ("positions", "span_starts", "ancestors"):
            assert torch.equal(getattr(actual, name), getattr(metadata, name))
    attended = attention_torch(queries, metadata, kv, AttentionParams())
    assert_near(attention_triton(queries, metadata, kv, AttentionParams()), attended, torch.float32)
    assert_near(attended[17:], causal[17:], torch.float32)

    metadata = replace(metadata, slots=slots)
    forced = ints([-1] * 4 + [77, -1, 0, 0, 0])
    arguments = layout.tokens, torch.randint(2, (24,)).int(), metadata, ints([0] + [1] * 9), forced, torch.zeros(24)
    accepted = accept_torch(*arguments)
    assert [each.tolist() for each in accept_triton(*arguments)] == [each.tolist() for each in accepted]
    assert accepted.num_kept[4:].tolist() == [70, 1, 0, 0, 0]
    assert accepted.num_kept[:4].max() > 1

    modes = ints([[0, 0]] + [[PROCESSED, 73], [MASKED, 12]] * 5)
    counts = torch.randint(14, (11, 96), dtype=torch.int32)
    masks = torch.randint(-(2**31), 2**31, (24, 3)).int()
    logits_table = LogitsTable(modes, torch.rand(11, 3) + 0.5, counts, torch.randn(11, 96), masks)
    logits = torch.randn(24, 96)
    expected = logits.clone()
    process_logits_triton(logits, logits_table, metadata, layout.tokens)
    process_logits_torch(expected, logits_table, metadata, layout.tokens)
    torch.testing.assert_close(logits, expected)
