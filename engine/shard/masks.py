"""The host's part in a step that has a grammar: it follows the tokens, and masks each row while the target runs."""

import os
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, wait

import torch
from llguidance import LLMatcher

from engine.grammar.limits import is_costly
from engine.protocol import LogitsParams, StepPlan
from engine.sampling.grammar import Compiler, Matcher
from engine.sampling.logits_processor import LogitsProcessor
from engine.sampling.mask_filler import MASK_THREADS, MaskFiller, MaskJob
from engine.shard.drafts import HostDrafts
from engine.shard.results import Pending

_ALLOW_ALL = -1
_POLL_SECONDS = 0.005
"""How long a poll waits for a compile. A request that arrives meanwhile is delayed by this much at most."""
_USERS_BEFORE_COPIES = 8

Matchers = dict[int, Matcher | str]
"""A string says why a request has no matcher."""


def has_spare_cores(device: torch.device) -> bool:
    """On a CPU, the model itself uses every core."""
    return device.type == "cuda" and (os.cpu_count() or 1) >= 2 * MASK_THREADS


class _Grammar:
    """A grammar that many requests use is compiled once for each mask thread, since each copy has one lexer lock."""

    def __init__(self, compiler: Compiler, source: str, max_copies: int) -> None:
        self.first = compiler.start(source)
        self._compiler = compiler
        self._source = source
        self._max_copies = 1 if is_costly(source) else max_copies
        self._copies = [self.first]

    def least_used_copy(self, matchers: Matchers) -> LLMatcher:
        """Call it once `first` has compiled. It does not wait for the other copies."""
        if self._max_copies == 1:
            return self.first.result()
        users = Counter(id(each.compiled) for each in matchers.values() if isinstance(each, Matcher))
        ready = [copy.result() for copy in self._copies if copy.done() and not copy.exception()]
        chosen = min(ready, key=lambda copy: users[id(copy)])
        if users[id(chosen)] >= _USERS_BEFORE_COPIES:
            self._copies += [self._compiler.start(self._source) for _ in range(len(self._copies), self._max_copies)]
        return chosen

    def cancel(self) -> None:
        for copy in self._copies:
            copy.cancel()


class Masks:
    """Only a group's first rank follows grammars, since its samples are broadcast to the others.

    So ranks cannot differ over when a grammar is compiled, or over whether a mask has passed its budget.
    """

    def __init__(self, compiler: Compiler, logits_processor: LogitsProcessor, is_first_rank: bool) -> None:
        self.compiler = compiler
        self._logits_processor = logits_processor
        self._is_first_rank = is_first_rank
        is_parallel = is_first_rank and has_spare_cores(logits_processor.table.masks.device)
        self._filler = MaskFiller(batches=is_parallel)
        self._max_copies = MASK_THREADS if is_parallel else 1
        self._grammars: dict[int, _Grammar] = {}  # by the scheduler's id, until it drops them
        self._unreported: dict[int, Future[LLMatcher]] = {}
        self._matchers: Matchers = {}  # by slot
        self._unconsumed: tuple[Pending, dict[int, Matcher]] | None = None  # the last step, and its matchers
        if not is_first_rank:
            logits_processor.table.masks.fill_(_ALLOW_ALL)

    def compile(self, plan: StepPlan) -> list[int]:
        """Start on the plan's new grammars, and let go of its dropped ones. Returns those that have become ready."""
        if not self._is_first_rank:
            return []
        for grammar_id in plan.dropped_grammars:
            self._grammars.pop(grammar_id).cancel()
            self._unreported.pop(grammar_id, None)
        for grammar_id, source in plan.grammars:
            grammar = _Grammar(self.compiler, source, self._max_copies)
            self._grammars[grammar_id] = grammar
            self._unreported[grammar_id] = grammar.first
        if plan.is_poll:
            wait(self._unreported.values(), _POLL_SECONDS, FIRST_COMPLETED)
        ready = [grammar_id for grammar_id, future in self._unreported.items() if future.done()]
        for grammar_id in ready:
            del self._unreported[grammar_id]
        return ready

    def admit(self, slot: int, logits_params: LogitsParams | None) -> None:
        self._matchers.pop(slot, None)
        if not self._is_first_rank or logits_params is None or logits_params.grammar is None:
            return
        # The scheduler admits a request only once its grammar has been reported ready, so nothing waits here.
        grammar = self._grammars[logits_params.grammar]
        if error := grammar.first.exception(timeout=0):
            self._matchers[slot] = str(error)
        else:
            compiled = grammar.least_used_copy(self._matchers)
            self._matchers[slot] = Matcher(compiled, self.compiler.eos_tokens, logits_params.output)

    def of(self, plan: StepPlan) -> Matchers:
        """The matchers of the segments that sample in this step, by segment."""
        return {
            index: self._matchers[segment.slot]
            for index, segment in enumerate(plan.segments)
            if segment.samples and segment.slot in self._matchers
        }

    def write(self, matchers: Matchers, drafts: HostDrafts) -> dict[int, str]:
        """Compute and upload the masks. Returns the errors of the segments that failed.

        Waits for the drafts, and so for the step before, but not for this step's target.
        """
        self._consume_last_step()  # its tokens arrive before the drafts do
        nodes = drafts.nodes(matchers)

        table = self._logits_processor.table.masks
        shape = (sum([len(own.tokens) for own in nodes]), table.shape[1])  # [nodes, vocab_size / 32]
        masks = torch.empty(shape, dtype=table.dtype, pin_memory=table.is_cuda)
        host_masks = masks.numpy()
        host_masks.fill(_ALLOW_ALL)
        rows: list[int] = []
        jobs = []
        for (first_row, tokens, parents), matcher in zip(nodes, matchers.values(), strict=True):
            if isinstance(matcher, Matcher):
                jobs.append(MaskJob(matcher, len(rows), tokens, parents))
            rows += range(first_row, first_row + len(tokens))
        self._filler.fill(host_masks, jobs)
        self._logits_processor.set_masks(rows, masks)

        errors = {}
        for segment, matcher in matchers.items():
            error = matcher if isinstance(matcher, str) else matcher.error
            if error is not None:
                errors[segment] = f"the grammar failed: {error}"
        return errors

    def follow(self, matchers: Matchers, pending: Pending) -> None:
        """Remember the step, whose tokens are consumed before the next masks are written."""
        live = {segment: matcher for segment, matcher in matchers.items() if isinstance(matcher, Matcher)}
        self._unconsumed = (pending, live)

    def _consume_last_step(self) -> None:
        if self._unconsumed is None:
            return
        pending, matchers = self._unconsumed
        self._unconsumed = None
        emitted = pending.tokens()
        for segment, matcher in matchers.items():
            matcher.consume(emitted[segment])
