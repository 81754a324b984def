"""`POST /v1/chat/completions`."""

# ruff: noqa: RUF012  (msgspec copies a struct's empty defaults)

import uuid
from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import UNSET

from engine.errors import RequestError
from engine.text.reasoning import Thinking
from engine.text.reply import Delta, Parts, ReplyParser
from raydeploy.api.client.generation import Generation
from raydeploy.api.dialects.base import Dialect
from raydeploy.api.dialects.conversation import Message, OfferedTool, ToolChoice
from raydeploy.api.dialects.fields import Unsupported
from raydeploy.api.dialects.logprobs import finite, token_name
from raydeploy.api.dialects.neutral import Chat, NeutralRequest, Plan
from raydeploy.api.dialects.openai.base import OpenAIBody, OpenAIFormat
from raydeploy.api.dialects.openai.errors import Failure, error_body
from raydeploy.api.dialects.openai.shapes import (
    AssistantMessage,
    Candidate,
    ChatChoice,
    ChatDelta,
    ChatLogprobs,
    ChosenToken,
    Completion,
    Finish,
    FunctionCall,
    ToolCall,
)
from raydeploy.api.dialects.sampling import Given, ReasoningEffort


class ChatBody(OpenAIBody, kw_only=True):
    messages: list[Message]
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[OfferedTool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: ReasoningEffort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    unsupported: ClassVar[Unsupported] = {
        **OpenAIBody.unsupported,
        "echo": (False,),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "moderation": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }
    ignored = OpenAIBody.ignored | {"prediction", "prompt_cache_options"}

    def is_costly(self) -> bool:
        return bool(self.tools) or super().is_costly()

    def to_request(self, defaults: Mapping[str, Any]) -> NeutralRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        chat = Chat(
            messages=self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            template_variables=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )
        top_logprobs = self.top_logprobs if self.logprobs else None
        return self._request(chat, defaults, logprobs=Given("top_logprobs", top_logprobs))


class ChatFormat(OpenAIFormat):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, plan: Plan) -> None:
        super().__init__(body, plan, text_only=plan.thinking is Thinking.NEVER and plan.tool_use is None)
        self._parsers = [ReplyParser(plan.thinking, plan.tool_use) for _ in self.choices]
        self._call_counts = [0] * len(self.choices)

    def whole(self) -> Completion[Any]:
        reply = super().whole()
        reply.prompt_logprobs = self._prompt_logprobs(self.choices[0])
        return reply

    def opening(self) -> bytes:
        return b"".join(self._chunk(ChatDelta(each.index, AssistantMessage("assistant", ""))) for each in self.choices)

    def _empty_piece(self, index: int) -> ChatDelta:
        return ChatDelta(index, AssistantMessage(content=""))

    def _prompt_logprobs_chunk(self, choice: Generation) -> bytes:
        if choice.index > 0:  # all choices have the same prompt
            return b""
        return self._chunk(self._empty_piece(choice.index), self._prompt_logprobs(choice))

    def _pieces(self, choice: Generation, text: str) -> list[ChatDelta]:
        index = choice.index
        deltas = self._parsers[index].push(text, choice.finished, choice.stream.stopped)
        pieces = [ChatDelta(index, self._delta_message(index, delta)) for delta in deltas]
        logprobs = self._logprobs(choice)
        if logprobs and logprobs.content:
            pieces = pieces or [self._empty_piece(index)]
            pieces[0].logprobs = logprobs
        return pieces

    def _delta_message(self, index: int, delta: Delta) -> AssistantMessage:
        if delta.kind == "content":
            return AssistantMessage(content=delta.text)
        if delta.kind == "reasoning":
            return AssistantMessage(reasoning_content=delta.text)
        if delta.kind == "call":
            call = _new_call(delta.text, "")
            self._call_counts[index] += 1
        else:
            call = ToolCall(function=FunctionCall(arguments=delta.text))
        call.index = self._call_counts[index] - 1
        return AssistantMessage(tool_calls=[call])

    def _whole_choice(self, choice: Generation) -> ChatChoice:
        deltas = self._parsers[choice.index].push(choice.stream.text, final=True, stopped=choice.stream.stopped)
        parts = Parts().add(deltas)
        calls = [_new_call(call.name, call.arguments) for call in parts.calls]
        self._call_counts[choice.index] = len(calls)
        content = parts.content or (None if calls else "")
        message = AssistantMessage("assistant", content, parts.reasoning or UNSET, calls or UNSET)
        return ChatChoice(choice.index, message, self._logprobs(choice), self._finish_reason(choice))

    def _logprobs(self, choice: Generation) -> ChatLogprobs | None:
        if not self._wants_logprobs:
            return None
        tokenizer = self.plan.tokenizer

        def candidate(token: int, logprob: float) -> Candidate:
            return Candidate(token_name(tokenizer, token), finite(logprob), list(tokenizer.spelling(token)))

        content = []
        for token, score in zip(*self._new_scores(choice), strict=True):
            chosen = candidate(token, score.chosen)
            likeliest = [candidate(*each) for each in score.top]
            content.append(ChosenToken(chosen.token, chosen.logprob, chosen.bytes, likeliest))
        return ChatLogprobs(content)

    def _finish_reason(self, choice: Generation) -> Finish | None:
        reason = choice.stream.finish_reason
        return "tool_calls" if reason == "stop" and self._call_counts[choice.index] else reason


def _new_call(name: str, arguments: str) -> ToolCall:
    function = FunctionCall(name=name, arguments=arguments)
    return ToolCall(id=f"call_{uuid.uuid4().hex[:24]}", type="function", function=function)


CHAT = Dialect(
    name="chat",
    path="/v1/chat/completions",
    summary="Reply to a conversation",
    body=ChatBody,
    convert=ChatBody.to_request,
    format=ChatFormat,
    error_body=error_body,
    reply=Completion[ChatChoice],
    events=(Completion[ChatDelta], Failure),
    error=Failure,
    example={"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 64},
)
