"""Find a checkpoint's local folder, from a path or a Hugging Face name, and read its JSON files."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from engine.checkpoints.overrides import apply_overrides
from engine.config import EngineConfig
from engine.errors import ConfigError

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "tiktoken.model"]
_WEIGHT_FILES = ["model*.safetensors"]
_PICKLED_WEIGHTS = "pytorch_model.bin"
_ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", _PICKLED_WEIGHTS, f"{_PICKLED_WEIGHTS}.index.json")


def fetch_model(config: EngineConfig, *, weights: bool = False) -> Path:
    """The target model's folder. Everything that reads the model's files finds them here, at the same revision."""
    return resolve(config.model, weights=weights, revision=config.revision)


def resolve(name: str, *, weights: bool, revision: str | None = None) -> Path:
    """The folder that holds `name`, downloading whatever is not yet in the Hugging Face cache."""
    folder = Path(name).expanduser()
    if folder.is_file():
        raise ConfigError(f"{name} is a file; give the folder that holds config.json")
    if not folder.is_dir():
        folder = _fetch(name, weights, revision)
    if not (folder / "config.json").is_file():
        raise _not_a_checkpoint(name)
    return folder


def _not_a_checkpoint(name: str) -> ConfigError:
    return ConfigError(f"{name} has no config.json, so it is not a Hugging Face checkpoint")


def _fetch(name: str, weights: bool, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError

    patterns = _SMALL_FILES + _WEIGHT_FILES if weights else _SMALL_FILES
    try:
        # A complete copy in the cache is used as it is, so a restart needs no network and never changes the model.
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=True))
        if _is_complete(folder, weights):
            return folder
    except HFValidationError:
        raise ConfigError(f"model {name!r} is not a folder, and is not a valid Hugging Face name") from None
    except OSError:
        pass
    try:
        # All files come from the commit that gave config.json. A mirror may name a newer head than the one it holds.
        try:
            commit = Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
        except RemoteEntryNotFoundError:
            raise _not_a_checkpoint(name) from None
        download = partial(snapshot_download, name, revision=commit)
        folder = Path(download(allow_patterns=patterns, ignore_patterns=["*/*"]))
        if weights and not _is_complete(folder, weights):
            # Either an index names files that the patterns missed, or there are no safetensors at all.
            listed = [file.name for file in weight_files(folder)]
            download(allow_patterns=[_PICKLED_WEIGHTS] if listed == [_ENTRY_FILES[0]] else listed)
        return folder
    except ConfigError:
        raise
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        at_revision = "" if revision is None else f" at the revision {revision!r}"
        raise ConfigError(
            f"model {name!r} is not a folder, and Hugging Face did not supply it{at_revision}. "
            f"Check the name and the network, and set HF_TOKEN if it is gated. ({reason})"
        ) from None


def _is_complete(folder: Path, weights: bool) -> bool:
    tokenizer = "tiktoken.model" if (folder / "tiktoken.model").is_file() else "tokenizer.json"
    files = weight_files(folder) if weights else [folder / tokenizer]
    return all(file.is_file() for file in [folder / "config.json", *files])


def weight_files(folder: Path) -> list[Path]:
    """The weight files that the checkpoint should have.

    As in transformers, a single file comes before an index, which may be left over from an earlier save.
    """
    found = next((folder / name for name in _ENTRY_FILES if (folder / name).is_file()), folder / _ENTRY_FILES[0])
    if found.suffix != ".json":
        return [found]
    names = read_json(found).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ConfigError(f"{found} has no weight_map from tensors to file names")
    return [folder / name for name in sorted(set(names.values()))]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return content


def read_model_config(folder: Path, overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    return apply_overrides(read_json(folder / "config.json"), overrides)


def read_text_config(path: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A config's settings, merged with its `text_config` if it has one. Top-level values other than null win."""
    settings = apply_overrides(read_json(path), overrides)
    nested = settings.get("text_config")
    return (nested if isinstance(nested, dict) else {}) | {k: v for k, v in settings.items() if v is not None}
