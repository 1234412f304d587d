"""The report as one HTML page, for one node or a whole fleet."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from opl.daemon.report import aggregation
from opl.daemon.report.aggregation import TimeSeriesPoint, TimingRow
from opl.daemon.report.charts import (
    AccuracyChart,
    ThermalChart,
    build_accuracy_chart,
    build_thermal_chart,
)
from opl.daemon.report.page_renderer import PageRenderer
from opl.daemon.storage.metric_records import NodeRecords, StepTotals

# What exceeds these limits is only in the CSV files.
_MAX_LISTED_NODES = 100
_MAX_DETAILED_NODES = 12
_MAX_PEER_ROWS = 50  # for each node

_ID_PREFIX_LENGTH = 8

_renderer = PageRenderer()


@dataclass(frozen=True)
class _NodeTableRow:
    node: NodeRecords
    accuracy_series: list[TimeSeriesPoint]
    totals: StepTotals

    @property
    def peer_count(self) -> int:
        return len({timing.peer for timing in self.node.timings})

    @property
    def max_temperature_celsius(self) -> float | None:
        temperatures = (record.temperature for record in self.node.heat)
        return max((celsius for celsius in temperatures if celsius is not None), default=None)


@dataclass(frozen=True)
class _NodeSection:
    node: NodeRecords
    accuracy_chart: AccuracyChart | None
    thermal_chart: ThermalChart | None
    peer_rows: list[TimingRow]
    omitted_row_count: int


def render_report(nodes: Sequence[NodeRecords], title: str = "", note: str = "") -> str:
    """Render the report on `nodes`, with `note` under the title.

    `title` defaults to the name of a single node, or else to the number of nodes.
    """
    if not title:
        title = nodes[0].name if len(nodes) == 1 else f"{len(nodes):,} nodes"
    node_rows = [_build_node_row(node) for node in nodes]
    scored_rows = [row for row in node_rows if row.accuracy_series]
    node_series = [row.accuracy_series for row in scored_rows]
    node_names = _disambiguate_names([row.node for row in scored_rows])
    mean_series = aggregation.compute_fleet_accuracy(node_series)
    series_by_name = dict(zip(node_names, node_series, strict=True))
    return _renderer.render_page(
        "report.html",
        title=title,
        note=note,
        node_count=len(nodes),
        accuracy=mean_series[-1][1] if mean_series else None,
        totals=sum((row.totals for row in node_rows), StepTotals()),
        device_rows=aggregation.aggregate_by_device(nodes),
        fleet_chart=build_accuracy_chart(series_by_name, mean_series),
        node_rows=node_rows[:_MAX_LISTED_NODES],
        node_sections=[_build_node_section(node) for node in nodes[:_MAX_DETAILED_NODES]],
        select_step_columns=aggregation.select_step_columns,
    )


def _disambiguate_names(nodes: Sequence[NodeRecords]) -> list[str]:
    """Append an ID prefix to duplicate names. Boards flashed from one image share a host name."""
    name_counts = Counter(node.name for node in nodes)
    return [
        node.name if name_counts[node.name] == 1 else f"{node.name} ({node.id[:_ID_PREFIX_LENGTH]})"
        for node in nodes
    ]


def _build_node_row(node: NodeRecords) -> _NodeTableRow:
    return _NodeTableRow(
        node=node,
        accuracy_series=aggregation.compute_mean_accuracy(node.scores),
        totals=aggregation.sum_timings(node.timings),
    )


def _build_node_section(node: NodeRecords) -> _NodeSection:
    peer_rows: list[TimingRow] = []
    for role in ("learner", "neighbour"):
        rows_by_peer = aggregation.aggregate_by_peer(node.timings, role)
        peer_rows += sorted(rows_by_peer.values(), key=lambda row: row.name)
    return _NodeSection(
        node=node,
        accuracy_chart=build_accuracy_chart(
            aggregation.group_accuracy_by_label(node.scores),
            aggregation.compute_mean_accuracy(node.scores),
        ),
        thermal_chart=build_thermal_chart(aggregation.trim_idle_readings(node.heat)),
        peer_rows=peer_rows[:_MAX_PEER_ROWS],
        omitted_row_count=max(0, len(peer_rows) - _MAX_PEER_ROWS),
    )
