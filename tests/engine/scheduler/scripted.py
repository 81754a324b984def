"""A scheduler over a shard that has no model."""

import random
from collections import defaultdict, deque
from typing import NamedTuple

from engine import EngineConfig, SamplingParams
from engine.protocol import ACCEPTED_FLAG, NUM_LEVELS, Output, Request, ShardReport, StepResult
from engine.scheduler import Scheduler

VOCAB = 1000


def next_token(text):
    return hash(tuple(text)) % VOCAB


def answer_to(prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(next_token(text))
    return text[len(prompt) :]


def make_report(**fields):
    settings = {"device": "cpu", "dtype": "float32", "vocab_size": VOCAB, "eos_token_ids": (), "context_length": 4096}
    settings |= {
        "pages": 64,
        "chunk_size": 16,
        "algorithm": "eagle3",
        "draft_lengths": (3,),
        "aux_layers": (1, 2),
        "kv_lookahead": 1,
    }
    settings |= {"decode_buckets": (), "prefill_buckets": ()} | fields
    return ShardReport(max_round_rows=1 + settings["draft_lengths"][-1], **settings)


def count_accepted(rng, chance, draft_length):
    """Each draft is right by `chance`, if those before it were."""
    return next((count for count in range(draft_length) if rng.random() >= chance), draft_length)


class Dealt(NamedTuple):
    num_drafts: list[int]
    accepted: list[int]
    hits: list[int]
    ratings: bytes


def deal(rng, chances, draft_length, budget):
    """A step's drafts, with calibrated confidences. A chance of `None` is for a request that takes no drafts."""
    positions = range(draft_length)
    levels = [[0 if c is None else 1 + int(c ** (1 + n) * (NUM_LEVELS - 1.001)) for n in positions] for c in chances]
    best = sorted((-level, request) for request, own in enumerate(levels) for level in own)[:budget]
    num_drafts = [0] * len(chances)
    for _, request in best:
        num_drafts[request] += 1
    accepted = [count_accepted(rng, chance or 0, count) for chance, count in zip(chances, num_drafts, strict=True)]
    hits = [sum(count > n for count in accepted) for n in positions]
    ratings = [
        own[n] + ACCEPTED_FLAG * (n < count) for own, count in zip(levels, accepted, strict=True) for n in positions
    ]
    return Dealt(num_drafts, accepted, hits, bytes(ratings))


class ScriptedShard:
    """A cell holds its row's token and the next, as an EAGLE row does.

    Each token follows from all that the request's pages hold, so a page that is lost, stale or written by another
    request changes the answer.
    """

    def __init__(self, page_size, chance, recurrent, window):
        self.window = window
        self.window_cells = {}  # each holds a hash of all the tokens up to its row
        self.window_tables = {}
        self.recurrent = recurrent
        self.page_size = page_size
        self.chance = chance
        self.rng = random.Random(0)
        # A recurrent state is all the tokens that went into it.
        self.states = {}
        self.save_points = {}
        self.cells = {}
        self.tables = {}
        self.lengths = {}
        self.last = {}
        self.speculates = {}
        self.grammars = {}  # those that it holds, by id
        self.compiling = set()
        self.slow_grammars = set()  # a compile of one of these goes on until it is taken out

    def run(self, plan):
        for grammar_id in plan.dropped_grammars:
            del self.grammars[grammar_id]
            self.compiling.discard(grammar_id)
        for each in plan.admissions:
            if each.logits_params and each.logits_params.grammar is not None:
                assert each.logits_params.grammar in self.grammars.keys() - self.compiling, "it would have to wait"
            self.tables[each.slot] = {}
            self.window_tables[each.slot] = {}
            self.lengths[each.slot] = each.length
            self.speculates[each.slot] = each.speculate
            self.save_points[each.slot] = each.save_points
            self.states[each.slot] = self.states[each.saved_state] if self.recurrent and each.length else []
        for slot, index, page in plan.new_pages:
            self.tables[slot][index] = page
        for slot, index, page in plan.new_window_pages:
            self.window_tables[slot][index] = page
        drawn = []
        chances = [self._chance(slot) for slot in plan.slots]
        dealt = deal(self.rng, chances, plan.draft_length, plan.draft_budget)
        for slot, num_drafts, accepted in zip(plan.slots, dealt.num_drafts, dealt.accepted, strict=True):
            for row in range(1 + num_drafts):
                self.cells[self._cell(slot, self.lengths[slot] + row)] = "rejected", "rejected"
                if self.window:
                    self.window_cells[self._window_cell(slot, self.lengths[slot] + row)] = "rejected"
            drawn.append([self._feed(slot, [self.last[slot]]) for _ in range(1 + accepted)])
        drawn += [[self._feed(chunk.slot, chunk.tokens, chunk.next_token)] for chunk in plan.chunks]
        self.grammars.update(plan.grammars)
        self.compiling.update(grammar_id for grammar_id, _ in plan.grammars)
        compiled = [each for each in sorted(self.compiling) if self.grammars[each] not in self.slow_grammars]
        self.compiling.difference_update(compiled)
        result = StepResult(plan.step, drawn, dealt.hits, compiled=compiled)
        if plan.is_ragged:
            result.num_drafts = [0 if c is None else n for n, c in zip(dealt.num_drafts, chances, strict=True)]
            result.ratings = dealt.ratings
        return result

    def _chance(self, slot):
        return self.chance if self.speculates[slot] else None

    def _cell(self, slot, position):
        return self.tables[slot][position // self.page_size], position % self.page_size

    def _window_cell(self, slot, position):
        return self.window_tables[slot][position // self.page_size], position % self.page_size

    def _attend_in_window(self, slot, text, start):
        """As a layer does, it writes all the new rows before it reads any."""
        expected = {
            position: hash(tuple(text[: position + 1]))
            for position in range(max(start + 1 - self.window, 0), len(text))
        }
        for position in range(start, len(text)):
            self.window_cells[self._window_cell(slot, position)] = expected[position]
        assert {position: self.window_cells[self._window_cell(slot, position)] for position in expected} == expected

    def _feed(self, slot, tokens, given=-1):
        start = self.lengths[slot]
        held = [self.cells[self._cell(slot, position)] for position in range(start)]
        text = [token for token, _ in held] + tokens
        assert [after for _, after in held] == text[1 : start + 1]
        if self.window:
            self._attend_in_window(slot, text, start)
        if self.recurrent:
            assert self.states[slot] == text[:start]
            self.states[slot] = list(text)
            self.states |= {
                entry: text[:length] for length, entry in self.save_points[slot] if start < length <= len(text)
            }
        text.append(next_token(text) if given == -1 else given)
        for position in range(start, len(text) - 1):
            self.cells[self._cell(slot, position)] = text[position], text[position + 1]
        self.lengths[slot] = len(text) - 1
        self.last[slot] = text[-1]
        return text[-1]


class ScriptedEngine:
    """Keeps as many steps in flight as the scheduler will plan. `fields` are those of the shard's report."""

    def __init__(
        self, running=8, queued=64, page_size=4, chance=0.6, groups=1, timeouts=(None, None), flags=None, **fields
    ):
        sizes = {"max_running_requests": running, "max_queued_requests": queued, "page_size": page_size}
        limits = dict(zip(("waiting_timeout", "running_timeout"), timeouts, strict=True))
        config = EngineConfig(tp_size=groups, attn_dp_size=groups, **sizes, **limits, **(flags or {}))
        self.now = 0.0
        self.scheduler = Scheduler(config, [make_report(**fields)], clock=lambda: self.now)
        caches = bool(fields.get("saved_states")), fields.get("window", 0)
        self.shards = [ScriptedShard(page_size, chance, *caches) for _ in range(groups)]
        self.in_flight = deque()
        self.plans = []
        self.tokens = defaultdict(list)
        self.endings = {}

    def add(self, name, prompt, max_tokens, done=(), age=0.0, on_trial=False, salt=None, priority=0, **params):
        """`done` is the output of an earlier attempt."""
        earlier = Output(name, 0, list(done), None, 0, 0, 0, 0) if done else None
        params = SamplingParams(max_tokens=max_tokens, **params)
        history = {"earlier": earlier, "age": age, "on_trial": on_trial}
        self.scheduler.add(Request(name, list(prompt), params, cache_salt=salt, priority=priority, **history))
        self.tokens[name] = list(done)
        self.endings.pop(name, None)

    def launch(self):
        while plans := self.scheduler.plan():
            self.plans += plans
            self.in_flight.append([shard.run(plan) for shard, plan in zip(self.shards, plans, strict=True)])
        self._collect()

    def step(self):
        self.launch()
        if self.in_flight:
            self.scheduler.commit(self.in_flight.popleft())
        self._collect()

    def run_until(self, done):
        for _ in range(5000):
            if done():
                return
            self.step()
        raise AssertionError("it never came to pass")

    def drain(self):
        """Run until idle, and check that every page is back."""
        self.run_until(lambda: self.scheduler.idle)
        stats = self.scheduler.stats()
        assert (stats.running, stats.waiting, stats.active_pages, stats.active_window_pages) == (0, 0, 0, 0)
        for group in self.scheduler._groups:
            states = group.prefix_cache.states
            assert len(states._free) + len(states._saved) == self.scheduler.report.saved_states
        assert stats.free_pages + stats.cached_pages == self.scheduler.report.pages * len(self.shards)

    def _collect(self):
        for output in self.scheduler.take_outputs():
            assert output.id not in self.endings, "nothing may follow a request's end"
            assert output.offset == len(self.tokens[output.id])
            self.tokens[output.id] += output.tokens
            if output.finish_reason:
                self.endings[output.id] = output
