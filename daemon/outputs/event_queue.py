"""The events that one receiver has yet to get, and the JSON document in which each is sent."""

import asyncio
import json
import time
from base64 import b64encode
from dataclasses import dataclass
from typing import Literal, TypeAlias

from opl.daemon.api_types import EventChange, SourceEvent
from opl.daemon.monitors.capture_hub import CaptureHub
from opl.daemon.runtime.text import format_count
from opl.daemon.storage.node_store import NodeStore
from opl.trainers.core.state_key import StateKey

OutputName: TypeAlias = Literal["mqtt", "webhook"]


def get_generation_key(output_name: OutputName) -> StateKey[int]:
    """Return the key of the number of times that the output has been switched on.

    Each generation has its own cursors, so events from while the output was off are not sent.
    """
    return StateKey(f"{output_name} generation", int, 0)


class EventQueue:
    """A durable cursor into the event store, whose quota bounds the queue."""

    def __init__(
        self, hub: CaptureHub, store: NodeStore, output_name: OutputName, receiver_name: str
    ) -> None:
        """Blocks. A new cursor starts after the newest event."""
        self._hub = hub
        self._store = store
        self._receiver_name = receiver_name
        self._cursor_name = f"{receiver_name} {store.get_state(get_generation_key(output_name))}"
        self._has_reported_gap = False
        if hub.events.get_cursor(self._cursor_name) is None:
            hub.events.set_cursor(self._cursor_name, hub.events.get_last_sequence())

    async def peek_change(self) -> EventChange:
        """Wait for the oldest change that has not been acknowledged, and return it."""
        while True:
            events_changed = self._hub.events_changed.get_next_event()
            if change := await asyncio.to_thread(self._read_next_change):
                return change
            await events_changed.wait()

    async def is_empty(self) -> bool:
        return await asyncio.to_thread(self._read_next_change) is None

    async def acknowledge_change(self, change: EventChange) -> None:
        await asyncio.to_thread(self._hub.events.set_cursor, self._cursor_name, change["sequence"])

    async def read_snapshot(self, change: EventChange) -> bytes | None:
        """Return the snapshot that goes with `change`. Only a start has one."""
        if change["phase"] != "start":
            return None
        return await asyncio.to_thread(self._hub.events.read_snapshot, change["event"]["id"])

    def _read_next_change(self) -> EventChange | None:
        # The cursor is read each time, because it vanishes with a damaged store's events.
        cursor = self._hub.events.get_cursor(self._cursor_name) or 0
        changes = self._hub.events.read_changes(cursor, limit=1)
        if not changes:
            self._has_reported_gap = False
            return None
        dropped_count = changes[0]["sequence"] - cursor - 1
        if dropped_count and not self._has_reported_gap:
            self._has_reported_gap = True
            self._store.record_event(
                "problem",
                f"{self._receiver_name} missed {format_count(dropped_count, 'message')}, "
                "because more events than events.history were queued",
            )
        return changes[0]


@dataclass(frozen=True)
class EventEncoder:
    """Writes the documents of one node."""

    node_id: str
    node_name: str

    def encode_change(self, change: EventChange, snapshot: bytes | None = None) -> bytes:
        return self.encode_event(change["event"], snapshot, phase=change["phase"])

    def encode_test_event(self) -> bytes:
        event = SourceEvent(
            id=0,
            source="test",
            label="test",
            start=time.time(),
            end=None,
            score=1.0,
            unknown=False,
            anomaly=0.0,
            box=None,
            boxes=[],
            snapshot=None,
        )
        return self.encode_event(event, None, phase="test")

    def encode_event(self, event: SourceEvent, snapshot: bytes | None, **fields: str) -> bytes:
        document = {"node": self.node_name, "node_id": self.node_id, **fields, **event}
        document["snapshot"] = event["snapshot"] if snapshot else None
        if snapshot:
            document["snapshot_base64"] = b64encode(snapshot).decode()
        return json.dumps(document).encode()
