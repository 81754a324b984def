"""A grammar's cost in the shard falls on its own request."""

import json
import threading

import numpy as np
import pytest
from llguidance import LLMatcher

from engine import SamplingParams
from engine.errors import RequestError
from engine.grammar import limits
from engine.protocol import Request
from engine.sampling.grammar import Compiler, Matcher
from tests.engine.grammar.support import CRASHES_THE_COMPILER
from tests.engine.support import assert_pool_is_whole, greedy, make_llm

OVER_BUDGET = "xy[cd]" + "a?" * 1000 + "b"
"""Short enough to be compiled, but the masks after its first three letters cost too much."""


@pytest.fixture(scope="module")
def llm(tiny_model):
    return make_llm(tiny_model)


def test_a_mask_over_its_budget_fails_its_request_alone_and_always_at_the_same_token(llm, checker):
    (undisturbed,) = llm.generate([[5]], greedy(30))
    costly = SamplingParams(grammar=checker.build(regex=OVER_BUDGET), temperature=0)
    first, bystander, second = llm.generate([[6], [5], [6]], [costly, greedy(30), costly])
    assert first.finish_reason == "error"
    assert f"work budget; the limit is {limits.MASK_LEXER_FUEL}" in first.error
    assert (second.token_ids, second.error) == (first.token_ids, first.error)
    assert bystander.token_ids == undisturbed.token_ids
    assert_pool_is_whole(llm)


def test_a_request_over_its_budget_harms_no_other_with_the_same_grammar(llm, checker):
    grammar = checker.build(regex=f"z[a-y]{{30}}|{OVER_BUDGET}")

    def starting_with(letter):
        (token,) = checker.vocabulary.tokenizer.tokenize_str(letter)
        return SamplingParams(grammar=grammar, temperature=0, max_tokens=40, logit_bias={token: 100})

    (undisturbed,) = llm.generate([[5]], starting_with("z"))
    culprit, beside = llm.generate([[6], [5]], [starting_with("x"), starting_with("z")])
    (later,) = llm.generate([[5]], starting_with("z"))
    assert (culprit.finish_reason, undisturbed.finish_reason) == ("error", "stop")
    assert beside.token_ids == later.token_ids == undisturbed.token_ids
    assert_pool_is_whole(llm)


def test_llm_gives_the_servers_verdicts(llm):
    for fields in ({"json_schema": {"const": 1234567890123456789}}, {"regex": "a\\"}):
        with pytest.raises(RequestError, match="cannot be enforced"):
            llm.generate("a", **fields)
    with pytest.raises(RequestError, match="the limit is"):
        llm.generate("a", json_schema=CRASHES_THE_COMPILER)
    end = llm.tokenizer.hf.eos_token
    assert llm.generate("a", SamplingParams(max_tokens=50), choices=[end])[0].text == end


def test_a_grammar_that_is_not_even_json_fails_its_request_alone(llm):
    bad, good = llm.generate([[5], [5]], [SamplingParams(grammar="{"), greedy(3)])
    assert (bad.finish_reason, good.finish_reason) == ("error", "length")


def test_steps_and_ordinary_grammars_go_on_while_costly_ones_compile(llm, checker, monkeypatch):
    release = threading.Event()
    compile_now = Compiler._compile

    def compile_slowly(compiler, grammar):
        assert not limits.is_costly(grammar) or release.wait(60)
        return compile_now(compiler, grammar)

    def step_until_finished(count):
        finished = []
        while len(finished) < count:
            finished += [(output.id, output.finish_reason) for output in llm.step() if output.finish_reason]
        return sorted(finished)

    monkeypatch.setattr(Compiler, "_compile", compile_slowly)
    for name in "abc":
        llm.scheduler.add(Request(name, [5], SamplingParams(grammar=limits.mark_costly(checker.build(regex=name)))))
    assert [llm.step() for _ in range(3)] == [[]] * 3
    llm.scheduler.add(Request("plain", [5], greedy(5)))
    llm.scheduler.add(Request("ordinary", [5], SamplingParams(grammar=LLMatcher.grammar_from_regex("ab"))))
    assert step_until_finished(2) == [("ordinary", "stop"), ("plain", "length")]
    release.set()
    assert step_until_finished(3) == [(name, "stop") for name in "abc"]


def next_mask(matcher):
    mask = np.zeros((1, 9), np.int32)
    matcher.fill(mask, [0], [-1])
    return mask


def test_a_long_output_is_replayed_although_one_masks_budget_would_not_cover_it(checker):
    schema = {"type": ["string", "null"], "maxLength": 30_000, "pattern": "^([a-z]{1,20} )*$"}
    grammar = checker.build(schema=schema)
    output = checker.vocabulary.tokenizer.tokenize_str(json.dumps("a " * 4000))
    assert not checker.vocabulary.compile(grammar).consume_tokens(output)
    matcher = Matcher(checker.vocabulary.compile(grammar), [checker.eos], output)
    assert next_mask(matcher).tolist() == [[1 << checker.eos] + [0] * 8]
    assert matcher.error is None


def test_work_that_llguidance_does_not_count_is_limited_by_cpu_time(checker, monkeypatch):
    monkeypatch.setattr(limits, "MASK_SECONDS", 0.0001)
    monkeypatch.setattr(limits, "MASK_BURST_SECONDS", 0.05)
    ambiguous = checker.vocabulary.compile(checker.build(ebnf='root ::= root root | "a"'))
    matcher = Matcher(ambiguous, [checker.eos])
    while matcher.error is None:
        matcher.consume(checker.vocabulary.tokenizer.tokenize_str("a"))
        next_mask(matcher)
    assert "its masks take too long; the limit is 0.1 ms" in matcher.error
