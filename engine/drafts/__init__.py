"""The draft methods, and the choice of a draft for a target."""

import hashlib
from pathlib import Path

import torch

from engine.checkpoints.hub import resolve
from engine.checkpoints.weights import Weights
from engine.config import DEFAULT_MODEL, EngineConfig
from engine.drafts.base import DraftSource
from engine.drafts.eagle3 import Eagle3Source
from engine.errors import ConfigError
from engine.models import TargetSource

METHODS: dict[str, type[DraftSource]] = {"eagle3": Eagle3Source}
DEFAULT_METHOD = "eagle3"

BUNDLED = Path(__file__).parent / "bundled"
_DEFAULT_MODEL_FINGERPRINT = "f31c210454bc31ec"


def find_draft(config: EngineConfig, target: TargetSource) -> DraftSource | None:
    """The draft that the settings ask for, or the bundled one if they leave it open and it suits the target."""
    if config.speculative_algorithm == "none":
        return None
    algorithm, real = config.speculative_algorithm or DEFAULT_METHOD, config.load_format != "dummy"
    if config.speculative_draft_model_path is not None:
        return METHODS[algorithm](resolve(config.speculative_draft_model_path, weights=real), target.spec)
    if (BUNDLED / algorithm).is_dir() and (
        target.name == DEFAULT_MODEL or (real and _fingerprint(target) == _DEFAULT_MODEL_FINGERPRINT)
    ):
        return METHODS[algorithm](BUNDLED / algorithm, target.spec)
    if config.speculative_algorithm or config.speculative_num_steps or config.speculative_num_draft_tokens:
        raise ConfigError(
            f"speculation needs a draft, and none is bundled for {target.name}; "
            "give --speculative-draft-model-path, or make one with `outrider train-draft`"
        )
    return None


def _fingerprint(target: TargetSource) -> str:
    """Recognises a copy of a model in a folder. A fine-tune keeps the config, but not these weights."""
    spec, weights = target.spec, Weights(target.folder, torch.float32, torch.device("cpu"))
    tensor = weights.take("model.layers.0.self_attn.k_proj.weight", spec.kv_heads * spec.head_dim, spec.width)
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:16]
