import random

import pytest
import torch

from engine.kernels.speculation.ngram import match_confidence_torch
from engine.kernels.speculation.suffix import EarlierReplies, suffix_lookup_torch, suffix_lookup_triton
from tests.engine.kernels.cases import ints, make_rows

both = pytest.mark.parametrize("suffix_lookup", [suffix_lookup_torch, suffix_lookup_triton])


def look_up(suffix_lookup, texts, draft_length, max_match, replies=None):
    """Each text's continuation. Cells outside the texts hold a token that the texts have too."""
    metadata = make_rows([0] * len(texts), [len(text) for text in texts])
    history = torch.full((metadata.page_tables.page_ids.numel() * 16,), 2, dtype=torch.int32)
    history[metadata.slot_mapping] = ints([token for text in texts for token in text])
    metadata.page_tables.kv_lens[metadata.slots] = metadata.seq_lens
    earlier = None
    if replies is not None:
        lengths = torch.zeros_like(metadata.page_tables.kv_lens)
        earlier = EarlierReplies(lengths.new_full((len(lengths), 3000), 2), lengths)
        for slot, tokens in zip(metadata.slots.tolist(), replies, strict=True):
            lengths[slot] = len(tokens)
            earlier.tokens[slot, 3000 - len(tokens) :] = ints(tokens)
    return suffix_lookup(history, metadata.slots, metadata.page_tables, draft_length, max_match, earlier)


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
    assert look_up(suffix_lookup, [text for text, _ in cases], 3, 24).tokens.tolist() == [
        expected for _, expected in cases
    ]


@both
@pytest.mark.parametrize("with_replies", [False, True])
def test_lookup_equals_a_search_of_every_place(suffix_lookup, with_replies):
    def search(earlier, own):
        text = earlier + own
        places = [(size, stop) for stop in range(len(text)) for size in range(min(9, stop, len(own)) + 1)]
        size, stop = max(each for each in places if text[each[1] - each[0] : each[1]] == text[len(text) - each[0] :])
        return size, (text[stop:] * 5)[:5]

    rng = random.Random(0)
    texts = [rng.choices(range(rng.randint(2, 6)), k=rng.choice([1, 4, 30, 300])) for _ in range(16)]
    replies = [[]] * len(texts)
    if with_replies:
        replies = [rng.choices(range(-1, 6), k=size) + [-1] * bool(size) for size in [0, 20, 200, 2999] * 4]
    sizes, drafts = map(ints, zip(*map(search, replies, texts), strict=True))
    match = look_up(suffix_lookup, texts, 5, 9, replies if with_replies else None)
    assert match.tokens.tolist() == drafts.clamp(min=0).tolist()
    assert match.lengths.tolist() == sizes.tolist()
    expected = match_confidence_torch(sizes[:, None] + torch.arange(5)) * (drafts >= 0)
    torch.testing.assert_close(match.confidences, expected)
