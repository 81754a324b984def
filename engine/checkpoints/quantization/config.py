"""Reads each writer's quantisation settings. A variant that we cannot read exactly is refused by name."""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.checkpoints.hub import read_json
from engine.checkpoints.quantization.four_bit import Fp4Format, Int4Format, StackedMxfp4Format
from engine.checkpoints.quantization.fp8 import Fp8Format, OnlineFp8Format
from engine.checkpoints.quantization.scheme import EVERY_MODULE, Modules, Quantization, WeightFormat, unnested
from engine.errors import ConfigError

Settings = dict[str, Any]

_FP8_BY_TENSOR = Fp8Format(0, 0)
_FP8_BY_ROW = Fp8Format(1, 0)
_MXFP8 = Fp8Format(1, 32, power_of_two_scales=True)
_MODELOPT_FORMATS: dict[str, WeightFormat] = {
    "FP8": _FP8_BY_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8_BY_ROW,
    "FP8_PB_WO": Fp8Format(128, 128),
    "FP8_BLOCK_SCALES": Fp8Format(128, 128),
    "MXFP8": _MXFP8,
    "NVFP4": Fp4Format("modelopt"),
    "W4A16_NVFP4": Fp4Format("modelopt"),
}


class _UnsupportedError(Exception):
    """The message is the setting at fault."""


def read_quantization(config: Settings, folder: Path, source: str, asked: str | None = None) -> Quantization | None:
    """`None` for 16- or 32-bit weights. `config` is the folder's config.json, and `asked` is `--quantization`."""
    settings = _find_settings(config, folder)
    if not settings:
        if asked not in (None, "fp8"):
            raise ConfigError(
                f"--quantization {asked} needs a checkpoint in that format, and {source} is not quantised"
            )
        return Quantization("fp8", ((EVERY_MODULE, OnlineFp8Format()),), online=True) if asked else None

    method = str(settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else "unnamed")).lower()
    try:
        if method not in _READERS:
            raise _UnsupportedError("that method")
        quantization = _READERS[method](settings)
        for modules in (quantization.ignored, *(modules for modules, _ in quantization.rules)):
            _ = modules.regex  # a bad pattern is an error in the config
    except (_UnsupportedError, re.error, AttributeError, KeyError, TypeError, ValueError) as error:
        unsupported = isinstance(error, _UnsupportedError)
        reason = f"{error} is not supported" if unsupported else f"its settings are not valid: {error!r}"
        raise ConfigError(
            f"{source} is quantised ({method}), but {reason}; use a 16- or 32-bit checkpoint, or one in FP8, MXFP8, "
            "AWQ, GPTQ, W4A16, NVFP4 or MXFP4"
        ) from None
    all_fp8 = all(isinstance(weight_format, Fp8Format) for _, weight_format in quantization.rules)
    if asked not in (None, quantization.method) and not (asked == "fp8" and all_fp8):
        raise ConfigError(f"{source} is already quantised, as {quantization.describe()}; drop --quantization {asked}")
    return replace(quantization, index=index_names(folder))


def _find_settings(config: Settings, folder: Path) -> Settings:
    nested = config.get("text_config")
    settings = config.get("quantization_config") or (isinstance(nested, dict) and nested.get("quantization_config"))
    if settings:
        return settings if isinstance(settings, dict) else {"quant_method": settings}
    for name, method in (("hf_quant_config.json", "modelopt"), ("quantize_config.json", "gptq")):
        if (folder / name).is_file():
            return {"quant_method": method} | read_json(folder / name)
    return {}


def index_names(folder: Path) -> frozenset[str]:
    path = folder / "model.safetensors.index.json"
    names = read_json(path).get("weight_map") if path.is_file() else None
    return frozenset(map(unnested, names)) if isinstance(names, dict) else frozenset()


def _require(settings: Settings, key: str, *supported: Any, default: Any = None) -> Any:
    value = settings.get(key, default)
    if value not in supported:
        raise _UnsupportedError(f"{key} {value!r}")
    return value


def _block(settings: Settings, key: str) -> tuple[int, int]:
    match settings[key]:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise _UnsupportedError(f"{key} {settings[key]!r}")


def _group_size(value: Any) -> int:
    if type(value) is not int or (value < 1 and value != -1):
        raise _UnsupportedError(f"group_size {value!r}")
    return max(value, 0)


def _not_converted(settings: Settings) -> Modules:
    """These lists hold whole names, or a run of a name's dotted parts."""
    names = [*(settings.get("modules_to_not_convert") or ()), *(settings.get("ignored_layers") or ())]
    return Modules.of(rf"(.*\.)?{re.escape(name.strip('.'))}(\.|$)" for name in names)


def _read_fp8(settings: Settings) -> Quantization:
    _require(settings, "fmt", "e4m3", "float8_e4m3fn", None)
    _require(settings, "activation_scheme", "dynamic", "static", default="dynamic")
    _require(settings, "expert_dtype", None, "fp8")
    weight_format = _FP8_BY_TENSOR
    if settings.get("weight_block_size") is not None:
        power_of_two = settings.get("scale_fmt") == "ue8m0"
        weight_format = Fp8Format(*_block(settings, "weight_block_size"), "_scale_inv", power_of_two)
    return Quantization("fp8", ((EVERY_MODULE, weight_format),), _not_converted(settings))


def _read_mxfp8(settings: Settings) -> Quantization:
    return Quantization("fp8", ((EVERY_MODULE, _MXFP8),), _not_converted(settings))


def _read_mxfp4(settings: Settings) -> Quantization:
    """This method quantises nothing but the routed experts."""
    return Quantization("mxfp4", ((Modules((r".*\.experts\.",)), StackedMxfp4Format()),), _not_converted(settings))


def _read_fbgemm_fp8(settings: Settings) -> Quantization:
    return Quantization("fp8", ((EVERY_MODULE, _FP8_BY_ROW),), _not_converted(settings))


def _read_awq(settings: Settings) -> Quantization:
    settings = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size", 128)} | settings
    _require(settings, "bits", 4)
    _require(settings, "version", "gemm", "GEMM", default="gemm")
    _require(settings, "zero_point", True, default=True)
    weight_format = Int4Format("awq", _group_size(settings["group_size"]), symmetric=False)
    return Quantization("awq", ((EVERY_MODULE, weight_format),), _not_converted(settings))


def _read_gptq(settings: Settings) -> Quantization:
    rules = []
    ignored = list(_not_converted(settings).patterns)
    for pattern, overrides in (settings.get("dynamic") or {}).items():
        if pattern.startswith("-:"):
            ignored.append(pattern.removeprefix("-:"))
        else:
            rules.append((Modules((pattern.removeprefix("+:"),)), _gptq_format(settings | overrides)))
    return Quantization("gptq", (*rules, (EVERY_MODULE, _gptq_format(settings))), Modules.of(ignored))


def _gptq_format(settings: Settings) -> Int4Format:
    _require(settings, "bits", 4)
    _require(settings, "pack_dtype", "int32", default="int32")
    packing = _require(settings, "checkpoint_format", "gptq", "gptq_v2", default=settings.get("format", "gptq"))
    group_size = _group_size(settings.get("group_size", 128))
    if group_size and not settings.get("static_groups"):
        _require(settings, "desc_act", False, None)
    return Int4Format(packing, group_size, symmetric=bool(settings.get("sym", True)))


def _read_compressed_tensors(settings: Settings) -> Quantization:
    if settings.get("transform_config"):
        raise _UnsupportedError("transform_config")
    sparsity = settings.get("sparsity_config")
    if sparsity and sparsity.get("format") != "dense":  # "dense" only notes that some stored weights are zero
        raise _UnsupportedError("sparsity_config")
    named = []
    by_class = []  # a module that is named goes by its name, whatever the order of the groups
    for group in (settings.get("config_groups") or {}).values():
        if group.get("weights"):
            weight_format = _compressed_tensors_format(group, group.get("format") or settings.get("format"))
            named.append((_targets(group["targets"]), weight_format))
            if "Linear" in group["targets"]:
                by_class.append((EVERY_MODULE, weight_format))
    return Quantization("compressed-tensors", (*named, *by_class), _targets(settings.get("ignore") or ()))


def _targets(names: Any) -> Modules:
    return Modules.of(name.removeprefix("re:") if name.startswith("re:") else f"{re.escape(name)}$" for name in names)


def _compressed_tensors_format(group: Settings, packing: str | None) -> WeightFormat:
    weights = group["weights"]
    kind = (weights.get("type", "int"), weights.get("num_bits", 8))
    strategy = weights.get("strategy")
    _require(weights, "actorder", None, False, "weight", "static")
    if kind == ("int", 4) and packing == "pack-quantized" and strategy in ("group", "channel"):
        group_size = _group_size(weights["group_size"]) if strategy == "group" else 0
        return Int4Format("compressed-tensors", group_size, symmetric=weights.get("symmetric", True))
    if kind[0] == "float":
        _require(weights, "symmetric", True, default=True)
    if kind == ("float", 4) and (packing, weights.get("group_size")) == ("nvfp4-pack-quantized", 16):
        return Fp4Format("compressed-tensors")
    if kind == ("float", 4) and (packing, weights.get("group_size")) == ("mxfp4-pack-quantized", 32):
        return Fp4Format("mx")
    if kind == ("float", 8) and (packing, weights.get("group_size")) == ("mxfp8-quantized", 32):
        return _MXFP8
    if kind == ("float", 8) and packing in ("float-quantized", "naive-quantized"):
        if strategy == "block":
            block = _block(weights, "block_structure")
        elif strategy == "group":
            block = (1, _group_size(weights["group_size"]))
        else:
            block = (1, 0) if _require(weights, "strategy", "channel", "tensor") == "channel" else (0, 0)
        return Fp8Format(*block, weight_only=not group.get("input_activations"))
    raise _UnsupportedError(f"{kind[1]}-bit {kind[0]} by {strategy} in the format {packing}")


def _read_modelopt(settings: Settings) -> Quantization:
    settings = settings.get("quantization", settings)  # hf_quant_config.json nests them
    ignored = _wildcards([*(settings.get("exclude_modules") or ()), *(settings.get("ignore") or ())])
    if settings.get("quant_algo") is None:  # only the KV cache is quantised
        return Quantization("modelopt", ())
    if settings["quant_algo"] != "MIXED_PRECISION":
        return Quantization("modelopt", ((EVERY_MODULE, _modelopt_format(settings)),), ignored)
    modules_of: dict[WeightFormat, list[str]] = {}
    for module, own_settings in settings["quantized_layers"].items():
        modules_of.setdefault(_modelopt_format(own_settings), []).append(module)
    rules = tuple((_wildcards(modules), weight_format) for weight_format, modules in modules_of.items())
    return Quantization("modelopt", rules, ignored)


def _modelopt_format(settings: Settings) -> WeightFormat:
    weight_format = _MODELOPT_FORMATS[_require(settings, "quant_algo", *_MODELOPT_FORMATS)]
    if isinstance(weight_format, Fp4Format):
        _require(settings, "group_size", 16, None)
    return weight_format


def _wildcards(names: list[str]) -> Modules:
    """Each name covers the modules inside it too."""
    return Modules.of(fnmatch.translate(pattern) for name in names for pattern in (name, f"{name}.*"))


_READERS: dict[str, Callable[[Settings], Quantization]] = {
    "fp8": _read_fp8,
    "mxfp8": _read_mxfp8,
    "mxfp4": _read_mxfp4,
    "fbgemm_fp8": _read_fbgemm_fp8,
    "awq": _read_awq,
    "gptq": _read_gptq,
    "compressed-tensors": _read_compressed_tensors,
    "modelopt": _read_modelopt,
    "modelopt_fp4": _read_modelopt,
}
