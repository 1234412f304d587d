"""Upgrade and rollback, with real databases and a fake systemd. tests/machines has a real one."""

import sqlite3
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.enrichment.context_store import ContextStore
from opl.daemon.storage.database import NodeDatabase
from opl.trainers.data.ledger import PrivacyLedger

MIGRATED_VERSION = 1000


class FakeBoard:
    """A board whose release "new" migrates a node's files. Its last node then has the `fault`."""

    def __init__(self, upgrade, nodes):
        self.nodes = nodes
        self.fault = None
        self.active_release = "old"
        self.running_releases = dict.fromkeys(nodes, "old")
        self._upgrade = upgrade
        self._now = 0

    def run_upgrade(self):
        unit = self._upgrade.unit
        with self._upgrade.roll_back_on_failure(self.nodes):
            for node in self.nodes:
                node.settings_file.write_text("name = 'new'")
                unit.write_unit_files(unit.build_unit_files(node, node.directory, "new drop-in"))
            self._upgrade.start_release("new", self.nodes, ["prediction"], self.nodes)

    def activate_release(self, release):
        self.active_release = release

    def advance_time(self, seconds):
        self._now += seconds

    def get_time(self):
        return self._now

    def stop_service(self, node):
        self.running_releases[node] = None

    def start_service(self, node):
        if self.active_release == "new":
            self._migrate_files(node.directory)
        if self._has_fault(node, "start"):
            raise self._upgrade.InstallerError("did not start")
        self.running_releases[node] = self.active_release

    def get_invocation_id(self, node):
        return "second" if self._has_fault(node, "exit") and self._now >= 8 else "first"

    def read_status(self, node):
        return {"model": None if self._has_fault(node, "model") else {"version": 1}}

    def check_node(self, release, node, check_names):
        if self._has_fault(node, "prediction"):
            raise self._upgrade.InstallerError("a trial prediction failed")
        if self._has_fault(node, "interrupt"):
            raise KeyboardInterrupt

    def _has_fault(self, node, fault):
        return (self.active_release, node, self.fault) == ("new", self.nodes[-1], fault)

    def _migrate_files(self, directory):
        with closing(NodeDatabase(directory / "opl.db")) as database:
            database.write_backup()
        for path in [*directory.glob("*.db"), *directory.glob("[!.]*/*.db"), directory / "new.db"]:
            with closing(sqlite3.connect(path)) as connection:
                connection.execute(f"PRAGMA user_version = {MIGRATED_VERSION}")
        (directory / "node.key").write_text("new key")
        (directory / "blobs/0").unlink()


def write_node_files(path):
    directory = NodeDirectory(path)
    with closing(NodeDatabase(directory.database_path)) as database:
        database.execute_query("INSERT INTO state VALUES ('held', '7')")
    for sqlite_file in (PrivacyLedger(directory.index_path), ContextStore(directory.path)):
        with closing(sqlite_file):
            sqlite_file.connection.commit()  # the file is created on first use
    directory.key_path.write_text("old key")
    directory.key_path.chmod(0o600)
    directory.blobs_path.mkdir()
    (directory.blobs_path / "0").write_text("shard")


@pytest.fixture
def upgrade(import_installer_module):
    return import_installer_module("upgrade")


@pytest.fixture
def board(upgrade, create_service_node, monkeypatch):
    board = FakeBoard(upgrade, [create_service_node(""), create_service_node("mic")])
    for node in board.nodes:
        write_node_files(node.directory)
    fake_release = SimpleNamespace(
        get_current_release=lambda: board.active_release, activate_release=board.activate_release
    )
    fake_time = SimpleNamespace(monotonic=board.get_time, sleep=board.advance_time)
    monkeypatch.setattr(upgrade, "release", fake_release)
    monkeypatch.setattr(upgrade, "time", fake_time)
    monkeypatch.setattr(upgrade, "switch_to_service_user", nullcontext)
    for name in ("check_node", "read_status"):
        monkeypatch.setattr(upgrade, name, getattr(board, name))
    for name in ("start_service", "stop_service", "get_invocation_id"):
        monkeypatch.setattr(upgrade.unit, name, getattr(board, name))
    for name in ("run_command", "try_command"):
        monkeypatch.setattr(upgrade.unit, name, lambda *_: SimpleNamespace(stdout=""))
    return board


def read_files(directory):
    return {
        path: (path.read_bytes(), path.stat().st_mode)
        for path in directory.rglob("*")
        if path.is_file()
    }


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        ("start", "did not start"),
        ("exit", "opl@mic stopped after its start"),
        ("prediction", "a trial prediction failed"),
        ("model", "opl@mic no longer serves a model"),
        ("interrupt", None),
    ],
)
def test_failure_of_one_node_restores_the_files_of_all(
    upgrade, board, tmp_path, fault, expected_message
):
    original_files = read_files(tmp_path)
    board.fault = fault
    with pytest.raises(
        upgrade.InstallerError if expected_message else KeyboardInterrupt,
        match=expected_message and f"(?s){expected_message}.*earlier release is running",
    ):
        board.run_upgrade()
    assert list(board.running_releases.values()) == ["old", "old"]
    assert read_files(tmp_path) == original_files


def test_successful_upgrade_keeps_migration_and_deletes_backups(board, tmp_path):
    board.run_upgrade()
    with closing(sqlite3.connect(board.nodes[1].directory / "opl.db")) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (MIGRATED_VERSION,)
    assert list(board.running_releases.values()) == ["new", "new"]
    assert list(tmp_path.rglob(".before*")) == []


def test_failed_backup_keeps_old_release_running(upgrade, board, tmp_path):
    (board.nodes[1].directory / ".before-upgrade").touch()
    original_files = read_files(tmp_path)
    with pytest.raises(upgrade.InstallerError, match=r"cannot back up .*opl@mic"):
        board.run_upgrade()
    assert list(board.running_releases.values()) == ["old", "old"]
    assert read_files(tmp_path) == original_files
