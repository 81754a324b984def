"""Checks that a checkpoint can replace the one that an engine has loaded, before the engine gives that one up."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from engine.checkpoints.fingerprint import fingerprint
from engine.checkpoints.hub import weight_files
from engine.config import EngineConfig
from engine.drafts import bundled_draft, is_default_model
from engine.errors import ConfigError
from engine.models import find_target
from engine.preflight import preflight
from engine.text.tokenizer import Tokenizer, TokenizerDigest

Shapes = dict[str, list[int]]


class LoadedCheckpoint:
    """What an engine loaded. It is read when the engine starts, because a trainer may later overwrite the files."""

    def __init__(self, config: EngineConfig, algorithm: str) -> None:
        """`algorithm` is the draft method that the engine chose."""
        self._config = config
        self._algorithm = algorithm
        target = find_target(config, weights=config.load_format != "dummy")
        self._spec = target.spec
        # A model that learns its draft from nothing runs a method that has a bundled draft, but not that draft.
        is_own_draft = config.speculative_learn and not is_default_model(target)
        self._runs_bundled_draft = bundled_draft(algorithm) is not None and not is_own_draft
        self._files = [] if config.load_format == "dummy" else weight_files(target.folder)
        self._shapes = _read_shapes([file for file in self._files if file.suffix == ".safetensors"])
        self.fingerprint = fingerprint(self._files)
        """The same for copies of a checkpoint, and different after training has changed it."""

    def check_update(self, path: str, tokenizer: TokenizerDigest) -> EngineConfig:
        """The settings that load `path` in place of this checkpoint. Raises `ConfigError` if it cannot replace it.

        `tokenizer` describes the one that the API replicas hold. Its files may have been overwritten since.
        """
        config = self._config_for(path)
        target = preflight(config).target
        if target.spec != self._spec:
            raise ConfigError(
                f"the config of {path} describes another model than the one being served; "
                "an update changes only the weights, so redeploy to change the model"
            )
        files = weight_files(target.folder)
        if any(file.suffix != ".safetensors" for file in files):
            raise ConfigError(f"the weights of {path} are pickled, and an update reads only safetensors files")
        shapes = _read_shapes(files)
        self._check_tensors(path, shapes)
        _check_tokenizer(path, Tokenizer(target.folder, config.chat_template).digest(), tokenizer)
        if not self._is_still_on_disk():
            # A failed load could not be undone, so find now what loading would find.
            if self._shapes and shapes.keys() != self._shapes.keys():
                name = min(shapes.keys() ^ self._shapes.keys())
                raise ConfigError(f"the tensor {name} is in only one of {path} and the checkpoint being served")
            _check_finite(files)
        return config

    def _config_for(self, path: str) -> EngineConfig:
        """The draft stays the same. Left to itself, an engine picks a bundled one only for the original weights."""
        draft = self._config.speculative_draft_model_path
        if draft is None and self._runs_bundled_draft:
            draft = str(bundled_draft(self._algorithm))
        return replace(
            self._config,
            model=path,
            revision=None,
            load_format="auto",
            speculative_algorithm=self._algorithm,
            speculative_draft_model_path=draft,
            speculative_learn_inherit=self._config.speculative_learn_dir is not None,
        )

    def _check_tensors(self, path: str, shapes: Shapes) -> None:
        # A whole top-level module may be absent, such as a tied `lm_head`. Loading decides whether it was needed.
        modules = {name.partition(".")[0] for name in shapes}
        for name, expected in self._shapes.items():
            if name not in shapes:
                if name.partition(".")[0] in modules:
                    raise ConfigError(f"{path} lacks the tensor {name}")
            elif shapes[name] != expected:
                raise ConfigError(f"the tensor {name} in {path} has shape {shapes[name]}, not {expected}")

    def _is_still_on_disk(self) -> bool:
        try:
            return fingerprint(self._files) == self.fingerprint
        except OSError:
            return False


def _read_shapes(files: list[Path]) -> Shapes:
    """From the files' headers. Opening a file also checks that it is as long as its header says."""
    shapes: Shapes = {}
    for file in files:
        try:
            with safe_open(file, framework="pt") as tensors:
                names = tensors.keys()
                shapes |= {name: tensors.get_slice(name).get_shape() for name in names}
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"{file} is missing, damaged or incomplete: {error}") from None
    # Old checkpoints store RoPE's frequencies, which are never read.
    return {name: shape for name, shape in shapes.items() if not name.endswith("inv_freq")}


def _check_finite(files: list[Path]) -> None:
    for file in files:
        with safe_open(file, framework="pt") as tensors:
            names = tensors.keys()
            for name in names:
                tensor = tensors.get_tensor(name)
                if tensor.is_floating_point() and tensor.element_size() > 1 and not torch.isfinite(tensor).all():
                    raise ConfigError(f"the tensor {name} in {file} holds NaN or infinity")


def _check_tokenizer(path: str, new: TokenizerDigest, old: TokenizerDigest) -> None:
    """The API replicas keep the deployed model's tokenizer, so the new weights must expect the same prompts."""
    if new.vocabulary != old.vocabulary:
        raise ConfigError(f"{path} has another vocabulary than the model being served; redeploy to change it")
    if new.chat_template != old.chat_template:
        raise ConfigError(
            f"{path} has another chat template than the model being served; "
            "redeploy to change it, or start the server with --chat-template to fix one"
        )
