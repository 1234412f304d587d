"""The stored timings, accuracies and temperatures behind reports and the dashboard."""

from collections.abc import Iterable
from dataclasses import astuple

from opl.daemon.storage.database import NodeDatabase
from opl.daemon.storage.metric_records import Heat, NodeRecords, Score, Timing

ALL_ROWS = 10**9

_TABLES = ("timings", "scores", "heat")
_UPSERT_TIMING = """
    INSERT INTO timings VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (peer, role, step, thermal) DO UPDATE SET
        at = excluded.at,
        name = excluded.name,
        count = count + excluded.count,
        seconds = seconds + excluded.seconds,
        sent = sent + excluded.sent,
        received = received + excluded.received
"""


class MeasurementStore:
    """The measurement tables of a node's database."""

    def __init__(self, database: NodeDatabase) -> None:
        self._database = database

    def add_records(self, records: NodeRecords, max_rows: int) -> None:
        """Add `records`, and trim each table to about `max_rows`.

        A timing is added to the total of its peer, role, step and thermal state.
        """
        with self._database.begin_transaction():
            self._database.execute_query("DELETE FROM measured")
            self._database.execute_query(
                "INSERT INTO measured VALUES (?, ?, ?)", records.id, records.name, records.device
            )
            self._insert_rows(_UPSERT_TIMING, records.timings)
            self._insert_rows("INSERT INTO scores VALUES (?, ?, ?, ?)", records.scores)
            self._insert_rows("INSERT INTO heat VALUES (?, ?, ?, ?, ?)", records.heat)
            for table in _TABLES:
                self._database.execute_query(
                    f"DELETE FROM {table} WHERE at < {_build_cutoff_expression(table)}", max_rows
                )

    def read_records(
        self, max_rows: int = ALL_ROWS, *, include_timings: bool = True
    ) -> NodeRecords:
        """Return about the latest `max_rows` scores and temperatures, and all timings or none."""
        execute_query = self._database.execute_query

        def build_latest_query(table: str) -> str:
            cutoff = _build_cutoff_expression(table)
            return f"SELECT * FROM {table} WHERE at >= {cutoff} ORDER BY at, rowid"

        node_id, name, device = next(iter(execute_query("SELECT * FROM measured")), ("", "", ""))
        timing_rows = []
        if include_timings:
            timing_rows = execute_query("SELECT * FROM timings ORDER BY at, rowid")
        return NodeRecords(
            node_id,
            name,
            device,
            [Timing(*row) for row in timing_rows],
            [Score(*row) for row in execute_query(build_latest_query("scores"), max_rows)],
            [Heat(*row) for row in execute_query(build_latest_query("heat"), max_rows)],
        )

    def get_latest_time_and_version(self) -> tuple[float, int | None]:
        """Return the running time of the latest record, and the latest version with scores."""
        execute_query = self._database.execute_query
        latest_time = max(
            execute_query(f"SELECT coalesce(max(at), 0.0) FROM {table}")[0][0] for table in _TABLES
        )
        version_rows = execute_query("SELECT version FROM scores ORDER BY at DESC LIMIT 1")
        return latest_time, version_rows[0][0] if version_rows else None

    def _insert_rows(self, statement: str, records: Iterable[Timing | Score | Heat]) -> None:
        for record in records:
            self._database.execute_query(statement, *astuple(record))


def _build_cutoff_expression(table: str) -> str:
    """Return SQL for the time of the `?`th row from the end.

    Cutting by time keeps the scores of one version together.
    """
    return f"coalesce((SELECT at FROM {table} ORDER BY at DESC LIMIT 1 OFFSET ? - 1), 0)"
