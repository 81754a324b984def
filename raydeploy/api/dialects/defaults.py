"""The sampling settings that a model's authors recommend."""

from pathlib import Path
from typing import Any

from engine.checkpoints.hub import read_json
from engine.errors import ConfigError, RequestError
from engine.sampling_params import SamplingParams

_NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    listed = read_json(path) if path.is_file() else {}
    defaults = {name: listed[name] for name in _NAMES if listed.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ConfigError(f"in {path}, {error}") from None
    return defaults
