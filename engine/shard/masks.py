"""The host's part in a step that has a grammar: it follows the tokens, and masks each row while the target runs."""

from concurrent.futures import FIRST_COMPLETED, Future, wait

import torch
from llguidance import LLMatcher

from engine.protocol import LogitsParams, StepPlan
from engine.sampling.grammar import Compiler, MaskFiller, MaskJob, Matcher
from engine.sampling.logits_processor import LogitsProcessor
from engine.shard.drafts import HostDrafts
from engine.shard.results import Pending

_ALLOW_ALL = -1
_POLL_SECONDS = 0.005
"""How long a poll waits for a compile. A request that arrives meanwhile is delayed by this much at most."""

Matchers = dict[int, Matcher | str]
"""A string says why a request has no matcher."""


class Masks:
    """Only a group's first rank follows grammars, since its samples are broadcast to the others.

    So ranks cannot differ over when a grammar is compiled, or over whether a mask has passed its budget.
    """

    def __init__(self, compiler: Compiler, logits_processor: LogitsProcessor, is_first_rank: bool) -> None:
        self.compiler = compiler
        self._logits_processor = logits_processor
        self._is_first_rank = is_first_rank
        self._filler = MaskFiller()
        self._grammars: dict[int, Future[LLMatcher]] = {}  # by the scheduler's id, until it drops them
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
        for grammar_id, grammar in plan.grammars:
            future = self.compiler.start(grammar)
            self._grammars[grammar_id] = future
            self._unreported[grammar_id] = future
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
        future = self._grammars[logits_params.grammar]
        if error := future.exception(timeout=0):
            self._matchers[slot] = str(error)
        else:
            self._matchers[slot] = Matcher(future.result(), self.compiler.eos_tokens, logits_params.output)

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
        nodes = drafts.nodes(matchers)
        self._consume_last_step()

        table = self._logits_processor.table.masks
        shape = (sum([len(own.tokens) for own in nodes]), table.shape[1])  # [nodes, vocab_size / 32]
        masks = torch.empty(shape, dtype=table.dtype, pin_memory=table.is_cuda)
        host_masks = masks.numpy()
        host_masks.fill(_ALLOW_ALL)
        rows: list[int] = []
        jobs = []
        for (first_row, tokens, parents), matcher in zip(nodes, matchers.values(), strict=True):
            if isinstance(matcher, Matcher):
                jobs.append(MaskJob(matcher, host_masks[len(rows) : len(rows) + len(tokens)], tokens, parents))
            rows += range(first_row, first_row + len(tokens))
        self._filler.fill(jobs)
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
