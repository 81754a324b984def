"""A hundred seeded faults against one server, under streams that must not notice them."""

import json
import random
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from engine.protocol import TRIAL_TOKENS
from tests.raydeploy.cluster.test_failover import OPTIONS, pids_of, start
from tests.raydeploy.processes import START_S, wait_for

SEED = 0
FAULTS = {
    ("kill", "shard"): 14,
    ("kill", "orchestrator"): 12,
    ("kill", "replica"): 3,
    ("kill", "standby"): 5,
    ("freeze", "shard"): 3,  # paused for good, so the watchdog has to act
    ("freeze", "orchestrator"): 3,
    ("pause", "shard"): 7,
    ("pause", "orchestrator"): 7,
    ("pause", "replica"): 5,
    ("pause", "api"): 5,
    ("disconnect", "stream"): 18,
    ("abort", "stream"): 18,
}
AUDIT_EVERY = 10
STREAMS = 4
BODIES = [
    {"prompt": f"Stream {number}", "max_tokens": 700, "stream": True} | options
    for number, options in enumerate(OPTIONS)
]


class Stream:
    def __init__(self, server, pool, body_number):
        self.body_number = body_number
        self.id = None
        self.chunks = []
        self.finish_reason = None
        self.aborted = False
        self.leave = threading.Event()
        self.reader = pool.submit(self._read, server)

    def _read(self, server):
        body = BODIES[self.body_number]
        with server.http.stream("POST", "/v1/completions", json=body, timeout=START_S) as reply:
            for line in reply.raise_for_status().iter_lines():
                if self.leave.is_set():
                    return
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    assert "error" not in event
                    self.id = event["id"]
                    self.chunks.append(event["choices"][0]["text"])
                    self.finish_reason = event["choices"][0]["finish_reason"]

    def result(self):
        self.reader.result(START_S)
        return "".join(self.chunks), self.finish_reason

    def check(self, expected):
        text, finish_reason = self.result()
        if self.leave.is_set() or (self.aborted and finish_reason == "abort"):
            # An abort may cut a character in two.
            assert expected[0].startswith(text.rstrip("\ufffd"))
        else:
            assert (text, finish_reason) == expected


class Chaos:
    def __init__(self, server, pool, rng):
        self.server = server
        self.pool = pool
        self.rng = rng
        self.streams = []
        self.endings = Counter()
        self.expected = [Stream(server, pool, number).result() for number in range(len(BODIES))]

    def inject(self, action, target):
        # Some faults find the standby ready, and the others meet it while it starts.
        wait_for_standby = target == "standby" or (action in ("kill", "freeze") and self.rng.random() < 0.6)
        standby = self.server.standby() if wait_for_standby else None
        stream = self.rng.choice(self._streams_under_way())
        engine = wait_for(self._engine, START_S)
        if action == "disconnect":
            stream.leave.set()
            stream.result()
        elif action == "abort":
            stream.aborted = True
            self.server.http.post("/abort_request", json={"rid": stream.id})
            stream.result()
        elif target == "standby":
            psutil.Process(self.rng.choice(standby)).kill()
            wait_for(lambda: not set(standby) & set(self._actor_pids()), START_S)
        elif action == "pause":
            process = self._process(engine, target)
            process.suspend()
            time.sleep(self.rng.uniform(0.1, 1.5))
            process.resume()
        else:
            process = self._process(engine, target)
            if action == "kill":
                process.kill()
            else:
                process.suspend()
            wait_for(lambda: (new := self._engine()) and pids_of(new) != pids_of(engine), START_S)
        self._wait_for_progress(TRIAL_TOKENS)  # a chunk holds at least one token

    def audit(self):
        """Restarts give a new pool, so the pages are counted many times and not just at the end."""
        self._check_streams(self.streams)
        stats = self.server.wait_until_idle()
        engine = self.server.engine()
        assert stats["active_pages"] == 0
        assert stats["free_pages"] + stats["cached_pages"] == engine["report"]["pages"]
        wanted = sorted(pids_of(engine) + self.server.standby())
        wait_for(lambda: sorted(self._actor_pids()) == wanted)

    def _streams_under_way(self):
        self._check_streams([stream for stream in self.streams if stream.reader.done()])
        while len(self.streams) < STREAMS:
            self.streams.append(Stream(self.server, self.pool, self.rng.randrange(len(BODIES))))
        wait_for(lambda: all(stream.chunks or stream.reader.done() for stream in self.streams), START_S)
        return self.streams

    def _check_streams(self, streams):
        for stream in list(streams):
            stream.check(self.expected[stream.body_number])
            self.endings[stream.finish_reason] += 1
            self.streams.remove(stream)

    def _wait_for_progress(self, chunks):
        goals = {stream: len(stream.chunks) + chunks for stream in self.streams}
        wait_for(lambda: all(len(each.chunks) >= goal or each.reader.done() for each, goal in goals.items()), START_S)

    def _engine(self):
        engines = self.server.http.get("/server_info").json()["engines"]
        return engines[0] if engines else None

    def _process(self, engine, target):
        if target == "api":
            (pid,) = self._pids_named("ServeReplica:outrider:api")
        else:
            orchestrator, shard = pids_of(engine)
            pid = {"shard": shard, "orchestrator": orchestrator, "replica": engine["pid"]}[target]
        return psutil.Process(pid)

    def _actor_pids(self):
        return self._pids_named("ShardActor|OrchestratorActor")

    def _pids_named(self, pattern):
        own = {process.pid for process in self.server.processes()}
        titles = {each.pid: " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])}
        return [pid for pid in own if re.search(pattern, titles.get(pid, ""))]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_streams_keep_their_text_through_a_hundred_faults_and_nothing_leaks(tiny_model, tiny_draft):
    faults = list(Counter(FAULTS).elements())
    assert len(faults) == 100
    random.Random(SEED).shuffle(faults)
    one_thread = {"OMP_NUM_THREADS": "1,1"}  # fastest for a tiny model
    with ThreadPoolExecutor(STREAMS) as pool, start(tiny_model, tiny_draft, env=one_thread) as server:
        chaos = Chaos(server.ready(), pool, random.Random(SEED))
        for number, (action, target) in enumerate(faults, 1):
            print(f"{time.strftime('%X')} fault {number}: {action} {target}", flush=True)
            chaos.inject(action, target)
            if number % AUDIT_EVERY == 0:
                chaos.audit()

        # The faults must have met streams under way, or the run shows nothing.
        failovers = float(re.search(r"^outrider_failovers_total\S* (\S+)", server.http.get("/metrics").text, re.M)[1])
        print(f"{failovers:.0f} failovers; endings {dict(chaos.endings)}")
        assert failovers >= 2 * sum(count for (action, _), count in FAULTS.items() if action in ("kill", "freeze"))
        assert min(chaos.endings["length"], chaos.endings["abort"], chaos.endings[None]) >= 10
        server.process.terminate()
        assert server.wait() == 0
        server.assert_left_nothing()
