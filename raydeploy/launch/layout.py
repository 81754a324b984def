"""The flags whose meaning differs in vLLM, and the line that says which layout was chosen."""

from collections.abc import Mapping
from typing import Any

from engine.config import Default, EngineConfig
from raydeploy.launch.words import UsageError
from raydeploy.settings import ServeConfig, pick

_EXPERTS_ON_ALL_RANKS = ("--enable-expert-parallel", "-ep", "--enable-ep-moe")
_PEER_TP = ("-tp", "--tensor-parallel-size")
_PEER_DP = ("-dp", "--data-parallel-size")


def convert_layout(values: dict[str, Any], spellings: Mapping[str, str], written_for_vllm: bool) -> list[str]:
    """Change the settings in `values` that were given with vLLM's meaning to ours. Returns notices for the user."""
    notices = _convert_data_parallel(values, spellings, written_for_vllm)
    if spellings.get("ep_size") in _EXPERTS_ON_ALL_RANKS:
        values["ep_size"] = values.get("tp_size", 1)
    if spellings.get("max_running_requests") == "--max-num-seqs":
        # vLLM's limit is for each data parallel rank, and ours is for the engine.
        values["max_running_requests"] *= pick(EngineConfig, values).groups
    if spellings.get("chunked_prefill_size") == "--no-enable-chunked-prefill":
        # We reserve working space for a whole chunk, and a long context's may not fit. Chunks change no reply.
        values["chunked_prefill_size"] = Default(-1)
    return notices


def _convert_data_parallel(values: dict[str, Any], spellings: Mapping[str, str], written_for_vllm: bool) -> list[str]:
    """On an MoE model, vLLM's `-tp T -dp D` is one engine of T x D ranks with DP attention, and not D engines."""
    dp_size = values.get("dp_size", 1)
    groups_are_stated = values.get("enable_dp_attention") or "attn_dp_size" in values
    if spellings.get("dp_size") not in _PEER_DP or dp_size <= 1 or groups_are_stated or not _has_experts(values):
        return []
    tp_size = values.get("tp_size", 1)
    one_engine = f"--tp {tp_size * dp_size} --dp {dp_size} --enable-dp-attention"
    if not written_for_vllm:
        return [
            f"--data-parallel-size {dp_size} loads {dp_size} whole copies of this MoE model, as in SGLang; "
            f"for vLLM's meaning, write -dp {dp_size}, or {one_engine}"
        ]
    if "tp_size" in spellings and spellings["tp_size"] not in _PEER_TP:
        raise UsageError(
            f"{spellings['tp_size']} counts all ranks of an engine, but vLLM's {spellings['dp_size']} multiplies them; "
            f"write {one_engine} for one engine, or --dp {dp_size} for {dp_size} engines"
        )
    values["tp_size"] = tp_size * dp_size
    values["enable_dp_attention"] = True
    return [f"on an MoE model, vLLM's -tp {tp_size} -dp {dp_size} is {one_engine}"]


def _has_experts(values: Mapping[str, Any]) -> bool:
    """Reads the model's config.json, and downloads no weights."""
    from engine.preflight import preflight  # imports torch

    model = {name: values[name] for name in ("model", "revision", "hf_overrides") if name in values}
    config = EngineConfig(**model, load_format="dummy", speculative_algorithm="none")
    return bool(preflight(config).target.spec.has_experts)


def describe_layout(config: EngineConfig, deployment: ServeConfig) -> str:
    """Such as `Layout: 1 engine of 8 ranks; DP attention in 4 groups of 2 ranks; experts in 8 shards (...)`."""
    engines = max(config.engines, deployment.min_engines)
    parts = [f"{_count(engines, 'engine')} of {_count(config.tp_size, 'rank')}"]
    flags = [f"--tp {config.tp_size}"]
    if engines > 1:
        parts[0] += ", each with a whole copy of the model"
        flags.append(f"--dp {engines}")
    if config.groups > 1:
        parts.append(f"DP attention in {config.groups} groups of {_count(config.group_size, 'rank')}")
        flags.append(f"--attn-dp-size {config.groups}")
    if config.ep_size > 1:
        parts.append(f"experts in {config.ep_size} shards")
        flags.append(f"--ep-size {config.ep_size}")
    return f"Layout: {'; '.join(parts)} ({' '.join(flags)})"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
