"""What a model keeps of each request between steps: paged KV, and recurrent states."""

from engine.cache.kv_pool import KVPool
from engine.cache.spec import CacheSpec, PagedCacheSpec, RecurrentCacheSpec
from engine.cache.state_pool import StatePool

__all__ = ["CacheSpec", "KVPool", "PagedCacheSpec", "RecurrentCacheSpec", "StatePool"]
