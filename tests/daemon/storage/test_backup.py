"""Backups of changing nodes, bad archives, and restores that are interrupted at every step."""

import gzip
import io
import os
import random
import shutil
import sqlite3
import tarfile
from contextlib import closing
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from opl.daemon.config.authority import FleetAuthority, get_next_counter
from opl.daemon.config.credentials import join_fleet, read_member
from opl.daemon.config.fleet_log_file import read_fleet_log
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings import StorageSettings
from opl.daemon.config.settings_file import load_settings, update_settings_file
from opl.daemon.storage.backup import creation
from opl.daemon.storage.backup.creation import create_backup
from opl.daemon.storage.backup.extraction import stage_backup
from opl.daemon.storage.backup.replacement import complete_restore
from opl.daemon.storage.contributors import ContributorRecord
from opl.daemon.storage.node_creation import create_node
from opl.daemon.storage.node_store import BOARD_SERIAL_KEY, DASHBOARD_LOGINS_KEY, NodeStore
from opl.protocol.errors import InvalidInputError, StorageError
from opl.protocol.fleet_log import SettingAssignment
from opl.protocol.identity import FleetIdentity
from opl.protocol.relay import DataAnnouncement
from opl.trainers.data.catalog import Catalog
from tests.trainers.data.sample_files import encode_npy, scan_catalog, write_file

BLOCKED_ID = "b" * 24


@pytest.fixture(autouse=True)
def skip_global_sync(monkeypatch):
    monkeypatch.setattr(os, "sync", lambda: None)  # it would wait for every other test's writes


def open_store(directory):
    return closing(NodeStore(directory, StorageSettings()))


def add_samples(directory, numbers):
    """Add rows of the label `cat`, and return how many are shared."""
    options = load_settings(directory.settings_path).data
    for number in numbers:
        write_file(options.path / f"cat/{number}.npy", encode_npy(np.float32([number])))
    with closing(Catalog(options, directory.index_path)) as catalog:
        return scan_catalog(catalog).shared["cat"]


def store_summary_blob(directory, content):
    with open_store(directory) as store:
        digest = store.blob_store.write_blob(content, store.blob_store.create_pin())
    with closing(sqlite3.connect(directory.database_path)) as connection, connection:
        connection.execute("REPLACE INTO summaries VALUES ('trunk', 'x', '', '', ?)", (digest,))
    return directory.blobs_path / digest


def read_files(root):
    paths = filter(Path.is_file, root.rglob("*"))
    return {str(path.relative_to(root)): path.read_bytes() for path in paths}


def restore_node(archive_path, directory, data_path=None):
    complete_restore(directory)
    staged = stage_backup(archive_path, directory, data_path)
    complete_restore(directory)
    return staged


@pytest.fixture
def node(tmp_path):
    directory = NodeDirectory(tmp_path / "card/node")
    (tmp_path / "card/data").mkdir(parents=True)
    changes = {"name": "garden", "data.path": str(tmp_path / "card/data")}
    create_node(directory, changes, FleetIdentity.generate_random())
    add_samples(directory, range(40))
    store_summary_blob(directory, b"summary")
    return directory


@pytest.fixture
def archive_path(node, tmp_path):
    create_backup(node, tmp_path / "backup.tar.gz")
    return tmp_path / "backup.tar.gz"


def test_new_card_gets_the_node_its_data_and_the_files_that_it_names(node, tmp_path):
    model_path = write_file(tmp_path / "card/model.onnx", b"graph")
    update_settings_file(node.settings_path, {"model.source": str(model_path)})
    write_file(tmp_path / "card/data" / os.fsdecode(b"caf\xe9/1.txt"), b"odd name")
    write_file(node.path / "notes/1.txt", b"any other file")
    write_file(node.queue_path / "1", b"queued")
    write_file(node.events_path, b"snapshots")
    node_id = read_member(node).identity.node_id
    announcement = DataAnnouncement(
        origin=node_id, counter=7, withdrawal_counter=7, data_version="", labels={}, name="garden"
    )
    with open_store(node) as store:
        store.set_state(BOARD_SERIAL_KEY, "the dead board")
        store.set_state(DASHBOARD_LOGINS_KEY, {"a lost phone": 1.0})
        store.contributors.save_records([ContributorRecord(announcement, is_own=True)])
    create_backup(node, tmp_path / "backup.tar.gz")
    old_files, old_data = read_files(node.path), read_files(tmp_path / "card/data")
    shutil.rmtree(tmp_path / "card")

    new_node = NodeDirectory(tmp_path / "other")
    create_node(new_node, {}, FleetIdentity.generate_random())  # as the installer does
    restore_node(tmp_path / "backup.tar.gz", new_node, tmp_path / "moved/data")
    new_files, settings = read_files(new_node.path), load_settings(new_node.settings_path)
    for name in ("fleet.member", "fleet.key", "node.key", "notes/1.txt"):
        assert new_files[name] == old_files[name]
    assert not {b"queued", b"snapshots"} & {*new_files.values()}
    assert b"summary" in new_files.values() and "index/index.db" not in new_files
    assert new_node.authority_path.stat().st_mode & 0o777 == 0o600
    assert read_files(settings.data.path) == old_data
    assert Path(settings.model.source).read_bytes() == b"graph"
    with open_store(new_node) as store:
        assert store.get_state(BOARD_SERIAL_KEY) != "the dead board"
        assert store.get_state(DASHBOARD_LOGINS_KEY) == {}
        assert store.contributors.load_records()[node_id].announcement.counter > 1 << 32


@pytest.mark.parametrize("has_ledger", [True, False])
def test_restore_keeps_the_ledger_or_allows_for_the_views_that_it_lacks(
    node, archive_path, has_ledger
):
    assert add_samples(node, range(40, 50)) == 50
    if not has_ledger:
        (node.index_path / "ledger.db").write_bytes(b"damaged" * 1000)
    restore_node(archive_path, node)
    shared_count = add_samples(node, [50])
    assert shared_count == 50 if has_ledger else shared_count <= 41


def test_restore_does_not_return_to_a_fleet_that_the_node_has_left(node, archive_path):
    member = join_fleet(node, FleetIdentity.generate_random())
    authority_key = node.authority_path.read_bytes()
    update_settings_file(node.settings_path, {"network.blocked": [BLOCKED_ID]})
    restore_node(archive_path, node)
    assert (read_member(node), node.authority_path.read_bytes()) == (member, authority_key)
    assert load_settings(node.settings_path).network.blocked == (BLOCKED_ID,)


@pytest.mark.parametrize("is_moved", [True, False])
def test_restore_returns_a_lost_fleet_key_but_not_a_moved_one(
    node, archive_path, tmp_path, is_moved
):
    if is_moved:
        FleetAuthority(node).move_key(tmp_path / "key.txt", "garden")
    else:
        node.authority_path.unlink()
    restore_node(archive_path, node)
    assert bool([*node.path.rglob("fleet.key*")]) != is_moved


@pytest.mark.parametrize("node_name", ["card/data/../node", "link"])
def test_data_inside_the_node_is_recognised_through_any_path_to_it(node, tmp_path, node_name):
    sample_path = write_file(node.path / "samples/cat/1.txt", b"private")
    update_settings_file(node.settings_path, {"data.path": str(node.path / "samples")})
    (tmp_path / "link").symlink_to(node.path)
    directory, archive_path = NodeDirectory(tmp_path / node_name), tmp_path / "backup.tar.gz"
    create_backup(directory, archive_path, include_data=False)
    with tarfile.open(archive_path) as archive:
        assert not [name for name in archive.getnames() if "samples" in name]
    assert restore_node(archive_path, directory).is_data_kept
    assert sample_path.read_bytes() == b"private"


def test_backup_follows_a_moved_sample_and_a_collected_blob(node, tmp_path, monkeypatch):
    data_path, original_copy = tmp_path / "card/data", creation._copy_database

    def move_samples(_fraction):
        if not (data_path / "dog").exists():
            (data_path / "cat").rename(data_path / "dog")

    def copy_and_collect(path, snapshot_path):
        original_copy(path, snapshot_path)
        if path == node.database_path and old_blob_path.exists():
            store_summary_blob(node, b"newer")
            old_blob_path.unlink()

    old_blob_path = store_summary_blob(node, b"older")
    monkeypatch.setattr(creation, "_copy_database", copy_and_collect)
    assert not create_backup(node, tmp_path / "backup.tar.gz", on_progress=move_samples).warnings
    restored = NodeDirectory(tmp_path / "restored")
    restore_node(tmp_path / "backup.tar.gz", restored, tmp_path / "data")
    assert read_files(tmp_path / "data") == read_files(data_path)
    assert list(read_files(restored.blobs_path).values()) == [b"newer"]


def rewrite_archive(content, replacements):
    """Return the archive with each member in `replacements` changed, added, or for None removed."""
    output = io.BytesIO()
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        contents = {member.name: archive.extractfile(member).read() for member in archive}
    deleted_json = contents.pop("deleted.json")
    with tarfile.open(fileobj=output, mode="w:gz") as archive:
        for name, value in (contents | replacements | {"deleted.json": deleted_json}).items():
            if value is not None:
                member = tarfile.TarInfo(name)
                member.size = len(value)
                archive.addfile(member, io.BytesIO(value))
    return output.getvalue()


def test_bad_archive_changes_nothing(node, archive_path, tmp_path):
    content, rng = archive_path.read_bytes(), random.Random(0)
    cases = [(b"", "not a backup"), (gzip.compress(b"text"), "not a backup")]
    for offset in (len(content) - 5, *rng.sample(range(100, len(content) - 20), 5)):
        cases.append((content[:offset], "damaged"))
        cases.append((content[:offset] + rng.randbytes(4) + content[offset + 4 :], "damaged"))
    for replacements, message in (
        ({"backup.json": b'{"format": 2}'}, "upgrade opl"),
        ({"node/../../escaped": b""}, "unexpected member"),
        ({"/absolute": b""}, "unexpected member"),
        ({"node/opl.toml": b"unknown = 1"}, "unknown"),
        ({"node/opl.db": b"text" * 1000}, "opl.db is damaged"),
        ({"node/opl.db": None}, "opl.db"),
        ({"node/fleet.member": None, "node/fleet.key": None}, "fleet.member is missing"),
    ):
        cases.append((rewrite_archive(content, replacements), message))
    files, paths = read_files(tmp_path / "card"), set(tmp_path.rglob("*"))
    for bad_content, message in cases:
        archive_path.write_bytes(bad_content)
        with pytest.raises(InvalidInputError, match=message):
            restore_node(archive_path, node, tmp_path / "new/data")
        assert (read_files(tmp_path / "card"), set(tmp_path.rglob("*"))) == (files, paths)


def test_restore_repairs_a_damaged_member_file(node, archive_path):
    content = node.membership_path.read_bytes()
    node.membership_path.write_bytes(content[:100])
    restore_node(archive_path, node)
    assert node.membership_path.read_bytes() == content


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_restore_under_sudo_gives_every_file_to_the_nodes_user(
    node, archive_path, tmp_path, monkeypatch
):
    monkeypatch.setenv("SUDO_GID", "1000")
    for path in (node.path, *node.path.rglob("*")):
        os.chown(path, 999, 999)
    restore_node(archive_path, node, tmp_path / "data")
    assert {path.stat().st_uid for path in node.path.rglob("*")} == {999}
    data_stats = [path.stat() for path in (tmp_path / "data", *(tmp_path / "data").rglob("*"))]
    assert {(stat.st_uid, stat.st_gid) for stat in data_stats} == {(999, 1000)}


def test_failed_merge_cancels_the_restore(node, archive_path):
    files = read_files(node.path)
    stage_backup(archive_path, node)
    (node.pending_restore_path / "node/opl.db").write_bytes(b"text" * 1000)
    with pytest.raises(StorageError, match="the node is unchanged"):
        complete_restore(node)
    assert read_files(node.path) == files


class SimulatedCrash(BaseException):
    pass


def test_restore_that_is_interrupted_at_any_rename_loses_nothing(
    node, archive_path, tmp_path, monkeypatch
):
    card_path = tmp_path / "card"
    old_data = read_files(card_path / "data")
    shutil.rmtree(card_path / "data")
    update_settings_file(node.settings_path, {"name": "renamed"})
    entry = SettingAssignment(
        counter=get_next_counter(read_fleet_log(node)), key="learning.goal", value=["cat"]
    )
    FleetAuthority(node).append_entries([entry])
    write_file(node.path / "review/1.jpg", b"since the backup")
    shutil.copytree(card_path, tmp_path / "initial")

    def crash_before(function, crash_index):
        def call_or_crash(*arguments, **options):
            if next(call_indices) >= crash_index:
                raise SimulatedCrash
            return function(*arguments, **options)

        return call_or_crash

    for crash_index in count():
        shutil.rmtree(card_path)
        shutil.copytree(tmp_path / "initial", card_path)
        call_indices = count()
        with monkeypatch.context() as patch:
            for name in ("rename", "replace"):
                patch.setattr(Path, name, crash_before(getattr(Path, name), crash_index))
            try:
                restore_node(archive_path, node)
                break
            except SimulatedCrash:
                pass
        complete_restore(NodeDirectory.open_existing(node.path))  # as the daemon does first
        if load_settings(node.settings_path).name == "renamed":
            assert (node.path / "review/1.jpg").exists()
            restore_node(archive_path, node)
        settings = load_settings(node.settings_path)
        assert (settings.name, settings.learning.goal) == ("garden", ("cat",))
        assert read_files(card_path / "data") == old_data
        assert list(read_files(node.blobs_path).values()) == [b"summary"]
        assert (node.path / "before-restore-1/review/1.jpg").exists()
    assert crash_index > 15
