"""The adaptive draft length against each fixed length and against no draft, in tokens per second.

    python -m benchmarks.tuning [--prompts FILE ...] [the model and draft flags of `outrider serve`]

Every setting answers the same prompts in the same order, greedy, keeping a number of requests running. One tuner
serves all the loads in turn. The last load is light again, to show whether the draft length recovers.
"""

import argparse
import itertools
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from engine import LLM, EngineConfig, SamplingParams
from engine.config import Settings, setting
from engine.protocol import Request
from engine.scheduler import Scheduler
from engine.text import read_prompts
from raydeploy.launch import add_flags
from raydeploy.settings import pick


@dataclass(frozen=True, kw_only=True)
class TuningConfig(Settings):
    prompts: tuple[str, ...] = setting((), "Files of user messages. Default: 512 random tokens each.")
    concurrency: tuple[int, ...] = setting((1, 8, 32, 128, 1), "Requests running at once.")
    draft_lengths: tuple[int, ...] = setting((), "Fixed draft lengths to try. Default: all of the tuner's.")
    seconds: float = setting(1.0, "Length of each run.")


def tokens_per_second(llm: LLM, prompts: Sequence[list[int]], running: int, bench: TuningConfig) -> float:
    """The clock starts once every request has produced a token."""
    params = SamplingParams(temperature=0, max_tokens=256 if bench.prompts else None, ignore_eos=not bench.prompts)
    requests = (Request(str(number), prompt, params) for number, prompt in enumerate(itertools.cycle(prompts)))
    for request in itertools.islice(requests, running):
        llm.scheduler.add(request)
    started: set[str] = set()
    tokens = 0
    added = running
    start = 0.0
    while not start or (elapsed := time.perf_counter() - start) < bench.seconds:
        for output in llm.step():
            started.add(output.id)
            tokens += len(output.tokens)
            if output.finish_reason:
                llm.scheduler.add(next(requests))
                added += 1
        if not start and len(started) >= running:
            tokens = 0
            start = time.perf_counter()
    for number in range(added):
        llm.scheduler.abort(str(number))
    while not llm.scheduler.idle:
        llm.step()
    return tokens / elapsed


def load(config: EngineConfig) -> tuple[LLM, LLM]:
    sizes = {"speculative_num_steps": None, "speculative_num_draft_tokens": None, "speculative_eagle_topk": 1}
    return LLM(config), LLM(config, speculative_algorithm="none", speculative_draft_model_path=None, **sizes)


def compare(drafted: LLM, plain: LLM, bench: TuningConfig) -> None:
    report = drafted.shard.report
    rng = random.Random(0)
    messages = [message for file in bench.prompts for message in read_prompts(file)]
    prompts = [plain.tokenizer.encode_chat([{"role": "user", "content": message}]) for message in messages]
    rng.shuffle(prompts)
    prompts = prompts or [rng.choices(range(report.vocab_size), k=512) for _ in range(max(bench.concurrency))]
    tuner = drafted.scheduler.tuner  # each run gets a fresh scheduler, so that none finds its prompts cached
    settings = {"none": (plain, plain.shard.report)}
    settings |= {
        f"draft length {n}": (drafted, replace(report, draft_lengths=(n,)))
        for n in bench.draft_lengths or report.draft_lengths
    }
    for running in bench.concurrency:
        rates = {}
        for name, (llm, pinned) in (settings | {"tuned": (drafted, report)}).items():
            llm.scheduler = Scheduler(llm.config, [pinned])
            if name == "tuned":
                llm.scheduler.tuner = tuner
            rates[name] = tokens_per_second(llm, prompts, running, bench)
        share = rates["tuned"] / max(rates[name] for name in settings)
        figures = ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items())
        print(f"{running} running: {figures}; {share:.3f} of the best fixed", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_flags(parser, EngineConfig, "model and engine")
    add_flags(parser, TuningConfig, "benchmark")
    given = vars(parser.parse_args())
    compare(*load(pick(EngineConfig, given)), pick(TuningConfig, given))


if __name__ == "__main__":
    main()
