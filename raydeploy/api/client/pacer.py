"""Limits how many chunks a second an API replica streams, by merging rounds when it has many fast streams.

Writing a chunk costs far more than receiving a round's tokens. Without a limit, chunks take all of the event loop's
time, and each of the many turns of the loop that a new request needs waits behind a chunk of every stream.
"""

import asyncio
import time
from itertools import islice

DIRECT_CHUNKS_PER_S = 4000
"""About a quarter of a core."""
PROXIED_CHUNKS_PER_S = 1000
"""For all API replicas together, since one Python proxy may serve them all. It makes a Ray object of each chunk."""

_BURST = 32
_MAX_DELAY_S = 0.1
"""The rate rises if streams would otherwise wait longer."""


class Pacer:
    """Wakes the readers of streams in the order in which they got tokens, through a token bucket."""

    def __init__(self, chunks_per_s: float) -> None:
        self._chunks_per_s = chunks_per_s
        self._waiting: dict[asyncio.Event, None] = {}  # an ordered set
        self._longest_queue = 0  # since it was last empty
        self._credit: float = _BURST
        self._credited_at = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, reader: asyncio.Event) -> None:
        """Call `wake` after adding a round's readers."""
        self._waiting[reader] = None

    def wake(self) -> None:
        """Wake as many readers as the rate allows now, and the others as soon as it allows."""
        now = time.monotonic()
        self._longest_queue = max(self._longest_queue, len(self._waiting))
        rate = max(self._chunks_per_s, self._longest_queue / _MAX_DELAY_S)
        self._credit = min(self._credit + (now - self._credited_at) * rate, _BURST)
        self._credited_at = now
        for reader in list(islice(self._waiting, int(self._credit))):
            del self._waiting[reader]
            self._credit -= 1
            reader.set()
        if not self._waiting:
            self._longest_queue = 0
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_BURST / 2 / rate, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self.wake()
