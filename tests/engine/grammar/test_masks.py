"""The quick ways to fill masks give those of a walk that takes one row at a time."""

import random
import threading

import numpy as np
import pytest

from engine.sampling import grammar as grammar_module
from engine.sampling import mask_filler
from engine.sampling.grammar import Matcher
from engine.sampling.mask_filler import MaskFiller, MaskJob
from engine.shard import masks as masks_module
from tests.engine.support import greedy, make_llm, random_prompts, tokens_of

CONSTRAINTS = [
    {"schema": {"type": "object", "required": ["name"], "properties": {"name": {"type": "array", "maxItems": 2}}}},
    {"regex": "(ab|c[0-9]{1,3})+z"},
    {"choices": ["yes", "yes, please", "no"]},
]
ROWS = 6


def blank_masks(requests=1):
    return np.full((requests * ROWS, 9), -1, np.int32)


def filled(filler, jobs):
    masks = blank_masks(len(jobs))
    filler.fill(masks, jobs)
    return masks.tolist()


def allows(mask, token):
    return mask[token // 32] >> token % 32 & 1


@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_a_chain_in_one_call_has_the_masks_of_a_walk_on_every_row_that_can_be_reached(checker, constraint):
    grammar = checker.build(**constraint)
    compiled = checker.vocabulary.compile(grammar)
    rng = random.Random(0)
    for text in checker.texts(grammar):
        output = checker.vocabulary.tokenizer.tokenize_str(text)
        chained = Matcher(compiled, [checker.eos])
        walked = Matcher(compiled, [checker.eos])
        for position, next_token in enumerate(output):
            right = (output[position:] + [checker.eos] * ROWS)[: ROWS - 1]
            drafts = [token if rng.random() < 0.8 else rng.randrange(260) for token in right]
            masks = blank_masks()
            expected = blank_masks()
            chained.fill(masks, [0, *drafts])
            walked.fill(expected, [0, *drafts], list(range(-1, ROWS - 1)))
            for row, draft in enumerate([*drafts, checker.eos]):
                assert masks[row].tolist() == expected[row].tolist()
                if draft == checker.eos or not allows(expected[row], draft):
                    break
            chained.consume([next_token])
            walked.consume([next_token])
        assert chained.error is None


def test_chains_are_limited_by_cpu_time_too(checker, monkeypatch):
    monkeypatch.setattr(grammar_module.limits, "MASK_SECONDS", 0.0001)
    monkeypatch.setattr(grammar_module.limits, "MASK_BURST_SECONDS", 0.05)
    matcher = Matcher(checker.vocabulary.compile(checker.build(ebnf='root ::= root root | "a"')), [checker.eos])
    letter = checker.vocabulary.tokenizer.tokenize_str("a")
    while matcher.error is None:
        matcher.consume(letter)
        matcher.fill(blank_masks(), letter * ROWS)
    assert "its masks take too long" in matcher.error


def test_slow_grammars_are_spread_over_threads_and_each_stays_in_one(checker, monkeypatch):
    compiled = [checker.vocabulary.compile(checker.build(**each)) for each in CONSTRAINTS]
    jobs = [MaskJob(Matcher(each, [checker.eos]), n * ROWS, [0, 70, 71], None) for n, each in enumerate(compiled * 3)]
    filler = MaskFiller(batches=False)
    expected = filled(filler, jobs)
    threads = {id(each): set() for each in compiled}
    fill = Matcher.fill

    def record(matcher, *arguments):
        threads[id(matcher.compiled)].add(threading.get_ident())
        fill(matcher, *arguments)

    monkeypatch.setattr(Matcher, "fill", record)
    monkeypatch.setattr(mask_filler, "_WORTH_A_THREAD_SECONDS", -1)
    assert filled(filler, jobs) == expected
    assert all(len(each) == 1 for each in threads.values())
    assert len(set.union(*threads.values())) > 1


def test_a_batch_has_the_masks_of_its_requests_one_by_one(checker, monkeypatch):
    monkeypatch.setattr(grammar_module.limits, "MASK_SECONDS", 60)
    rng = random.Random(0)
    jobs = []
    for constraint in CONSTRAINTS * 2:
        grammar = checker.build(**constraint)
        compiled = checker.vocabulary.compile(grammar)
        for text in list(checker.texts(grammar))[:6]:
            output = checker.vocabulary.tokenizer.tokenize_str(text)
            position = rng.randrange(len(output) + 1)
            drafts = [*output[position:], checker.eos][: rng.randrange(ROWS)]
            parents = list(range(-1, len(drafts))) if rng.random() < 0.2 else None
            matcher = Matcher(compiled, [checker.eos], output[:position])
            jobs.append(MaskJob(matcher, len(jobs) * ROWS, [0, *drafts], parents))
    batched = filled(MaskFiller(batches=True), jobs)
    assert [job.matcher.fill_seconds > 0 for job in jobs] == [job.parents is not None for job in jobs]
    assert batched == filled(MaskFiller(batches=False), jobs)


def test_a_slow_grammar_cannot_hide_in_a_batch(checker, monkeypatch):
    monkeypatch.setattr(grammar_module.limits, "MASK_SECONDS", 0.0001)
    monkeypatch.setattr(grammar_module.limits, "MASK_BURST_SECONDS", 0.05)
    slow = Matcher(checker.vocabulary.compile(checker.build(ebnf='root ::= root root | "a"')), [checker.eos])
    compiled = checker.vocabulary.compile(checker.build(regex="a+"))
    letter = checker.vocabulary.tokenizer.tokenize_str("a")
    filler = MaskFiller(batches=True)
    while slow.error is None:
        slow.consume(letter)
        matchers = [slow, *(Matcher(compiled, [checker.eos]) for _ in range(8))]
        filled(filler, [MaskJob(each, n * ROWS, letter * ROWS, None) for n, each in enumerate(matchers)])
    assert "its masks take too long" in slow.error
    assert not slow.may_batch


def test_copies_of_a_busy_grammar_give_the_same_tokens(checker, tiny_model, tiny_draft, monkeypatch):
    prompts = random_prompts(*range(3, 39))
    params = greedy(8, grammar=checker.build(regex="[a-m]{3}(ab|c[0-9]{1,3})+z"), ignore_eos=False)
    monkeypatch.setattr(masks_module, "has_spare_cores", lambda device: False)
    expected = tokens_of(make_llm(tiny_model, tiny_draft, max_running_requests=12).generate(prompts, params))
    lexers = set()

    class RecordedMatcher(Matcher):
        def __init__(self, compiled, *arguments):
            lexers.add(id(compiled))
            super().__init__(compiled, *arguments)

    monkeypatch.setattr(masks_module, "has_spare_cores", lambda device: True)
    monkeypatch.setattr(masks_module, "Matcher", RecordedMatcher)
    llm = make_llm(tiny_model, tiny_draft, max_running_requests=12)
    assert tokens_of(llm.generate(prompts, params)) == expected
    assert len(lexers) == mask_filler.MASK_THREADS
