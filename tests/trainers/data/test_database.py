"""Migration of durable SQLite files, rebuilding of caches, and the durability of the ledger."""

import errno
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import Barrier

import pytest

from opl.protocol.errors import StorageError
from opl.trainers.data.database import SqliteCacheFile, SqliteFile, is_corruption_error
from tests.trainers.data.sample_files import get_sample_keys, scan_catalog, write_images

CREATE_TABLE = "CREATE TABLE items (value INTEGER);"
DOUBLE_VALUES = "UPDATE items SET value = 2 * value;"
ADD_COLUMN = "ALTER TABLE items ADD COLUMN unit TEXT DEFAULT 'a;b'; -- a comment"
CORRUPT_CONTENT = b"corrupt" * 1000


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def read_items(database):
    with closing(database):
        return database.connection.execute("SELECT * FROM items").fetchall()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def database_path(tmp_path):
    """The path of a file of format 1 that holds one item."""
    path = tmp_path / "items.db"
    with closing(SqliteFile(path, 1, CREATE_TABLE)) as database, database.connection as connection:
        connection.execute("INSERT INTO items VALUES (7)")
    return path


def test_durable_file_applies_each_migration_once(database_path):
    for _ in range(2):
        database = SqliteFile(database_path, 3, CREATE_TABLE, DOUBLE_VALUES, ADD_COLUMN)
        assert read_items(database) == [(14, "a;b")]
    assert execute_sql(database_path, "PRAGMA user_version") == [(3,)]


def test_concurrent_connections_apply_a_migration_once(database_path):
    barrier = Barrier(2, timeout=30)

    class SynchronisedFile(SqliteFile):
        def _apply_migrations(self, connection):
            barrier.wait()  # both connections have read format version 1
            super()._apply_migrations(connection)

    databases = [SynchronisedFile(database_path, 2, CREATE_TABLE, DOUBLE_VALUES) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(read_items, databases)) == [[(14,)], [(14,)]]


def test_failed_migration_leaves_file_unchanged(database_path):
    original_files = read_files(database_path.parent)
    database = SqliteFile(database_path, 3, CREATE_TABLE, DOUBLE_VALUES, "DROP TABLE absent;")
    with pytest.raises(StorageError, match="from format version 1 to 3: no such table"):
        read_items(database)
    assert read_files(database_path.parent) == original_files


def test_version_without_migration_is_rejected(database_path):
    with pytest.raises(ValueError, match="needs 2 migrations, got 1"):
        read_items(SqliteFile(database_path, 2, CREATE_TABLE))
    assert execute_sql(database_path, "SELECT * FROM items") == [(7,)]


def test_newer_durable_file_is_refused_and_unchanged(database_path):
    execute_sql(database_path, "PRAGMA user_version = 5")
    original_files = read_files(database_path.parent)
    with pytest.raises(StorageError, match=r"items\.db has format version 5, .* up to version 1"):
        read_items(SqliteFile(database_path, 1, CREATE_TABLE))
    assert read_files(database_path.parent) == original_files


@pytest.mark.parametrize("stored_version", [1, 3])
def test_cache_of_another_format_is_rebuilt(database_path, stored_version):
    execute_sql(database_path, f"PRAGMA user_version = {stored_version}")
    assert read_items(SqliteCacheFile(database_path, 2, CREATE_TABLE)) == []
    assert list(database_path.parent.iterdir()) == [database_path]


def test_every_corrupt_durable_file_is_set_aside(database_path):
    for number in (1, 2):
        database_path.write_bytes(CORRUPT_CONTENT * number)
        assert read_items(SqliteFile(database_path, 1, CREATE_TABLE)) == []
    for number in (1, 2):
        assert Path(f"{database_path}.damaged-{number}").read_bytes() == CORRUPT_CONTENT * number


@pytest.mark.parametrize("stored_version", [0, -1])
def test_durable_file_with_invalid_version_is_set_aside(database_path, stored_version):
    execute_sql(database_path, f"PRAGMA user_version = {stored_version}")
    assert read_items(SqliteFile(database_path, 1, CREATE_TABLE)) == []
    assert execute_sql(f"{database_path}.damaged-1", "SELECT * FROM items") == [(7,)]


@pytest.mark.parametrize("file_class", [SqliteFile, SqliteCacheFile])
@pytest.mark.parametrize(
    "error",
    [
        sqlite3.OperationalError("disk I/O error"),
        sqlite3.OperationalError("database or disk is full"),
        sqlite3.OperationalError("unable to open database file"),
        sqlite3.OperationalError("attempt to write a readonly database"),
        sqlite3.OperationalError("access permission denied"),
        sqlite3.OperationalError("database is locked"),
        sqlite3.OperationalError("locking protocol"),
        PermissionError(errno.EACCES, "Permission denied"),
    ],
    ids=str,
)
def test_io_error_leaves_file_unchanged(database_path, monkeypatch, file_class, error):
    def raise_error(path):
        raise error

    original_files = read_files(database_path.parent)
    database = file_class(database_path, 1, CREATE_TABLE)
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", raise_error)
        with pytest.raises(StorageError, match=r"cannot use .*items\.db"):
            read_items(database)
    assert read_files(database_path.parent) == original_files
    assert read_items(database) == [(7,)]


@pytest.mark.parametrize("file_class", [SqliteFile, SqliteCacheFile])
def test_unreadable_file_is_not_discarded(database_path, monkeypatch, file_class):
    def raise_io_error(*arguments):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    original_files = read_files(database_path.parent)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", raise_io_error)
        with pytest.raises(StorageError, match=os.strerror(errno.EIO)):
            file_class(database_path, 1, CREATE_TABLE).discard_corrupt_file()
    assert read_files(database_path.parent) == original_files


@pytest.mark.parametrize("error_class", [sqlite3.IntegrityError, sqlite3.ProgrammingError])
def test_usage_error_is_not_corruption(error_class):
    assert not is_corruption_error(error_class("any message"))


def test_format_versions(data_directory, start_catalog, tmp_path):
    write_images(data_directory / "cat", range(12))
    start_catalog()
    assert execute_sql(tmp_path / "catalog/index.db", "PRAGMA user_version") == [(3,)]
    assert execute_sql(tmp_path / "catalog/ledger.db", "PRAGMA user_version") == [(3,)]


@pytest.mark.parametrize(
    "invalidate_index",
    [
        Path.unlink,
        lambda path: path.write_bytes(CORRUPT_CONTENT),
        lambda path: execute_sql(path, "PRAGMA user_version = 2"),
        lambda path: execute_sql(path, "PRAGMA user_version = 4"),
        lambda path: execute_sql(path, "DROP TABLE notes"),
        lambda path: execute_sql(path, "DELETE FROM notes WHERE name = 'reading'"),
    ],
    ids=["deleted", "corrupt", "older", "newer", "missing table", "other options"],
)
def test_index_rebuild_preserves_ledger(data_directory, start_catalog, tmp_path, invalidate_index):
    paths = write_images(data_directory / "cat", range(50))
    catalog = start_catalog()
    paths[20].unlink()
    # An empty ledger would share all 49 samples, a view that differs from the first by one.
    assert scan_catalog(catalog).shared["cat"] <= 40
    shared_keys = get_sample_keys(catalog, "all", shared=True)
    held_out_keys = get_sample_keys(catalog, "held_out")
    ledger_content = (tmp_path / "catalog/ledger.db").read_bytes()
    catalog.close()

    invalidate_index(tmp_path / "catalog/index.db")
    catalog = start_catalog()
    assert get_sample_keys(catalog, "all", shared=True) == shared_keys
    assert get_sample_keys(catalog, "held_out") == held_out_keys
    assert (tmp_path / "catalog/ledger.db").read_bytes() == ledger_content


def test_newer_ledger_stops_scan_and_shares_no_new_sample(data_directory, start_catalog, tmp_path):
    write_images(data_directory / "cat", range(12))
    catalog = start_catalog()
    catalog.close()
    ledger_path = tmp_path / "catalog/ledger.db"
    execute_sql(ledger_path, "PRAGMA user_version = 4")
    ledger_content = ledger_path.read_bytes()
    write_images(data_directory / "cat", range(12, 30))
    with pytest.raises(StorageError, match=r"ledger\.db has format version 4, .* version 3"):
        scan_catalog(catalog)
    assert ledger_path.read_bytes() == ledger_content
    assert catalog.inventory().shared == {"cat": 12}

    execute_sql(ledger_path, "PRAGMA user_version = 3")
    assert scan_catalog(catalog).shared == {"cat": 30}


@pytest.mark.parametrize(
    "statement",
    ["UPDATE labels SET state = zeroblob(length(state))", "UPDATE entries SET offered = 0"],
)
def test_ledger_with_checksum_mismatch_is_set_aside(
    data_directory, start_catalog, tmp_path, statement
):
    write_images(data_directory / "cat", range(12))
    start_catalog().close()
    ledger_path = tmp_path / "catalog/ledger.db"
    execute_sql(ledger_path, statement)
    ledger_content = ledger_path.read_bytes()
    write_images(data_directory / "cat", [12])
    assert start_catalog().inventory().labels == {"cat": 13}
    assert Path(f"{ledger_path}.damaged-1").read_bytes() == ledger_content
