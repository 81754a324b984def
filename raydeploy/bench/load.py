"""`outrider bench serve`: a streaming load on any OpenAI endpoint, at several concurrencies."""

import asyncio
import itertools
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import aiohttp
import numpy as np

from engine.text import read_prompts
from raydeploy.bench.endpoint import Endpoint, Timing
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


def bench_load(bench: LoadConfig) -> None:
    files: dict[str, Sequence[str]] = {path: read_prompts(path) for path in bench.prompts} or {"built-in": _BUILT_IN}
    asyncio.run(_measure(bench, files))


async def _measure(bench: LoadConfig, files: dict[str, Sequence[str]]) -> None:
    prompts = _interleave(files)
    base_names = {path: os.path.basename(path) for path in files}
    names_are_distinct = len(set(base_names.values())) == len(files)
    labels = base_names if names_are_distinct else {path: path for path in files}
    rows = []
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_S)
    ) as session:
        endpoint = await Endpoint.find(session, bench)
        for streams in bench.concurrency:
            count = bench.requests or max(len(prompts), _REQUESTS_PER_STREAM * streams)
            print(f"Sending {count} requests, {streams} at a time", file=sys.stderr, flush=True)
            await _send(endpoint, itertools.repeat(("", _WARM_UP), streams), streams, _WARM_UP_TOKENS)
            started = time.perf_counter()
            done = await _send(endpoint, itertools.islice(itertools.cycle(prompts), count), streams, bench.max_tokens)
            seconds = time.perf_counter() - started
            rows.append({"concurrency": streams, "prompts": "all"} | summarise([each for _, each in done], seconds))
            for path in files:
                timings = [timing for source, timing in done if source == path]
                if timings and len(files) > 1:
                    rows.append({"concurrency": streams, "prompts": labels[path]} | summarise(timings, None))
    print(f"{endpoint.model} at {bench.url}; times in ms\n{table(rows, _COLUMNS)}")
    write_json(bench.json, {"settings": asdict(bench) | {"model": endpoint.model}, "rows": rows})


def _interleave(files: dict[str, Sequence[str]]) -> list[tuple[str, str]]:
    """Pairs of a file and a prompt, with the files taking turns so that a short run uses all of them."""
    by_file = [[(path, prompt) for prompt in prompts] for path, prompts in files.items()]
    return [pair for turn in itertools.zip_longest(*by_file) for pair in turn if pair is not None]


async def _send(
    endpoint: Endpoint, prompts: Iterator[tuple[str, str]], streams: int, max_tokens: int
) -> list[tuple[str, Timing]]:
    """Send every prompt, `streams` at a time. Returns each request's timing with the file that it came from."""
    done = []

    async def stream() -> None:
        for name, prompt in prompts:
            done.append((name, await endpoint.time_request(prompt, max_tokens)))

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(streams):
                group.create_task(stream())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return done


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
