import random

import pytest

from engine.learn.samples import Ring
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
