"""Converts the input items of the Responses API to chat turns."""

# ruff: noqa: RUF012  (msgspec copies a struct's empty defaults)

import base64
from typing import Literal

from engine.errors import RequestError
from raydeploy.api.dialects.agents import Json, Turn, omitted
from raydeploy.api.dialects.fields import LenientBody, convert_body
from raydeploy.api.dialects.responses.tools import ITEMS_WITH_TOOLS, function_name

Content = str | list[Json]

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_PACKED_PREFIX = "outrider."


class GivenItem(LenientBody, kw_only=True):
    type: str = "message"


class GivenMessageItem(LenientBody, kw_only=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content | None = None


class GivenPart(LenientBody, kw_only=True):
    type: str
    text: str | None = None
    refusal: str = ""


class GivenReasoning(LenientBody, kw_only=True):
    content: Content = []
    summary: Content = []
    encrypted_content: str = ""


class GivenCall(LenientBody, kw_only=True):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | Json = "{}"
    input: str = ""
    """A custom tool has this in place of `arguments`."""


class GivenCallOutput(LenientBody, kw_only=True):
    call_id: str
    output: Content = ""


def pack_reasoning(text: str) -> str:
    """For `encrypted_content`, the only part of a reasoning item that some clients send back. It is not encrypted."""
    return _PACKED_PREFIX + base64.b64encode(text.encode()).decode()


def read_history(items: str | list[Json]) -> list[Turn]:
    if isinstance(items, str):
        return [Turn("user", [items])]
    turns: list[Turn] = []
    for index, item in enumerate(items):
        _add_item(turns, item, f"input[{index}]")
    if not turns:
        raise RequestError("input holds no message; give at least one", "input")
    return turns


def _add_item(turns: list[Turn], item: Json, where: str) -> None:
    kind = convert_body(item, GivenItem, where).type
    if kind == "message":
        message = convert_body(item, GivenMessageItem, where)
        if message.content is None and message.role != "assistant":
            raise RequestError(f"{where}.content is required", f"{where}.content")
        texts = _texts(message.content or [], f"{where}.content")
        if message.role == "assistant":
            _assistant_turn(turns, is_call=False).texts += texts
        else:
            turns.append(Turn(message.role, texts))
    elif kind == "reasoning":
        if reasoning := _reasoning(convert_body(item, GivenReasoning, where), where):
            _assistant_turn(turns, is_call=False).reasoning += reasoning
    elif kind in ("function_call", "custom_tool_call"):
        call = convert_body(item, GivenCall, where)
        arguments = call.arguments if kind == "function_call" else {"input": call.input}
        _assistant_turn(turns, is_call=True).add_call(call.call_id, function_name(call.name, call.namespace), arguments)
    elif kind in ("function_call_output", "custom_tool_call_output"):
        result = convert_body(item, GivenCallOutput, where)
        texts = _texts(result.output, f"{where}.output", from_tool=True)
        turns.append(Turn("tool", texts, tool_call_id=result.call_id))
    elif kind == "item_reference":
        raise RequestError(
            f"{where} refers to a stored item, but this server stores none; send the item itself, "
            "which most clients do if store is false",
            where,
        )
    elif kind not in ITEMS_WITH_TOOLS and not _is_hosted_tool_record(kind):
        raise RequestError(f"{where} has the type {kind!r:.40}, which is not supported", f"{where}.type")


def _is_hosted_tool_record(kind: str) -> bool:
    """Such items are left in a history that began with another provider. The model is not offered their tools."""
    return kind.endswith(("_call", "_call_output")) or kind.startswith("mcp_")


def _assistant_turn(turns: list[Turn], is_call: bool) -> Turn:
    """The turn that an assistant's item belongs to. One reply comes back as several items, which are joined again."""
    last = turns[-1] if turns else None
    # Text with no calls after it was the end of a reply.
    if last is not None and last.role == "assistant" and (is_call or last.calls or not last.texts):
        return last
    turns.append(Turn("assistant"))
    return turns[-1]


def _reasoning(item: GivenReasoning, where: str) -> list[str]:
    """The full text if it came back, in either field, or else the summary. Another provider's secret is skipped."""
    if item.content:
        return _texts(item.content, f"{where}.content")
    if not item.encrypted_content.startswith(_PACKED_PREFIX):
        return _texts(item.summary, f"{where}.summary")
    try:
        return [base64.b64decode(item.encrypted_content.removeprefix(_PACKED_PREFIX), validate=True).decode()]
    except ValueError:
        param = f"{where}.encrypted_content"
        raise RequestError(f"{param} is damaged; send it back as it came, or leave it out", param) from None


def _texts(content: Content, where: str, from_tool: bool = False) -> list[str]:
    if isinstance(content, str):
        return [content]
    texts = []
    for index, given in enumerate(content):
        path = f"{where}[{index}]"
        part = convert_body(given, GivenPart, path)
        if part.type in _TEXT_PARTS:
            if part.text is None:
                raise RequestError(f"{path}.text is required", f"{path}.text")
            texts.append(part.text)
        elif part.type == "refusal":
            texts.append(part.refusal)
        elif from_tool:
            texts.append(omitted(part.type.removeprefix("input_")))
        else:
            raise RequestError(f"{path} has the type {part.type!r:.40}, which is not supported; send only text", path)
    return texts
