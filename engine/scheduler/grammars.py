"""Which grammars a group's shards hold, and which requests wait for one to compile.

The scheduler alone decides when a shard compiles a grammar and when it lets go of it. A grammar is held as long as any
open request uses it, so neither an admission nor a readmission after preemption ever waits for a compile.

Requests with the same grammar share its lexer, and llguidance fails them all when one passes the lexer's budget. So a
request that fails on a shared grammar goes on with a copy of its own, and only a failure there ends it.
"""

from dataclasses import dataclass, field
from itertools import count

from engine.grammar.limits import is_costly
from engine.protocol import StepPlan
from engine.scheduler.state import RequestState

MAX_UNUSED = 128
"""This many grammars are kept after their last request, for clients that send the same one again."""
MAX_UNUSED_COSTLY = 4
"""Those that were slow to compile are also large."""


@dataclass(slots=True, eq=False)
class _Grammar:
    id: int
    source: str
    private: bool = False
    num_users: int = 0
    sent: bool = False
    waiting: dict[str, RequestState] = field(default_factory=dict)


class GrammarTable:
    def __init__(self) -> None:
        self._ids = count()
        self._by_source: dict[str, _Grammar] = {}
        self._by_request: dict[str, _Grammar] = {}
        self._compiling: dict[int, _Grammar] = {}  # sent or not
        self._unused: dict[int, _Grammar] = {}  # least recently used first
        self._dropped: list[int] = []

    def hold(self, state: RequestState) -> bool:
        """Keep the request's grammar until `release`. Returns whether the request can be admitted now."""
        source = state.request.params.grammar
        if source is None:
            return True
        grammar = self._by_source.get(source)
        if grammar is None:
            grammar = _Grammar(next(self._ids), source)
            self._by_source[source] = grammar
            self._compiling[grammar.id] = grammar
        self._unused.pop(grammar.id, None)
        self._add_user(grammar, state)
        return grammar.id not in self._compiling

    def isolate(self, state: RequestState) -> bool:
        """Make a request that has failed wait for a private grammar. Returns false if it had one, or has no grammar."""
        shared = self._by_request.get(state.id)
        if shared is None or shared.private:
            return False
        self._stop_sharing(shared)
        self.release(state)
        private = _Grammar(next(self._ids), shared.source, private=True)
        self._compiling[private.id] = private
        self._add_user(private, state)
        return True

    def release(self, state: RequestState) -> None:
        grammar = self._by_request.pop(state.id, None)
        if grammar is None:
            return
        grammar.waiting.pop(state.id, None)
        grammar.num_users -= 1
        if grammar.num_users:
            return
        if grammar.id in self._compiling or self._by_source.get(grammar.source) is not grammar:
            self._compiling.pop(grammar.id, None)
            self._drop(grammar)
            return
        self._unused[grammar.id] = grammar
        costly = [each for each in self._unused.values() if is_costly(each.source)]
        if len(costly) > MAX_UNUSED_COSTLY:
            self._drop(self._unused.pop(costly[0].id))
        elif len(self._unused) > MAX_UNUSED:
            self._drop(self._unused.pop(next(iter(self._unused))))

    def is_waiting(self, state: RequestState) -> bool:
        return state.id in self._by_request and self._by_request[state.id].id in self._compiling

    def any_waiting(self, only: RequestState | None) -> bool:
        """Whether some request waits for a compile. With `only`, no other request counts."""
        return bool(self._compiling) if only is None else self.is_waiting(only)

    def in_shards(self) -> list[str]:
        """The ids of the requests whose grammars the shards are compiling."""
        return [request_id for grammar in self._compiling.values() if grammar.sent for request_id in grammar.waiting]

    def add_to_plan(self, plan: StepPlan, only: RequestState | None) -> None:
        """Tell the shards of new and dropped grammars. With `only`, no other request's grammar is sent."""
        for grammar in self._compiling.values():
            if not grammar.sent and (only is None or only.id in grammar.waiting):
                plan.grammars.append((grammar.id, grammar.source))
                grammar.sent = True
        if self._dropped:
            plan.dropped_grammars = self._dropped
            self._dropped = []

    def take_compiled(self, grammar_ids: list[int]) -> list[RequestState]:
        """The requests that were waiting for these grammars."""
        ready: list[RequestState] = []
        for grammar_id in grammar_ids:
            if grammar := self._compiling.pop(grammar_id, None):  # it may have been dropped meanwhile
                ready += grammar.waiting.values()
                grammar.waiting.clear()
        return ready

    def _add_user(self, grammar: _Grammar, state: RequestState) -> None:
        self._by_request[state.id] = grammar
        grammar.num_users += 1
        state.grammar_id = grammar.id
        if grammar.id in self._compiling:
            grammar.waiting[state.id] = state

    def _stop_sharing(self, grammar: _Grammar) -> None:
        if self._by_source.get(grammar.source) is grammar:
            del self._by_source[grammar.source]

    def _drop(self, grammar: _Grammar) -> None:
        self._stop_sharing(grammar)
        if grammar.sent:
            self._dropped.append(grammar.id)
