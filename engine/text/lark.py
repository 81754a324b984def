"""Writes a grammar in llguidance's form: Lark rules, and the JSON schemas and GBNF grammars that they refer to."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from engine.grammar import gbnf
from engine.grammar.regex import check_optional_pairs, check_regex
from engine.grammar.schema import Schemas
from engine.grammar.vocabulary import Vocabulary

_PARAMETER_BITS = 64
"""The width of the parameter that llguidance lets a rule take."""
_ANY_TEXT = "/(?s:.*)/"


class Lark:
    """Each method returns an expression for use in a rule, or raises `UnenforceableError`.

    None uses `stop=` or `max_tokens=`: under those a matcher cannot roll back, which verifying drafts needs.
    """

    def __init__(self, vocabulary: Vocabulary, thorough: bool = False) -> None:
        """If `thorough`, each part of a schema that is not strict is compiled alone, to find the keywords to drop."""
        self._vocabulary = vocabulary
        self._schemas = Schemas(vocabulary, thorough)
        self._rules: list[str] = []
        self._subgrammars: list[dict[str, Any]] = []
        self._optional_pairs = 0
        self._forcing = True

    def text(self, text: str) -> str:
        return gbnf.lark_string(text)

    def regex(self, pattern: str) -> str:
        self._add_optional_pairs(check_regex(pattern))
        return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'

    def choice(self, texts: Iterable[str]) -> str:
        """One of some strings. A single terminal holds them all, so their number does not count against a mask."""
        return self._terminal(" | ".join(map(self.text, texts)))

    def one_of(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def rule(self, body: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def marker(self, marker: str) -> str:
        """A tag such as `<think>`. A special token, which may be the tag or a part of it, is matched by its id."""
        parts = self._vocabulary.around_special_token(marker)
        return self.text(marker) if parts is None else self._around_token(*parts)

    def through(self, marker: str, *others: str) -> str:
        """Any text that spells none of the other markers, and then the marker."""
        parts = self._vocabulary.around_special_token(marker)
        if parts is None:
            return self.rule(f"{self.without(*others) if others else _ANY_TEXT} {self.text(marker)}", "[lazy]")
        before, token, after = parts
        text = self.without(marker, *others)
        if before:  # the lexer is greedy, so the text has to take in the start of the marker
            text = self._terminal(f"{text} & ({_ANY_TEXT} {self.text(before)})")
        return self.rule(f"{text} {self._around_token('', token, after)}")

    def without(self, *markers: str) -> str:
        """Any text that does not spell a marker, which a reply's parser would take for the marker's own token."""
        spelt = " | ".join(map(self.text, markers))
        return self._terminal(f"{_ANY_TEXT} & ~({_ANY_TEXT} ({spelt}) {_ANY_TEXT})")

    def any_order(self, required: Sequence[str], optional: Sequence[str], separator: str = "") -> str:
        """Each required expression once and each optional one at most once, in any order."""
        items = [*required, *optional]
        if not items:
            return '""'
        if len(items) > _PARAMETER_BITS:
            # Too many to keep count of, so the required ones keep their order, and optional ones may repeat.
            spare = self.one_of(optional) if optional else None
            spares = f"({separator} {spare})*" if spare else ""
            if not required:
                return f"({spare} {spares})?"
            leading = f"({spare} {separator})*" if spare else ""
            return f"{leading} {f' {spares} {separator} '.join(required)} {spares}"
        # The rule's parameter has one bit for each expression, which is set once that one is written.
        name = f"rule{len(self._rules)}"
        options = [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        for bit, item in enumerate(items):
            options.append(f"{separator} {item} {name}::set_bit({bit}) %if bit_clear({bit})")
        self._rules.append(f"{name}::_: {' | '.join(options)}")
        firsts = [f"{item} {name}::{1 << bit:#x}" for bit, item in enumerate(items)]
        return self.one_of(firsts if required else [*firsts, '""'])

    def json(self, schema: Mapping[str, Any], strict: bool = True) -> str:
        """JSON of a schema. Unless `strict`, keywords that cannot be enforced are passed over."""
        prepared, optional_pairs = self._schemas.prepare(schema, strict)
        self._add_optional_pairs(optional_pairs)
        return self._subgrammar("json_schema", prepared)

    def gbnf(self, source: str) -> str:
        translation = gbnf.translate(source)
        self._add_optional_pairs(translation.optional_pairs)
        if translation.recursive:
            # llguidance finds all the text that is forced before it computes a mask. The work budget bounds that for
            # a terminal, but not for rules, which can double the text at every level.
            self._forcing = False
        return self._subgrammar("lark_grammar", translation.lark)

    def grammar(self, start: str) -> str:
        options = [] if self._forcing else ['%llguidance {"no_forcing": true}']
        rules = "\n".join([*options, f"start: {start}", *self._rules])
        return json.dumps({"grammars": [{"name": "reply", "lark_grammar": rules}, *self._subgrammars]})

    def _around_token(self, before: str, token: int, after: str) -> str:
        pieces = (before and self.text(before), f"<[{token}]>", after and self.text(after))
        joined = " ".join(filter(None, pieces))
        return f"({joined})" if before or after else joined

    def _terminal(self, body: str) -> str:
        name = f"TEXT{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _subgrammar(self, kind: str, source: Any) -> str:
        name = f"part{len(self._subgrammars)}"
        self._subgrammars.append({"name": name, kind: source})
        return f"@{name}"

    def _add_optional_pairs(self, count: int) -> None:
        self._optional_pairs += count
        check_optional_pairs(self._optional_pairs)
