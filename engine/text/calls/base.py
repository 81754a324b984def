"""What the forms of tool calls share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from engine.text.lark import Lark
from engine.text.reader import SPACE, Parsing, Reader

OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    """The JSON schema of an object."""
    strict: bool = False


@dataclass(frozen=True)
class ToolUse:
    """The calls that one reply may make."""

    form: "CallForm"
    tools: Mapping[str, Tool]
    required: bool = False
    parallel: bool = True

    @property
    def needs_grammar(self) -> bool:
        return self.required or not self.parallel or any(tool.strict for tool in self.tools.values())


class Sink(Protocol):
    def reasoning(self, text: str) -> None: ...

    def content(self, text: str) -> None: ...

    def call(self, name: str) -> None: ...

    def arguments(self, text: str) -> None: ...


class CallForm(ABC):
    names: ClassVar[tuple[str, ...]]
    markers: ClassVar[tuple[str, ...]] = ()
    tagged = False
    """Whether a call can be told from JSON content by how it opens."""

    @abstractmethod
    def recognises(self, template: str) -> bool: ...

    @abstractmethod
    def read(self, reader: Reader, sink: Sink, tools: Mapping[str, Tool]) -> Parsing[None]:
        """Read the rest of a reply. Whatever is not a call to one of the tools is content."""

    @abstractmethod
    def rule(self, lark: Lark, use: ToolUse, with_text: bool) -> str:
        """One call or more. `with_text` also allows free text, wherever `read` takes it for content."""


class TaggedForm(CallForm):
    """Each call lies between `<tool_call>` and `</tool_call>`."""

    tagged = True

    @abstractmethod
    def read_call(self, reader: Reader, sink: Sink, tools: Mapping[str, Tool]) -> Parsing[bool]:
        """Read what lies between the tags. If it is no call, return false, having emitted nothing."""

    @abstractmethod
    def call_rule(self, lark: Lark, tool: Tool) -> str:
        """What lies between the tags."""

    def read(self, reader: Reader, sink: Sink, tools: Mapping[str, Tool]) -> Parsing[None]:
        while opening := (yield from reader.until(OPEN_CALL, sink.content, SPACE)):
            reader.mark()
            if (yield from self.read_call(reader, sink, tools)):
                yield from reader.skip()
                yield from reader.drop(CLOSE_CALL)
                yield from reader.skip()
            else:
                reader.rewind()
                sink.content(opening)

    def rule(self, lark: Lark, use: ToolUse, with_text: bool) -> str:
        body = f"{lark.one_of(self.call_rule(lark, tool) for tool in use.tools.values())} {lark.marker(CLOSE_CALL)}"
        more = f' ("\\n" {lark.marker(OPEN_CALL)} {body})*' if use.parallel else ""
        if with_text:
            return lark.one_of([lark.without(OPEN_CALL), f"{lark.through(OPEN_CALL)} {body}{more}"])
        return f"{lark.marker(OPEN_CALL)} {body}{more}"
