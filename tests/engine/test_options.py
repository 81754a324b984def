"""Every option gives, under every draft method, what it gives when tokens come one at a time."""

import json
import re

import pytest
import torch
from llguidance import LLMatcher
from transformers import RepetitionPenaltyLogitsProcessor

from engine import SamplingParams
from engine.errors import RequestError
from engine.protocol import Request
from tests.engine.support import (
    accepted,
    assert_pool_is_whole,
    greedy,
    load_oracle,
    make_llm,
    random_prompts,
    tokens_of,
)
from tests.tiny import EOS, VOCAB

WORDS = r"([a-m]{1,6}[ ,]){12,20}\."
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 30}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}
JSON = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
OPTIONS = {
    "none": {},
    "frequency": {"frequency_penalty": 0.7},
    "negative frequency": {"frequency_penalty": -0.3},
    "presence": {"presence_penalty": 1.5},
    "repetition": {"repetition_penalty": 1.2},
    "bias": {"logit_bias": {token: 1.5 if token % 2 else -100 for token in range(3, VOCAB, 3)}},
    "least": {"min_tokens": 30, "stop_token_ids": [*range(5, VOCAB, 5)]},
    "regex": {"grammar": LLMatcher.grammar_from_regex(WORDS)},
    "schema": {"grammar": JSON},
    "everything": {"grammar": JSON, "frequency_penalty": -0.2, "repetition_penalty": 1.1, "logprobs": 2},
}


def all_options():
    """A greedy and a sampled request for each option. Their prompts are the same, so only the option differs."""
    params = [
        SamplingParams(max_tokens=150, temperature=temperature, top_p=0.95, seed=4, **options)
        for temperature in (0, 0.6)
        for options in OPTIONS.values()
    ]
    return random_prompts(21) * len(params), params


@pytest.fixture(scope="session")
def alone(plain):
    return [plain.generate([prompt], params)[0] for prompt, params in zip(*all_options(), strict=True)]


def test_each_option_changes_the_text_and_a_grammar_is_obeyed(alone):
    assert len({tuple(each.token_ids) for each in alone}) == len(alone)
    for name, each in zip([*OPTIONS] * 2, alone, strict=True):
        if name == "regex":
            assert re.fullmatch(WORDS, each.text)
        if name in ("schema", "everything"):
            assert json.loads(each.text).keys() == {"name", "ok"}
        if name == "least":
            assert (each.finish_reason, len(each.token_ids) > 30) == ("stop", True)


def test_a_mixed_batch_with_drafts_equals_plain_decoding_alone(alone, drafted):
    completions = drafted.generate(*all_options())
    assert tokens_of(completions) == tokens_of(alone)
    for first in (1, 7):  # the penalties, and the grammars
        assert accepted(completions[first : first + 3] + completions[first + 10 : first + 13]) > 0
    assert_pool_is_whole(drafted)


@pytest.mark.slow
def test_each_option_alone_with_drafts_equals_plain_decoding(alone, drafted):
    prompts, params = all_options()
    completions = [drafted.generate(prompts[:1], each)[0] for each in params[len(OPTIONS) + 1 :]]
    assert tokens_of(completions) == tokens_of(alone[len(OPTIONS) + 1 :])
    assert accepted(completions) > 0


def test_options_survive_preemption_and_small_chunks(alone, tiny_model, tiny_draft):
    llm = make_llm(tiny_model, tiny_draft, max_total_tokens=400, chunked_prefill_size=8)
    assert tokens_of(llm.generate(*all_options())) == tokens_of(alone)
    assert llm.scheduler.stats().preemptions > 10
    assert_pool_is_whole(llm)


@torch.no_grad()
def test_penalties_and_biases_follow_their_definitions(tiny_model, drafted):
    (prompt,) = random_prompts(40)
    bias = dict.fromkeys(range(10, 60), 1.0)
    params = greedy(200, repetition_penalty=1.15, frequency_penalty=-0.15, presence_penalty=0.4, logit_bias=bias)
    (completion,) = drafted.generate([prompt], params)
    assert completion.accepted_drafts > 0
    text = torch.tensor([prompt + completion.token_ids])
    repetition = RepetitionPenaltyLogitsProcessor(1.15)
    logits = load_oracle(tiny_model)(text).logits
    logits[:, :, 10:60] += 1
    for length in range(len(prompt), text.shape[1]):
        counts = text[0, len(prompt) : length].bincount(minlength=VOCAB)
        scores = repetition(text[:, :length], logits[:, length - 1]) + 0.15 * counts - 0.4 * (counts > 0)
        assert scores.argmax() == text[0, length]


def test_the_end_token_is_held_back_for_exactly_min_tokens(drafted):
    params = [greedy(60, ignore_eos=False, min_tokens=count, logit_bias={EOS: 100}) for count in range(20, 44)]
    completions = drafted.generate(random_prompts(*range(10, 34)), params)
    assert [each.token_ids.index(EOS) for each in completions] == [*range(20, 44)]
    assert accepted(completions) > 0


def test_a_finished_grammar_ends_the_text_despite_min_tokens(plain):
    params = SamplingParams(grammar=LLMatcher.grammar_from_regex("yes"), min_tokens=9, top_k=3, top_p=0.5)
    (completion,) = plain.generate(random_prompts(5), params)
    assert (completion.text, completion.finish_reason) == ("yes", "stop")


def assert_scores(scores, values, tokens, top):
    assert len(scores) == len(tokens)
    for each, row, token in zip(scores, values, tokens, strict=False):
        assert each.chosen == pytest.approx(float(row[token]), abs=1e-3)
        assert [token for token, _ in each.top] == row.topk(top).indices.tolist()
        assert [value for _, value in each.top] == pytest.approx(row.topk(top).values.tolist(), abs=1e-3)


@torch.no_grad()
def test_logprobs_agree_with_transformers_through_chunks_cache_and_preemption(tiny_model, speculate):
    llm = speculate(chunked_prefill_size=300, max_total_tokens=800)
    oracle = load_oracle(tiny_model)
    prompts = random_prompts(1, 20, 50, 3) * 2 + random_prompts(650) * 2
    wanted = [(None, None), (0, None), (5, 1), (None, 0), (1, 3), (20, 2), (None, None), (2, None), (0, 1), (1, 2)]
    params = [
        SamplingParams(max_tokens=90, temperature=0.4, seed=1, ignore_eos=True, logprobs=own, prompt_logprobs=before)
        for own, before in wanted
    ]
    completions = llm.generate(prompts, params)
    assert llm.scheduler.stats().preemptions > 0
    assert accepted(each for each in completions if each.logprobs) > 0
    for prompt, (own, before), each in zip(prompts, wanted, completions, strict=True):
        values = oracle(torch.tensor([prompt + each.token_ids])).logits[0].log_softmax(-1)
        assert (each.logprobs is None, each.prompt_logprobs is None) == (own is None, before is None)
        if own is not None:
            assert_scores(each.logprobs, values[len(prompt) - 1 :], each.token_ids, own)
        if before is not None:
            assert_scores(each.prompt_logprobs, values, prompt[1:], before)


def test_no_tokens_at_all_still_scores_the_prompt(plain):
    (completion,) = plain.generate(random_prompts(9), SamplingParams(max_tokens=0, logprobs=1, prompt_logprobs=1))
    assert (completion.token_ids, completion.logprobs, completion.finish_reason) == ([], [], "length")
    assert len(completion.prompt_logprobs) == 8
    assert_pool_is_whole(plain)


def test_the_choices_of_one_seed_differ_and_repeat(plain, drafted):
    def choices(llm):
        params = SamplingParams(max_tokens=30, seed=2**64 - 1, ignore_eos=True)
        texts = [[] for _ in range(4)]
        for output in llm.run(Request(str(n), [5, 6], params, choice=n) for n in range(4)):
            texts[int(output.id)] += output.tokens
        return [*map(tuple, texts)]

    assert len(set(choices(drafted))) == 4
    assert choices(drafted) == choices(plain)


def test_a_broken_grammar_fails_its_request_alone(alone, plain):
    prompts, params = all_options()
    bad, good = plain.generate(prompts[:2], [SamplingParams(grammar="start: missing"), params[0]])
    assert (bad.finish_reason, bad.token_ids) == ("error", [])
    assert "missing" in bad.error
    assert good.token_ids == alone[0].token_ids
    assert_pool_is_whole(plain)


@pytest.mark.parametrize(
    "fields",
    [
        {"min_tokens": 5, "max_tokens": 4},
        {"frequency_penalty": float("nan")},
        {"repetition_penalty": 0},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: float("inf")}},
        {"logit_bias": {VOCAB: 1}},
        {"logprobs": 21},
        {"prompt_logprobs": -1},
        {"ignore_eos": True, "grammar": JSON},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_bad_option_is_refused_by_name(plain, fields):
    with pytest.raises(RequestError, match=next(iter(fields))):
        plain.generate([[5]], SamplingParams(**fields))


@pytest.mark.gpu
def test_options_run_in_graphs_with_no_hidden_wait_and_match_the_cpu(speculate):
    llm = speculate()
    prompts, params = all_options()
    params.append(greedy(40, logprobs=3, prompt_logprobs=3))
    prompts += random_prompts(400)
    expected = speculate(device="cpu").generate(prompts, params)
    torch.cuda.set_sync_debug_mode("error")
    try:
        completions = llm.generate(prompts, params)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tokens_of(completions) == tokens_of(expected)
    assert accepted(completions) > 0
