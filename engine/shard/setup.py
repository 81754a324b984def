"""The types and sizes that follow from the settings and the checkpoints' configs. Nothing here touches a device."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from engine.cache import CacheSpec, PagedCacheSpec
from engine.config import DEFAULT_WINDOW_RATIO, Default, EngineConfig
from engine.drafts.base import DraftSource
from engine.models import TargetSource
from engine.parallel import Ranks
from engine.protocol import reserved_rows, window_span
from engine.shard.arithmetic import launch_bound_rows
from engine.shard.buckets import mixed_buckets, prefill_buckets

_DEFAULT_CHUNK_SIZE = {"cuda": 8192, "cpu": 512}
MIN_SAVED_STATES = 16


@dataclass(frozen=True)
class ShardSetup:
    config: EngineConfig
    target: TargetSource
    draft: DraftSource | None
    ranks: Ranks
    device_type: str
    # Limits on the sizes that the user left to the engine, for when memory is short.
    max_default_chunk_size: int | None = None
    max_saved_states: int | None = None

    @property
    def target_weight_bytes(self) -> int:
        return self.target.spec.weight_bytes(self.ranks, self.dtype)

    @property
    def draft_weight_bytes(self) -> int:
        return self.draft.weight_bytes(self.ranks, self.dtype) if self.draft else 0

    @property
    def weight_bytes(self) -> int:
        return self.target_weight_bytes + self.draft_weight_bytes

    @property
    def dtype(self) -> torch.dtype:
        if self.config.dtype != "auto":
            return getattr(torch, self.config.dtype)
        if self.device_type == "cpu":
            return torch.float32
        return torch.float16 if self.target.spec.dtype == "float16" else torch.bfloat16

    @property
    def kv_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.config.kv_cache_dtype == "fp8_e4m3" else self.dtype

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """The target's, then the draft's."""
        of_draft = self.draft.cache_specs(self.ranks, self.dtype, self.kv_dtype) if self.draft else []
        return [*self.target.spec.cache_specs(self.ranks, self.dtype, self.kv_dtype), *of_draft]

    @property
    def windowed_caches(self) -> list[PagedCacheSpec]:
        """Those of the target's caches that lie in a pool of their own, and free the pages that they have passed."""
        caches = self.target.spec.cache_specs(self.ranks, self.dtype, self.kv_dtype)
        windowed = [cache for cache in caches if isinstance(cache, PagedCacheSpec) and cache.window]
        can_pass_pages = all(cache.window < self.context_length for cache in windowed)
        return windowed if can_pass_pages and self.config.swa_full_tokens_ratio != 1 else []

    @cached_property
    def window(self) -> int:
        """The widest window in that pool, or 0 if there is no such pool."""
        return max((cache.window for cache in self.windowed_caches), default=0)

    def window_pages(self, num_pages: int) -> int:
        """The size of that pool beside a main one of `num_pages`: room for one prefill, and a share for the rest."""
        if not self.window:
            return 0
        config = self.config
        one_request = window_span(self.window, max(self.chunk_size, self.reserved_rows), config.page_size)
        # Even requests of the whole context keep so much of their tokens in the window.
        ratio = max(config.swa_full_tokens_ratio or DEFAULT_WINDOW_RATIO, self.window / self.context_length)
        share = math.ceil(ratio * num_pages)
        if config.max_total_tokens is not None and config.swa_full_tokens_ratio is None:
            # The tokens that the user asked for must fit even if no request passes its window.
            share = max(share, config.group_requests * window_span(self.window, self.reserved_rows, config.page_size))
        return min(one_request + share, num_pages)

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.draft.aux_layers if self.draft else ()

    @property
    def draft_length(self) -> int:
        return self.draft.draft_length if self.draft else 0

    @property
    def tree_length(self) -> int:
        """The draft length of a tree, or 0. While tuning, a tree is of no use unless it has more nodes than a chain."""
        draft = self.draft
        if draft is None or not draft.grows_trees:
            return 0
        return (
            0 if self.config.speculative_adaptive and draft.draft_length == draft.chain_length else draft.draft_length
        )

    @property
    def draft_state_size(self) -> int:
        return self.draft.state_size(self.ranks) if self.draft else 0

    @property
    def context_length(self) -> int:
        """Before the size of the KV pool limits it."""
        return self.config.context_length or self.target.spec.max_positions

    @property
    def chunk_size(self) -> int:
        asked = self.config.chunked_prefill_size
        if asked == -1:
            limit = self.max_default_chunk_size if isinstance(asked, Default) else None
            return min(self.context_length, limit or self.context_length)
        default = max(_DEFAULT_CHUNK_SIZE[self.device_type] // self.config.groups, 1)
        return asked or min(default, self.max_default_chunk_size or default)

    @property
    def num_slots(self) -> int:
        """With the scratch slot."""
        return self.config.group_requests + 1

    @property
    def num_saved_states(self) -> int:
        if not self.target.spec.has_recurrent_state:
            return 0
        return self.max_saved_states or max(self.config.group_requests, MIN_SAVED_STATES)

    @property
    def max_round_rows(self) -> int:
        """The most rows past a request's length that a round writes, for the target or the draft."""
        return max(1 + self.draft_length, self.draft.scratch_rows if self.draft else 0)

    @property
    def reserved_rows(self) -> int:
        return reserved_rows(self.max_round_rows)

    @property
    def max_positions(self) -> int:
        """The dummy request counts too: it grows as long as a step's padding."""
        return max(self.context_length + self.reserved_rows, 1 + self._max_graph_rows)

    @property
    def max_sampled_rows(self) -> int:
        return self.num_slots * self.max_round_rows

    @property
    def max_step_rows(self) -> int:
        return max(self.chunk_size + self.max_sampled_rows, self._max_graph_rows)

    @cached_property
    def launch_bound_rows(self) -> int:
        return launch_bound_rows(self.target.spec, self.ranks)

    @property
    def _max_graph_rows(self) -> int:
        largest = prefill_buckets(self.chunk_size, self.launch_bound_rows)[-1]
        if self.draft is None:
            return largest
        largest_mixed = mixed_buckets(self.chunk_size, self.max_sampled_rows, self.launch_bound_rows)[-1]
        return max(largest, largest_mixed, self.max_sampled_rows)
