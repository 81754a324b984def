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


class InternalState(Struct):
    """One engine, as SGLang's benchmarks read it."""

    avg_spec_accept_length: float


class ServerInfo(Struct):
    """The reply also has each of the settings at its top level."""

    settings: dict[str, Any]
    sampling_defaults: dict[str, float]
    engines: list[EngineStatus]
    internal_states: list[InternalState]
