"""The interface of a reasoning format, and the state in which a prompt leaves the model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from engine.text.calls import ToolUse
from engine.text.deltas import Sink
from engine.text.lark import Lark
from engine.text.reader import Parsing, Reader


class ReasoningForm(ABC):
    """One way of separating reasoning from the answer."""

    names: ClassVar[tuple[str, ...]]
    """What SGLang and vLLM call it in `--reasoning-parser`."""
    markers: ClassVar[tuple[str, ...]]
    """Tags that the parser needs to see, even if the vocabulary makes them special tokens."""
    efforts: ClassVar[tuple[str, ...]] = ()
    """The levels of `reasoning_effort` that the models know, if their chat template accepts any word."""

    @abstractmethod
    def recognises(self, template: str) -> bool:
        """Whether a chat template with this source uses the format."""

    @abstractmethod
    def after(self, prompt: str, prefill: str) -> "Thinking":
        """The state at the end of `prompt`. `prefill` is the text of the message being continued, if there is one."""

    @abstractmethod
    def skip(self, prompt: str) -> str:
        """What to add to the prompt so that the model does not reason, where its template has no switch for that."""

    @abstractmethod
    def read(self, reader: Reader, sink: Sink, begun: bool, use: ToolUse | None) -> Parsing[None]:
        """Read the reasoning that opens a reply, and stop where the answer starts."""

    @abstractmethod
    def rule(self, lark: Lark, begun: bool, calls: str | None, content: str | None) -> str:
        """The grammar of a whole reply: free reasoning, and then one of the answers given."""


@dataclass(frozen=True)
class Thinking:
    """Where the prompt leaves the model: unable to reason, free to start, or already reasoning."""

    form: ReasoningForm | None = None
    begun: bool = False

    NEVER: ClassVar["Thinking"]

    def rule(self, lark: Lark, calls: str | None, content: str | None) -> str:
        """The grammar of a whole reply, from the rules for its tool calls and its content. At least one is given."""
        if self.form is None:
            return lark.one_of(filter(None, (calls, content)))
        return self.form.rule(lark, self.begun, calls, content)


Thinking.NEVER = Thinking()
