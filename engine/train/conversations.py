"""The target writes the training text: first a user's message, then its own reply."""

import itertools
import random
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from engine.errors import ConfigError, RequestError
from engine.llm import LLM
from engine.protocol import Request
from engine.sampling_params import SamplingParams
from engine.train.openings import draw_opening

MESSAGE_TOKENS = 160
REPLY_TOKENS = 384
_REPLY_TEMPERATURES = (0.0, 0.5, 0.7, 0.9)
_MARK = "OUTRIDER"
_MIN_UNFINISHED = 16  # tokens that make a reply worth keeping when it is cut short
_PATIENCE = 64  # requests in a row that may give no conversation, beyond those that start together


class Conversation(NamedTuple):
    tokens: list[int]
    prompt_length: int

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.prompt_length]


class Writer:
    """Every other conversation answers one of `prompts`, if there are any. A base model just continues its text."""

    def __init__(self, llm: LLM, prompts: list[str], rng: random.Random) -> None:
        self._llm, self._tokenizer, self._rng = llm, llm.tokenizer, rng
        self._room = llm.shard.report.context_length - 4  # a draft learns nothing from fewer reply tokens
        self._ids = itertools.count()
        self._open: dict[str, tuple[list[int], list[int], str | None]] = {}  # prompt, output, and a message's opening
        self._unanswered: deque[list[int]] = deque()
        self._lead = ""
        if self._tokenizer.hf.chat_template:
            self._encode(_MARK)  # so that a template that fails is refused by name
            marked = [{"role": "user", "content": _MARK}]
            self._lead = self._tokenizer.hf.apply_chat_template(marked, tokenize=False).partition(_MARK)[0]
        if len(self._tokenizer.encode(self._lead)) + 32 > self._room:
            raise ConfigError(f"a context of {self._room} tokens is too short to write conversations in")

        own = [self._encode(prompt) for prompt in prompts]
        for number, tokens in enumerate(own, 1):
            if len(tokens) > self._room:
                raise ConfigError(f"prompt {number} has {len(tokens)} tokens; the trainer takes at most {self._room}")
        self._own = itertools.cycle(rng.sample(own, len(own)))

    def __iter__(self) -> Iterator[Conversation | None]:
        """Never ends. About once a round it gives `None`, so that the caller can watch the clock."""
        running, barren = self._llm.config.max_running_requests, 0
        for number, output in enumerate(self._llm.run(self._requests())):
            if not number % running:
                yield None
            prompt, tokens, opening = self._open[output.id]
            tokens += output.tokens
            if not output.finish_reason:
                continue
            del self._open[output.id]
            if (barren := barren + 1) > _PATIENCE + 2 * running:
                raise ConfigError(
                    f"{self._llm.config.model} writes no replies to train on: it ends them at once, "
                    "or its context has no room for them; check its chat template and its end tokens"
                )
            if opening is None:
                if len(tokens) > 2:
                    barren = 0
                    yield Conversation(prompt + tokens, len(prompt))
                continue
            own = next(self._own, None)
            for asked in (self._encode(opening + self._tokenizer.decode(tokens)), own):
                if asked and len(asked) <= self._room:
                    self._unanswered.append(asked)

    def unfinished(self) -> list[Conversation]:
        """The conversations whose replies are still being written, as far as they go."""
        return [
            Conversation(prompt + tokens, len(prompt))
            for prompt, tokens, opening in self._open.values()
            if opening is None and len(tokens) >= _MIN_UNFINISHED
        ]

    def _requests(self) -> Iterator[Request]:
        while True:
            if self._unanswered:
                prompt, opening = self._unanswered.popleft(), None
                most, temperature = REPLY_TOKENS, self._rng.choice(_REPLY_TEMPERATURES)
            else:
                opening = draw_opening(self._rng)
                prompt = self._tokenizer.hf.encode(self._lead + opening or "The", add_special_tokens=not self._lead)
                prompt, most, temperature = prompt[: self._room], self._rng.randint(24, MESSAGE_TOKENS), 0.9
            params = SamplingParams(
                max_tokens=most, temperature=temperature, min_p=0.01, seed=self._rng.getrandbits(63)
            )
            request = Request(str(next(self._ids)), prompt, params)
            self._open[request.id] = prompt, [], opening
            yield request

    def _encode(self, message: str) -> list[int]:
        if not self._tokenizer.hf.chat_template:
            return self._tokenizer.encode(message)
        try:
            return self._tokenizer.encode_chat([{"role": "user", "content": message.strip()}])
        except RequestError as error:
            raise ConfigError(f"cannot make a conversation: {error}") from None
