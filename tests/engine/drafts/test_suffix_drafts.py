"""Suffix drafts in the engine. `make test-full` gives them every option."""

import pytest

from engine import EngineConfig, SamplingParams
from engine.protocol import Request
from engine.scheduler import replies
from tests.engine.drafts.variants import save_draft
from tests.engine.support import accepted, greedy, make_llm, random_prompts, refusal, rounds_of, tokens_of


@pytest.fixture(scope="module")
def suffix(tiny_model):
    return make_llm(tiny_model, speculative_algorithm="suffix")


def test_text_equals_plain_decoding(plain, suffix):
    prompts = random_prompts(1, 9, 30)
    params = [greedy(100), greedy(60, frequency_penalty=0.1), SamplingParams(max_tokens=80, temperature=0.3, seed=1)]
    completions = suffix.generate(prompts, params)
    assert tokens_of(completions) == tokens_of(plain.generate(prompts, params))
    assert accepted(completions) > 0


def test_a_long_match_beats_a_later_short_one(tiny_model, suffix):
    """The reply is forced to be all 7s, which followed the long match. The n-gram draft sees only the short one."""
    (line,) = random_prompts(20)
    prompt = [3, *line, *[7] * 17, 4, *line[-8:], 7, 9, 5, *line]
    params = greedy(17, logit_bias={7: 100})
    ngram = make_llm(tiny_model, speculative_algorithm="ngram", speculative_num_steps=15)
    assert [llm.generate([prompt], params)[0].rounds > 1 for llm in (suffix, ngram)] == [False, True]


def test_by_default_a_request_never_drafts_from_another(suffix):
    prompt = random_prompts(10, seed=4)
    params = SamplingParams(max_tokens=12, temperature=100, seed=0, ignore_eos=True)
    (first,) = suffix.generate(prompt, params)
    again = suffix.generate(prompt * 2, params)
    assert tokens_of(again) == [first.token_ids] * 2
    assert accepted(again) == 0
    assert [accepted_with(suffix, "a") for _ in range(2)] == [[0], [0]]


def accepted_with(llm, *salts):
    """Each request gets the same reply, which repeats nothing. Only another's copy of it can be drafted from."""
    params = SamplingParams(max_tokens=12, temperature=100, seed=0, ignore_eos=True)
    (prompt,) = random_prompts(10, seed=4)
    requests = [Request(str(n), prompt, params, cache_salt=salt) for n, salt in enumerate(salts)]
    counts = {output.id: output.accepted for output in llm.run(iter(requests))}
    return [counts[request.id] for request in requests]


def test_only_requests_with_the_same_salt_draft_from_each_other(tiny_model):
    llm = make_llm(tiny_model, speculative_algorithm="suffix", speculative_suffix_history=50, max_running_requests=2)
    assert accepted_with(llm, "a", None, "") == [0, 0, 0]
    assert accepted_with(llm, "a", "a") == [10, 10]
    # These take over the slots that have just held a's replies.
    assert accepted_with(llm, "b", None, "", "A", "a ") == [0] * 5
    assert accepted_with(llm, "c", "b") == [0, 10]
    assert llm.scheduler.flush_cache()
    assert accepted_with(llm, "a") == [0]


def test_the_reply_history_keeps_each_salts_latest_tokens_within_its_limits(monkeypatch):
    monkeypatch.setattr(replies, "_MAX_TOKENS", 12)
    history = replies.ReplyHistory(5)
    for salt, reply in [("a", [1, 2]), ("b", [3, 4, 5]), ("a", [6, 7, 8]), ("c", [9, 9, 9])]:
        history.remember(salt, reply)
    assert [[*memoryview(history.recall(salt)).cast("i")] for salt in "abc"] == [[-1, 6, 7, 8, -1], [], [9, 9, 9, -1]]


@pytest.mark.parametrize("tree", [{}, {"speculative_eagle_topk": 2, "speculative_num_draft_tokens": 17}])
def test_a_strong_match_stands_in_for_a_trained_draft_and_a_weak_one_does_not(tiny_model, tmp_path, tree):
    """The reply is forced to be all 7s, which the draft does not expect."""
    (line,) = random_prompts(8)
    prompts = [[3, *line, *[7] * 17, 4, *line], [3, *line, *[7] * 17, 4, *line[-2:]]]
    draft = save_draft(tmp_path, tiny_model, "dflash2")
    llm = make_llm(tiny_model, draft, speculative_suffix_min_match=2, **tree)
    length = llm.shard.report.draft_length
    strong, weak = (rounds_of(llm, prompt, greedy(2 + length, logit_bias={7: 100}))[1] for prompt in prompts)
    assert strong == [7] * (1 + length)
    assert weak == [7]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"speculative_suffix_history": 100}, "needs suffix drafts"),
        ({"speculative_suffix_min_match": 65}, "at most 64"),
        ({"speculative_suffix_min_match": 4, "speculative_algorithm": "ngram"}, "needs a draft model"),
    ],
)
def test_a_suffix_setting_that_would_do_nothing_is_refused(fields, message):
    with refusal(message):
        EngineConfig(**fields)
