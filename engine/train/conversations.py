"""The target writes the training text: first a user's message, then its own reply."""

import itertools
import random
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from engine.errors import ConfigError, RequestError
from engine.llm import LLM
from engine.protocol import Output, Request
from engine.sampling_params import SamplingParams
from engine.train.openings import draw_opening

MESSAGE_TOKENS = 160
REPLY_TOKENS = 384
_REPLY_TEMPERATURES = (0.0, 0.7, 1.0, 1.0)
_PLACEHOLDER = "OUTRIDER"  # stands for the message, to find what a template puts before it
_MIN_UNFINISHED_TOKENS = 16  # a reply that is cut short is kept if it has this many
_WAVES = 8  # new requests start once one in so many has ended
_MAX_FRUITLESS = 64  # consecutive requests that may give no conversation, beyond those that start together


class Conversation(NamedTuple):
    tokens: list[int]
    prompt_length: int

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.prompt_length]


class Writer:
    """Each conversation takes two requests: one completes a random opening into a user's message, and one replies.

    If there are `prompts`, every second conversation answers one of them. A model with no chat template simply
    continues the text.
    """

    def __init__(self, llm: LLM, prompts: list[str], rng: random.Random) -> None:
        self._llm = llm
        self._tokenizer = llm.tokenizer
        self._rng = rng
        # Leave room for 4 tokens of reply, since a draft learns nothing from fewer.
        self._max_prompt_len = llm.shard.report.context_length - 4
        self._ids = itertools.count()
        # By request id: the prompt, the output so far, and the opening if the request writes a user's message.
        self._running: dict[str, tuple[list[int], list[int], str | None]] = {}
        self._unanswered: deque[list[int]] = deque()
        self._user_prefix = ""  # the template's text before the user's message
        if self._tokenizer.hf.chat_template:
            self._encode(_PLACEHOLDER)  # so that a template that fails is refused by name
            messages = [{"role": "user", "content": _PLACEHOLDER}]
            rendered = self._tokenizer.hf.apply_chat_template(messages, tokenize=False)
            self._user_prefix = rendered.partition(_PLACEHOLDER)[0]
        if len(self._tokenizer.encode(self._user_prefix)) + 32 > self._max_prompt_len:
            raise ConfigError(f"a context of {self._max_prompt_len} tokens is too short to write conversations in")

        encoded = [self._encode(prompt) for prompt in prompts]
        for number, tokens in enumerate(encoded, 1):
            if len(tokens) > self._max_prompt_len:
                raise ConfigError(
                    f"prompt {number} has {len(tokens)} tokens; the trainer takes at most {self._max_prompt_len}"
                )
        self._given_prompts = itertools.cycle(rng.sample(encoded, len(encoded)))

    def __iter__(self) -> Iterator[Conversation | None]:
        """Never ends. About once in each round it yields `None`, so that the caller can check the time."""
        batch_size = self._llm.config.max_running_requests
        num_fruitless = 0
        for number, output in enumerate(self._outputs()):
            if not number % batch_size:
                yield None
            prompt, tokens, opening = self._running[output.id]
            tokens += output.tokens
            if not output.finish_reason:
                continue
            del self._running[output.id]
            num_fruitless += 1
            if num_fruitless > _MAX_FRUITLESS + 2 * batch_size:
                raise ConfigError(
                    f"{self._llm.config.model} writes no replies to train on: it ends them at once, "
                    "or its context has no room for them; check its chat template and its end tokens"
                )
            if opening is None:
                if len(tokens) > 2:
                    num_fruitless = 0
                    yield Conversation(prompt + tokens, len(prompt))
                continue
            generated_prompt = self._encode(opening + self._tokenizer.decode(tokens))
            for question in (generated_prompt, next(self._given_prompts, None)):
                if question and len(question) <= self._max_prompt_len:
                    self._unanswered.append(question)

    def unfinished(self) -> list[Conversation]:
        """The conversations whose replies are still being written, as far as they go."""
        return [
            Conversation(prompt + tokens, len(prompt))
            for prompt, tokens, opening in self._running.values()
            if opening is None and len(tokens) >= _MIN_UNFINISHED_TOKENS
        ]

    def _outputs(self) -> Iterator[Output]:
        """Requests start in waves, so that most steps are rounds, which are much faster than steps that prefill."""
        batch_size = self._llm.shard.report.max_running_requests or self._llm.config.max_running_requests
        requests = self._requests()
        while True:
            if len(self._running) <= batch_size - max(batch_size // _WAVES, 1):
                for request in itertools.islice(requests, batch_size - len(self._running)):
                    self._llm.scheduler.add(request)
            yield from self._llm.step()

    def _requests(self) -> Iterator[Request]:
        while True:
            if self._unanswered:
                prompt = self._unanswered.popleft()
                opening = None
                max_tokens = REPLY_TOKENS
                temperature = self._rng.choice(_REPLY_TEMPERATURES)
                min_p = 0.0
            else:
                opening = draw_opening(self._rng)
                text = self._user_prefix + opening or "The"  # a prompt cannot be empty
                prompt = self._tokenizer.hf.encode(text, add_special_tokens=not self._user_prefix)
                prompt = prompt[: self._max_prompt_len]
                max_tokens = self._rng.randint(24, MESSAGE_TOKENS)
                temperature = 0.9
                min_p = 0.01
            params = SamplingParams(
                max_tokens=max_tokens, temperature=temperature, min_p=min_p, seed=self._rng.getrandbits(63)
            )
            request = Request(str(next(self._ids)), prompt, params)
            self._running[request.id] = prompt, [], opening
            yield request

    def _encode(self, message: str) -> list[int]:
        if not self._tokenizer.hf.chat_template:
            return self._tokenizer.encode(message)
        try:
            return self._tokenizer.encode_chat([{"role": "user", "content": message.strip()}])
        except RequestError as error:
            raise ConfigError(f"cannot make a conversation: {error}") from None
