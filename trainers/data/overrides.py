"""Durable corrections of samples whose files opl does not change, such as the rows of a table.

The daemon writes them, and each scan applies them. This module imports no numpy.
"""

import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from opl.trainers.data.database import SqliteFile, is_corruption_error

# Append-only. `label` is the one in the data file, so an override ends if the user changes that.
# A NULL `new_label` deletes the sample. `files` lists those that a scan must read again.
_MIGRATIONS = (
    """
    CREATE TABLE overrides (
        key INTEGER, label TEXT, new_label TEXT, PRIMARY KEY (key, label)
    ) WITHOUT ROWID;
    CREATE TABLE files (revision INTEGER PRIMARY KEY, name BLOB UNIQUE);
    """,
)


class SampleOverrides(SqliteFile):
    """The label that replaces a sample's label in its file. The file is created on first write."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory / "overrides.db", len(_MIGRATIONS), *_MIGRATIONS)

    def set_label(
        self, samples: Iterable[tuple[int, str]], new_label: str | None, file_names: Iterable[str]
    ) -> None:
        """Relabel or delete `samples`, each a key and a present label, in one transaction."""
        rows = [{"key": key, "label": label, "new": new_label} for key, label in samples]
        with self._open_transaction() as connection:
            for statement in (
                "UPDATE overrides SET new_label = :new WHERE key = :key AND new_label = :label",
                "INSERT OR IGNORE INTO overrides VALUES (:key, :label, :new)",
                "DELETE FROM overrides WHERE key = :key AND label = :new",
            ):
                connection.executemany(statement, rows)
            _mark_files_changed(connection, file_names)

    def restore_deleted(
        self, samples: Iterable[tuple[int, str]], file_names: Iterable[str]
    ) -> None:
        """Undo the deletion of `samples`, each a key and the label that it had."""
        rows = [{"key": key, "label": label} for key, label in samples]
        with self._open_transaction() as connection:
            for statement in (
                "UPDATE overrides SET new_label = :label WHERE key = :key AND new_label IS NULL",
                "DELETE FROM overrides WHERE key = :key AND label = new_label",
            ):
                connection.executemany(statement, rows)
            _mark_files_changed(connection, file_names)

    def remove_overrides(self, keys: Iterable[int], label: str) -> None:
        """Let files give `label` to the samples `keys` again."""
        if self._is_created():
            with self._open_transaction() as connection:
                statement = "DELETE FROM overrides WHERE key = ? AND label = ?"
                connection.executemany(statement, ((key, label) for key in keys))

    def get_label(self, key: int, label: str) -> str | None:
        """Return the label of a sample that has `label` in its file, or None if it is deleted.

        Call `list_changed_files` first, which opens the file if there is one.
        """
        if self._connection is None:
            return label
        query = "SELECT new_label FROM overrides WHERE key = ? AND label = ?"
        with self._open_transaction() as connection:
            row = connection.execute(query, (key, label)).fetchone()
        return row[0] if row else label

    def list_changed_files(self, after_revision: int) -> list[tuple[int, str]]:
        """Return the revision and name of each file with later overrides, in ascending order."""
        if not self._is_created():
            return []
        query = "SELECT revision, name FROM files WHERE revision > ? ORDER BY revision"
        with self._open_transaction() as connection:
            rows = connection.execute(query, (after_revision,))
            return [(revision, os.fsdecode(name)) for revision, name in rows]

    def _is_created(self) -> bool:
        return self._connection is not None or self.path.exists()

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self.connection as connection:
                yield connection
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if is_corruption_error(error):
                self.discard_corrupt_file()
            raise self._create_storage_error(error) from error


def _mark_files_changed(connection: sqlite3.Connection, file_names: Iterable[str]) -> None:
    # The time keeps revisions ascending after a corrupt file has been replaced.
    connection.executemany(
        "REPLACE INTO files SELECT max(ifnull(max(revision), 0) + 1, ?), ? FROM files",
        ((time.time_ns(), os.fsencode(name)) for name in file_names),
    )
