"""The `/metrics` route, in Prometheus's text format.

No series has a peer as a label, so the number of series stays bounded.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from opl.daemon.api_types import PeerReport, Status
from opl.daemon.app.peer_reports import build_peer_reports
from opl.daemon.app.service import NodeService
from opl.daemon.app.status import build_status
from opl.daemon.monitors.metrics import StepKey
from opl.daemon.runtime.text import escape_control_characters
from opl.daemon.storage.metric_records import RecordedRole, StepTotals
from opl.hwprobe.thermal import ThermalState

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# The name and help text of the counter for each field of `StepTotals`.
_STEP_COUNTERS = {
    "count": ("opl_steps", "Completed session steps."),
    "seconds": ("opl_step_seconds", "Time spent in completed session steps."),
    "sent": ("opl_sent_bytes", "Bytes sent in sessions."),
    "received": ("opl_received_bytes", "Bytes received in sessions."),
}


async def build_metrics_response(service: NodeService) -> web.Response:
    node = service.node
    collector = _NodeCollector(
        status=build_status(service),
        peers=build_peer_reports(node),
        session_counts=Counter(session.role for session in node.sessions.open_sessions),
        step_totals=dict(service.recorder.totals),
    )
    body = await asyncio.to_thread(_encode_metrics, collector)
    return web.Response(body=body, headers={"Content-Type": _CONTENT_TYPE})


def _encode_metrics(collector: "_NodeCollector") -> bytes:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(collector)
    return generate_latest(registry)


@dataclass(eq=False)  # the registry needs it to be hashable
class _NodeCollector:
    """A Prometheus collector over a copy of the node's state, so that it can run in a thread."""

    status: Status
    peers: list[PeerReport]
    session_counts: Counter[str]  # by this node's role
    step_totals: Mapping[StepKey, StepTotals]

    def collect(self) -> Iterator[Metric]:
        yield from self._iter_node_gauges()
        yield from self._iter_label_gauges()
        yield from self._iter_step_counters()

    def _iter_node_gauges(self) -> Iterator[Metric]:
        status = self.status
        model = status["model"]
        info = GaugeMetricFamily(
            "opl_node_info", "The node's ID, name and board.", labels=("id", "name", "board")
        )
        identity = (status["id"], status["name"], status["board"])
        info.add_metric([escape_control_characters(text) for text in identity], 1)
        yield info
        for name, help_text, value in (
            ("opl_accepting", "Whether the node accepts invitations.", status["accepting"]),
            ("opl_settled", "Whether nothing is left to learn from peers.", status["settled"]),
            ("opl_notices", "Notices in the node's status.", len(status["notices"])),
            ("opl_peers", "Fleet members in range.", status["peers"]),
            ("opl_duty_ratio", "Fraction of time that the worker may compute.", status["duty"]),
            (
                "opl_temperature_celsius",
                "Temperature of the thermal zone nearest to throttling.",
                status["temperature"],
            ),
            ("opl_model_version", "The served version.", model["version"] if model else None),
            ("opl_model_labels", "Labels that are served.", len(model["labels"]) if model else 0),
        ):
            if value is not None:
                yield GaugeMetricFamily(name, help_text, value)
        yield _build_labelled_gauge(
            "opl_thermal_state",
            "1 for the current thermal state, and 0 for the others.",
            "state",
            {state: state == status["thermal"] for state in get_args(ThermalState)},
        )
        yield _build_labelled_gauge(
            "opl_sessions",
            "Open sessions, by this node's role.",
            "role",
            {role: self.session_counts[role] for role in get_args(RecordedRole)},
        )

    def _iter_label_gauges(self) -> Iterator[Metric]:
        model = self.status["model"]
        holder_counts = Counter(dict.fromkeys(self.status["goal"], 0))
        for peer in self.peers:
            if not peer["blocked"]:
                holder_counts.update(peer["labels"].keys())
        accuracies = model["accuracy"] if model else {}
        for name, help_text, values in (
            (
                "opl_label_accuracy_ratio",
                "Measured or estimated accuracy on this node.",
                accuracies,
            ),
            ("opl_label_samples", "The node's own samples.", self.status["data"]["labels"]),
            ("opl_label_holders", "Peers in range that offer the label.", holder_counts),
        ):
            yield _build_labelled_gauge(name, help_text, "label", values)

    def _iter_step_counters(self) -> Iterator[Metric]:
        for field_name, (name, help_text) in _STEP_COUNTERS.items():
            counter = CounterMetricFamily(name, help_text, labels=("role", "step", "thermal"))
            for step_key, totals in self.step_totals.items():
                counter.add_metric(step_key, getattr(totals, field_name))
            yield counter


def _build_labelled_gauge(
    name: str, help_text: str, label_name: str, values: Mapping[str, float]
) -> Metric:
    """Build a gauge with one series for each key of `values`."""
    gauge = GaugeMetricFamily(name, help_text, labels=(label_name,))
    # Two keys can be equal once escaped, and Prometheus rejects a duplicate series.
    escaped_values = {escape_control_characters(key): value for key, value in values.items()}
    for label_value, value in escaped_values.items():
        gauge.add_metric((label_value,), value)
    return gauge
