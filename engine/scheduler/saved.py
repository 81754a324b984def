"""The recurrent states in the prefix cache.

A model with recurrent layers can reuse a cached prefix only if the state at the end of that prefix was saved too.
A state is found by the hash of the page that ends there, so it belongs to that page's namespace.
"""

from collections import OrderedDict
from typing import NamedTuple


class SavePoint(NamedTuple):
    """A length at which a prefill will copy its recurrent state into an entry of the state pool."""

    length: int
    entry: int
    prefix_hash: bytes


class SavedStates:
    """Each entry of the state pool is free, reserved for a save point, or holds a saved state."""

    def __init__(self, first_entry: int, count: int) -> None:
        self.reserved: set[bytes] = set()
        self._free = list(range(first_entry, first_entry + count))
        self._saved: OrderedDict[bytes, int] = OrderedDict()  # least recently used first

    def __contains__(self, prefix_hash: bytes) -> bool:
        return prefix_hash in self._saved

    def use(self, prefix_hash: bytes) -> int:
        """The entry of a saved state. It needs no lock: a step reads its admissions' states before it saves any."""
        self._saved.move_to_end(prefix_hash)
        return self._saved[prefix_hash]

    def reserve(self, length: int, prefix_hash: bytes) -> SavePoint | None:
        """Take an entry, evicting a state if need be. `None` if this state has one already, or all are reserved."""
        if prefix_hash in self._saved or prefix_hash in self.reserved:
            return None
        if self._free:
            entry = self._free.pop()
        elif self._saved:
            _, entry = self._saved.popitem(last=False)
        else:
            return None
        self.reserved.add(prefix_hash)
        return SavePoint(length, entry, prefix_hash)

    def publish(self, save_point: SavePoint) -> None:
        """Let later steps read a state, now that the step which writes it has been planned."""
        self.reserved.remove(save_point.prefix_hash)
        self._saved[save_point.prefix_hash] = save_point.entry

    def cancel(self, save_point: SavePoint) -> None:
        self.reserved.remove(save_point.prefix_hash)
        self._free.append(save_point.entry)

    def flush(self) -> None:
        """Forget every saved state."""
        self._free += self._saved.values()
        self._saved.clear()
