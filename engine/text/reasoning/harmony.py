"""The reasoning of gpt-oss: messages on Harmony's `analysis` channel. `calls/harmony.py` describes the format."""

from engine.text.calls import ToolUse
from engine.text.calls.harmony import CHANNEL, END, MESSAGE, START, Harmony, header_rule, message_rule, read_messages
from engine.text.deltas import Sink
from engine.text.lark import Lark
from engine.text.reader import Parsing, Reader
from engine.text.reasoning.base import ReasoningForm, Thinking


class HarmonyAnalysis(ReasoningForm):
    names = ("gpt-oss", "openai_gptoss")
    markers = Harmony.markers
    efforts = ("low", "medium", "high")

    def recognises(self, template: str) -> bool:
        return Harmony().recognises(template)

    def after(self, prompt: str, prefill: str) -> Thinking:
        return Thinking.NEVER if prefill or prompt.endswith(MESSAGE) else Thinking(self)

    def skip(self, prompt: str) -> str:
        return f"{CHANNEL}analysis{MESSAGE}{END}{START}assistant"

    def read(self, reader: Reader, sink: Sink, begun: bool, use: ToolUse | None) -> Parsing[None]:
        # The answer has a header too, which must go even if there are no tools, so this reads the whole reply.
        return read_messages(reader, sink, use)

    def rule(self, lark: Lark, begun: bool, calls: str | None, content: str | None) -> str:
        final = content and f"{header_rule(lark, 'final')} {content}"
        return f"({message_rule(lark, 'analysis')})? {lark.one_of(filter(None, (calls, final)))}"
