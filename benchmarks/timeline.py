"""Where a round's time goes on the GPU, how long the device is idle, and the peak of its memory.

    python -m benchmarks.timeline [--batch-sizes N ...] [the model and draft flags of `outrider serve`]

Kernels overlap under dependent launch, so each is charged only for the time after the previous one has ended.
"""

import argparse
import random
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from engine import LLM, EngineConfig, SamplingParams
from engine.config import Settings, setting
from engine.protocol import Request
from raydeploy.launch import add_flags
from raydeploy.settings import pick


@dataclass(frozen=True, kw_only=True)
class TimelineConfig(Settings):
    batch_sizes: tuple[int, ...] = setting((1, 8, 32, 128), "Requests decoding together.")
    prompt_tokens: int = setting(512, "Length of each random prompt.")
    rounds: int = setting(10, "Rounds to trace.")
    kernels: int = setting(12, "Kernels to list.")


def trace(llm: LLM, batch: int, bench: TimelineConfig) -> list[tuple[float, float, str]]:
    """The end time, start time and name of each operation on the device during some rounds. Times are in µs."""
    params = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
    vocab_size = llm.shard.report.vocab_size
    waiting = set(map(str, range(batch)))
    for name in waiting:
        llm.scheduler.add(Request(name, random.Random(name).choices(range(vocab_size), k=bench.prompt_tokens), params))
    while waiting:
        waiting -= {output.id for output in llm.step()}
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(bench.rounds + 3):
            llm.step()
        torch.cuda.synchronize()
    for number in range(batch):
        llm.scheduler.abort(str(number))
    while not llm.scheduler.idle:
        llm.step()
    events = (event for event in profiler.events() if event.device_type == DeviceType.CUDA)
    spans = sorted((event.time_range.end, event.time_range.start, event.name) for event in events)
    # Starting the profiler drains the device, so the first rounds are left out. Each round runs `_accept` once.
    round_ends = [index for index, (_, _, name) in enumerate(spans) if name.startswith("_accept")]
    return spans[round_ends[-1 - bench.rounds] : round_ends[-1] + 1]


def report(llm: LLM, batch: int, bench: TimelineConfig) -> None:
    spans = trace(llm, batch, bench)
    charged = Counter[str]()
    idle = 0.0
    for (previous_end, _, _), (end, start, name) in pairwise(spans):
        idle += max(start - previous_end, 0)
        charged[name] += round(1000 * (end - max(start, previous_end)))
    total_time = spans[-1][0] - spans[0][0]
    print(f"batch {batch}: {total_time / bench.rounds / 1000:.3f} ms per round, idle for {idle / total_time:.1%}")
    for name, nanoseconds in charged.most_common(bench.kernels):
        print(f"  {nanoseconds / bench.rounds / 1e6:7.3f} ms  {name[:70]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_flags(parser, EngineConfig, "model and engine")
    add_flags(parser, TimelineConfig, "benchmark")
    given = vars(parser.parse_args())
    llm = LLM(pick(EngineConfig, given))
    bench = pick(TimelineConfig, given)
    for batch in bench.batch_sizes:
        report(llm, batch, bench)
    free, total = torch.cuda.mem_get_info()
    peak = total - free + torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    print(f"peak memory: {peak / total:.3f} of the card, against {llm.config.mem_fraction_static}")


if __name__ == "__main__":
    main()
