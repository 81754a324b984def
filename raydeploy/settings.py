"""The settings of a deployment, and how flags and Serve's `args` become settings. Imports no Ray."""

import argparse
import difflib
import math
import os
import re
import typing
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from importlib import metadata
from typing import Any, TypeVar
from urllib.parse import urlsplit

from engine.config import EngineConfig, Settings, flag, setting
from engine.errors import ConfigError
from engine.sampling_params import SamplingParams

S = TypeVar("S", bound=Settings)

API_KEY_VARIABLE = "OUTRIDER_API_KEY"
RAY_RESOURCE_STEP = 1e-4


@dataclass(frozen=True, kw_only=True)
class ServeConfig(Settings):
    """What the Serve application needs beyond one engine's settings."""

    served_model_name: str | None = setting(None, "The model's name in the API. Default: --model as given.")
    min_engines: int = setting(1, "Fewest engine replicas.", minimum=1)
    max_engines: int | None = setting(None, "Most engine replicas. Default: --min-engines.", minimum=1)
    min_api_replicas: int = setting(1, "Fewest API replicas.", minimum=1)
    max_api_replicas: int | None = setting(None, "Most API replicas. Default: --min-api-replicas.", minimum=1)
    scale_up_delay: float = setting(30.0, "Seconds of high load before a replica is added.", minimum=1)
    scale_down_delay: float = setting(600.0, "Seconds of low load before a replica is removed.", minimum=1)
    gpus_per_shard: float | None = setting(
        None, "GPUs that Ray reserves for a shard; a fraction shares one. Default: 1 on cuda, 0 on cpu.", minimum=0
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.served_model_name is not None and not self.served_model_name.strip():
            raise ConfigError("--served-model-name is empty")
        for kind in ("engines", "api_replicas"):
            least, most = getattr(self, f"min_{kind}"), getattr(self, f"max_{kind}")
            if most is not None and most < least:
                raise ConfigError(f"{flag(f'max_{kind}')} {most} is below {flag(f'min_{kind}')} {least}")
        if self.gpus_per_shard and not RAY_RESOURCE_STEP <= self.gpus_per_shard <= 1:
            raise ConfigError(
                f"a shard runs on one GPU, so --gpus-per-shard is 0, or from {RAY_RESOURCE_STEP} to 1, "
                f"not {self.gpus_per_shard}"
            )


@dataclass(frozen=True, kw_only=True)
class ListenConfig(Settings):
    """Flags of `outrider serve` alone. A Serve config has `http_options` instead."""

    host: str = setting("127.0.0.1", "Address to listen on.")
    port: int = setting(8000, "Port to listen on.", minimum=1)
    address: str | None = setting(None, "Ray cluster to deploy on, or auto. Default: a private one on this machine.")
    api_key: str | None = setting(
        None, f"Key that clients must send as a bearer token. Default: ${API_KEY_VARIABLE}, else none is needed."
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

    url: str = setting("http://127.0.0.1:8000", "The server, with or without /v1.")
    api_key: str | None = setting(None, f"The server's key. Default: ${API_KEY_VARIABLE}.")
    system: str | None = setting(None, "System prompt.")
    temperature: float | None = setting(None, "0 is greedy. Default: the server's.")
    max_tokens: int | None = setting(None, "Most tokens in a reply. Default: no limit.", minimum=1)
    show_drafts: bool = setting(False, "Colour the text that the draft supplied.")
    speculate: bool = setting(True, "Use the server's draft. Turn it off to compare speeds.")

    def __post_init__(self) -> None:
        super().__post_init__()
        SamplingParams(temperature=self.temperature or 0.0)
        check_url(self.url)


def version() -> str:
    try:
        return metadata.version("outrider")
    except metadata.PackageNotFoundError:  # run from a checkout on the PYTHONPATH
        return "(not installed)"


def check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(f"--url must look like http://127.0.0.1:8000, not {url!r}")


def find_api_key(given: str | None = None) -> str | None:
    """The flag's key, else the environment's. An empty one is refused: a secret that went missing must open nothing."""
    source, key = (API_KEY_VARIABLE, os.environ.get(API_KEY_VARIABLE)) if given is None else ("--api-key", given)
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise ConfigError(f"{source} must be one or more printable ASCII characters, with no space or line break")
    return key


def bearer_header(given: str | None = None) -> dict[str, str]:
    return {} if (key := find_api_key(given)) is None else {"Authorization": f"Bearer {key}"}


def settle(engine: EngineConfig, serve: ServeConfig) -> tuple[EngineConfig, ServeConfig]:
    """Make `device` and `gpus_per_shard` both explicit, given either, and count the engines. Looks at no hardware."""
    if engine.engines > 1:
        if serve.min_engines not in (1, engine.engines) or (serve.max_engines or engine.engines) < engine.engines:
            raise ConfigError(
                f"--dp-size {engine.dp_size} asks for that many engines, against --min-engines or --max-engines; "
                "drop it, or add --enable-dp-attention"
            )
        serve = replace(serve, min_engines=engine.engines)
    device, gpus = engine.device, serve.gpus_per_shard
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
        if name not in known:
            raise ConfigError(f"unknown key {key!r} in args{suggest(name, known)}")
        field = known[name]
        if field.name in values:
            raise ConfigError(f"args gives {field.name} twice, the second time as {key!r}")
        values[field.name] = _from_text(value, _base_type(field.type))
    return pick(EngineConfig, values), pick(ServeConfig, values)


def suggest(word: str, valid: Collection[str]) -> str:
    """The end of an error message that names the nearest valid word, if one is near."""
    nearest = difflib.get_close_matches(word[:100], valid, n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def pick(kind: type[S], values: Mapping[str, Any]) -> S:
    """Build settings from those of the values that are its fields."""
    return kind(**{each.name: values[each.name] for each in fields(kind) if each.name in values})


def add_flags(parser: argparse.ArgumentParser, kind: type[Settings], title: str) -> None:
    """Add a flag for each field. Flags that are not given stay out of the namespace, so `pick` uses the defaults."""
    group = parser.add_argument_group(title)
    for each in fields(kind):
        names = [flag(name) for name in (each.name, *each.metadata["aliases"])]
        text, base = each.metadata["help"], _base_type(each.type)
        options: dict[str, Any] = {}
        if base is bool:
            options["action"] = argparse.BooleanOptionalAction if each.default else "store_true"
        else:
            options["type"] = base
            options["metavar"] = {int: "N", float: "X"}.get(base, each.name.rpartition("_")[2].upper())
            if choices := each.metadata["choices"]:
                options["metavar"] = "{" + ",".join(choices) + "}"
            elif typing.get_args(base)[:1] == (int,):
                options.update(type=_integers, metavar="N,N")
            elif typing.get_args(base)[:1] == (str,):
                options.update(type=str, nargs="+", action="extend")
            if each.default not in (None, ()) and "Default" not in text:
                shown = ",".join(map(str, each.default)) if isinstance(each.default, tuple) else each.default
                text += f" Default: {shown}."
        group.add_argument(*names, dest=each.name, default=argparse.SUPPRESS, help=text.replace("%", "%%"), **options)


def _integers(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(each) for each in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of whole numbers such as 1,8,32") from None


def _base_type(annotation: Any) -> Any:
    """`int` for `int | None`."""
    members = typing.get_args(annotation)
    return members[0] if type(None) in members else annotation


def _from_text(value: Any, base: Any) -> Any:
    """`serve run raydeploy.app:build key=value` passes every value as a string. Settings refuse what stays one."""
    if not isinstance(value, str):
        return value
    if base is bool:
        return {"true": True, "false": False}.get(value.lower(), value)
    try:
        return base(value) if base in (int, float) and math.isfinite(float(value)) else value
    except ValueError:
        return value
