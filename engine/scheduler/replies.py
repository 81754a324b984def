"""Earlier replies, for suffix drafts to search.

A reply's speed shows how well it was drafted, and so would reveal the text that it was drafted from. Replies are
therefore kept by `cache_salt`, and a request is given only those of its own salt. One without a salt neither gives nor
takes any.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence

from engine.scheduler.pages import namespace_hash

_MAX_TOKENS = 1 << 22  # over all salts
_MAX_SALTS = 4096
_END_OF_REPLY = -1


class ReplyHistory:
    def __init__(self, capacity: int) -> None:
        """Keeps the last `capacity` tokens of each salt. When full, it forgets the salt that replied longest ago."""
        self._capacity = capacity
        self._by_salt: OrderedDict[bytes, array[int]] = OrderedDict()
        self._num_tokens = 0

    def remember(self, cache_salt: str | None, reply: Sequence[int]) -> None:
        if not (self._capacity and cache_salt and reply):
            return
        key = namespace_hash(cache_salt)
        earlier = self._by_salt.pop(key, array("i"))
        self._by_salt[key] = (earlier + array("i", [*reply, _END_OF_REPLY]))[-self._capacity :]
        self._num_tokens += len(self._by_salt[key]) - len(earlier)
        while self._num_tokens > _MAX_TOKENS or len(self._by_salt) > _MAX_SALTS:
            self._num_tokens -= len(self._by_salt.popitem(last=False)[1])

    def recall(self, cache_salt: str | None) -> bytes:
        """For `Admission.earlier_replies`."""
        if not (self._by_salt and cache_salt):
            return b""
        return bytes(self._by_salt.get(namespace_hash(cache_salt), b""))

    def clear(self) -> None:
        self._by_salt.clear()
        self._num_tokens = 0
