"""The OpenAPI description, made from the structs that the routes really read and write."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from raydeploy.api.dialects.fields import Body
from raydeploy.api.dialects.registry import dialect_for
from raydeploy.api.http.key import OPEN_ROUTES
from raydeploy.api.http.operations import Operation
from raydeploy.settings import version

Json = dict[str, Any]

_SECURITY_SCHEMES = {
    "key": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def describe_api(operations: Sequence[Operation], model_names: Sequence[str], keyed: bool) -> Json:
    used = [kind for each in operations for kind in (each.body, each.reply, *each.events, dialect_for(each.path).error)]
    types = list(dict.fromkeys(filter(None, used)))
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, references, strict=True))
    for kind in set(_subclasses(Body)):
        if kind.__name__ in components:
            _describe_reading(components[kind.__name__], kind, model_names)
    paths: dict[str, Json] = {}
    for operation in operations:
        methods = paths.setdefault(operation.path.replace(":path", ""), {})
        methods[operation.method.lower()] = _describe_operation(operation, schemas, keyed)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Outrider", "version": version()},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": _SECURITY_SCHEMES},
    }


def _describe_operation(operation: Operation, schemas: dict[Any, Json], keyed: bool) -> Json:
    def content(kind: Any) -> Json:
        return {"application/json": {"schema": schemas[kind]}} if kind else {"text/plain": {}}

    success = content(operation.reply)
    if operation.events:
        names = " or a ".join(schemas[kind]["$ref"].rpartition("/")[2] for kind in operation.events)
        text = f"With `stream`, server-sent events whose data is a {names}."
        success["text/event-stream"] = {"schema": {"description": text}}
    failure = content(dialect_for(operation.path).error)
    entry: Json = {
        "operationId": operation.name or operation.handler.__name__,
        "summary": operation.summary,
        "responses": {
            "200": {"description": "Success", "content": success},
            "4XX": {"description": "The request is refused, for the reason given", "content": failure},
            "503": {"description": "No engine is working", "content": failure},
            "504": {"description": "The request outlasted a timeout", "content": failure},
        },
    }
    if operation.body is not None:
        body = content(operation.body)
        body["application/json"]["example"] = operation.example or {}
        entry["requestBody"] = {"required": not operation.body.may_be_empty, "content": body}
    if "{name" in operation.path:
        parameter = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}, "example": "default"}
        entry["parameters"] = [parameter]
    if operation.admin or (keyed and operation.path not in OPEN_ROUTES):
        entry["security"] = [{scheme: []} for scheme in _SECURITY_SCHEMES]
    return entry


def _describe_reading(schema: Json, kind: type[Body], model_names: Sequence[str]) -> None:
    """Add to a body's schema what `read_body` does before msgspec sees the fields."""
    properties = schema["properties"]
    if "model" in properties:
        properties["model"]["enum"] = ["default", *model_names]
    null = {"type": "null"}
    for name, each in properties.items():
        if name not in schema.get("required", ()) and null not in each.get("anyOf", ()):
            default = {"default": each.pop("default")} if "default" in each else {}
            properties[name] = {"anyOf": [*each.get("anyOf", [each]), null]} | default
    for name, harmless in kind.unsupported.items():
        properties[name] = {"enum": [*harmless, None], "description": "Not supported: any other value is refused."}
    for name in sorted(kind.ignored):
        properties[name] = {"description": "Ignored."}
    if not kind.ignores_unknown:
        schema["additionalProperties"] = null


def _subclasses(kind: type[Body]) -> Iterator[type[Body]]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)
