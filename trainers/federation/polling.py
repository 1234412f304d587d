"""Polling a Flower grid for replies, more often than Flower's own loops do, and timing them."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, cast

from flwr.app import Error, Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

_SendAndReceive: TypeAlias = Callable[[list[Message]], Iterable[Message]]

_MIN_POLL_INTERVAL_SECONDS = 0.2
_MAX_POLL_INTERVAL_SECONDS = 3.0
_POLL_INTERVAL_FRACTION = 0.02  # of the elapsed time
_NODE_CHECK_INTERVAL_SECONDS = 3.0


class GridProxy:
    """Passes on to `wrapped_grid` whatever a subclass does not define."""

    def __init__(self, grid: Grid) -> None:
        self.wrapped_grid = grid

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped_grid, name)


def send_and_poll_replies(
    grid: Grid, messages: list[Message], timeout_seconds: float | None
) -> Iterator[tuple[Message, float]]:
    """Send `messages`, and yield each reply with its round-trip seconds until the timeout.

    A node that has gone offline gets an error reply, as in Flower's strategies.
    """
    while isinstance(grid, GridProxy):  # a proxy's `pull_messages` may wait
        grid = grid.wrapped_grid
    sent_ids = set(grid.push_messages(messages))
    pending = {m.metadata.message_id: m for m in messages if m.metadata.message_id in sent_ids}
    start_time = time.monotonic()
    elapsed_seconds = node_check_seconds = 0.0
    while pending and (timeout_seconds is None or elapsed_seconds < timeout_seconds):
        replies = pull_replies_after_delay(grid, pending, elapsed_seconds)
        elapsed_seconds = time.monotonic() - start_time
        if not replies and elapsed_seconds >= node_check_seconds + _NODE_CHECK_INTERVAL_SECONDS:
            node_check_seconds = elapsed_seconds
            online_ids = set(grid.get_node_ids())
            error = Error(ErrorCode.NODE_UNAVAILABLE, "the node is offline")
            replies = [
                Message(error, reply_to=message)
                for message in pending.values()
                if message.metadata.dst_node_id not in online_ids
            ]
        for reply in replies:
            pending.pop(reply.metadata.reply_to_message_id, None)
            yield reply, elapsed_seconds


def pull_replies_after_delay(
    grid: Grid, message_ids: Iterable[str], elapsed_seconds: float
) -> list[Message]:
    """Sleep for a time that grows with `elapsed_seconds`, and return the replies that are there."""
    interval_seconds = max(_MIN_POLL_INTERVAL_SECONDS, _POLL_INTERVAL_FRACTION * elapsed_seconds)
    time.sleep(min(interval_seconds, _MAX_POLL_INTERVAL_SECONDS))
    replies = list(grid.pull_messages(list(message_ids)))
    for reply in replies:
        if reply.has_error():
            _escape_error_reason(reply)
    return replies


def _escape_error_reason(reply: Message) -> None:
    """Escape control characters, because strategies log the reason verbatim."""
    reason = reply.error.reason or ""
    if not reason.isprintable():
        reply.error = Error(reply.error.code, repr(reason))


def override_exchange(grid: Grid, send_and_receive: _SendAndReceive) -> Grid:
    """Return a proxy of `grid` on which a strategy calls `send_and_receive` for each round."""
    return cast(Grid, _ExchangeGrid(grid, send_and_receive))


class _ExchangeGrid(GridProxy):
    """Runs the whole exchange in `push_messages`. A message with no reply counts as not sent."""

    def __init__(self, grid: Grid, send_and_receive: _SendAndReceive) -> None:
        super().__init__(grid)
        self._send_and_receive = send_and_receive
        self._replies: list[Message] = []

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        self._replies = list(self._send_and_receive(list(messages)))
        return [reply.metadata.reply_to_message_id for reply in self._replies]

    def pull_messages(self, reply_to_message_ids: Iterable[str]) -> list[Message]:
        replies, self._replies = self._replies, []
        return replies
