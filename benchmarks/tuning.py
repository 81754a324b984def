"""Self-tuning against each fixed draft length and against no draft, in tokens per second.

    python -m benchmarks.tuning [--prompts FILE ...] [the model and draft flags of `outrider serve`]

Give files of code and of prose prompts, which are shuffled together. Every setting answers the same prompts in the same
order, greedy, keeping a number of requests running, until it has as many tokens as the tuned engine made in the time
given. One tuner serves all the loads in turn. Each setting is an engine of its own, so set --max-total-tokens.
"""

import argparse
import gc
import itertools
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from engine import LLM, EngineConfig, SamplingParams
from engine.config import Settings, setting
from engine.protocol import Request
from engine.text import read_prompts
from raydeploy.launch import add_flags
from raydeploy.settings import pick


@dataclass(frozen=True, kw_only=True)
class TuningConfig(Settings):
    prompts: tuple[str, ...] = setting((), "Files of user messages. Default: 512 random tokens each.")
    concurrency: tuple[int, ...] = setting((1, 8, 64, 256), "Requests running at once.")
    draft_lengths: tuple[int, ...] = setting((1, 2, 3, 5, 7), "Fixed chains to try, besides the draft's own size.")
    seconds: float = setting(1.0, "Length of each tuned run.")


def run(
    llm: LLM, prompts: Sequence[list[int]], params: SamplingParams, running: int, is_done: Callable[[int, float], bool]
) -> tuple[int, float]:
    """Tokens and seconds, from when every request has produced a token until `is_done` says so of them."""
    llm.scheduler.flush_cache()
    # The prompts come round again, and must not be found in the cache then.
    requests = (Request(str(n), prompt, params, cache_salt=str(n)) for n, prompt in enumerate(itertools.cycle(prompts)))
    for request in itertools.islice(requests, running):
        llm.scheduler.add(request)
    started: set[str] = set()
    tokens = 0
    added = running
    start = 0.0
    while not start or not is_done(tokens, elapsed := time.perf_counter() - start):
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
    return tokens, elapsed


def _until_tokens(wanted: int) -> Callable[[int, float], bool]:
    return lambda tokens, _: tokens >= wanted


def load(config: EngineConfig, bench: TuningConfig) -> tuple[LLM, dict[str, LLM]]:
    """The tuned engine, and the fixed ones by name."""
    tuned = LLM(config)
    report = tuned.shard.report
    chain = {"speculative_num_draft_tokens": None, "speculative_eagle_topk": 1}
    no_draft = {"speculative_algorithm": "none", "speculative_draft_model_path": None, "speculative_num_steps": None}
    fixed = {"none": LLM(config, **chain, **no_draft)}
    longest = report.mixed_draft_length
    for length in sorted({min(length, longest) for length in (*bench.draft_lengths, longest)}):
        fixed[f"chain of {length}"] = LLM(config, **chain, speculative_num_steps=length, speculative_adaptive=False)
    if report.tree_length:
        fixed[f"tree of {report.tree_length}"] = LLM(config, speculative_adaptive=False)
    return tuned, fixed


def compare(tuned: LLM, fixed: dict[str, LLM], bench: TuningConfig) -> None:
    rng = random.Random(0)
    messages = [message for file in bench.prompts for message in read_prompts(file)]
    prompts = [tuned.tokenizer.encode_chat([{"role": "user", "content": message}]) for message in messages]
    rng.shuffle(prompts)
    vocabulary = range(tuned.shard.report.vocab_size)
    prompts = prompts or [rng.choices(vocabulary, k=512) for _ in range(max(bench.concurrency))]
    params = SamplingParams(temperature=0, max_tokens=256, ignore_eos=not bench.prompts)
    meter = tuned.scheduler.meter
    # As in a server. Otherwise a full collection, which takes a hundred rounds, would fall into some runs.
    gc.freeze()
    gc.set_threshold(100_000)
    for running in bench.concurrency:
        rounds_before = dict(meter.rounds)
        lengths_before = list(meter.lengths)
        wanted, seconds = run(tuned, prompts, params, running, lambda _, seconds: seconds >= bench.seconds)
        tuned_rate = wanted / seconds
        rates = {}
        for name, llm in fixed.items():
            tokens, seconds = run(llm, prompts, params, running, _until_tokens(wanted))
            rates[name] = tokens / seconds
        figures = ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items())
        share = tuned_rate / max(rates.values())
        print(f"{running} running: {figures}; tuned {tuned_rate:.0f}, which is {share:.3f} of the best fixed")
        proposed = {length: count - rounds_before[length] for length, count in meter.rounds.items()}
        verified = [count - before for count, before in zip(meter.lengths, lengths_before, strict=True)]
        print(f"  steps by drafts proposed: {proposed}; requests by drafts verified, from 0: {verified}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_flags(parser, EngineConfig, "model and engine")
    add_flags(parser, TuningConfig, "benchmark")
    given = vars(parser.parse_args())
    bench = pick(TuningConfig, given)
    compare(*load(pick(EngineConfig, given), bench), bench)


if __name__ == "__main__":
    main()
