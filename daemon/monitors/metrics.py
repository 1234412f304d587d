"""Collects step timings, accuracies and temperatures in memory, and saves them while busy."""

import asyncio
import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from typing import TypeAlias

from opl.daemon.monitors.resources import ResourceMonitor
from opl.daemon.network.peer_registry import PeerRegistry
from opl.daemon.network.sessions import OpenSession, SessionRegistry
from opl.daemon.runtime.text import format_count
from opl.daemon.storage.measurements import ALL_ROWS
from opl.daemon.storage.metric_records import (
    Heat,
    NodeRecords,
    RecordedRole,
    RecordedStep,
    Score,
    StepTotals,
    Timing,
)
from opl.daemon.storage.node_store import ModelVersion, NodeStore
from opl.hwprobe.thermal import ThermalState
from opl.protocol.errors import OplError

StepKey: TypeAlias = tuple[RecordedRole, RecordedStep, ThermalState]

_SAVE_INTERVAL_SECONDS = 30.0  # while work goes on
_SAVE_DELAY_SECONDS = 3.0  # so that sessions that end together are saved together
# Between thermal records: after a significant change, while busy, and while idle.
_CHANGE_INTERVAL_SECONDS = 2.0
_BUSY_INTERVAL_SECONDS = 10.0
_IDLE_INTERVAL_SECONDS = 60.0
_SIGNIFICANT_CELSIUS = 2.0
_SIGNIFICANT_LOAD = 0.2
# A worker that only waits stays below these: a fraction of the cores, and between two readings.
_MIN_BUSY_LOAD = 0.03
_MIN_BUSY_CPU_SECONDS = 0.03
_MAX_UNSAVED_THERMAL_RECORDS = 120  # an idle node drops the older ones
_RECENT_RECORD_COUNT = 1000


@dataclass(frozen=True)
class MetricSources:
    """The node that is being measured. A reload replaces it."""

    node_id: str
    node_name: str
    board_name: str
    resource_monitor: ResourceMonitor
    sessions: SessionRegistry
    peer_registry: PeerRegistry


class MetricsRecorder:
    """Records a node's measurements. Call `attach_sources` before anything else."""

    def __init__(self, store: NodeStore) -> None:
        """Blocks, to read where the stored records end."""
        self.totals: defaultdict[StepKey, StepTotals] = defaultdict(StepTotals)  # of this process
        self._store = store
        recorded_seconds, self._scored_version = store.measurements.get_latest_time_and_version()
        self._time_origin = time.monotonic() - recorded_seconds
        # By peer ID, peer name and step.
        self._unsaved_totals: defaultdict[tuple[str, str, StepKey], StepTotals] = defaultdict(
            StepTotals
        )
        self._unsaved_scores: list[Score] = []
        self._unsaved_thermal: deque[Heat] = deque(maxlen=_MAX_UNSAVED_THERMAL_RECORDS)
        self._last_record: Heat | None = None
        self._last_idle_reading: Heat | None = None  # if all since `_last_record` were idle
        self._last_busy_at = 0.0
        self._counted_connections: dict[str, float] = {}  # `connected_at` by peer ID
        self._save_needed = asyncio.Event()
        self._save_lock = asyncio.Lock()

    @property
    def running_seconds(self) -> float:
        """The node's running time, which continues from the last record across restarts."""
        return time.monotonic() - self._time_origin

    def attach_sources(self, sources: MetricSources) -> None:
        self._sources = sources
        self._thermal_state = sources.resource_monitor.decision.thermal_state
        self._cpu_seconds = sources.resource_monitor.usage.cpu_seconds
        self._start_load_interval(self.running_seconds)
        sources.resource_monitor.on_reading = self._handle_reading
        sources.sessions.on_close = self._collect_session_costs

    def record_served_version(self, version: ModelVersion | None) -> None:
        if version and version.accuracies and version.number != self._scored_version:
            self._scored_version = version.number
            now = self.running_seconds
            self._unsaved_scores += [
                Score(now, version.number, label, accuracy)
                for label, accuracy in version.accuracies.items()
            ]
            self._save_needed.set()

    async def run(self) -> None:
        """Save when work ends, and periodically while it lasts. An idle node writes nothing."""
        while True:
            await self._save_needed.wait()
            for _ in range(round(_SAVE_INTERVAL_SECONDS / _SAVE_DELAY_SECONDS)):
                await asyncio.sleep(_SAVE_DELAY_SECONDS)
                idle_seconds = self.running_seconds - self._last_busy_at
                if not self._sources.sessions.open_sessions and idle_seconds >= _SAVE_DELAY_SECONDS:
                    break
            await self.save_records()

    async def get_records(self, *, recent: bool = False, timings: bool = True) -> NodeRecords:
        """Return the saved and unsaved records, and a current thermal reading."""
        async with self._save_lock:
            saved = await asyncio.to_thread(
                self._store.measurements.read_records,
                _RECENT_RECORD_COUNT if recent else ALL_ROWS,
                include_timings=timings,
            )
            unsaved = self._build_unsaved_records()
        return replace(
            unsaved,
            timings=saved.timings + unsaved.timings if timings else [],
            scores=saved.scores + unsaved.scores,
            heat=[*saved.heat, *unsaved.heat, self._build_thermal_record()],
        )

    async def save_records(self) -> None:
        async with self._save_lock:
            self._add_thermal_record(self._build_thermal_record())
            records = self._build_unsaved_records()
            self._unsaved_totals.clear()
            self._unsaved_scores.clear()
            self._unsaved_thermal.clear()
            self._save_needed.clear()
            with suppress(OplError):  # a full disk must not stop the work that is being measured
                await asyncio.to_thread(
                    self._store.measurements.add_records, records, self._store.quotas.history
                )

    def _handle_reading(self) -> None:
        for session in self._sources.sessions.open_sessions:
            self._collect_session_costs(session)
        record, last_record = self._build_thermal_record(), self._last_record
        cpu_seconds = self._sources.resource_monitor.usage.cpu_seconds
        if cpu_seconds - self._cpu_seconds >= _MIN_BUSY_CPU_SECONDS:
            self._last_busy_at = record.at
            self._save_needed.set()
        self._cpu_seconds = cpu_seconds
        self._thermal_state = record.thermal
        if last_record is None or record.at - last_record.at >= _select_interval(
            last_record, record
        ):
            self._add_thermal_record(record)
        elif record.load == last_record.load == 0:
            # Work that starts later must not be averaged over the idle time before it.
            self._last_idle_reading = record
            self._load_interval_start = record.at

    def _add_thermal_record(self, record: Heat) -> None:
        if record.load and self._last_idle_reading:
            self._unsaved_thermal.append(self._last_idle_reading)
        self._unsaved_thermal.append(record)
        self._last_record = record
        self._last_idle_reading = None
        self._start_load_interval(record.at)

    def _start_load_interval(self, start: float) -> None:
        self._load_interval_start = start
        self._cpu_seconds_at_interval_start = self._cpu_seconds

    def _build_thermal_record(self) -> Heat:
        monitor, now = self._sources.resource_monitor, self.running_seconds
        interval_seconds = max(now - self._load_interval_start, _CHANGE_INTERVAL_SECONDS)
        cpu_seconds = monitor.usage.cpu_seconds - self._cpu_seconds_at_interval_start
        load = round(cpu_seconds / (interval_seconds * monitor.reading.core_count), 2)
        return Heat(
            at=now,
            temperature=monitor.reading.temperature_celsius,
            thermal=monitor.decision.thermal_state,
            duty=monitor.decision.duty_cycle,
            load=min(1.0, max(0.0, load)),
        )

    def _collect_session_costs(self, session: OpenSession) -> None:
        costs, peers = session.take_costs(), self._sources.peer_registry.peers
        peer = peers.get(session.channel.peer_id)
        # A discovery is counted with its first session, so a passing peer causes no write.
        if peer and self._counted_connections.get(peer.id) != peer.connected_at:
            self._counted_connections = {
                peer_id: connected_at
                for peer_id, connected_at in self._counted_connections.items()
                if peer_id in peers
            }
            self._counted_connections[peer.id] = peer.connected_at
            costs["discover"] = StepTotals(1, peer.discovery_seconds)
        # A session can open before the peer's profile, and so its name, has arrived.
        peer_name = peer.profile.name if peer else session.peer_name
        for step, cost in costs.items():
            step_key = session.role, step, self._thermal_state
            self._unsaved_totals[session.channel.peer_id, peer_name, step_key] += cost
            self.totals[step_key] += cost
            self._save_needed.set()

    def _build_unsaved_records(self) -> NodeRecords:
        sources, now = self._sources, self.running_seconds
        cores = format_count(sources.resource_monitor.reading.core_count, "core")
        return NodeRecords(
            id=sources.node_id,
            name=sources.node_name,
            device=f"{sources.board_name}, {cores}",
            timings=[
                Timing(now, peer_id, peer_name, *step_key, *astuple(totals))
                for (peer_id, peer_name, step_key), totals in self._unsaved_totals.items()
            ],
            scores=list(self._unsaved_scores),
            heat=list(self._unsaved_thermal),
        )


def _select_interval(last_record: Heat, record: Heat) -> float:
    """Return the seconds that must separate `record` from `last_record` for it to be kept."""
    temperature_change = (record.temperature or 0) - (last_record.temperature or 0)
    if (
        abs(temperature_change) >= _SIGNIFICANT_CELSIUS
        or abs(record.load - last_record.load) >= _SIGNIFICANT_LOAD
        or record.thermal != last_record.thermal
    ):
        return _CHANGE_INTERVAL_SECONDS
    is_busy = max(record.load, last_record.load) >= _MIN_BUSY_LOAD
    return _BUSY_INTERVAL_SECONDS if is_busy else _IDLE_INTERVAL_SECONDS
