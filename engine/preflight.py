"""The checks that need neither a device nor loaded weights."""

from dataclasses import dataclass

from engine.config import EngineConfig
from engine.drafts import find_draft
from engine.drafts.base import DraftSource
from engine.errors import ConfigError
from engine.layout import check_layout
from engine.models import TargetSource, find_target, read_supported_config
from engine.models.spec import ModelSpec


@dataclass(frozen=True)
class Sources:
    target: TargetSource
    draft: DraftSource | None


def check_support(config: EngineConfig) -> None:
    """The quick part of `preflight`: refuse an unsupported architecture or weight format."""
    read_supported_config(config)


def preflight(config: EngineConfig, weights: bool = True) -> Sources:
    """Fetch the checkpoints, and raise `ConfigError` if their configs cannot give the engine that is asked for.

    Without `weights`, only the configs are fetched, which is enough to plan with.
    """
    target = find_target(config, weights=weights and config.load_format != "dummy")
    if (config.context_length or 0) > target.spec.max_positions:
        raise ConfigError(
            f"--context-length {config.context_length} is beyond the {target.spec.max_positions} tokens "
            f"that {config.model} supports"
        )
    check_layout(config, target.spec)
    if config.speculative_eagle_topk > 1:
        _check_trees(config, target.spec)
    draft = find_draft(config, target)
    if draft is not None and draft.grows_trees:
        _check_tree_depth(config, target.spec, draft)
    return Sources(target, draft)


def _check_trees(config: EngineConfig, spec: ModelSpec) -> None:
    if spec.has_recurrent_state:
        raise ConfigError(
            f"draft trees do not work with the Gated DeltaNet layers of {config.model}, whose state follows one line "
            "of tokens; drop --speculative-eagle-topk"
        )


def _check_tree_depth(config: EngineConfig, spec: ModelSpec, draft: DraftSource) -> None:
    """Among a tree's own rows its mask replaces the window, so every node must have the root within its window."""
    # A suffix match fills all of a tree's rows with one chain.
    steps = draft.draft_length if config.speculative_suffix_min_match else draft.chain_length
    limit = "--speculative-num-draft-tokens" if config.speculative_suffix_min_match else "--speculative-num-steps"
    for attention in spec.attention:
        if 0 < attention.window <= steps:
            raise ConfigError(
                f"a tree of {steps} steps does not fit the attention window of {attention.window} tokens of "
                f"{config.model}; lower {limit} or drop --speculative-eagle-topk"
            )
