"""The node's store: quotas, recovery from damage, and that unreadable data is never deleted."""

import sqlite3
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings import StorageSettings
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.errors import DamagedDataError, StorageError
from opl.trainers.core.model import Model, OutOfDistributionBounds
from opl.trainers.core.serialization import unpack_model
from opl.trainers.core.summary import Summary
from opl.trainers.strategies.interface import Promotion, SummarySource
from tests.system.protocol_client import build_test_model

QUOTAS = StorageSettings(cache_mb=1, versions=2, history=10)


@pytest.fixture
def directory(tmp_path):
    return NodeDirectory(tmp_path)


@pytest.fixture
def store(directory):
    with closing(NodeStore(directory, QUOTAS)) as store:
        yield store


def promote_model(store, seed):
    model = build_test_model(["a", "b"], seed=seed)
    store.promote_model(Promotion(model, f"seed {seed}", {}, {}), "")
    return model


def store_summary_and_checkpoint(store, model):
    """Return a function that loads the summary, and one that loads the checkpoint."""
    trunk, width = model.trunk.digest, model.trunk.architecture.width
    summary = Summary.from_means(("a", "b"), np.ones((2, width), np.float32))
    store.set_summary(trunk, "peer", (SummarySource("1", summary.counts, 1.0), summary))
    store.set_checkpoint("checkpoint", (model, b"optimiser state"))
    return (
        lambda: store.load_summary(trunk, "peer", width),
        lambda: store.load_checkpoint("checkpoint"),
    )


@contextmanager
def make_unreadable(paths):
    """Replace each file with a directory, so that reading it fails even for root."""
    contents = {path: path.read_bytes() for path in paths}
    for path in contents:
        path.unlink()
        path.mkdir()
    yield
    for path, content in contents.items():
        path.rmdir()
        path.write_bytes(content)


def test_versions_history_and_unreferenced_blobs_stay_within_quotas(directory, store):
    blob_store = store.blob_store
    pin = blob_store.create_pin()
    pinned_digest = blob_store.write_blob(b"in a session", pin)
    promote_model(store, 0)
    store.roll_back(1)
    for seed in range(1, 30):
        promote_model(store, seed)
    versions = store.list_versions()
    assert [version.number for version in versions] == [30, 29, 1]
    assert store.get_served_version().number == 1
    assert len(store.get_history(100)) == 10
    model_bytes = sum(blob_store.read_manifest(v.stored.id).size_bytes for v in versions)
    stored_bytes = sum(path.stat().st_size for path in directory.blobs_path.iterdir())
    assert stored_bytes <= model_bytes + 2**20

    store.collect_garbage(ignore_quota=True)
    assert blob_store.read_blob(pinned_digest)
    assert all(store.load_model(version.stored) for version in versions)
    del pin
    store.collect_garbage(ignore_quota=True)
    assert blob_store.find_missing([pinned_digest])


def test_unreadable_blobs_are_reported_and_nothing_is_deleted(directory, store):
    promote_model(store, 1)
    loaders = store_summary_and_checkpoint(store, promote_model(store, 2))
    backup_path = directory.path / "opl.db.spare"
    backup = backup_path.read_bytes()
    with make_unreadable(directory.blobs_path.iterdir()):
        for operation in (store.delete_damaged_versions, store.collect_garbage, *loaders):
            with pytest.raises(StorageError, match="Is a directory") as caught:
                operation()
            assert not isinstance(caught.value, DamagedDataError)
    assert backup_path.read_bytes() == backup
    assert [version.number for version in store.list_versions()] == [2, 1]
    assert all(load() for load in loaders)


def test_unreadable_manifest_keeps_its_shards_from_collection(directory, store):
    promote_model(store, 1)
    stored_model = store.get_served_model()
    with make_unreadable([directory.blobs_path / stored_model.id]), pytest.raises(StorageError):
        store.collect_garbage(ignore_quota=True)
    assert not store.blob_store.find_model_damage(stored_model.id)


def test_absent_blob_directory_is_not_damage(directory, store):
    promote_model(store, 1)
    directory.blobs_path.rename(directory.path / "unmounted")
    with pytest.raises(StorageError, match="No such file"):
        store.delete_damaged_versions()
    assert len(store.list_versions()) == 1


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("x")])
def test_absent_or_corrupt_blobs_are_dropped_and_recorded(directory, store, damage):
    loaders = store_summary_and_checkpoint(store, promote_model(store, 1))
    for path in directory.blobs_path.iterdir():
        damage(path)
    store.delete_damaged_versions()
    assert store.list_versions() == []
    assert [load() for load in loaders] == [None, None]
    assert [event["event"] for event in store.get_history(3)] == ["damage"] * 3


@pytest.mark.parametrize("damage", ["emptied", "deleted", "overwritten"])
def test_damaged_database_is_replaced_by_its_backup(directory, damage):
    with closing(NodeStore(directory, QUOTAS)) as store:
        promote_model(store, 1)
    content = directory.database_path.read_bytes()
    directory.database_path.unlink()
    if damage == "emptied":
        directory.database_path.touch()
    elif damage == "overwritten":
        directory.database_path.write_bytes(content[:4096] + b"\xff" * 8192 + content[12288:])
    with closing(NodeStore.open_and_repair(directory, QUOTAS)) as store:
        assert store.get_served_version().reason == "seed 1"
        assert store.get_history(1)[0]["event"] == "damage"


def test_unreadable_backup_is_kept_for_the_next_start(directory):
    with closing(NodeStore(directory, QUOTAS)) as store:
        promote_model(store, 1)
    directory.database_path.write_bytes(b"corrupt" * 1000)
    with (
        make_unreadable([directory.path / "opl.db.spare"]),
        pytest.raises(StorageError, match=r"cannot use .*opl\.db\.spare"),
    ):
        NodeStore.open_and_repair(directory, QUOTAS)
    with closing(NodeStore.open_and_repair(directory, QUOTAS)) as store:
        assert store.get_served_version().reason == "seed 1"


def test_database_of_a_newer_format_is_refused_and_unchanged(directory):
    NodeStore(directory, QUOTAS).close()
    with closing(sqlite3.connect(directory.database_path)) as connection:
        connection.execute("PRAGMA user_version = 99")
    content = directory.database_path.read_bytes()
    with pytest.raises(StorageError, match=r"opl\.db was written by a newer opl: it has format 99"):
        NodeStore.open_and_repair(directory, QUOTAS)
    assert directory.database_path.read_bytes() == content


def test_shareable_manifest_omits_label_centres(store):
    model = build_test_model(["a", "b"])
    bounds = OutOfDistributionBounds(model.head.weight + 1, *np.ones((2, 2, 2), np.float32))
    model = Model(model.trunk, replace(model.head, bounds=bounds))
    blob_store, pin = store.blob_store, store.blob_store.create_pin()
    model_id = blob_store.write_model(model, pin)
    assert blob_store.read_model(model_id).head.bounds
    manifest = blob_store.build_shareable_manifest(model_id, pin)
    assert unpack_model(manifest, blob_store.read_blob).head.bounds is None


def test_new_head_shares_its_trunk_and_repairs_the_trunks_shards(directory, store):
    blob_store, pin = store.blob_store, store.blob_store.create_pin()
    loaded = blob_store.read_model(blob_store.write_model(build_test_model(["a", "b"]), pin))
    reduced = loaded.filter_labels(lambda label: label == "a")
    second_pin = blob_store.create_pin()
    model_id = blob_store.write_model(reduced, second_pin)
    manifest = blob_store.read_manifest(model_id)
    assert model_id == blob_store.write_model(build_test_model(["a"]), pin)
    assert second_pin.digests == {model_id, *manifest.digests}
    assert blob_store.read_model(model_id).trunk is loaded.trunk

    (directory.blobs_path / manifest.parts["weights"].shards[0]).write_bytes(b"damage")
    assert blob_store.find_model_damage(model_id)
    assert blob_store.write_model(reduced, pin) == model_id
    assert not blob_store.find_model_damage(model_id)
