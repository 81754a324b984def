"""The target models, by the architecture that their config names."""

from dataclasses import dataclass
from pathlib import Path

from engine.checkpoints.hub import read_json, resolve
from engine.checkpoints.spec import DecoderSpec
from engine.errors import ConfigError
from engine.models.base import Target
from engine.models.decoder import Decoder

ARCHITECTURES: dict[str, tuple[str, type[Target]]] = {
    "LlamaForCausalLM": ("llama", Decoder),
    "MistralForCausalLM": ("mistral", Decoder),
    "MixtralForCausalLM": ("mixtral", Decoder),
    "Qwen2ForCausalLM": ("qwen2", Decoder),
    "Qwen3ForCausalLM": ("qwen3", Decoder),
    "Qwen3MoeForCausalLM": ("qwen3_moe", Decoder),
    "Qwen3NextForCausalLM": ("qwen3_next", Decoder),
    "Qwen3_5ForCausalLM": ("qwen3_5_text", Decoder),
    "Qwen3_5ForConditionalGeneration": ("qwen3_5", Decoder),
    "Qwen3_5MoeForCausalLM": ("qwen3_5_moe_text", Decoder),
    "Qwen3_5MoeForConditionalGeneration": ("qwen3_5_moe", Decoder),
}
"""The config's `model_type` and our class, for each architecture."""


@dataclass(frozen=True)
class TargetSource:
    """A supported target, on disk but not loaded."""

    name: str
    folder: Path
    spec: DecoderSpec
    model: type[Target]


def find_target(name: str, *, weights: bool = True) -> TargetSource:
    """Refuse an unsupported model before its weights are downloaded."""
    folder = resolve(name, weights=False)
    raw = read_json(folder / "config.json")
    listed = raw.get("architectures")
    architecture = str(listed[0] if isinstance(listed, list) and listed else listed)
    family, model = ARCHITECTURES.get(architecture, (None, None))
    if model is None or family != raw.get("model_type"):
        raise ConfigError(
            f"{name} has the architecture {architecture} (model type {raw.get('model_type')}), "
            f"which is not supported; use one of {', '.join(ARCHITECTURES)}"
        )
    spec = DecoderSpec.parse(raw, name)
    return TargetSource(name, resolve(name, weights=True) if weights else folder, spec, model)
