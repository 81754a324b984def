"""What a compile may cost, and who pays for it."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from engine.errors import QueueFullError, RequestError
from engine.grammar import limits
from engine.grammar.sandbox import Sandbox
from engine.grammar.vocabulary import serialize_tokenizer
from engine.text.grammar import Constraint
from tests.engine.grammar import jobs
from tests.engine.grammar.support import CRASHES_THE_COMPILER, EXPLODES_IN_A_MASK, compiles_for_minutes


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine the deadline could pass before the limit that a test is about."""
    monkeypatch.setattr(limits, "COMPILE_DEADLINE_SECONDS", 120)


@pytest.fixture(scope="module")
def sandbox(tokenizer):
    with contextlib.closing(Sandbox(serialize_tokenizer(tokenizer.hf), [2], jobs.__name__)) as sandbox:
        yield sandbox


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start_spinning(sandbox, file):
    future = sandbox.submit(partial(jobs.spin, str(file)), "field")
    wait_until(lambda: file.exists() and file.read_text())
    return future, int(file.read_text())


@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        (CRASHES_THE_COMPILER, "8 MiB of stack"),
        (EXPLODES_IN_A_MASK, "1000000 pairs"),
        pytest.param(compiles_for_minutes(), "3 s of CPU time", marks=pytest.mark.slow),
    ],
    ids=["crash", "mask", "time"],
)
def test_a_costly_schema_is_refused_with_its_limit_and_the_verdict_is_kept(grammars, schema, limit):
    cached_before = grammars.counts["cached"]
    for _ in range(2):
        with pytest.raises(RequestError, match=f"json_schema.*the limit is {limit}") as caught:
            grammars.build(Constraint("json_schema", schema=schema))
        assert caught.value.param == "json_schema"
    assert grammars.counts["cached"] == cached_before + 1
    assert grammars.build(Constraint("regex", regex=limit)) is not None


def test_cancelling_the_await_ends_the_compile(grammars):
    async def leave():
        task = asyncio.ensure_future(grammars.build_async(Constraint("field", schema=compiles_for_minutes("left"))))
        await asyncio.sleep(0.05)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(leave())
    wait_until(lambda: grammars.counts["cancelled"] == 1)


def test_memory_is_limited(sandbox):
    with pytest.raises(RequestError, match="too much memory to compile; the limit is 512 MiB"):
        sandbox.submit(partial(jobs.allocate, limits.COMPILE_MEMORY_BYTES * 2), "field").result()
    assert sandbox.submit(partial(jobs.allocate, limits.COMPILE_MEMORY_BYTES // 2), "field").result() == "allocated"


def test_cpu_time_is_limited(sandbox, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "COMPILE_TIERS", (0.02, 0.04, 0.1))
    future, pid = start_spinning(sandbox, tmp_path / "pid")
    with pytest.raises(RequestError, match=r"the limit is 0\.1 s of CPU time"):
        future.result()
    wait_until(lambda: is_gone(pid))


def test_equal_jobs_share_a_compile_until_the_last_caller_leaves(sandbox, tmp_path):
    first, pid = start_spinning(sandbox, tmp_path / "pid")
    second = sandbox.submit(partial(jobs.spin, str(tmp_path / "pid")), "field")
    first.cancel()
    assert sandbox.submit(partial(jobs.echo, "meanwhile"), "field").result() == "meanwhile"
    assert not is_gone(pid)
    second.cancel()
    wait_until(lambda: is_gone(pid))


def test_ordinary_jobs_pass_a_backlog_of_costly_ones(sandbox, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "COMPILE_TIERS", (0.02, 25, 25))
    costly = [sandbox.submit(partial(jobs.spin, str(tmp_path / str(number))), "field") for number in range(8)]
    for text in "abc":
        assert sandbox.submit(partial(jobs.echo, text), "field").result() == text
    assert not any(future.done() for future in costly)
    for future in costly:
        future.cancel()


def test_every_job_is_answered_by_the_deadline_and_that_answer_is_not_kept(sandbox, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "COMPILE_DEADLINE_SECONDS", 0.2)
    job = partial(jobs.sleep_unless, str(tmp_path / "awake"))
    with pytest.raises(QueueFullError, match=r"the limit is 0\.2 s"):
        sandbox.submit(job, "field").result()
    monkeypatch.setattr(limits, "COMPILE_DEADLINE_SECONDS", 120)
    (tmp_path / "awake").touch()
    assert sandbox.submit(job, "field").result() == "awake"


def test_a_grammar_that_was_slow_to_compile_is_marked_for_the_engines(sandbox, checker):
    grammar = checker.build(regex="a")
    assert not limits.is_costly(sandbox.submit(partial(jobs.echo, grammar), "field").result())
    marked = sandbox.submit(partial(jobs.echo, grammar, cpu_seconds=0.25), "field").result()
    assert limits.is_costly(marked)
    assert checker.allows(marked, "a")


@pytest.mark.parametrize("victim", ["worker", "server"])
def test_a_process_killed_from_outside_is_replaced(sandbox, victim):
    worker = psutil.Process(int(sandbox.submit(partial(jobs.pid, victim), "field").result()))
    if victim == "server":
        server = worker.parent()
        for process in [server, *server.children()]:
            process.kill()
    else:
        worker.kill()
    assert sandbox.submit(partial(jobs.echo, victim), "field").result() == victim


@pytest.mark.slow
def test_no_process_outlives_a_killed_owner(tokenizer, tmp_path):
    (tmp_path / "tokenizer.json").write_text(serialize_tokenizer(tokenizer.hf))
    program = "import sys; from tests.engine.grammar import jobs; jobs.own_a_sandbox(sys.argv[1])"
    with subprocess.Popen([sys.executable, "-c", program, str(tmp_path)]) as owner:
        wait_until((tmp_path / "pid").exists)
        descendants = psutil.Process(owner.pid).children(recursive=True)
        os.kill(owner.pid, signal.SIGKILL)
    assert len(descendants) == 2
    wait_until(lambda: all(is_gone(each.pid) for each in descendants))
