"""How a generation is written: as one JSON body or as server-sent events, in OpenAI's forms and in SGLang's."""

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import msgspec

from raydeploy.api.client import Generation

_json = msgspec.json.Encoder().encode

DONE = b"data: [DONE]\n\n"


def event(body: Any) -> bytes:
    return b"data: %b\n\n" % _json(body)


class Format(ABC):
    def __init__(self, generation: Generation) -> None:
        self.generation = generation

    @abstractmethod
    def whole(self) -> dict[str, Any]:
        """The body of a reply that is not streamed."""

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def piece(self, text: str) -> bytes:
        """The event for new text. This runs once a round for every stream."""

    @abstractmethod
    def closing(self, text: str) -> bytes:
        """The events for the last text, which may be empty, and the finish."""


class _OpenAIFormat(Format):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, generation: Generation, model: str, include_usage: bool) -> None:
        super().__init__(generation)
        self._include_usage = include_usage
        self._head = {
            "id": self.id_prefix + generation.request.id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model,
        }
        # Pieces differ only in their text, so the rest is encoded once.
        self._before, _, self._after = self._chunk(self._delta("")).rpartition(b'""')

    @abstractmethod
    def _delta(self, text: str) -> dict[str, Any]: ...

    @abstractmethod
    def _content(self, text: str) -> dict[str, Any]: ...

    def whole(self) -> dict[str, Any]:
        stream = self.generation.stream
        choices = _choices(self._content(stream.text), stream.finish_reason)
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def piece(self, text: str) -> bytes:
        return self._before + _json(text) + self._after

    def closing(self, text: str) -> bytes:
        events = self.piece(text) if text else b""
        events += self._chunk(self._delta(""), self.generation.stream.finish_reason)
        if self._include_usage:
            events += event(self._head | {"choices": [], "usage": self._usage()})
        return events

    def _chunk(self, fields: dict[str, Any], finish_reason: str | None = None) -> bytes:
        usage = {"usage": None} if self._include_usage else {}
        return event(self._head | {"choices": _choices(fields, finish_reason)} | usage)

    def _usage(self) -> dict[str, Any]:
        generation, last = self.generation, self.generation.last
        prompt, completion = len(generation.request.prompt), len(generation.stream.tokens)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": last.cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": (accepted := _accepted(generation)),
                "rejected_prediction_tokens": last.drafted - accepted,
            },
        }


class ChatFormat(_OpenAIFormat):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def opening(self) -> bytes:
        return self._chunk({"delta": {"role": "assistant", "content": ""}})

    def _delta(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text}}

    def _content(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}


class CompletionFormat(_OpenAIFormat):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def _delta(self, text: str) -> dict[str, Any]:
        return {"text": text}

    _content = _delta


class GenerateFormat(Format):
    """As in SGLang, each event of a stream repeats everything so far."""

    def __init__(self, generation: Generation, rid: str | None) -> None:
        super().__init__(generation)
        self._id = rid or generation.request.id
        self._started = time.perf_counter()

    def whole(self) -> dict[str, Any]:
        stream, last = self.generation.stream, self.generation.last
        meta: dict[str, Any] = {
            "id": self._id,
            "finish_reason": self._finish_reason(),
            "prompt_tokens": len(self.generation.request.prompt),
            "completion_tokens": len(stream.tokens),
            "cached_tokens": last.cached_tokens,
        }
        if stream.finish_reason is not None:
            meta["e2e_latency"] = time.perf_counter() - self._started
            if last.rounds and last.drafted:
                accepted = _accepted(self.generation)
                meta["spec_verify_ct"] = last.rounds
                meta["spec_num_proposed_drafts"] = last.drafted
                meta["spec_num_correct_drafts"] = accepted
                meta["spec_accept_rate"] = accepted / last.drafted
                meta["spec_accept_length"] = 1 + accepted / last.rounds
        return {"text": stream.text, "output_ids": stream.tokens, "meta_info": meta}

    def piece(self, text: str) -> bytes:
        return event(self.whole())

    closing = piece

    def _finish_reason(self) -> dict[str, Any] | None:
        stream = self.generation.stream
        if stream.finish_reason == "stop":
            return {"type": "stop", "matched": stream.matched_stop or stream.tokens[-1]}
        if stream.finish_reason == "length":
            return {"type": "length", "length": len(stream.tokens)}
        return None if stream.finish_reason is None else {"type": stream.finish_reason}


def _choices(fields: dict[str, Any], finish_reason: str | None) -> list[dict[str, Any]]:
    return [{"index": 0, **fields, "logprobs": None, "finish_reason": finish_reason}]


def _accepted(generation: Generation) -> int:
    """Accepted drafts, less those of the last round that fell after a stop string."""
    last = generation.last
    cut = last.offset + len(last.tokens) - len(generation.stream.tokens)
    return max(0, last.accepted - cut)
