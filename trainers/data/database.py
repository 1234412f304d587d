"""Versioned SQLite files: durable files that migrate, and caches that are rebuilt."""

import logging
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from opl.protocol.errors import StorageError, format_error

_logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = 4
_READ_CHUNK_BYTES = 1 << 20
# SQLite reports these kinds of corruption with the exception type of a full or failing disk.
_CORRUPTION_MESSAGE_PREFIXES = (
    "no such table",
    "no such column",
    "unsupported file format",
    "Could not decode to UTF-8",
)


def is_corruption_error(error: Exception) -> bool:
    """Return whether `error` reports a corrupt file, and not an I/O, lock or usage error."""
    if isinstance(error, sqlite3.OperationalError):
        return str(error).startswith(_CORRUPTION_MESSAGE_PREFIXES)
    # SQLite's message quotes a malformed schema, whose bytes need not be UTF-8.
    return type(error) is sqlite3.DatabaseError or isinstance(error, UnicodeDecodeError)


class SqliteFile:
    """A durable SQLite file, whose content cannot be rebuilt and is never deleted.

    `migrations` is an append-only list of SQL scripts. The first creates format 1, and each later
    one upgrades to the next format, so `version` must equal their number. The file is opened on
    first use, so a file that is never needed is never created.
    """

    def __init__(self, path: Path, version: int, *migrations: str) -> None:
        self.path = path
        self._version = version
        self._migrations = migrations
        self._connection: sqlite3.Connection | None = None

    @property
    def connection(self) -> sqlite3.Connection:
        """The connection to the migrated file. A corrupt file is replaced by an empty one.

        Raises `StorageError` if the file cannot be opened or migrated, or has a newer format.
        """
        if self._connection is None:
            try:
                self._connection = self._open_or_replace()
            except (sqlite3.Error, OSError) as error:
                raise self._create_storage_error(error) from error
        return self._connection

    def read_file_state(self) -> tuple[int, ...] | None:
        """Return a value that each commit changes, or None during a write. This takes no lock."""
        try:
            if _get_journal_path(self.path).exists():
                return None
            file_stat = self.path.stat()
        except OSError:
            return ()
        return file_stat.st_ino, file_stat.st_mtime_ns, file_stat.st_size

    def check_integrity(self) -> bool:
        """Return whether the structure of the file passes SQLite's quick check."""
        try:
            return bool(self.connection.execute("PRAGMA quick_check(1)").fetchone() == ("ok",))
        except sqlite3.DatabaseError as error:
            if not is_corruption_error(error):
                raise
            return False

    def discard_corrupt_file(self) -> None:
        """Set the file aside, or delete it if it is a cache. The next use creates an empty one.

        SQLite reports a read that fails with `EIO` as corruption. The file is therefore read in
        full first, and is left unchanged with a `StorageError` if that fails.
        """
        self.close()
        try:
            with suppress(FileNotFoundError):  # another process has discarded the file
                with self.path.open("rb") as file:
                    while file.read(_READ_CHUNK_BYTES):
                        pass
                self._remove_file()
        except OSError as error:
            raise self._create_storage_error(error) from error

    def rollback(self) -> None:
        if self._connection is not None:
            self._connection.rollback()

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _open_or_replace(self) -> sqlite3.Connection:
        try:
            return self._open_connection()
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if not is_corruption_error(error):
                raise
        self.discard_corrupt_file()
        return self._open_connection()

    def _open_connection(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(self.path)
        with ExitStack() as on_failure:
            on_failure.callback(connection.close)
            if self._select_migrations(_read_version(connection)):
                self._apply_migrations(connection)
            on_failure.pop_all()
        return connection

    def _select_migrations(self, stored_version: int) -> tuple[str, ...]:
        """Return the scripts that upgrade a file of format `stored_version`."""
        if self._version != len(self._migrations):
            raise ValueError(
                f"format {self._version} of {self.path.name} needs {self._version} migrations,"
                f" got {len(self._migrations)}"
            )
        if stored_version > self._version:
            raise StorageError(
                f"{self.path} has format version {stored_version}, but this release of opl"
                f" supports up to version {self._version}; upgrade opl",
                "stored data has a newer format",
            )
        if stored_version < 0:
            raise sqlite3.DatabaseError(f"format version {stored_version} is negative")
        return self._migrations[stored_version:]

    def _apply_migrations(self, connection: sqlite3.Connection) -> None:
        """Upgrade the file in one transaction, so that a failure leaves it unchanged."""
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            # Another process may have migrated the file while this one waited for the lock.
            stored_version = _read_version(connection)
            if stored_version == 0 and connection.execute("SELECT 1 FROM sqlite_master").fetchall():
                raise sqlite3.DatabaseError("the file has tables but no format version")
            try:
                for script in self._select_migrations(stored_version):
                    for statement in _split_statements(script):
                        connection.execute(statement)
            except sqlite3.OperationalError as error:
                # A missing table is more likely an error in the script than corruption.
                raise StorageError(
                    f"cannot migrate {self.path} from format version {stored_version}"
                    f" to {self._version}: {error}"
                ) from error
            connection.execute(f"PRAGMA user_version = {self._version}")

    def _remove_file(self) -> None:
        """Rename the file and its journal, without overwriting an earlier corrupt file."""
        candidates = (Path(f"{self.path}.damaged-{number}") for number in count(1))
        destination = next(path for path in candidates if not path.exists())
        self.path.rename(destination)
        with suppress(FileNotFoundError):
            _get_journal_path(self.path).rename(_get_journal_path(destination))
        _logger.warning("%s is corrupt and was moved to %s", self.path, destination)

    def _create_storage_error(self, error: Exception) -> StorageError:
        return StorageError(f"cannot use {self.path}: {format_error(error)}")


class SqliteCacheFile(SqliteFile):
    """A SQLite file that can be rebuilt. It is deleted if it is corrupt or of another format."""

    def __init__(self, path: Path, version: int, schema_sql: str) -> None:
        super().__init__(path, version, schema_sql)

    def delete_file(self) -> None:
        """Delete the file. The next use creates an empty one."""
        self.close()
        self._remove_file()

    def _select_migrations(self, stored_version: int) -> tuple[str, ...]:
        if stored_version not in (0, self._version):
            raise sqlite3.DatabaseError(
                f"format version is {stored_version}, expected {self._version}"
            )
        return self._migrations if stored_version == 0 else ()

    def _remove_file(self) -> None:
        _get_journal_path(self.path).unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)


def _get_journal_path(database_path: Path) -> Path:
    return Path(f"{database_path}-journal")


def _read_version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _split_statements(script: str) -> Iterator[str]:
    """Yield the statements of `script`. `executescript` would commit the open transaction."""
    statement = ""
    for fragment in script.split(";"):
        statement += f"{fragment};"
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
    yield statement  # empty, unless the script ends inside a string or a comment


def append_checksum(content: bytes) -> bytes:
    """Append a CRC-32, because SQLite detects corruption of its structure but not of a value."""
    return content + zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")


def verify_checksum(stored_value: object) -> bytes:
    """Return `stored_value` without its checksum, or raise the error of a corrupt database."""
    if not isinstance(stored_value, bytes):
        raise sqlite3.DatabaseError(
            f"stored value has type {type(stored_value).__name__}, expected bytes"
        )
    content = stored_value[:-_CHECKSUM_BYTES]
    if append_checksum(content) != stored_value:
        raise sqlite3.DatabaseError(f"stored value of {len(stored_value)} bytes fails its checksum")
    return content
