import pytest
import torch

from engine.kernels.speculation.accept import accept_torch, accept_triton
from engine.kernels.speculation.tree import (
    tree_metadata_torch,
)
from tests.engine.kernels.cases import ints, make_rows

both_accepts = pytest.mark.parametrize("accept", [accept_torch, accept_triton])


@both_accepts
def test_acceptance_stops_at_the_first_wrong_draft(accept):
    metadata = make_rows([4] * 5, 3)
    metadata.slots[3] = 0
    sampled = ints([[1, 2, 3], [1, 7, 3], [7, 2, 3], [1, 2, 3], [1, 2, 3]])
    # The last request has turned speculation off.
    accepted = accept(ints([9, 1, 2] * 5), sampled, metadata, ints([0, 0, 1, 1, 1, 1]))
    assert accepted.emitted[:, 0].tolist() == [3, 2, 1, 1, 1]
    assert torch.equal(accepted.emitted[:, 1:4], sampled)
    assert accepted.emitted[:, 4:].tolist() == [[1, 1, 1], [1, 1, 0], [1, 0, 0], [1, 0, 0], [1, 0, 0]]
    assert accepted.num_kept.tolist() == [3, 2, 1, 0, 1]
    assert accepted.last_rows.tolist() == [2, 4, 6, 9, 12]
    assert accepted.last_tokens.tolist() == [3, 7, 7, 1, 1]
    assert torch.equal(accepted.next_tokens, sampled.flatten())


@both_accepts
def test_a_chunk_is_followed_by_its_next_prompt_token_or_its_draw(accept):
    metadata = make_rows([9, 0, 5, 1], [1, 300, 2, 0])
    metadata.slots[3] = 0
    accepted = accept(
        ints(range(303)), ints([[500], [501], [502], [0]]), metadata, ints([1] * 5), ints([-1, -1, 77, 0])
    )
    assert accepted.next_tokens.tolist() == [500, *range(2, 301), 501, 302, 77]
    assert accepted.num_kept.tolist() == [1, 300, 2, 0]
    assert accepted.last_rows.tolist() == [0, 300, 302, 302]
    assert accepted.last_tokens.tolist() == [500, 501, 77, 0]


@both_accepts
def test_acceptance_follows_the_branch_that_the_target_sampled(accept):
    metadata = tree_metadata_torch(ints([[-1, 0, 0, 1, 2, 2]]), make_rows([4], 6))
    # Row 3 holds what its parent drew, but that parent is wrong.
    accepted = accept(ints([9, 10, 20, 11, 21, 22]), ints([[20, 11, 22, 0, 0, 33]]), metadata, ints([1, 1]))
    assert accepted.emitted[0, :4].tolist() == [3, 20, 22, 33]
    assert accepted.emitted[0, 7:].tolist() == [1, 0, 1, 0, 0, 1]
    assert accepted.source_rows.tolist() == [0, 2, 5, 3, 4, 5]
    assert (accepted.last_rows.item(), accepted.last_tokens.item()) == (2, 33)


@both_accepts
def test_a_logit_that_is_not_finite_marks_its_segment_only_if_its_row_is_on_the_path(accept):
    logits = torch.zeros(4, 3, 5)
    sampled = ints([[1, 7, 7]] * 4)
    logits[0, 0, 0] = torch.nan
    logits[1, 1, 0] = -torch.inf
    logits[2, 2, 0] = torch.nan
    accepted = accept(
        ints([9, 1, 2] * 4), sampled, make_rows([5] * 4, 3), ints([1] * 5), None, logits.view(12, 5)[:, 0]
    )
    assert accepted.emitted[:, 4:].tolist() == [[0, 0, 0], [0, 0, 0], [1, 1, 0], [1, 1, 0]]
