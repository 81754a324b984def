"""Writes replies, events and errors as the Messages API does."""

import base64
import hashlib
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from raydeploy.api.dialects.agents import Block, BlockFormat, BlockKind, Json
from raydeploy.api.dialects.anthropic.body import MessagesBody
from raydeploy.api.dialects.anthropic.shapes import (
    ContentBlock,
    MessageDelta,
    MessageEvent,
    MessageReply,
    MessagesError,
    MessagesFailure,
    MessageUsage,
    StopReason,
    TextBlock,
    ThinkingBlock,
    ToolUseBlock,
)
from raydeploy.api.dialects.base import named_event
from raydeploy.api.dialects.errors import Problem
from raydeploy.api.dialects.neutral import Plan

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(problem: Problem) -> MessagesFailure:
    kind = _ERROR_TYPES.get(problem.status, "invalid_request_error")
    return MessagesFailure(MessagesError(kind, problem.message))


def _event(name: str, **fields: Any) -> bytes:
    return named_event(name, MessageEvent(name, **fields))


class MessagesFormat(BlockFormat):
    block_id_prefixes: ClassVar[Mapping[BlockKind, str]] = {"reasoning": "", "content": "", "call": "toolu_"}
    keep_alive = _event("ping")

    def __init__(self, body: MessagesBody, plan: Plan) -> None:
        super().__init__("msg_", plan, body.stream)
        self._max_tokens = body.max_tokens

    def opening(self) -> bytes:
        # A stream opens when its first round has arrived, so the number of cached tokens is known.
        cached = self.choice.unread[0].cached_tokens if self.choice.unread else 0
        usage = self._usage(cached, output_tokens=0)
        message = MessageReply(self.name, "assistant", self.plan.model, [], None, None, usage)
        return _event("message_start", message=message)

    def closing(self) -> bytes:
        stop_reason, stop_sequence = self._ending()
        delta = MessageDelta(stop_reason=stop_reason, stop_sequence=stop_sequence)
        return _event("message_delta", delta=delta, usage=self._final_usage()) + _event("message_stop")

    def failure(self, problem: Problem) -> bytes:
        return named_event("error", error_body(problem))

    def _block_started(self, block: Block) -> bytes:
        return _event("content_block_start", index=block.index, content_block=_content_block(block))

    def _block_grew(self, block: Block, text: str) -> bytes:
        if block.kind == "content":
            delta = MessageDelta(type="text_delta", text=text)
        elif block.kind == "reasoning":
            delta = MessageDelta(type="thinking_delta", thinking=text)
        else:
            delta = MessageDelta(type="input_json_delta", partial_json=text)
        return _event("content_block_delta", index=block.index, delta=delta)

    def _block_ended(self, block: Block) -> bytes:
        events = b""
        if block.kind == "reasoning":
            delta = MessageDelta(type="signature_delta", signature=_signature(block.text))
            events = _event("content_block_delta", index=block.index, delta=delta)
        return events + _event("content_block_stop", index=block.index)

    def _finished_reply(self) -> MessageReply:
        content = [_content_block(block) for block in self.blocks]
        stop_reason, stop_sequence = self._ending()
        usage = self._final_usage()
        return MessageReply(self.name, "assistant", self.plan.model, content, stop_reason, stop_sequence, usage)

    def _ending(self) -> tuple[StopReason, str | None]:
        """The stop reason, and the stop sequence if that is the reason."""
        stream = self.choice.stream
        if stream.finish_reason == "length" and len(stream.tokens) < self._max_tokens:
            return "model_context_window_exceeded", None
        if stream.finish_reason != "stop":  # an abort too: the API has no other word for a reply that was cut short
            return "max_tokens", None
        if stream.matched_stop is not None:
            return "stop_sequence", stream.matched_stop
        return "tool_use" if any(block.kind == "call" for block in self.blocks) else "end_turn", None

    def _final_usage(self) -> MessageUsage:
        return self._usage(self.choice.last.cached_tokens, len(self.choice.stream.tokens))

    def _usage(self, cached: int, output_tokens: int) -> MessageUsage:
        return MessageUsage(len(self.choice.request.prompt) - cached, output_tokens, cached)


def _content_block(block: Block) -> ContentBlock:
    text = block.text
    if block.kind == "content":
        return TextBlock(text)
    if block.kind == "reasoning":
        return ThinkingBlock(text, _signature(text) if text else "")
    return ToolUseBlock(block.id, block.name, _tool_input(text))


def _tool_input(arguments: str) -> Json:
    """A call that was cut short has no input, so that no client takes half of it for the whole."""
    try:
        return msgspec.json.decode(arguments, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {}


def _signature(thinking: str) -> str:
    """Clients drop a thinking block that has no signature. This one is only a digest, and is never checked."""
    return base64.b64encode(hashlib.sha256(thinking.encode()).digest()).decode()
