"""What clients see."""

from collections.abc import Sequence

from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards.panels import Panel, board, graph, number
from dashboards.promql import quantile, quantiles, rate, share, total


def serving() -> Dashboard:
    headline = [
        number("Requests", "Replies that end each second.", "reqps", rate("request_seconds_count")),
        number("Output tokens a second", "Over all replies.", "short", rate("output_tokens_total")),
        number("First token, p95", "From a request's arrival.", "s", quantile(0.95, "first_token_seconds")),
        number("Open requests", "Replies under way, queued ones included.", "short", total("requests_open")),
    ]
    latency = [
        graph(
            "First token",
            "From a request's arrival to its first token, which covers the queue and the prefill.",
            "s",
            quantiles("first_token_seconds"),
        ),
        graph(
            "Inter-token",
            "The wait for a round, divided among the tokens that it brought.",
            "s",
            quantiles("inter_token_seconds"),
        ),
        graph("Whole request", "From a request's arrival to the end of its reply.", "s", quantiles("request_seconds")),
    ]
    load = [
        graph(
            "Running and waiting",
            "Requests in the engines. A queue that lasts calls for more engines.",
            "short",
            {"running": total("requests_running"), "waiting": total("requests_waiting")},
            stacked=True,
        ),
        graph("Queue time", "From reaching an engine to a first step.", "s", quantiles("queue_seconds")),
        graph(
            "Tokens a second",
            "Prompt tokens include those found in the prefix cache.",
            "short",
            {"prompt": rate("prompt_tokens_total"), "output": rate("output_tokens_total")},
        ),
    ]
    outcomes = [
        graph(
            "Finish reasons",
            "Choices that end each second. Abort means that the client left or cancelled.",
            "reqps",
            {"{{reason}}": rate("finished_total", "reason")},
            stacked=True,
        ),
        graph(
            "HTTP responses",
            "Without probes and scrapes. A stream that fails midway counts as 200 here, and shows in the reasons.",
            "reqps",
            {"{{status}} {{route}}": rate("http_responses_total", "route, status", 'route!~"/health|/metrics"')},
            stacked=True,
        ),
        graph(
            "Prefix cache hits",
            "The share of prompt tokens that needed no prefill.",
            "percentunit",
            {"hits": share(rate("cached_tokens_total"), rate("prompt_tokens_total"))},
        ),
    ]
    slow_clients = [
        graph(
            "Uploads and idle connections",
            "Request bodies that are still arriving, and connections that run no request.",
            "short",
            {"uploads": total("uploads_open"), "idle connections": total("connections_idle")},
        ),
        graph(
            "Upload memory",
            "Bodies that are arriving or being parsed. Each API replica allows 256 MiB.",
            "bytes",
            {"{{replica}}": total("upload_bytes", "replica")},
        ),
        graph(
            "Dropped clients",
            "Uploads and connections that passed a limit.",
            "ops",
            {
                "upload: {{reason}}": rate("uploads_dropped_total", "reason"),
                "connection: {{reason}}": rate("connections_dropped_total", "reason"),
            },
        ),
    ]
    grammars = [
        graph(
            "Grammars",
            "Schemas, regexes and tool grammars that the API replicas compiled, had cached, or refused.",
            "ops",
            {"{{outcome}}": rate("grammars_total", "outcome")},
            stacked=True,
        ),
    ]
    rows: list[Sequence[Panel]] = [headline, latency, load, outcomes, slow_clients, grammars]
    return board("serving", "Load, latency and errors, as clients see them.", rows)
