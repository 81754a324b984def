"""The KV pool's pages and the prefix cache."""

from array import array
from collections import OrderedDict
from hashlib import blake2b

from engine.protocol import SCRATCH_PAGE


def page_key(previous: bytes, tokens: "array[int]") -> bytes:
    """Names a page by everything that its KV depends on: the page before it, and these tokens."""
    return blake2b(previous + tokens.tobytes(), digest_size=16).digest()


class PagePool:
    """A page is free, active (some request holds it) or cached (nobody does, but its key still finds it)."""

    def __init__(self, pages: int) -> None:
        self.size = pages
        self._free = list(range(SCRATCH_PAGE + pages, SCRATCH_PAGE, -1))
        self._holders = [0] * (SCRATCH_PAGE + 1 + pages)
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._keys = [b""] * len(self._holders)

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def active(self) -> int:
        return self.size - self.available

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._cached.popitem(last=False)
            del self._by_key[self._keys[page]]
            self._keys[page] = b""
        self._holders[page] = 1
        return page

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def is_held(self, page: int) -> bool:
        return self._holders[page] > 0

    def hold(self, page: int) -> None:
        self._cached.pop(page, None)
        self._holders[page] += 1

    def share(self, page: int, key: bytes) -> None:
        """Let later requests find a page that will not be written again. The first page with a key keeps it."""
        if key not in self._by_key:
            self._by_key[key], self._keys[page] = page, key

    def release(self, pages: list[int]) -> None:
        # Last page first, so that eviction shortens a prefix and does not cut it in the middle.
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                if self._keys[page]:
                    self._cached[page] = None
                else:
                    self._free.append(page)
