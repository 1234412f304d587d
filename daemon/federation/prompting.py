"""The generated app's grid, which polls for replies faster than Flower's and logs their latency."""

import time
from collections.abc import Iterable
from logging import INFO
from typing import cast

from flwr.app import ConfigRecord, Message
from flwr.common import log
from flwr.serverapp import Grid

from opl.daemon.runtime.text import escape_control_characters
from opl.trainers.federation.costs import REPORT_RECORD_KEY
from opl.trainers.federation.polling import (
    GridProxy,
    pull_replies_after_delay,
    send_and_poll_replies,
)

# A strategy checks its timeout and its nodes between two pulls, and then sleeps for a second.
_MAX_PULL_SECONDS = 5.0


def prompt(grid: Grid) -> Grid:
    """Return a proxy of `grid` that returns a round's replies as soon as the last has arrived."""
    return cast(Grid, _PromptGrid(grid))


class _PromptGrid(GridProxy):
    _push_time = 0.0

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        message_ids = list(self.wrapped_grid.push_messages(messages))
        self._push_time = time.monotonic()
        return message_ids

    def pull_messages(self, reply_to_message_ids: Iterable[str]) -> list[Message]:
        pending_ids, replies = set(reply_to_message_ids), []
        deadline = time.monotonic() + _MAX_PULL_SECONDS
        while pending_ids and time.monotonic() < deadline:
            elapsed_seconds = time.monotonic() - self._push_time
            for reply in pull_replies_after_delay(self.wrapped_grid, pending_ids, elapsed_seconds):
                pending_ids.discard(reply.metadata.reply_to_message_id)
                _log_reply(reply, time.monotonic() - self._push_time)
                replies.append(reply)
        return replies

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        replies = []
        for reply, seconds in send_and_poll_replies(self.wrapped_grid, list(messages), timeout):
            _log_reply(reply, seconds)
            replies.append(reply)
        return replies


def _log_reply(reply: Message, round_trip_seconds: float) -> None:
    if not reply.has_content():
        return
    report = reply.content.config_records.get(REPORT_RECORD_KEY, ConfigRecord())
    name = escape_control_characters(report.get("name", f"node {reply.metadata.src_node_id}"))
    log(INFO, "%s: %s answered in %.2f s", reply.metadata.message_type, name, round_trip_seconds)
