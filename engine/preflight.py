"""The checks that need neither a device nor loaded weights."""

from dataclasses import dataclass

from engine.config import EngineConfig
from engine.drafts import find_draft
from engine.drafts.base import DraftSource
from engine.errors import ConfigError
from engine.models import TargetSource, find_target


@dataclass(frozen=True)
class Sources:
    target: TargetSource
    draft: DraftSource | None


def preflight(config: EngineConfig) -> Sources:
    """Fetch the checkpoints, and raise `ConfigError` if their configs cannot give the engine that is asked for."""
    target = find_target(config.model, weights=config.load_format != "dummy")
    if (config.context_length or 0) > target.spec.max_positions:
        raise ConfigError(
            f"--context-length {config.context_length} is beyond the {target.spec.max_positions} tokens "
            f"that {config.model} supports"
        )
    return Sources(target, find_draft(config, target))
