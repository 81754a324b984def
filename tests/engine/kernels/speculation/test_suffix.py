import random

import pytest
import torch

from engine.kernels.speculation.suffix import suffix_lookup_torch, suffix_lookup_triton
from tests.engine.kernels.cases import ints, make_rows

both = pytest.mark.parametrize("suffix_lookup", [suffix_lookup_torch, suffix_lookup_triton])


def look_up(suffix_lookup, texts, draft_length, max_match):
    """Each text's continuation. Cells outside the texts hold a token that the texts have too."""
    metadata = make_rows([0] * len(texts), [len(text) for text in texts])
    history = torch.full((metadata.page_tables.page_ids.numel() * 16,), 2, dtype=torch.int32)
    history[metadata.slot_mapping] = ints([token for text in texts for token in text])
    metadata.page_tables.kv_lens[metadata.slots] = metadata.seq_lens
    return suffix_lookup(history, metadata.slots, metadata.page_tables, draft_length, max_match).tolist()


@both
def test_lookup_continues_the_longest_and_then_the_latest_match(suffix_lookup):
    line = [*range(10, 30)]
    filler = [*range(100, 2200)]  # longer than one block of the kernel
    cases = [
        ([1, *line, 3, 4, 5, 2, *line, 6, 7, 8, 1, *line], [3, 4, 5]),
        ([1, *line, 3, 4, 5, *filler, 2, *line, 6, 7, 8, 1, *line], [3, 4, 5]),
        ([1, *line, 3, 4, 5, *filler, 1, *line, 6, 7, 8, 1, *line], [6, 7, 8]),
        ([*filler, *filler[:2060]], [2160, 2161, 2162]),
        ([8, 1, 2, 1], [2, 1, 2]),
        ([2, 2, 2], [2, 2, 2]),
        ([1, 2, 3], [3, 3, 3]),
        ([5], [5, 5, 5]),
    ]
    assert look_up(suffix_lookup, [text for text, _ in cases], 3, 24) == [expected for _, expected in cases]


@both
def test_lookup_equals_a_search_of_every_place(suffix_lookup):
    def search(text):
        places = [(size, stop) for stop in range(len(text)) for size in range(min(9, stop) + 1)]
        _, stop = max((size, stop) for size, stop in places if text[stop - size : stop] == text[len(text) - size :])
        return (text[stop:] * 5)[:5]

    rng = random.Random(0)
    texts = [rng.choices(range(rng.randint(2, 6)), k=rng.randint(1, 300)) for _ in range(20)]
    assert look_up(suffix_lookup, texts, 5, 9) == [search(text) for text in texts]
