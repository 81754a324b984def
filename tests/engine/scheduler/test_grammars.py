"""Nothing waits for a compile but its own request. The scripted shard fails any admission that would."""

import random

import pytest

from engine.grammar.limits import mark_costly
from engine.scheduler.grammars import MAX_UNUSED, MAX_UNUSED_COSTLY
from tests.engine.scheduler.scripted import ScriptedEngine, answer_to


def sent(engine):
    return [grammar for plan in engine.plans for _, grammar in plan.grammars]


def run_steps(engine, count):
    for _ in range(count):
        engine.step()


@pytest.mark.parametrize("groups", [1, 2])
def test_an_idle_engine_serves_others_while_a_grammar_compiles(groups):
    engine = ScriptedEngine(groups=groups)
    for shard in engine.shards:
        shard.slow_grammars.add("slow")
    engine.add("slow", [1], 5, grammar="slow")
    run_steps(engine, 5)
    assert engine.plans and all(plan.is_poll and not plan.segments for plan in engine.plans)
    assert engine.scheduler.in_shards() == {"slow"}

    engine.add("plain", [2], 5)
    engine.add("quick", [3], 5, grammar="quick")
    engine.run_until(lambda: engine.endings.keys() == {"plain", "quick"})
    for shard in engine.shards:
        shard.slow_grammars.clear()
    engine.drain()
    assert engine.tokens["slow"] == answer_to([1], 5)


def test_a_grammar_is_sent_once_and_is_then_admitted_without_a_poll():
    engine = ScriptedEngine()
    for name in "abc":
        engine.add(name, [1], 3, grammar="shared")
    engine.drain()
    polls = sum(plan.is_poll for plan in engine.plans)
    engine.add("later", [1], 3, grammar="shared")
    engine.drain()
    assert sent(engine) == ["shared"]
    assert sum(plan.is_poll for plan in engine.plans) == polls == 1


def test_a_grammar_is_held_however_many_others_pass_and_through_preemption():
    engine = ScriptedEngine(running=4, queued=2 * MAX_UNUSED, pages=12)
    for number in range(MAX_UNUSED + 20):
        engine.add(str(number), [number], 14, grammar=str(number))
    engine.drain()
    assert engine.scheduler.stats().preemptions > 0
    assert len(sent(engine)) == MAX_UNUSED + 20
    engine.add("last", [1], 1)
    engine.drain()
    assert len(engine.shards[0].grammars) == MAX_UNUSED


def test_few_costly_grammars_are_kept():
    engine = ScriptedEngine()
    for number in range(MAX_UNUSED_COSTLY + 3):
        engine.add(str(number), [1], 1, grammar=mark_costly('{"grammars": [{"name": "reply"' + str(number)))
    engine.drain()
    engine.add("last", [1], 1)
    engine.drain()
    assert len(engine.shards[0].grammars) == MAX_UNUSED_COSTLY


def test_a_request_that_ends_while_its_grammar_compiles_drops_it():
    engine = ScriptedEngine(timeouts=(5, None))
    engine.shards[0].slow_grammars.update("ab")
    engine.add("aborted", [1], 5, grammar="a")
    engine.add("late", [1], 5, grammar="b")
    run_steps(engine, 3)
    engine.scheduler.abort("aborted")
    engine.step()
    engine.now += 10
    engine.drain()
    reasons = {name: each.finish_reason for name, each in engine.endings.items()}
    assert reasons == {
        "aborted": "abort",
        "late": "timeout",
    }
    engine.add("next", [1], 1)
    engine.drain()
    assert not engine.shards[0].grammars


def test_a_trial_compiles_only_the_suspects_grammar():
    engine = ScriptedEngine()
    engine.shards[0].slow_grammars.add("suspect")
    engine.add("other", [1], 5, grammar="other")
    engine.add("suspect", [2], 9, done=answer_to([2], 3), on_trial=True, grammar="suspect")
    run_steps(engine, 5)
    assert (engine.scheduler.on_trial, sent(engine)) == ("suspect", ["suspect"])
    engine.shards[0].slow_grammars.clear()
    engine.drain()
    assert engine.tokens == {"other": answer_to([1], 5), "suspect": answer_to([2], 9)}


@pytest.mark.parametrize("seed", range(10))
def test_any_order_of_arrivals_compiles_and_aborts_ends_well(seed):
    rng = random.Random(seed)
    engine = ScriptedEngine(running=4, queued=200, pages=16, groups=rng.choice([1, 2]))
    for number in range(120):
        engine.add(str(number), [number], 8, on_trial=rng.random() < 0.05, grammar=rng.choice([None, *"abcdefgh"]))
        rng.choice(engine.shards).slow_grammars = set(rng.sample("abcdefgh", 4))
        engine.scheduler.abort(str(rng.randrange(200)))
        run_steps(engine, rng.randrange(4))
    for shard in engine.shards:
        shard.slow_grammars.clear()
    engine.drain()
    assert len(engine.endings) == 120
    for name, ending in engine.endings.items():
        assert ending.finish_reason == "abort" or engine.tokens[name] == answer_to([int(name)], 8)
