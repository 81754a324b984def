"""The KV pool's pages, and the prefix cache that finds them by a hash of their contents."""

from array import array
from collections import OrderedDict
from hashlib import blake2b

from engine.protocol import SCRATCH_PAGE

_HASH_BYTES = 16


def namespace_hash(cache_salt: str | None) -> bytes:
    """The parent hash of a request's first page. Every later hash chains from it, so namespaces share nothing."""
    salt = (cache_salt or "").encode(errors="surrogatepass")
    # `person` makes this a different function from `page_hash`, so that no salt can stand for someone's prefix.
    return blake2b(salt, digest_size=_HASH_BYTES, person=b"namespace").digest()


def page_hash(parent: bytes, tokens: "array[int]") -> bytes:
    """Identifies a page by all that its KV depends on: the hash of the page before it, and its own tokens."""
    return blake2b(parent + tokens.tobytes(), digest_size=_HASH_BYTES).digest()


class PagePool:
    """A page is free, active (a request holds it) or cached (none does, but its hash still finds it)."""

    def __init__(self, pages: int) -> None:
        self.size = pages
        self._free = list(range(SCRATCH_PAGE + pages, SCRATCH_PAGE, -1))
        self._ref_counts = [0] * (SCRATCH_PAGE + 1 + pages)
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_by_hash: dict[bytes, int] = {}
        self._hashes = [b""] * len(self._ref_counts)  # by page; empty if the page is not in the prefix cache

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
        """Take a free page, or else evict the least recently used cached one."""
        page = self._free.pop() if self._free else self._evict()
        self._ref_counts[page] = 1
        return page

    def find(self, prefix_hash: bytes) -> int | None:
        return self._page_by_hash.get(prefix_hash)

    def is_held(self, page: int) -> bool:
        return self._ref_counts[page] > 0

    def hold(self, page: int) -> None:
        """Add a reference to a page that `find` returned."""
        self._cached.pop(page, None)
        self._ref_counts[page] += 1

    def share(self, page: int, prefix_hash: bytes) -> None:
        """Let later requests find a page that will not be written again. The first page with a hash keeps it."""
        if prefix_hash not in self._page_by_hash:
            self._page_by_hash[prefix_hash] = page
            self._hashes[page] = prefix_hash

    def release(self, pages: list[int], evict_first: bool = False) -> None:
        # Last page first, so that eviction shortens a prefix and does not cut it in the middle.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if self._hashes[page]:
                self._cached[page] = None
                if evict_first:
                    self._cached.move_to_end(page, last=False)
            else:
                self._free.append(page)

    def flush(self) -> None:
        """Free every cached page."""
        while self._cached:
            self._free.append(self._evict())

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        del self._page_by_hash[self._hashes[page]]
        self._hashes[page] = b""
        return page
