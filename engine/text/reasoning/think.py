"""Reasoning between `<think>` and `</think>`, as Qwen3, DeepSeek, GLM and many others write it."""

from typing import ClassVar

from engine.text.calls import ToolUse
from engine.text.calls.tagged import TaggedForm
from engine.text.deltas import Sink
from engine.text.lark import Lark
from engine.text.reader import SPACE, Parsing, Reader, Trimmer
from engine.text.reasoning.base import ReasoningForm, Thinking


class ThinkTags(ReasoningForm):
    """Formats that differ only in their tags are subclasses."""

    names: ClassVar[tuple[str, ...]] = (
        "qwen3",
        "qwen3-thinking",
        "deepseek-r1",
        "deepseek-v3",
        "glm45",
        "kimi_k2",
        "minimax",
        "minimax_m2",
        "nemotron_3",
    )
    opening = "<think>"
    closing = "</think>"
    markers = (opening, closing)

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

    def skip(self, prompt: str) -> str:
        if not prompt.rstrip().endswith(self.opening):
            return ""
        return f"\n{self.closing}\n\n" if prompt.endswith("\n") else self.closing

    def read(self, reader: Reader, sink: Sink, begun: bool, use: ToolUse | None) -> Parsing[None]:
        opened = yield from reader.take_after_space(self.opening)
        if not opened and not begun:
            return
        yield from reader.span("\n")
        reasoning = Trimmer(sink.reasoning, "\n")
        # A model may go straight from its reasoning to a call. A grammar would not have checked such a call.
        form = use.form if use and not use.needs_grammar and isinstance(use.form, TaggedForm) else None
        markers = (self.closing, form.opening) if form else (self.closing,)
        while marker := (yield from reader.until(markers, reasoning)):
            if marker == self.closing:
                reader.read(len(marker))
                yield from reader.span("\n")
                return
            assert form is not None and use is not None
            if (yield from self._read_calls(reader, sink, form, use)):
                return
            reasoning(reader.read(len(marker)))
        reasoning.flush()

    def rule(self, lark: Lark, begun: bool, calls: str | None, content: str | None) -> str:
        answer = lark.one_of(filter(None, (calls, content)))
        thought = f"{lark.through(self.closing)} /\\n{{1,3}}/?"  # MiniMax-M2 writes three before a call
        if begun:
            return f"{thought} {answer}"
        return f'("\\n"? {self.opening_rule(lark)} {thought})? {answer}'  # GLM-4.5 opens with a line break

    def opening_rule(self, lark: Lark) -> str:
        return lark.marker(self.opening)

    def _read_calls(self, reader: Reader, sink: Sink, form: TaggedForm, use: ToolUse) -> Parsing[bool]:
        """Read whole calls, and any closing tag after them. If the reasoning only mentions a call, read nothing."""
        found = False
        while reader.may_backtrack and (yield from reader.at(form.opening)):
            start = reader.position
            held = Sink()
            is_whole = yield from form.read_whole_calls(reader, held, use)
            # A call that the reasoning leaves unfinished could borrow the closing tags of a real one after it.
            if not is_whole or form.opening in reader.since(start).partition(self.closing)[2]:
                reader.seek(start)
                break
            held.move_to(sink)
            found = True
            yield from reader.span(SPACE)
        if found:
            yield from reader.take(self.closing)
            yield from reader.span(SPACE)
        return found
