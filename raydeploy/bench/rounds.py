"""`outrider bench rounds`: the time of a decode round at each batch size, on random prompts."""

import asyncio
import math
import random
import statistics
import sys
import time
import uuid
from dataclasses import asdict
from typing import Any, NamedTuple

import msgspec

from engine.config import EngineConfig
from engine.errors import ConfigError
from engine.preflight import preflight
from engine.protocol import Request, ShardReport
from engine.sampling_params import SamplingParams
from raydeploy.bench.results import table, write_json
from raydeploy.bench.settings import RoundsConfig
from raydeploy.local_engine import Engine, run_with_engine

ROUNDS = 60
WARM_UP_ROUNDS = 6
REPEATS = 3
_PAUSE_S = 0.3
"""Lets the steps that were in flight at an abort finish, so that their time is not added to the next prefill."""

_COLUMNS = {
    "batch": ("batch", "d"),
    "round_ms": ("ms/round", ".3f"),
    "tokens_per_round": ("tokens/round", ".2f"),
    "all_prefilled_ms": ("all prefilled, ms", ".1f"),
}


class _Round(NamedTuple):
    arrived: float
    tokens: int
    """Over the whole batch."""


def bench_rounds(config: EngineConfig, bench: RoundsConfig) -> None:
    _check_batches_fit(bench, config.max_running_requests)
    preflight(config)  # downloads the model, which must not count as start-up time
    started = time.perf_counter()
    run_with_engine(config, lambda engine: _measure(engine, config, bench, started), bench.in_process)


def _check_batches_fit(bench: RoundsConfig, max_running_requests: int) -> None:
    largest = max(bench.batch_sizes)
    if largest > max_running_requests:
        raise ConfigError(f"a batch of {largest} needs --max-running-requests {largest} or more")


async def _measure(engine: Engine, config: EngineConfig, bench: RoundsConfig, started: float) -> None:
    startup_s = time.perf_counter() - started
    report = engine.report
    _check_batches_fit(bench, report.max_running_requests or config.max_running_requests)  # it may have chosen fewer
    draft = "no draft" if report.algorithm == "none" else f"{report.algorithm} with draft length {report.draft_length}"
    print(f"{config.model}: {report.device}, {report.dtype}, {draft}; started in {startup_s:.1f} s", flush=True)
    rows: list[dict[str, Any]] = []
    try:
        for batch in bench.batch_sizes:
            print(f"Timing batch {batch}", file=sys.stderr, flush=True)
            runs = [await _time_batch(engine, config, bench, batch) for _ in range(REPEATS)]
            medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
            rows.append({"batch": batch} | medians)
    finally:
        # If a large batch does not fit, still report the smaller ones.
        if rows:
            print(table(rows, _COLUMNS), flush=True)
            results = {
                "settings": config.as_json() | asdict(bench),
                "engine": msgspec.to_builtins(report),
                "startup_s": startup_s,
                "rows": rows,
            }
            write_json(bench.json, results)


async def _time_batch(engine: Engine, config: EngineConfig, bench: RoundsConfig, batch: int) -> dict[str, float]:
    """One run's figures, by their keys in `_COLUMNS`."""
    cache_tokens = config.groups * engine.report.pages * config.page_size
    if batch * (bench.prompt_tokens + ROUNDS) > cache_tokens:
        raise ConfigError(
            f"a batch of {batch} with --prompt-tokens {bench.prompt_tokens} does not fit "
            f"the KV cache of {cache_tokens} tokens"
        )
    window_tokens = config.groups * engine.report.window_pages * config.page_size
    if batch * min(bench.prompt_tokens + ROUNDS, engine.report.window) > window_tokens:
        raise ConfigError(
            f"a batch of {batch} does not fit the windowed layers' KV cache of {window_tokens} tokens; "
            "raise --swa-full-tokens-ratio"
        )
    requests = _random_requests(engine.report, bench, batch)
    awaiting_first_token = {request.id for request in requests}
    rounds: list[_Round] = []
    started = time.perf_counter()
    all_prefilled = started
    engine.submit(requests)
    while len(rounds) < ROUNDS:
        now, outputs = await engine.next_round()
        if ended := next((output for output in outputs if output.finish_reason), None):
            raise ConfigError(
                ended.error
                or f"a batch of {batch} ended before it had decoded together for {ROUNDS} rounds; "
                "lower --prompt-tokens, or raise --context-length or --max-total-tokens"
            )
        if awaiting_first_token:
            awaiting_first_token.difference_update(output.id for output in outputs)
            all_prefilled = now
        elif len(outputs) == batch:
            rounds.append(_Round(now, sum(len(output.tokens) for output in outputs)))
        elif outputs:
            rounds.clear()  # A request was preempted, so start counting again.
    await engine.clear()
    await asyncio.sleep(_PAUSE_S)

    timed = rounds[WARM_UP_ROUNDS:]
    seconds = timed[-1].arrived - rounds[WARM_UP_ROUNDS - 1].arrived
    return {
        "round_ms": seconds / len(timed) * 1e3,
        "tokens_per_round": sum(each.tokens for each in timed) / len(timed) / batch,
        "all_prefilled_ms": (all_prefilled - started) * 1e3,
    }


def _random_requests(report: ShardReport, bench: RoundsConfig, batch: int) -> list[Request]:
    # The first requests decode while the last are still prefilled, and must not finish before the timing does.
    chunks_per_prompt = math.ceil(bench.prompt_tokens / report.chunk_size) if report.chunk_size > 0 else 1
    steps = batch * chunks_per_prompt + ROUNDS
    params = SamplingParams(
        max_tokens=2 * steps * (1 + report.draft_length),
        temperature=bench.temperature,
        top_p=bench.top_p,
        ignore_eos=True,
    )
    vocabulary = range(report.vocab_size)
    return [Request(uuid.uuid4().hex, random.choices(vocabulary, k=bench.prompt_tokens), params) for _ in range(batch)]
