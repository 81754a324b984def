"""The draft methods, and the choice of a draft for a target. `engine.draft_methods` is their registry."""

import hashlib
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from engine.checkpoints.hub import resolve
from engine.checkpoints.weights import Weights
from engine.config import DEFAULT_MODEL, EngineConfig
from engine.draft_methods import DRAFT_METHODS, takes_checkpoint
from engine.drafts.base import DraftSource
from engine.drafts.checkpoint import DraftFiles
from engine.drafts.learnable import check_learnable, starting_draft
from engine.drafts.mtp import has_mtp
from engine.drafts.suffix import StandInSource
from engine.errors import ConfigError
from engine.layers.attention import AttentionSpec
from engine.models import TargetSource

BUNDLED = Path(__file__).parent / "bundled"
_DEFAULT_MODEL_FINGERPRINT = "f31c210454bc31ec"


def find_draft(config: EngineConfig, target: TargetSource) -> DraftSource | None:
    """The draft that the settings ask for. If they leave it open: the target's own MTP head, or the bundled draft."""
    draft = _find_method(config, target)
    if config.speculative_learn:
        check_learnable(draft)
    if draft is not None and config.speculative_suffix_min_match:
        return StandInSource(draft, config)
    return draft


def bundled_draft(algorithm: str) -> Path | None:
    """The folder of the default model's draft for this method, if there is one."""
    method = DRAFT_METHODS.get(algorithm)
    folder = BUNDLED / (method.variant_of if method and method.variant_of else algorithm)
    return folder if folder.is_dir() else None


def _default_method(config: EngineConfig) -> str:
    """The block draft is the faster on a GPU, and narrowly on a CPU. `docs/speculation.md` has the timings.

    Lengths, tree sizes and layers that come without a method are EAGLE-3's, since they may not fit a block.
    """
    sets_length = config.speculative_num_steps or config.speculative_num_draft_tokens
    return "eagle3" if sets_length or config.speculative_eagle_topk > 1 or config.speculative_taps else "dflash"


def _find_method(config: EngineConfig, target: TargetSource) -> DraftSource | None:
    algorithm = config.speculative_algorithm
    dummy = config.load_format == "dummy"
    if algorithm == "none":
        return None
    if algorithm is None and config.speculative_draft_model_path is None and not dummy and has_mtp(target):
        algorithm = "mtp"
    if algorithm == "eagle" and config.speculative_draft_model_path is None and target.spec.mtp is not None:
        algorithm = "mtp"  # as in SGLang
    if algorithm is not None and not takes_checkpoint(algorithm):
        return _source_class(algorithm)(target, config)

    folder = _find_checkpoint(config, target)
    if config.speculative_learn:
        files = starting_draft(config, target, folder)
    elif folder is None:
        return None
    else:
        files = DraftFiles(folder, dummy=not target.has_weights)
    found = _detect_method(files)
    if algorithm not in (None, found, DRAFT_METHODS[found].variant_of):
        raise ConfigError(f"{files.name} is for {found}, not {algorithm}; drop or change --speculative-algorithm")
    return _source_class(found)(target, config, files)


def _source_class(algorithm: str) -> Any:
    return resolve_name(DRAFT_METHODS[algorithm].source)


def _detect_method(files: DraftFiles) -> str:
    for algorithm in filter(takes_checkpoint, DRAFT_METHODS):
        if _source_class(algorithm).matches(files):
            return algorithm
    raise ConfigError(
        f"{files.name} is a {files.architecture}, "
        "not an EAGLE, EAGLE-3, DFlash, DFlash 2 or DSpark draft that is supported"
    )


def _find_checkpoint(config: EngineConfig, target: TargetSource) -> Path | None:
    if config.speculative_draft_model_path is not None:
        return resolve(config.speculative_draft_model_path, weights=target.has_weights)
    bundled = bundled_draft(config.speculative_algorithm or _default_method(config))
    if bundled is not None and is_default_model(target):
        return bundled
    if config.asks_for_speculation and not config.speculative_learn:
        raise ConfigError(
            f"speculation needs a draft, and none is bundled for {target.name}; give --speculative-draft-model-path, "
            "make one with `outrider train-draft`, or use --speculative-algorithm ngram"
        )
    return None


def is_default_model(target: TargetSource) -> bool:
    return target.name == DEFAULT_MODEL or (target.has_weights and _is_copy_of_default_model(target))


def _is_copy_of_default_model(target: TargetSource) -> bool:
    """Compares one weight, since a fine-tune has the same config."""
    attention = target.spec.layers[0].mixer
    quantization = target.spec.quantization
    if not isinstance(attention, AttentionSpec) or (quantization is not None and not quantization.online):
        return False
    weights = Weights(target.folder, torch.float32, torch.device("cpu"))
    shape = (attention.num_kv_heads * attention.head_dim, attention.hidden_size)
    tensor = weights.take("model.layers.0.self_attn.k_proj.weight", *shape)
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:16] == _DEFAULT_MODEL_FINGERPRINT
