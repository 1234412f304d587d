"""The `sd_notify` protocol: readiness, watchdog heartbeats and the service's status line."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

from opl.daemon.runtime.text import escape_control_characters

_logger = logging.getLogger("opl")

# The interval between reports doubles, because the status changes most just after the start.
_MIN_INTERVAL_SECONDS = 1.0
_MAX_INTERVAL_SECONDS = 15.0
_HEARTBEATS_PER_WATCHDOG_PERIOD = 4
_MAX_STATUS_LENGTH = 500  # characters; systemd ignores a message of more than 4096 bytes


class SystemdNotifier:
    """Sends notifications if systemd started this process, and otherwise does nothing."""

    def __init__(self) -> None:
        # Both leave the environment, so that no worker can send heartbeats for a hung daemon.
        self._address = os.environ.pop("NOTIFY_SOCKET", "")
        watchdog_seconds = int(os.environ.pop("WATCHDOG_USEC", 0)) / 1e6
        self._max_interval_seconds = _MAX_INTERVAL_SECONDS
        if watchdog_seconds:
            heartbeat_seconds = watchdog_seconds / _HEARTBEATS_PER_WATCHDOG_PERIOD
            self._max_interval_seconds = min(heartbeat_seconds, _MAX_INTERVAL_SECONDS)

    def send_notification(self, *assignments: str) -> None:
        """Send `assignments` such as "READY=1". They are dropped if systemd's queue is full."""
        if not self._address:
            return
        address = f"\0{self._address[1:]}" if self._address.startswith("@") else self._address
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection, suppress(OSError):
            connection.setblocking(False)
            connection.sendto("\n".join(assignments).encode(), address)

    async def report_status_forever(
        self, get_activity_and_notices: Callable[[], tuple[str, Sequence[str]]]
    ) -> None:
        """Send heartbeats from the event loop, so that they stop when the loop is blocked."""
        interval_seconds = _MIN_INTERVAL_SECONDS
        logged_notices: Sequence[str] = ()
        while self._address:
            activity, notices = get_activity_and_notices()
            # An unattended service is seldom asked for its status, so notices are logged too.
            for notice in notices:
                if notice not in logged_notices:
                    _logger.warning("%s", notice)
            logged_notices = notices
            status_line = escape_control_characters("; ".join([activity, *notices[:1]]))
            self.send_notification(
                "READY=1", "WATCHDOG=1", f"STATUS={status_line[:_MAX_STATUS_LENGTH]}"
            )
            await asyncio.sleep(min(interval_seconds, self._max_interval_seconds))
            interval_seconds = min(2 * interval_seconds, _MAX_INTERVAL_SECONDS)
