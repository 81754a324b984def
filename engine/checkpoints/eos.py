"""The tokens that end a model's reply."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine.checkpoints.hub import read_json, read_text_config
from engine.errors import ConfigError


def read_eos_tokens(folder: Path, overrides: Mapping[str, Any] | None = None) -> tuple[int, ...]:
    """From all three sources: chat models often list their end-of-turn token in only one of them."""
    tokens = set(_tokenizer_eos(folder))
    for path in (folder / "config.json", folder / "generation_config.json"):
        listed = read_text_config(path, overrides).get("eos_token_id") if path.is_file() else None
        if listed is None:
            continue
        ids = listed if isinstance(listed, list) else [listed]
        if any(type(each) is not int for each in ids):
            raise ConfigError(f"eos_token_id in {path} must be a token id or a list of them, not {listed!r}")
        tokens.update(ids)
    return tuple(sorted(tokens))


def _tokenizer_eos(folder: Path) -> list[int]:
    config_path = folder / "tokenizer_config.json"
    tokenizer_path = folder / "tokenizer.json"
    if not config_path.is_file():
        return []
    config = read_json(config_path)
    added = read_json(tokenizer_path).get("added_tokens") if tokenizer_path.is_file() else _added_tokens(config)
    match config.get("eos_token"), added:
        case str(text) | {"content": str(text)}, list(entries):
            ids = (each.get("id") for each in entries if isinstance(each, dict) and each.get("content") == text)
            return [each for each in ids if type(each) is int]
    return []


def _added_tokens(config: dict[str, Any]) -> list[dict[str, Any]]:
    """From tokenizer_config.json, in the form that tokenizer.json gives them."""
    by_id = config.get("added_tokens_decoder")
    entries = by_id.items() if isinstance(by_id, dict) else ()
    return [entry | {"id": int(key)} for key, entry in entries if key.isdecimal() and isinstance(entry, dict)]
