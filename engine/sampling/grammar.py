"""Grammars: compiled on other threads, then walked along each round's drafts for a mask at every row."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import numpy as np
from llguidance import LLMatcher
from llguidance.numpy import fill_next_token_bitmask

from engine.errors import ConfigError
from engine.grammar.vocabulary import Vocabulary, serialize_tokenizer
from engine.text import Tokenizer

_KEPT_GRAMMARS = 128
_THREADS = 2


class Matcher:
    """One request's place in its grammar."""

    def __init__(self, compiled: LLMatcher, eos_tokens: Sequence[int]) -> None:
        self._matcher, self._eos_tokens = compiled.deep_copy(), eos_tokens

    @property
    def error(self) -> str | None:
        """A failure is for good, and leaves only the end token allowed."""
        return self._matcher.get_error().partition("\n")[0] if self._matcher.is_error() else None

    def consume(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)

    def fill(self, masks: np.ndarray, tokens: list[int], parents: list[int], node: int = 0) -> None:
        """Write the mask of `node`, and of each draft below it that the grammar allows. No other row can be reached."""
        fill_next_token_bitmask(self._matcher, masks, node)
        for child in range(node + 1, len(tokens)):
            token = tokens[child]
            if parents[child] == node and masks[node, token // 32] >> token % 32 & 1 and token not in self._eos_tokens:
                self._matcher.consume_token(token)
                self.fill(masks, tokens, parents, child)
                self._matcher.rollback(1)


class Compiler:
    def __init__(self, folder: Path, vocab_size: int, eos_tokens: Sequence[int]) -> None:
        self._folder, self._vocab_size, self._eos_tokens = folder, vocab_size, eos_tokens
        self._tokenizer: Vocabulary | None = None
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self.start = lru_cache(_KEPT_GRAMMARS)(self._start)

    def load_tokenizer(self) -> Vocabulary:
        """Takes a second or so the first time. Raises `ConfigError` if this model cannot follow a grammar."""
        if self._tokenizer is None:
            try:
                tokenizer_json = serialize_tokenizer(Tokenizer(self._folder).hf)
                self._tokenizer = Vocabulary(tokenizer_json, self._eos_tokens, self._vocab_size)
            except ValueError as error:
                raise ConfigError(f"this model's tokenizer cannot follow a grammar: {error}") from None
        return self._tokenizer

    def _start(self, grammar: str) -> Future[LLMatcher]:
        return self._threads.submit(self._compile, grammar)

    def _compile(self, grammar: str) -> LLMatcher:
        return self.load_tokenizer().compile(grammar)

    def matcher(self, grammar: str) -> Matcher:
        """Waits if the grammar is not yet compiled."""
        return Matcher(self.start(grammar).result(), self._eos_tokens)
