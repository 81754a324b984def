"""Windowed layers free the pages that they have passed. The scripted shard fails if a row reads one that is gone."""

import random

import pytest

from engine.protocol import window_span
from tests.engine.scheduler.scripted import ScriptedEngine, answer_to

WINDOW = 10
PAGE = 4
CHUNK = 16


def make_engine(window_pages=24, pages=400, **fields):
    sizes = {"window": WINDOW, "chunk_size": CHUNK} | fields
    return ScriptedEngine(page_size=PAGE, pages=pages, window_pages=window_pages, **sizes)


def text(length, seed):
    rng = random.Random(seed)
    return [rng.randrange(1000) for _ in range(length)]


def cached_tokens(engine, prompt, max_tokens=30):
    name = str(len(engine.plans))
    engine.add(name, prompt, max_tokens)
    engine.drain()
    assert engine.tokens[name] == answer_to(prompt, max_tokens)
    return engine.endings[name].cached_tokens


def test_a_request_holds_a_window_and_a_chunk_however_long_it_is():
    engine = make_engine(window_pages=400)
    engine.add("long", text(300, 0), 300)
    held = []
    while not engine.scheduler.idle:
        engine.step()
        held.append(engine.scheduler.stats().active_window_pages)
    assert engine.tokens["long"] == answer_to(text(300, 0), 300)
    assert max(held) <= window_span(WINDOW, CHUNK, PAGE) == 8
    assert max(held[-50:]) <= 6


@pytest.mark.parametrize("disable_radix_cache", [False, True])
def test_the_smallest_pool_serves_long_requests_one_after_another(disable_radix_cache):
    engine = make_engine(window_span(WINDOW, CHUNK, PAGE), flags={"disable_radix_cache": disable_radix_cache})
    for seed in range(4):
        engine.add(str(seed), text(101 + seed, seed), 40)
    engine.drain()
    assert [engine.tokens[str(seed)] for seed in range(4)] == [
        answer_to(text(101 + seed, seed), 40) for seed in range(4)
    ]


def test_a_prompt_that_comes_again_hits_although_its_answer_has_passed_it():
    engine = make_engine()
    assert [cached_tokens(engine, text(201, 0), 200) for _ in range(2)] == [0, 200]


def test_a_chats_next_turn_hits_with_or_without_the_answer_after_another_long_prompt():
    engine = make_engine(window_pages=40)
    prompt = text(120, 0)
    cached_tokens(engine, prompt)
    cached_tokens(engine, text(600, 1))
    assert cached_tokens(engine, prompt + answer_to(prompt, 30) + text(5, 2)) == 148
    assert cached_tokens(engine, prompt[:-5] + text(20, 3)) == 112


def test_a_shared_prefix_whose_window_was_evicted_is_computed_once_more_and_then_kept():
    engine = make_engine()
    shared = text(161, 0)
    hits = [cached_tokens(engine, shared + text(100, seed), 5) for seed in range(1, 5)]
    assert hits[1] < 160
    assert hits[2:] == [160, 160]


def test_a_roomy_pool_hits_anywhere():
    engine = make_engine(window_pages=400)
    cached_tokens(engine, text(200, 0))
    assert cached_tokens(engine, text(200, 0)[:90] + text(9, 1)) == 88


def test_a_flush_empties_both_pools():
    engine = make_engine()
    cached_tokens(engine, text(50, 0))
    assert engine.scheduler.flush_cache()
    assert engine.scheduler._groups[0].window.pool.free == 24


@pytest.mark.slow
def test_any_history_gives_the_right_tokens_and_every_page_back():
    preemptions = 0
    hits = 0
    for seed in range(60):
        rng = random.Random(seed)
        window = rng.choice([1, 2, 5, 9, 30])
        chunk_size = rng.choice([3, 16, 64])
        window_pages = window_span(window, max(chunk_size, 8), PAGE) + rng.choice([0, 3, 12])
        engine = make_engine(
            window_pages,
            pages=rng.choice([40, 400]),
            window=window,
            chunk_size=chunk_size,
            groups=rng.choice([1, 2]),
            chance=rng.choice([0, 0.6, 1]),
            flags={"enable_priority_scheduling": True},
        )
        answers = {}
        aborted = set()
        for name in map(str, range(12)):
            prompt = text(80, rng.randrange(2))[: rng.randrange(1, 80)] + text(rng.randrange(12), name)
            answers[name] = answer_to(prompt, rng.randrange(1, 40))
            engine.add(name, prompt, len(answers[name]), priority=rng.choice([0, 0, 0, 1]))
            for _ in range(rng.randrange(6)):
                engine.step()
            if rng.random() < 0.2:
                aborted.add(victim := rng.choice(list(answers)))
                engine.scheduler.abort(victim)
        engine.drain()
        for name, answer in answers.items():
            assert engine.tokens[name] == (answer[: len(engine.tokens[name])] if name in aborted else answer), seed
        preemptions += engine.scheduler.stats().preemptions
        hits += sum(ending.cached_tokens > window for ending in engine.endings.values())
    assert min(preemptions, hits) > 50
