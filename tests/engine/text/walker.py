"""Walks grammars as a shard walks them."""

import random

import numpy as np

from engine.grammar.vocabulary import Vocabulary, serialize_tokenizer
from engine.text import TextStream, Tokenizer
from engine.text.grammar import write_grammar
from engine.text.reply import Parts, ReplyParser
from tests.engine.text.samples import NEVER
from tests.tiny import EOS

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


class Walker:
    def __init__(self, model, folder, tags):
        """Vocabularies differ in whether `tags` are "spelt out", "added" as tokens, or added as "special" ones."""
        hf = Tokenizer(model).hf
        if tags != "spelt out":
            hf.add_tokens(TAGS, special_tokens=tags == "special")
        hf.save_pretrained(folder)
        tokenizer = Tokenizer(folder)
        self.tokenizer = tokenizer
        self._vocabulary = Vocabulary(serialize_tokenizer(tokenizer.hf), [EOS])

    def build(self, constraint, use=None, thinking=NEVER):
        """As `Grammars.build`, but in this process."""
        if constraint is None and (use is None or not use.needs_grammar):
            return None
        return write_grammar(constraint, use, thinking, self._vocabulary)

    def matcher(self, grammar):
        matcher = self._vocabulary.compile(grammar)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, grammar, text):
        matcher = self.matcher(grammar)
        return matcher.consume_tokens(self.tokenizer.encode(text)) and matcher.is_accepting()

    def walk(self, grammar, seed, use=None, thinking=NEVER):
        """A random reply. Each token is first drafted and rolled back, and free text soon meets an ending."""
        rng = random.Random(seed)
        matcher = self.matcher(grammar)
        tokens = []
        endings = [self.tokenizer.encode(each) for each in ("</think>", "\n</parameter>\n", '"', "<tool_call>")]
        while tokens[-1:] != [EOS]:
            mask = matcher.compute_logit_bias()
            allowed = np.flatnonzero(np.frombuffer(mask, np.uint8)).tolist()
            run = rng.choice(endings)
            if EOS in allowed and rng.random() < 0.3:
                run = [EOS]
            elif len(allowed) < 100 or matcher.validate_tokens(run) < len(run):
                run = [rng.choice(allowed)]
            if run != [EOS]:
                assert matcher.consume_tokens(run) and matcher.rollback(len(run))
                assert matcher.compute_logit_bias() == mask
                assert matcher.consume_tokens(run), matcher.get_error()
            tokens += run
        text = TextStream(self.tokenizer, [1], ()).push(tokens, "stop")
        return Parts().add(ReplyParser(thinking, use).push(text, final=True))
