"""The tuner under scripted acceptance and recorded costs. No clock is read."""

import random
from collections import Counter

import pytest

from engine.protocol import RoundCosts, StepResult
from engine.scheduler.acceptance import DraftJudge
from engine.scheduler.buckets import Load
from engine.scheduler.tuner import Choice, Tuner
from engine.shard.buckets import mixed_buckets, verify_buckets
from tests.engine.scheduler.scripted import ScriptedEngine, answer_to, deal, make_report

SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
DEPTHS = (0, 1, 2, 3, 5, 7, 11, 15)


def cost(rows):
    """Like the Qwen3-8B shape on an H200: a round is bound by memory up to about 128 rows, and then by arithmetic."""
    return max(0.005 + rows * 6e-6, 0.0025 + rows * 27e-6)


def drafting(requests, draft_length):
    return (3e-4 + requests * draft_length * 2e-6) * bool(draft_length)


def round_cost(requests, choice):
    return drafting(requests, choice.draft_length) + cost(requests + choice.budget)


def costed(draft_lengths=DEPTHS, tree_length=0, per_token=((1, 0.0),)):
    buckets = verify_buckets(SIZES[-1], draft_lengths, tree_length)
    return {
        "draft_lengths": draft_lengths,
        "tree_length": tree_length,
        "decode_buckets": SIZES,
        "verify_buckets": buckets,
        "mixed_buckets": mixed_buckets(8192, 0, 0),
        "costed_sizes": SIZES,
        "costs": tuple(tuple(round_cost(size, Choice(n, size * n)) for n in draft_lengths) for size in SIZES),
        "round_costs": RoundCosts(
            draft=tuple(tuple(drafting(size, n) for n in draft_lengths) for size in SIZES),
            verify=tuple((bucket, cost(bucket.rows)) for bucket in buckets),
            draft_per_token=(0.0,) * len(draft_lengths),
            verify_per_token=per_token,
        ),
    }


COSTED = costed()


@pytest.fixture
def tuner():
    return Tuner(make_report(**COSTED))


def run(tuner, requests, chance, rounds, overhead=0.0, host=0.0, tree=(None, 0)):
    """Each round's choice. `chance` is a number or a list, and `tree` gives one length a chance of its own."""
    rng = random.Random(0)
    chances = chance if isinstance(chance, list) else [chance] * requests
    choices = []
    for _ in range(rounds):
        choices.append(choice := tuner.choose(Load(requests, requests)))
        own_chances = [tree[1]] * requests if choice.draft_length == tree[0] else chances
        dealt = deal(rng, own_chances, choice.draft_length, choice.budget)
        tuner.observe(choice.draft_length, StepResult(0, [], [], num_drafts=dealt.num_drafts, ratings=dealt.ratings))
        tuner.observe_time(choice, max(round_cost(requests, choice), host) + overhead)
        tuner.host_time.observe_host(host)
    return choices


def usual(values):
    return Counter(values).most_common(1)[0][0]


def lengths(choices):
    return [choice.draft_length for choice in choices]


def speed(chances, choices):
    """Tokens a second that can be expected of these rounds."""
    tokens = 0
    for (draft_length, budget, _), count in Counter(choices).items():
        survivals = sorted((chance ** (1 + n) for chance in chances for n in range(draft_length)), reverse=True)
        tokens += count * (len(chances) + sum(survivals[:budget]))
    return tokens / sum(round_cost(len(chances), choice) for choice in choices)


def best_fixed_speed(chances):
    return max(speed(chances, [Choice(n, n * len(chances))]) for n in DEPTHS)


@pytest.mark.parametrize("chance", [0, 0.3, 0.6, 0.95])
@pytest.mark.parametrize("requests", [1, 8, 32, 128])
def test_tuning_comes_within_a_twentieth_of_the_best_fixed_draft_length(tuner, requests, chance):
    choices = run(tuner, requests, chance, 500 if requests < 32 else 120)
    assert speed([chance] * requests, choices[10:]) > 0.95 * best_fixed_speed([chance] * requests)


def test_where_rows_are_dear_a_mixed_batch_beats_every_fixed_length(tuner):
    chances = [0.9, 0.25] * 32
    assert speed(chances, run(tuner, 64, chances, 60)[10:]) > 1.15 * best_fixed_speed(chances)


def test_the_draft_length_falls_to_zero_under_load_and_returns_when_it_lifts(tuner):
    assert min(lengths(run(tuner, 1, 0.25, 500))) > 0
    assert lengths(run(tuner, 128, 0.25, 2000)).count(0) > 1900
    assert min(lengths(run(tuner, 1, 0.25, 50))) > 0


def test_a_draft_that_was_given_up_is_tried_again_and_taken_back(tuner):
    assert lengths(run(tuner, 32, 0, 2000)).count(0) > 1950
    assert usual(lengths(run(tuner, 32, 0.8, 600)[-100:])) >= 3


def test_time_that_every_round_pays_makes_deeper_rounds_worth_while(tuner):
    assert usual(lengths(run(tuner, 128, 0.25, 300))) == 0
    assert usual(lengths(run(tuner, 128, 0.25, 150, overhead=0.03))) > 0


def test_while_the_host_is_slower_than_the_device_drafts_fill_the_difference(tuner):
    choice = run(tuner, 128, 0.25, 150, host=0.012)[-1]
    assert 0.009 < round_cost(128, choice) < 0.014
    assert usual(lengths(run(tuner, 128, 0.25, 150, host=0.003))) == 0


def test_one_stall_does_not_change_the_draft_length(tuner):
    choice = run(tuner, 128, 0.25, 50)[-1]
    assert choice.draft_length == 0
    tuner.observe_time(choice, 10.0)
    tuner.host_time.observe_host(10.0)
    assert lengths(run(tuner, 128, 0.25, 10)) == [0] * 10


def test_requests_that_take_no_drafts_are_not_charged_for_them(tuner):
    run(tuner, 32, 0.6, 100)
    assert tuner.choose(Load(32, 0)).budget == tuner.choose(Load(32, 1)).budget == 0 < tuner.choose(Load(32, 32)).budget


@pytest.mark.parametrize(("per_token", "sign"), [(((1, 3e-8), (16, 3e-8)), 1), (((1, 3e-8), (16, 48e-8)), -1)])
def test_long_contexts_make_drafts_cheaper_if_attention_is_bound_by_memory_and_dearer_if_not(per_token, sign):
    budgets = []
    for context in (0, 64 * 32_000):
        tuner = Tuner(make_report(**costed(per_token=per_token)))
        run(tuner, 32, 0.7, 30)
        budgets.append(tuner.choose(Load(64, 64, context)).budget)
    assert sign * (budgets[1] - budgets[0]) > 0


def test_a_tree_is_used_while_rows_are_nearly_free():
    tuner = Tuner(make_report(**costed((0, 3, 7, 31), tree_length=31)))
    usual_lengths = [usual(lengths(run(tuner, requests, 0.6, 60, tree=(31, 0.75)))) for requests in (1, 128)]
    assert usual_lengths[0] == 31 > usual_lengths[1]
    assert 0 < tuner.choose(Load(1, 1, prefill_rows=40)).draft_length < 31


def test_beside_a_prefill_only_likely_drafts_are_worth_their_rows(tuner):
    budgets = []
    for chance in (0.9, 0.6, 0):
        run(tuner, 64, chance, 40)
        budgets.append(tuner.choose(Load(64, 64, prefill_rows=4000)).budget)
    assert budgets[0] > budgets[1] > budgets[2] == 0


def test_without_graphs_costs_are_extended_from_the_sizes_that_were_measured():
    tuner = Tuner(make_report(**COSTED | {"decode_buckets": (), "verify_buckets": (), "mixed_buckets": ()}))
    run(tuner, 1, 0.6, 300)
    each = [tuner.choose(Load(requests, requests)).budget / requests for requests in (1, 32, 1024)]
    assert each[0] > each[1] > each[2]


def test_a_pinned_draft_length_holds_whatever_is_accepted():
    assert set(run(Tuner(make_report(draft_lengths=(5,))), 128, 0, 10)) == {Choice(5, 640)}


def test_at_a_pinned_length_constant_arrivals_cost_a_request_no_draft():
    engine = ScriptedEngine(running=32, queued=200, chance=1, pages=1024)
    for number in range(100):
        engine.add(str(number), [number] * 20, 1 + 4 * (5 + number % 7))
    engine.drain()
    assert sum(bool(plan.chunks and plan.slots) for plan in engine.plans) > len(engine.plans) / 2
    assert all(each.accepted == each.drafted == 3 * each.rounds for each in engine.endings.values())
    meter = engine.scheduler.meter
    assert meter.round_requests == sum(len(plan.slots) for plan in engine.plans) == meter.lengths[3]
    assert meter.round_tokens == 4 * meter.round_requests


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
    judge = DraftJudge(make_report())
    for rounds in (600, 15000):
        for number in range(rounds):
            tried = number % 30 == 0
            judge.observe(1, tried, tried and number % 100 < 100 * chance)
        assert len(caplog.messages) == reports


@pytest.mark.parametrize("fields", [{"chance": 0.15}, {"chance": 0, "algorithm": "ngram", "aux_layers": ()}])
def test_neither_a_weak_draft_nor_a_fruitless_lookup_is_reported(caplog, fields):
    engine = ScriptedEngine(**fields)
    for number in range(20):
        engine.add(str(number), [number], 30)
    engine.drain()
    assert sum(each.rounds for each in engine.endings.values()) > 400
    assert caplog.messages == []


@pytest.mark.parametrize(("slack", "drafts"), [(0.0, True), (0.028, False)])
def test_slow_steps_are_put_down_to_the_host_only_if_it_did_not_wait_for_them(slack, drafts):
    engine = ScriptedEngine(running=128, chance=0.1, pages=8192, chunk_size=512, **COSTED)
    engine.scheduler.tuner.observe_time = lambda choice, seconds: None
    for number in range(128):
        engine.add(str(number), [number], 200)
    for _ in range(80):
        engine.launch()
        engine.in_flight[0][0].slack_seconds = slack
        engine.now += 0.03
        engine.step()
    assert (usual(plan.draft_length for plan in engine.plans[-20:]) > 0) == drafts
