"""What the output roles share: retries with backoff, and the report of a receiver that is away."""

import asyncio

from opl.daemon.role import Role, RoleStatus
from opl.daemon.runtime.backoff import Backoff, retry_with_backoff
from opl.daemon.runtime.text import escape_control_characters
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.errors import UnavailableError

_INITIAL_RETRY_SECONDS = 1.0


class OutputRole(Role):
    """Runs `deliver_events` again whenever it raises `UnavailableError`."""

    def __init__(self, store: NodeStore, max_retry_seconds: float) -> None:
        self.failure_message = ""  # until the receiver responds again
        self._store = store
        self._backoff = Backoff(_INITIAL_RETRY_SECONDS, max_retry_seconds)

    async def deliver_events(self) -> None:
        """Send events until cancelled, and call `record_success` when the receiver responds."""
        raise NotImplementedError

    async def run(self) -> None:
        await retry_with_backoff(self.deliver_events, self._backoff, self._report_failure)

    def get_status(self) -> RoleStatus:
        return RoleStatus(notice=self.failure_message)

    def record_success(self) -> None:
        self.failure_message = ""
        self._backoff.reset()

    async def record_problem(self, message: str) -> None:
        await asyncio.to_thread(self._store.record_event, "problem", message)

    async def _report_failure(self, error: Exception) -> None:
        if not isinstance(error, UnavailableError):
            raise error
        is_new_outage = not self.failure_message
        self.failure_message = escape_control_characters(f"events are queued: {error}")
        if is_new_outage:
            await self.record_problem(self.failure_message)
