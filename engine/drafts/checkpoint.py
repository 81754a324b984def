"""What all draft checkpoints share: their layers' config, the target layers that they read, and their heads."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from engine.checkpoints.hub import read_json
from engine.checkpoints.quantization import read_quantization
from engine.checkpoints.weights import DummyWeights, Weights
from engine.errors import ConfigError
from engine.layers.attention import AttentionSpec
from engine.layers.context import BuildContext, BuildOptions
from engine.layers.linear import find_linear_method
from engine.layers.mlp import MlpSpec
from engine.layers.norm import NormSpec
from engine.models import architecture_of, parse_spec
from engine.models.decoder import Decoder
from engine.models.spec import ModelSpec
from engine.parallel import ONE_RANK, Ranks

SHORTLIST_FILE = "shortlist.json"
"""Optional, for a draft that borrows its target's head: `{"token_ids": [...]}`, the only tokens that it scores."""

_LAYER_TYPES = ("llama", "qwen2", "qwen3")


class DraftLayers(NamedTuple):
    """A draft's own decoder layers."""

    attention: tuple[AttentionSpec, ...]  # one for each layer
    mlp: MlpSpec
    norm: NormSpec

    @property
    def hidden_size(self) -> int:
        return self.mlp.hidden_size


class DraftFiles:
    def __init__(self, folder: Path, dummy: bool = False) -> None:
        self.folder = folder
        self.name = f"the draft in {folder}"
        self.config = read_json(folder / "config.json")
        self.speculators_type = self.config.get("speculators_model_type")
        self.architecture = str(self.speculators_type or architecture_of(self.config))
        self.quantization = read_quantization(self.config, folder, self.name)
        self._reader = DummyWeights if dummy else Weights
        self._tensor_names = self._reader(folder, torch.float32, torch.device("cpu")).names
        if self.config.get("spec_config"):
            raise ConfigError(f"{self.name} is in SpecForge's spec_config form, which is not supported")

    @property
    def original_eagle_version(self) -> int | None:
        """1 or 3 for the original EAGLE checkpoints, whose configs name a plain model; `None` for any other."""
        names = self._tensor_names
        if self.architecture not in ("LlamaForCausalLM", "Qwen2ForCausalLM") or (names and "fc.weight" not in names):
            return None
        return 3 if "draft_vocab_size" in self.config or any("hidden_norm" in name for name in names) else 1

    def section(self, key: str) -> dict[str, Any]:
        section = self.config.get(key) or {}
        if not isinstance(section, dict):
            raise ConfigError(f"{key} of {self.name} must be an object, not {section!r}")
        return section

    def read_layers(self, target: ModelSpec) -> DraftLayers:
        """Also checks that the draft fits the target."""
        raw = self.section("transformer_layer_config") if self.speculators_type else self.config
        if raw.get("model_type") not in _LAYER_TYPES:
            raise ConfigError(f"{self.name} has {raw.get('model_type')} layers; llama, qwen2 and qwen3 are supported")
        spec = parse_spec(raw, self.name)
        self.check_fit("hidden size", self.config.get("target_hidden_size") or spec.hidden_size, target.hidden_size)
        self.check_fit("vocabulary", spec.vocab_size, target.vocab_size)
        attention = spec.attention
        if layer_types := raw.get("layer_types"):
            # The makers' code honours these two keys even in a Llama config, though Llama itself has no windows.
            window: Any = raw.get("sliding_window")
            if raw["model_type"] != "llama":
                window = max(layer.window for layer in attention)
            if "sliding_attention" in layer_types and (type(window) is not int or window < 1):
                raise ConfigError(f"{self.name} has sliding_attention layers, but no sliding_window is in force")
            attention = [replace(attention[0], window=window if t == "sliding_attention" else 0) for t in layer_types]
        return DraftLayers(tuple(attention), cast(MlpSpec, spec.layers[0].feed_forward), spec.final_norm)

    def check_fit(self, what: str, of_draft: int, of_target: int) -> None:
        if of_draft != of_target:
            raise ConfigError(
                f"{self.name} does not fit this model: it was made for a {what} of {of_draft}, "
                f"and the model's is {of_target}. Use a draft trained for this model"
            )

    def read_aux_layers(
        self,
        listed: Iterable[tuple[Any, int]],
        default: Iterable[int],
        override: tuple[int, ...] | None,
        num_layers: int,
    ) -> tuple[int, ...]:
        """`listed` has each list of layer ids that the config may hold, with 1 if its ids name outputs, else 0."""
        found = set()
        for ids, shift in listed:
            if ids is not None:
                if not _is_id_list(ids):
                    raise ConfigError(f"the layer ids of {self.name} must be a list of numbers, not {ids!r}")
                found.add(tuple(layer + shift for layer in ids))
        if override is not None:
            layers = override
        elif len(found) > 1:
            raise ConfigError(
                f"{self.name} lists its layers twice, as {' and '.join(str(list(each)) for each in found)}; "
                "choose with --speculative-taps"
            )
        else:
            layers = found.pop() if found else tuple(default)
        if not layers or list(layers) != sorted(set(layers)) or layers[0] < 0 or layers[-1] > num_layers:
            raise ConfigError(
                f"{self.name if override is None else '--speculative-taps'} reads the inputs of layers {list(layers)}, "
                f"but they must ascend without repeats from 0 to {num_layers}, the target's layer count"
            )
        return layers

    def weight_bytes(self, layers: DraftLayers, target: ModelSpec, ranks: Ranks, dtype: torch.dtype) -> int:
        """Of the layers, and of an embedding and a head unless they are the target's own tensors."""
        method = find_linear_method(self.quantization, dtype)
        blocks = [
            (index, block) for index, attention in enumerate(layers.attention) for block in (attention, layers.mlp)
        ]
        layer_bytes = sum(block.weight_bytes(f"layers.{index}", ONE_RANK, method) for index, block in blocks)
        # A split target's matrices are gathered into copies.
        can_borrow = ranks.attn_tp_group.size == 1 and layers.hidden_size == target.hidden_size
        borrowed_rows = 0 if can_borrow else target.vocab_size
        head_rows = self.config.get("draft_vocab_size") or borrowed_rows
        return layer_bytes + (borrowed_rows + head_rows) * layers.hidden_size * dtype.itemsize

    @contextmanager
    def open(self, options: BuildOptions) -> Iterator[BuildContext]:
        """The `with` block must read every tensor. Drafts are not split, so the context has one rank."""
        with self._reader(self.folder, options.dtype, options.device, self.quantization).exactly() as weights:
            yield BuildContext(weights, options)

    def read_embedding(self, weights: Weights, hidden_size: int, target: Decoder) -> Tensor:
        """The draft's own, or the target's if the draft has none or an equal one."""
        borrowed = target.vocab_shard.gather_matrix(target.embedding)
        if "embed_tokens.weight" not in weights and hidden_size == borrowed.shape[1]:
            return borrowed
        own = weights.take("embed_tokens.weight", target.spec.vocab_size, hidden_size)
        return borrowed if torch.equal(own, borrowed) else own

    def read_head(self, weights: Weights, hidden_size: int, target: Decoder) -> tuple[Tensor, Tensor | None]:
        """The LM head's matrix, and for a reduced vocabulary, the target's token id for each of its rows."""
        borrowed = target.vocab_shard.gather_matrix(target.lm_head.weight)
        vocab_size = target.spec.vocab_size
        draft_vocab_size = self.config.get("draft_vocab_size") or vocab_size
        token_ids = None
        if draft_vocab_size != vocab_size or "d2t" in weights:
            token_ids = self._read_d2t(weights, draft_vocab_size, vocab_size)
        if "lm_head.weight" in weights or token_ids is not None or hidden_size != borrowed.shape[1]:
            own = weights.take("lm_head.weight", draft_vocab_size, hidden_size)
            return borrowed if torch.equal(own, borrowed) else own, token_ids
        ids = read_shortlist(self.folder)
        if ids is None:
            return borrowed, None
        token_ids = self.check_shortlist(torch.tensor(ids, device=borrowed.device), vocab_size)
        return borrowed[token_ids], token_ids

    def check_shortlist(self, token_ids: Tensor, vocab_size: int) -> Tensor:
        return self._check_token_ids(token_ids, SHORTLIST_FILE, vocab_size)

    def _read_d2t(self, weights: Weights, draft_vocab_size: int, vocab_size: int) -> Tensor:
        offsets = weights.stored("d2t", draft_vocab_size)
        if offsets.is_floating_point():
            raise ConfigError(f"d2t of {self.name} is {offsets.dtype}; it must hold integers, which do not round")
        token_ids = offsets + torch.arange(draft_vocab_size, device=offsets.device)
        token_ids = self._check_token_ids(token_ids, "d2t, read as offsets,", vocab_size)
        if "t2d" in weights:
            in_t2d = weights.stored("t2d", vocab_size).nonzero()[:, 0]
            if not torch.equal(in_t2d, token_ids.sort().values.long()):
                raise ConfigError(
                    f"d2t and t2d of {self.name} name different tokens; d2t must hold offsets, not token ids, "
                    "and both must have been filled in when the draft was saved"
                )
        return token_ids

    def _check_token_ids(self, token_ids: Tensor, table: str, vocab_size: int) -> Tensor:
        if token_ids.min() < 0 or token_ids.max() >= vocab_size:
            raise ConfigError(f"{table} of {self.name} maps outside the vocabulary of {vocab_size} tokens")
        return token_ids.int()


def read_shortlist(folder: Path) -> list[int] | None:
    path = folder / SHORTLIST_FILE
    if not path.is_file():
        return None
    ids = read_json(path).get("token_ids")
    if not _is_id_list(ids):
        raise ConfigError(f"{path} must hold a list of token_ids")
    return ids


def _is_id_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) is int for each in value)
