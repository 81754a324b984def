"""Writes replies and events as the Responses API does. Each block of the reply is one output item."""

import itertools
import time
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import UNSET

from raydeploy.api.dialects.agents import Block, BlockFormat, BlockKind
from raydeploy.api.dialects.base import named_event
from raydeploy.api.dialects.errors import CONTEXT_LENGTH_EXCEEDED, Problem
from raydeploy.api.dialects.logprobs import TextOffsets
from raydeploy.api.dialects.neutral import Plan
from raydeploy.api.dialects.responses.body import ResponsesBody
from raydeploy.api.dialects.responses.custom_input import CustomInput
from raydeploy.api.dialects.responses.history import pack_reasoning
from raydeploy.api.dialects.responses.shapes import (
    CustomToolCallItem,
    FunctionCallItem,
    IncompleteDetails,
    InputTokensDetails,
    MessageItem,
    OutputItem,
    OutputText,
    OutputTokensDetails,
    ReasoningItem,
    ReasoningText,
    ResponseError,
    ResponseEvent,
    ResponseReply,
    ResponseUsage,
)


class ResponsesFormat(BlockFormat):
    block_id_prefixes: ClassVar[Mapping[BlockKind, str]] = {"reasoning": "rs_", "content": "msg_", "call": "fc_"}

    def __init__(self, body: ResponsesBody, plan: Plan) -> None:
        super().__init__("resp_", plan, body.stream)
        self._tools = body.toolbox.by_function_name
        self._packs_reasoning = "reasoning.encrypted_content" in body.include
        self._sequence_numbers = itertools.count()
        self._custom_inputs: dict[int, CustomInput] = {}
        """By block, for the calls to custom tools."""
        self._response = ResponseReply(
            id=self.name,
            created_at=int(time.time()),
            model=plan.model,
            instructions=body.instructions,
            max_output_tokens=body.max_output_tokens,
            temperature=plan.request.params.temperature,
            top_p=plan.request.params.top_p,
            tools=[tool.given for tool in self._tools.values()],
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning=body.reasoning,
            text={"format": body.text.format.repeated()},
            metadata=body.metadata,
        )

    def opening(self) -> bytes:
        return self._event("created", response=self._response) + self._event("in_progress", response=self._response)

    def closing(self) -> bytes:
        response = self._finished_reply()
        return self._event(response.status, response=response)

    def failure(self, problem: Problem) -> bytes:
        self._response.status = "failed"
        self._response.error = ResponseError(_failure_code(problem), problem.message)
        return self._event("failed", response=self._response)

    def fails_in_stream(self, problem: Problem) -> bool:
        """Codex recognises a full context only in a `response.failed` event."""
        return problem.code == CONTEXT_LENGTH_EXCEEDED

    def _block_started(self, block: Block) -> bytes:
        if block.kind == "call" and self._tools[block.name].is_custom:
            self._custom_inputs[block.index] = CustomInput()
        events = self._event("output_item.added", output_index=block.index, item=self._item(block))
        if block.kind != "call":
            events += self._part_event("content_part.added", block, part=_part(block))
        return events

    def _block_grew(self, block: Block, text: str) -> bytes:
        if block.kind == "content":
            return self._part_event("output_text.delta", block, delta=text, logprobs=[])
        if block.kind == "reasoning":
            return self._part_event("reasoning_text.delta", block, delta=text)
        if custom := self._custom_inputs.get(block.index):
            return self._custom_delta(block, custom.push(text))
        return self._item_event("function_call_arguments.delta", block, delta=text)

    def _block_ended(self, block: Block) -> bytes:
        if custom := self._custom_inputs.get(block.index):
            events = self._custom_delta(block, custom.finish())
            events += self._item_event("custom_tool_call_input.done", block, input=custom.text)
        elif block.kind == "call":
            name = self._tools[block.name].given.name
            events = self._item_event("function_call_arguments.done", block, name=name, arguments=block.text)
        else:
            if block.kind == "content":
                events = self._part_event("output_text.done", block, text=block.text, logprobs=[])
            else:
                events = self._part_event("reasoning_text.done", block, text=block.text)
            events += self._part_event("content_part.done", block, part=_part(block))
        item = self._item(block)
        self._response.output.append(item)
        return events + self._event("output_item.done", output_index=block.index, item=item)

    def _finished_reply(self) -> ResponseReply:
        response = self._response
        finish_reason = self.choice.stream.finish_reason
        if finish_reason == "stop":
            response.status = "completed"
        else:
            response.status = "incomplete"
            response.incomplete_details = IncompleteDetails("max_output_tokens" if finish_reason == "length" else None)
        input_tokens = len(self.choice.request.prompt)
        output_tokens = len(self.choice.stream.tokens)
        response.usage = ResponseUsage(
            input_tokens=input_tokens,
            input_tokens_details=InputTokensDetails(self.choice.last.cached_tokens),
            output_tokens=output_tokens,
            output_tokens_details=OutputTokensDetails(self._reasoning_tokens()),
            total_tokens=input_tokens + output_tokens,
        )
        return response

    def _item(self, block: Block) -> OutputItem:
        """An item that is in progress has no content yet."""
        started = block.status == "in_progress"
        if block.kind == "content":
            return MessageItem(block.id, block.status, [] if started else [OutputText(block.text)])
        if block.kind == "reasoning":
            packed = pack_reasoning(block.text) if self._packs_reasoning and not started else None
            return ReasoningItem(block.id, block.status, [] if started else [ReasoningText(block.text)], packed)
        tool = self._tools[block.name]
        call_id = "call_" + block.id.removeprefix("fc_")
        namespace = tool.namespace or UNSET
        if custom := self._custom_inputs.get(block.index):
            return CustomToolCallItem(block.id, block.status, call_id, tool.given.name, custom.text, namespace)
        return FunctionCallItem(block.id, block.status, call_id, tool.given.name, block.text, namespace)

    def _reasoning_tokens(self) -> int:
        """The output tokens that start before the end of the reasoning."""
        stream = self.choice.stream
        text = stream.text
        end = 0
        for block in self.blocks:
            if block.kind == "reasoning":
                end = max(text.find(block.text, end), end) + len(block.text)
        if end == 0:
            return 0
        offsets = TextOffsets(self.plan.tokenizer, self.plan.request.params.skip_special_tokens)
        return bisect_left(offsets.of_output(stream.tokens), end)

    def _custom_delta(self, block: Block, text: str) -> bytes:
        return self._item_event("custom_tool_call_input.delta", block, delta=text) if text else b""

    def _part_event(self, kind: str, block: Block, **fields: Any) -> bytes:
        return self._item_event(kind, block, content_index=0, **fields)

    def _item_event(self, kind: str, block: Block, **fields: Any) -> bytes:
        return self._event(kind, item_id=block.id, output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        name = f"response.{kind}"
        return named_event(name, ResponseEvent(name, next(self._sequence_numbers), **fields))


def _part(block: Block) -> OutputText | ReasoningText:
    return OutputText(block.text) if block.kind == "content" else ReasoningText(block.text)


def _failure_code(problem: Problem) -> str:
    """Codex retries a stream that has failed, unless the code says that the request itself is at fault."""
    if problem.code == CONTEXT_LENGTH_EXCEEDED:
        return CONTEXT_LENGTH_EXCEEDED
    if problem.status == 429:
        return "rate_limit_exceeded"
    return "invalid_prompt" if problem.status < 500 else "server_error"
