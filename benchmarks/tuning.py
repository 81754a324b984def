"""Self-tuning against each fixed draft length and against no draft, in tokens per second.

    python -m benchmarks.tuning [--prompts FILE ...] [the model and draft flags of `outrider serve`]

Give files of code and of prose prompts, which are shuffled together. Every setting answers the same prompts in the same
order, greedy, keeping a number of requests running, until it has as many tokens as the tuned engine made in the time
given. Further passes, each in another order, compare the tuned engine with the two fastest fixed settings. One tuner
serves all the loads in turn. If the flags give a tree, an engine that tunes chains alone is compared with the fixed
chains too. Each setting is an engine of its own, so set --max-total-tokens.
"""

import argparse
import gc
import itertools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from engine import LLM, EngineConfig, SamplingParams
from engine.config import Settings, setting
from engine.preflight import preflight
from engine.protocol import Request
from engine.text import read_prompts
from raydeploy.launch import add_flags
from raydeploy.settings import pick

_CHAIN = {"speculative_num_draft_tokens": None, "speculative_eagle_topk": 1}
_TUNED_CHAINS = "tuned chains"
_TREE = "tree"
_NUM_FINALISTS = 2


@dataclass(frozen=True, kw_only=True)
class TuningConfig(Settings):
    prompts: tuple[str, ...] = setting((), "Files of user messages. Default: 512 random tokens each.")
    concurrency: tuple[int, ...] = setting((1, 8, 64, 256), "Requests running at once.")
    draft_lengths: tuple[int, ...] = setting((1, 2, 3, 5, 7), "Fixed chains to try, besides the draft's own size.")
    seconds: float = setting(1.0, "Length of each tuned run.")
    passes: int = setting(3, "Runs to average at each load.", minimum=1)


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


def load_tuned(config: EngineConfig) -> dict[str, LLM]:
    """Each times its rounds as it starts, so the device must be quiet."""
    tuned = {"tuned": LLM(config)}
    if tuned["tuned"].shard.report.tree_length:
        tuned[_TUNED_CHAINS] = LLM(config, **_CHAIN)
    return tuned


def load_fixed(config: EngineConfig, bench: TuningConfig) -> dict[str, LLM]:
    no_draft = {"speculative_algorithm": "none", "speculative_draft_model_path": None, "speculative_num_steps": None}
    fixed = {"none": LLM(config, **_CHAIN, **no_draft)}
    whole = LLM(config, **_CHAIN, speculative_adaptive=False)
    longest = whole.shard.report.draft_length
    for length in sorted(length for length in bench.draft_lengths if length < longest):
        fixed[f"chain of {length}"] = LLM(config, **_CHAIN, speculative_num_steps=length, speculative_adaptive=False)
    fixed[f"chain of {longest}"] = whole
    if config.speculative_eagle_topk > 1:
        fixed[_TREE] = LLM(config, speculative_adaptive=False)
    return fixed


def compare(tuned: dict[str, LLM], fixed: dict[str, LLM], bench: TuningConfig) -> None:
    rng = random.Random(0)
    first = tuned["tuned"]
    messages = [message for file in bench.prompts for message in read_prompts(file)]
    prompts = [first.tokenizer.encode_chat([{"role": "user", "content": message}]) for message in messages]
    vocabulary = range(first.shard.report.vocab_size)
    prompts = prompts or [rng.choices(vocabulary, k=512) for _ in range(max(bench.concurrency))]
    params = SamplingParams(temperature=0, max_tokens=256, ignore_eos=not bench.prompts)
    # As in a server. Otherwise a full collection, which takes a hundred rounds, would fall into some runs.
    gc.freeze()
    gc.set_threshold(100_000)

    def run_pass(engines: dict[str, LLM], running: int) -> dict[str, float]:
        """Each engine's tokens a second. The first one sets how many tokens all make."""
        rng.shuffle(prompts)
        rates: dict[str, float] = {}
        wanted = 0
        for name, llm in engines.items():
            is_done = _until_tokens(wanted) if wanted else lambda _, seconds: seconds >= bench.seconds
            tokens, seconds = run(llm, prompts, params, running, is_done)
            wanted = wanted or tokens
            rates[name] = tokens / seconds
        print(f"{running} running: " + ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items()), flush=True)
        return rates

    for running in bench.concurrency:
        passes = [run_pass(tuned | fixed, running)]
        fastest = sorted(fixed, key=passes[0].__getitem__)[-_NUM_FINALISTS:]
        finalists = tuned | {name: fixed[name] for name in fastest}
        passes += [run_pass(finalists, running) for _ in range(bench.passes - 1)]
        means = {name: statistics.mean(rates[name] for rates in passes) for name in finalists}
        for name in tuned:
            rivals = [each for each in fastest if (name, each) != (_TUNED_CHAINS, _TREE)]
            best = max(rivals, key=means.__getitem__)
            print(f"  {name}: {means[name]:.0f} tokens/s, {means[name] / means[best]:.3f} of {best}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_flags(parser, EngineConfig, "model and engine")
    add_flags(parser, TuningConfig, "benchmark")
    given = vars(parser.parse_args())
    bench = pick(TuningConfig, given)
    config = pick(EngineConfig, given)
    draft = preflight(config).draft
    if draft is None:
        parser.error("the model has no draft to tune; give one")
    # Left open, the default model's draft would change with each setting's length.
    config = replace(config, speculative_algorithm=draft.algorithm)
    compare(load_tuned(config), load_fixed(config, bench), bench)


if __name__ == "__main__":
    main()
