"""The engines' gauges in Prometheus's text format."""

from collections.abc import Iterator, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import Response

from raydeploy.cluster.messages import EngineStatus


class _Engines(Collector):
    def __init__(self, engines: Sequence[EngineStatus]) -> None:
        self._engines = engines

    def collect(self) -> Iterator[GaugeMetricFamily]:
        running = GaugeMetricFamily("outrider_requests_running", "Requests that hold a slot.", labels=["replica"])
        waiting = GaugeMetricFamily("outrider_requests_waiting", "Requests in the queue.", labels=["replica"])
        pages = GaugeMetricFamily("outrider_kv_pages", "Pages of the KV pool, by state.", labels=["replica", "state"])
        for engine in self._engines:
            stats = engine.scheduler
            running.add_metric([engine.replica], stats.running)
            waiting.add_metric([engine.replica], stats.waiting)
            pages.add_metric([engine.replica, "free"], stats.free_pages)
            pages.add_metric([engine.replica, "cached"], stats.cached_pages)
            pages.add_metric([engine.replica, "active"], stats.active_pages)
        yield from (running, waiting, pages)


def metrics_response(engines: Sequence[EngineStatus]) -> Response:
    return Response(generate_latest(_Engines(engines)), media_type="text/plain; version=0.0.4; charset=utf-8")
