"""Builds grammars in this process, and writes texts that they allow."""

import json
import random
from fractions import Fraction

import jsonschema
import numpy as np

from engine.grammar.vocabulary import Vocabulary, serialize_tokenizer
from engine.text.calls import Tool, ToolUse
from engine.text.grammar import Constraint, write_grammar
from tests.engine.text.samples import HERMES, NEVER

CRASHES_THE_COMPILER = {"required": [str(number) for number in range(30_000)]}
EXPLODES_IN_A_MASK = {"type": "string", "pattern": "^xy[cd]" + "a?" * 100_000 + "$"}


def compiles_for_minutes(variant="x"):
    return {"type": "object", "patternProperties": {f"^{number}{variant}": {} for number in range(2000)}}


class Checker:
    def __init__(self, tokenizer):
        self.eos = tokenizer.hf.eos_token_id
        self.vocabulary = Vocabulary(serialize_tokenizer(tokenizer.hf), [self.eos])
        self._closers = [self.vocabulary.tokenizer.tokenize_str(each)[0] for each in '"]},']

    def build(self, **fields):
        return write_grammar(Constraint("field", **fields), None, NEVER, self.vocabulary)

    def build_tool(self, schema, strict):
        use = ToolUse(HERMES, {"f": Tool("f", schema, strict)}, required=True, parallel=False)
        return write_grammar(None, use, NEVER, self.vocabulary)

    def allows(self, grammar, text):
        return self.vocabulary.accepts(grammar, text)

    def walk(self, grammar, seed, max_tokens=300):
        """A random text of the grammar, and the matcher's error. The text is `None` if it did not end."""
        rng = random.Random(seed)
        matcher = self.vocabulary.compile(grammar)
        tokens = []
        while len(tokens) < max_tokens:
            mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
            if matcher.is_error():
                break
            allowed = np.flatnonzero(mask).tolist()
            endings = [token for token in (self.eos, *self._closers) if mask[token]]
            # The first and the last are the extremes of a range, where a bound is most likely to be wrong.
            token = rng.choice([allowed[0], allowed[-1], rng.choice(allowed), rng.choice(endings or allowed)])
            if token == self.eos:
                return self.vocabulary.tokenizer.decode_str(tokens), ""
            matcher.consume_token(token)
            tokens.append(token)
        return None, matcher.get_error()

    def texts(self, grammar, count=10):
        texts = [text for seed in range(count) if (text := self.walk(grammar, seed)[0]) is not None]
        assert texts
        return texts


def _exact_number(text):
    digits, _, exponent = text.lower().partition("e")
    fraction = Fraction(digits if abs(int(exponent or 0)) > 999 else text)
    return int(fraction) if fraction.denominator == 1 else fraction


def load_exactly(text):
    """JSON with no number rounded. An exponent too large to compute with is left out."""
    return json.loads(text, parse_float=_exact_number)


def meets(text, schema):
    return jsonschema.Draft202012Validator(load_exactly(json.dumps(schema))).is_valid(load_exactly(text))
