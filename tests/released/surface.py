"""Describes the public surface as one fact a line, so that two releases can be compared as sets."""

import dataclasses
import inspect
import re

import msgspec
from prometheus_client.parser import text_string_to_metric_families

import engine
from raydeploy.app import build


def python_facts():
    yield from _arguments("raydeploy.app.build", build)
    for name in engine.__all__:
        cls = getattr(engine, name)
        yield f"engine.{name}"
        yield from _arguments(f"engine.{name}", cls)
        field_names = _field_names(cls)
        for field_name in field_names:
            yield f"engine.{name}.{field_name}"
        for member_name, member in inspect.getmembers(cls):
            if member_name.startswith("_") or member_name in field_names:
                continue
            yield f"engine.{name}.{member_name}"
            if inspect.isfunction(member):
                yield from _arguments(f"engine.{name}.{member_name}", member)


def _field_names(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls.__struct_fields__) if issubclass(cls, msgspec.Struct) else []


def _arguments(name, function):
    """Includes the list of required arguments, since a new required one would break every caller."""
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"{name}() takes any keyword"
            continue
        yield f"{name}() takes {parameter.name}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name}() takes {parameter.name} at position {position}"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        elif isinstance(parameter.default, str | int | float | tuple | None):
            yield f"{name}() defaults {parameter.name} to {parameter.default!r}"
    yield f"{name}() requires only {required}"


def route_facts(openapi):
    """From the server's /openapi.json, which is made from the structs that the routes read and write."""
    components = openapi["components"]["schemas"]
    for path, methods in openapi["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield route
            request = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            for field, schema in _fields(request.get("schema", {}), components):
                is_served = not schema.get("description", "").startswith(("Not supported", "Ignored"))
                yield f"{route} accepts {field}"
                if is_served:
                    yield f"{route} serves {field}"
            for status, label in (("200", "replies"), ("4XX", "refuses with")):
                reply = operation["responses"][status]["content"].get("application/json", {})
                for field, _ in _fields(reply.get("schema", {}), components):
                    yield f"{route} {label} {field}"
            # A stream's description names the schemas of its events.
            stream = operation["responses"]["200"]["content"].get("text/event-stream", {})
            for word in re.findall(r"\w+", stream.get("schema", {}).get("description", "")):
                for field, _ in _fields(components.get(word, {}), components):
                    yield f"{route} streams {field}"


def _fields(schema, components, prefix="", visited=()):
    """The dotted path and the schema of every field, at any depth."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if name not in visited:
            yield from _fields(components[name], components, prefix, (*visited, name))
        return
    for alternative in [*schema.get("anyOf", ()), *schema.get("oneOf", ())]:
        yield from _fields(alternative, components, prefix, visited)
    if isinstance(schema.get("items"), dict):
        yield from _fields(schema["items"], components, prefix, visited)
    for name, field in schema.get("properties", {}).items():
        yield prefix + name, field
        yield from _fields(field, components, f"{prefix}{name}.", visited)


def server_info_facts(server_info):
    """The keys of `settings`, which the OpenAPI description does not list."""
    for name in server_info["settings"]:
        yield f"GET /server_info replies settings.{name}"


def metric_facts(text):
    for family in text_string_to_metric_families(text):
        yield f"metric {family.name} is a {family.type}"
        for sample in family.samples:
            for label in sample.labels:
                yield f"metric {sample.name} has the label {label}"
