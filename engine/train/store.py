"""The trainer's output folder: the draft at the top, and under `training/` what a later run resumes from."""

import json
import os
import pickle
import shlex
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from engine.checkpoints.hub import read_json
from engine.config import flag
from engine.drafts.checkpoint import SHORTLIST_FILE
from engine.errors import ConfigError
from engine.train.config import TrainConfig
from engine.train.student import Export

FORMAT_VERSION = 1
_FREE_TO_CHANGE = ("out", "minutes", "device")


class Store:
    """Every file is replaced whole, so a run may be stopped at any moment."""

    def __init__(self, config: TrainConfig, prompts_digest: str | None) -> None:
        self.config, self.folder = config, Path(config.out or "").expanduser()
        self._training = self.folder / "training"
        self._manifest = self._training / "run.json"
        given = asdict(config) | {"prompts": prompts_digest}
        self._settings = {name: value for name, value in given.items() if name not in _FREE_TO_CHANGE}
        if self._manifest.is_file():
            self._check_resumable(read_json(self._manifest))
        elif self.folder.is_file() or (
            self.folder.is_dir() and any(each != self._training for each in self.folder.iterdir())
        ):
            raise ConfigError(f"--out {self.folder} already holds files that are not a training run; use a new folder")
        try:
            self._training.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot make --out {self.folder}: {error.strerror}") from None

    def _check_resumable(self, manifest: dict[str, Any]) -> None:
        if (version := manifest.get("format_version")) != FORMAT_VERSION:
            raise ConfigError(f"{self._manifest} has format version {version}; this release reads {FORMAT_VERSION}")
        for name, value in manifest["settings"].items():
            if self._settings.get(name) != value:
                was = "other --prompts" if name == "prompts" else f"{flag(name)} {value}"
                raise ConfigError(f"the run in {self.folder} began with {was}; give the same to resume, or a new --out")

    def has(self, name: str) -> bool:
        return (self._training / f"{name}.pt").is_file()

    def load(self, name: str) -> dict[str, Any] | None:
        path = self._training / f"{name}.pt"
        try:
            return torch.load(path, map_location="cpu", weights_only=True) if path.is_file() else None
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
            raise ConfigError(f"{path} is damaged; delete it to redo that part of the run") from None

    def save(self, name: str, content: dict[str, Any]) -> None:
        _write_json(self._manifest, {"format_version": FORMAT_VERSION, "settings": self._settings})
        _replace(self._training / f"{name}.pt", lambda path: torch.save(content, path))

    def save_draft(self, export: Export) -> None:
        tensors = {name: x.bfloat16() if x.is_floating_point() else x for name, x in export.tensors.items()}
        if export.shortlist is not None:
            _write_json(self.folder / SHORTLIST_FILE, {"token_ids": export.shortlist}, indent=None)
        _replace(self.folder / "model.safetensors", lambda path: save_file(tensors, path, {"format": "pt"}))
        _write_json(self.folder / "config.json", export.config)

    def save_card(self, facts: list[str]) -> None:
        words, defaults = ["outrider", "train-draft"], asdict(TrainConfig(out="."))
        for name, value in asdict(self.config).items():
            if name in ("model", "algorithm", "out") or value != defaults[name]:
                words += [flag(name)] if value is True else [flag(name), str(value)]
        lines = [f"# {self.config.algorithm} draft for {self.config.model}", "", "```sh", shlex.join(words), "```", ""]
        text = "\n".join(lines + [f"- {fact}" for fact in facts]) + "\n"
        _replace(self.folder / "README.md", lambda path: path.write_text(text, encoding="utf-8"))


def _write_json(path: Path, content: dict[str, Any], indent: int | None = 2) -> None:
    _replace(path, lambda partial: partial.write_text(json.dumps(content, indent=indent) + "\n"))


def _replace(path: Path, write: Callable[[Path], object]) -> None:
    partial = path.with_name(path.name + ".partial")
    try:
        write(partial)
        os.replace(partial, path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
