"""What all draft checkpoints share: telling the method from the files, layer ids, and borrowed or reduced heads."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.checkpoints.hub import read_json
from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import DummyWeights, Weights
from engine.errors import ConfigError
from engine.models.base import Target

SHORTLIST_FILE = "shortlist.json"
"""Optional, for a draft that borrows its target's head: `{"token_ids": [...]}`, the only rows worth scoring."""

_ARCHITECTURES = {
    "DFlashDraftModel": "dflash",
    "EagleLlamaForCausalLM": "eagle",
    "LlamaForCausalLMEagle": "eagle",
    "Eagle3LlamaForCausalLM": "eagle3",
    "Eagle3Qwen3ForCausalLM": "eagle3",
    "LlamaForCausalLMEagle3": "eagle3",
}
_LOOK_ALIKES = {"markov_rank": "DSpark", "projector_type": "Domino", "spec_config": "SpecForge's spec_config form"}


class DraftFiles:
    def __init__(self, folder: Path, dummy: bool = False) -> None:
        self.folder, self.name = folder, f"the draft in {folder}"
        self.config = read_json(folder / "config.json")
        self.from_speculators = "speculators_model_type" in self.config
        self._reader = DummyWeights if dummy else Weights
        self.tensor_names = self._reader(folder, torch.float32, torch.device("cpu")).names
        self.algorithm = self._detect()

    def _detect(self) -> str:
        config, names = self.config, self.tensor_names
        for key, kind in _LOOK_ALIKES.items():
            if config.get(key) or self.section("dflash_config").get(key):
                raise ConfigError(f"{self.name} sets {key}, so it is {kind}, which is not supported")
        listed = config.get("architectures")
        kind = str(
            config.get("speculators_model_type") or (listed[0] if isinstance(listed, list) and listed else listed)
        )
        if self.from_speculators and kind in ("eagle3", "dflash"):
            return kind
        if kind in _ARCHITECTURES:
            return _ARCHITECTURES[kind]
        # The original EAGLE checkpoints call themselves plain models.
        if kind in ("LlamaForCausalLM", "Qwen2ForCausalLM") and ("fc.weight" in names or not names):
            is_third = any("hidden_norm" in name for name in names) or "draft_vocab_size" in config
            return "eagle3" if is_third else "eagle"
        raise ConfigError(f"{self.name} is a {kind}, not an EAGLE, EAGLE-3 or DFlash draft that is supported")

    def section(self, key: str) -> dict[str, Any]:
        if not isinstance(section := self.config.get(key) or {}, dict):
            raise ConfigError(f"{key} of {self.name} must be an object, not {section!r}")
        return section

    def read_spec(self, target: DecoderSpec) -> DecoderSpec:
        """The dimensions of the draft's own layers, once it is known to fit the target."""
        raw = self.section("transformer_layer_config") if self.from_speculators else self.config
        if raw.get("model_type") not in ("llama", "qwen2", "qwen3"):
            raise ConfigError(f"{self.name} has {raw.get('model_type')} layers; llama, qwen2 and qwen3 are supported")
        spec = DecoderSpec.parse(raw, self.name)
        self.check_fit("hidden size", self.config.get("target_hidden_size") or spec.width, target.width)
        self.check_fit("vocabulary", spec.vocab_size, target.vocab_size)
        if not (kinds := raw.get("layer_types")):
            return spec
        # The makers mask by these two keys whatever the family, though a Llama model itself has no windows.
        window: Any = raw.get("sliding_window") if raw["model_type"] == "llama" else max(spec.windows)
        if "sliding_attention" in kinds and (type(window) is not int or window < 1):
            raise ConfigError(f"{self.name} has sliding_attention layers, but no sliding_window is in force")
        return replace(spec, windows=tuple(window if kind == "sliding_attention" else 0 for kind in kinds))

    def check_fit(self, what: str, drafts: int, targets: int) -> None:
        if drafts != targets:
            raise ConfigError(
                f"{self.name} does not fit this model: it was made for a {what} of {drafts}, "
                f"and the model's is {targets}. Use a draft trained for this model"
            )

    def read_taps(
        self, listed: Iterable[tuple[Any, int]], default: Iterable[int], override: tuple[int, ...] | None, layers: int
    ) -> tuple[int, ...]:
        """`listed` pairs each list of layer ids in the config with what turns its ids into taps."""
        found = set()
        for ids, shift in listed:
            if ids is not None:
                if not _is_id_list(ids):
                    raise ConfigError(f"the layer ids of {self.name} must be a list of numbers, not {ids!r}")
                found.add(tuple(layer + shift for layer in ids))
        if len(found) > 1 and override is None:
            raise ConfigError(
                f"{self.name} lists its layers twice, as the taps {' and '.join(str(list(each)) for each in found)}; "
                "choose with --speculative-taps"
            )
        taps = override if override is not None else found.pop() if found else tuple(default)
        if not taps or list(taps) != sorted(set(taps)) or taps[0] < 0 or taps[-1] > layers:
            raise ConfigError(
                f"{self.name if override is None else '--speculative-taps'} taps the inputs of layers {list(taps)}, "
                f"but taps must ascend without repeats from 0 to {layers}, the target's layer count"
            )
        return taps

    def open(self, like: Tensor) -> AbstractContextManager[Weights]:
        """The tensors in the target's dtype and on its device. Each must be read."""
        return self._reader(self.folder, like.dtype, like.device).exactly()

    def read_embedding(self, weights: Weights, spec: DecoderSpec, target: Target) -> Tensor:
        borrowed = target.vocabulary.whole(target.embedding)
        if "embed_tokens.weight" not in weights and spec.width == borrowed.shape[1]:
            return borrowed
        own = weights.take("embed_tokens.weight", spec.vocab_size, spec.width)
        return borrowed if torch.equal(own, borrowed) else own

    def read_head(self, weights: Weights, spec: DecoderSpec, target: Target) -> tuple[Tensor, Tensor | None]:
        """The head's matrix, and the target's token id for each of its rows unless they are the same."""
        borrowed = target.vocabulary.whole(target.head.weight)
        size, tokens = self.config.get("draft_vocab_size") or spec.vocab_size, None
        if size != spec.vocab_size or "d2t" in weights:
            tokens = self._read_vocabulary(weights, spec, size)
        if "lm_head.weight" in weights or tokens is not None or spec.width != borrowed.shape[1]:
            own = weights.take("lm_head.weight", size, spec.width)
            return borrowed if torch.equal(own, borrowed) else own, tokens
        if not (self.folder / SHORTLIST_FILE).is_file():
            return borrowed, None
        if not _is_id_list(ids := read_json(self.folder / SHORTLIST_FILE).get("token_ids")):
            raise ConfigError(f"{self.folder / SHORTLIST_FILE} must hold a list of token_ids")
        tokens = self._check_tokens(torch.tensor(ids, device=borrowed.device), SHORTLIST_FILE, spec)
        return borrowed[tokens], tokens

    def _read_vocabulary(self, weights: Weights, spec: DecoderSpec, size: int) -> Tensor:
        offsets = weights.stored("d2t", size)
        if offsets.is_floating_point():
            raise ConfigError(f"d2t of {self.name} is {offsets.dtype}; it must hold integers, which do not round")
        tokens = self._check_tokens(offsets + torch.arange(size, device=offsets.device), "d2t, read as offsets,", spec)
        if "t2d" in weights and not torch.equal(
            weights.stored("t2d", spec.vocab_size).nonzero()[:, 0], tokens.sort().values.long()
        ):
            raise ConfigError(
                f"d2t and t2d of {self.name} name different tokens; d2t must hold offsets, not token ids, "
                "and both must have been filled in when the draft was saved"
            )
        return tokens

    def _check_tokens(self, tokens: Tensor, table: str, spec: DecoderSpec) -> Tensor:
        if tokens.min() < 0 or tokens.max() >= spec.vocab_size:
            raise ConfigError(f"{table} of {self.name} maps outside the vocabulary of {spec.vocab_size} tokens")
        return tokens.int()


def _is_id_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) is int for each in value)
