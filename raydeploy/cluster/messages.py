"""What the processes of a deployment say to each other, grouped by the inbox that it goes to."""

from msgspec import Struct

from engine.protocol import DraftStatus, Output, Request, SchedulerStats, ShardReport, StepResult
from engine.scheduler.meter import Meter
from raydeploy.cluster.control import DEFAULT_WEIGHT_VERSION, PauseMode
from raydeploy.cluster.sockets import Address


class Message(Struct, tag=True, array_like=True):
    pass


class Submit(Message):
    request: Request
    """Its id is new for each attempt, so late tokens of an earlier attempt are never mistaken for this one's."""
    reply_to: Address


class Abort(Message):
    request_id: str


class Stepped(Message):
    group: int
    result: StepResult


class DraftNews(Message):
    status: DraftStatus


class SwapDraft(Message):
    """Every shard has read a draft, which it knows by this name."""

    name: str


class Probe(Message):
    """Asks for `Stats`."""

    tick: bool = False
    """Set by the watchdog. The orchestrator counts these ticks to tell how long a caller has been silent."""
    flush: bool = False
    """Empty the prefix cache first, unless requests are running."""


class SetPause(Message):
    mode: PauseMode | None
    """`None` ends a pause."""


class Heartbeat(Message):
    """From an API replica that has requests in this engine."""

    caller: Address


ToOrchestrator = Submit | Abort | Stepped | DraftNews | SwapDraft | Probe | SetPause | Heartbeat


class Queued(Message):
    """The scheduler has the request."""

    request_id: str
    abort_at: Address
    weights_id: str = ""
    """Identifies the weights that this engine has loaded."""


class Refused(Message):
    request_id: str
    reason: str
    param: str | None
    queue_full: bool
    context_length: int | None = None
    """Set if the prompt was refused for filling the context."""


class Round(Message):
    """The outputs of one round for the requests of one caller."""

    outputs: list[Output]


class Running(Message):
    """The shards have started or stopped working on these requests of one caller. It is sent before the plan is."""

    started: list[str]
    stopped: list[str]
    """These are waiting again."""


ToCaller = Queued | Refused | Round | Running


class Ended(Message):
    """These requests have left the engine, so their handle calls may return."""

    request_ids: list[str]


class Stats(Message):
    stats: SchedulerStats
    meter: Meter


class Trial(Message):
    """The request that has the engine to itself from now on, if any."""

    request_id: str | None


ToSupervisor = Ended | Stats | Trial


def model_key(model: str, revision: str | None) -> str:
    """An API replica can use only engines with its own key. Another revision may have another tokenizer."""
    return model if revision is None else f"{model}@{revision}"


class Destination(Struct, frozen=True):
    """What the router chooses an engine by."""

    model: str
    """The `model_key` that the request was tokenized for. During a rollout, some engines have another."""
    conversation: bytes | None
    weights_id: str | None = None
    """Once a reply has tokens, only the weights that generated those may go on with it."""
    deploy_id: str = ""
    serial: int = 0
    """With `deploy_id`, the sender's `ControlState`. An engine that is behind it must catch up first."""


class Loss(Struct, frozen=True):
    """Why an attempt ended without its request ending."""

    reason: str
    suspect: bool = False
    """The request was in an engine that failed, and may be the cause."""
    proven: bool = False
    """It was alone there."""
    spares_waiting: bool = False
    """It is a suspect only if it was running, which the caller knows from `Running`."""
    waited: bool = False
    """The engine replica has already held it for a while, so it may be sent again without a pause."""
    weights_gone: bool = False
    """The engine has other weights than those that the reply began with."""


class ShardInfo(Struct, frozen=True):
    rank: int
    node: str
    pid: int


class StandbyStatus(Struct, frozen=True):
    ready: bool
    pids: list[int]
    """Of the orchestrator and then the shards by rank, once they are ready."""


class EngineStatus(Struct, frozen=True, kw_only=True):
    """One entry of `engines` in /server_info."""

    replica: str
    model: str
    revision: str | None = None
    restarts: int
    pid: int
    orchestrator_pid: int
    shards: list[ShardInfo]
    report: ShardReport
    scheduler: SchedulerStats
    standby: StandbyStatus | None = None
    """`None` with --no-standby."""
    start_seconds: dict[str, float] = {}
    """How long each stage of the latest start or restart took."""
    weight_version: str = DEFAULT_WEIGHT_VERSION
    tokens_per_round: float = 1.0
    """The mean for one request, since the engine started."""


class EngineFigures(Struct, frozen=True):
    """One engine replica's part of /metrics."""

    replica: str
    restarts: int
    working: Stats | None
    model: str = ""
    """Its `model_key`."""
    standby: StandbyStatus | None = None
    weight_loads: dict[str, int] = {}
    """Loads for weight updates, by their result."""
