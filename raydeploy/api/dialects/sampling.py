"""The fields that every generating route shares: how tokens are chosen, and what shape the reply must take."""

# ruff: noqa: RUF012  (msgspec copies a struct's empty defaults)

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta, Struct

from engine.errors import RequestError
from engine.sampling_params import MAX_BIASES, SamplingParams
from engine.text.grammar import Constraint
from raydeploy.api.dialects.fields import Body, Unsupported, read_json
from raydeploy.api.http import limits

_SAME_IN_ENGINE = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "stop_token_ids",
    "ignore_eos",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "speculate",
    "learn",
)
"""Fields that `SamplingParams` takes under the same name."""

ANY_OBJECT = {"type": "object"}

Schema = str | dict[str, Any]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Given(NamedTuple):
    """A value for `SamplingParams`, and the dialect's own name for it, which errors use."""

    field: str
    value: Any


class NamedSchema(Struct):
    schema: dict[str, Any]


class ResponseFormat(Body, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def constraints(self) -> list[Constraint]:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise RequestError("response_format needs json_schema if, and only if, that is its type", "response_format")
        if self.type == "text":
            return []
        return [Constraint("response_format", schema=self.json_schema.schema if self.json_schema else ANY_OBJECT)]


class StructuredOutputs(Body, kw_only=True):
    json: Schema | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None

    def constraints(self) -> list[Constraint]:
        found = []
        if self.json is not None:
            found.append(_schema_constraint("structured_outputs.json", self.json))
        if self.regex is not None:
            found.append(Constraint("structured_outputs.regex", regex=self.regex))
        if self.choice is not None:
            found.append(Constraint("structured_outputs.choice", choices=self.choice))
        if self.grammar is not None:
            found.append(Constraint("structured_outputs.grammar", ebnf=self.grammar))
        return found


class Sampling(Body, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=limits.N)] = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] = {}
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    speculate: bool = True
    learn: bool = True
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    json_schema: Schema | None = None
    regex: str | None = None
    ebnf: str | None = None

    unsupported: ClassVar[Unsupported] = {"stop_regex": ([],), "structural_tag": ()}

    def is_costly(self) -> bool:
        return self.n > 1

    def params(self, defaults: Mapping[str, Any], **own: Given) -> SamplingParams:
        """`own` holds the fields of `SamplingParams` that each dialect names in its own way."""
        own.setdefault("stop", Given("stop", [self.stop] if isinstance(self.stop, str) else self.stop))
        stop = own["stop"]
        longest_stop = max(map(len, stop.value), default=0)
        limits.check_count(stop.field, len(stop.value), limits.STOP_STRINGS, "strings")
        limits.check_count(stop.field, longest_stop, limits.STOP_CHARACTERS, "characters in one string")
        limits.check_count("stop_token_ids", len(self.stop_token_ids), limits.STOP_TOKENS, "entries")

        values = dict(defaults)
        values |= {name: getattr(self, name) for name in _SAME_IN_ENGINE if getattr(self, name) is not None}
        values |= {name: given.value for name, given in own.items()}
        values["include_stop_str_in_output"] = self.include_stop_str_in_output or self.no_stop_trim
        values["logit_bias"] = self._logit_bias()
        try:
            return SamplingParams(**values)
        except RequestError as error:
            if error.param is None or error.param not in own:
                raise
            field = own[error.param].field
            raise RequestError(str(error).replace(error.param, field, 1), field) from None

    def constraint(self, *own: Constraint) -> Constraint | None:
        """The one constraint on the reply, if there is any. `own` are those given in a dialect's own fields."""
        found = list(own)
        if self.json_schema is not None:
            found.append(_schema_constraint("json_schema", self.json_schema))
        if self.response_format is not None:
            found += self.response_format.constraints()
        if self.regex is not None:
            found.append(Constraint("regex", regex=self.regex))
        if self.ebnf is not None:
            found.append(Constraint("ebnf", ebnf=self.ebnf))
        if self.structured_outputs is not None:
            found += self.structured_outputs.constraints()
        if not found:
            return None
        if len(found) > 1:
            raise RequestError(f"{found[0].param} and {found[1].param} cannot be used together", found[1].param)
        (only,) = found
        limits.check_grammar(only.param, only.schema or only.regex or only.ebnf or only.choices)
        return only

    def _logit_bias(self) -> dict[int, float]:
        limits.check_count("logit_bias", len(self.logit_bias), MAX_BIASES, "entries")
        for key in self.logit_bias:
            if not re.fullmatch("[0-9]{1,10}", key):
                raise RequestError(f"logit_bias has the key {key!r:.40}, which is not a token id", "logit_bias")
        return {int(key): value for key, value in self.logit_bias.items()}


def _schema_constraint(param: str, schema: Schema) -> Constraint:
    decoded = read_json(schema, param, param) if isinstance(schema, str) else schema
    if not isinstance(decoded, dict):
        raise RequestError(f"{param} must be a JSON object", param)
    return Constraint(param, schema=decoded)
