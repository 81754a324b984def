"""The engines' figures in Prometheus's text format."""

from collections.abc import Iterator, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from raydeploy.cluster.messages import EngineStatus


class _Engines(Collector):
    def __init__(self, engines: Sequence[EngineStatus]) -> None:
        self._engines = engines

    def collect(self) -> Iterator[Metric]:
        running = GaugeMetricFamily("outrider_requests_running", "Requests that hold a slot.", labels=["replica"])
        waiting = GaugeMetricFamily("outrider_requests_waiting", "Requests in the queue.", labels=["replica"])
        pages = GaugeMetricFamily("outrider_kv_pages", "Pages of the KV pool, by state.", labels=["replica", "state"])
        padded = CounterMetricFamily(
            "outrider_padded_steps", "Steps under DP attention, by padding mode.", labels=["replica", "mode"]
        )
        pad_rows = CounterMetricFamily("outrider_pad_rows", "Rows that ran for no request.", labels=["replica"])
        idle = CounterMetricFamily("outrider_idle_steps", "Steps that a group joined idle.", labels=["replica"])
        restarts = CounterMetricFamily("outrider_engine_restarts", "Restarts within a replica.", labels=["replica"])
        for engine in self._engines:
            stats = engine.scheduler
            running.add_metric([engine.replica], stats.running)
            waiting.add_metric([engine.replica], stats.waiting)
            pages.add_metric([engine.replica, "free"], stats.free_pages)
            pages.add_metric([engine.replica, "cached"], stats.cached_pages)
            pages.add_metric([engine.replica, "active"], stats.active_pages)
            for mode, count in stats.padded_steps.items():
                padded.add_metric([engine.replica, mode], count)
            pad_rows.add_metric([engine.replica], stats.pad_rows)
            idle.add_metric([engine.replica], stats.idle_steps)
            restarts.add_metric([engine.replica], engine.restarts)
        yield from (running, waiting, pages, padded, pad_rows, idle, restarts)


def metrics_response(engines: Sequence[EngineStatus]) -> Response:
    return Response(generate_latest(_Engines(engines)), media_type="text/plain; version=0.0.4; charset=utf-8")
