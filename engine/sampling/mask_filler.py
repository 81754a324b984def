"""Fills the grammar masks of a whole step, on several threads where that pays."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor
from llguidance.numpy import fill_next_token_bitmask_par, fill_next_token_bitmask_par_with_draft_tokens

from engine.grammar import limits
from engine.sampling.grammar import Matcher

MASK_THREADS = 4
_MIN_BATCH = 8
"""Fewer requests take less time than it takes to wake the threads."""
_WORTH_A_THREAD_SECONDS = 0.0003
"""Python's threads gain nothing on requests whose masks take less, since they pass the GIL around for each request."""


class MaskJob(NamedTuple):
    """One request's rows in a step."""

    matcher: Matcher
    first_row: int
    tokens: list[int]
    parents: list[int] | None
    """`None` for a chain."""


class MaskFiller:
    """Requests that share a lexer take turns at its lock, so only those of different lexers run in parallel."""

    def __init__(self, batches: bool) -> None:
        """With `batches`, chains go to llguidance's own threads in one call. That needs spare cores."""
        self._executor = LLExecutor(MASK_THREADS) if batches else None
        self._threads = ThreadPoolExecutor(MASK_THREADS, "mask")

    def fill(self, masks: np.ndarray, jobs: Sequence[MaskJob]) -> None:
        """`masks` is [num_rows, vocab_size / 32]."""
        batch = [job for job in jobs if _suits_a_batch(job)] if self._executor else []
        if self._executor is None or len(batch) < _MIN_BATCH:
            self._fill_each(masks, jobs)
            return
        self._fill_each(masks, [job for job in jobs if not _suits_a_batch(job)])
        _fill_batch(self._executor, masks, batch)

    def _fill_each(self, masks: np.ndarray, jobs: Sequence[MaskJob]) -> None:
        by_lexer: dict[int, list[MaskJob]] = {}
        for job in jobs:
            by_lexer.setdefault(_lexer_of(job), []).append(job)
        quick: list[MaskJob] = []
        slow: list[list[MaskJob]] = []
        for group in by_lexer.values():
            if sum(job.matcher.fill_seconds for job in group) > _WORTH_A_THREAD_SECONDS * len(group):
                slow.append(group)
            else:
                quick += group
        if not quick and slow:
            quick = slow.pop()  # this thread would only wait
        running = [self._threads.submit(_fill_in_turn, masks, group) for group in slow]
        _fill_in_turn(masks, quick)
        for future in running:
            future.result()


def _lexer_of(job: MaskJob) -> int:
    return id(job.matcher.compiled)


def _suits_a_batch(job: MaskJob) -> bool:
    matcher = job.matcher
    is_quick = matcher.may_batch and matcher.fill_seconds < limits.MASK_SECONDS
    return job.parents is None and is_quick and matcher.has_time_left


def _fill_in_turn(masks: np.ndarray, jobs: Sequence[MaskJob]) -> None:
    for matcher, first_row, tokens, parents in jobs:
        matcher.fill(masks[first_row : first_row + len(tokens)], tokens, parents)


def _fill_batch(executor: LLExecutor, masks: np.ndarray, jobs: Sequence[MaskJob]) -> None:
    """A batch is timed as a whole. If it is within one mask's allowance, then so is each of its requests."""
    chains = []
    roots = []
    # The threads take contiguous parts of a list, so in this order they rarely meet at one lexer.
    for matcher, first_row, tokens, _ in sorted(jobs, key=_lexer_of):
        if drafts := matcher.before_eos(tokens[1:]):
            chains.append((matcher.parser, first_row, drafts))
        else:
            roots.append((matcher.parser, first_row))
        matcher.earn(1 + len(drafts))
    started = time.perf_counter()
    if chains:
        fill_next_token_bitmask_par_with_draft_tokens(executor, chains, masks)
    if roots:
        fill_next_token_bitmask_par(executor, roots, masks)
    if time.perf_counter() - started > limits.MASK_SECONDS:
        for job in jobs:
            job.matcher.may_batch = False
