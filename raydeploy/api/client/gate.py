"""Holds back an API replica's new requests while an admin route is at work."""

import time

_LEASE_S = 10.0


class Gate:
    """Closed by one operation at a time, which must keep renewing it. If that one's process dies, it opens again."""

    def __init__(self) -> None:
        self._operation: str | None = None
        self._opens_at = 0.0
        self._ended: str | None = None  # a renewal may arrive after its operation has ended

    @property
    def closed(self) -> bool:
        return self._operation is not None and time.monotonic() < self._opens_at

    def close(self, operation: str) -> bool:
        """Close the gate, or keep it closed for longer. Returns false if another operation has closed it."""
        if operation == self._ended or (self.closed and operation != self._operation):
            return False
        self._operation = operation
        self._opens_at = time.monotonic() + _LEASE_S
        return True

    def open(self, operation: str) -> None:
        if operation == self._operation:
            self._operation = None
            self._ended = operation
