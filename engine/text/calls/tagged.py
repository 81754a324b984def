"""What the formats share whose calls open with a tag: finding calls among the content, and the grammar around them."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from engine.text.calls.base import CallForm, Calls, Tool, ToolUse
from engine.text.deltas import Sink
from engine.text.lark import Lark
from engine.text.reader import SPACE, Parsing, Reader, Trimmer


class TaggedForm(CallForm):
    """Each call lies between two tags, and in some formats all of a reply's calls lie between two more."""

    call_open: ClassVar[str]
    call_close: ClassVar[str] = ""
    section_open: ClassVar[str] = ""
    section_close: ClassVar[str] = ""
    separator: ClassVar[str] = ""
    """What the chat template writes between two calls."""
    section_margin: ClassVar[str] = ""
    """What the chat template writes just inside the section's tags."""
    bare_opening: ClassVar[str] = ""
    """How a call starts when the model forgets its opening tag."""
    bare_is_content: ClassVar[bool] = False
    """Whether ordinary content may start in that way too. A grammar must then leave it free, so it is no call."""

    @abstractmethod
    def read_call(self, reader: Reader, sink: Sink, use: ToolUse) -> Parsing[bool]:
        """Read what lies between a call's tags. If it is no call, return false, having emitted nothing."""

    @abstractmethod
    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        """What lies between a call's tags."""

    @abstractmethod
    def call_rule(self, lark: Lark, tool: Tool, use: ToolUse) -> str:
        """The grammar of what lies between a call's tags."""

    def bare_call_rule(self, lark: Lark, tool: Tool, use: ToolUse) -> str:
        """The grammar from after `bare_opening` to the closing tag."""
        return self.call_rule(lark, tool, use)

    @property
    def opening(self) -> str:
        return self.section_open or self.call_open

    @property
    def closing(self) -> str:
        return self.section_close or self.call_close

    def read(self, reader: Reader, sink: Sink, use: ToolUse) -> Parsing[None]:
        reads_bare = self.bare_opening and not (self.bare_is_content and use.needs_grammar)
        openings = (self.opening, self.bare_opening) if reads_bare else (self.opening,)
        content = Trimmer(sink.content, SPACE)
        last_call_end = None
        while opening := (yield from reader.until(openings, content)):
            start = reader.position
            is_doubtful = opening != self.opening and self.bare_is_content
            read = self.read_whole_calls if is_doubtful else self.read_calls
            if reader.may_backtrack and (yield from read(reader, sink, use)):
                yield from reader.span(SPACE)
                last_call_end = reader.position
                if not content.started:
                    content.take_padding()
            else:
                reader.seek(start)
                content(reader.read(len(opening)))
        # Whitespace before a call is kept only if it separates two runs of content.
        if reader.position != last_call_end:
            content.flush()

    def read_calls(self, reader: Reader, sink: Sink, use: ToolUse) -> Parsing[bool]:
        """Read from an opening tag to its closing tag. If there is no call, return false, having emitted nothing."""
        yield from reader.take(self.section_open)
        found = False
        while True:
            start = reader.position
            yield from reader.take_after_space(self.call_open)
            if not (yield from self.read_call(reader, sink, use)):
                reader.seek(start)
                break
            found = True
            yield from reader.span(SPACE)
            if (yield from reader.drop(self.call_close)) and not self.section_open:
                break
        if found and self.section_close:
            yield from reader.span(SPACE)
            yield from reader.drop(self.section_close)
        return found

    def read_whole_calls(self, reader: Reader, sink: Sink, use: ToolUse) -> Parsing[bool]:
        """As `read_calls`, where a call is unexpected: it counts only if it is closed, and is not emitted before."""
        start = reader.position
        held = Sink()
        if not (yield from self.read_calls(reader, held, use)):
            return False
        if not reader.since(start).rstrip().endswith(self.closing):
            return False
        held.move_to(sink)
        return True

    def write(self, calls: Calls) -> str:
        written = [self.call_open + self.write_call(name, arguments) + self.call_close for name, arguments in calls]
        inside = self.section_margin + self.separator.join(written) + self.section_margin
        return self.section_open + inside + self.section_close

    def rule(self, lark: Lark, use: ToolUse, with_text: bool) -> str:
        def tag(text: str) -> str:
            return lark.marker(text) if text else ""

        body = lark.one_of(self.call_rule(lark, tool, use) for tool in use.tools.values())
        call = f"{body} {tag(self.call_close)}"
        separator = f"{lark.text(self.separator)}?" if self.separator else ""
        more = f"({separator} {tag(self.call_open)} {call})*" if use.parallel else ""
        margin = lark.text(self.section_margin) if self.section_margin else ""
        section_end = f"{margin} {tag(self.section_close)}"
        first_tag = f"{margin} {tag(self.call_open)}" if self.section_open else ""
        after_opening = f"{first_tag} {call} {more} {section_end}"
        if not with_text:
            return f"{tag(self.opening)} {after_opening}"
        if self.bare_is_content or not self.bare_opening:
            return lark.one_of([lark.without(self.opening), f"{lark.through(self.opening)} {after_opening}"])
        after_bare = lark.one_of(self.bare_call_rule(lark, tool, use) for tool in use.tools.values())
        after_bare_call = f"{tag(self.call_close)} {more} {section_end}"
        return lark.one_of(
            [
                lark.without(self.opening, self.bare_opening),
                f"{lark.through(self.opening, self.bare_opening)} {after_opening}",
                f"{lark.through(self.bare_opening, self.opening)} {after_bare} {after_bare_call}",
            ]
        )
