"""Reads the board's sensors, and applies the guard's decision to the worker and the sessions."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from opl.daemon.network.sessions import SessionRegistry
from opl.daemon.runtime.concurrency import ChangeNotifier, wait_up_to
from opl.daemon.storage.node_store import NodeStore
from opl.daemon.worker.client import WorkerClient
from opl.hwprobe.guard import DailyUsage, GuardDecision, RefusalCause, ResourceGuard, ResourceUsage
from opl.hwprobe.probe import HardwareProbe
from opl.hwprobe.settings import HardwareSettings
from opl.protocol.errors import OplError, UnavailableError, to_session_error
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.state_key import StateKey

DAILY_USAGE_KEY = StateKey("spending", DailyUsage, DailyUsage())

_BUSY_INTERVAL_SECONDS = 0.25  # between readings
_IDLE_INTERVAL_SECONDS = 5.0
# The daily usage is saved only after one of these changes, so that an idle node writes nothing.
_MAX_UNSAVED_CPU_SECONDS = 300.0
_MAX_UNSAVED_BYTES = 1000 * MEBIBYTE
_MAX_UNSAVED_WAIT_SECONDS = 3600.0  # for an exhausted budget to renew


class ResourceMonitor:
    """Holds the latest sensor `reading`, the node's own `usage` and the guard's `decision`."""

    def __init__(
        self,
        settings: HardwareSettings,
        probe: HardwareProbe,
        store: NodeStore,
        worker: WorkerClient,
        sessions: SessionRegistry,
    ) -> None:
        """Blocks, to read the stored daily usage."""
        self.changed = ChangeNotifier()  # fires when the cause of a refusal changes
        self.on_reading: Callable[[], object] = lambda: None
        self._probe = probe
        self._store = store
        self._worker = worker
        self._sessions = sessions
        self._saved_usage = store.get_state(DAILY_USAGE_KEY)
        self._guard = ResourceGuard(settings, self._saved_usage)
        self._busy_cpu_seconds = 0.0  # of the daemon's own process
        self._last_process_time = time.process_time()
        self._recorded_state: tuple[RefusalCause | None, bool] = None, False
        self._wake_event = asyncio.Event()
        worker.on_start = sessions.on_open = self._wake_event.set
        self.decision = self._evaluate_sensors()
        self._enforce_decision()

    @property
    def is_busy(self) -> bool:
        return self._worker.is_running or bool(self._sessions.open_sessions)

    def get_refusal(self) -> UnavailableError | None:
        """Return why no new work may start, if so, by a reading of at most 0.25 s ago."""
        if time.monotonic() - self._evaluated_at > _BUSY_INTERVAL_SECONDS:
            self._update_decision()
        return self._build_refusal()

    def require_accepting(self) -> None:
        """Raise `UnavailableError` if no new work may start."""
        if refusal := self.get_refusal():
            raise refusal

    async def run(self) -> None:
        try:
            while True:
                self._wake_event.clear()
                self._update_decision()
                await self._record_decision()
                if self._has_unsaved_usage():
                    await self._save_usage()
                if self.is_busy:
                    await asyncio.sleep(_BUSY_INTERVAL_SECONDS)
                else:
                    await wait_up_to(self._wake_event.wait(), _IDLE_INTERVAL_SECONDS)
        finally:
            await self._save_usage()

    def _evaluate_sensors(self) -> GuardDecision:
        process_time = time.process_time()
        if self.is_busy:
            self._busy_cpu_seconds += process_time - self._last_process_time
        self._last_process_time = process_time
        worker_usage = self._worker.get_usage()
        self.usage = ResourceUsage(
            worker_usage.resident_bytes,
            worker_usage.cpu_seconds + self._busy_cpu_seconds,
            self._sessions.bytes_moved,
        )
        self.reading = self._probe.read_sensors()
        self._evaluated_at = time.monotonic()
        return self._guard.evaluate_reading(
            self.reading, self.usage, self._evaluated_at, datetime.now()
        )

    def _update_decision(self) -> None:
        previous_state = self._get_guard_state()
        self.decision = self._evaluate_sensors()
        self.on_reading()
        self._enforce_decision()
        if self._get_guard_state() != previous_state:
            self.changed.notify_all()
            self._wake_event.set()

    def _enforce_decision(self) -> None:
        decision = self.decision
        self._worker.set_limits(decision.duty_cycle, decision.memory_budget_bytes)
        self._worker.kill_if_hung()
        refusal = self._build_refusal()
        if refusal and (decision.should_stop or decision.duty_cycle == 0):
            self._sessions.end_all_sessions(to_session_error(refusal))
            if decision.should_stop:
                self._worker.kill_process(refusal)
            else:
                self._worker.fail_learning_jobs(refusal)

    def _build_refusal(self) -> UnavailableError | None:
        decision = self.decision
        if not decision.cause:
            return None
        return UnavailableError(decision.reason, decision.cause, decision.retry_after_seconds)

    def _get_guard_state(self) -> tuple[RefusalCause | None, bool]:
        return self.decision.cause, self.decision.should_stop

    async def _record_decision(self) -> None:
        if self._get_guard_state() != self._recorded_state:
            self._recorded_state = self._get_guard_state()
            detail = self.decision.reason or "the board can work again"
            await asyncio.to_thread(self._store.record_event, "guard", detail)

    def _has_unsaved_usage(self) -> bool:
        current, saved = self._guard.daily_usage, self._saved_usage
        waited_seconds = abs(current.seconds_into_day - saved.seconds_into_day)
        return (
            abs(current.cpu_seconds - saved.cpu_seconds) > _MAX_UNSAVED_CPU_SECONDS
            or abs(current.bytes_moved - saved.bytes_moved) > _MAX_UNSAVED_BYTES
            or (self.decision.cause == "budget" and waited_seconds > _MAX_UNSAVED_WAIT_SECONDS)
        )

    async def _save_usage(self) -> None:
        self._saved_usage = self._guard.daily_usage
        with suppress(OplError):  # a full disk must not stop the guard
            await asyncio.to_thread(self._store.set_state, DAILY_USAGE_KEY, self._saved_usage)
