"""One rank's share of a round under tensor parallelism, timed on one GPU with the collectives left out.

    python -m benchmarks.rank_share --tp-size N --load-format dummy [the model and draft flags of `outrider serve`]

The tokens mean nothing, since each all-reduce keeps just this rank's part.
"""

import argparse
import random
import statistics
import time
from collections import deque
from itertools import pairwise

from torch import Tensor

from engine import EngineConfig, SamplingParams
from engine.parallel import ProcessGroup, Ranks
from engine.protocol import Request
from engine.scheduler import Scheduler
from engine.shard import Pending, Shard
from raydeploy.launch import add_flags
from raydeploy.settings import pick

BATCH_SIZES = (1, 128)
PROMPT_TOKENS = 512
WARM_UP_ROUNDS = 6
ROUNDS = 54


class Unconnected(ProcessGroup):
    """The first rank of a group whose other ranks do not exist."""

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x.expand(self.size, *x.shape).flatten(0, 1).contiguous()


def load_first_rank(config: EngineConfig) -> Shard:
    group = Unconnected(size=config.tp_size)
    return Shard(config, Ranks(tp_group=group, attn_tp_group=group))


def milliseconds_per_round(shard: Shard, batch: int) -> float:
    scheduler = Scheduler(shard.config, [shard.report])
    params = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
    for number in range(batch):
        scheduler.add(Request(str(number), random.choices(range(shard.report.vocab_size), k=PROMPT_TOKENS), params))
    in_flight = deque[tuple[bool, Pending]]()
    round_ends: list[float] = []
    while len(round_ends) <= WARM_UP_ROUNDS + ROUNDS:
        while plans := scheduler.plan():
            in_flight.append((plans[0].prefills, shard.launch(plans[0])))
        prefills, pending = in_flight.popleft()
        scheduler.commit([pending.result()])
        if not prefills:
            round_ends.append(time.perf_counter())
    if scheduler.stats().running < batch:
        raise SystemExit(f"a batch of {batch} does not fit; raise --max-total-tokens or --max-running-requests")
    return 1000 * statistics.median(end - start for start, end in pairwise(round_ends[WARM_UP_ROUNDS:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_flags(parser, EngineConfig, "model and engine")
    shard = load_first_rank(pick(EngineConfig, vars(parser.parse_args())))
    for batch in BATCH_SIZES:
        print(f"batch {batch}: {milliseconds_per_round(shard, batch):.2f} ms per round", flush=True)


if __name__ == "__main__":
    main()
