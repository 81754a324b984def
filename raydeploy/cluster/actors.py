"""The Ray actors of one engine. Ray starts them and reports their death; all else travels over their sockets."""

import contextlib
import gc
import logging
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Sequence

import psutil
import ray

from engine.config import EngineConfig
from engine.errors import ConfigError
from engine.protocol import ShardReport, StepPlan
from engine.scheduler import Scheduler
from raydeploy.cluster.logs import log_to_stderr
from raydeploy.cluster.messages import Stepped, ToOrchestrator
from raydeploy.cluster.orchestrator import Orchestrator
from raydeploy.cluster.placement import Place, RankInfo, cpus_of, this_node
from raydeploy.cluster.sockets import Address, Inbox, Outbox

_MAX_THREADS_BESIDE_A_GPU = 4


class _Actor:
    """Whatever can fail happens in methods: Ray would wrap a constructor's error beyond recognition."""

    def __init__(self) -> None:
        log_to_stderr()
        self._node = this_node()

    def locate(self) -> Place:
        return Place(self._node.id, tuple(map(str, ray.get_gpu_ids())), os.getpid())

    def stacks(self) -> str:
        """Of the other threads that are in Outrider's code."""
        frames = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
        stacks = ["".join(traceback.format_stack(frame)) for frame in frames]
        return "".join(stack for stack in stacks if __file__ in stack)


class ShardActor(_Actor):
    def __init__(self) -> None:
        super().__init__()
        # OpenMP's idle threads spin for milliseconds by default. On cores shared with the API and the orchestrator,
        # that keeps the thread that they wait for from running.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
        # oneDNN and torch each keep a product's set-up for the last 1,024 shapes, which creeps up to 600 MiB.
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, "128")

    def open_store(self) -> tuple[str, int]:
        """On rank 0: where the ranks will meet."""
        from engine.parallel.ranks import open_store

        self._store = open_store(self._node.ip)
        return self._node.ip, self._store.port

    def load(self, config: EngineConfig, seat: RankInfo) -> tuple[ShardReport, Address]:
        if seat.shares_gpu:
            # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
            os.environ["NCCL_HOSTID"] = f"{self._node.id}-{seat.rank}"
        if seat.rank:
            logging.getLogger("engine").setLevel(logging.ERROR)  # rank 0 says the same
        # Imported here so that the processes that only name this class do not load torch.
        import torch

        from engine.parallel.ranks import ONE_RANK, Ranks, reach_store
        from engine.shard import Shard
        from engine.shard.device import pick_device

        # Ray sets 1 for an actor with a fraction of a CPU. Any other value is the operator's, and stands.
        if os.environ.get("OMP_NUM_THREADS", "1") == "1":
            cores = min(cpus_of(self._node), psutil.cpu_count(logical=False) or 1)
            threads = max(1, cores // seat.shards_on_node)
            torch.set_num_threads(threads if config.device == "cpu" else min(threads, _MAX_THREADS_BESIDE_A_GPU))
        ranks = ONE_RANK
        if seat.store is not None:
            ranks = Ranks.join(config, seat.rank, reach_store(*seat.store), pick_device(config.device))
        self._shard = Shard(config, ranks)
        with contextlib.suppress(ConfigError):  # Said to the first request that has a grammar.
            self._shard.masks.compiler.load_tokenizer()  # Later, this would stall the streams.
        self._inbox: Inbox[StepPlan] = Inbox(self._node, StepPlan)
        return self._shard.report, self._inbox.address

    def run(self, orchestrator: Address) -> None:
        """Spins while a step is in flight, since neither its result nor the next plan may wait for the other."""
        shard, inbox, results = self._shard, self._inbox, Outbox(self._node, orchestrator)
        in_flight: deque = deque()
        settle_heap()
        while True:
            if in_flight and in_flight[0][0].ready():
                pending, idle_seconds = in_flight.popleft()
                if not shard.ranks.group.index:  # the first rank answers for its group
                    result = pending.result()
                    result.idle_seconds = idle_seconds
                    results.send(Stepped(shard.ranks.peers.index, result))
            elif not in_flight or inbox.ready():
                since, plan = time.perf_counter(), inbox.receive()
                idle_seconds = 0.0 if in_flight else time.perf_counter() - since
                in_flight.append((shard.launch(plan), idle_seconds))


class OrchestratorActor(_Actor):
    def connect(
        self, config: EngineConfig, shards: Sequence[tuple[ShardReport, Address]], supervisor: Address
    ) -> tuple[ShardReport, Address]:
        scheduler = Scheduler(config, [report for report, _ in shards])
        self._inbox: Inbox[ToOrchestrator] = Inbox(self._node, ToOrchestrator)
        addresses = [address for _, address in shards]
        self._orchestrator = Orchestrator(scheduler, self._node, self._inbox, addresses, supervisor)
        return scheduler.report, self._inbox.address

    def run(self) -> None:
        settle_heap()
        self._orchestrator.run()


def settle_heap() -> None:
    """A full collection over everything imported and loaded would stall a hundred rounds."""
    gc.collect()
    gc.freeze()
    # A round's short-lived objects would set off collections that walk every request's tokens.
    gc.set_threshold(100_000)
