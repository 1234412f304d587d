"""The node's SQLite file: its schema and migrations, its backup, and recovery from damage."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from opl.protocol.errors import DamagedDataError, StorageError
from opl.trainers.core.atomic_io import write_atomically

_BUSY_TIMEOUT_SECONDS = 30.0  # for another process's transaction, on a slow SD card

# `PRAGMA user_version` is the number of these that a file has had. Append, and never edit.
_MIGRATIONS = (
    """
    CREATE TABLE versions (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        time REAL NOT NULL,
        stored TEXT NOT NULL,
        reason TEXT NOT NULL,
        accuracies TEXT NOT NULL
    );
    CREATE TABLE summaries (
        trunk TEXT NOT NULL,
        holder TEXT NOT NULL,
        source TEXT NOT NULL,
        counts TEXT NOT NULL,
        blob TEXT NOT NULL,
        PRIMARY KEY (trunk, holder)
    );
    CREATE TABLE history (
        number INTEGER PRIMARY KEY,
        time REAL NOT NULL,
        event TEXT NOT NULL,
        peer TEXT NOT NULL,
        detail TEXT NOT NULL
    );
    CREATE TABLE state (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    """,
    # `IF NOT EXISTS`, because a command and the daemon may both start the same migration.
    """
    CREATE TABLE IF NOT EXISTS measured (
        id TEXT NOT NULL,
        name TEXT NOT NULL,
        device TEXT NOT NULL
    );
    CREATE TABLE IF NOT EXISTS timings (
        at REAL NOT NULL,
        peer TEXT NOT NULL,
        name TEXT NOT NULL,
        role TEXT NOT NULL,
        step TEXT NOT NULL,
        thermal TEXT NOT NULL,
        count INTEGER NOT NULL,
        seconds REAL NOT NULL,
        sent INTEGER NOT NULL,
        received INTEGER NOT NULL,
        PRIMARY KEY (peer, role, step, thermal)
    );
    CREATE TABLE IF NOT EXISTS scores (
        at REAL NOT NULL,
        version INTEGER NOT NULL,
        label TEXT NOT NULL,
        accuracy REAL NOT NULL
    );
    CREATE TABLE IF NOT EXISTS heat (
        at REAL NOT NULL,
        temperature REAL,
        thermal TEXT NOT NULL,
        duty REAL NOT NULL,
        load REAL NOT NULL
    );
    """,
    """
    CREATE INDEX IF NOT EXISTS scores_by_time ON scores (at);
    CREATE INDEX IF NOT EXISTS heat_by_time ON heat (at);
    """,
    """
    CREATE TABLE IF NOT EXISTS contributors (
        id TEXT PRIMARY KEY,
        record TEXT NOT NULL,
        forgotten INTEGER NOT NULL DEFAULT 0
    );
    UPDATE state SET value = json_remove(value, '$.promotion_intent') WHERE name = 'notes';
    """,
)


class DatabaseDamagedError(DamagedDataError):
    """The database is corrupt. The daemon restarts its service from the backup."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"the database {path} is damaged ({cause})")


class NodeDatabase:
    """One connection that any thread may use. SQLite's errors are raised as `StorageError`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.RLock()
        with _translate_errors(path):
            self._connection = sqlite3.connect(
                path, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
            try:
                self._verify_and_migrate()
            except BaseException:
                self._connection.close()
                raise

    def execute_query(self, query: str, *parameters: object) -> list[Any]:
        """Run one statement, and return its rows."""
        with self._lock, _translate_errors(self._path):
            return self._connection.execute(query, parameters).fetchall()

    @contextmanager
    def begin_transaction(self) -> Iterator[None]:
        with self._lock, _translate_errors(self._path), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    def write_backup(self) -> None:
        snapshot_path = self._path.with_suffix(".db.draft")
        with self._lock, _translate_errors(self._path):
            try:
                snapshot_path.unlink(missing_ok=True)
                self._connection.execute("VACUUM INTO ?", (str(snapshot_path),))
                write_atomically(_get_backup_path(self._path), snapshot_path.read_bytes())
            finally:
                snapshot_path.unlink(missing_ok=True)

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    @staticmethod
    def restore_backup(path: Path) -> None:
        """Rename the damaged database to `*.damaged`, and copy the backup in if that is intact.

        Raise `StorageError`, and change nothing, if the backup exists but cannot be read.
        """
        backup_path = _get_backup_path(path)
        has_backup = backup_path.exists()
        is_backup_intact = has_backup and _is_intact(backup_path)
        for suffix in ("-journal", ""):
            if (damaged_path := Path(f"{path}{suffix}")).exists():
                damaged_path.replace(f"{path}.damaged{suffix}")
        if is_backup_intact:
            write_atomically(path, backup_path.read_bytes())
        elif has_backup:
            backup_path.replace(f"{backup_path}.damaged")

    def _verify_and_migrate(self) -> None:
        ((version,),) = self.execute_query("PRAGMA user_version")
        if version > len(_MIGRATIONS):
            raise StorageError(
                f"{self._path} was written by a newer opl: it has format {version}, and this "
                f"release reads up to {len(_MIGRATIONS)}; upgrade opl"
            )
        if corruption := _find_corruption(self._connection):
            raise DatabaseDamagedError(self._path, corruption)
        if version == 0 and _get_backup_path(self._path).exists():
            raise DatabaseDamagedError(self._path, "the file is empty")
        # Unlike a write-ahead log, this needs no free space to read, so a full disk still serves.
        self.execute_query("PRAGMA journal_mode = TRUNCATE")
        self.execute_query("PRAGMA synchronous = FULL")
        self.execute_query("PRAGMA cache_size = -128")  # KiB; the kernel caches the pages too
        for number, script in enumerate(_MIGRATIONS[version:], version + 1):
            self._connection.executescript(
                f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {number}; COMMIT"
            )


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        # Corruption raises the base class. A full disk, a lock or an I/O error raises a subclass.
        if type(error) is sqlite3.DatabaseError:
            raise DatabaseDamagedError(path, error) from error
        raise StorageError(f"cannot use {path}: {error}", public_cause=str(error)) from error


def _get_backup_path(path: Path) -> Path:
    return path.with_suffix(".db.spare")


def _is_intact(path: Path) -> bool:
    try:
        with _translate_errors(path), closing(sqlite3.connect(path)) as connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            return version > 0 and _find_corruption(connection) is None
    except DatabaseDamagedError:
        return False


def _find_corruption(connection: sqlite3.Connection) -> str | None:
    (result,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    return None if result == "ok" else " ".join(result.split())
