"""Converts Anthropic's messages and their content blocks to chat turns."""

# ruff: noqa: RUF012  (msgspec copies a struct's empty defaults)

from collections.abc import Iterator
from typing import Literal

from engine.errors import RequestError
from raydeploy.api.dialects.agents import Json, Turn, omitted
from raydeploy.api.dialects.fields import LenientBody, convert_body

Content = str | list[Json]

_BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code opens its system prompt with this line. It changes between requests, and would defeat prefix caching."""


class GivenMessage(LenientBody, kw_only=True):
    role: Literal["user", "assistant", "system"]
    content: Content


class GivenBlock(LenientBody, kw_only=True):
    type: str


class GivenText(LenientBody, kw_only=True):
    text: str


class GivenThinking(LenientBody, kw_only=True):
    thinking: str = ""


class GivenToolUse(LenientBody, kw_only=True):
    id: str
    name: str
    input: Json | str = {}


class GivenToolResult(LenientBody, kw_only=True):
    tool_use_id: str
    content: Content = ""
    is_error: bool = False


class GivenToolReference(LenientBody, kw_only=True):
    tool_name: str


class DocumentSource(LenientBody, kw_only=True):
    type: str
    data: str = ""


class GivenDocument(LenientBody, kw_only=True):
    source: DocumentSource


def read_history(system: Content, messages: list[Json]) -> list[Turn]:
    turns = []
    system_texts = [_without_billing_header(_text(*each)) for each in _blocks(system, "system")]
    if any(system_texts):
        turns.append(Turn("system", list(filter(None, system_texts))))
    for index, given in enumerate(messages):
        message = convert_body(given, GivenMessage, f"messages[{index}]")
        where = f"messages[{index}].content"
        if message.role == "assistant":
            turns.append(_assistant_turn(message.content, where))
        else:
            turns += _input_turns(message.role, message.content, where)
    return turns


def _blocks(content: Content, where: str) -> Iterator[tuple[str, Json, str]]:
    """Each block's type, the block, and its path for errors. A string stands for one text block."""
    if isinstance(content, str):
        yield "text", {"text": content}, where
        return
    for index, block in enumerate(content):
        path = f"{where}[{index}]"
        yield convert_body(block, GivenBlock, path).type, block, path


def _assistant_turn(content: Content, where: str) -> Turn:
    turn = Turn("assistant")
    for kind, block, path in _blocks(content, where):
        if kind == "thinking":
            turn.reasoning.append(convert_body(block, GivenThinking, path).thinking)
        elif kind == "tool_use":
            call = convert_body(block, GivenToolUse, path)
            turn.add_call(call.id, call.name, call.input)
        elif not _only_anthropic_reads(kind):
            turn.texts.append(_text(kind, block, path))
    return turn


def _only_anthropic_reads(kind: str) -> bool:
    """Encrypted thinking, and the records of tools that ran on Anthropic's servers."""
    return kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result"))


def _input_turns(role: str, content: Content, where: str) -> list[Turn]:
    """Each tool result becomes a turn of its own. Templates need those directly after the calls, so text goes last."""
    results = []
    texts = []
    for kind, block, path in _blocks(content, where):
        if kind == "tool_result":
            results.append(_tool_turn(convert_body(block, GivenToolResult, path), f"{path}.content"))
        else:
            texts.append(_text(kind, block, path))
    return [*results, Turn(role, texts)] if texts or not results else results


def _tool_turn(result: GivenToolResult, where: str) -> Turn:
    texts = []
    for kind, block, path in _blocks(result.content, where):
        text = _text_or_none(kind, block, path)
        texts.append(omitted(kind) if text is None else text)
    if result.is_error:  # chat templates have no such flag
        texts = ["Error: " + "\n".join(texts)]
    return Turn("tool", texts, tool_call_id=result.tool_use_id)


def _text(kind: str, block: Json, path: str) -> str:
    text = _text_or_none(kind, block, path)
    if text is None:
        raise RequestError(f"{path} has the type {kind!r:.40}, which is not supported here; send only text", path)
    return text


def _text_or_none(kind: str, block: Json, path: str) -> str | None:
    if kind == "text":
        return convert_body(block, GivenText, path).text
    if kind == "tool_reference":
        return convert_body(block, GivenToolReference, path).tool_name
    if kind == "document":
        source = convert_body(block, GivenDocument, path).source
        return source.data if source.type == "text" else None
    return None


def _without_billing_header(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text
