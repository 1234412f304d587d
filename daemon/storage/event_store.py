"""The events of a node's sources and their snapshots, in a SQLite file of bounded size."""

import json
import logging
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from opl.daemon.api_types import EventChange, SourceEvent
from opl.daemon.config.sources import EventSettings
from opl.protocol.errors import StorageError
from opl.protocol.limits import MEBIBYTE

_logger = logging.getLogger(__name__)

_ResultT = TypeVar("_ResultT")

_SNAPSHOT_OVERHEAD_BYTES = 4096  # for its last, partly filled page
# The log is appended to, which an SD card does best, and is folded into the file at 1 MiB.
_SCHEMA = """
    PRAGMA auto_vacuum = FULL;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA wal_autocheckpoint = 256;
    PRAGMA journal_size_limit = 1048576;
    PRAGMA cache_size = -128;
    CREATE TABLE IF NOT EXISTS events (
        start_sequence INTEGER PRIMARY KEY,
        end_sequence INTEGER UNIQUE,
        event TEXT NOT NULL
    );
    CREATE TABLE IF NOT EXISTS snapshots (
        id INTEGER PRIMARY KEY,
        total_bytes INTEGER NOT NULL,  -- of this and all earlier snapshots, deleted ones too
        content BLOB NOT NULL
    );
    CREATE TABLE IF NOT EXISTS cursors (name TEXT PRIMARY KEY, sequence INTEGER NOT NULL);
"""
_LAST_SEQUENCE_QUERY = """
    SELECT max(
        (SELECT coalesce(max(start_sequence), 0) FROM events),
        (SELECT coalesce(max(end_sequence), 0) FROM events)
    )
"""
_EVENT_COLUMNS = "event, EXISTS (SELECT 1 FROM snapshots WHERE id = start_sequence)"


class EventStore:
    """Each start and each end of an event takes the next sequence number. That of the start is
    the event's `id`. All methods block, and any thread may call them.

    The file is created on first use. A damaged one is renamed to `*.damaged` and replaced.
    """

    def __init__(self, path: Path) -> None:
        self.quotas = EventSettings()
        self._path = path
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    def add_event(self, event: SourceEvent, snapshot: bytes = b"") -> EventChange:
        """Store the start of `event`, whose `id` is assigned here, and enforce the quotas."""

        def insert_event(connection: sqlite3.Connection) -> EventChange:
            sequence = _get_last_sequence(connection) + 1
            has_snapshot = 0 < len(snapshot) < self.quotas.snapshots_mb * MEBIBYTE
            stored_event = event.copy()
            stored_event["id"], stored_event["end"] = sequence, None
            stored_event["snapshot"] = event["snapshot"] if has_snapshot else None
            connection.execute(
                "INSERT INTO events VALUES (?, NULL, ?)", (sequence, json.dumps(stored_event))
            )
            if has_snapshot:
                total_bytes = _get_total_bytes(connection) + len(snapshot)
                connection.execute(
                    "INSERT INTO snapshots VALUES (?, ?, ?)",
                    (sequence, total_bytes + _SNAPSHOT_OVERHEAD_BYTES, snapshot),
                )
            self._enforce_quotas(connection)
            return EventChange(sequence=sequence, phase="start", event=stored_event)

        return self._run_transaction(insert_event)

    def end_event(self, event: SourceEvent) -> EventChange | None:
        """Store the final form of `event`. Return None if it is not open."""

        def update_event(connection: sqlite3.Connection) -> EventChange | None:
            sequence = _get_last_sequence(connection) + 1
            cursor = connection.execute(
                "UPDATE events SET end_sequence = ?, event = ? "
                "WHERE start_sequence = ? AND end_sequence IS NULL",
                (sequence, json.dumps(event), event["id"]),
            )
            change = EventChange(sequence=sequence, phase="end", event=event)
            return change if cursor.rowcount else None

        return self._run_transaction(update_event)

    def get_last_sequence(self) -> int:
        return int(self._execute_query(_LAST_SEQUENCE_QUERY)[0][0])

    def read_changes(self, after_sequence: int, limit: int = 100) -> list[EventChange]:
        """Return the first `limit` starts and ends after `after_sequence` that are still kept."""
        rows = self._execute_query(
            f"SELECT start_sequence, {_EVENT_COLUMNS} FROM events WHERE start_sequence > :after "
            f"UNION ALL SELECT end_sequence, {_EVENT_COLUMNS} FROM events "
            "WHERE end_sequence > :after ORDER BY 1 LIMIT :limit",
            {"after": after_sequence, "limit": limit},
        )
        changes = []
        for sequence, *columns in rows:
            event = _parse_event(*columns)
            if is_start := sequence == event["id"]:
                event["end"] = None
            changes.append(
                EventChange(sequence=sequence, phase="start" if is_start else "end", event=event)
            )
        return changes

    def list_events(
        self, limit: int = 100, source: str = "", label: str = "", since: float = 0.0
    ) -> list[SourceEvent]:
        """Return the newest matching events first. One that lasted until `since` matches."""
        rows = self._execute_query(
            f"SELECT {_EVENT_COLUMNS} FROM events "
            "WHERE :source IN ('', json_extract(event, '$.source')) "
            "AND :label IN ('', json_extract(event, '$.label')) "
            "AND coalesce(json_extract(event, '$.end'), :since) >= :since "
            "ORDER BY start_sequence DESC LIMIT :limit",
            {"source": source, "label": label, "since": since, "limit": limit},
        )
        return [_parse_event(*row) for row in rows]

    def list_open_events(self) -> list[SourceEvent]:
        query = f"SELECT {_EVENT_COLUMNS} FROM events WHERE end_sequence IS NULL"
        return [_parse_event(*row) for row in self._execute_query(query)]

    def read_snapshot(self, event_id: int) -> bytes | None:
        rows = self._execute_query("SELECT content FROM snapshots WHERE id = ?", (event_id,))
        return rows[0][0] if rows else None

    def get_cursor(self, name: str) -> int | None:
        """Return the sequence number that the reader called `name` stored."""
        rows = self._execute_query("SELECT sequence FROM cursors WHERE name = ?", (name,))
        return rows[0][0] if rows else None

    def set_cursor(self, name: str, sequence: int) -> None:
        self._execute_query("INSERT OR REPLACE INTO cursors VALUES (?, ?)", (name, sequence))

    def close(self) -> None:
        """Close the file. A later call opens it again."""
        with self._lock:
            self._close_connection()

    def _enforce_quotas(self, connection: sqlite3.Connection) -> None:
        connection.execute(
            "DELETE FROM events WHERE +end_sequence IS NOT NULL AND start_sequence <= "
            "(SELECT start_sequence FROM events ORDER BY start_sequence DESC LIMIT 1 OFFSET ?)",
            (self.quotas.history,),
        )
        # Scanning from the oldest, this stops at the first snapshot that may stay.
        connection.execute(
            "DELETE FROM snapshots WHERE id < coalesce((SELECT id FROM snapshots "
            "WHERE total_bytes - length(content) - ? >= ? "
            "AND id IN (SELECT start_sequence FROM events) ORDER BY id LIMIT 1), 1e18)",
            (
                _SNAPSHOT_OVERHEAD_BYTES,
                _get_total_bytes(connection) - self.quotas.snapshots_mb * MEBIBYTE,
            ),
        )

    def _execute_query(self, query: str, parameters: Any = ()) -> list[Any]:
        return self._run_transaction(
            lambda database: database.execute(query, parameters).fetchall()
        )

    def _run_transaction(self, operation: Callable[[sqlite3.Connection], _ResultT]) -> _ResultT:
        with self._lock:
            try:
                try:
                    return self._apply_operation(operation)
                except sqlite3.DatabaseError as error:
                    if (
                        type(error) is not sqlite3.DatabaseError
                    ):  # only corruption is the base class
                        raise
                    _logger.warning("replacing the damaged %s: %s", self._path, error)
                    self._close_connection()
                    self._path.replace(f"{self._path}.damaged")
                    return self._apply_operation(operation)
            except (sqlite3.Error, OSError) as error:
                self._close_connection()
                raise StorageError(f"cannot use {self._path}: {error}") from error

    def _apply_operation(self, operation: Callable[[sqlite3.Connection], _ResultT]) -> _ResultT:
        if self._connection is None:
            self._connection = sqlite3.connect(self._path, check_same_thread=False)
            self._connection.executescript(_SCHEMA)
        with self._connection:
            return operation(self._connection)

    def _close_connection(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def _get_last_sequence(connection: sqlite3.Connection) -> int:
    return int(connection.execute(_LAST_SEQUENCE_QUERY).fetchone()[0])


def _get_total_bytes(connection: sqlite3.Connection) -> int:
    row = connection.execute(
        "SELECT total_bytes FROM snapshots ORDER BY id DESC LIMIT 1"
    ).fetchone()
    return int(row[0]) if row else 0


def _parse_event(event_json: str, has_snapshot: bool) -> SourceEvent:
    event: SourceEvent = json.loads(event_json)
    if not has_snapshot:
        event["snapshot"] = None
    return event
