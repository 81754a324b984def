"""What the admin routes have changed since the application was deployed: its weights, its draft, and any pause.

Every API replica and engine replica holds a copy, so no one process's death loses it. A new replica asks the others.
"""

from typing import Literal

from msgspec import Struct

from engine.config import EngineConfig

PauseMode = Literal["abort", "retract", "in_place"]

DEFAULT_WEIGHT_VERSION = "default"


class Checkpoint(Struct, frozen=True):
    """The weights that an update put in place of the deployed model's."""

    config: EngineConfig
    """The engine's settings, changed to load them."""
    version: str
    """The caller's name for them."""
    id: str
    """New for each update, even if the path and the name are used again."""


class DraftUpdate(Struct, frozen=True):
    """The draft that an update put in place of the deployed one."""

    path: str
    id: str
    """New for each update, even if the path is used again."""


class ControlState(Struct, frozen=True):
    deploy_id: str
    """Made when the application is built. A replica ignores the state of another, so a redeploy starts afresh."""
    code_version: str | None = None
    """Serve's own. It stays the same if Serve builds an unchanged config again, and keeps its replicas."""
    serial: int = 0
    """Grows with every change."""
    checkpoint: Checkpoint | None = None
    pause: PauseMode | None = None
    draft: DraftUpdate | None = None

    @property
    def weight_version(self) -> str:
        return DEFAULT_WEIGHT_VERSION if self.checkpoint is None else self.checkpoint.version

    def is_behind(self, deploy_id: str, serial: int) -> bool:
        return deploy_id == self.deploy_id and serial > self.serial

    def newest(self, other: "ControlState") -> "ControlState":
        return other if self.is_behind(other.deploy_id, other.serial) else self


class Refusal(Struct, frozen=True):
    """Why an engine did not do as an admin route asked. It is returned, because Serve logs what is raised."""

    reason: str
