"""Writes a grammar in llguidance's form: Lark rules, and the JSON schemas that they refer to."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

_ANY_TEXT = "/(?s:.*)/"
_JSON_SPACE = r"\x20|\n[\x20\t]{0,32}"
"""Enough to indent with. A small model that may write any whitespace often writes nothing else."""


class Lark:
    """Each method returns an expression. None uses `stop=` or `max_tokens=`, under which a matcher cannot roll back."""

    def __init__(self, vocabulary: LLTokenizer) -> None:
        self._vocabulary = vocabulary
        self._rules: list[str] = []
        self._schemas: list[dict[str, Any]] = []

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def regex(self, pattern: str) -> str:
        return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'

    def one_of(self, expressions: Iterable[str]) -> str:
        return self._rule(" | ".join(expressions))

    def marker(self, marker: str) -> str:
        """A tag such as `<think>`. No text matches a token that was added for one, so that goes by its id."""
        tokens = self._vocabulary.tokenize_str(marker, parse_special=True)
        if len(tokens) == 1 and self._vocabulary.is_special_token(tokens[0]):
            return f"<[{tokens[0]}]>"
        return self.text(marker)

    def through(self, marker: str) -> str:
        """Any text, and then the marker."""
        end = self.marker(marker)
        if end.startswith("<"):
            return self._rule(f"{self.without(marker)} {end}")
        return self._rule(f"{_ANY_TEXT} {end}", "[lazy]")

    def without(self, marker: str) -> str:
        """Any text that does not spell the marker, which a reply's parser would take for the marker's own token."""
        name = f"TEXT{len(self._rules)}"
        self._rules.append(f"{name}: {_ANY_TEXT} & ~({_ANY_TEXT} {self.text(marker)} {_ANY_TEXT})")
        return name

    def json(self, schema: Mapping[str, Any], strict: bool = True) -> str:
        """Unless `strict`, keywords that llguidance cannot enforce are passed over."""
        options = {"whitespace_pattern": _JSON_SPACE, "lenient": not strict, "coerce_one_of": not strict}
        name = f"schema{len(self._schemas)}"
        self._schemas.append({"name": name, "json_schema": {**schema, "x-guidance": options}})
        return f"@{name}"

    def gbnf(self, source: str) -> str:
        name = f"gbnf{len(self._schemas)}"
        self._schemas.append({"name": name, "lark_grammar": gbnf_to_lark(source)})
        return f"@{name}"

    def grammar(self, start: str) -> str:
        rules = "\n".join([f"start: {start}", *self._rules])
        return json.dumps({"grammars": [{"name": "reply", "lark_grammar": rules}, *self._schemas]})

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name
