"""The real scheduler over scripted shards, through whatever may happen to requests in whatever order."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from engine.protocol import TRIAL_TOKENS
from tests.engine.scheduler.scripted import ScriptedEngine, answer_to

PAGES = 20
PAGE = 4


class Histories(RuleBasedStateMachine):
    @initialize(
        groups=st.integers(1, 3),
        chance=st.sampled_from([0, 0.5, 1]),
        chunk=st.sampled_from([3, 64]),
        saved=st.sampled_from([0, 0, 1, 3]),
    )
    def start(self, groups, chance, chunk, saved):
        sizes = {"pages": PAGES, "chunk_size": chunk, "saved_states": saved}
        self.engine = ScriptedEngine(4, 999, PAGE, chance, groups, (20, 30), **sizes)
        self.asked = {}
        self.aborted = set()

    @rule(
        first=st.integers(1, 2),
        length=st.integers(1, 30),
        most=st.integers(1, 40),
        done=st.sampled_from([0, 0, 0, 5]),
        on_trial=st.sampled_from([False] * 5 + [True]),
    )
    def arrive(self, first, length, most, done, on_trial):
        name = str(len(self.asked))
        prompt = [first] * length
        self.asked[name] = answer_to(prompt, most)
        self.engine.add(name, prompt, most, self.asked[name][: min(done, most - 1)], on_trial=on_trial)

    @precondition(lambda self: self.asked)
    @rule(number=st.integers(0, 99))
    def abort(self, number):
        self.aborted.add(name := str(number % len(self.asked)))
        self.engine.scheduler.abort(name)

    @rule(seconds=st.integers(1, 12))
    def pass_time(self, seconds):
        self.engine.now += seconds

    @rule()
    def launch(self):
        self.engine.launch()

    @rule(count=st.integers(1, 6))
    def step(self, count):
        for _ in range(count):
            self.engine.step()

    @invariant()
    def no_page_that_will_be_written_has_two_owners_and_none_is_lost(self):
        for group in self.engine.scheduler._groups:
            owners = Counter(page for allocation in group.running.values() for page in allocation.pages)
            for allocation in group.running.values():
                assert all(owners[page] == 1 for page in allocation.pages[allocation.shared :])
            assert (group.pool.active, group.pool.free + group.pool.cached) == (len(owners), PAGES - len(owners))
            assert set(filter(group.pool.is_held, range(1 + PAGES))) == set(owners)

    def teardown(self):
        """The scripted engine itself checks that nothing follows a request's end."""
        if not hasattr(self, "engine"):
            return
        self.engine.drain()
        assert self.engine.endings.keys() == self.asked.keys()
        for name, answer in self.asked.items():
            tokens = self.engine.tokens[name]
            reason = self.engine.endings[name].finish_reason
            assert tokens == answer[: len(tokens)]
            assert (reason == "length") == (tokens == answer)
            assert reason != "abort" or name in self.aborted
            assert reason != "timeout" or self.engine.now >= 20


TestHistories = Histories.TestCase
TestHistories.settings = settings(max_examples=150, stateful_step_count=40, derandomize=True, deadline=None)


def test_each_suspect_has_the_engine_to_itself_until_it_has_made_progress():
    engine = ScriptedEngine(groups=2, pages=200)
    alone = []
    for name in "abc":
        engine.add(name, [ord(name)], 60)
    engine.step()
    for name in "xy":
        engine.add(name, [ord(name)], 60, on_trial=True)
    while not engine.scheduler.idle:
        planned = len(engine.plans)
        engine.launch()
        if (suspect := engine.scheduler.on_trial) and len(engine.plans) > planned:
            assert sum(len(plan.slots) + len(plan.chunks) for plan in engine.plans[-2:]) == 1
            alone.append((suspect, len(engine.tokens[suspect])))
        if engine.in_flight:
            engine.scheduler.commit(engine.in_flight.popleft())
    engine.launch()
    for suspect in "xy":
        assert TRIAL_TOKENS - 4 <= max(count for name, count in alone if name == suspect) < TRIAL_TOKENS
    assert all(engine.tokens[name] == answer_to([ord(name)], 60) for name in "abcxy")


def test_a_deadline_carries_over_from_a_lost_engine():
    engine = ScriptedEngine(timeouts=(1, 10), pages=200)
    engine.add("new", [1], 500)
    engine.step()
    engine.add("resumed", [2], 500, done=answer_to([2], 3), age=7)
    for engine.now, ended in ((2.9, []), (3, ["resumed"]), (10, ["resumed", "new"])):
        engine.step()
        assert [*engine.endings] == ended
