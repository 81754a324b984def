"""A full queue through crashes: the real orchestrator, scheduler and blame, over a scripted shard."""

import random
from collections import deque

import msgspec
import pytest

from engine import EngineConfig, SamplingParams
from engine.protocol import Output, Request, StepPlan
from engine.scheduler import Scheduler
from raydeploy.api.client.attempts import Attempts, HarmfulRequestError
from raydeploy.cluster import orchestrator as orchestrator_module
from raydeploy.cluster.messages import Round, Running, Stepped, Submit, Trial
from raydeploy.cluster.orchestrator import Orchestrator
from raydeploy.cluster.sockets import Address
from raydeploy.cluster.suspects import RunningRequests, judge
from tests.engine.scheduler.scripted import ScriptedShard, answer_to, make_report

SLOTS = 16
QUEUED = 400
TOKENS = 24
PAGE_SIZE = 16
FATAL = [999, 999, 999]
ADDRESS = Address("node", "ipc", "tcp", b"")


class Deployment:
    """Stands in for the sockets, the engine replica and the API replica."""

    def __init__(self, monkeypatch, prompts):
        monkeypatch.setattr(orchestrator_module, "Outbox", lambda node, address: self)
        monkeypatch.setattr(orchestrator_module, "Outboxes", lambda node: self)
        self.prompts = prompts
        self.open = {name: Attempts() for name in prompts}
        self.tokens = {name: [] for name in prompts}
        self.errors = {}
        self.tried = set()
        self.steps = 0
        self.restarts = 0
        self._start()

    def _start(self):
        config = EngineConfig(max_running_requests=SLOTS, max_queued_requests=QUEUED, page_size=PAGE_SIZE)
        scheduler = Scheduler(config, [make_report(pages=256, chunk_size=512)])
        self.shard = ScriptedShard(PAGE_SIZE, chance=0.6, recurrent=False, window=0)
        self.plans = deque()
        self.on_trial = None
        self.orchestrator = Orchestrator(scheduler, None, msgspec.defstruct("Inbox", ["address"])(ADDRESS), [0], 0)
        for name, attempts in self.open.items():
            done = self.tokens[name]
            earlier = Output(name, 0, list(done), None, 0, 0, 0, 0) if done else None
            params = SamplingParams(max_tokens=TOKENS)
            request = Request(name, self.prompts[name], params, earlier=earlier, on_trial=attempts.on_trial)
            self.orchestrator.handle(Submit(request, ADDRESS))
        self.orchestrator.advance()

    def send_encoded(self, plan):
        self.plans.append(msgspec.msgpack.decode(plan, type=StepPlan))

    def send(self, *arguments):
        match arguments[-1]:
            case Trial(request_id):
                self.on_trial = request_id
                self.tried |= {request_id} - {None}
            case Running(started, stopped):
                for name in started + stopped:
                    self.open[name].running = name in started
            case Round(outputs):
                for output in outputs:
                    self.tokens[output.id] += output.tokens
                    if output.finish_reason:
                        del self.open[output.id]

    def crash(self):
        for name, attempts in list(self.open.items()):
            loss = judge(name, "shard 0 died", self.on_trial, orchestrator_at_fault=False)
            if error := attempts.record(loss, len(self.tokens[name])):
                self.errors[name] = error
                del self.open[name]
        self.restarts += 1
        assert self.restarts < 10
        self._start()

    def step(self):
        plan = self.plans.popleft()
        if any(segment.tokens == FATAL for segment in plan.segments):
            self.crash()
            return
        self.steps += 1
        self.orchestrator.handle(Stepped(0, self.shard.run(plan)))
        self.orchestrator.advance()

    def finish(self):
        while self.open:
            self.step()
        for name in self.prompts.keys() - self.errors.keys():
            assert self.tokens[name] == answer_to(self.prompts[name], TOKENS)


def full_queue():
    return {f"r{number}": [number, 1, 2] for number in range(SLOTS + QUEUED)}


def test_two_crashes_put_on_trial_only_the_requests_that_were_running(monkeypatch):
    calm = Deployment(monkeypatch, full_queue())
    calm.finish()
    crashed = Deployment(monkeypatch, full_queue())
    for _ in range(2):
        crashed.step()
        crashed.crash()
    crashed.finish()
    assert crashed.tried == {f"r{number}" for number in range(SLOTS)}
    assert not crashed.errors
    assert crashed.steps < 1.6 * calm.steps


@pytest.mark.parametrize("place", [0, SLOTS - 1, 200, SLOTS + QUEUED - 1])
def test_a_fatal_request_anywhere_in_a_full_queue_costs_three_restarts_and_fails_alone(monkeypatch, place):
    deployment = Deployment(monkeypatch, full_queue() | {f"r{place}": FATAL})
    deployment.finish()
    assert deployment.restarts == 3
    assert {name: type(error) for name, error in deployment.errors.items()} == {f"r{place}": HarmfulRequestError}
    assert len(deployment.tried) <= 2 * SLOTS


def test_a_preempted_request_counts_as_running_until_its_last_step_is_done():
    running = RunningRequests()
    assert running.update({"a", "b"}) == ({"a", "b"}, set())
    assert running.update({"a"}) == (set(), set())
    assert running.update({"a"}) == (set(), {"b"})


@pytest.mark.parametrize("at_fault", [False, True])
def test_a_waiting_request_is_suspected_only_of_a_fault_in_the_orchestrator(at_fault):
    attempts = Attempts()
    attempts.record(judge("a", "it failed", None, orchestrator_at_fault=at_fault), 0)
    assert attempts.strikes == at_fault


def test_the_announced_requests_are_always_those_of_the_last_two_steps():
    rng = random.Random(0)
    running = RunningRequests()
    announced = set()
    before = set()
    for _ in range(200):
        in_step = set(rng.sample("abcdef", rng.randrange(7)))
        started, stopped = running.update(set(in_step))
        assert (started, stopped) == ((in_step | before) - announced, announced - in_step - before)
        announced = in_step | before
        before = in_step
