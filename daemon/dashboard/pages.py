"""The dashboard's HTML pages. State is copied on the event loop, and rendered in a thread."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from aiohttp import web

from opl.daemon.api_types import Event, PeerReport, SessionReport, Status
from opl.daemon.app.peer_reports import build_peer_reports
from opl.daemon.app.service import NodeService
from opl.daemon.app.status import build_status
from opl.daemon.dashboard.label_matrix import LOCAL_NODE_NAME, build_label_matrix
from opl.daemon.report import aggregation
from opl.daemon.report.charts import build_accuracy_chart, build_thermal_chart
from opl.daemon.report.formatters import describe_node_state
from opl.daemon.report.html_report import render_report
from opl.daemon.report.page_renderer import PageRenderer
from opl.daemon.runtime.accuracy_text import describe_basis, format_interval
from opl.daemon.storage.metric_records import NodeRecords
from opl.trainers.strategies.interface import LOCAL_HOLDER_ID

_THERMAL_CHART_SECONDS = 1800
_MAX_EVENTS = 6
_MAX_CONTRIBUTIONS = 100

_renderer = PageRenderer(Path(__file__).with_name("templates"))


@dataclass(frozen=True)
class OverviewSnapshot:
    """The state that the overview page shows."""

    status: Status
    peers: list[PeerReport]
    sessions: list[SessionReport]
    records: NodeRecords  # its last thermal record is the current reading
    is_goal_label: Callable[[str], bool]
    throttle_celsius: float | None
    summary_counts: Mapping[str, Mapping[str, int]]  # samples by holder ID, then by label
    history: Sequence[Event]  # oldest first


async def build_report_response(service: NodeService) -> web.Response:
    """Respond with the page that `opl-cli report` writes for this node."""
    records = await service.recorder.get_records()
    page = await asyncio.to_thread(render_report, [records])
    return web.Response(text=page, content_type="text/html")


async def build_overview_response(service: NodeService) -> web.Response:
    snapshot = await _take_snapshot(service)
    page = await asyncio.to_thread(render_overview, snapshot)
    return web.Response(text=page, content_type="text/html")


async def _take_snapshot(service: NodeService) -> OverviewSnapshot:
    summary_counts = {}
    if version := service.served_model.version:
        sources = await asyncio.to_thread(service.store.get_summary_sources, version.stored.trunk)
        summary_counts = {holder_id: source.labels for holder_id, source in sources.items()}
    history = await asyncio.to_thread(service.store.get_history, _MAX_EVENTS)
    records = await service.recorder.get_records(recent=True)
    node = service.node  # read after the last await, during which a reload may replace it
    return OverviewSnapshot(
        status=build_status(service),
        peers=build_peer_reports(node),
        sessions=node.sessions.build_reports(),
        records=records,
        is_goal_label=node.settings.learning.is_goal_label,
        throttle_celsius=node.resource_monitor.reading.throttle_celsius,
        summary_counts=summary_counts,
        history=history,
    )


def render_overview(snapshot: OverviewSnapshot) -> str:
    status = snapshot.status
    records = snapshot.records
    running_time = records.heat[-1].at
    served_accuracies = status["model"]["accuracy"] if status["model"] else {}
    goal_accuracies = {
        label: accuracy
        for label, accuracy in served_accuracies.items()
        if snapshot.is_goal_label(label)
    }
    scores = [score for score in records.scores if score.label in goal_accuracies]
    thermal_records = [
        record for record in records.heat if record.at >= running_time - _THERMAL_CHART_SECONDS
    ]
    members = [peer for peer in snapshot.peers if peer["member"]]
    contributions = _compute_goal_contributions(snapshot, members)
    return _renderer.render_page(
        "overview.html",
        script_name="refresh.js",
        status=status,
        state=describe_node_state(status, snapshot.sessions),
        accuracy=fmean(goal_accuracies.values()) if goal_accuracies else None,
        accuracy_chart=build_accuracy_chart(
            aggregation.group_accuracy_by_label(scores),
            aggregation.compute_mean_accuracy(scores),
            running_time,
        ),
        describe_basis=describe_basis,
        format_interval=format_interval,
        score_age_seconds=running_time - scores[-1].at if scores else None,
        thermal_chart=build_thermal_chart(
            thermal_records, is_live=True, throttle_celsius=snapshot.throttle_celsius
        ),
        matrix=build_label_matrix(status, members, snapshot.is_goal_label),
        non_member_count=len(snapshot.peers) - len(members),
        sessions=snapshot.sessions,
        totals=aggregation.sum_timings(records.timings),
        contributions=contributions[:_MAX_CONTRIBUTIONS],
        omitted_contribution_count=max(0, len(contributions) - _MAX_CONTRIBUTIONS),
        total_sample_count=sum(contribution.total_sample_count for contribution in contributions),
        history=snapshot.history,
        wall_time=time.time(),
    )


def _compute_goal_contributions(
    snapshot: OverviewSnapshot, members: Sequence[PeerReport]
) -> list[aggregation.PeerContribution]:
    """Return each holder's contribution, counting only the samples of the goal's labels."""
    holder_names = {LOCAL_HOLDER_ID: LOCAL_NODE_NAME}
    holder_names |= {peer["id"]: peer["name"] for peer in members}
    goal_counts = {
        holder_id: {
            label: count for label, count in sample_counts.items() if snapshot.is_goal_label(label)
        }
        for holder_id, sample_counts in snapshot.summary_counts.items()
    }
    return aggregation.compute_contributions(snapshot.records.timings, goal_counts, holder_names)
