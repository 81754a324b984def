"""The draft methods, and the choice of a draft for a target."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import torch

from engine.checkpoints.hub import resolve
from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import Weights
from engine.config import DEFAULT_MODEL, EngineConfig
from engine.drafts.base import DraftSource
from engine.drafts.checkpoint import DraftFiles
from engine.drafts.dflash import DFlashSource
from engine.drafts.eagle import EagleSource
from engine.drafts.eagle3 import Eagle3Source
from engine.drafts.mtp import MtpSource, has_mtp
from engine.drafts.ngram import NgramSource
from engine.errors import ConfigError
from engine.models import TargetSource

TRAINED_METHODS: dict[str, Callable[[DraftFiles, DecoderSpec, EngineConfig], DraftSource]] = {
    "eagle": EagleSource,
    "eagle3": Eagle3Source,
    "dflash": DFlashSource,
}
DEFAULT_METHOD = "eagle3"

BUNDLED = Path(__file__).parent / "bundled"
_DEFAULT_MODEL_FINGERPRINT = "f31c210454bc31ec"


def find_draft(config: EngineConfig, target: TargetSource) -> DraftSource | None:
    """The draft that the settings ask for, or if they leave it open, the target's own or the bundled one."""
    asked, dummy = config.speculative_algorithm, config.load_format == "dummy"
    if asked == "none":
        return None
    if asked == "ngram":
        return NgramSource(config)
    if asked == "mtp" or (
        asked is None and config.speculative_draft_model_path is None and not dummy and has_mtp(target)
    ):
        return MtpSource(target, config)
    if config.speculative_draft_model_path is not None:
        folder = resolve(config.speculative_draft_model_path, weights=not dummy)
    elif (bundled := BUNDLED / (asked or DEFAULT_METHOD)).is_dir() and _is_default_model(target, dummy):
        folder = bundled
    elif config.asks_for_speculation:
        raise ConfigError(
            f"speculation needs a draft, and none is bundled for {target.name}; give --speculative-draft-model-path, "
            "make one with `outrider train-draft`, or use --speculative-algorithm ngram"
        )
    else:
        return None
    files = DraftFiles(folder, dummy)
    if asked not in (None, files.algorithm):
        raise ConfigError(f"{files.name} is for {files.algorithm}, not {asked}; drop or change --speculative-algorithm")
    return TRAINED_METHODS[files.algorithm](files, target.spec, config)


def _is_default_model(target: TargetSource, dummy: bool) -> bool:
    if target.name == DEFAULT_MODEL:
        return True
    return not dummy and not target.spec.hybrid and _fingerprint(target) == _DEFAULT_MODEL_FINGERPRINT


def _fingerprint(target: TargetSource) -> str:
    """Recognises a copy of a model in a folder. A fine-tune keeps the config, but not these weights."""
    spec, weights = target.spec, Weights(target.folder, torch.float32, torch.device("cpu"))
    tensor = weights.take("model.layers.0.self_attn.k_proj.weight", spec.kv_heads * spec.head_dim, spec.width)
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:16]
