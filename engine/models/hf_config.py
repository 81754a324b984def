"""A checked `config.json`, and the specs that most families read from it in the same way."""

import copy
import math
from collections.abc import Iterable
from typing import Any

from engine.errors import ConfigError
from engine.layers.attention import AttentionSpec
from engine.layers.decoder_layer import LayerSpec
from engine.layers.mlp import MlpSpec
from engine.layers.moe import MoeSpec
from engine.layers.norm import NormSpec
from engine.layers.rotary import ROPE_TYPES, RopeSpec
from engine.models.spec import ModelSpec

_POSITIVE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "rms_norm_eps",
)
_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}
_POSITIVE_ROPE_KEYS = ("rope_theta", "factor", "original_max_position_embeddings")


def check_positive(value: Any, key: str, source: str) -> Any:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ConfigError(f"{key} in the config.json of {source} must be a number above 0, not {value!r}")
    return value


class HfConfig:
    """Keyword arguments of the methods that return a spec are passed on as that spec's fields."""

    def __init__(self, raw: dict[str, Any], source: str) -> None:
        from transformers import AutoConfig  # takes seconds, which a model that is refused by name need not wait for

        self.source = source
        try:
            # transformers fills in the family's defaults, and brings old spellings up to date.
            self.whole = AutoConfig.for_model(**raw)
        except Exception as error:  # transformers validates with several libraries, each with its own errors.
            raise ConfigError(f"the config.json of {source} is not valid: {' '.join(str(error).split())}") from None
        self.text: Any = self.whole.get_text_config()
        """transformers' config of the language model."""
        self._check("full_attention")

    def of_layer(self, index: int) -> "HfConfig":
        """This config as one layer sees it: with that layer's own settings, and the RoPE of its type."""
        layer = copy.copy(self)
        layer.text = self.text.per_layer_config[index]
        layer._check(self.text.layer_types[index])
        return layer

    def _check(self, layer_type: str) -> None:
        per_layer_keys = self.text.per_layer_attributes or set()  # only the result of `of_layer` can read these
        if others := sorted(per_layer_keys - _PER_LAYER_KEYS):
            raise ConfigError(f"{self.source} sets {others[0]} in per_layer_config, which is not supported")
        for key in _POSITIVE_KEYS:
            if key not in per_layer_keys and getattr(self.text, key, None) is not None:
                self.positive(key)
        self._rope_parameters = self._read_rope_parameters(layer_type)

    def positive(self, key: str) -> Any:
        return check_positive(getattr(self.text, key), key, self.source)

    def require(self, **values: Any) -> None:
        """Refuse the model if it gives one of these keys another value."""
        for key, value in values.items():
            if (found := getattr(self.text, key, value)) != value:
                raise ConfigError(f"{self.source} sets {key} to {found!r}; only {value!r} is supported")

    def layer_types(self, *supported: str) -> list[str]:
        """Each layer's type. Where the config lists none, all are of the last supported type."""
        types = getattr(self.text, "layer_types", None) or [supported[-1]] * self.text.num_hidden_layers
        if unsupported := sorted(set(types) - set(supported)):
            raise ConfigError(
                f"{self.source} has {unsupported[0]} layers; only {' and '.join(supported)} are supported"
            )
        return types

    def windows(self, sliding: bool = True) -> list[int]:
        """Each layer's sliding window, or 0. `sliding` is false for a family that ignores `sliding_window`."""
        window = self.positive("sliding_window") if sliding and self.text.sliding_window else 0
        types = self.layer_types("full_attention", "sliding_attention")
        return [window if each == "sliding_attention" else 0 for each in types]

    def norm(self, **fields: Any) -> NormSpec:
        return NormSpec(self.text.rms_norm_eps, **fields)

    def attention(self, partial_rope: bool = False, **fields: Any) -> AttentionSpec:
        """`partial_rope` says that the family honours `partial_rotary_factor`."""
        text = self.text
        if text.per_layer_attributes:
            raise ConfigError(f"{self.source} has a per_layer_config, which its family does not support")
        if text.num_attention_heads % text.num_key_value_heads:
            raise ConfigError(
                f"{self.source} has {text.num_attention_heads} attention heads, "
                f"not a multiple of its {text.num_key_value_heads} KV heads"
            )
        head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        return AttentionSpec(
            hidden_size=text.hidden_size,
            num_heads=text.num_attention_heads,
            num_kv_heads=text.num_key_value_heads,
            head_dim=head_dim,
            rope=self.rope(head_dim, partial_rope),
            **fields,
        )

    def rope(self, head_dim: int, partial_rope: bool = False) -> RopeSpec:
        fraction = self._rope_parameters.get("partial_rotary_factor", 1)
        if self._rope_parameters["rope_type"] == "proportional":  # its table applies the fraction
            if check_positive(fraction, "partial_rotary_factor", self.source) > 1:
                raise self._unsupported_rope(self._rope_parameters)
            return RopeSpec(head_dim, head_dim, self._rope_parameters)
        if not partial_rope:
            if fraction != 1:
                raise self._unsupported_rope(self._rope_parameters)
            return RopeSpec(head_dim, head_dim, self._rope_parameters)
        rotary_dim = int(head_dim * check_positive(fraction, "partial_rotary_factor", self.source))
        if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
            raise ConfigError(
                f"partial_rotary_factor of {self.source} rotates {rotary_dim} of a head's {head_dim} dimensions; "
                "that must be an even number, and at most all of them"
            )
        return RopeSpec(head_dim, rotary_dim, self._rope_parameters)

    def mlp(self, size_key: str = "intermediate_size", **fields: Any) -> MlpSpec:
        self._check_activation()
        return MlpSpec(hidden_size=self.text.hidden_size, intermediate_size=self.positive(size_key), **fields)

    def moe(self, count_key: str, size_key: str, **fields: Any) -> MoeSpec:
        self._check_activation()
        num_experts = self.positive(count_key)
        top_k = self.positive("num_experts_per_tok")
        if top_k > num_experts:
            raise ConfigError(f"{self.source} sends each token to {top_k} experts, but has only {num_experts}")
        size = self.positive(size_key)
        return MoeSpec(
            hidden_size=self.text.hidden_size, intermediate_size=size, num_experts=num_experts, top_k=top_k, **fields
        )

    def model(self, layers: Iterable[LayerSpec], **fields: Any) -> ModelSpec:
        """The final norm is of the same kind as the last layer's norms."""
        text = self.text
        layers = tuple(layers)
        max_positions = text.max_position_embeddings
        rope = self._rope_parameters
        if rope["rope_type"] == "yarn":
            max_positions = max(max_positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
        if "tie_word_embeddings" not in fields:
            fields["tie_word_embeddings"] = self.whole.tie_word_embeddings or text.tie_word_embeddings
        return ModelSpec(
            vocab_size=text.vocab_size,
            hidden_size=text.hidden_size,
            intermediate_size=getattr(text, "intermediate_size", 0),
            max_positions=max_positions,
            layers=layers,
            final_norm=layers[-1].norm,
            dtype=str(text.dtype or self.whole.dtype).removeprefix("torch."),
            **fields,
        )

    def _check_activation(self) -> None:
        if self.text.hidden_act != "silu":
            raise ConfigError(f"{self.source} uses the activation {self.text.hidden_act}; only silu is supported")

    def _read_rope_parameters(self, layer_type: str) -> dict[str, Any]:
        rope = dict(self.text.rope_parameters)
        if isinstance(rope.get(layer_type), dict):
            if loose := [key for key, value in rope.items() if not isinstance(value, dict)]:
                raise ConfigError(
                    f"{self.source} has RoPE settings for each type of layer, so its {loose[0]} would have no effect; "
                    f"put it under {layer_type} in rope_parameters"
                )
            rope = dict(rope[layer_type])
        if rope.get("rope_type") not in ROPE_TYPES or any(isinstance(value, dict) for value in rope.values()):
            raise self._unsupported_rope(rope)
        derives_factor = rope["rope_type"] == "yarn" and rope.get("factor") is None
        for key in _POSITIVE_ROPE_KEYS:
            if key in rope and not (key == "factor" and derives_factor):
                check_positive(rope[key], key, self.source)
        if derives_factor:
            rope["factor"] = self.text.max_position_embeddings / rope["original_max_position_embeddings"]
        return rope

    def _unsupported_rope(self, rope: dict[str, Any]) -> ConfigError:
        return ConfigError(f"{self.source} uses RoPE settings {rope}; supported: whole-head {', '.join(ROPE_TYPES)}")
