"""The OpenAPI description, made from the structs that the routes really read and write."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from raydeploy.api.dialects import bodies
from raydeploy.api.dialects.fields import Body
from raydeploy.api.dialects.shapes import Failure
from raydeploy.api.http.key import OPEN_ROUTES
from raydeploy.settings import version

_REFERENCE = "#/components/schemas/{name}"
_EXAMPLES: dict[type[Body], dict[str, Any]] = {
    bodies.ChatBody: {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 64},
    bodies.CompletionBody: {"prompt": "The sky is blue because", "max_tokens": 32},
    bodies.GenerateBody: {"text": "The sky is blue because", "sampling_params": {"max_new_tokens": 32}},
    bodies.AbortBody: {"rid": "my-request"},
    bodies.TokenizeBody: {"prompt": "The sky is blue"},
    bodies.DetokenizeBody: {"tokens": [72, 73]},
}


@dataclass(frozen=True)
class Operation:
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    summary: str
    reply: Any
    """The type of a JSON reply, or `None` for plain text."""
    body: type[Body] | None = None
    event: Any = None
    """The type of a stream's events."""

    @property
    def method(self) -> str:
        return "GET" if self.body is None else "POST"


def describe_api(operations: Sequence[Operation], model: str, keyed: bool) -> dict[str, Any]:
    types = [Failure, *{kind: None for each in operations for kind in (each.body, each.reply, each.event) if kind}]
    references, components = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    schemas = dict(zip(types, references, strict=True))
    for kind in _descendants(Body):
        if kind.__name__ in components:
            if "model" in (properties := components[kind.__name__]["properties"]):
                properties["model"]["enum"] = ["default", model]
            _as_read(components[kind.__name__], kind)
    paths = {each.path.replace(":path", ""): {each.method.lower(): _entry(each, schemas, keyed)} for each in operations}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Outrider", "version": version()},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _entry(operation: Operation, schemas: dict[Any, Any], keyed: bool) -> dict[str, Any]:
    def content(kind: Any) -> dict[str, Any]:
        return {"application/json": {"schema": schemas[kind]}} if kind else {"text/plain": {}}

    success = content(operation.reply)
    if operation.event:
        name = schemas[operation.event]["$ref"].rpartition("/")[2]
        text = f"With `stream`, events whose data is a {name} or a Failure, and then `[DONE]`."
        success["text/event-stream"] = {"schema": {"description": text}}
    entry: dict[str, Any] = {
        "operationId": operation.handler.__name__,
        "summary": operation.summary,
        "responses": {
            "200": {"description": "Success", "content": success},
            "4XX": {"description": "The request is refused, for the reason given", "content": content(Failure)},
            "503": {"description": "No engine is working", "content": content(Failure)},
            "504": {"description": "The request outlasted a timeout", "content": content(Failure)},
        },
    }
    if operation.body is not None:
        entry["requestBody"] = {"required": True, "content": content(operation.body)}
        entry["requestBody"]["content"]["application/json"]["example"] = _EXAMPLES[operation.body]
    if "{name" in operation.path:
        entry["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]
        entry["parameters"][0]["example"] = "default"
    if keyed and operation.path not in OPEN_ROUTES:
        entry["security"] = [{"key": []}]
    return entry


def _as_read(schema: dict[str, Any], kind: type[Body]) -> None:
    """Add what `read_body` does before msgspec sees the fields."""
    properties, null = schema["properties"], {"type": "null"}
    for name, each in properties.items():
        if name not in schema.get("required", ()) and null not in each.get("anyOf", ()):
            default = {"default": each.pop("default")} if "default" in each else {}
            properties[name] = {"anyOf": [*each.get("anyOf", [each]), null]} | default
    for name, neutral in kind.lacking.items():
        properties[name] = {"enum": [*neutral, None], "description": "Not supported: any other value is refused."}
    for name in sorted(kind.ignored):
        properties[name] = {"description": "Ignored."}
    schema["additionalProperties"] = null


def _descendants(kind: type[Body]) -> Iterator[type[Body]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)
