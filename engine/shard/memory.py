"""How much of the device the weights, the working space and the KV pool may take."""

from pathlib import Path

import psutil
import torch

from engine.checkpoints.spec import DecoderSpec
from engine.config import EngineConfig
from engine.errors import ConfigError

_GIB = 1 << 30
_CUDA_OVERHEAD = _GIB  # the context, kernel code and graphs, which torch's allocator does not count
_CPU_POOL_SHARE = 0.25  # a host's memory is shared with everything else on it
_MAX_TOKENS = 1 << 22  # more would only slow the scheduler's start


def available_bytes(config: EngineConfig, device: torch.device) -> int:
    """What this shard may still allocate."""
    if device.type == "cpu":
        return min(psutil.virtual_memory().available, _container_room())
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(config.mem_fraction_static * total) - torch.cuda.memory_reserved(device)) - _CUDA_OVERHEAD


def _container_room() -> int:
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        usage = dict(line.split() for line in Path("/sys/fs/cgroup/memory.stat").read_text().splitlines())
        return limit - int(usage["anon"]) - int(usage["shmem"])
    except (OSError, ValueError, KeyError):  # no cgroup, or no limit
        return 1 << 62


def shortage(config: EngineConfig, device: torch.device, need: str, fix: str) -> ConfigError:
    if device.type == "cuda":
        fix += f", raise --mem-fraction-static (now {config.mem_fraction_static}) or free the GPU"
    return ConfigError(f"too little memory on the {device.type} device: {need}; {fix}")


def check_weights_fit(config: EngineConfig, device: torch.device, needed: int) -> None:
    if needed > (room := available_bytes(config, device)):
        need = f"the weights need {needed / _GIB:.1f} GiB and {max(room, 0) / _GIB:.1f} GiB is available"
        raise shortage(config, device, need, "use a smaller model or a 16-bit --dtype")


def check_states_fit(config: EngineConfig, device: torch.device, needed: int) -> None:
    if needed and needed > (room := available_bytes(config, device)):
        need = f"the recurrent states need {needed / _GIB:.1f} GiB and {max(room, 0) / _GIB:.1f} GiB is available"
        raise shortage(config, device, need, f"lower --max-running-requests (now {config.max_running_requests})")


def working_bytes(config: EngineConfig, spec: DecoderSpec, itemsize: int, taps: int, rows: int, drawn_rows: int) -> int:
    """A bound on the activations of steps of up to `rows` rows, held once by the graphs and once outside them."""
    row = 3 * spec.mlp_width + 4 * (spec.heads + spec.kv_heads) * spec.head_dim + (6 + 2 * taps) * spec.width
    row += config.groups * (spec.active_experts * (spec.width + spec.expert_width) + 4 * spec.experts)
    row += 3 * (config.groups - 1) * spec.width
    delta = 2 * spec.delta.channels + spec.delta.values
    row += delta + 2 * spec.delta.values + 3 * config.groups * spec.shared_width
    uncommitted = drawn_rows * len(spec.delta.layers) * delta // config.group_size
    logits = drawn_rows * spec.vocab_size * 4 * (1 if config.group_size == 1 else 3)  # joining the ranks' makes copies
    return 2 * ((rows * row + uncommitted) * itemsize + logits)


def pool_pages(config: EngineConfig, device: torch.device, token_bytes: int, working: int, least_tokens: int) -> int:
    """The pool's size, without the scratch page. It holds at least `least_tokens`."""
    size, asked = config.page_size, config.max_total_tokens
    least = -(-least_tokens // size)
    if asked is not None and asked // size < least:
        raise ConfigError(
            f"--max-total-tokens {asked} is too little memory for one request, which needs {least * size} with its "
            "drafts; raise it" + (" or lower --context-length" if config.context_length else "")
        )
    room = max(available_bytes(config, device) - working, 0)
    fits = room // (token_bytes * size) - 1
    needed = least if asked is None else asked // size
    if needed > fits:
        need = (
            f"KV for {needed * size} tokens needs {needed * size * token_bytes / _GIB:.2f} GiB, and "
            f"{room / _GIB:.2f} GiB is left after the weights and {working / _GIB:.2f} GiB of working space"
        )
        raise shortage(config, device, need, "lower --max-total-tokens, --context-length or --chunked-prefill-size")
    if asked is not None:
        return needed
    return max(min(int(fits * (_CPU_POOL_SHARE if device.type == "cpu" else 1)), _MAX_TOKENS // size), least)
