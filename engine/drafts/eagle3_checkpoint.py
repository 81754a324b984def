"""What an EAGLE-3 checkpoint in the SpecForge layout says, and whether it fits its target."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.checkpoints.hub import read_json
from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import Weights
from engine.errors import ConfigError

ARCHITECTURES = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "LlamaForCausalLM")
TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
SHORTLIST_FILE = "shortlist.json"
"""Optional, for a draft that borrows its target's head: `{"token_ids": [...]}`, the only rows worth scoring."""

_UNSUPPORTED_KEYS = ("norm_before_residual", "norm_before_fc", "norm_output", "spec_config", "bias")


def default_taps(layers: int) -> tuple[int, ...]:
    return 2, layers // 2, layers - 3


def check_taps(taps: Any, layers: int, source: str) -> tuple[int, ...]:
    if not taps or list(taps) != sorted(set(taps)) or taps[0] < 0 or taps[-1] > layers:
        raise ConfigError(
            f"{source} taps the inputs of layers {list(taps)}, but taps must ascend without repeats "
            f"from 0 to {layers}, the target's layer count"
        )
    return tuple(taps)


class Eagle3Checkpoint:
    def __init__(self, folder: Path, target: DecoderSpec) -> None:
        self.folder, self._name = folder, f"the draft in {folder}"
        raw = read_json(folder / "config.json")
        if raw.get("architectures") not in ([name] for name in ARCHITECTURES) or raw.get("model_type") != "llama":
            raise ConfigError(
                f"{self._name} has the architecture {raw.get('architectures')}; "
                f"eagle3 reads {ARCHITECTURES[0]} checkpoints in the SpecForge layout"
            )
        nested = raw.get("eagle_config") or {}
        unsupported = [key for key in _UNSUPPORTED_KEYS if raw.get(key)]
        if unsupported or not nested.get("use_aux_hidden_state", True):
            key = unsupported[0] if unsupported else "use_aux_hidden_state to false"
            raise ConfigError(f"{self._name} sets {key}, a variant of EAGLE-3 that is not supported")

        self.spec = spec = DecoderSpec.parse(raw, self._name)
        if spec.layers != 1:
            raise ConfigError(f"{self._name} has {spec.layers} layers; an EAGLE-3 draft has one")
        for what, drafts, targets in (
            ("hidden size", raw.get("target_hidden_size") or spec.width, target.width),
            ("vocabulary", spec.vocab_size, target.vocab_size),
        ):
            if drafts != targets:
                raise ConfigError(
                    f"{self._name} does not fit this model: it was made for a {what} of {drafts}, "
                    f"and the model's is {targets}. Use a draft trained for this model"
                )
        self.taps = check_taps(self._read_taps(raw, nested) or default_taps(target.layers), target.layers, self._name)
        self.norms_taps = bool(raw.get("fc_norm"))
        self.head_size: int | None = raw.get("draft_vocab_size")

    def _read_taps(self, raw: dict[str, Any], nested: dict[str, Any]) -> tuple[int, ...] | None:
        # At the top level an id names a layer's input; under eagle_config, its output.
        found = set()
        for ids, shift in ((raw.get(TAPS_KEY), 0), (nested.get(TAPS_KEY), 1)):
            if ids is not None:
                if not _is_id_list(ids):
                    raise ConfigError(f"{TAPS_KEY} of {self._name} must be a list of layer numbers, not {ids!r}")
                found.add(tuple(layer + shift for layer in ids))
        if len(found) > 1:
            raise ConfigError(f"{self._name} gives {TAPS_KEY} twice, and the two name different layers")
        return found.pop() if found else None

    def read_head(self, weights: Weights, borrowed: Tensor) -> tuple[Tensor, Tensor | None]:
        """The head's matrix, and the target's token id for each of its rows unless they are the same."""
        spec, size = self.spec, self.head_size or self.spec.vocab_size
        if self.head_size is None and "lm_head.weight" not in weights:
            if spec.width != borrowed.shape[1]:
                raise ConfigError(f"{self._name} lacks lm_head.weight, and is not as wide as its target")
            if not (self.folder / SHORTLIST_FILE).is_file():
                return borrowed, None
            ids = read_json(self.folder / SHORTLIST_FILE).get("token_ids")
            if not _is_id_list(ids):
                raise ConfigError(f"{self.folder / SHORTLIST_FILE} must hold a list of token_ids")
            tokens = self._check_tokens(torch.tensor(ids, device=weights.device), SHORTLIST_FILE)
            return borrowed[tokens], tokens

        head = weights.take("lm_head.weight", size, spec.width)
        if size == spec.vocab_size and "d2t" not in weights:
            return head, None
        offsets = weights.stored("d2t", size)
        tokens = self._check_tokens(offsets + torch.arange(size, device=weights.device), "d2t, read as offsets,")
        if "t2d" in weights and not weights.stored("t2d", spec.vocab_size)[tokens].all():
            raise ConfigError(f"d2t and t2d of {self._name} disagree; d2t must hold offsets, not token ids")
        return head, tokens

    def _check_tokens(self, tokens: Tensor, table: str) -> Tensor:
        if tokens.min() < 0 or tokens.max() >= self.spec.vocab_size:
            raise ConfigError(f"{table} of {self._name} maps outside the vocabulary of {self.spec.vocab_size} tokens")
        return tokens.int()


def _is_id_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) is int for each in value)
