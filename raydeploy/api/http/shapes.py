"""The bodies of the routes that generate no text."""

from typing import Any, Literal

from msgspec import Struct

from raydeploy.api.dialects.fields import Body
from raydeploy.cluster.messages import EngineStatus


class AbortBody(Body, kw_only=True):
    rid: str = ""
    abort_all: bool = False


class Aborted(Struct):
    aborted: int


class ModelCard(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(Struct):
    object: Literal["list"]
    data: list[ModelCard]


class Health(Struct):
    status: Literal["ok"]


class ServerInfo(Struct):
    settings: dict[str, Any]
    sampling_defaults: dict[str, float]
    engines: list[EngineStatus]
