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
    if not (config_path.is_file() and tokenizer_path.is_file()):
        return []
    match read_json(config_path).get("eos_token"), read_json(tokenizer_path).get("added_tokens"):
        case str(text) | {"content": str(text)}, list(added):
            ids = (each.get("id") for each in added if isinstance(each, dict) and each.get("content") == text)
            return [each for each in ids if type(each) is int]
    return []
