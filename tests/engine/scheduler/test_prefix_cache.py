"""Namespaces, flushing and switching off, for KV pages and recurrent states alike."""

import pytest

from engine import SamplingParams
from engine.protocol import Request
from engine.scheduler.pages import PagePool
from tests.engine.scheduler.scripted import ScriptedEngine, answer_to

PROMPT = list(range(40))

both_kinds = pytest.mark.parametrize("saved_states", [0, 8], ids=["attention", "recurrent"])


def cached_tokens(engine, salt=None):
    engine.add("request", PROMPT, 5, salt=salt)
    engine.drain()
    assert engine.tokens["request"] == answer_to(PROMPT, 5)
    return engine.endings["request"].cached_tokens


@both_kinds
def test_a_prefix_is_found_only_under_the_salt_that_stored_it(saved_states):
    engine = ScriptedEngine(pages=200, saved_states=saved_states)
    salts = [None, "alice", "bob", "alice ", "\ud800"]
    assert [cached_tokens(engine, salt) for salt in salts] == [0] * len(salts)
    assert min(cached_tokens(engine, salt) for salt in salts) >= 32


def test_salts_with_one_prompt_start_from_different_recurrent_states():
    engine = ScriptedEngine(pages=200, saved_states=8)
    for salt in ("alice", "bob", "alice", "bob"):
        cached_tokens(engine, salt)
    alice, bob, alice_again, bob_again = (admission for plan in engine.plans for admission in plan.admissions)
    assert alice.save_points == [(32, alice_again.saved_state)]
    assert bob.save_points == [(32, bob_again.saved_state)]
    assert alice_again.saved_state != bob_again.saved_state


def test_a_request_prints_without_its_salt():
    request = Request("id", [1, 2], SamplingParams(), cache_salt="secret")
    assert "secret" not in f"{request} {request!r}"


@both_kinds
def test_with_the_cache_off_nothing_is_kept_or_reused(saved_states):
    engine = ScriptedEngine(saved_states=saved_states, flags={"disable_radix_cache": True})
    assert [cached_tokens(engine), cached_tokens(engine)] == [0, 0]
    assert engine.scheduler.stats().cached_pages == 0
    assert not any(admission.save_points for plan in engine.plans for admission in plan.admissions)


@both_kinds
def test_a_flush_waits_for_running_requests_and_then_forgets_everything(saved_states):
    engine = ScriptedEngine(saved_states=saved_states)
    engine.add("running", PROMPT, 50)
    engine.step()
    assert not engine.scheduler.flush_cache()
    engine.drain()
    assert cached_tokens(engine) > 0
    assert engine.scheduler.flush_cache()
    assert engine.scheduler.stats().cached_pages == 0
    assert cached_tokens(engine) == 0


def test_a_request_that_waits_for_pages_does_not_match_its_prefix_in_every_step(monkeypatch):
    engine = ScriptedEngine(pages=200, chunk_size=1000, chance=0, context_length=790)
    engine.add("first", range(400), 1)
    engine.drain()
    engine.add("running", [999] * 50, 200)
    engine.step()
    engine.add("waiting", range(760), 5)

    lookups = []
    find = PagePool.find
    monkeypatch.setattr(PagePool, "find", lambda pool, prefix_hash: lookups.append(1) or find(pool, prefix_hash))
    engine.drain()
    assert [*engine.endings] == ["first", "running", "waiting"]
    assert engine.endings["waiting"].cached_tokens == 400 - 4
    assert len(lookups) <= 2 * 100  # once when it is blocked, and once when it is admitted
