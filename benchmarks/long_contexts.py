"""Long contexts in one process: a short request's wait during a long prefill, and rounds with and without sharing.

python -m benchmarks.long_contexts --load-format dummy [the model flags of `outrider serve`]
"""

import argparse
import random
import statistics
import time
import uuid
from unittest.mock import patch

from engine import LLM, EngineConfig, SamplingParams
from engine.protocol import Request
from engine.scheduler.sharing import SharedPrefixes
from raydeploy.launch import add_flags
from raydeploy.settings import pick

LONG_TOKENS = 32_000
SHORT_TOKENS = 128
SHARERS = 32
PREFIX_TOKENS = 8192
OWN_TOKENS = 256
WARM_UP_ROUNDS = 4
ROUNDS = 20


def random_tokens(llm: LLM, count: int) -> list[int]:
    return random.choices(range(llm.shard.report.vocab_size), k=count)


def submit(llm: LLM, prompt: list[int], max_tokens: int | None = None) -> str:
    request = Request(uuid.uuid4().hex, prompt, SamplingParams(max_tokens=max_tokens, ignore_eos=True))
    llm.scheduler.add(request)
    return request.id


def time_rounds_and_abort(llm: LLM, request_ids: list[str]) -> float:
    """Milliseconds per round, for requests that are past their prefills."""
    for _ in range(WARM_UP_ROUNDS):
        llm.step()
    start = time.perf_counter()
    for _ in range(ROUNDS):
        llm.step()
    milliseconds = 1000 * (time.perf_counter() - start) / ROUNDS
    if llm.scheduler.stats().running != len(request_ids):
        raise SystemExit("the requests do not fit; raise --max-total-tokens or --max-running-requests")
    for request_id in request_ids:
        llm.scheduler.abort(request_id)
    while not llm.scheduler.idle:
        llm.step()
    return milliseconds


def report_long_prompt(llm: LLM) -> None:
    """A short request arrives just after each step is planned, which is the worst moment."""
    long_id = submit(llm, random_tokens(llm, LONG_TOKENS))
    arrivals = {long_id: time.perf_counter()}
    waits: dict[str, float] = {}
    step_start = arrivals[long_id]
    while len(waits) < len(arrivals):
        outputs = llm.step()
        now = time.perf_counter()
        for output in outputs:
            waits.setdefault(output.id, 1000 * (now - arrivals[output.id]))
        # The next call plans the first step that can hold a request that arrived during this one.
        if long_id not in waits:
            arrivals[submit(llm, random_tokens(llm, SHORT_TOKENS), max_tokens=1)] = step_start
        step_start = now
    print(f"{LONG_TOKENS} tokens: first token after {waits.pop(long_id):.0f} ms")
    if waits:
        median = statistics.median(waits.values())
        print(f"{len(waits)} short requests meanwhile: median {median:.0f} ms, longest {max(waits.values()):.0f} ms")
    print(f"then {time_rounds_and_abort(llm, [long_id]):.2f} ms per round", flush=True)


def time_sharers(llm: LLM, prompts: list[list[int]]) -> float:
    request_ids = [submit(llm, prompt) for prompt in prompts]
    prefilling = set(request_ids)
    while prefilling:
        prefilling -= {output.id for output in llm.step()}
    return time_rounds_and_abort(llm, request_ids)


def report_shared_prefix(llm: LLM) -> None:
    prefix = random_tokens(llm, PREFIX_TOKENS)
    prompts = [prefix + random_tokens(llm, OWN_TOKENS) for _ in range(SHARERS)]
    once = time_sharers(llm, prompts)
    with patch.object(SharedPrefixes, "add"):  # the scheduler then finds no groups
        by_each = time_sharers(llm, prompts)
    print(f"{SHARERS} requests that share {PREFIX_TOKENS} tokens: {once:.2f} ms per round")
    print(f"with each reading those for itself: {by_each:.2f} ms per round", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_flags(parser, EngineConfig, "model and engine")
    llm = LLM(pick(EngineConfig, vars(parser.parse_args())))
    for title in ("Warm-up", "Measured"):
        print(title)
        report_long_prompt(llm)
        report_shared_prefix(llm)


if __name__ == "__main__":
    main()
