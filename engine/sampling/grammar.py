"""Grammars in the shard: compiled on other threads, then walked along each round's drafts for a mask at every row."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par_with_draft_tokens

from engine.errors import ConfigError
from engine.grammar import limits
from engine.grammar.vocabulary import Vocabulary, serialize_tokenizer
from engine.text import Tokenizer

_STACK_BYTES = 4 * limits.COMPILE_STACK_BYTES
"""A grammar that fitted the sandbox's stack must not overflow this one."""
_REPLAY_STRIDE = 32
_EXCEEDED_LIMITS = {
    "too many expressions": f"{limits.MASK_LEXER_FUEL} units of lexer work",
    "too many states": f"{limits.LEXER_STATES} lexer states",
    "too many items": f"{limits.MASK_PARSER_ITEMS} parser items",
    "current row has": f"{limits.PARSER_ITEMS_PER_ROW} ways to continue",
}
"""By the words of llguidance's error."""


class Matcher:
    """One request's place in its grammar. Despite its name, `deep_copy` shares the lexer with the other copies."""

    def __init__(self, compiled: LLMatcher, eos_tokens: Sequence[int], output: Sequence[int] = ()) -> None:
        """`output` is what the request had written before it was preempted, or before its engine died."""
        self.compiled = compiled
        self.fill_seconds = 0.0
        """The CPU time of the latest `fill`."""
        self.may_batch = True
        """False once it has been in a batch that was slow. Its masks are then timed on their own."""
        self._eos_tokens = eos_tokens
        self._seconds_left = limits.REPLAY_SECONDS
        self._charged_until = time.thread_time()
        self.parser = compiled.deep_copy()
        self._replay(list(output))
        if self._seconds_left > 0:
            self._seconds_left = limits.MASK_BURST_SECONDS

    @property
    def error(self) -> str | None:
        """A failure is permanent."""
        if self._seconds_left <= 0:
            return f"its masks take too long; the limit is {limits.MASK_SECONDS * 1000:g} ms of CPU time a token"
        if not self.parser.is_error():
            return None
        error = self.parser.get_error().partition("\n")[0]
        for words, limit in _EXCEEDED_LIMITS.items():
            if words in error.lower():
                return f"a mask passed its work budget; the limit is {limit}"
        return error[:400]

    def consume(self, tokens: list[int]) -> None:
        if self._seconds_left > 0:
            self._charged_until = time.thread_time()
            self.parser.consume_tokens(tokens)
            self._charge()

    def fill(self, masks: np.ndarray, tokens: list[int], parents: list[int] | None = None) -> None:
        """Write the mask of the first row, and of each draft that the grammar allows. No other row can be reached.

        Without `parents`, the drafts are a chain.
        """
        started = time.thread_time()
        self._charged_until = started
        # One call for a whole chain halves the cost, but cannot be stopped midway. So slow grammars go row by row.
        is_quick = self.fill_seconds < limits.MASK_SECONDS and self._seconds_left > 0
        if parents is None and is_quick and (drafts := self.before_eos(tokens[1:])):
            self._fill_chain(masks, drafts)
        else:
            self._fill(masks, tokens, parents or list(range(-1, len(tokens) - 1)), 0)
        self.fill_seconds = self._charged_until - started

    @property
    def has_time_left(self) -> bool:
        return self._seconds_left > 0

    def earn(self, num_masks: int) -> None:
        """Add to the allowance of CPU time."""
        self._seconds_left = min(self._seconds_left + num_masks * limits.MASK_SECONDS, limits.MASK_BURST_SECONDS)

    def before_eos(self, drafts: list[int]) -> list[int]:
        for token in self._eos_tokens:
            if token in drafts:
                drafts = drafts[: drafts.index(token)]
        return drafts

    def _fill_chain(self, masks: np.ndarray, drafts: list[int]) -> None:
        # Given a single matcher, the executor works in the calling thread, whose CPU time is what is charged.
        fill_next_token_bitmask_par_with_draft_tokens(_executor(), [(self.parser, 0, drafts)], masks)
        self._charge()
        self.earn(1 + len(drafts))

    def _fill(self, masks: np.ndarray, tokens: list[int], parents: list[int], row: int) -> None:
        if self._seconds_left <= 0:
            return
        self.earn(1)
        fill_next_token_bitmask(self.parser, masks, row)
        self._charge()
        for child in range(row + 1, len(tokens)):
            token = tokens[child]
            if parents[child] != row or token in self._eos_tokens or self._seconds_left <= 0:
                continue
            if masks[row, token // 32] >> token % 32 & 1:
                self.parser.consume_token(token)
                self._fill(masks, tokens, parents, child)
                self.parser.rollback(1)

    def _replay(self, output: list[int]) -> None:
        """Only a mask renews llguidance's work budget, so one is computed every few tokens."""
        for start in range(0, len(output), _REPLAY_STRIDE):
            if start:
                self.parser.compute_bitmask()
            consumed = self.parser.consume_tokens(output[start : start + _REPLAY_STRIDE])
            self._charge()
            if not consumed or self._seconds_left <= 0:
                return

    def _charge(self) -> None:
        now = time.thread_time()
        self._seconds_left -= now - self._charged_until
        self._charged_until = now


@cache
def _executor() -> LLExecutor:
    return LLExecutor(1)


class Compiler:
    def __init__(self, folder: Path, vocab_size: int, eos_tokens: Sequence[int]) -> None:
        self.eos_tokens = eos_tokens
        self._folder = folder
        self._vocab_size = vocab_size
        self._vocabulary: Vocabulary | None = None
        self._loading = threading.Lock()
        # Grammars that the sandbox found costly queue behind each other, and not in front of ordinary ones.
        self._ordinary_threads = ThreadPoolExecutor(2, "grammar")
        self._costly_thread = ThreadPoolExecutor(1, "costly-grammar")

    def load_tokenizer(self) -> Vocabulary:
        """Takes a second or so the first time. Raises `ConfigError` if this model cannot follow a grammar."""
        with self._loading:
            if self._vocabulary is None:
                try:
                    tokenizer_json = serialize_tokenizer(Tokenizer(self._folder).hf)
                    self._vocabulary = Vocabulary(tokenizer_json, self.eos_tokens, self._vocab_size)
                except ValueError as error:
                    raise ConfigError(f"this model's tokenizer cannot follow a grammar: {error}") from None
            return self._vocabulary

    def start(self, grammar: str) -> Future[LLMatcher]:
        threads = self._costly_thread if limits.is_costly(grammar) else self._ordinary_threads
        usual_size = threading.stack_size(_STACK_BYTES)  # for the thread that `submit` may start
        try:
            return threads.submit(self._compile, grammar)
        finally:
            threading.stack_size(usual_size)

    def _compile(self, grammar: str) -> LLMatcher:
        return self.load_tokenizer().compile(grammar)
