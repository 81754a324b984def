"""The fields that all three generating routes share: how tokens are chosen, and what shape the reply must take."""

# ruff: noqa: RUF012  (msgspec copies a struct's empty defaults)

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from engine.errors import RequestError
from engine.sampling_params import MAX_BIASES, SamplingParams
from engine.text.grammar import Constraint
from raydeploy.api.dialects.fields import Body, Lacking, read_json
from raydeploy.api.http import limits

_PASSED_ON = (
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("stop_token_ids", "ignore_eos", "speculate"),
)

Schema = str | dict[str, Any]


class NamedSchema(Struct):
    schema: dict[str, Any]


class ResponseFormat(Body, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body, kw_only=True):
    json: Schema | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None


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
    speculate: bool = True
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    json_schema: Schema | None = None
    regex: str | None = None

    lacking: ClassVar[Lacking] = {
        "skip_special_tokens": (True,),
        "spaces_between_special_tokens": (True,),
        "no_stop_trim": (False,),
        "stop_regex": ([],),
        "ebnf": (),
        "structural_tag": (),
    }

    def is_costly(self) -> bool:
        return any((self.response_format, self.structured_outputs, self.json_schema, self.regex, self.n > 1))

    def params(self, defaults: Mapping[str, Any], **own: tuple[str, Any]) -> SamplingParams:
        """`own` gives further fields of `SamplingParams`, each with this route's word for it, which errors use."""
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        limits.check_count("stop", len(stop), limits.STOP_STRINGS, "strings")
        limits.check_count("stop", max(map(len, stop), default=0), limits.STOP_CHARACTERS, "characters in one string")
        limits.check_count("stop_token_ids", len(self.stop_token_ids), limits.STOP_TOKENS, "entries")
        given = {name: value for name in _PASSED_ON if (value := getattr(self, name)) is not None}
        given |= {name: value for name, (_, value) in own.items()}
        try:
            return SamplingParams(**{**defaults, **given}, stop=stop, logit_bias=self._biases())
        except RequestError as error:
            if error.param is None or error.param not in own:
                raise
            word = own[error.param][0]
            raise RequestError(str(error).replace(error.param, word, 1), word) from None

    def constraint(self) -> Constraint | None:
        form, outputs = self.response_format or ResponseFormat(type="text"), self.structured_outputs
        if (form.type == "json_schema") != (form.json_schema is not None):
            raise RequestError("response_format needs json_schema if, and only if, that is its type", "response_format")
        schemas: dict[str, Schema | None] = {"json_schema": self.json_schema}
        regexes = {"regex": self.regex}
        found = []
        if form.type != "text":
            schemas["response_format"] = form.json_schema.schema if form.json_schema else {"type": "object"}
        if outputs is not None:
            schemas["structured_outputs.json"], regexes["structured_outputs.regex"] = outputs.json, outputs.regex
            if outputs.choice is not None:
                found.append(Constraint("structured_outputs.choice", choices=outputs.choice))
        found += [Constraint(param, schema=_read(each, param)) for param, each in schemas.items() if each is not None]
        found += [Constraint(param, regex=each) for param, each in regexes.items() if each is not None]
        if len(found) > 1:
            raise RequestError(f"{found[0].param} and {found[1].param} cannot be used together", found[1].param)
        for each in found:
            limits.check_grammar(each.param, each.schema or each.regex or each.choices)
        return found[0] if found else None

    def _biases(self) -> dict[int, float]:
        limits.check_count("logit_bias", len(self.logit_bias), MAX_BIASES, "entries")
        for key in self.logit_bias:
            if not re.fullmatch("[0-9]{1,10}", key):
                raise RequestError(f"logit_bias has the key {key!r:.40}, which is not a token id", "logit_bias")
        return {int(key): value for key, value in self.logit_bias.items()}


def _read(schema: Schema, param: str) -> dict[str, Any]:
    if not isinstance(decoded := read_json(schema, param, param) if isinstance(schema, str) else schema, dict):
        raise RequestError(f"{param} must be a JSON object", param)
    return decoded
