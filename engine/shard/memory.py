"""How a rank's memory is divided among weights, recurrent states, working space and the KV pool."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from engine.cache import PagedCacheSpec, RecurrentCacheSpec
from engine.config import EngineConfig
from engine.errors import ConfigError
from engine.integers import ceil_div
from engine.kernels.latent.selection import MAX_SCORE_BYTES
from engine.kernels.quantized.linear import MAX_EXPANDED_BYTES
from engine.layers.linear.dense import DenseMethod
from engine.layers.moe import MoeSpec
from engine.layers.sparse_attention import SparseAttentionSpec
from engine.protocol import reserved_rows
from engine.sampling import LogitsProcessor
from engine.sampling.logprobs import LOGPROB_CHUNK_ROWS
from engine.shard.learning import learning_bytes
from engine.shard.setup import ShardSetup

_GIB = 1 << 30
CUDA_OVERHEAD = _GIB  # the context, kernel code and graphs, which torch's allocator does not count
_CPU_POOL_SHARE = 0.25  # a host's memory is shared with everything else on it
_UNCOUNTED_WEIGHT_SHARE = 0.01  # norms, biases, routers, and the gaps that the allocator leaves
_MAX_POOL_TOKENS = 1 << 22  # more would only slow the scheduler's start


@dataclass(frozen=True)
class MemoryPlan:
    state_bytes: int
    working_bytes: int
    bytes_per_token: int
    num_pages: int
    """Without the scratch page."""
    window_bytes_per_token: int = 0
    """Of the windowed layers, if they have a pool of their own. `bytes_per_token` then leaves them out."""
    num_window_pages: int = 0


def available_bytes(config: EngineConfig, device: torch.device) -> int:
    """What this shard may still allocate."""
    if device.type == "cpu":
        return min(psutil.virtual_memory().available, _container_room())
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(config.mem_fraction_static * total) - torch.cuda.memory_reserved(device)) - CUDA_OVERHEAD


@contextmanager
def unsplit_blocks() -> Iterator[None]:
    """Keep torch's allocator from carving a weight out of a larger, freed temporary.

    The rest of such a block could never go back to the driver, and so would be lost to the KV pool.
    """
    users_settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    torch._C._accelerator_setAllocatorSettings("max_split_size_mb:20")  # the least that it takes
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(users_settings)


def _container_room() -> int:
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        usage = dict(line.split() for line in Path("/sys/fs/cgroup/memory.stat").read_text().splitlines())
        return limit - int(usage["anon"]) - int(usage["shmem"])
    except (OSError, ValueError, KeyError):  # no cgroup, or no limit
        return 1 << 62


def shortage(setup: ShardSetup, need: str, fix: str) -> ConfigError:
    if setup.device_type == "cuda":
        fix += f", raise --mem-fraction-static (now {setup.config.mem_fraction_static}) or free the GPU"
    return ConfigError(f"too little memory on the {setup.device_type} device: {need}; {fix}")


def check_weights_fit(setup: ShardSetup, available: int) -> None:
    needed = setup.weight_bytes
    if needed > available:
        need = f"the weights need {needed / _GIB:.1f} GiB and {max(available, 0) / _GIB:.1f} GiB is available"
        raise shortage(setup, need, _ways_to_shrink_weights(setup))


def weights_leave_no_room(setup: ShardSetup, room: int) -> ConfigError:
    need = f"the weights need {setup.weight_bytes / _GIB:.1f} GiB, which leaves {room / _GIB:.2f} GiB"
    return shortage(setup, f"{need}: too little for one request", _ways_to_shrink_weights(setup))


def _ways_to_shrink_weights(setup: ShardSetup) -> str:
    ways = ["use a smaller model", "more ranks"]
    if setup.dtype == torch.float32:
        ways.append("a 16-bit --dtype")
    if setup.target.spec.quantization is None:
        ways.append("--quantization fp8")
    if setup.draft is not None and setup.draft.algorithm not in ("ngram", "suffix"):
        ways.append("--speculative-algorithm none")
    return f"{', '.join(ways[:-1])} or {ways[-1]}"


def load_margin(setup: ShardSetup) -> int:
    """An allowance for what loading takes beyond `weight_bytes`, which counts only the large matrices."""
    spec = setup.target.spec
    table_widths = [rope.head_dim for rope in {mixer.rope for mixer in spec.attention or spec.latent_attention}]
    if setup.draft:
        table_widths.append(max(table_widths))
    rope_bytes = setup.max_positions * sum(table_widths) * torch.float32.itemsize
    return rope_bytes + int(_UNCOUNTED_WEIGHT_SHARE * setup.weight_bytes)


def plan_memory(setup: ShardSetup, available: int) -> MemoryPlan:
    """Divide the bytes that are `available` once the weights are loaded. A pure function."""
    available = max(available, 0)
    caches = setup.cache_specs
    recurrent = [cache for cache in caches if isinstance(cache, RecurrentCacheSpec)]
    num_states = setup.num_slots + setup.num_saved_states
    state_bytes = num_states * sum(cache.bytes_per_request(setup.max_round_rows) for cache in recurrent)
    if state_bytes > available:
        need = f"the recurrent states need {state_bytes / _GIB:.1f} GiB and {available / _GIB:.1f} GiB is available"
        raise shortage(setup, need, f"lower --max-running-requests (now {setup.config.max_running_requests})")
    working_bytes = _buffer_bytes(setup) + 2 * _activation_bytes(setup)  # once in the graphs, and once outside them
    bytes_per_token = sum(cache.bytes_per_token for cache in caches if isinstance(cache, PagedCacheSpec))
    window_bytes_per_token = sum(cache.bytes_per_token for cache in setup.windowed_caches)
    bytes_per_token -= window_bytes_per_token

    def pool_bytes(num_pages: int) -> int:
        """Of both pools, with their scratch pages."""
        windowed = (1 + setup.window_pages(num_pages)) * window_bytes_per_token
        return ((1 + num_pages) * bytes_per_token + windowed) * setup.config.page_size

    num_pages = _pool_pages(setup, pool_bytes, available, state_bytes + working_bytes + learning_bytes(setup))
    return MemoryPlan(
        state_bytes, working_bytes, bytes_per_token, num_pages, window_bytes_per_token, setup.window_pages(num_pages)
    )


def _buffer_bytes(setup: ShardSetup) -> int:
    """The tables that last as long as the shard."""
    spec = setup.target.spec
    page_tables = 4 * setup.num_slots * ceil_div(setup.max_positions, setup.config.page_size)
    if setup.window:
        page_tables *= 2
    saved_rows = setup.max_step_rows * spec.hidden_size + setup.num_slots * setup.draft_state_size
    logits_tables = LogitsProcessor.table_bytes(setup.num_slots, setup.max_sampled_rows, spec.vocab_size)
    return page_tables + saved_rows * setup.dtype.itemsize + logits_tables


def _activation_bytes(setup: ShardSetup) -> int:
    """A bound on the activations of the largest step."""
    spec = setup.target.spec
    ranks = setup.ranks
    residual_copies = 6 + 2 * len(setup.aux_layers) + 3 * (ranks.dp_group.size - 1)
    per_row = residual_copies * spec.hidden_size
    per_row += max(layer.mixer.activations_per_row(ranks) for layer in spec.layers)
    per_row += max(
        3 * spec.intermediate_size, *(layer.feed_forward.activations_per_row(ranks) for layer in spec.layers)
    )
    sampled_rows = max(setup.max_sampled_rows, LOGPROB_CHUNK_ROWS)
    retained = sampled_rows * sum(layer.mixer.retained_per_row(ranks) for layer in spec.layers)
    logit_copies = 1 if ranks.attn_tp_group.size == 1 else 3  # gathering the ranks' logits makes two more
    logit_bytes = logit_copies * sampled_rows * spec.vocab_size * torch.float32.itemsize
    scratch_bytes = logit_bytes + _expanded_bytes(setup) + _index_score_bytes(setup)
    return (setup.max_step_rows * per_row + retained) * setup.dtype.itemsize + scratch_bytes


def _index_score_bytes(setup: ShardSetup) -> int:
    """On a GPU, the indexer of sparse attention has room for each row's scores over the longest context."""
    is_sparse = any(isinstance(mixer, SparseAttentionSpec) for mixer in setup.target.spec.latent_attention)
    if not is_sparse or setup.device_type == "cpu":
        return 0
    return min(setup.max_step_rows * setup.max_positions * torch.float32.itemsize, MAX_SCORE_BYTES)


def _expanded_bytes(setup: ShardSetup) -> int:
    """With many rows, a quantised product may expand its weight. This bounds the largest one, experts aside."""
    spec = setup.target.spec
    if spec.quantization is None:
        return 0
    dense = DenseMethod(setup.dtype)
    blocks = {block for layer in spec.layers for block in (layer.mixer, layer.feed_forward)}
    sizes = [block.weight_bytes("", setup.ranks, dense) for block in blocks if not isinstance(block, MoeSpec)]
    return min(max(sizes), MAX_EXPANDED_BYTES)


def _pool_pages(setup: ShardSetup, pool_bytes: Callable[[int], int], available: int, set_aside: int) -> int:
    config = setup.config
    page_size = config.page_size
    asked_tokens = config.max_total_tokens
    context_length = config.context_length or 2
    min_pages = ceil_div(context_length + setup.reserved_rows, page_size)
    # A pool that lacks only the rows for drafts is given them, so that a size stays valid if the default draft grows.
    if asked_tokens is not None and asked_tokens // page_size * page_size < context_length + reserved_rows(1):
        raise ConfigError(
            f"--max-total-tokens {asked_tokens} is too little memory for one request, which needs "
            f"{min_pages * page_size} with its drafts; raise it"
            + (" or lower --context-length" if config.context_length else "")
        )
    room = max(available - set_aside, 0)
    pages_that_fit = bisect_right(range(room), room, key=pool_bytes) - 1
    needed_pages = max(min_pages, (asked_tokens or 0) // page_size)
    if needed_pages > pages_that_fit:
        tokens = needed_pages * page_size
        need = (
            f"KV for {tokens} tokens needs {pool_bytes(needed_pages) / _GIB:.2f} GiB, and "
            f"{room / _GIB:.2f} GiB is left after the weights and {set_aside / _GIB:.2f} GiB of working space"
        )
        fix = "lower --max-total-tokens, --context-length or --chunked-prefill-size"
        raise shortage(setup, need, fix + ", or --speculative-learn-tokens" * config.speculative_learn)
    if asked_tokens is not None:
        return needed_pages
    share = _CPU_POOL_SHARE if setup.device_type == "cpu" else 1
    return max(min(int(pages_that_fit * share), _MAX_POOL_TOKENS // page_size), min_pages)
