import pytest
import torch

from engine.kernels.speculation.ngram import match_confidence_torch, ngram_lookup_torch, ngram_lookup_triton
from tests.engine.kernels.cases import ints, make_rows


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
    metadata = make_rows([0] * len(cases), [len(text) for text, _ in cases])
    history = torch.full((metadata.page_tables.page_ids.numel() * 16,), 2, dtype=torch.int32)
    history[metadata.slot_mapping] = ints([token for text, _ in cases for token in text])
    metadata.page_tables.kv_lens[metadata.slots] = metadata.seq_lens
    tokens, confidences = ngram_lookup(history, metadata.slots, metadata.page_tables, 4, 3)
    assert tokens.tolist() == [expected for _, expected in cases]
    match_lens = ints([2, 2, 1, 0, 0, 1])
    torch.testing.assert_close(confidences, match_confidence_torch(match_lens[:, None] + torch.arange(4)))
    assert (confidences.diff() > 0).all()
