"""From a name or a path to a local folder."""

import json
from pathlib import Path
from typing import Any

from engine.errors import ConfigError

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = ["model*.safetensors"]
_PICKLED_WEIGHTS = "pytorch_model.bin"
_LAYOUTS = ("model.safetensors", "model.safetensors.index.json", _PICKLED_WEIGHTS, f"{_PICKLED_WEIGHTS}.index.json")


def resolve(name: str, *, weights: bool) -> Path:
    """The folder that holds `name`, downloading whatever is not yet in the Hugging Face cache."""
    folder = Path(name).expanduser()
    if folder.is_file():
        raise ConfigError(f"{name} is a file; give the folder that holds config.json")
    if not folder.is_dir():
        folder = _fetch(name, weights)
    if not (folder / "config.json").is_file():
        raise ConfigError(f"{name} has no config.json, so it is not a Hugging Face checkpoint")
    return folder


def _fetch(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    patterns = _SMALL_FILES + _WEIGHT_FILES * weights
    try:
        # A complete copy in the cache is used as it is, so a restart needs no network and never changes the model.
        folder = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
        if _is_complete(folder, weights):
            return folder
    except HFValidationError:
        raise ConfigError(f"model {name!r} is not a folder, and is not a valid Hugging Face name") from None
    except OSError:
        pass
    try:
        folder = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
        if weights and not _is_complete(folder, weights):
            listed = [file.name for file in weight_files(folder)]
            snapshot_download(name, allow_patterns=[_PICKLED_WEIGHTS] if listed == [_LAYOUTS[0]] else listed)
        return folder
    except ConfigError:
        raise
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ConfigError(
            f"model {name!r} is not a folder, and Hugging Face did not supply it. "
            f"Check the name and the network, and set HF_TOKEN if it is gated. ({reason})"
        ) from None


def _is_complete(folder: Path, weights: bool) -> bool:
    files = weight_files(folder) if weights else [folder / "tokenizer.json"]
    return all(file.is_file() for file in [folder / "config.json", *files])


def weight_files(folder: Path) -> list[Path]:
    """The files of tensors that the checkpoint should have.

    The order of preference is transformers', which leaves an old index behind when it saves a model as one file.
    """
    found = next((folder / name for name in _LAYOUTS if (folder / name).is_file()), folder / _LAYOUTS[0])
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


def read_text_config(path: Path) -> dict[str, Any]:
    """A config's settings, over those of its `text_config` if it has one."""
    settings = read_json(path)
    nested = settings.get("text_config")
    return (nested if isinstance(nested, dict) else {}) | {k: v for k, v in settings.items() if v is not None}
