"""How a checkpoint's config says that its weights are quantised."""

from dataclasses import dataclass
from typing import Any

from engine.errors import ConfigError


@dataclass(frozen=True)
class BlockFp8:
    block: tuple[int, int]
    """The rows and columns that share a scale."""


def read_quantization(config: dict[str, Any], source: str) -> BlockFp8 | None:
    """`None` for a checkpoint that is not quantised. A format that we cannot read is refused by name."""
    settings = config.get("quantization_config")
    if not settings:
        return None
    if not isinstance(settings, dict):
        settings = {"quant_method": settings}
    match settings:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            if settings.get("activation_scheme", "dynamic") == "dynamic":
                return BlockFp8((rows, columns))
    raise ConfigError(
        f"{source} is quantised ({settings.get('quant_method', 'unnamed')}) in a way that is not supported; "
        "use a 16- or 32-bit checkpoint, or FP8 with a weight_block_size and dynamic activations"
    )
