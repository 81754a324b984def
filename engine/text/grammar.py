"""From what a request asks of its reply to the llguidance grammar that the engine enforces."""

import asyncio
import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from engine.errors import RequestError
from engine.grammar import limits
from engine.grammar.errors import UnenforceableError
from engine.grammar.sandbox import OUTCOMES, Sandbox
from engine.grammar.vocabulary import Vocabulary, serialize_tokenizer
from engine.text.calls import ToolUse
from engine.text.lark import Lark
from engine.text.reasoning import Thinking
from engine.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Constraint:
    """What the content must be: JSON of a schema, a match of a regex, one of some strings, or a text of a grammar."""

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
            return lark.choice(self.choices)
        if len(self.regex) > limits.MAX_REGEX_CHARACTERS:
            raise RequestError(
                f"{self.param} has {len(self.regex)} characters; the limit is {limits.MAX_REGEX_CHARACTERS}", self.param
            )
        return lark.regex(self.regex)


class Grammars:
    """Builds one model's grammars in a sandbox, whose processes end with this object or with `close`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        """Takes a second or two, so it does not belong on an event loop."""
        self._sandbox: Sandbox | None = None
        eos_token = tokenizer.hf.eos_token_id
        eos_tokens = [] if eos_token is None else [eos_token]
        try:
            self._sandbox = Sandbox(serialize_tokenizer(tokenizer.hf), eos_tokens, preload=__name__)
        except ValueError as error:  # such a model still serves free text
            self._problem = str(error)
        else:
            weakref.finalize(self, self._sandbox.close)

    @property
    def counts(self) -> dict[str, int]:
        """How many grammars have had each outcome. The values go on changing."""
        return self._sandbox.counts if self._sandbox else dict.fromkeys(OUTCOMES, 0)

    def build(
        self, constraint: Constraint | None, use: ToolUse | None = None, thinking: Thinking = Thinking.NEVER
    ) -> str | None:
        """A grammar that is known to compile within the limits, or `None` if the reply is free."""
        future = self._submit(constraint, use, thinking)
        if future is None:
            return None
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    async def build_async(
        self, constraint: Constraint | None, use: ToolUse | None = None, thinking: Thinking = Thinking.NEVER
    ) -> str | None:
        """`build`, for an event loop. Cancelling it ends the compile."""
        future = self._submit(constraint, use, thinking)
        if future is None:
            return None
        return future.result() if future.done() else await asyncio.wrap_future(future)

    def close(self) -> None:
        if self._sandbox is not None:
            self._sandbox.close()

    def _submit(self, constraint: Constraint | None, use: ToolUse | None, thinking: Thinking) -> Future[str] | None:
        if constraint is None and (use is None or not use.needs_grammar):
            return None
        param = "tools" if constraint is None else constraint.param
        if self._sandbox is None:
            raise RequestError(f"{param} cannot be enforced with this model's tokenizer: {self._problem:.200}", param)
        try:
            return self._sandbox.submit(partial(write_grammar, constraint, use, thinking), param)
        except RecursionError:
            raise RequestError(f"{param} is nested too deeply", param) from None


def write_grammar(
    constraint: Constraint | None, use: ToolUse | None, thinking: Thinking, vocabulary: Vocabulary
) -> str:
    """Write a reply's grammar and check that it compiles. This is what runs in the sandbox."""
    lark = Lark(vocabulary)
    calls = None
    content = None
    if use is not None:
        for tool in use.tools.values():
            _check_size(tool.parameters, "tools")
        with_text = constraint is None and not use.required
        with _refusing("tools"):
            try:
                calls = _checked(use.form.rule(lark, use, with_text), lark, vocabulary)
            except UnenforceableError:
                if all(tool.strict for tool in use.tools.values()):
                    raise
                lark = Lark(vocabulary, thorough=True)
                calls = _checked(use.form.rule(lark, use, with_text), lark, vocabulary)
    if constraint is not None and not (use and use.required):
        param = constraint.param
        if use is not None and not use.form.tagged:
            raise RequestError(
                f"this model's tool calls look like content, so {param} cannot be used with optional tools", param
            )
        with _refusing(param):
            content = _checked(constraint.rule(lark), lark, vocabulary)
    return lark.grammar(thinking.rule(lark, calls, content))


def _checked(rule: str, lark: Lark, vocabulary: Vocabulary) -> str:
    """The rule is compiled alone, since free reasoning before it would hide an answer that cannot begin."""
    if problem := vocabulary.problem(lark.grammar(rule)):
        raise UnenforceableError(problem)
    return rule


@contextlib.contextmanager
def _refusing(param: str) -> Iterator[None]:
    try:
        yield
    except UnenforceableError as error:
        # The message may quote the source, and with it a lone surrogate, which no reply could carry.
        reason = str(error)[:400].encode(errors="backslashreplace").decode()
        raise RequestError(f"{param} cannot be enforced: {reason}", param) from None


def _check_size(schema: Mapping[str, Any], param: str) -> None:
    """A chain of references passes each target once, so the sum of the references' depths bounds its own depth."""
    num_objects = 0
    reference_depths: dict[tuple[int, str], int] = {}  # by scope and target
    pending: list[tuple[Any, int, int]] = [(schema, 1, 0)]
    while pending:
        part, depth, scope = pending.pop()
        children = part
        if isinstance(part, Mapping):
            num_objects += 1
            if num_objects > limits.MAX_SCHEMA_PARTS:
                raise RequestError(
                    f"{param} holds too many objects; the limit is {limits.MAX_SCHEMA_PARTS} a schema", param
                )
            if isinstance(part.get("$id", part.get("id")), str):
                scope = num_objects  # below here, the same reference may name another target
            if isinstance(target := part.get("$ref"), str):
                reference_depths[scope, target] = max(depth, reference_depths.get((scope, target), 0))
            children = part.values()
        pending += [(each, depth + 1, scope) for each in children if isinstance(each, Mapping | list | tuple)]
    levels = sum(reference_depths.values())
    if levels > limits.MAX_REFERENCE_LEVELS:
        raise RequestError(
            f"{param} has references whose depths add up to {levels} levels; "
            f"the limit is {limits.MAX_REFERENCE_LEVELS}",
            param,
        )
