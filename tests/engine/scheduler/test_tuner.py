"""The tuner under scripted acceptance and recorded costs. No clock is read."""

import random
from collections import Counter

import pytest

from engine.scheduler.tuner import Tuner
from tests.engine.scheduler.scripted import ScriptedEngine, answer_to, count_accepted, make_report

# vLLM's milliseconds a round for the Qwen3-8B shape on an H200, by batch size: plain, and with 15 DFlash drafts.
MEASURED = {1: (5.02, 6.25), 8: (5.39, 7.10), 32: (5.86, 15.57), 128: (8.88, 58.15)}
DEPTHS = (0, 1, 2, 3, 5, 7, 11, 15)


def cost(requests, draft_length):
    plain, deepest = MEASURED[requests]
    return (plain + (deepest - plain) * draft_length / 15) / 1000


COSTED = {
    "draft_lengths": DEPTHS,
    "decode_buckets": tuple(MEASURED),
    "costed_sizes": tuple(MEASURED),
    "costs": tuple(tuple(cost(requests, draft_length) for draft_length in DEPTHS) for requests in MEASURED),
}


@pytest.fixture
def tuner():
    return Tuner(make_report(**COSTED))


def run(tuner, requests, chance, rounds, overhead=0.0):
    """The depth of each round."""
    rng = random.Random(0)
    draft_lengths = []
    for _ in range(rounds):
        draft_lengths.append(draft_length := tuner.choose(requests, requests))
        counts = [count_accepted(rng, chance, draft_length) for _ in range(requests)]
        tuner.observe(requests, [sum(count > index for count in counts) for index in range(draft_length)])
        tuner.observe_time(requests, draft_length, cost(requests, draft_length) + overhead)
    return draft_lengths


def usual(draft_lengths):
    return Counter(draft_lengths).most_common(1)[0][0]


def speed(requests, chance, draft_lengths):
    """Tokens a second that one request can expect from rounds of these depths."""
    tokens = sum(chance**drafts for draft_length in draft_lengths for drafts in range(1 + draft_length))
    return tokens / sum(cost(requests, draft_length) for draft_length in draft_lengths)


def test_the_draft_length_lies_between_the_extremes_when_that_is_fastest(tuner):
    draft_lengths = run(tuner, 32, 0.6, 300)
    assert set(draft_lengths[10:]) <= {2, 3}  # which are within 2% of each other
    assert speed(32, 0.6, draft_lengths) > 1.5 * max(speed(32, 0.6, [extreme]) for extreme in (0, 15))


@pytest.mark.parametrize("chance", [0, 0.3, 0.6, 0.95])
@pytest.mark.parametrize("requests", MEASURED)
def test_tuning_comes_within_a_twentieth_of_the_best_fixed_draft_length(tuner, requests, chance):
    best = max(speed(requests, chance, [draft_length]) for draft_length in DEPTHS)
    assert speed(requests, chance, run(tuner, requests, chance, 500)) > 0.95 * best


def test_the_draft_length_falls_to_zero_under_load_and_returns_when_it_lifts(tuner):
    assert min(run(tuner, 1, 0.25, 500)) > 0
    assert run(tuner, 128, 0.25, 2000).count(0) > 1900
    assert min(run(tuner, 1, 0.25, 50)) > 0


def test_a_draft_that_was_given_up_is_tried_again_and_taken_back(tuner):
    assert run(tuner, 32, 0, 2000).count(0) > 1950
    assert usual(run(tuner, 32, 0.8, 2000)[-500:]) >= 3


def test_time_that_every_round_pays_makes_deeper_rounds_worth_while(tuner):
    assert usual(run(tuner, 128, 0.25, 300)) == 0
    assert usual(run(tuner, 128, 0.25, 300, overhead=0.03)) > 0


def test_one_stall_does_not_change_the_draft_length(tuner):
    run(tuner, 128, 0.25, 50)
    assert tuner.choose(128, 128) == 0
    tuner.observe_time(128, 0, 10.0)
    assert tuner.choose(128, 128) == 0


def test_requests_that_take_no_drafts_are_not_charged_for_them(tuner):
    run(tuner, 32, 0.6, 100)
    assert tuner.choose(32, 0) == tuner.choose(32, 1) == 0 < tuner.choose(32, 32)


def test_without_graphs_costs_are_extended_from_the_sizes_that_were_measured():
    tuner = Tuner(make_report(draft_lengths=DEPTHS, costed_sizes=(1, 32), costs=COSTED["costs"][::2]))
    run(tuner, 1, 0.6, 300)
    assert tuner.choose(1, 1) > tuner.choose(32, 32) > tuner.choose(1024, 1024)


def test_a_pinned_draft_length_holds_whatever_is_accepted():
    assert set(run(Tuner(make_report(draft_lengths=(5,))), 128, 0, 50)) == {5}


def test_a_stream_speculates_again_once_a_crowd_has_left():
    engine = ScriptedEngine(running=128, chance=0.2, pages=4096, chunk_size=512, **COSTED)
    engine.add("stream", [0], 300)
    engine.run_until(lambda: len(engine.tokens["stream"]) > 80)
    for number in range(1, 128):
        engine.add(str(number), [number], 60)
    engine.drain()
    rounds = [plan for plan in engine.plans if not plan.chunks]
    assert usual(plan.draft_length for plan in rounds if len(plan.slots) > 32) == 0
    assert all(plan.draft_length > 0 for plan in rounds[:50] + rounds[-50:])
    assert engine.tokens["stream"] == answer_to([0], 300)
    assert engine.endings["stream"].accepted > 0


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("running", [1, 32])
def test_a_draft_that_is_never_accepted_is_reported_once(caplog, adaptive, running):
    engine = ScriptedEngine(running, queued=256, chance=0, pages=1024, **COSTED if adaptive else {})
    for number in range(100):
        engine.add(str(number), [number], 30)
    engine.drain()
    (message,) = caplog.messages
    assert "accepted almost never (0 tokens" in message
    assert "it reads layers [1, 2]; see --speculative-taps" in message


@pytest.mark.parametrize(("chance", "reports"), [(0, 1), (0.3, 0)])
def test_a_lone_stream_soon_hears_of_a_draft_that_is_too_dear_to_keep_trying(caplog, chance, reports):
    costs = (tuple(1 + draft_length / 4 for draft_length in DEPTHS),)
    tuner = Tuner(make_report(draft_lengths=DEPTHS, costed_sizes=(1,), costs=costs))
    run(tuner, 1, chance, 600)
    assert len(caplog.messages) == reports
    run(tuner, 1, chance, 15000)
    assert len(caplog.messages) == reports


@pytest.mark.parametrize("fields", [{"chance": 0.15}, {"chance": 0, "algorithm": "ngram", "aux_layers": ()}])
def test_neither_a_weak_draft_nor_a_fruitless_lookup_is_reported(caplog, fields):
    engine = ScriptedEngine(**fields)
    for number in range(20):
        engine.add(str(number), [number], 30)
    engine.drain()
    assert sum(each.rounds for each in engine.endings.values()) > 400
    assert caplog.messages == []
