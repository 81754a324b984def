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
from typing import NamedTuple

import psutil
import ray

from engine.config import EngineConfig
from engine.errors import ConfigError
from engine.protocol import ShardReport, StepPlan
from engine.scheduler import Scheduler
from engine.text.tokenizer import TokenizerDigest
from raydeploy.cluster.logs import log_to_stderr
from raydeploy.cluster.messages import DraftNews, Stepped, ToOrchestrator
from raydeploy.cluster.orchestrator import Orchestrator
from raydeploy.cluster.placement import Place, RankInfo, cpus_of, this_node
from raydeploy.cluster.processes import end_process
from raydeploy.cluster.sockets import Address, Inbox, Outbox
from raydeploy.imports import quick_imports

_MAX_THREADS_BESIDE_A_GPU = 4
_IDLE_AFTER_S = 0.05  # a shorter wait for a plan may be only the host's time between two steps


class LoadedShard(NamedTuple):
    report: ShardReport
    address: Address
    stage_seconds: dict[str, float]


class _Actor:
    """Whatever can fail happens in methods, because Ray hides the type of a constructor's error."""

    def __init__(self) -> None:
        log_to_stderr()
        self._node = this_node()
        self._started = psutil.Process().create_time()

    def locate(self) -> Place:
        return Place(self._node.id, tuple(map(str, ray.get_gpu_ids())), os.getpid(), self._started)

    def stacks(self) -> str:
        """The stacks of the other threads that are running a method of this actor."""
        frames = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
        stacks = ["".join(traceback.format_stack(frame)) for frame in frames]
        return "".join(stack for stack in stacks if __file__ in stack)


class ShardActor(_Actor):
    """Its methods import torch, so that processes which only name this class do not load it."""

    def __init__(self) -> None:
        super().__init__()
        # OpenMP's idle threads spin for milliseconds by default. On cores shared with the API and the orchestrator,
        # that takes time from the very thread that they are waiting for.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
        # oneDNN and torch each cache a GEMM's set-up for the last 1,024 shapes, which grows to 600 MiB.
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, "128")

    def prepare(self, config: EngineConfig) -> Place:
        """Do the part of starting that needs no weights and no CUDA context."""
        with quick_imports():
            from engine.shard.prepare import prepare

            self._compiler = prepare(config)
        return self.locate()

    def end_processes(self, places: Sequence[Place]) -> None:
        """Kill those of these processes that are on this node, and wait until they have given back their memory."""
        for place in places:
            if place.node == self._node.id:
                end_process(place.pid, place.started)

    def open_store(self) -> tuple[str, int]:
        """On rank 0: open torch.distributed's store, through which the ranks find each other."""
        from engine.parallel.ranks import open_store

        self._store = open_store(self._node.ip)
        return self._node.ip, self._store.port

    def load(self, config: EngineConfig, rank_info: RankInfo, previous: ShardReport | None) -> LoadedShard:
        """`previous` is this rank's report from before a restart."""
        import torch

        from engine.parallel.ranks import ONE_RANK, Ranks, reach_store
        from engine.shard import Shard
        from engine.shard.device import pick_device
        from engine.updates import LoadedCheckpoint

        if rank_info.shares_gpu:
            # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
            os.environ["NCCL_HOSTID"] = f"{self._node.id}-{rank_info.rank}"
        if rank_info.rank:
            logging.getLogger("engine").setLevel(logging.ERROR)  # rank 0 logs the same warnings
        # Ray sets 1 for an actor with a fraction of a CPU. Any other value is the operator's, and stands.
        if os.environ.get("OMP_NUM_THREADS", "1") == "1":
            cores = min(cpus_of(self._node), psutil.cpu_count(logical=False) or 1)
            threads = max(1, cores // rank_info.shards_on_node)
            torch.set_num_threads(threads if config.device == "cpu" else min(threads, _MAX_THREADS_BESIDE_A_GPU))
        ranks = ONE_RANK
        if rank_info.store is not None:
            ranks = Ranks.join(config, rank_info.rank, reach_store(*rank_info.store), pick_device(config.device))
        self._shard = Shard(config, ranks, previous, self._compiler)
        with contextlib.suppress(ConfigError):  # the first request with a grammar gets this error
            self._shard.masks.compiler.load_tokenizer()  # loading it only then would stall every stream
        self._checkpoint = LoadedCheckpoint(config, self._shard.report.algorithm)
        self._inbox: Inbox[StepPlan] = Inbox(self._node, StepPlan)
        return LoadedShard(self._shard.report, self._inbox.address, self._shard.stage_seconds)

    def fingerprint(self) -> str:
        return self._checkpoint.fingerprint

    def check_update(self, path: str, tokenizer: TokenizerDigest) -> EngineConfig:
        return self._checkpoint.check_update(path, tokenizer)

    def stage_draft(self, name: str, path: str) -> str:
        return self._shard.swapper.stage(name, path)

    def run(self, orchestrator: Address) -> None:
        """Launch plans and send back results. Polls while a step is in flight, as either may be ready first."""
        shard = self._shard
        inbox = self._inbox
        results = Outbox(self._node, orchestrator)
        in_flight: deque = deque()
        settle_heap()
        self._send_draft_news(results)
        while True:
            if in_flight and in_flight[0][0].ready():
                pending, idle_seconds = in_flight.popleft()
                if not shard.ranks.attn_tp_group.rank:  # the first rank answers for its group
                    result = pending.result()
                    result.idle_seconds = idle_seconds
                    results.send(Stepped(shard.ranks.dp_group.rank, result))
            elif not in_flight or inbox.ready():
                since = time.perf_counter()
                if shard.learner is not None and not in_flight and not inbox.wait(_IDLE_AFTER_S):
                    self._learn_while_idle(results)
                plan = inbox.receive()
                idle_seconds = 0.0 if in_flight else time.perf_counter() - since
                in_flight.append((shard.launch(plan), idle_seconds))
                if shard.learner is not None or plan.draft_swap is not None:
                    self._send_draft_news(results)

    def _learn_while_idle(self, orchestrator: Outbox) -> None:
        learner = self._shard.learner
        assert learner is not None
        while not self._inbox.ready() and learner.use_idle_time():
            self._send_draft_news(orchestrator)
        self._shard.swapper.hurry_news()
        self._send_draft_news(orchestrator)

    def _send_draft_news(self, orchestrator: Outbox) -> None:
        if status := self._shard.swapper.take_news():
            orchestrator.send(DraftNews(status))


class OrchestratorActor(_Actor):
    def prepare(self) -> Place:
        _freeze_heap()
        return self.locate()

    def connect(
        self, config: EngineConfig, shards: Sequence[tuple[ShardReport, Address]], supervisor: Address, weights_id: str
    ) -> tuple[ShardReport, Address]:
        scheduler = Scheduler(config, [report for report, _ in shards])
        self._inbox: Inbox[ToOrchestrator] = Inbox(self._node, ToOrchestrator)
        addresses = [address for _, address in shards]
        self._orchestrator = Orchestrator(scheduler, self._node, self._inbox, addresses, supervisor, weights_id)
        return scheduler.report, self._inbox.address

    def run(self) -> None:
        settle_heap()
        self._orchestrator.run()


def settle_heap() -> None:
    """Keep the garbage collector from stalling the loop that follows."""
    _freeze_heap()
    # A round's short-lived objects would set off collections that walk every request's tokens.
    gc.set_threshold(100_000)


def _freeze_heap() -> None:
    """Leave all that exists now out of later collections. A full one would take as long as a hundred rounds."""
    gc.collect()
    gc.freeze()
