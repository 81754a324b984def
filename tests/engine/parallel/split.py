"""An engine whose ranks are real processes, joined by gloo or NCCL, without Ray. On a GPU they share the card."""

import itertools
import multiprocessing
import os
import sys
import traceback
from collections import deque

import torch

from engine import LLM, EngineConfig
from engine.parallel.ranks import Ranks, open_store, reach_store
from engine.scheduler import Scheduler
from engine.shard import Shard
from engine.shard.device import pick_device
from tests.engine.support import PINNED

PATIENCE_S = 300
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([__name__, "transformers.models.auto.modeling_auto"])


class RankError(Exception):
    pass


def _serve(pipe, config, rank, port, prepare):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NCCL_HOSTID=f"rank-{rank}")
    torch.set_num_threads(1)
    try:
        shard = Shard(config, Ranks.join(config, rank, reach_store("127.0.0.1", port), pick_device(config.device)))
        with torch.inference_mode():
            for each in prepare:
                each(shard)
        pipe.send(shard.report)
        if shard.device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        while True:
            pending = shard.launch(pipe.recv())
            while not pending.ready():
                pass
            pipe.send(pending.result())
    except Exception:
        pipe.send(RankError(traceback.format_exc()))


class SplitLLM(LLM):
    """Each of `prepare` is called with the loaded shard, in its process. `steps` holds the plans of every step."""

    def __init__(self, model, draft=None, prepare=(), **fields):
        self.config = EngineConfig(
            model=str(model), speculative_draft_model_path=draft and str(draft), **PINNED | fields
        )
        self._store = open_store("127.0.0.1")
        self._ids = itertools.count()
        self._pending = deque()
        self.steps = []
        self._chat_template_source = None
        self.pipes = []
        self._processes = []
        for rank in range(self.config.tp_size):
            ours, theirs = _forks.Pipe()
            self.pipes.append(ours)
            arguments = theirs, self.config, rank, self._store.port, prepare
            self._processes.append(_forks.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
        try:
            self.scheduler = Scheduler(self.config, self.receive())
        except BaseException:
            self.__exit__()
            raise
        self.shard = self.scheduler  # for its report

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self._processes:
            process.kill()
            process.join()

    def receive(self):
        answers = {}
        while silent := [pipe for pipe in self.pipes if pipe not in answers]:
            ready = multiprocessing.connection.wait(silent, PATIENCE_S)
            assert ready, "the ranks hang"
            for pipe in ready:
                if isinstance(answer := answers.setdefault(pipe, pipe.recv()), RankError):
                    answer.rank = self.pipes.index(pipe)
                    raise answer
        return [answers[pipe] for pipe in self.pipes]

    def step(self):
        size = self.config.group_size
        while plans := self.scheduler.plan():
            self.steps.append(plans)
            for rank, pipe in enumerate(self.pipes):
                pipe.send(plans[rank // size])
            self._pending.append(self.receive())
        if self._pending:
            results = self._pending.popleft()
            for rank, result in enumerate(results):
                assert result.tokens == results[rank - rank % size].tokens, "a group's ranks hold different tokens"
            self.scheduler.commit(results[::size])
        return self.scheduler.take_outputs()
