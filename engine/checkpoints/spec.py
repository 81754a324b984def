"""The dimensions of a decoder, read from its config."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from engine.checkpoints.hub import read_json, read_text_config
from engine.errors import ConfigError

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_HYBRIDS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_SIZES = (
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
_ROPE_NUMBERS = ("rope_theta", "factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class DeltaSpec:
    """The Gated DeltaNet layers of a hybrid model."""

    layers: tuple[int, ...] = ()
    key_heads: int = 0
    value_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    taps: int = 0  # of the convolution

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Queries, keys and values."""
        return 2 * self.keys + self.values


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # one a layer; 0 is full attention
    eps: float
    rope: dict[str, Any]
    max_positions: int
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool
    dtype: str
    fp8: bool = False
    expert_layers: tuple[int, ...] = ()  # those with experts in place of the MLP
    experts: int = 0
    active_experts: int = 0  # for each row
    expert_width: int = 0
    renormalised: bool = True  # whether the active experts' gains sum to 1
    shared_width: int = 0  # of the expert that every row goes through
    hybrid: bool = False  # attention is gated, and norms scale by 1 + their weight
    delta: DeltaSpec = DeltaSpec()

    @property
    def norm_offset(self) -> float:
        return float(self.hybrid)

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rope.get("partial_rotary_factor", 1))

    @property
    def layers(self) -> int:
        return len(self.windows)

    @classmethod
    def parse(cls, raw: dict[str, Any], source: str) -> "DecoderSpec":
        """transformers fills in each family's defaults and brings old spellings up to date."""
        fp8 = fp8_block(raw, source) is not None
        try:
            whole = AutoConfig.for_model(**raw)
        except Exception as error:  # transformers validates with several libraries, each with its own errors.
            raise ConfigError(f"the config.json of {source} is not valid: {' '.join(str(error).split())}") from None

        config = whole.get_text_config()
        family, rope = config.model_type, dict(config.rope_parameters)
        hybrid = family in _HYBRIDS
        if rope["rope_type"] not in ROPE_TYPES or not (hybrid or rope.get("partial_rotary_factor", 1) == 1):
            raise ConfigError(f"{source} uses RoPE settings {rope}; supported: whole-head {', '.join(ROPE_TYPES)}")
        if config.hidden_act != "silu":
            raise ConfigError(f"{source} uses the activation {config.hidden_act}; only silu is supported")
        numbers = {key: getattr(config, key) for key in _SIZES if getattr(config, key, None) is not None}
        for key, value in (numbers | {key: rope[key] for key in _ROPE_NUMBERS if key in rope}).items():
            # YaRN works its factor out if it is null.
            if (key, value, rope["rope_type"]) != ("factor", None, "yarn"):
                check_positive(value, key, source)
        if config.num_attention_heads % config.num_key_value_heads:
            raise ConfigError(
                f"{source} has {config.num_attention_heads} attention heads, "
                f"not a multiple of its {config.num_key_value_heads} KV heads"
            )
        max_positions = config.max_position_embeddings
        if rope["rope_type"] == "yarn":
            trained = rope["original_max_position_embeddings"]
            rope["factor"] = rope.get("factor") or max_positions / trained
            max_positions = max(max_positions, int(trained * rope["factor"]))

        window = 0 if family == "llama" or hybrid else config.sliding_window or 0
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        if window:
            check_positive(window, "sliding_window", source)
        known = "full_attention", "linear_attention" if hybrid else "sliding_attention"
        if others := sorted(set(kinds) - set(known)):
            raise ConfigError(f"{source} has {others[0]} layers; only {' and '.join(known)} are supported")
        bias = family in ("llama", "qwen3", "qwen3_moe", *_HYBRIDS) and config.attention_bias
        return cls(
            vocab_size=config.vocab_size,
            width=config.hidden_size,
            mlp_width=getattr(config, "intermediate_size", 0),
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            windows=tuple(window if kind == "sliding_attention" else 0 for kind in kinds),
            eps=config.rms_norm_eps,
            rope=rope,
            max_positions=max_positions,
            qkv_bias=bias or family == "qwen2",
            output_bias=bias,
            mlp_bias=family == "llama" and config.mlp_bias,
            qk_norm=family in ("qwen3", "qwen3_moe", *_HYBRIDS),
            tied=whole.tie_word_embeddings or config.tie_word_embeddings,
            dtype=str(config.dtype or whole.dtype).removeprefix("torch."),
            fp8=fp8,
            hybrid=hybrid,
            delta=_delta(config, source) if hybrid else DeltaSpec(),
            **_experts(config, source),
        )


def _delta(config: Any, source: str) -> DeltaSpec:
    keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    sizes = [int(check_positive(getattr(config, f"linear_{key}"), f"linear_{key}", source)) for key in keys]
    if sizes[1] % sizes[0]:
        raise ConfigError(f"{source} has {sizes[1]} linear value heads, not a multiple of its {sizes[0]} key heads")
    if "full_attention" not in config.layer_types:
        raise ConfigError(f"{source} has no full_attention layer, and at least one is needed")
    share = check_positive(config.rope_parameters.get("partial_rotary_factor", 1), "partial_rotary_factor", source)
    if (turned := int(config.head_dim * share)) % 2 or not 0 < turned <= config.head_dim:
        raise ConfigError(f"partial_rotary_factor of {source} turns {turned} of a head's {config.head_dim} numbers")
    return DeltaSpec(tuple(n for n, kind in enumerate(config.layer_types) if kind == "linear_attention"), *sizes)


def _experts(config: Any, source: str) -> dict[str, Any]:
    family = config.model_type
    if family not in ("mixtral", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text"):
        return {}
    count_key = "num_experts" if family in _HYBRIDS else "num_local_experts"
    if family == "qwen3_next" and not config.num_experts:
        return {}
    keys = [count_key, "num_experts_per_tok", "intermediate_size" if family == "mixtral" else "moe_intermediate_size"]
    count, active, width = (check_positive(getattr(config, key), key, source) for key in keys)
    if active > count:
        raise ConfigError(f"{source} sends each token to {active} experts, but has only {count}")
    step, dense, renormalised, shared = 1.0, (), True, 0.0
    if family in ("qwen3_moe", "qwen3_next"):
        step = check_positive(config.decoder_sparse_step, "decoder_sparse_step", source)
        dense, renormalised = config.mlp_only_layers, config.norm_topk_prob
    if family in _HYBRIDS:
        shared = check_positive(config.shared_expert_intermediate_size, "shared_expert_intermediate_size", source)
    return {
        "expert_layers": tuple(n for n in range(config.num_hidden_layers) if (n + 1) % step == 0 and n not in dense),
        "experts": count,
        "active_experts": active,
        "expert_width": width,
        "renormalised": renormalised,
        "shared_width": int(shared),
    }


def fp8_block(raw: dict[str, Any], source: str) -> tuple[int, int] | None:
    """The rows and columns that share a scale, if the checkpoint is FP8. Any other quantisation is refused."""
    if not (settings := raw.get("quantization_config")):
        return None
    settings = settings if isinstance(settings, dict) else {"quant_method": settings}
    match settings:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            if settings.get("activation_scheme", "dynamic") == "dynamic":
                return rows, columns
    raise ConfigError(
        f"{source} is quantised ({settings.get('quant_method', 'unnamed')}) in a way that is not supported; "
        "use a 16- or 32-bit checkpoint, or FP8 with a weight_block_size and dynamic activations"
    )


def check_positive(value: Any, key: str, source: str) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ConfigError(f"{key} in the config.json of {source} must be a number above 0, not {value!r}")
    return value


def read_eos_tokens(folder: Path) -> tuple[int, ...]:
    """Chat models often list their end-of-turn token in generation_config.json alone, or in the tokenizer."""
    tokens: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        if path.is_file() and (listed := read_text_config(path).get("eos_token_id")) is not None:
            ids = listed if isinstance(listed, list) else [listed]
            if any(type(each) is not int for each in ids):
                raise ConfigError(f"eos_token_id in {path} must be a token id or a list of them, not {listed!r}")
            tokens.update(ids)
    return tuple(sorted(tokens.union(_tokenizers_eos(folder))))


def _tokenizers_eos(folder: Path) -> list[int]:
    paths = folder / "tokenizer_config.json", folder / "tokenizer.json"
    if not all(path.is_file() for path in paths):
        return []
    match read_json(paths[0]).get("eos_token"), read_json(paths[1]).get("added_tokens"):
        case str(text) | {"content": str(text)}, list(added):
            ids = (each.get("id") for each in added if isinstance(each, dict) and each.get("content") == text)
            return [each for each in ids if type(each) is int]
    return []
