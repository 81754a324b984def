"""The sampling settings for requests that give none: those that the model's authors recommend, or the operator's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine.checkpoints.hub import read_json
from engine.errors import ConfigError, RequestError
from engine.sampling_params import SamplingParams
from raydeploy.settings import ApiConfig

_FILE_NAME = "generation_config.json"
_NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def read_sampling_defaults(model_folder: Path, api: ApiConfig) -> dict[str, Any]:
    path = _find_generation_config(model_folder, api.generation_config)
    listed = read_json(path) if path else {}
    overrides = api.override_generation_config or {}
    if unknown := [name for name in overrides if name not in _NAMES]:
        raise ConfigError(f"--override-generation-config cannot set {unknown[0]!r}; it takes {', '.join(_NAMES)}")

    recommended = {name: listed.get(name) for name in _NAMES if name not in overrides}
    return _checked(recommended, str(path)) | _checked(overrides, "--override-generation-config")


def _find_generation_config(model_folder: Path, source: str) -> Path | None:
    if source == "none":
        return None
    if source == "auto":
        path = model_folder / _FILE_NAME
        return path if path.is_file() else None
    path = Path(source).expanduser() / _FILE_NAME
    if not path.is_file():
        raise ConfigError(f"--generation-config must be auto, none or a folder that holds {_FILE_NAME}, not {source!r}")
    return path


def _checked(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    defaults = {name: value for name, value in values.items() if value is not None}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ConfigError(f"in {source}, {error}") from None
    return defaults
