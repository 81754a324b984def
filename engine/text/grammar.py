"""From what a request asks of its reply to the llguidance grammar that the engine enforces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from engine.errors import RequestError
from engine.text.calls import ToolUse
from engine.text.lark import Lark
from engine.text.reasoning import Thinking
from engine.text.tokenizer import Tokenizer

# llguidance's time grows with the square of these two.
MAX_SCHEMA_PARTS = 10_000
MAX_REGEX_CHARACTERS = 16_384
MAX_REFERENCE_LEVELS = 1024
"""llguidance follows references by recursion, and ends the process if that overflows the stack."""


@dataclass(frozen=True)
class Constraint:
    """What the content must be: JSON of a schema, a match of a regex, or one of some strings."""

    param: str
    """The request's field, for errors."""
    schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choices: Sequence[str] = ()
    ebnf: str | None = None
    """A grammar in GBNF, whose start rule is `root`."""

    def rule(self, lark: Lark) -> str:
        if self.schema is not None:
            _check_size(self.schema, self.param)
            return lark.json(self.schema)
        if self.ebnf is not None:
            return lark.gbnf(self.ebnf)
        if self.regex is None:
            return lark.one_of(map(lark.text, self.choices))
        if len(self.regex) > MAX_REGEX_CHARACTERS:
            raise RequestError(
                f"{self.param} has {len(self.regex)} characters; the limit is {MAX_REGEX_CHARACTERS}", self.param
            )
        return lark.regex(self.regex)


class Grammars:
    """Making one takes up to a second, and so may `build`. Neither belongs on an event loop."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        from llguidance.hf import from_tokenizer  # imports transformers

        self._vocabulary: LLTokenizer | None = None
        try:
            # Slices speed up masks, of which only one is computed here for each grammar.
            self._vocabulary = from_tokenizer(tokenizer.hf, slices=[])
        except ValueError as error:  # such a model still serves free text
            self._problem = str(error)

    def build(
        self, constraint: Constraint | None, use: ToolUse | None = None, thinking: Thinking = Thinking.NEVER
    ) -> str | None:
        """A grammar that is known to compile, or `None` if the reply is free."""
        if constraint is None and (use is None or not use.needs_grammar):
            return None
        param = "tools" if constraint is None else constraint.param
        if self._vocabulary is None:
            raise RequestError(f"{param} cannot be enforced with this model's tokenizer: {self._problem:.200}", param)
        lark = Lark(self._vocabulary)
        calls = None
        content = None
        if use is not None:
            for tool in use.tools.values():
                _check_size(tool.parameters, "tools")
            calls = use.form.rule(lark, use, with_text=constraint is None and not use.required)
            self._check(lark.grammar(calls), "tools")
        if constraint is not None and not (use and use.required):
            if use is not None and not use.form.tagged:
                raise RequestError(
                    f"this model's tool calls look like content, so {param} cannot be used with optional tools", param
                )
            content = constraint.rule(lark)
            # Alone, since free reasoning before it would hide an answer that cannot begin.
            self._check(lark.grammar(content), param)
        return lark.grammar(thinking.rule(lark, calls, content))

    def _check(self, grammar: str, param: str) -> None:
        assert self._vocabulary is not None
        try:
            matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
            matcher.compute_bitmask()
            problem = matcher.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            reason = "nothing satisfies it" if problem.startswith("NoExtension") else " ".join(problem.split())
            raise RequestError(f"{param} cannot be enforced: {reason:.400}", param)


def _check_size(schema: Mapping[str, Any], param: str) -> None:
    """A chain of references passes each target once, so the sum of their depths bounds its own."""
    parts, depths = 0, dict[tuple[int, str], int]()
    pending: list[tuple[Any, int, int]] = [(schema, 1, 0)]
    while pending:
        part, depth, scope = pending.pop()
        if isinstance(part, Mapping):
            if (parts := parts + 1) > MAX_SCHEMA_PARTS:
                raise RequestError(f"{param} holds too many objects; the limit is {MAX_SCHEMA_PARTS} a schema", param)
            if isinstance(part.get("$id", part.get("id")), str):
                scope = parts  # below here, the same reference may name another target
            if isinstance(target := part.get("$ref"), str):
                depths[scope, target] = max(depth, depths.get((scope, target), 0))
            part = part.values()
        pending += [(each, depth + 1, scope) for each in part if isinstance(each, Mapping | list | tuple)]
    if (levels := sum(depths.values())) > MAX_REFERENCE_LEVELS:
        raise RequestError(
            f"{param} has references whose depths add up to {levels} levels; the limit is {MAX_REFERENCE_LEVELS}",
            param,
        )
