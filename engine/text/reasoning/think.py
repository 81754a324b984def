"""Reasoning between `<think>` and `</think>`, as Qwen3, DeepSeek-R1, GLM and many others write it."""

from engine.text.calls import ToolUse
from engine.text.calls.base import Sink
from engine.text.lark import Lark
from engine.text.reader import Parsing, Reader
from engine.text.reasoning.base import ReasoningForm, Thinking


class ThinkTags(ReasoningForm):
    names = ("qwen3", "qwen3-thinking", "deepseek-r1", "deepseek-v3", "glm45")
    markers = ("<think>", "</think>")
    opening = "<think>"
    closing = "</think>"

    def recognises(self, template: str) -> bool:
        return self.opening in template or self.closing in template

    def after(self, prompt: str, prefill: str) -> Thinking:
        if prefill.strip():
            still_open = prefill.lstrip().startswith(self.opening) and self.closing not in prefill
            return Thinking(self, begun=True) if still_open else Thinking.NEVER
        ending = prompt.rstrip()
        if ending.endswith(self.closing):
            return Thinking.NEVER
        return Thinking(self, begun=ending.endswith(self.opening))

    def read(self, reader: Reader, sink: Sink, begun: bool, use: ToolUse | None) -> Parsing[None]:
        reader.mark()
        if not (opened := (yield from reader.take_after_space(self.opening))):
            reader.rewind()
        if opened or begun:
            yield from reader.skip("\n")
            yield from reader.until(self.closing, sink.reasoning, "\n")
            yield from reader.skip("\n")

    def rule(self, lark: Lark, begun: bool, calls: str | None, content: str | None) -> str:
        answer = lark.one_of(filter(None, (calls, content)))
        thought = f"{lark.through(self.closing)} /\\n{{1,2}}/?"
        return f"{thought} {answer}" if begun else f"({lark.marker(self.opening)} {thought})? {answer}"
