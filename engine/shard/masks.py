"""The host's part in a step that has a grammar: it follows the tokens, and masks each row while the target runs."""

from concurrent.futures import Future
from typing import Any

import torch

from engine.errors import ConfigError
from engine.protocol import LogitsParams, StepPlan
from engine.sampling.grammar import Compiler, Matcher
from engine.sampling.logits_processor import LogitsProcessor
from engine.shard.results import Pending
from engine.transfer import Download


class Masks:
    def __init__(self, compiler: Compiler, logits_processor: LogitsProcessor) -> None:
        self.compiler, self._editor = compiler, logits_processor
        self._matchers: dict[int, Matcher | str] = {}  # by slot; a string says why there is none
        self._compiling: dict[str, Future[Any]] = {}  # by request id
        self._unseen: tuple[Pending, dict[int, Matcher]] | None = None

    def compile(self, plan: StepPlan) -> list[str]:
        """Start on the plan's grammars. Returns the requests whose grammars have become ready."""
        for request_id, grammar in plan.grammars:
            self._compiling[request_id] = self.compiler.start(grammar)
        ready = [request_id for request_id, future in self._compiling.items() if future.done()]
        for request_id in ready:
            del self._compiling[request_id]
        return ready

    def admit(self, slot: int, logits_params: LogitsParams | None) -> None:
        self._matchers.pop(slot, None)
        if logits_params is not None and logits_params.grammar is not None:
            try:
                self._matchers[slot] = matcher = self.compiler.matcher(logits_params.grammar)
                matcher.consume(logits_params.output)
            except ConfigError as error:
                self._matchers[slot] = str(error)

    def of(self, plan: StepPlan) -> dict[int, Matcher | str]:
        """The matchers of the segments that draw in this step."""
        slots = plan.slots + [chunk.slot for chunk in plan.chunks if chunk.next_token < 0]
        return {segment: self._matchers[slot] for segment, slot in enumerate(slots) if slot in self._matchers}

    def write(self, matchers: dict[int, Matcher | str], drafts: Download, draws: int) -> dict[int, str]:
        """Returns each segment's error. Waits for the drafts, and so for the step before, but not for the target."""
        tokens, *tree = (each.flatten().tolist() for each in drafts.wait())
        if self._unseen is not None:
            (pending, followers), self._unseen = self._unseen, None
            emitted = pending.tokens()
            for segment, follower in followers.items():
                follower.consume(emitted[segment])

        table, errors = self._editor.table.masks, {}
        masks = torch.empty(len(matchers), draws, table.shape[1], dtype=table.dtype, pin_memory=table.is_cuda)
        for own, (segment, matcher) in zip(masks.numpy(), matchers.items(), strict=True):
            rows = slice(segment * draws, (segment + 1) * draws)
            own.fill(-1)
            if isinstance(matcher, Matcher):
                matcher.fill(own, tokens[rows], tree[0][rows] if tree else [*range(-1, draws - 1)])
            if (error := matcher if isinstance(matcher, str) else matcher.error) is not None:
                errors[segment] = f"the grammar failed: {error}"
        self._editor.set_masks([each * draws + row for each in matchers for row in range(draws)], masks.flatten(0, 1))
        return errors

    def follow(self, matchers: dict[int, Matcher | str], pending: Pending) -> None:
        """The step's tokens will be consumed before the next masks are written."""
        self._unseen = pending, {segment: each for segment, each in matchers.items() if isinstance(each, Matcher)}
