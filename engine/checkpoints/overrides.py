"""Applies `--hf-overrides` to a model's config.json."""

from collections.abc import Mapping
from typing import Any

from engine.errors import ConfigError

_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
_KEYS_OF_EVERY_ROPE_TYPE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def apply_overrides(config: dict[str, Any], overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """Nested objects are merged. A language model's key takes effect whether or not either side has a `text_config`."""
    if not overrides:
        return config
    outer = {key: value for key, value in overrides.items() if key != "text_config"}
    inner = _as_object(overrides.get("text_config"), "text_config")
    text_config = config.get("text_config")
    if not isinstance(text_config, dict):
        return _override(config, outer | inner)
    moved = {key: value for key, value in outer.items() if key in text_config or key in _ROPE_KEYS}
    kept = {key: value for key, value in outer.items() if key in config or key not in moved}
    moved.pop("model_type", None)  # Each level has its own.
    return _merge(config, kept) | {"text_config": _override(text_config, moved | inner)}


def _override(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = _merge(config, {key: value for key, value in overrides.items() if key not in _ROPE_KEYS})
    if any(key in overrides for key in _ROPE_KEYS):
        _override_rope(merged, overrides)
    return merged


def _override_rope(config: dict[str, Any], overrides: dict[str, Any]) -> None:
    """transformers 5 renamed `rope_scaling` to `rope_parameters`, and moved `rope_theta` into it.

    The file and the overrides may each use either spelling. The result keeps the file's, since transformers would
    silently prefer one if both were there.
    """
    name = "rope_parameters" if config.get("rope_parameters") else "rope_scaling"
    rope = _with_rope_type(_as_object(config.get(name), name))
    for key in ("rope_scaling", "rope_parameters"):
        if key not in overrides:
            continue
        changes = _with_rope_type(_as_object(overrides[key], key)) or {"rope_type": "default"}
        if changes.get("rope_type", rope.get("rope_type")) != rope.get("rope_type"):
            layer_types = [each for each, value in rope.items() if isinstance(value, dict)]
            rope = {each: value for each, value in rope.items() if each in (*_KEYS_OF_EVERY_ROPE_TYPE, *layer_types)}
        rope = _merge(rope, changes)
    if "rope_theta" in overrides:
        rope["rope_theta"] = overrides["rope_theta"]
    if name == "rope_scaling" and "rope_theta" in rope:
        config["rope_theta"] = rope.pop("rope_theta")
    config[name] = rope or None


def _with_rope_type(rope: dict[str, Any]) -> dict[str, Any]:
    """Older configs call that key `type`."""
    if "type" in rope:
        rope.setdefault("rope_type", rope.pop("type"))
    return rope


def _as_object(value: Any, key: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ConfigError(f"with --hf-overrides, {key} must be a JSON object, not {value!r:.80}")
    return dict(value or {})


def _merge(base: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_are_objects = isinstance(value, Mapping) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_are_objects else value
    return merged
