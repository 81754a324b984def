import pytest
import torch

from engine.kernels.speculation.accept import accept_torch, accept_triton
from engine.kernels.speculation.tree import (
    compact_kv_torch,
    compact_kv_triton,
    tree_metadata_torch,
    tree_metadata_triton,
)
from tests.engine.kernels.cases import ints, make_rows, random_parents


@pytest.mark.parametrize("nodes", [7, 64])
def test_tree_kernels_match_their_twins_on_random_trees(nodes):
    chain = make_rows([3, 40, 17, 9], nodes)
    parents = random_parents(4, nodes)
    metadata = tree_metadata_triton(parents, chain)
    expected = tree_metadata_torch(parents, chain)
    assert torch.equal(metadata.positions, expected.positions)
    assert torch.equal(metadata.ancestors, expected.ancestors)
    assert torch.equal(metadata.span_starts, expected.span_starts)

    tokens, sampled = torch.randint(2, (2, 4, nodes), dtype=torch.int32)
    arguments = tokens.flatten(), sampled, metadata, ints([1] * 5)
    accepted = accept_torch(*arguments)
    assert accepted.num_kept.max() > 2
    assert [each.tolist() for each in accept_triton(*arguments)] == [each.tolist() for each in accepted]

    before = torch.randn(4, chain.page_tables.page_ids.numel(), 16, 3, 16)
    pools = before.clone(), before.clone()
    compact_kv_torch(pools[0], metadata.slot_mapping, accepted.source_rows, metadata.cu_seqlens_q)
    compact_kv_triton(pools[1], metadata.slot_mapping, accepted.source_rows, metadata.cu_seqlens_q)
    assert torch.equal(*pools)
    assert not torch.equal(pools[0], before)


def test_tree_metadata_matches_its_twin_when_the_rows_are_the_last_level():
    chain = make_rows([30, 40], 4)
    parents = random_parents(2, 12).where(torch.arange(12) >= 4, -1)
    metadata = tree_metadata_triton(parents, chain)
    expected = tree_metadata_torch(parents, chain)
    assert torch.equal(metadata.positions, expected.positions)
    assert torch.equal(metadata.ancestors, expected.ancestors)
    assert torch.equal(metadata.span_starts, expected.span_starts)
