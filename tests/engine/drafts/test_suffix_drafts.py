"""Suffix drafts in the engine. `make test-full` gives them every option."""

import pytest

from engine import SamplingParams
from tests.engine.support import accepted, greedy, make_llm, random_prompts, tokens_of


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


def test_a_request_never_drafts_from_another(suffix):
    prompt = random_prompts(10, seed=4)
    params = SamplingParams(max_tokens=12, temperature=100, seed=0, ignore_eos=True)
    (first,) = suffix.generate(prompt, params)
    again = suffix.generate(prompt * 2, params)
    assert tokens_of(again) == [first.token_ids] * 2
    assert accepted(again) == 0
