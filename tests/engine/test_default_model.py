"""The real model and its bundled drafts, against transformers."""

import pytest
import torch

from engine import EngineConfig, SamplingParams
from engine.checkpoints.hub import resolve
from engine.config import DEFAULT_MODEL
from engine.drafts import BUNDLED as BUNDLED_FOLDER
from engine.preflight import preflight
from engine.text import Tokenizer
from tests.engine.support import (
    accepted,
    assert_greedy_in_transformers,
    assert_nearly_greedy,
    assert_pool_is_whole,
    greedy,
    load_oracle,
    make_llm,
    rounds_of,
    tokens_of,
)

DRAFTS = {
    "eagle3": {"speculative_algorithm": "eagle3"},
    "eagle3 tree": {"speculative_algorithm": "eagle3", "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 10},
    "dflash": {"speculative_algorithm": "dflash"},
    "dflash tree": {"speculative_algorithm": "dflash", "speculative_eagle_topk": 4, "speculative_num_draft_tokens": 16},
    "ngram": {"speculative_algorithm": "ngram"},
}
METHODS = {"none": {"speculative_algorithm": "none"}} | DRAFTS
BUNDLED = ["eagle3", "dflash"]
QUESTIONS = [
    "Write a Python function that counts the vowels in a string.",
    "Why is the sky blue?",
    "A baker makes 12 trays of 8 rolls and sells 70. How many rolls are left?",
    "Suggest three things to do on a rainy afternoon.",
    "Write a SQL query for the five newest rows of a table named orders.",
    "Explain the difference between a lake and a pond.",
    "Write a short email that asks a colleague to move a meeting.",
    "What is 15% of 240? Show the steps.",
    "Describe how bread rises.",
    "Write a JavaScript function that removes duplicates from an array.",
    "Tell a story about a lighthouse keeper.",
    "Compare trains and planes for a trip of 500 km.",
    "How do I keep a basil plant alive?",
    "Solve 3x + 7 = 31.",
    "What does a hash table do?",
    "Write a poem about the first snow.",
    "List the planets in order, with one fact about each.",
    "Write a shell script that renames every .txt file to .md.",
    "Give me a plan for learning to swim.",
    "Why do we have leap years?",
]
# bfloat16 keeps 8 bits of each value, and the likeliest tokens' logits lie around 20.
NEAR_TIE = 0.5


@pytest.fixture(scope="module")
def oracle():
    return load_oracle(resolve(DEFAULT_MODEL, weights=True))


@pytest.fixture(scope="module")
def prompts():
    tokenizer = Tokenizer(resolve(DEFAULT_MODEL, weights=False))
    return [tokenizer.encode_chat([{"role": "user", "content": each}]) for each in QUESTIONS]


def llm_with(method, **fields):
    return make_llm(DEFAULT_MODEL, **METHODS[method] | {"max_total_tokens": 8192} | fields)


def seeded(max_tokens, count):
    options = [{"temperature": 0.7}, {"top_p": 0.9}, {"temperature": 0.8, "top_k": 20, "min_p": 0.02}]
    return [SamplingParams(max_tokens=max_tokens, seed=n, ignore_eos=True, **options[n % 3]) for n in range(count)]


@pytest.mark.parametrize(
    ("fields", "algorithm"),
    [
        ({}, "dflash2"),
        ({"speculative_algorithm": "dflash"}, "dflash2"),
        ({"speculative_algorithm": "dflash2"}, "dflash2"),
        ({"speculative_suffix_min_match": 8}, "dflash2"),
        ({"speculative_num_steps": 10}, "eagle3"),
        ({"speculative_eagle_topk": 4}, "eagle3"),
    ],
)
def test_the_settings_choose_a_bundled_draft(fields, algorithm):
    assert preflight(EngineConfig(**fields)).draft.algorithm == algorithm


def test_a_pool_that_fitted_a_shorter_default_draft_still_holds_the_whole_context():
    report = make_llm(DEFAULT_MODEL, context_length=256, max_total_tokens=272).shard.report
    assert (report.draft_length, report.context_length) == (11, 256)


def test_each_bundled_draft_is_under_16_mib():
    assert max(path.stat().st_size for path in BUNDLED_FOLDER.rglob("*.safetensors")) < 16 << 20


@pytest.mark.parametrize("method", ["none", *BUNDLED])
def test_greedy_tokens_equal_transformers_cold_warm_chunked_and_preempted(oracle, prompts, method):
    llm = llm_with(method, chunked_prefill_size=23, page_size=4, max_total_tokens=120)
    asked = prompts[:3]
    cold = llm.generate(asked, greedy(36))
    assert_greedy_in_transformers(oracle, asked, cold)
    assert llm.scheduler.stats().preemptions > 0
    assert all((each.accepted_drafts > 0) == (method != "none") for each in cold)

    (warm,) = llm.generate(asked[2:], greedy(12))
    assert warm.cached_tokens >= len(asked[2]) - 4
    assert warm.token_ids == cold[2].token_ids[:12]
    assert (warm.accepted_drafts > 0) == (method != "none")
    assert_pool_is_whole(llm)


@pytest.mark.parametrize(
    ("methods", "count", "tokens"),
    [(BUNDLED, 3, 24), pytest.param(DRAFTS, 9, 96, marks=pytest.mark.slow)],
    ids=["short", "long"],
)
def test_seeded_samples_are_the_same_with_any_draft_or_none(prompts, methods, count, tokens):
    asked = prompts[:1] * count
    params = seeded(tokens, count)
    expected = tokens_of(llm_with("none").generate(asked, params))
    assert len(set(map(tuple, expected))) == count
    for method in methods:
        completions = llm_with(method).generate(asked, params)
        assert tokens_of(completions) == expected, method
        assert accepted(completions) > 0, method


@pytest.mark.parametrize(
    ("method", "count", "tokens"),
    [("eagle3", 3, 24), *(pytest.param(method, 8, 128, marks=pytest.mark.slow) for method in METHODS)],
)
def test_in_bfloat16_answers_leave_the_oracle_only_at_near_ties(oracle, prompts, method, count, tokens):
    """Every token is near the oracle's best, so where two answers first differ, their tokens were near each other."""
    completions = llm_with(method, dtype="bfloat16").generate(prompts[:count], greedy(tokens))
    assert_nearly_greedy(oracle, prompts[:count], completions, NEAR_TIE)
    assert (accepted(completions) > 0) == (method != "none")


@pytest.mark.slow
@pytest.mark.parametrize(("method", "least"), [("none", None), ("eagle3", 2.2), ("dflash", 2.5)])
def test_twenty_long_answers_equal_transformers_and_the_bundled_drafts_pay(oracle, prompts, method, least):
    completions = llm_with(method).generate(prompts, greedy(256, ignore_eos=False))
    assert_greedy_in_transformers(oracle, prompts, completions)
    if least:
        assert 1 + accepted(completions) / sum(each.rounds for each in completions) >= least


@pytest.mark.slow
def test_a_tree_needs_fewer_rounds_than_the_chain_of_its_depth(oracle, prompts):
    chain, tree = (llm_with(method).generate(prompts[:6], greedy(64)) for method in ("eagle3", "eagle3 tree"))
    assert_greedy_in_transformers(oracle, prompts[:6], tree)
    assert sum(each.rounds for each in tree) < sum(each.rounds for each in chain)


@pytest.mark.slow
@pytest.mark.parametrize("method", BUNDLED)
def test_neither_the_chunk_size_nor_the_cache_changes_any_round(oracle, prompts, method):
    prompt = prompts[0]
    runs = []
    for size in (1, 7, 31, -1):
        llm = llm_with(method, chunked_prefill_size=size)
        runs.append(rounds_of(llm, prompt, greedy(32)))
    assert llm.generate([prompt], greedy(1))[0].cached_tokens == 32
    runs.append(rounds_of(llm, prompt, greedy(32)))
    assert max(map(len, runs[0])) > 2
    assert runs[1:] == runs[:-1]
    expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)[0, len(prompt) :]
    assert [token for tokens in runs[0] for token in tokens] == expected.tolist()
