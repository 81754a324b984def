"""OpenAI's two forms: chat, and completions."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import UNSET

from engine.protocol import Logprobs
from engine.text import Tokenizer
from engine.text.calls import ToolUse
from engine.text.reasoning import Thinking
from engine.text.reply import Delta, Parts, ReplyParser
from raydeploy.api.client.generation import Generation
from raydeploy.api.dialects.bodies import OpenAIBody, Prompt
from raydeploy.api.dialects.formats import logprobs
from raydeploy.api.dialects.formats.base import Format, encode, event, prompt_scores
from raydeploy.api.dialects.shapes import (
    AssistantMessage,
    ChatChoice,
    ChatDelta,
    ChatLogprobs,
    Completion,
    CompletionDetails,
    Finish,
    FunctionCall,
    PromptDetails,
    TextChoice,
    ToolCall,
    Usage,
)


class _OpenAIFormat(Format):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: OpenAIBody, choices: list[Generation], tokenizer: Tokenizer, model: str, plain: bool):
        super().__init__(self.id_prefix + choices[0].request.id, choices, body.stream)
        self.marks_drafts = body.stream_options.mark_drafts
        self._tokenizer, self._n, self._model, self._created = tokenizer, body.n, model, int(time.time())
        self._include_usage = body.stream_options.include_usage
        self._scoring = choices[0].request.params.logprobs is not None
        self._scored = [0] * len(choices)
        self._plain = plain and not self._scoring and not self.marks_drafts
        # Plain chunks differ only in their text, so the rest is encoded once.
        self._around = [self._chunk(self._bare(each.index)).rpartition(b'""')[::2] for each in choices if self.streamed]

    @abstractmethod
    def _bare(self, index: int) -> ChatDelta | TextChoice:
        """A chunk's choice with empty text."""

    @abstractmethod
    def _pieces(self, choice: Generation, text: str) -> Sequence[ChatDelta | TextChoice]: ...

    @abstractmethod
    def _whole(self, choice: Generation) -> ChatChoice | TextChoice: ...

    def _finish(self, choice: Generation) -> Finish | None:
        return choice.stream.finish_reason

    def whole(self) -> Completion[Any]:
        choices = [self._whole(choice) for choice in self.choices]
        return Completion(self.name, self.whole_object, self._created, self._model, choices, self._usage())

    def events(self, choice: Generation, text: str, drafted: bool = False) -> bytes:
        if self._plain and not choice.finished:
            before, after = self._around[choice.index]
            return before + encode(text) + after if text else b""
        events = b""
        for piece in self._pieces(choice, text):
            piece.drafted = drafted if self.marks_drafts else UNSET
            events += self._chunk(piece)
        if choice.finished:
            last = self._bare(choice.index)
            last.finish_reason = self._finish(choice)
            events += self._chunk(last)
        return events

    def closing(self) -> bytes:
        if not self._include_usage:
            return b""
        return event(Completion(self.name, self.chunk_object, self._created, self._model, [], self._usage()))

    def _chunk(self, piece: ChatDelta | TextChoice) -> bytes:
        usage = None if self._include_usage else UNSET
        return event(Completion(self.name, self.chunk_object, self._created, self._model, [piece], usage))

    def _new_scores(self, choice: Generation) -> tuple[list[int], list[Logprobs]]:
        new = slice(self._scored[choice.index], len(choice.stream.tokens))
        self._scored[choice.index] = new.stop
        return choice.stream.tokens[new], choice.logprobs[new]

    def _usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        choices = self.choices
        groups = [choices[start : start + self._n] for start in range(0, len(choices), self._n)]
        prompt = sum(len(group[0].request.prompt) for group in groups)
        cached = sum(min(each.last.cached_tokens for each in group) for group in groups)
        completion = sum(len(each.stream.tokens) for each in choices)
        accepted = sum(each.accepted for each in choices)
        details = CompletionDetails(accepted, sum(each.last.drafted for each in choices) - accepted)
        return Usage(prompt, completion, prompt + completion, PromptDetails(cached), details)


class ChatFormat(_OpenAIFormat):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        body: OpenAIBody,
        choices: list[Generation],
        tokenizer: Tokenizer,
        model: str,
        thinking: Thinking,
        use: ToolUse | None,
    ) -> None:
        super().__init__(body, choices, tokenizer, model, plain=thinking is Thinking.NEVER and use is None)
        self._parsers = [ReplyParser(thinking, use) for _ in choices]
        self._calls = [0] * len(choices)

    def opening(self) -> bytes:
        return b"".join(self._chunk(ChatDelta(each.index, AssistantMessage("assistant", ""))) for each in self.choices)

    def _bare(self, index: int) -> ChatDelta:
        return ChatDelta(index, AssistantMessage(content=""))

    def _pieces(self, choice: Generation, text: str) -> list[ChatDelta]:
        index = choice.index
        deltas = self._parsers[index].push(text, choice.finished)
        pieces = [ChatDelta(index, self._message(index, delta)) for delta in deltas]
        if (scores := self._logprobs(choice)) and scores.content:
            pieces = pieces or [self._bare(index)]
            pieces[0].logprobs = scores
        return pieces

    def _message(self, index: int, delta: Delta) -> AssistantMessage:
        if delta.kind == "content":
            return AssistantMessage(content=delta.text)
        if delta.kind == "reasoning":
            return AssistantMessage(reasoning_content=delta.text)
        if delta.kind == "call":
            call = _new_call(delta.text, "")
            self._calls[index] += 1
        else:
            call = ToolCall(function=FunctionCall(arguments=delta.text))
        call.index = self._calls[index] - 1
        return AssistantMessage(tool_calls=[call])

    def _whole(self, choice: Generation) -> ChatChoice:
        parts = Parts().add(self._parsers[choice.index].push(choice.stream.text, final=True))
        calls = [_new_call(call.name, call.arguments) for call in parts.calls]
        self._calls[choice.index] = len(calls)
        content = parts.content or (None if calls else "")
        message = AssistantMessage("assistant", content, parts.reasoning or UNSET, calls or UNSET)
        return ChatChoice(choice.index, message, self._logprobs(choice), self._finish(choice))

    def _logprobs(self, choice: Generation) -> ChatLogprobs | None:
        return logprobs.for_chat(self._tokenizer, *self._new_scores(choice)) if self._scoring else None

    def _finish(self, choice: Generation) -> Finish | None:
        reason = choice.stream.finish_reason
        return "tool_calls" if reason == "stop" and self._calls[choice.index] else reason


class CompletionFormat(_OpenAIFormat):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self, body: OpenAIBody, choices: list[Generation], tokenizer: Tokenizer, model: str, echoed: list[Prompt]
    ) -> None:
        super().__init__(body, choices, tokenizer, model, plain=not echoed)
        self._unechoed = {each.index: echoed[each.index // body.n] for each in choices if echoed}
        self._offsets = [logprobs.Offsets(tokenizer) for _ in choices if self._scoring]

    def _bare(self, index: int) -> TextChoice:
        return TextChoice(index, "")

    def _pieces(self, choice: Generation, text: str) -> list[TextChoice]:
        piece = self._continue(choice, text)
        return [piece] if piece.text or (piece.logprobs and piece.logprobs.tokens) else []

    def _whole(self, choice: Generation) -> TextChoice:
        piece = self._continue(choice, choice.stream.text)
        piece.finish_reason = self._finish(choice)
        return piece

    def _continue(self, choice: Generation, text: str) -> TextChoice:
        """All that the choice has not yet sent, which at first includes an echoed prompt."""
        prompt = self._unechoed.pop(choice.index, "")
        echo = prompt if isinstance(prompt, str) else logprobs.spell(self._tokenizer, prompt)
        piece = TextChoice(choice.index, echo + text)
        if self._scoring:
            offsets = self._offsets[choice.index]
            before, scores_before = prompt_scores(choice) if prompt else ([], [])
            tokens, scores = self._new_scores(choice)
            starts = (offsets.of_prompt(before, echo) if prompt else []) + offsets.of_output(tokens)
            piece.logprobs = logprobs.for_text(self._tokenizer, before + tokens, [*scores_before, *scores], starts)
        return piece


def _new_call(name: str, arguments: str) -> ToolCall:
    function = FunctionCall(name=name, arguments=arguments)
    return ToolCall(id=f"call_{uuid.uuid4().hex[:24]}", type="function", function=function)
