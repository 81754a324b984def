"""The settings of a deployment, and how Serve's `args` become settings. Imports no Ray."""

import difflib
import json
import math
import os
import re
import typing
from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass, fields, replace
from importlib import metadata
from typing import Any, TypeVar
from urllib.parse import urlsplit

from engine.config import Default, EngineConfig, Settings, flag, setting
from engine.errors import ConfigError
from engine.sampling_params import SamplingParams

S = TypeVar("S", bound=Settings)

API_KEY_VARIABLE = "OUTRIDER_API_KEY"
ADMIN_KEY_VARIABLE = "OUTRIDER_ADMIN_API_KEY"
RAY_RESOURCE_STEP = 1e-4
"""The smallest fraction of a resource that Ray can reserve."""


@dataclass(frozen=True, kw_only=True)
class ApiConfig(Settings):
    """How the model appears to requests, whether they come over HTTP or from a batch file."""

    served_model_name: tuple[str, ...] | str | None = setting(
        None, "The model's name in the API. If there are several, replies use the first. Default: --model as given."
    )
    generation_config: str = setting(
        "auto",
        "Where the sampling defaults come from: auto is the model's generation_config.json, none is OpenAI's "
        "defaults, and anything else is a folder that holds such a file.",
    )
    override_generation_config: Mapping[str, Any] | None = setting(
        None, "A JSON object of sampling defaults, which win over those of --generation-config.", hashable=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.generation_config == "vllm":  # vLLM's name for it
            object.__setattr__(self, "generation_config", "none")
        names = self.model_names("default")
        if not names or not all(name.strip() for name in names):
            raise ConfigError("--served-model-name is empty")
        if self.served_model_name is not None and len(names) == 1:
            object.__setattr__(self, "served_model_name", names[0])

    def model_names(self, default: str) -> tuple[str, ...]:
        """The names that requests may use. Replies use the first."""
        if isinstance(self.served_model_name, tuple):
            return tuple(dict.fromkeys(self.served_model_name))
        return (default if self.served_model_name is None else self.served_model_name,)


@dataclass(frozen=True, kw_only=True)
class ServeConfig(ApiConfig):
    """What the Serve application needs beyond one engine's settings."""

    min_engines: int = setting(1, "Minimum number of engine replicas.", minimum=1)
    max_engines: int | None = setting(None, "Maximum number of engine replicas. Default: --min-engines.", minimum=1)
    min_api_replicas: int = setting(
        Default(1),
        "Minimum number of API replicas. Unless it is given, `outrider serve` on a GPU starts up to 4 on spare cores.",
        minimum=1,
    )
    max_api_replicas: int | None = setting(
        None, "Maximum number of API replicas. Default: --min-api-replicas.", minimum=1
    )
    scale_up_delay: float = setting(30.0, "Seconds of high load before a replica is added.", minimum=1)
    scale_down_delay: float = setting(600.0, "Seconds of low load before a replica is removed.", minimum=1)
    gpus_per_shard: float | None = setting(
        None,
        "GPUs that Ray reserves for each rank. A fraction lets ranks share a GPU. Default: 1 on cuda, 0 on cpu.",
        minimum=0,
    )
    watchdog_timeout: float = setting(
        120.0, "Seconds without a finished step before an engine is restarted.", minimum=2
    )
    engine_timeout: float = setting(300.0, "Seconds that a request may wait for a working engine.", minimum=1)
    standby: bool = setting(
        True,
        "Keep each engine's next processes started and waiting, so that a restart takes seconds. "
        "They hold host memory, but no weights and no GPU memory.",
    )
    allowed_origins: tuple[str, ...] = setting(
        (), "Origins whose web pages may call the API (CORS), such as https://example.com, or '*'. Default: none."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "allowed_origins", tuple(map(_read_origin, self.allowed_origins)))
        for kind in ("engines", "api_replicas"):
            least = getattr(self, f"min_{kind}")
            most = getattr(self, f"max_{kind}")
            if most is not None and most < least:
                raise ConfigError(f"{flag(f'max_{kind}')} {most} is below {flag(f'min_{kind}')} {least}")
        if self.gpus_per_shard and not RAY_RESOURCE_STEP <= self.gpus_per_shard <= 1:
            raise ConfigError(
                f"a shard runs on one GPU, so --gpus-per-shard is 0, or from {RAY_RESOURCE_STEP} to 1, "
                f"not {self.gpus_per_shard}"
            )


@dataclass(frozen=True, kw_only=True)
class PlanConfig(Settings):
    gpu_memory: float | None = setting(
        None, "Memory of each GPU in GB of 2**30 bytes, as cards are sold. Default: this machine's GPU.", minimum=0.001
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gpu_memory == float("inf"):
            raise ConfigError("--gpu-memory must be a finite number")


@dataclass(frozen=True, kw_only=True)
class ListenConfig(Settings):
    """Flags that only `outrider serve` has. A Serve config has `http_options` instead."""

    host: str = setting("127.0.0.1", "Address to listen on.")
    port: int = setting(8000, "Port to listen on.", minimum=1)
    address: str | None = setting(
        None, "Address of a running Ray cluster, or auto. Default: start a private one on this machine."
    )
    api_key: str | None = setting(
        None, f"Key that clients must send as a bearer token. Default: ${API_KEY_VARIABLE}, else none is needed."
    )
    admin_api_key: str | None = setting(
        None, f"Key for pausing and weight updates. Default: ${ADMIN_KEY_VARIABLE}, else those routes are off."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.port > 65535:
            raise ConfigError(f"--port must be at most 65535, not {self.port}")
        if not self.host.strip():
            raise ConfigError("--host is empty; give 127.0.0.1 for this machine alone, or 0.0.0.0 for all")

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"


@dataclass(frozen=True, kw_only=True)
class ChatConfig(Settings):
    """Flags of `outrider chat`."""

    url: str = setting("http://127.0.0.1:8000", "The server's URL, with or without /v1.")
    api_key: str | None = setting(None, f"The server's key. Default: ${API_KEY_VARIABLE}.")
    system: str | None = setting(None, "System prompt.")
    temperature: float | None = setting(None, "Sampling temperature; 0 is greedy. Default: the server's.")
    max_tokens: int | None = setting(None, "Maximum tokens in a reply. Default: no limit.", minimum=1)
    show_drafts: bool = setting(False, "Show accepted draft tokens in green.")
    speculate: bool = setting(True, "Use speculative decoding. Turn it off to compare speeds.")

    def __post_init__(self) -> None:
        super().__post_init__()
        SamplingParams(temperature=self.temperature or 0.0)  # checks the range
        check_url(self.url)


def version() -> str:
    try:
        return metadata.version("outrider")
    except metadata.PackageNotFoundError:  # run from a checkout on the PYTHONPATH
        return "(not installed)"


def _read_origin(given: str) -> str:
    """Spell an origin as browsers do in the `Origin` header, which is compared with it as text."""
    origin = given.lower().removesuffix("/")
    if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+", origin):
        raise ConfigError(
            f"--allowed-origins cannot hold {given!r}; give '*', or a scheme and a host such as https://example.com:8443"
        )
    default_port = {"http": ":80", "https": ":443"}.get(origin.partition(":")[0], "")
    return origin.removesuffix(default_port)


def check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(f"--url must look like http://127.0.0.1:8000, not {url!r}")


def uses_haproxy() -> bool:
    """Whether Serve runs HAProxy in place of its Python proxy. Every process of a cluster has the same variable."""
    return os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") == "1"


def find_api_key(given: str | None = None) -> str | None:
    return _find_key(given, "--api-key", API_KEY_VARIABLE)


def find_admin_key(given: str | None = None) -> str | None:
    return _find_key(given, "--admin-api-key", ADMIN_KEY_VARIABLE)


def _find_key(given: str | None, flag_name: str, variable: str) -> str | None:
    """The key from the flag, or else from the environment.

    An empty key is refused, so that a secret which failed to load does not leave the server open.
    """
    source = variable if given is None else flag_name
    key = os.environ.get(variable) if given is None else given
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise ConfigError(f"{source} must be one or more printable ASCII characters, with no space or line break")
    return key


def bearer_header(given: str | None = None) -> dict[str, str]:
    key = find_api_key(given)
    return {} if key is None else {"Authorization": f"Bearer {key}"}


def settle(engine: EngineConfig, serve: ServeConfig) -> tuple[EngineConfig, ServeConfig]:
    """Derive `device` and `gpus_per_shard` from each other, and `min_engines` from --dp-size. Reads no hardware."""
    if engine.seed is not None and (serve.max_api_replicas or serve.min_api_replicas) > 1:
        # Each replica would hand out the same seeds, so separate requests could get the same sample.
        raise ConfigError("--seed works only with one API replica; drop it, and send a seed with each request")
    if engine.engines > 1:
        if serve.min_engines not in (1, engine.engines) or (serve.max_engines or engine.engines) < engine.engines:
            raise ConfigError(
                f"--dp-size {engine.dp_size} asks for that many engines, against --min-engines or --max-engines; "
                "drop it, or add --enable-dp-attention"
            )
        serve = replace(serve, min_engines=engine.engines)
    device = engine.device
    gpus = serve.gpus_per_shard
    if device == "auto" and gpus is None:
        raise ConfigError(
            "state `device: cuda` or `device: cpu` (or gpus_per_shard) in args: "
            "the node that builds the application cannot see the hardware that will run it"
        )
    if device == "auto":
        device = "cuda" if gpus else "cpu"
    if gpus is None:
        gpus = 1.0 if device == "cuda" else 0.0
    if bool(gpus) != (device == "cuda"):
        raise ConfigError(f"--device {device} contradicts --gpus-per-shard {gpus:g}; drop one of them")
    return replace(engine, device=device), replace(serve, gpus_per_shard=gpus)


def parse_args(args: Mapping[str, Any]) -> tuple[EngineConfig, ServeConfig]:
    """Read Serve's `args`. A key is a flag's name, with underscores or hyphens."""
    known = {
        name: each
        for each in (*fields(EngineConfig), *fields(ServeConfig))
        for name in (each.name, *each.metadata["aliases"])
    }
    values: dict[str, Any] = {}
    for key, value in args.items():
        name = str(key).lstrip("-").replace("-", "_")
        if name in ("host", "port"):
            raise ConfigError(f"{key} belongs under Serve's http_options, not under args")
        if name == "api_key":
            raise ConfigError(f"Serve logs args, so set the key in the environment variable {API_KEY_VARIABLE}")
        if name == "admin_api_key":
            raise ConfigError(f"Serve logs args, so set the key in the environment variable {ADMIN_KEY_VARIABLE}")
        if name not in known:
            raise ConfigError(f"unknown key {key!r} in args{suggest(name, known)}")
        field = known[name]
        if field.name in values:
            raise ConfigError(f"args gives {field.name} twice, the second time as {key!r}")
        values[field.name] = _from_text(value, field)
    return pick(EngineConfig, values), pick(ServeConfig, values)


def suggest(word: str, valid: Collection[str]) -> str:
    """A "did you mean" ending for an error message, or "" if no valid word is close."""
    nearest = difflib.get_close_matches(word[:100], valid, n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def pick(kind: type[S], values: Mapping[str, Any]) -> S:
    """Build a settings object from the values that name its fields, ignoring the others."""
    return kind(**{each.name: values[each.name] for each in fields(kind) if each.name in values})


def base_type(annotation: Any) -> Any:
    """The first member of an optional type: `int` for `int | None`."""
    members = typing.get_args(annotation)
    return members[0] if type(None) in members else annotation


def _from_text(value: Any, field: Field[Any]) -> Any:
    """`serve run raydeploy.app:build key=value` passes every value as a string.

    Text that cannot be converted is returned as it is, and `Settings` then refuses it with the key's name.
    """
    kind = base_type(field.type)
    if not isinstance(value, str):
        return value
    if kind is bool:
        return {"true": True, "false": False}.get(value.lower(), value)
    try:
        if typing.get_origin(kind) is Mapping:
            return json.loads(value)
        if kind in (int, float) and math.isfinite(float(value)):
            return kind(value)
    except ValueError:
        pass
    return value
