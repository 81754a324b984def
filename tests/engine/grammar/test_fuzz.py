"""Random constraints are enforced or refused. None crashes our code, and none costs more than its budget.

What a grammar allows is judged by `jsonschema` and `re`. A failure names its seed.
"""

import json
import random
import re
import time

import numpy as np
import pytest

from engine.errors import RequestError
from engine.grammar import limits
from engine.sampling.grammar import Matcher
from engine.text.calls import FORMS, Tool, ToolUse
from engine.text.grammar import Constraint, write_grammar
from engine.text.reply import Parts, ReplyParser
from tests.engine.grammar import fuzzing
from tests.engine.grammar.support import meets
from tests.engine.text.samples import NEVER


def seeds(quick, long):
    runs = [pytest.param(range(quick), id="quick"), pytest.param(range(quick, long), id="long", marks=pytest.mark.slow)]
    return pytest.mark.parametrize("seeds", runs)


def texts_of(checker, seed, **fields):
    """A few texts of a constraint. There are none if it is refused."""
    try:
        grammar = checker.build(**fields)
    except RequestError:
        return []
    walks = [checker.walk(grammar, seed * 3 + number, max_tokens=120) for number in range(3)]
    return [text for text, _ in walks if text is not None]


@seeds(150, 5000)
def test_every_text_of_a_schema_meets_it(checker, seeds):
    served = 0
    for seed in seeds:
        schema = fuzzing.whole_schema(random.Random(seed))
        texts = texts_of(checker, seed, schema=schema)
        served += bool(texts)
        for text in texts:
            assert meets(text, schema), (seed, schema, text)
    assert served > len(seeds) / 2


@seeds(60, 1500)
def test_every_text_of_a_regex_or_of_gbnf_matches(checker, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        regex = fuzzing.regex(rng)
        source, same_as_source = fuzzing.gbnf(rng)
        for fields, pattern in (({"regex": regex}, regex), ({"ebnf": source}, same_as_source)):
            checker.build(**fields)  # these are never refused
            for text in texts_of(checker, seed, **fields):
                assert re.fullmatch(pattern, text, re.ASCII), (seed, fields, text)


@seeds(100, 3000)
def test_a_broken_constraint_is_served_or_refused(checker, seeds):
    served = 0
    for seed in seeds:
        rng = random.Random(seed)
        served += bool(texts_of(checker, seed, schema=fuzzing.break_schema(rng, fuzzing.whole_schema(rng))))
        texts_of(checker, seed, regex=fuzzing.break_text(rng, fuzzing.regex(rng)))
        texts_of(checker, seed, schema={"pattern": fuzzing.break_text(rng, fuzzing.regex(rng))})
        texts_of(checker, seed, ebnf=fuzzing.break_text(rng, fuzzing.gbnf(rng)[0]))
    assert 0 < served < len(seeds)


@seeds(10, 200)
@pytest.mark.parametrize("form", FORMS, ids=lambda form: type(form).__name__)
def test_a_strict_tool_is_enforced_or_refused_and_any_other_is_served(checker, form, seeds):
    enforced = 0
    for seed in seeds:
        rng = random.Random(seed)
        properties = {name: fuzzing.schema(rng, 2, references=True) for name in ("first", "second")}
        schema = {"type": "object", "properties": properties, "required": ["first"], "additionalProperties": False}
        schema["$defs"] = {"shared": fuzzing.schema(rng, 1)}

        broken = schema | {"properties": {name: fuzzing.break_schema(rng, each) for name, each in properties.items()}}
        write_grammar(None, ToolUse(form, {"f": Tool("f", broken)}, required=True), NEVER, checker.vocabulary)

        use = ToolUse(form, {"f": Tool("f", schema, strict=True)}, required=True, parallel=False)
        try:
            text, _ = checker.walk(write_grammar(None, use, NEVER, checker.vocabulary), seed)
        except RequestError:
            continue
        if text is not None:
            (call,) = Parts().add(ReplyParser(NEVER, use).push(text, final=True)).calls
            assert meets(call.arguments, schema), (seed, schema, text)
            enforced += 1
    assert enforced > len(seeds) / 10


@seeds(6, 120)
def test_a_costly_constraint_is_refused_or_keeps_to_its_budget(grammars, checker, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        fields = fuzzing.costly(rng)
        try:
            grammar = grammars.build(Constraint("field", **fields))
        except RequestError as error:
            assert "could not be compiled" not in str(error), seed
            continue
        matcher = Matcher(checker.vocabulary.compile(grammar), [checker.eos])
        mask = np.zeros((1, -(-checker.vocabulary.tokenizer.vocab_size // 32)), np.int32)
        started = time.thread_time()
        for count in range(1, 150):
            matcher.fill(mask, [0], [-1])
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
            # CPU time, which other processes do not add to. The mask that passes the allowance may add one burst.
            allowance = 2 * limits.MASK_BURST_SECONDS + count * limits.MASK_SECONDS
            assert time.thread_time() - started < allowance, (seed, json.dumps(fields)[:200])
            if matcher.error or allowed == [checker.eos]:
                break
            matcher.consume([rng.choice([token for token in allowed if token != checker.eos])])
