"""The dashboard of each replica's load, memory and faults."""

from collections.abc import Sequence

from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards.panels import Panel, board, graph, number
from dashboards.promql import increase, quantile, rate, ratio, series, total


def cluster() -> Dashboard:
    api_replicas = f"count({series('requests_open')})"
    headline = [
        number("Working engines", "Those that could serve a request now.", "short", total("engine_up")),
        number(
            "Ready standbys",
            "Engines whose next processes are waiting. An engine without one takes longer to restart.",
            "short",
            total("standby_ready"),
        ),
        number("API replicas", "Those that answered the last scrape.", "short", api_replicas),
        number(
            "Restarts",
            "Of an engine's actors, over the time shown. Its replica logs each cause.",
            "short",
            f"round({increase('engine_restarts_total')})",
        ),
        number(
            "Failovers",
            "Choices sent again after losing their engine, over the time shown.",
            "short",
            f"round({increase('failovers_total')})",
        ),
    ]
    balance = [
        graph(
            "Replicas",
            "Each kind scales on its own load. An engine that is restarting does not count.",
            "short",
            {"engines": total("engine_up"), "ready standbys": total("standby_ready"), "API": api_replicas},
        ),
        graph(
            "Requests by engine",
            "Running plus waiting. Conversations return to the engine that holds their prefix, so these may differ.",
            "short",
            {"{{replica}}": f"{series('requests_running')} + {series('requests_waiting')}"},
        ),
        graph("Requests by API replica", "Replies under way.", "short", {"{{replica}}": series("requests_open")}),
    ]
    rollouts = [
        graph(
            "Rollout",
            "1 while a change is being deployed, or after one has failed. `serve status` gives the cause.",
            "short",
            {"in progress": f"max({series('rollout_in_progress')})", "failed": f"max({series('rollout_failed')})"},
        ),
        graph(
            "Usable engines by API replica",
            "Working engines that have the API replica's model. At 0, its requests wait.",
            "short",
            {"{{replica}}": series("usable_engines")},
        ),
    ]
    memory = [
        graph(
            "KV pages",
            "Cached pages hold the prefixes of ended requests, and are given up when needed.",
            "short",
            {"{{state}}": total("kv_pages", "state")},
            stacked=True,
        ),
        graph(
            "KV pool in use",
            "The share that running requests hold. Sliding-window layers have a pool of their own. "
            "When either is at 100%, requests wait or are preempted.",
            "percentunit",
            {"{{replica}}": _active_share("kv_pages"), "{{replica}}, windowed": _active_share("kv_window_pages")},
        ),
        graph(
            "Preemptions and faults",
            "A preempted request goes back to the queue. A failover goes to another engine, or the restarted one.",
            "ops",
            {name.replace("_", " "): rate(f"{name}_total") for name in ("preemptions", "engine_restarts", "failovers")},
        ),
    ]
    device = [
        graph(
            "Round time by engine",
            "The median. One engine above the rest has larger batches, longer drafts or a slower device.",
            "s",
            {"{{replica}}": quantile(0.5, "round_seconds", "replica")},
        ),
        graph(
            "Device idle",
            "The share of time that a shard had no step while requests ran. If it is high, the host is short of CPU.",
            "percentunit",
            {"{{replica}}": rate("device_idle_seconds_total", "replica")},
        ),
    ]
    padding = [
        graph(
            "DP attention: steps",
            "By padding mode, beside those that a group joined with no request. All zero without DP attention.",
            "ops",
            {"{{mode}}": rate("padded_steps_total", "mode"), "joined idle": rate("idle_steps_total")},
        ),
        graph(
            "Pad rows a second",
            "Rows that ran for no request.",
            "short",
            {"{{replica}}": rate("pad_rows_total", "replica")},
        ),
    ]
    admin = [
        graph(
            "Paused engines",
            "After /pause_generation, requests queue until /continue_generation.",
            "short",
            {"paused": total("engine_paused")},
        ),
        graph(
            "Weight loads",
            "Each engine's loads for /update_weights_from_disk. After a failed one, the old weights are read back.",
            "short",
            {"{{result}}": total("weight_loads_total", "result")},
        ),
    ]
    rows: list[Sequence[Panel]] = [headline, balance, rollouts, admin, memory, device, padding]
    return board("cluster", "Replicas, KV memory, devices and faults.", rows)


def _active_share(pages: str) -> str:
    return ratio(total(pages, "replica", 'state="active"'), total(pages, "replica"))
