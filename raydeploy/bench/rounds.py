"""`outrider bench rounds`: what a decode round costs, by batch size, on random prompts."""

import asyncio
import math
import random
import statistics
import sys
import time
import uuid
from dataclasses import asdict, replace
from typing import Any

import msgspec

from engine.config import EngineConfig
from engine.errors import ConfigError
from engine.preflight import preflight
from engine.protocol import Request
from engine.sampling_params import SamplingParams
from raydeploy.bench.engines import Engine, InProcess, OnRay
from raydeploy.bench.results import table, write_json
from raydeploy.bench.settings import RoundsConfig
from raydeploy.embedded import count_gpus, embedded_ray, interrupt_on_signals
from raydeploy.foreground import absolute_folders
from raydeploy.settings import ServeConfig, settle

ROUNDS = 60
SKIPPED_ROUNDS = 5
REPEATS = 3
_PAUSE_S = 0.3
"""Lets the steps that were in flight at an abort drain, so that they are not charged to the next prefill."""

_COLUMNS = {
    "batch": ("batch", "d"),
    "round_ms": ("ms a round", ".3f"),
    "tokens_per_round": ("tokens a round", ".2f"),
    "all_prefilled_ms": ("all prefilled, ms", ".1f"),
}


def bench_rounds(config: EngineConfig, bench: RoundsConfig) -> None:
    if (largest := max(bench.batch_sizes)) > config.max_running_requests:
        raise ConfigError(f"a batch of {largest} needs --max-running-requests {largest} or more")
    if config.engines > 1:
        raise ConfigError("bench rounds times one engine; drop --dp-size, or add --enable-dp-attention")
    config = absolute_folders(config)
    preflight(config)
    started = time.perf_counter()
    if bench.in_process:
        asyncio.run(_measure(InProcess(config), config, bench, started))
        return
    gpus = 0 if config.device == "cpu" else count_gpus()
    if config.device == "cuda" and not gpus:
        raise ConfigError("torch finds no GPU on this machine; use --device cpu")
    interrupt_on_signals()
    with embedded_ray(gpus):
        asyncio.run(_measure_on_ray(replace(config, device="cuda" if gpus else "cpu"), bench, started))


async def _measure_on_ray(config: EngineConfig, bench: RoundsConfig, started: float) -> None:
    from raydeploy.cluster.placement import find_shortage

    if (shortage := find_shortage(*settle(config, ServeConfig()))) is not None:
        raise ConfigError(shortage)
    engine = OnRay(config)
    try:
        await engine.start()
        await _measure(engine, config, bench, started)
    finally:
        engine.close()


async def _measure(engine: Engine, config: EngineConfig, bench: RoundsConfig, started: float) -> None:
    startup_s, report = time.perf_counter() - started, engine.report
    draft = "no draft" if report.algorithm == "none" else f"{report.algorithm} at depth {report.draft_length}"
    print(f"{config.model}: {report.device}, {report.dtype}, {draft}; started in {startup_s:.1f} s", flush=True)
    rows: list[dict[str, Any]] = []
    try:
        for batch in bench.batch_sizes:
            print(f"Timing batch {batch}", file=sys.stderr, flush=True)
            runs = [await _time_batch(engine, config, bench, batch) for _ in range(REPEATS)]
            rows.append(dict(zip(_COLUMNS, [batch, *map(statistics.median, zip(*runs, strict=True))], strict=True)))
    finally:
        # A batch that does not fit leaves the smaller ones standing.
        if rows:
            print(table(rows, _COLUMNS), flush=True)
            settings = asdict(config) | asdict(bench)
            engine_report = msgspec.to_builtins(report)
            write_json(
                bench.json, {"settings": settings, "engine": engine_report, "startup_s": startup_s, "rows": rows}
            )


async def _time_batch(engine: Engine, config: EngineConfig, bench: RoundsConfig, batch: int) -> tuple[float, ...]:
    """Milliseconds a round, tokens a round for one request, and milliseconds until every request had a token."""
    report = engine.report
    if batch * (bench.prompt_tokens + ROUNDS) > (pool := config.groups * report.pages * config.page_size):
        raise ConfigError(
            f"a batch of {batch} with --prompt-tokens {bench.prompt_tokens} does not fit the KV pool of {pool} tokens"
        )
    # The first requests decode while the last are prefilled, and must still be running at the end.
    prefill_steps = batch * math.ceil(bench.prompt_tokens / report.chunk_size) if report.chunk_size > 0 else batch
    params = SamplingParams(
        max_tokens=2 * (prefill_steps + ROUNDS) * (1 + report.draft_length),
        temperature=bench.temperature,
        top_p=bench.top_p,
        ignore_eos=True,
    )
    ids = range(report.vocab_size)
    requests = [Request(uuid.uuid4().hex, random.choices(ids, k=bench.prompt_tokens), params) for _ in range(batch)]
    waiting = {request.id for request in requests}
    rounds: list[tuple[float, int]] = []
    started = prefilled = time.perf_counter()
    engine.submit(requests)
    while len(rounds) < ROUNDS:
        now, outputs = await engine.next_round()
        if any(output.finish_reason for output in outputs):
            raise ConfigError(
                f"a batch of {batch} ended before it had decoded together for {ROUNDS} rounds; "
                "lower --prompt-tokens, or raise --context-length or the size of the KV pool"
            )
        if waiting:
            waiting.difference_update(output.id for output in outputs)
            prefilled = now
        elif len(outputs) == batch:
            rounds.append((now, sum(len(output.tokens) for output in outputs)))
        elif outputs:
            rounds.clear()  # a request was preempted, so what came before is not one unbroken run
    await engine.clear()
    await asyncio.sleep(_PAUSE_S)
    timed = rounds[SKIPPED_ROUNDS + 1 :]
    return (
        (rounds[-1][0] - rounds[SKIPPED_ROUNDS][0]) / len(timed) * 1e3,
        sum(tokens for _, tokens in timed) / len(timed) / batch,
        (prefilled - started) * 1e3,
    )
