"""What the Responses and Messages APIs share.

Both ignore unknown fields, have one choice, and give a reply as a list of blocks: reasoning, text and tool calls.
"""

# ruff: noqa: RUF012  (msgspec copies a struct's empty defaults)

import uuid
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from engine.text.grammar import Constraint
from engine.text.reply import Delta, ReplyParser
from raydeploy.api.client.generation import Generation
from raydeploy.api.dialects.base import CacheSalt, Format, Priority
from raydeploy.api.dialects.conversation import Message, OfferedTool, ToolChoice
from raydeploy.api.dialects.neutral import Chat, NeutralRequest, Plan
from raydeploy.api.dialects.sampling import Given, Sampling

Json = dict[str, Any]
ToolName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:/-]+$(?!\n)", max_length=128)]
BlockKind = Literal["reasoning", "content", "call"]


class AgentBody(Sampling, kw_only=True):
    """Chat's extensions work here too, so that an evaluation can fix its seed in any dialect."""

    model: str = "default"
    n: Literal[1] = 1
    stream: bool = False
    min_tokens: int = 0
    seed: int | None = None
    chat_template_kwargs: dict[str, Any] = {}
    cache_salt: CacheSalt | None = None
    priority: Priority = 0

    ignores_unknown = True

    def _request(
        self, chat: Chat, defaults: Mapping[str, Any], constraints: list[Constraint], **own: Given
    ) -> NeutralRequest:
        params = self.params(
            defaults, min_tokens=Given("min_tokens", self.min_tokens), seed=Given("seed", self.seed), **own
        )
        return NeutralRequest(
            model=self.model,
            source=chat,
            params=params,
            constraint=self.constraint(*constraints),
            cache_salt=self.cache_salt,
            priority=self.priority,
        )


@dataclass
class Turn:
    """One message of a conversation, while it is being gathered from items or blocks."""

    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    tool_call_id: str | None = None

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        self.calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def to_message(self) -> Message:
        """Texts are joined by newlines, as the parts of a chat message are."""
        message = {
            "role": self.role,
            "content": "\n".join(self.texts),
            "reasoning_content": "\n".join(self.reasoning) or None,
            "tool_calls": self.calls or None,
            "tool_call_id": self.tool_call_id,
        }
        return msgspec.convert(message, Message)


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> OfferedTool:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return msgspec.convert({"type": "function", "function": function}, OfferedTool)


def forced_tool(name: str) -> ToolChoice:
    return msgspec.convert({"type": "function", "function": {"name": name}}, ToolChoice)


def omitted(kind: str) -> str:
    """Stands for an image or a file in a tool's result. To refuse it would end the agent's session for good."""
    return f"[{kind:.40} omitted: this model reads only text]"


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


@dataclass
class Block:
    """A run of reasoning, a run of text, or one tool call."""

    kind: BlockKind
    index: int
    id: str
    name: str = ""
    """Of the tool that is called."""
    pieces: list[str] = field(default_factory=list)
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        """For a call, its arguments as JSON."""
        return "".join(self.pieces)


class BlockFormat(Format):
    """Splits the reply into blocks. A subclass writes the events for the start, the growth and the end of each."""

    block_id_prefixes: ClassVar[Mapping[BlockKind, str]]

    def __init__(self, id_prefix: str, plan: Plan, streamed: bool) -> None:
        (self.choice,) = plan.choices
        super().__init__(id_prefix + self.choice.request.id, plan, streamed)
        self.blocks: list[Block] = []
        self._parser = ReplyParser(plan.thinking, plan.tool_use)

    @abstractmethod
    def _block_started(self, block: Block) -> bytes: ...

    @abstractmethod
    def _block_grew(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def _block_ended(self, block: Block) -> bytes: ...

    @abstractmethod
    def _finished_reply(self) -> Any:
        """The whole body, once every block has ended."""

    def whole(self) -> Any:
        # The same code splits a whole reply and a stream, so the two cannot differ.
        self.events(self.choice, self.choice.stream.text)
        return self._finished_reply()

    def events(self, choice: Generation, text: str, drafted: bool = False) -> bytes:
        deltas = self._parser.push(text, choice.finished, choice.stream.stopped)
        events = b"".join(map(self._add, deltas))
        if choice.finished:
            if not self.blocks:  # many clients read the first block without checking that there is one
                events += self._start("content")
            events += self._end_block(cut_short=choice.stream.finish_reason != "stop")
        return events

    def _add(self, delta: Delta) -> bytes:
        if delta.kind == "call":
            return self._start("call", delta.text)
        events = b""
        if delta.kind != "arguments" and (not self.blocks or self.blocks[-1].kind != delta.kind):
            events = self._start(delta.kind)
        block = self.blocks[-1]
        block.pieces.append(delta.text)
        return events + self._block_grew(block, delta.text)

    def _start(self, kind: BlockKind, name: str = "") -> bytes:
        events = self._end_block(cut_short=False) if self.blocks else b""
        block = Block(kind, len(self.blocks), new_id(self.block_id_prefixes[kind]), name)
        self.blocks.append(block)
        return events + self._block_started(block)

    def _end_block(self, cut_short: bool) -> bytes:
        block = self.blocks[-1]
        block.status = "incomplete" if cut_short else "completed"
        return self._block_ended(block)
