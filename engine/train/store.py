"""The trainer's output folder: the draft at the top, and under `training/` what a later run resumes from."""

import fcntl
import json
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch

from engine.checkpoints.hub import read_json
from engine.config import flag
from engine.drafts.checkpoint import SHORTLIST_FILE
from engine.errors import ConfigError
from engine.train.config import TrainConfig
from engine.train.shape import ModelShape
from engine.train.student import Export

FORMAT_VERSION = 1
_FREE_TO_CHANGE = ("out", "minutes", "device")
_TARGET_SIZES = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "layers": "num_layers",
    "heads": "num_heads",
    "kv_heads": "num_kv_heads",
    "head_dim": "head_dim",
}
"""The manifest's keys, which the format fixes, and the `ModelShape` fields that they hold."""


class Store:
    """Every file is replaced atomically, so a run may be stopped at any moment."""

    def __init__(self, config: TrainConfig, target: ModelShape, prompts_digest: str | None) -> None:
        self.config = config
        self.folder = Path(config.out or "").expanduser()
        self._training = self.folder / "training"
        self._manifest = self._training / "run.json"
        self._lock = self._training / "lock"
        given = asdict(config) | {"prompts": prompts_digest}
        self._settings = {name: value for name, value in given.items() if name not in _FREE_TO_CHANGE}
        self._target = {key: getattr(target, name) for key, name in _TARGET_SIZES.items()}

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other runs out of the folder, which must be new or hold an earlier part of this run."""
        try:
            if not self._manifest.is_file():
                self._check_unused()
            self._training.mkdir(parents=True, exist_ok=True)
            lock = self._lock.open("a")
        except OSError as error:
            raise ConfigError(f"cannot write in --out {self.folder}: {error.strerror}") from None
        with lock:
            with suppress(OSError):  # Some network file systems have no locks.
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise ConfigError(f"another run is training in {self.folder}; wait, or use a new --out") from None
            if self._manifest.is_file():
                self._check_resumable(read_json(self._manifest))
            yield

    def _check_unused(self) -> None:
        own_paths = (self._training, self._lock, _partial(self._manifest))
        has_other_files = any(path not in own_paths for path in self.folder.rglob("*"))
        if self.folder.is_file() or self._training.is_file() or has_other_files:
            raise ConfigError(f"--out {self.folder} already holds files that are not a training run; use a new folder")

    def _check_resumable(self, manifest: dict[str, Any]) -> None:
        if (version := manifest.get("format_version")) != FORMAT_VERSION:
            raise ConfigError(f"{self._manifest} has format version {version}; this release reads {FORMAT_VERSION}")
        if not isinstance(settings := manifest.get("settings"), dict):
            raise ConfigError(f"{self._manifest} is damaged: it has no settings; use a new --out")
        for name, value in settings.items():
            if self._settings.get(name) != value:
                was = "with other --prompts" if name == "prompts" else f"with {shlex.join(_flag_words(name, value))}"
                was = f"without {flag(name)}" if value is None or value is False else was
                raise ConfigError(f"the run in {self.folder} began {was}; do the same to resume, or use a new --out")
        if manifest.get("target") != self._target:
            raise ConfigError(
                f"{self.config.model} has changed shape since the run in {self.folder} began; use a new --out"
            )

    def has(self, name: str) -> bool:
        return (self._training / f"{name}.pt").is_file()

    def load(self, name: str) -> dict[str, Any] | None:
        path = self._training / f"{name}.pt"
        try:
            return torch.load(path, map_location="cpu", weights_only=True) if path.is_file() else None
        except PermissionError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
        except Exception:  # Unpickling damaged bytes can raise an error of any type.
            raise ConfigError(f"{path} is damaged; delete it to redo that part of the run") from None

    def save(self, name: str, content: dict[str, Any]) -> None:
        manifest = {"format_version": FORMAT_VERSION, "settings": self._settings, "target": self._target}
        _write_json(self._manifest, manifest)
        _replace(self._training / f"{name}.pt", lambda file: torch.save(content, file))

    def save_draft(self, export: Export) -> None:
        tensors = {name: x.bfloat16() if x.is_floating_point() else x for name, x in export.tensors.items()}
        if export.shortlist is not None:
            _write_json(self.folder / SHORTLIST_FILE, {"token_ids": export.shortlist}, indent=None)
        # `save_file` is not used, because it makes a file that only its owner can read.
        content = safetensors.torch.save(tensors, {"format": "pt"})
        _replace(self.folder / "model.safetensors", lambda file: file.write(content))
        _write_json(self.folder / "config.json", export.config)

    def save_card(self, facts: list[str]) -> None:
        words = ["outrider", "train-draft"]
        defaults = asdict(TrainConfig(out="."))
        for name, value in asdict(self.config).items():
            if name in ("model", "algorithm", "out") or value != defaults[name]:
                words += _flag_words(name, value)
        lines = [f"# {self.config.algorithm} draft for {self.config.model}", "", "```sh", shlex.join(words), "```", ""]
        text = "\n".join(lines + [f"- {fact}" for fact in facts]) + "\n"
        _replace(self.folder / "README.md", lambda file: file.write(text.encode(errors="replace")))


def _flag_words(name: str, value: Any) -> list[str]:
    return [flag(name)] if value is True else [flag(name), str(value)]


def _write_json(path: Path, content: dict[str, Any], indent: int | None = 2) -> None:
    _replace(path, lambda file: file.write(json.dumps(content, indent=indent).encode() + b"\n"))


def _partial(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


def _replace(path: Path, write: Callable[[BinaryIO], object]) -> None:
    partial = _partial(path)
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except (OSError, RuntimeError) as error:
        # When a write fails or is interrupted, torch raises a RuntimeError whose context is the real cause.
        cause = error.__context__ if isinstance(error, RuntimeError) else error
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        if not isinstance(cause, OSError):
            raise
        raise ConfigError(f"cannot write {path}: {cause.strerror}; the same command resumes the run") from None
    finally:
        with suppress(OSError):
            partial.unlink()
