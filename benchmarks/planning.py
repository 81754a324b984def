"""The orchestrator's own time per round: reading results, planning, and sending plans and tokens.

    python -m benchmarks.planning

Eight groups verify 3 drafts for each request, and accept a random number of them. No model runs,
but the sockets are real.
"""

import random
import statistics
import time
from collections import deque
from typing import Any

import msgspec

from engine import EngineConfig, SamplingParams
from engine.protocol import Request, ShardReport, StepPlan, StepResult
from engine.scheduler import Scheduler
from raydeploy.cluster.actors import settle_heap
from raydeploy.cluster.messages import Stepped, Submit, ToOrchestrator
from raydeploy.cluster.orchestrator import Orchestrator
from raydeploy.cluster.sockets import Inbox, Node, encode

GROUPS = 8
DRAFT_LENGTH = 3
ROUNDS = 200
RUNS = 5
NODE = Node("benchmark", "127.0.0.1")


def milliseconds_per_round(running: int) -> float:
    config = EngineConfig(tp_size=GROUPS, attn_dp_size=GROUPS, max_running_requests=running)
    rng = random.Random(0)
    model = {"device": "none", "dtype": "none", "vocab_size": 50000, "eos_token_ids": (0,), "context_length": 4096}
    draft = {
        "algorithm": "eagle3",
        "draft_lengths": (DRAFT_LENGTH,),
        "max_round_rows": 1 + DRAFT_LENGTH,
        "aux_layers": (),
        "kv_lookahead": 1,
    }
    sizes = {"pages": 16 * running, "chunk_size": 1 << 20, "decode_buckets": (running // GROUPS,)}
    report = ShardReport(**model, **draft, **sizes, prefill_buckets=())
    shards = [Inbox[StepPlan](NODE, StepPlan) for _ in range(GROUPS)]
    own_inbox = Inbox[Any](NODE, ToOrchestrator)
    client_inbox = Inbox[Any](NODE, msgspec.Raw)
    addresses = [shard.address for shard in shards]
    orchestrator = Orchestrator(Scheduler(config, [report]), NODE, own_inbox, addresses, client_inbox.address)
    settle_heap()
    for number in range(running):
        request = Request(str(number), rng.choices(range(1, 50000), k=512), SamplingParams())
        orchestrator.handle(Submit(request, client_inbox.address))
    orchestrator.advance()

    decode = msgspec.msgpack.Decoder(ToOrchestrator).decode
    seconds = deque[float](maxlen=ROUNDS)
    for _ in range(10 + ROUNDS):
        arrivals = []
        for group, plan in enumerate(shard.receive() for shard in shards):
            tokens = [
                rng.choices(range(1, 50000), k=rng.randint(1, 1 + plan.draft_length)) for _ in plan.slots + plan.chunks
            ]
            arrivals.append(encode(Stepped(group, StepResult(plan.step, tokens, [1] * plan.draft_length))))
        while client_inbox.ready():
            client_inbox.receive()
        start = time.thread_time()
        for arrival in arrivals:
            orchestrator.handle(decode(arrival))
            orchestrator.advance()
        seconds.append(time.thread_time() - start)
    for inbox in (*shards, own_inbox, client_inbox):
        inbox.close()
    return 1000 * statistics.mean(seconds)


if __name__ == "__main__":
    sizes = (64, 128, 320, 640)
    runs = [[milliseconds_per_round(GROUPS * size) for size in sizes] for _ in range(RUNS)]
    for size, times in zip(sizes, zip(*runs, strict=True), strict=True):
        best = min(times)
        median = statistics.median(times)
        print(f"{GROUPS} groups of {size}: {median:.2f} ms per round in the median run, {best:.2f} in the best")
