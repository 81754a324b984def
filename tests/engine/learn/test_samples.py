import random
from types import SimpleNamespace

import pytest
import torch

from engine.learn.samples import Ring, Samples
from engine.learn.slices import Budget


def test_a_rings_spans_never_overlap_or_leave_it_and_are_the_newest():
    rng = random.Random(0)
    ring = Ring(10, 300)
    added = []
    for _ in range(500):
        added.append(ring.add(rng.randint(5, 100), 2, False))
        rows = [row for span in ring.spans for row in range(span.first_row, span.first_row + span.length)]
        assert len(rows) == len(set(rows)) and set(rows) <= set(range(10, 310))
        assert list(ring.spans) == added[-len(ring.spans) :]
        assert ring.num_reply_rows == sum(span.length - 3 for span in ring.spans)


def test_held_out_text_is_trained_on_only_once_it_has_left_the_trials():
    sizes = SimpleNamespace(training_tokens=4000, held_out_tokens=200, state_size=4, slice_rows=1, row_length=64)
    samples = Samples(sizes, None, torch.device("cpu"))

    def texts(ring):
        rows = [slice(span.first_row, span.first_row + span.length) for span in ring.spans]
        assert all(torch.equal(samples._states[each, 0].int(), samples._tokens[each]) for each in rows)
        return [samples._tokens[each].tolist() for each in rows]

    rng = random.Random(0)
    added = []
    for number in range(40):
        tokens = torch.full((rng.randint(8, 64),), number, dtype=torch.int32)
        samples.add(tokens, tokens[:, None].expand(-1, 4).bfloat16(), 2, False, held_out=True)
        added.append(tokens.tolist())
        assert texts(samples.training) + texts(samples.held_out) == added
    assert len(samples.training.spans) > 30


@pytest.mark.parametrize("share", [0, 0.05, 0.3])
def test_slices_keep_to_their_share_and_an_idle_hour_buys_no_burst(share):
    now = 0.0
    budget = Budget(share, lambda: now)
    now = start = 3600.0
    slices = []
    for step in range(20_000):
        now += 0.001
        if budget.allows_slice():
            now += 0.01
            budget.charge(0.01)
            slices.append(step)
    spent = 0.01 * len(slices)
    allowed = share * (now - start)
    assert 0.95 * allowed <= spent <= allowed + 0.01 * bool(share)  # the last slice is not yet paid for
    assert not {0, 1} <= set(slices)
