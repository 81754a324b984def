"""An API replica's part in an admin operation, whichever replica is running that operation."""

from typing import NamedTuple

from raydeploy.api.client.engines import EngineClient
from raydeploy.cluster.control import ControlState


class Backlog(NamedTuple):
    begun: int
    """Unfinished choices of replies that have tokens already."""
    held: int
    """Choices that wait for the gate to open."""


class Member:
    def __init__(self, client: EngineClient) -> None:
        self._client = client

    @property
    def state(self) -> ControlState:
        return self._client.control

    def adopt(self, state: ControlState) -> None:
        self._client.control = self.state.newest(state)

    def hold(self, operation: str, recall: bool) -> Backlog | None:
        """Hold back new requests. With `recall`, also take back from the engines those that have no tokens yet.

        Returns `None` if another operation is under way.
        """
        if not self._client.gate.close(operation):
            return None
        if recall:
            self._client.recall()
        return Backlog(self._client.count_begun(), len(self._client.waiting()))

    def release(self, operation: str, state: ControlState) -> None:
        self.adopt(state)
        self._client.gate.open(operation)
        self._client.send_waiting()
