"""The model families. Each is one module here, which turns a config into a `ModelSpec`."""

import importlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine.checkpoints.hub import fetch_model, read_model_config
from engine.checkpoints.quantization import Quantization, read_quantization
from engine.config import EngineConfig
from engine.errors import ConfigError
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec

FAMILIES = (
    "deepseek_v3",
    "deepseek_v32",
    "gemma3",
    "gemma4",
    "gpt_oss",
    "glm4_moe",
    "granite",
    "llama",
    "minimax_m2",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_5",
    "qwen3_vl",
)
"""Each module has `ARCHITECTURES`, from a config's architecture to its `model_type`, and `parse(HfConfig)`.

It may have `ALIASES`, from a `model_type` that transformers does not know to the one that it means.
"""

_MODULES = [importlib.import_module(f"{__name__}.{family}") for family in FAMILIES]
_MODEL_TYPES = {name: model_type for module in _MODULES for name, model_type in module.ARCHITECTURES.items()}
_ALIASES = {alias: known for module in _MODULES for alias, known in getattr(module, "ALIASES", {}).items()}
_PARSERS = {model_type: module.parse for module in _MODULES for model_type in module.ARCHITECTURES.values()}


@dataclass(frozen=True)
class TargetSource:
    """A supported target model, not yet loaded."""

    name: str
    folder: Path
    spec: ModelSpec
    has_weights: bool
    """Whether its weights have been fetched too, and not only its config."""


def find_target(config: EngineConfig, *, weights: bool = True) -> TargetSource:
    """Fetch the model's config, refuse the model if it is not supported, and only then fetch any `weights`."""
    folder, raw, quantization = read_supported_config(config)
    spec = replace(parse_spec(raw, config.model), quantization=quantization)
    if weights:
        folder = fetch_model(config, weights=True)
    return TargetSource(config.model, folder, spec, weights)


def read_supported_config(config: EngineConfig) -> tuple[Path, dict[str, Any], Quantization | None]:
    """The model's folder, config and weight format, if those are supported. It does not import transformers."""
    folder = fetch_model(config)
    raw = read_model_config(folder, config.hf_overrides)
    if known_type := _ALIASES.get(str(raw.get("model_type"))):
        raw["model_type"] = known_type
    architecture = architecture_of(raw)
    if architecture not in _MODEL_TYPES or _MODEL_TYPES[architecture] != raw.get("model_type"):
        raise ConfigError(
            f"{config.model} has the architecture {architecture} (model type {raw.get('model_type')}), "
            f"which is not supported; use one of {', '.join(_MODEL_TYPES)}"
        )
    return folder, raw, read_quantization(raw, folder, config.model, config.quantization)


def parse_spec(raw: dict[str, Any], source: str) -> ModelSpec:
    """For a config of a supported `model_type`. `source` names it in errors."""
    return _PARSERS[raw["model_type"]](HfConfig(raw, source))


def architecture_of(raw: dict[str, Any]) -> str:
    listed = raw.get("architectures")
    return str(listed[0] if isinstance(listed, list) and listed else listed)
