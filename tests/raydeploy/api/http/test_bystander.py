"""Stalled uploads and the abort of a large batch, each beside streams that must not notice."""

import contextlib
import string
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from raydeploy.api.http import limits
from tests.raydeploy.asking import PROMPT, events_of, post, scrape
from tests.raydeploy.processes import Server, wait_for
from tests.raydeploy.uploading import Upload

pytestmark = pytest.mark.slow

REQUEST = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "max_tokens": 200}


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ("--dtype", "float32", "--max-total-tokens", 65536, "--max-queued-requests", 2048)
    with Server("--model", tiny_model, *flags, env={"OMP_NUM_THREADS": "1,1"}) as running:
        yield running.ready()


@pytest.fixture(autouse=True)
def bystander(server):
    """Streams one request after another for as long as the test runs."""

    def stream():
        return "".join(event["choices"][0]["text"] for event in events_of(server, "/v1/completions", **REQUEST))

    def keep_streaming():
        texts = {stream()}
        while not stop.is_set():
            texts.add(stream())
        return texts

    expected = stream()
    api_replicas = set(scrape(server.http)["requests_open"])
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        texts = pool.submit(keep_streaming)
        yield
        stop.set()
        assert texts.result() == {expected}
    assert server.engine()["restarts"] == 0
    assert set(scrape(server.http)["requests_open"]) == api_replicas


def test_two_hundred_uploads_that_stop_just_short_are_refused_within_the_budget(server):
    def total(name):
        return sum(scrape(server.http)[name].values())

    def api_memory():
        (replica,) = (each for each in server.processes() if "ServeReplica:outrider:api" in " ".join(each.cmdline()))
        return psutil.Process(replica.pid).memory_info().rss

    padding = limits.BODY_BYTES - 1000
    before = api_memory()
    with contextlib.ExitStack() as stack:
        uploads = []
        for _ in range(200):
            uploads.append(stack.enter_context(Upload(server.port, REQUEST, padding)))
            uploads[-1].send_padding(padding)
        stalled_at = time.monotonic()
        growth = api_memory() - before
        assert 0 < total("upload_bytes") <= 256 << 20
        with Upload(server.port, REQUEST | {"max_tokens": 1}, padding) as large:
            assert large.finish()[0] == 200
        statuses = Counter(upload.response()[0] for upload in uploads)
    print(f"grew by {growth >> 20} MiB; {statuses} after {time.monotonic() - stalled_at:.1f} s")
    assert growth < 512 << 20
    assert set(statuses) == {408, 429}
    assert total("uploads_dropped_total") == 200
    wait_for(lambda: total("upload_bytes") == 0)


def test_an_abort_ends_a_large_batch_whose_first_prompt_has_finished(server):
    def continuation(prompt, tokens):
        return post(server, "/generate", text=prompt, sampling_params=sampling | {"max_new_tokens": tokens})[
            "output_ids"
        ]

    # The first prompt stops at its first token, which the others never produce.
    sampling = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 200}
    later_tokens = continuation("Once", 200)
    first_tokens = ((letter, continuation(letter, 1)) for letter in string.ascii_letters)
    first, stop = next(each for each in first_tokens if each[1][0] not in later_tokens)
    body = {"text": [first] + ["Once"] * 1023, "sampling_params": sampling | {"stop_token_ids": stop}, "rid": "batch"}

    def running_or_waiting():
        stats = server.stats()
        return stats["running"] + stats["waiting"]

    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(post, server, "/generate", **body)
        wait_for(lambda: running_or_waiting() > 20)
        asked_at = time.monotonic()
        aborted = post(server, "/abort_request", rid="batch")["aborted"]
        reasons = Counter(each["meta_info"]["finish_reason"]["type"] for each in batch.result())
    print(f"{reasons} after {time.monotonic() - asked_at:.1f} s")
    assert reasons == {"stop": 1, "abort": 1023}
    assert aborted == 1023
    wait_for(lambda: running_or_waiting() <= 1)
