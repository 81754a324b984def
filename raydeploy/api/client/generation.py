"""An API replica's side of one request to an engine: one choice of a reply."""

import asyncio
import secrets
import time
import uuid
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from engine.errors import DeadlineError, RequestError
from engine.protocol import Logprobs, Output, Request
from engine.sampling_params import SamplingParams
from engine.text import TextStream, Tokenizer


@dataclass(slots=True)
class WeightsPin:
    """Shared by the choices of a reply. Its first tokens tie the whole reply to the weights that made them."""

    weights_id: str | None = None


class Generation:
    """Takes the engine's rounds as they come, and gives their text when its reader is ready."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams, index: int = 0, choice: int = 0
    ) -> None:
        # With a seed, another engine can go on exactly where one stopped.
        seeded = params if params.seed is not None else replace(params, seed=secrets.randbits(64))
        self.request = Request(uuid.uuid4().hex, prompt, seeded, choice)
        """The request of the latest attempt."""
        self.index = index
        """Its place among the reply's choices."""
        self.name = ""
        """The reply's id, by which a client may abort it."""
        self.conversation: bytes | None = None
        """The same for requests that are likely to share a prefix, which makes them go to the same engine."""
        self.heard = time.monotonic()
        """When its latest tokens arrived. Before any have, when the HTTP request arrived."""
        self.changed = asyncio.Event()
        """Set when there is something to read. The choices of a reply share one."""
        self.pin = WeightsPin()
        self.queued = False
        """An engine has taken the latest attempt."""
        self.aborted = False
        self.finished = False
        """The reader has reached the end of the text."""
        self.error: Exception | None = None
        """Raised once the rounds in `unread` have been read."""
        self.unread: list[Output] = []
        self.last = Output(self.request.id, 0, [], None, 0, 0, 0, 0)
        """The latest round read, for its counters."""
        self.logprobs: list[Logprobs] = []
        """May run past the tokens that `stream` has kept."""
        self.prompt_logprobs: list[Logprobs] = []
        self._tokenizer = tokenizer
        self.received: list[int] = []
        self._newest: Output | None = None
        self._since = time.monotonic()  # the start of its deadline: its arrival, and later its first round

    @cached_property
    def stream(self) -> TextStream:
        """Made late, when the prompt is known to hold valid ids."""
        return TextStream.for_request(self._tokenizer, self.request)

    @property
    def ended(self) -> bool:
        """No more tokens are wanted or coming, though some may be unread."""
        engine_finished = self._newest is not None and self._newest.finish_reason is not None
        return engine_finished or self.finished or self.aborted or self.error is not None

    @property
    def accepted(self) -> int:
        """Accepted drafts, less those of the last round that fell after a stop string."""
        cut = self.last.offset + len(self.last.tokens) - len(self.stream.tokens)
        return max(0, self.last.accepted - cut)

    def read(self) -> str:
        """The text of all rounds not yet read. It may be empty."""
        outputs = self.unread
        self.unread = []
        stream = self.stream
        text = ""
        for self.last in outputs:
            text += stream.push(self.last.tokens, self.last.finish_reason)
            if stream.finish_reason is not None:
                self.finished = True
                break
        return text

    def read_run(self) -> tuple[str, bool]:
        """The text of the next round's accepted drafts, or else of the rest of that round; and which it was."""
        stream = self.stream
        output = self.unread[0]
        drafts = output.accepted - self.last.accepted
        self.last = output
        if drafts:
            text = stream.push(output.tokens[:drafts])
        else:
            del self.unread[0]
            text = stream.push(output.tokens[len(stream.tokens) - output.offset :], output.finish_reason)
        self.finished = stream.finish_reason is not None
        return text, drafts > 0

    def renew(self, on_trial: bool) -> None:
        """Make the request for another attempt, which goes on from the tokens received."""
        earlier = self._newest and replace(self._newest, offset=0, tokens=self.received, prompt_logprobs=None)
        age = time.monotonic() - self._since
        self.queued = False
        self.request = replace(self.request, id=uuid.uuid4().hex, earlier=earlier, age=age, on_trial=on_trial)

    def receive(self, output: Output, notify: bool = True) -> None:
        """`output` must follow those before it without a gap. Without `notify`, the caller sets `changed` later."""
        if self.error is not None:
            return
        if output.finish_reason == "error":
            self.fail(RequestError(output.error or "the engine could not go on with this request"))
            return
        if output.finish_reason == "timeout":
            self.fail(DeadlineError(output.error))
            return
        if output.logprobs:
            self.logprobs += output.logprobs
        if output.prompt_logprobs:
            self.prompt_logprobs = output.prompt_logprobs
        if self._newest is None:
            self._since = time.monotonic()
        self._newest = output
        self.received += output.tokens
        self.unread.append(output)
        if notify:
            self.changed.set()

    def abort(self) -> None:
        """End the text after the rounds received so far. The caller tells the engine."""
        last = self._newest or self.last
        counters = last.cached_tokens, last.rounds, last.drafted, last.accepted
        self.unread.append(Output(last.id, len(self.received), [], "abort", *counters))
        self.aborted = True
        self.changed.set()

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.changed.set()
