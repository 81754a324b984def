"""Queries about the deployment that a dashboard has selected. Metrics are named without `outrider_`."""


def series(metric: str, where: str = "") -> str:
    return f'outrider_{metric}{{instance="$deployment"{where and ", " + where}}}'


def total(metric: str, by: str = "", where: str = "") -> str:
    return _sum(series(metric, where), by)


def rate(counter: str, by: str = "", where: str = "") -> str:
    """Summed after the rate is taken, so a replica that goes is not read as a reset."""
    return _sum(f"rate({series(counter, where)}[$__rate_interval])", by)


def increase(counter: str, by: str = "") -> str:
    """Over all the time that the dashboard shows."""
    return _sum(f"increase({series(counter)}[$__range])", by)


def ratio(part: str, whole: str) -> str:
    """Gives no value where the whole is zero, so that the graph has a gap."""
    return f"{part} / ({whole} > 0)"


def share(part: str, whole: str) -> str:
    """Prometheus extrapolates each young counter on its own, so a part's rate can come out above its whole's."""
    return f"clamp_max({ratio(part, whole)}, 1)"


def quantile(level: float, histogram: str, by: str = "") -> str:
    buckets = rate(f"{histogram}_bucket", f"le, {by}" if by else "le")
    return f"histogram_quantile({level}, {buckets})"


def quantiles(histogram: str) -> dict[str, str]:
    return {f"p{percent}": quantile(percent / 100, histogram) for percent in (50, 95, 99)}


def _sum(query: str, by: str) -> str:
    return f"sum by ({by}) ({query})" if by else f"sum({query})"
