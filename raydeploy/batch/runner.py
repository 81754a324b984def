"""Runs the lines of a batch file through the server's own request conversion and reply bodies."""

import random
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from tqdm import tqdm

from engine.config import EngineConfig
from engine.errors import RequestError
from engine.protocol import Output
from raydeploy.api.client.attempts import HarmfulRequestError
from raydeploy.api.client.generation import Generation
from raydeploy.api.dialects.base import Dialect, Format
from raydeploy.api.dialects.fields import convert_body, read_json
from raydeploy.api.dialects.planner import Planner
from raydeploy.api.dialects.registry import DIALECTS
from raydeploy.api.http.errors import describe
from raydeploy.batch.lines import Line
from raydeploy.batch.results import ENGINE_FAILED, LineError, Response, Result, ResultFile
from raydeploy.local_engine import Engine


@dataclass
class _Job:
    line: Line
    dialect: Dialect
    reply: Format


class Runner:
    def __init__(self, config: EngineConfig, planner: Planner, engine: Engine, results: ResultFile) -> None:
        self._seed = config.seed
        # As many requests wait as run, so that the engine's batch refills at once.
        self._max_open = 2 * config.max_running_requests
        self._planner = planner
        self._engine = engine
        self._results = results
        self._open: dict[str, tuple[_Job, Generation]] = {}
        """The unfinished choices, by the id of their request to the engine."""
        self._suspects: deque[Line] = deque()
        """Lines that were open when an earlier run's engine failed. They run last, one at a time."""

    async def run(self, lines: Sequence[Line]) -> None:
        waiting = deque(line for line in lines if line.id not in self._results.suspects)
        self._suspects.extend(line for line in lines if line.id in self._results.suspects)
        earlier = len(self._results.answered)
        # Without a terminal the bar goes to a log, where a line every half minute is enough.
        interval = 0.1 if sys.stderr.isatty() else 30
        with tqdm(total=earlier + len(lines), initial=earlier, unit="line", mininterval=interval) as bar:
            while waiting or self._suspects or self._open:
                while waiting and len(self._open) < self._max_open:
                    self._start(waiting.popleft())
                if self._suspects and not self._open:
                    self._start(self._suspects.popleft())
                if self._open:
                    await self._run_round()
                bar.update(len(self._results.answered) - bar.n)

    async def _run_round(self) -> None:
        try:
            _, outputs = await self._engine.next_round()
        except Exception:
            self._record_engine_failure()
            raise
        for output in outputs:
            self._receive(output)

    def _record_engine_failure(self) -> None:
        """Leave enough in the output file that a line which kills the engine cannot stop every later run."""
        jobs = {job.line.id: job for job, _ in self._open.values()}
        suspects = list(self._suspects)
        for job in jobs.values():
            if job.line.id in self._results.suspects:  # It had the engine to itself.
                harmful = HarmfulRequestError("the engine failed while it ran this request alone")
                self._write_failure(job.line, job.dialect, harmful)
            else:
                suspects.append(job.line)
        for line in suspects:
            error = _line_error(line, ENGINE_FAILED, "the engine failed; run the same command again")
            self._results.write(Result(line.id, line.custom_id, None, error))

    def _start(self, line: Line) -> None:
        try:
            dialect, body = _read_envelope(line)
        except RequestError as error:
            self._results.write(Result(line.id, line.custom_id, None, _line_error(line, "invalid_line", str(error))))
            return
        try:
            reply = self._prepare(line, dialect, body)
        except Exception as error:  # As on the server, no failure of one request stops the others.
            self._write_failure(line, dialect, error)
            return
        job = _Job(line, dialect, reply)
        for choice in reply.choices:
            self._open[choice.request.id] = (job, choice)
        self._engine.submit([choice.request for choice in reply.choices])

    def _prepare(self, line: Line, dialect: Dialect, body: object) -> Format:
        reply = self._planner.prepare(dialect, convert_body(body, dialect.body))
        if reply.streamed:
            raise RequestError("a batch request cannot be streamed; leave stream out", "stream")
        plan = reply.plan
        if self._seed is not None:
            # Seeds that follow from the line do not depend on where an earlier run stopped.
            plan.draw_seeds(random.Random(f"{self._seed} {line.id}"))
        for choice in plan.choices:
            self._engine.report.check(choice.request)
        if plan.needs_grammar:
            plan.set_grammar(self._planner.grammars.build(plan.request.constraint, plan.tool_use, plan.thinking))
        return reply

    def _receive(self, output: Output) -> None:
        if output.id not in self._open:  # It was aborted while a step was in flight.
            return
        job, choice = self._open[output.id]
        choice.receive(output)
        choice.read()
        if choice.finished:
            self._close(choice)
            if all(each.finished for each in job.reply.choices):
                self._write_reply(job)
        elif choice.error is not None:
            for each in job.reply.choices:
                self._close(each)
            self._write_failure(job.line, job.dialect, choice.error)

    def _close(self, choice: Generation) -> None:
        """After a stop string, the engine is still working on the request."""
        if self._open.pop(choice.request.id, None) is not None:
            self._engine.abort(choice.request.id)

    def _write_reply(self, job: _Job) -> None:
        try:
            response = Response(200, job.reply.name, job.reply.whole())
        except Exception as error:
            self._write_failure(job.line, job.dialect, error)
        else:
            self._results.write(Result(job.line.id, job.line.custom_id, response, None))

    def _write_failure(self, line: Line, dialect: Dialect, error: Exception) -> None:
        """The response is the one that the server would give. `error` is set too, so one field shows every failure."""
        problem = describe(error)
        response = Response(problem.status, line.id, dialect.error_body(problem))
        code = problem.code or ("invalid_request" if problem.status < 500 else "server_error")
        self._results.write(Result(line.id, line.custom_id, response, _line_error(line, code, problem.message)))


def _read_envelope(line: Line) -> tuple[Dialect, object]:
    """The route that the line calls, and its body."""
    if line.problem is not None:
        raise RequestError(line.problem)
    record = read_json(line.text, "it")
    if str(record.get("method", "POST")).upper() != "POST":
        raise RequestError("its method must be POST")
    url = record.get("url")
    if not isinstance(url, str) or url not in DIALECTS:
        raise RequestError(f"its url must be one of {', '.join(DIALECTS)}, not {url!r:.80}")
    if not isinstance(record.get("body"), dict):
        raise RequestError("its body must be a JSON object")
    return DIALECTS[url], record["body"]


def _line_error(line: Line, code: str, message: str) -> LineError:
    return LineError(code, f"line {line.number}: {message}")
