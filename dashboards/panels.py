"""The frame and the kinds of panel that the dashboards share. A unit is one of Grafana's ids."""

from collections.abc import Mapping, Sequence
from itertools import count
from string import ascii_uppercase
from typing import TypeVar

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models

Panel = stat.Panel | timeseries.Panel | bargauge.Panel
P = TypeVar("P", stat.Panel, timeseries.Panel, bargauge.Panel)

_SOURCE = kinds.DataSourceRef(type_val="prometheus", uid="${datasource}")
_GRID_COLUMNS = 24
_TAG = "outrider"


def board(name: str, description: str, rows: Sequence[Sequence[Panel]]) -> models.Dashboard:
    """The panels of a row share its width."""
    deployment = (
        dashboard.QueryVariable("deployment")
        .label("Deployment")
        .datasource(_SOURCE)
        .query("label_values(outrider_requests_open, instance)")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    )
    siblings = dashboard.DashboardLink("Outrider").type(models.DashboardLinkType.DASHBOARDS).tags([_TAG])
    builder = (
        dashboard.Dashboard(f"Outrider {name}")
        .uid(f"outrider-{name}")
        .description(description)
        .tags([_TAG])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(siblings.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(deployment)
    )
    ids = count(1)
    for row in rows:
        for panel in row:
            builder.with_panel(panel.id(next(ids)).span(_GRID_COLUMNS // len(row)))
    return builder.build()


def number(title: str, description: str, unit: str, query: str) -> stat.Panel:
    panel = _panel(stat.Panel(), title, description, unit, {title: query}, instant=True)
    return panel.height(4).reduce_options(_latest()).color_mode(kinds.BigValueColorMode.NONE)


def graph(
    title: str, description: str, unit: str, queries: Mapping[str, str], stacked: bool = False
) -> timeseries.Panel:
    """`queries` maps each legend to its query."""
    panel = _panel(timeseries.Panel(), title, description, unit, queries, instant=False).height(8).min(0)
    panel.legend(common.VizLegendOptions().show_legend(True))
    panel.tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI).sort(kinds.SortOrder.DESCENDING))
    if stacked:
        panel.stacking(common.StackingConfig().mode(kinds.StackingMode.NORMAL)).fill_opacity(40)
    return panel


def shares(title: str, description: str, legend: str, query: str) -> bargauge.Panel:
    """A bar from 0 to 100% for each series."""
    panel = _panel(bargauge.Panel(), title, description, "percentunit", {legend: query}, instant=True)
    panel.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("green"))
    return panel.height(8).min(0).max(1).reduce_options(_latest()).orientation(kinds.VizOrientation.VERTICAL)


def _panel(panel: P, title: str, description: str, unit: str, queries: Mapping[str, str], instant: bool) -> P:
    for name, (legend, query) in zip(ascii_uppercase, queries.items(), strict=False):
        target = prometheus.Dataquery().ref_id(name).datasource(_SOURCE).expr(query).legend_format(legend)
        panel.with_target(target.instant() if instant else target.range())
    return panel.title(title).description(description).unit(unit).datasource(_SOURCE)


def _latest() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])
