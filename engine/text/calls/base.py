"""The interface of a tool-call format, and the tools that a reply may call."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from engine.text.calls.schema import Parameters
from engine.text.deltas import Sink
from engine.text.lark import Lark
from engine.text.reader import Parsing, Reader

LONGEST_NAME = 256
"""Of a tool or a parameter. Anything longer is not taken for a name, which bounds the look-ahead."""

Calls = Sequence[tuple[str, Mapping[str, Any]]]
"""Each call's name and arguments."""


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    """The JSON schema of an object."""
    strict: bool = False

    @cached_property
    def schema(self) -> Parameters:
        return Parameters(self.parameters)


@dataclass(frozen=True)
class ToolUse:
    """The calls that one reply may make."""

    form: "CallForm"
    tools: Mapping[str, Tool]
    required: bool = False
    parallel: bool = True

    @cached_property
    def needs_grammar(self) -> bool:
        """Under a grammar the model makes no slips, so parsers then accept only what the grammar calls a call."""
        return self.required or not self.parallel or any(tool.strict for tool in self.tools.values())

    def find(self, written: str) -> Tool | None:
        """The tool that the model named. Models sometimes add quotes, spaces or OpenAI's `functions.` namespace."""
        name = written.strip().strip("\"'")
        return self.tools.get(name) or self.tools.get(name.removeprefix("functions."))


class CallForm(ABC):
    """One way of writing tool calls: how to recognise it, read it, write it and enforce it."""

    names: ClassVar[tuple[str, ...]]
    """What SGLang and vLLM call it in `--tool-call-parser`."""
    markers: ClassVar[tuple[str, ...]] = ()
    """Tags that the parser needs to see, even if the vocabulary makes them special tokens."""
    tagged: ClassVar[bool] = True
    """Whether a call can be told from JSON content by how it opens."""

    @abstractmethod
    def recognises(self, template: str) -> bool:
        """Whether a chat template with this source uses the format."""

    @abstractmethod
    def read(self, reader: Reader, sink: Sink, use: ToolUse) -> Parsing[None]:
        """Read the rest of a reply. Whatever is not a call to one of the tools is content."""

    @abstractmethod
    def write(self, calls: Calls) -> str:
        """The text of these calls, for a chat template that cannot write them itself."""

    @abstractmethod
    def rule(self, lark: Lark, use: ToolUse, with_text: bool) -> str:
        """The grammar of one call or more. `with_text` also allows free text, wherever `read` takes it for content."""

    def call_id(self, given: str, name: str, index: int) -> str:
        """The id under which the model is shown a conversation's call number `index`, given the client's id."""
        return given


def dump(value: Any) -> str:
    """JSON as chat templates write it."""
    return json.dumps(value, ensure_ascii=False)
