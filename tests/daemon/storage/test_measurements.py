"""The measurement tables, in a database that is migrated from format 1."""

import sqlite3
from contextlib import closing

import pytest

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings import StorageSettings
from opl.daemon.storage.metric_records import Heat, NodeRecords, Score, Timing
from opl.daemon.storage.node_store import BOARD_SERIAL_KEY, NodeStore

FORMAT_1_SCRIPT = """
    CREATE TABLE versions (number INTEGER PRIMARY KEY AUTOINCREMENT, time REAL NOT NULL,
        stored TEXT NOT NULL, reason TEXT NOT NULL, accuracies TEXT NOT NULL);
    CREATE TABLE summaries (trunk TEXT NOT NULL, holder TEXT NOT NULL, source TEXT NOT NULL,
        counts TEXT NOT NULL, blob TEXT NOT NULL, PRIMARY KEY (trunk, holder));
    CREATE TABLE history (number INTEGER PRIMARY KEY, time REAL NOT NULL, event TEXT NOT NULL,
        peer TEXT NOT NULL, detail TEXT NOT NULL);
    CREATE TABLE state (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    INSERT INTO history VALUES (1, 5.0, 'helped', 'shed', '1 summarise');
    INSERT INTO state VALUES ('board', 'abc');
    PRAGMA user_version = 1;
"""


@pytest.fixture
def store(tmp_path):
    directory = NodeDirectory(tmp_path)
    with closing(sqlite3.connect(directory.database_path)) as connection:
        connection.executescript(FORMAT_1_SCRIPT)
    with closing(NodeStore(directory, StorageSettings())) as store:
        yield store


def build_records(at, peer="p", name="shed", thermal="nominal"):
    return NodeRecords(
        "id",
        "garden",
        "Pi",
        [Timing(at, peer, name, "learner", "gradient", thermal, 100, 2.0, 30, 40)],
        [Score(at, int(at), label, 0.5) for label in "abc"],
        [Heat(at, None, thermal, 1.0, 0.5)],
    )


def test_migrated_database_keeps_its_rows_and_accepts_measurements(store):
    assert (store.get_history(9)[0]["peer"], store.get_state(BOARD_SERIAL_KEY)) == ("shed", "abc")
    assert store.measurements.get_latest_time_and_version() == (0.0, None)
    store.measurements.add_records(build_records(7.0), 10)
    assert store.measurements.read_records() == build_records(7.0)
    assert store.measurements.get_latest_time_and_version() == (7.0, 7)


def test_steps_of_one_kind_share_a_row(store):
    for records in (
        build_records(1.0),
        build_records(2.0, thermal="fair"),
        build_records(3.0, name="barn"),
    ):
        store.measurements.add_records(records, 10)
    assert store.measurements.read_records().timings == [
        Timing(2.0, "p", "shed", "learner", "gradient", "fair", 100, 2.0, 30, 40),
        Timing(3.0, "p", "barn", "learner", "gradient", "nominal", 200, 4.0, 60, 80),
    ]


def test_oldest_rows_are_deleted_without_splitting_a_version(store):
    for at in range(1, 26):
        store.measurements.add_records(build_records(float(at), peer=f"p{at}"), 10)
    records = store.measurements.read_records()
    assert (
        [row.at for row in records.timings]
        == [row.at for row in records.heat]
        == list(range(16, 26))
    )
    assert [score.version for score in records.scores] == sorted([22, 23, 24, 25] * 3)
    latest_scores = store.measurements.read_records(max_rows=2).scores
    assert [score.label for score in latest_scores] == ["a", "b", "c"]
