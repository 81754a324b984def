"""What `--speculative-learn` gains, and what it costs.

    python -m benchmarks.learning curve [--model NAME] [--field NAME] [--seconds N] [--streams N] [--share X]
    python -m benchmarks.learning cost [--model NAME] [--seconds N] [--streams N]

The model writes every prompt itself, in requests that are not learned from, by finishing one of a field's openings.
The draft's length is pinned to its default; with `--self-tuned`, only in the tests. `curve` prints the greedy tokens a
round on prompts that are never learned from. With `--idle`, the engine serves for one part of the time and is idle for
the rest. `cost` compares an engine that learns at the default share with one that does not, both under full load.
"""

import argparse
import itertools
import random
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import psutil
import torch

from engine import LLM, SamplingParams
from engine.config import DEFAULT_MODEL
from engine.protocol import Output, Request
from engine.scheduler.buckets import Load
from engine.scheduler.tuner import Choice
from engine.train.openings import draw_opening

FIELDS = {
    "cooking": "Give me a recipe for|How do I cook|How do I bake|What can I make for dinner with|Write a recipe for a|"
    "How should I marinate|I have some leftover|Suggest a vegetarian dish with|How do I make a sauce for",
    "sql": "Write a SQL query that|Write a SQL query to find|In PostgreSQL, how do I|Create a SQL table for|"
    "Write a SQL statement that updates|Given a table of orders, write a SQL query|Write a MySQL query to count",
}
_MESSAGE_TOKENS = 40


class Traffic:
    """Keeps so many requests running, each with a new prompt."""

    def __init__(self, llm: LLM, field: str, streams: int, reply_tokens: int, temperature: float) -> None:
        self.llm = llm
        self.reply_tokens = reply_tokens
        self.num_tokens = 0
        self._field = field
        self._streams = streams
        self._temperature = temperature
        self._rng = random.Random(0)
        self._ids = itertools.count()
        self._running: dict[str, tuple[list[int], Callable[[list[int], Output], None]]] = {}
        self._messages: deque[str] = deque()
        self._reserved: set[str] = set()
        chat = llm.tokenizer.hf.apply_chat_template([{"role": "user", "content": "\0"}], tokenize=False)
        self._user_prefix = chat.partition("\0")[0]

    def reserve(self, count: int) -> list[str]:
        """Messages that the traffic will never hold."""
        while len(self._reserved) < count:
            self.write_ahead(count - len(self._reserved))
            self._reserved.update(self._messages)
            self._messages.clear()
        return sorted(self._reserved)

    def write_ahead(self, count: int) -> None:
        """Once these messages are used up, the streams spend part of their time writing more."""
        for _ in range(count):
            if len(self._running) == self.llm.config.capacity:
                self.drain()
            self._write_message()
        self.drain()

    def step(self) -> None:
        # Requests start in waves, so that most steps are rounds.
        if len(self._running) <= self._streams - max(self._streams // 8, 1):
            while len(self._running) < self._streams:
                if self._messages:
                    self._answer(self._messages.popleft(), self._temperature, True, lambda *_: None)
                else:
                    self._write_message()
        self._advance()

    def drain(self) -> None:
        while self._running:
            self._advance()

    def tokens_per_round(self, messages: list[str], flush: bool) -> float:
        """Without `flush`, an earlier test may have left these prompts in the cache, with an older draft's KV."""
        if flush:
            self.drain()
            while not self.llm.scheduler.idle:
                self.llm.step()
            self.llm.scheduler.flush_cache()
        ends: list[Output] = []
        for message in messages:
            self._answer(message, 0, False, lambda _, output: ends.append(output))
        with patch.object(self.llm.scheduler.tuner, "choose", self._choose_every_draft):
            while len(ends) < len(messages):
                self._advance()
        return 1 + sum(each.accepted for each in ends) / sum(each.rounds for each in ends)

    def _choose_every_draft(self, load: Load) -> Choice:
        length = self.llm.shard.report.draft_length if load.num_requests else 0
        return Choice(length, load.num_requests * length)

    def _advance(self) -> None:
        for output in self.llm.step():
            tokens, on_end = self._running[output.id]
            tokens += output.tokens
            self.num_tokens += len(output.tokens)
            if output.finish_reason:
                del self._running[output.id]
                on_end(tokens, output)

    def _write_message(self) -> None:
        field = self._field
        opening = self._rng.choice(FIELDS[field].split("|")) if field in FIELDS else draw_opening(self._rng)

        def keep(tokens: list[int], _: Output) -> None:
            message = (opening + self.llm.tokenizer.decode(tokens)).strip()
            if message and message not in self._reserved:
                self._messages.append(message)

        prompt = self.llm.tokenizer.hf.encode(self._user_prefix + opening, add_special_tokens=False)
        self._add(prompt, keep, max_tokens=_MESSAGE_TOKENS, temperature=1.0, min_p=0.01, learn=False)

    def _answer(self, message: str, temperature: float, learn: bool, on_end: Callable[..., None]) -> None:
        prompt = self.llm.tokenizer.encode_chat([{"role": "user", "content": message}])
        self._add(prompt, on_end, max_tokens=self.reply_tokens, temperature=temperature, learn=learn)

    def _add(self, prompt: list[int], on_end: Callable[..., None], **fields: Any) -> None:
        request = Request(str(next(self._ids)), prompt, SamplingParams(seed=self._rng.getrandbits(63), **fields))
        self._running[request.id] = ([], on_end)
        self.llm.scheduler.add(request)


def make_traffic(arguments: argparse.Namespace, **fields: Any) -> Traffic:
    num_requests = max(arguments.streams, arguments.test_prompts)
    llm = LLM(
        model=arguments.model,
        speculative_algorithm=arguments.algorithm,
        speculative_adaptive=arguments.self_tuned,
        max_running_requests=num_requests,
        max_total_tokens=1024 + num_requests * (arguments.reply_tokens + 96),
        context_length=1024,
        chunked_prefill_size=1024,
        **fields,
    )
    return Traffic(llm, arguments.field, arguments.streams, arguments.reply_tokens, arguments.temperature)


def curve(traffic: Traffic, arguments: argparse.Namespace) -> None:
    """Each line's time includes that of the tests before it, in which learning goes on too."""
    messages = traffic.reserve(arguments.test_prompts)
    traffic.write_ahead(arguments.prompts_ahead)
    traffic.num_tokens = 0
    learner = traffic.llm.shard.learner
    assert learner is not None
    print(f"at the start: {traffic.tokens_per_round(messages, arguments.flush):.3f} tokens a round", flush=True)
    start = time.monotonic()
    period = arguments.seconds / arguments.points
    for point in range(1, 1 + arguments.points):
        while time.monotonic() < start + (point - arguments.idle) * period:
            traffic.step()
        if arguments.idle:
            traffic.drain()
            traffic.llm.learn(start + point * period - time.monotonic())
        seconds = time.monotonic() - start
        stats = learner.stats()
        version = learner.version
        tokens_per_round = traffic.tokens_per_round(messages, arguments.flush)
        print(
            f"{seconds:.0f} s: {tokens_per_round:.3f} tokens a round; version {version}, "
            f"{traffic.num_tokens:,} tokens served; {stats}; {describe_memory()}",
            flush=True,
        )


def describe_memory() -> str:
    on_gpu = f", GPU {torch.cuda.memory_reserved() >> 20} MiB" if torch.cuda.is_available() else ""
    return f"host {psutil.Process().memory_info().rss >> 20} MiB{on_gpu}"


def warm_up(traffic: Traffic) -> None:
    """Until the load is steady, and an engine that learns has begun to."""
    learner = traffic.llm.shard.learner
    for count in itertools.count():
        traffic.step()
        if count > 2 * traffic.reply_tokens and (learner is None or learner.stats().trained_tokens):
            return


def cost(plain: Traffic, learning: Traffic, seconds: float, turns: int = 2) -> None:
    """Every running request gets tokens in each step, so the gaps between steps are those between its tokens."""
    gaps: dict[Traffic, list[float]] = {plain: [], learning: []}
    tokens = {traffic: traffic.num_tokens for traffic in gaps}
    learner = learning.llm.shard.learner
    assert learner is not None
    before = learner.stats()
    for traffic in [plain, learning] * turns:
        times = [time.perf_counter()]
        while times[-1] < times[0] + seconds / (2 * turns):
            traffic.step()
            times.append(time.perf_counter())
        gaps[traffic] += [end - start for start, end in itertools.pairwise(times)]
    for name, traffic in (("without learning", plain), ("with learning", learning)):
        own = gaps[traffic]
        p99 = statistics.quantiles(own, n=100, method="inclusive")[-1]
        print(
            f"{name}: {(traffic.num_tokens - tokens[traffic]) / sum(own):,.0f} tokens/s, {len(own) / sum(own):.1f} "
            f"steps/s; gap median {1000 * statistics.median(own):.1f} ms, "
            f"p99 {1000 * p99:.1f} ms, longest {1000 * max(own):.1f} ms"
        )
    after = learner.stats()
    share = (after.busy_seconds - before.busy_seconds) / sum(gaps[learning])
    print(f"training took {share:.1%} of the time, and made {after.accepted - before.accepted} swaps", flush=True)


def parse(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("curve", "cost"))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--algorithm", help="default: the model's bundled draft, or a blank one")
    parser.add_argument("--field", default="general", choices=("general", *FIELDS))
    parser.add_argument("--seconds", type=float, default=360)
    parser.add_argument("--points", type=int, default=6)
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--share", type=float)
    parser.add_argument("--sample-tokens", type=int)
    parser.add_argument("--idle", type=float, default=0, help="share of the time without requests")
    parser.add_argument("--self-tuned", action="store_true", help="serve the traffic at tuned draft lengths")
    parser.add_argument("--flush", action="store_true", help="empty the prefix cache before each test")
    parser.add_argument("--temperature", type=float, default=0.7, help="of the traffic")
    parser.add_argument("--reply-tokens", type=int, default=256)
    parser.add_argument("--test-prompts", type=int, default=64)
    parser.add_argument("--prompts-ahead", type=int, default=0, help="prompts to write before the clock starts")
    return parser.parse_args(words)


def learning_traffic(arguments: argparse.Namespace) -> Traffic:
    return make_traffic(
        arguments,
        speculative_learn=True,
        speculative_learn_share=arguments.share,
        speculative_learn_tokens=arguments.sample_tokens,
    )


def main() -> None:
    arguments = parse()
    learning = learning_traffic(arguments)
    if arguments.what == "curve":
        curve(learning, arguments)
        return
    plain = make_traffic(arguments)
    warm_up(plain)
    warm_up(learning)
    cost(plain, learning, arguments.seconds)


if __name__ == "__main__":
    main()
