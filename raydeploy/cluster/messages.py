"""What the processes of a deployment say to each other, grouped by the inbox that it goes to."""

from msgspec import Struct

from engine.protocol import Output, Request, SchedulerStats, ShardReport, StepResult
from raydeploy.cluster.sockets import Address


class Message(Struct, tag=True, array_like=True):
    pass


class Submit(Message):
    request: Request
    attempt: int
    """Comes back with every reply, so that the caller can tell a resubmitted request from its earlier runs."""
    reply_to: Address


class Abort(Message):
    request_id: str


class Stepped(Message):
    group: int
    result: StepResult


class Probe(Message):
    """Asks for `Stats`."""


ToOrchestrator = Submit | Abort | Stepped | Probe


class Queued(Message):
    """The scheduler has the request."""

    request_id: str
    attempt: int
    abort_at: Address


class Refused(Message):
    request_id: str
    attempt: int
    reason: str
    param: str | None
    queue_full: bool


class Round(Message):
    """All that one round gave the requests of one caller, each with its attempt."""

    outputs: list[tuple[int, Output]]


ToCaller = Queued | Refused | Round


class Ended(Message):
    """These requests have left the engine, so their handle calls may return."""

    request_ids: list[str]


class Stats(Message):
    stats: SchedulerStats


ToSupervisor = Ended | Stats


class ShardInfo(Struct, frozen=True):
    rank: int
    node: str
    pid: int


class EngineStatus(Struct, frozen=True, kw_only=True):
    """One entry of `engines` in /server_info."""

    replica: str
    pid: int
    orchestrator_pid: int
    shards: list[ShardInfo]
    report: ShardReport
    scheduler: SchedulerStats
