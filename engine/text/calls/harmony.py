"""Harmony, the format of gpt-oss. A reply is a series of messages, and each one's header says what it is:

<|channel|>analysis<|message|>REASONING<|end|>
<|start|>assistant<|channel|>final<|message|>CONTENT
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>JSON

The prompt holds the first `<|start|>assistant`. A call ends with a stop token, so a reply makes at most one.
"""

import re

from engine.text.calls.base import LONGEST_NAME, CallForm, Calls, Tool, ToolUse, dump
from engine.text.calls.json_call import read_arguments
from engine.text.deltas import Sink
from engine.text.lark import Lark
from engine.text.reader import Parsing, Reader, discard

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"

_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


class Harmony(CallForm):
    names = ("gpt-oss", "openai")
    markers = (START, CHANNEL, CONSTRAIN, MESSAGE, END)

    def recognises(self, template: str) -> bool:
        return CHANNEL in template and MESSAGE in template

    def read(self, reader: Reader, sink: Sink, use: ToolUse) -> Parsing[None]:
        return read_messages(reader, sink, use)

    def write(self, calls: Calls) -> str:
        written = [f"{CHANNEL}commentary to=functions.{name} json{MESSAGE}{dump(each)}" for name, each in calls]
        return f"{END}{START}assistant".join(written)

    def rule(self, lark: Lark, use: ToolUse, with_text: bool) -> str:
        call = lark.one_of(_call_rule(lark, tool) for tool in use.tools.values())
        if not with_text:
            return call
        final = f"{header_rule(lark, 'final')} {lark.without(END)}"
        return f"({message_rule(lark, 'commentary')})? {lark.one_of([call, final])}"


def read_messages(reader: Reader, sink: Sink, use: ToolUse | None) -> Parsing[None]:
    """Read a whole reply. Text without a header is content."""
    while (header := (yield from _read_header(reader))) is not None:
        recipient = _RECIPIENT.search(header)
        tool = use.find(recipient[1]) if use and recipient else None
        if tool is not None:
            sink.call(tool.name)
            yield from read_arguments(reader, sink, (END, START))
            yield from reader.until((END, START), discard)
        elif f"{CHANNEL}final" in header:
            break
        else:
            yield from reader.until((END,), sink.reasoning if f"{CHANNEL}analysis" in header else sink.content)
        yield from reader.take(END)
    # The answer runs to the end of the reply, so that it may quote the tags.
    while (yield from reader.until((END,), sink.content)):
        reader.read(len(END))
        if (yield from reader.peek()):
            sink.content(END)


def header_rule(lark: Lark, channel: str) -> str:
    return f"{lark.marker(CHANNEL)} {lark.text(channel)} {lark.marker(MESSAGE)}"


def message_rule(lark: Lark, channel: str) -> str:
    """A message of free text, and the start of the next one."""
    return f'{header_rule(lark, channel)} {lark.through(END)} {lark.marker(START)} "assistant"'


def _call_rule(lark: Lark, tool: Tool) -> str:
    """The model writes the recipient after the channel, and its chat template writes it before."""
    channel = lark.marker(CHANNEL)
    recipient = f" to=functions.{tool.name}"
    recipient_last = f"{channel} {lark.text('commentary' + recipient)}"
    recipient_first = f'{lark.text(recipient)} {channel} "commentary"'
    content_type = f'(" " {lark.marker(CONSTRAIN)}? "json")?'
    arguments = lark.json(tool.parameters, tool.strict)
    return f"({recipient_last} | {recipient_first}) {content_type} {lark.marker(MESSAGE)} {arguments}"


def _read_header(reader: Reader) -> Parsing[str | None]:
    """Read through `<|message|>`. If no header comes next, read nothing and return `None`."""
    start = reader.position
    if not (yield from reader.take_after_space(START, CHANNEL, "to=")):
        return None
    while reader.position - start < 2 * LONGEST_NAME:
        yield from reader.span_until("<", LONGEST_NAME)
        if (yield from reader.take(MESSAGE)):
            return reader.since(start)
        if not (yield from reader.peek()):
            return None  # the reply was cut short in the header, which is not content
        reader.read(1)
    reader.seek(start)
    return None
