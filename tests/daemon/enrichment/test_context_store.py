"""The durability of a client's context database, and the deletion of its draws."""

import sqlite3
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from opl.daemon.enrichment import context_store
from opl.daemon.enrichment.context_store import ContextRecord, ContextStore
from opl.daemon.enrichment.handler import handle_client_job
from opl.daemon.enrichment.jobs import CreateContextsJob
from opl.protocol.errors import DamagedDataError, StorageError, UnavailableError
from opl.protocol.shards import compute_digest

CONTEXT = ContextRecord(1, "wanted", {"coat": 3}, {"coat": [1, 2, 3]})
DIRECTORY = b"cluster directory"
DIRECTORY_DIGEST = compute_digest(DIRECTORY)


@pytest.fixture
def store(tmp_path):
    """A store with one context and one directory, whose file is not open."""
    with closing(ContextStore(tmp_path)) as store:
        store.add_contexts([CONTEXT], np.arange(1, 4))
        store.save_directory("trunk", DIRECTORY)
        store.commit()
        store.close()
        yield store


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


def list_file_names(store):
    return sorted(path.name for path in store.path.parent.iterdir())


def test_keys_of_removed_samples_are_dropped_above_the_limit(tmp_path):
    keys = np.arange(60_000)
    with closing(ContextStore(tmp_path)) as store:
        store.add_contexts([], keys)
        assert not store.compute_unseen_mask(keys[20_000:]).any()
        assert not store.compute_unseen_mask(keys).any()
        assert not store.compute_unseen_mask(keys[55_000:]).any()
        assert store.compute_unseen_mask(keys).sum() == 55_000


def test_schema_change_keeps_contexts(store, tmp_path, monkeypatch):
    migrations = (*context_store._MIGRATIONS, "CREATE TABLE added (value TEXT);")
    monkeypatch.setattr(context_store, "_MIGRATIONS", migrations)
    with closing(ContextStore(tmp_path)) as upgraded_store:
        assert upgraded_store.list_contexts() == [CONTEXT]
        assert upgraded_store.connection.execute("SELECT value FROM added").fetchall() == []


def test_newer_format_is_refused_and_kept(store):
    execute_sql(store.path, "PRAGMA user_version = 99")
    content = store.path.read_bytes()
    with pytest.raises(StorageError, match=r"contexts\.db has format version 99"):
        store.list_contexts()
    assert store.path.read_bytes() == content


def test_locked_database_is_reported_and_kept(store):
    store.connection.execute("PRAGMA busy_timeout = 0")
    with closing(sqlite3.connect(store.path)) as other_connection:
        other_connection.execute("BEGIN EXCLUSIVE")
        with pytest.raises(StorageError, match="locked"):
            store.list_contexts()
    assert store.list_contexts() == [CONTEXT]


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE directories SET content = x'0102030405'",
        "UPDATE contexts SET counts = '{'",
        "DROP TABLE contexts",
    ],
)
def test_corrupt_database_is_set_aside(store, statement):
    execute_sql(store.path, statement)
    content = store.path.read_bytes()
    with pytest.raises(DamagedDataError, match="set aside"):
        store.list_contexts()
        store.read_directory(DIRECTORY_DIGEST)
    assert store.path.with_name("contexts.db.damaged-1").read_bytes() == content
    assert store.list_contexts() == []


def test_corruption_of_another_database_keeps_contexts(store, tmp_path):
    def select_samples(*_arguments, **_options):
        raise sqlite3.DatabaseError("database disk image is malformed")

    executor = SimpleNamespace(
        directory=SimpleNamespace(path=tmp_path),
        catalog=SimpleNamespace(select_samples=select_samples),
    )
    job = CreateContextsJob.model_construct(recipe=None, labels=(), max_scarce_samples=20)
    with pytest.raises(sqlite3.DatabaseError):
        list(handle_client_job(executor, job, b""))
    assert store.list_contexts() == [CONTEXT]


def test_concurrently_deleted_directory_is_not_corruption(store, tmp_path):
    digest = store.get_latest_directory_digest("trunk")
    with closing(ContextStore(tmp_path)) as other_store:
        assert other_store.delete_draws() == 1
    with pytest.raises(UnavailableError, match="deleted while in use"):
        store.read_directory(digest)
    assert len(store.list_contexts()) == 1


def test_delete_draws_deletes_files_that_were_set_aside(store):
    store.discard_corrupt_file()
    store.path.with_name("contexts.db.damaged-1-journal").touch()
    assert store.delete_draws() == 0
    assert list_file_names(store) == []


def test_delete_draws_deletes_a_corrupt_database(store):
    execute_sql(store.path, "DROP TABLE matches")
    assert store.delete_draws() == 0
    assert list_file_names(store) == []
