"""From what a request asks of its reply to the llguidance grammar that the engine enforces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from engine.errors import RequestError
from engine.text.calls import ToolUse
from engine.text.lark import Lark
from engine.text.reply import CLOSE_THOUGHT, OPEN_THOUGHT, Thinking
from engine.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Constraint:
    """What the content must be: JSON of a schema, a match of a regex, or one of some strings."""

    param: str
    """The request's field, for errors."""
    schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choices: Sequence[str] = ()

    def rule(self, lark: Lark) -> str:
        if self.schema is not None:
            return lark.json(self.schema)
        return lark.one_of(map(lark.text, self.choices)) if self.regex is None else lark.regex(self.regex)


class Grammars:
    """Making one takes up to a second, and so may `build`. Neither belongs on an event loop."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        from llguidance.hf import from_tokenizer  # imports transformers

        # Slices speed up masks, of which only one is computed here for each grammar.
        self._vocabulary = from_tokenizer(tokenizer.hf, slices=[]) if tokenizer.hf.is_fast else None

    def build(
        self, constraint: Constraint | None, use: ToolUse | None = None, thinking: Thinking = Thinking.NEVER
    ) -> str | None:
        """A grammar that is known to compile, or `None` if the reply is free."""
        if constraint is None and (use is None or not use.needs_grammar):
            return None
        param = "tools" if constraint is None else constraint.param
        if self._vocabulary is None:
            raise RequestError(f"{param} needs a model with a tokenizer.json", param)
        lark = Lark(self._vocabulary)
        answers = []
        if use is not None:
            answers.append(use.form.rule(lark, use, with_text=constraint is None and not use.required))
            self._check(lark.grammar(answers[0]), "tools")
        if constraint is not None and not (use and use.required):
            if use is not None and not use.form.tagged:
                raise RequestError(
                    f"this model's tool calls look like content, so {param} cannot be used with optional tools", param
                )
            answers.append(constraint.rule(lark))
            # Alone, since free reasoning before it would hide an answer that cannot begin.
            self._check(lark.grammar(answers[-1]), param)
        start = lark.one_of(answers)
        if thinking is not Thinking.NEVER:
            thought = f"{lark.through(CLOSE_THOUGHT)} /\\n{{1,2}}/?"
            start = f"{thought if thinking is Thinking.BEGUN else f'({lark.marker(OPEN_THOUGHT)} {thought})?'} {start}"
        return lark.grammar(start)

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
