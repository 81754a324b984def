"""The quick ways to fill masks give those of a walk that takes one row at a time."""

import random
import threading

import numpy as np
import pytest

from engine.sampling import grammar as grammar_module
from engine.sampling.grammar import MaskFiller, MaskJob, Matcher

CONSTRAINTS = [
    {"schema": {"type": "object", "required": ["name"], "properties": {"name": {"type": "array", "maxItems": 2}}}},
    {"regex": "(ab|c[0-9]{1,3})+z"},
    {"choices": ["yes", "yes, please", "no"]},
]
ROWS = 6


def blank_masks():
    return np.full((ROWS, 9), -1, np.int32)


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
    jobs = [MaskJob(Matcher(each, [checker.eos]), blank_masks(), [0, 70, 71], None) for each in compiled * 3]
    filler = MaskFiller()
    filler.fill(jobs)
    expected = [job.masks.tolist() for job in jobs]
    threads = {id(each): set() for each in compiled}
    fill = Matcher.fill

    def record(matcher, *arguments):
        threads[id(matcher.compiled)].add(threading.get_ident())
        fill(matcher, *arguments)

    monkeypatch.setattr(Matcher, "fill", record)
    monkeypatch.setattr(grammar_module, "_WORTH_A_THREAD_SECONDS", -1)
    jobs = [job._replace(masks=blank_masks()) for job in jobs]
    filler.fill(jobs)
    assert [job.masks.tolist() for job in jobs] == expected
    assert all(len(each) == 1 for each in threads.values())
    assert len(set.union(*threads.values())) > 1
