"""An entry of the route table, from which the router, the OpenAPI page and the metrics' labels are all made."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from raydeploy.api.dialects.fields import Body


@dataclass(frozen=True)
class Operation:
    """One method on one path. A path that takes two methods has two entries."""

    method: str
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    summary: str
    _: KW_ONLY
    reply: Any = None
    """The type of a JSON reply, or `None` for plain text."""
    body: type[Body] | None = None
    example: Mapping[str, Any] | None = None
    """A body that works."""
    events: tuple[Any, ...] = ()
    """The types of a stream's events."""
    name: str | None = None
    """The OpenAPI `operationId`, if it is not the handler's name. Each must be unique."""
    admin: bool = False
    """The handler checks for the admin key itself, so the API key is not asked for."""
