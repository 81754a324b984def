"""What the formats share that put each parameter's value, unescaped, between tags.

A value may itself contain the format's tags, and a model may forget a closing tag, so a tag does not always mean
what it says. A closing tag ends its value at once if the next parameter or the end of the call follows it. Any other
tag that could end the value does so only if no spare closing tag comes later in the reply.
"""

import re
from abc import abstractmethod
from enum import Enum, auto
from typing import ClassVar

from engine.text.calls.base import Tool, ToolUse, dump
from engine.text.calls.loose_json import read_json
from engine.text.calls.schema import Value
from engine.text.calls.tagged import TaggedForm
from engine.text.calls.values import NULL_WORDS, ValueWriter, is_unquoted, json_rule, parameter_rules
from engine.text.deltas import Sink
from engine.text.lark import Lark
from engine.text.reader import SPACE, Emit, Parsing, Reader, discard

_NAME = re.compile(r"[A-Za-z0-9_.:/-]+")


class ParameterForm(TaggedForm):
    key_open: ClassVar[str]
    value_close: ClassVar[str]
    body_close: ClassVar[str] = ""
    """A tag that ends the parameters, before `call_close`."""
    margin: ClassVar[str] = ""
    """What the chat template writes on each side of a value, and after its closing tag."""
    forbidden_in_keys: ClassVar[str]

    @abstractmethod
    def read_name(self, reader: Reader) -> Parsing[str]:
        """Read the tool's name, after `call_open`. Returns "" if there is none."""

    @abstractmethod
    def read_key(self, reader: Reader) -> Parsing[str]:
        """Read from after `key_open` to the start of the value. Returns the key, or "" if there is none."""

    @abstractmethod
    def key_rule(self, lark: Lark, key: str) -> str:
        """The grammar from `key_open` to the start of the value."""

    def read_string_flag(self, reader: Reader) -> Parsing[bool]:
        """Read what a format has between a key and its value. Returns whether that says that the value is a string."""
        yield from ()
        return False

    def read_call(self, reader: Reader, sink: Sink, use: ToolUse) -> Parsing[bool]:
        tool = use.find((yield from self.read_name(reader)))
        if tool is None:
            return False
        sink.call(tool.name)
        yield from _Arguments(self, reader, tool, use).read(sink.arguments)
        return True

    def parameters_rule(self, lark: Lark, tool: Tool, use: ToolUse) -> str:
        """The parameters in any order, since models often depart from the schema's."""

        def rule(key: str) -> str:
            return f"{self.key_rule(lark, key)} {self._value_rule(lark, tool, key, use)}"

        return lark.any_order(*parameter_rules(tool, self.forbidden_in_keys, rule))

    def _value_rule(self, lark: Lark, tool: Tool, key: str, use: ToolUse) -> str:
        value = tool.schema.value(key)
        margin = lark.text(self.margin) if self.margin else ""
        closing = f"{lark.marker(self.value_close)} {margin}"
        # A grammar that is there only for structured output is unknown to the parser, which then keeps any quotes.
        is_free = "string" in value.open_types and (is_unquoted(value) or not use.needs_grammar)
        if not is_free and not is_unquoted(value):
            return f"{json_rule(lark, tool, key)} {margin} {closing}"
        if not is_free:
            options = [each for each in value.options if each is not None]
            options += NULL_WORDS if "null" in value.types else ()
            # With its margin, no option is the start of another.
            return f"{lark.one_of(lark.text(each + self.margin) for each in options)} {closing}"
        if lark.marker(self.value_close) == lark.text(self.value_close):
            return lark.through(self.value_close + self.margin)  # so the value may mention the tag within a line
        return f"{lark.through(self.value_close)} {margin}"


class _Verdict(Enum):
    """Whether a tag inside a value ends it."""

    TEXT = auto()
    END = auto()
    DOUBTFUL = auto()


class _Arguments:
    """Reads the parameters of one call."""

    def __init__(self, form: ParameterForm, reader: Reader, tool: Tool, use: ToolUse) -> None:
        self._form = form
        self._reader = reader
        self._tool = tool
        self._use = use
        self._seen: set[str] = set()
        self._endings = tuple(filter(None, (form.body_close, form.call_close, form.section_close)))
        self._openings = tuple(dict.fromkeys(filter(None, (form.opening, form.call_open, form.bare_opening))))
        self._tags = (form.value_close, form.key_open, *self._endings, *self._openings)
        self._on_own_lines = False  # whether the current value is laid out with margins, as the template does it

    def read(self, emit: Emit) -> Parsing[None]:
        form = self._form
        reader = self._reader
        emit("{")
        comma = ""
        while (yield from reader.take_after_space(form.key_open)):
            key = yield from form.read_key(reader)
            if not key:  # a value without a name cannot be passed on
                yield from reader.until((form.key_open, *self._endings), discard)
                continue
            self._seen.add(key)
            is_string = yield from form.read_string_flag(reader)
            self._on_own_lines = bool((yield from reader.take(form.margin)))
            prefix = f"{comma}{dump(key)}: "
            value = self._tool.schema.value(key)
            if self._use.needs_grammar and not is_unquoted(value):
                emit(prefix)
                if not (yield from read_json(reader, emit, (form.value_close,))):
                    return
                yield from reader.take_after_space(form.value_close)
                comma = ", "
                continue
            if is_string and "string" in value.types and not self._use.needs_grammar:
                value = Value(types={"string"})
            writer = ValueWriter(emit, prefix, value)
            text = _WithoutLastMargin(writer, form.margin)
            if not (yield from (self._read_enforced(text) if self._use.needs_grammar else self._read_value(text))):
                return  # cut short, which the unfinished JSON shows
            if writer.finish():
                comma = ", "
        yield from reader.span(SPACE)
        if not (yield from reader.at(*self._endings, *self._openings)):
            for tag in (form.key_open, *self._endings):
                yield from reader.drop(tag)  # the start of one, at the very end
            if not (yield from reader.peek()) and not reader.stopped:
                return
        yield from reader.take(form.body_close)
        emit("}")

    def _read_enforced(self, text: "_WithoutLastMargin") -> Parsing[bool]:
        """Under a grammar, a value ends exactly where the grammar ended it."""
        closing = self._form.value_close + self._form.margin
        yield from self._reader.until((closing,), text)
        return bool((yield from self._reader.take(closing)))

    def _read_value(self, text: "_WithoutLastMargin") -> Parsing[bool]:
        """Read a value and its closing tag, if it has one. Returns false if the reply was cut short inside it."""
        reader = self._reader
        in_example = False  # whether the value is quoting a call, whose tags are not ours
        while tag := (yield from reader.until(self._tags, text)):
            start = reader.position
            if tag in self._openings:
                in_example |= yield from self._starts_call_with_parameters()
                verdict = _Verdict.TEXT
            else:
                verdict = yield from self._judge(tag, text.at_line_start or not self._on_own_lines)
            reader.seek(start)
            if verdict is _Verdict.TEXT:
                text(reader.read(len(tag)))
                continue
            if verdict is _Verdict.DOUBTFUL or in_example:
                spare = (yield from self._find_spare_close(tag, in_example)) if reader.may_backtrack else None
                reader.seek(start)
                if spare is not None:
                    text(reader.read(spare - start))
                    in_example = False
                    continue
            yield from reader.take(self._form.value_close)
            return True
        return reader.stopped

    def _judge(self, tag: str, in_place: bool) -> Parsing[_Verdict]:
        """`in_place` says that the tag stands where the layout has room for one. Moves the reader."""
        form = self._form
        reader = self._reader
        if tag == form.key_open:
            key = yield from self._take_key()
            return _Verdict.DOUBTFUL if in_place and self._is_awaited(key) else _Verdict.TEXT
        if tag != form.value_close:
            return _Verdict.DOUBTFUL
        reader.read(len(tag))
        yield from reader.span(SPACE)
        if (yield from reader.at(form.key_open)):
            key = yield from self._take_key()
            is_next = self._is_awaited(key) or (bool(key) and not self._tool.schema.properties)
            return _Verdict.END if in_place and is_next else _Verdict.DOUBTFUL
        last_ending = ""
        for ending in self._endings:
            last_ending = (yield from reader.take_after_space(ending)) or last_ending
        yield from reader.span(SPACE)
        if not (yield from reader.peek()):
            return _Verdict.END
        is_closed = last_ending in (form.call_close, form.closing)
        return _Verdict.END if is_closed and in_place and (yield from self._starts_call()) else _Verdict.DOUBTFUL

    def _find_spare_close(self, first_tag: str, in_example: bool) -> Parsing[int | None]:
        """The position of the first later closing tag that no later parameter needs, if any. Moves the reader."""
        form = self._form
        reader = self._reader
        first_key = ""
        if first_tag == form.key_open:
            first_key = yield from self._take_key()
        else:
            reader.read(len(first_tag))
        after_first = reader.position
        num_open = 1 if first_key else 0
        last_close = None
        in_other_call = in_example
        line = _WithoutLastMargin(discard, form.margin)
        line(first_tag)
        while tag := (yield from reader.until(self._tags, line)):
            start = reader.position
            if tag == form.value_close:
                if num_open == 0:
                    return start
                num_open -= 1
                last_close = start
            elif tag == form.key_open and (key := (yield from self._take_key())):
                if key == first_key and num_open == 0 and not in_other_call:
                    return last_close  # the parameter opens for real here, so the first time it was only quoted
                follows_close = last_close is not None or first_tag == form.value_close
                if line.at_line_start or not self._on_own_lines:
                    num_open += in_other_call or follows_close or self._is_awaited(key)
                else:
                    num_open += in_other_call or (start == after_first and self._is_awaited(key))
            elif tag in self._openings:
                in_other_call |= yield from self._starts_call()
            reader.seek(start)
            line(reader.read(len(tag)))
        return None

    def _is_awaited(self, key: str) -> bool:
        return key in self._tool.schema.properties and key not in self._seen

    def _take_key(self) -> Parsing[str]:
        yield from self._reader.take(self._form.key_open)
        return (yield from self._form.read_key(self._reader))

    def _starts_call(self) -> Parsing[bool]:
        """Whether a call's tags and name come next. A value may quote a call to a tool that is not on offer."""
        reader = self._reader
        if not (yield from reader.at(*self._openings)):
            return False
        yield from reader.take(self._form.section_open)
        yield from reader.take_after_space(self._form.call_open)
        return bool(_NAME.fullmatch((yield from self._form.read_name(reader))))

    def _starts_call_with_parameters(self) -> Parsing[bool]:
        if not (yield from self._starts_call()):
            return False
        return bool((yield from self._reader.take_after_space(self._form.key_open)))


class _WithoutLastMargin:
    """Passes a value's text on, but for one margin at its very end."""

    def __init__(self, emit: Emit, margin: str) -> None:
        self._emit = emit
        self._margin = margin
        self._held = ""
        self.at_line_start = True

    def __call__(self, text: str) -> None:
        if not text:
            return
        body = text.removesuffix(self._margin)
        self._emit(self._held + body)
        self._held = text[len(body) :]
        self.at_line_start = bool(self._held)
