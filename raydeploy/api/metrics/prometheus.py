"""Every replica's figures as Prometheus text. Nothing is summed here, so no counter falls when a replica leaves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic, TypeVar

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily as Count
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Times
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from engine.protocol import DraftStatus, LearningStats
from engine.scheduler.meter import BOUNDS, Histogram
from raydeploy.api.metrics.traffic import Traffic
from raydeploy.api.rollout.state import DEPLOY_FAILED, DEPLOYING
from raydeploy.cluster.messages import EngineFigures, StandbyStatus, Stats

S = TypeVar("S")

_BUCKETS = (*map(str, BOUNDS), "+Inf")


@dataclass(frozen=True)
class _Family(Generic[S]):
    kind: Any
    name: str
    help: str
    read: Callable[[S], Any]
    """Gives the value. With `labels`, it gives a mapping from the labels' values to the metric's."""
    labels: tuple[str, ...] = ()

    def collect(self, sources: Mapping[str, S]) -> Metric:
        family = self.kind(f"outrider_{self.name}", self.help, labels=["replica", *self.labels])
        for replica, source in sorted(sources.items()):
            for key, value in self.read(source).items() if self.labels else [((), self.read(source))]:
                labels = [replica, *map(str, key if isinstance(key, tuple) else [key])]
                if isinstance(value, Histogram):
                    family.add_metric(labels, list(zip(_BUCKETS, accumulate(value.counts), strict=True)), value.seconds)
                else:
                    family.add_metric(labels, value)
        return family


def _pages(engine: Stats) -> dict[str, int]:
    return {"free": engine.stats.free_pages, "cached": engine.stats.cached_pages, "active": engine.stats.active_pages}


def _window_pages(engine: Stats) -> dict[str, int]:
    return {"available": engine.stats.available_window_pages, "active": engine.stats.active_window_pages}


def _lengths(engine: Stats) -> dict[int, int]:
    return dict(enumerate(engine.meter.lengths))


def _from_one(counts: list[int]) -> dict[int, int]:
    return dict(enumerate(counts, 1))


def _trials(learning: LearningStats) -> dict[str, int]:
    return {"accepted": learning.accepted, "rejected": learning.rejected, "failed": learning.failed}


def _learning_seconds(learning: LearningStats) -> dict[str, float]:
    return {"busy": learning.busy_seconds, "idle": learning.idle_seconds}


_OF_API: list[_Family[Traffic]] = [
    _Family(Times, "first_token_seconds", "From a request's arrival to its first token.", lambda a: a.first_token),
    _Family(Times, "inter_token_seconds", "A later token's share of the wait for its round.", lambda a: a.inter_token),
    _Family(Times, "request_seconds", "From a request's arrival to the end of its reply.", lambda a: a.request),
    _Family(Count, "prompt_tokens", "Prompt tokens, cached ones included.", lambda a: a.prompt_tokens),
    _Family(Count, "cached_tokens", "Prompt tokens found in the prefix cache.", lambda a: a.cached_tokens),
    _Family(Count, "output_tokens", "Tokens received from engines.", lambda a: a.output_tokens),
    _Family(Count, "finished", "Choices that have ended.", lambda a: a.finished, ("reason",)),
    _Family(Count, "http_responses", "HTTP responses.", lambda a: a.responses, ("route", "status")),
    _Family(Count, "failovers", "Choices sent again after losing their engine.", lambda a: a.failovers),
    _Family(Gauge, "requests_open", "Replies under way.", lambda a: a.open),
    _Family(Gauge, "uploads_open", "Request bodies that are still arriving.", lambda a: a.uploads_open),
    _Family(Gauge, "upload_bytes", "Memory of the bodies that are arriving or being parsed.", lambda a: a.upload_bytes),
    _Family(Count, "uploads_dropped", "Uploads that were cut short.", lambda a: a.uploads_dropped, ("reason",)),
    _Family(Gauge, "connections_idle", "Connections that run no request.", lambda a: a.connections_idle),
    _Family(Count, "connections_dropped", "Connections past a limit.", lambda a: a.connections_dropped, ("reason",)),
    _Family(Count, "grammars", "Grammars that requests asked for.", lambda a: a.grammars, ("outcome",)),
    _Family(Gauge, "rollout_in_progress", "1 while Serve deploys a change.", lambda a: a.serve_status == DEPLOYING),
    _Family(Gauge, "rollout_failed", "1 if the last change failed.", lambda a: a.serve_status == DEPLOY_FAILED),
]
_USABLE_ENGINES: _Family[int] = _Family(Gauge, "usable_engines", "Working engines of an API replica's model.", int)
_ENGINE_UP: _Family[bool] = _Family(Gauge, "engine_up", "1 if the engine works and an API replica can use it.", int)
_OF_REPLICA: list[_Family[EngineFigures]] = [
    _Family(Count, "engine_restarts", "Restarts within the replica.", lambda e: e.restarts),
    _Family(Count, "weight_loads", "Loads for weight updates.", lambda e: e.weight_loads, ("result",)),
]
_OF_STANDBY: list[_Family[StandbyStatus]] = [
    _Family(Gauge, "standby_ready", "1 if the next processes are waiting, and 0 if not.", lambda s: s.ready),
]
_OF_ENGINE: list[_Family[Stats]] = [
    _Family(Gauge, "engine_paused", "1 while generation is paused, and 0 if not.", lambda e: e.stats.paused),
    _Family(Gauge, "requests_running", "Requests that hold a slot.", lambda e: e.stats.running),
    _Family(Gauge, "requests_waiting", "Requests in the queue.", lambda e: e.stats.waiting),
    _Family(Gauge, "kv_pages", "Pages of the KV pool.", _pages, ("state",)),
    _Family(Gauge, "kv_window_pages", "Pages of the windowed layers' KV pool.", _window_pages, ("state",)),
    _Family(Count, "preemptions", "Running requests sent back to the queue.", lambda e: e.stats.preemptions),
    _Family(Times, "queue_seconds", "From reaching the engine to a first step.", lambda e: e.meter.queue),
    _Family(Times, "round_seconds", "The time of a decode round.", lambda e: e.meter.round),
    _Family(Count, "rounds", "Decode rounds, by drafts proposed a request.", lambda e: e.meter.rounds, ("depth",)),
    _Family(Count, "round_requests", "Requests, summed over decode rounds.", lambda e: e.meter.round_requests),
    _Family(Count, "round_tokens", "Tokens that decode rounds drew.", lambda e: e.meter.round_tokens),
    _Family(Count, "drafts_verified", "Drafts verified.", lambda e: _from_one(e.meter.verified), ("position",)),
    _Family(Count, "drafts_accepted", "Drafts accepted.", lambda e: _from_one(e.meter.accepted), ("position",)),
    _Family(Count, "draft_lengths", "Requests in rounds, by drafts verified.", _lengths, ("length",)),
    _Family(Count, "source_verified", "Drafts verified.", lambda e: e.meter.verified_by_source, ("source",)),
    _Family(Count, "source_accepted", "Drafts accepted.", lambda e: e.meter.accepted_by_source, ("source",)),
    _Family(Count, "device_idle_seconds", "Time without a step while requests ran.", lambda e: e.meter.idle_seconds),
    _Family(Count, "padded_steps", "Steps under DP attention.", lambda e: e.stats.padded_steps, ("mode",)),
    _Family(Count, "pad_rows", "Rows that ran for no request.", lambda e: e.stats.pad_rows),
    _Family(Count, "idle_steps", "Steps that a group joined with no request.", lambda e: e.stats.idle_steps),
]
_DRAFT_VERSION: _Family[DraftStatus] = _Family(
    Gauge, "draft_version", "Grows with each draft that is learned or loaded.", lambda d: d.version
)
_OF_LEARNING: list[_Family[LearningStats]] = [
    _Family(Count, "learn_trials", "Rounds of training, by how they ended.", _trials, ("result",)),
    _Family(Count, "learn_seconds", "Time spent training, by the engine's state.", _learning_seconds, ("state",)),
    _Family(Count, "learn_trained_tokens", "Tokens trained on, with repeats.", lambda s: s.trained_tokens),
    _Family(Gauge, "learn_sample_tokens", "Reply tokens held to learn from.", lambda s: s.sample_tokens),
]
_HELD_OUT: _Family[float] = _Family(Gauge, "learn_held_out_acceptance", "Of the draft, at its last trial.", float)


@dataclass
class _Deployment(Collector):
    apis: Sequence[Traffic]
    engines: Sequence[EngineFigures]

    def collect(self) -> Iterator[Metric]:
        working = {each.replica: each.working for each in self.engines if each.working is not None}
        standbys = {each.replica: each.standby for each in self.engines if each.standby is not None}
        yield from (family.collect({each.replica: each for each in self.apis}) for family in _OF_API)
        yield _USABLE_ENGINES.collect({api.replica: sum(_usable(api, e) for e in self.engines) for api in self.apis})
        yield _ENGINE_UP.collect({e.replica: any(_usable(api, e) for api in self.apis) for e in self.engines})
        yield from (family.collect({each.replica: each for each in self.engines}) for family in _OF_REPLICA)
        yield from (family.collect(standbys) for family in _OF_STANDBY)
        yield from (family.collect(working) for family in _OF_ENGINE)
        drafts = {replica: each.stats.draft for replica, each in working.items() if each.stats.draft is not None}
        learning = {replica: each.learning for replica, each in drafts.items() if each.learning is not None}
        acceptances = {replica: each.held_out_acceptance for replica, each in learning.items()}
        yield _DRAFT_VERSION.collect(drafts)
        yield from (family.collect(learning) for family in _OF_LEARNING)
        yield _HELD_OUT.collect({replica: each for replica, each in acceptances.items() if each is not None})


def _usable(api: Traffic, engine: EngineFigures) -> bool:
    """During a change of model, an engine may work and yet be of no use to an API replica."""
    return engine.working is not None and engine.model == api.model


def metrics_response(apis: Sequence[Traffic], engines: Sequence[EngineFigures]) -> Response:
    return Response(generate_latest(_Deployment(apis, engines)), media_type="text/plain; version=0.0.4; charset=utf-8")
