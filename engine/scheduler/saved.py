"""The recurrent states in the prefix cache. A hybrid model can go on from cached pages only where one was saved."""

from collections import OrderedDict
from typing import NamedTuple


class SavePoint(NamedTuple):
    """A length at which a prefill will save its state."""

    length: int
    entry: int
    key: bytes  # of the page that ends there


class SavedStates:
    """An entry is free, promised to a mark, or saved."""

    def __init__(self, first: int, count: int) -> None:
        self._free = list(range(first, first + count))
        self.promised: set[bytes] = set()
        self._saved: OrderedDict[bytes, int] = OrderedDict()  # least recently used first

    def __contains__(self, key: bytes) -> bool:
        return key in self._saved

    def use(self, key: bytes) -> int:
        """The entry may go to a mark at once: a step copies its admissions' states before it saves any."""
        self._saved.move_to_end(key)
        return self._saved[key]

    def promise(self, length: int, key: bytes) -> SavePoint | None:
        if key in self._saved or key in self.promised or not (self._free or self._saved):
            return None
        self.promised.add(key)
        return SavePoint(length, self._free.pop() if self._free else self._saved.popitem(last=False)[1], key)

    def keep(self, save_point: SavePoint) -> None:
        """The step that writes it has been planned, so later steps may read it."""
        self.promised.remove(save_point.key)
        self._saved[save_point.key] = save_point.entry

    def cancel(self, save_point: SavePoint) -> None:
        self.promised.remove(save_point.key)
        self._free.append(save_point.entry)
