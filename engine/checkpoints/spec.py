"""The dimensions of a decoder, read from its config."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from engine.checkpoints.hub import read_json
from engine.errors import ConfigError

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_LAYER_TYPES = ("full_attention", "sliding_attention")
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

    @property
    def layers(self) -> int:
        return len(self.windows)

    @classmethod
    def parse(cls, raw: dict[str, Any], source: str) -> "DecoderSpec":
        """transformers fills in each family's defaults and brings old spellings up to date."""
        family = raw.get("model_type")
        fp8 = fp8_block(raw, source) is not None
        try:
            config = AutoConfig.for_model(**raw)
        except Exception as error:  # transformers validates with several libraries, each with its own errors.
            raise ConfigError(f"the config.json of {source} is not valid: {' '.join(str(error).split())}") from None

        rope = dict(config.rope_parameters)
        if rope["rope_type"] not in ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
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

        window = 0 if family == "llama" else config.sliding_window or 0
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        if window:
            check_positive(window, "sliding_window", source)
        if others := sorted(set(kinds) - set(_LAYER_TYPES)):
            raise ConfigError(f"{source} has {others[0]} layers; only {' and '.join(_LAYER_TYPES)} are supported")
        bias = family in ("llama", "qwen3", "qwen3_moe") and config.attention_bias
        return cls(
            vocab_size=config.vocab_size,
            width=config.hidden_size,
            mlp_width=config.intermediate_size,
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
            qk_norm=family in ("qwen3", "qwen3_moe"),
            tied=config.tie_word_embeddings,
            dtype=str(config.dtype).removeprefix("torch."),
            fp8=fp8,
            **_experts(config, source),
        )


def _experts(config: Any, source: str) -> dict[str, Any]:
    if config.model_type not in ("mixtral", "qwen3_moe"):
        return {}
    qwen, count, active = config.model_type == "qwen3_moe", config.num_local_experts, config.num_experts_per_tok
    width, step = (config.moe_intermediate_size, config.decoder_sparse_step) if qwen else (config.intermediate_size, 1)
    sizes = {"num_local_experts": count, "num_experts_per_tok": active, "moe_intermediate_size": width}
    for key, value in (sizes | {"decoder_sparse_step": step}).items():
        check_positive(value, key, source)
    if active > count:
        raise ConfigError(f"{source} sends each token to {active} experts, but has only {count}")
    dense = config.mlp_only_layers if qwen else ()
    return {
        "expert_layers": tuple(n for n in range(config.num_hidden_layers) if (n + 1) % step == 0 and n not in dense),
        "experts": count,
        "active_experts": active,
        "expert_width": width,
        "renormalised": not qwen or config.norm_topk_prob,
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
    """Chat models often list their end-of-turn token in generation_config.json alone."""
    tokens: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        if path.is_file() and (listed := read_json(path).get("eos_token_id")) is not None:
            ids = listed if isinstance(listed, list) else [listed]
            if any(type(each) is not int for each in ids):
                raise ConfigError(f"eos_token_id in {path} must be a token id or a list of them, not {listed!r}")
            tokens.update(ids)
    return tuple(sorted(tokens))
