"""`outrider bench serve`: a streaming load on any OpenAI endpoint, at several concurrencies or by name."""

import asyncio
import itertools
import os
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

import aiohttp
import numpy as np

from engine.text import read_prompts
from raydeploy.bench.endpoint import Endpoint, Timing
from raydeploy.bench.named_loads import LOADS, BenchRequest, NamedLoad
from raydeploy.bench.results import table, write_json
from raydeploy.bench.settings import LoadConfig

_BUILT_IN = (
    "Explain how a refrigerator keeps food cold.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "A baker sells 14 loaves an hour for 6 hours, at 3 dollars each. How much does she take? Show your steps.",
    "Write a short story about a lighthouse keeper who finds a map.",
    "Draft an email that asks a landlord to repair a leaking tap.",
    "Compare trains and planes for a journey of 500 kilometres.",
    "Give me a plan for learning to cook in four weeks.",
    "Write an SQL query for the three best customers of each month, and say how it works.",
)
_WARM_UP = "Count from one to twenty."
"""Differs from the measured prompts, so that warming up does not put them in the server's prefix cache."""
_WARM_UP_TOKENS = 32
_REQUESTS_PER_STREAM = 4
_SILENCE_S = 600

_COLUMNS = {
    "concurrency": ("streams", "d"),
    "prompts": ("prompts", "s"),
    "requests": ("requests", "d"),
    "tokens_per_s": ("tokens/s", ".1f"),
    "stream_tokens_per_s": ("per stream", ".1f"),
    "first_token_ms_p50": ("TTFT p50", ".1f"),
    "first_token_ms_p99": ("p99", ".1f"),
    "inter_token_ms_p50": ("TPOT p50", ".2f"),
    "inter_token_ms_p99": ("p99", ".2f"),
    "event_gap_ms_p99": ("gap p99", ".1f"),
    "tokens_per_round": ("tokens/round", ".2f"),
}

_Row = dict[str, Any]


def bench_load(bench: LoadConfig) -> None:
    files: dict[str, Sequence[str]] = {path: read_prompts(path) for path in bench.prompts} or {"built-in": _BUILT_IN}
    if bench.loads:
        bench = replace(bench, completions=True, ignore_eos=True)
    asyncio.run(_measure(bench, files))


async def _measure(bench: LoadConfig, files: dict[str, Sequence[str]]) -> None:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_S)
    ) as session:
        endpoint = await Endpoint.find(session, bench)
        if bench.loads:
            rows = [await _measure_load(endpoint, LOADS[name]) for name in bench.loads]
        else:
            rows = await _measure_files(endpoint, bench, files)
    print(f"{endpoint.model} at {bench.url}; times in ms\n{table(rows, _COLUMNS)}")
    write_json(bench.json, {"settings": asdict(bench) | {"model": endpoint.model}, "rows": rows})


async def _measure_load(endpoint: Endpoint, load: NamedLoad) -> _Row:
    print(f"Sending {load.requests} requests of {load.name}, {load.streams} at a time", file=sys.stderr, flush=True)
    # Prompts of the load's own lengths, so that the server compiles nothing while it is timed.
    warm_up = [each._replace(max_tokens=_WARM_UP_TOKENS) for each in load.draw()[: load.streams]]
    await _send(endpoint, warm_up, load.streams)
    done, seconds = await _send(endpoint, load.draw(), load.streams)
    return {"concurrency": load.streams, "prompts": load.name} | summarise([each for _, each in done], seconds)


async def _measure_files(endpoint: Endpoint, bench: LoadConfig, files: dict[str, Sequence[str]]) -> list[_Row]:
    requests = _interleave(files, bench.max_tokens)
    base_names = {path: os.path.basename(path) for path in files}
    names_are_distinct = len(set(base_names.values())) == len(files)
    labels = base_names if names_are_distinct else {path: path for path in files}
    rows = []
    for streams in bench.concurrency:
        count = bench.requests or max(len(requests), _REQUESTS_PER_STREAM * streams)
        print(f"Sending {count} requests, {streams} at a time", file=sys.stderr, flush=True)
        await _send(endpoint, [BenchRequest("", _WARM_UP, _WARM_UP_TOKENS)] * streams, streams)
        done, seconds = await _send(endpoint, itertools.islice(itertools.cycle(requests), count), streams)
        rows.append({"concurrency": streams, "prompts": "all"} | summarise([each for _, each in done], seconds))
        for path in files:
            timings = [timing for source, timing in done if source == path]
            if timings and len(files) > 1:
                rows.append({"concurrency": streams, "prompts": labels[path]} | summarise(timings, None))
    return rows


def _interleave(files: dict[str, Sequence[str]], max_tokens: int) -> list[BenchRequest]:
    """The files take turns, so that a short run uses all of them."""
    by_file = [[BenchRequest(path, prompt, max_tokens) for prompt in prompts] for path, prompts in files.items()]
    return [request for turn in itertools.zip_longest(*by_file) for request in turn if request is not None]


async def _send(
    endpoint: Endpoint, requests: Iterable[BenchRequest], streams: int
) -> tuple[list[tuple[str, Timing]], float]:
    """Send every request, `streams` at a time. Returns each one's source and timing, and the seconds that all took."""
    unsent = iter(requests)
    done = []

    async def stream() -> None:
        for source, prompt, max_tokens in unsent:
            done.append((source, await endpoint.time_request(prompt, max_tokens)))

    started = time.perf_counter()
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(streams):
                group.create_task(stream())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return done, time.perf_counter() - started


def summarise(timings: Sequence[Timing], seconds: float | None) -> dict[str, Any]:
    """`seconds` is the length of the run, or `None` if these are only some of its requests."""
    tokens = sum(each.tokens for each in timings)
    row: dict[str, Any] = {
        "requests": len(timings),
        "output_tokens": tokens,
        "tokens_per_s": tokens / seconds if seconds else None,
        "stream_tokens_per_s": tokens / sum(each.ended - each.sent for each in timings),
        "tokens_per_round": None,
    }
    shown = [each for each in timings if each.events]
    samples = {
        "first_token": [each.events[0] - each.sent for each in shown],
        # One event may carry several tokens, so this is a mean for each request. The gaps are separate.
        "inter_token": [(each.ended - each.events[0]) / (each.tokens - 1) for each in shown if each.tokens > 1],
        "event_gap": [later - earlier for each in shown for earlier, later in itertools.pairwise(each.events)],
    }
    for name, values in samples.items():
        for percent in (50, 90, 99):
            row[f"{name}_ms_p{percent}"] = float(np.percentile(values, percent)) * 1e3 if values else None
    if all(each.accepted is not None for each in timings):
        # A request gets one token from its prefill, and from each round one token plus the accepted drafts.
        decoded = tokens - len(timings)
        rounds = decoded - sum(each.accepted or 0 for each in timings)
        row["tokens_per_round"] = decoded / rounds if rounds > 0 else None
    return row
