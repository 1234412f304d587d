"""Scanning a data directory, and recovery from changes, corruption and interruption."""

import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest

from opl.protocol.errors import DamagedDataError, InvalidInputError, StorageError, to_session_error
from opl.trainers.core.model import Recipe
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import DataOptions, Inventory
from tests.trainers.data.sample_files import (
    IMAGE_RECIPE,
    TEXT_RECIPE,
    encode_image,
    generate_pixels,
    get_sample_keys,
    read_all_samples,
    scan_catalog,
    to_sorted_bytes,
    write_file,
    write_images,
)


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in [directory, *directory.rglob("*")]}


def test_directories_provide_labels_and_pixels(data_directory, start_catalog):
    write_images(data_directory / "Cat", range(3))
    write_images(data_directory / "cat " / "monday", range(3, 5))
    write_images(data_directory / "07", [5])
    catalog = start_catalog()
    assert catalog.inventory().labels == {"7": 1, "cat": 5}
    assert catalog.inventory().schema_.shape == (8, 8, 3)
    samples = catalog.select_samples(
        IMAGE_RECIPE, b"", part="all", shared=False, labels=["7", "dog"]
    )
    assert samples.labels == ("7",)
    assert np.array_equal(samples.read_batch(np.array([0, 0])), [generate_pixels(5)] * 2)
    assert to_sorted_bytes(read_all_samples(catalog)) == to_sorted_bytes(
        map(generate_pixels, range(6))
    )


def test_catalog_without_data_path_is_empty(tmp_path):
    catalog = Catalog(DataOptions(), tmp_path / "catalog")
    assert list(catalog.scan_files()) == []
    assert catalog.inventory() == Inventory()
    assert catalog.select_samples(IMAGE_RECIPE, b"", part="all", shared=False).labels == ()


def test_ignored_files_are_omitted_and_invalid_files_are_listed(data_directory, start_catalog):
    write_images(data_directory / "cat", range(3))
    for name in (".DS_Store", "cat/Thumbs.db", "cat/._1.png", "__MACOSX/1.png", "cat/2.png.part"):
        write_file(data_directory / name, b"ignored")
    write_file(data_directory / os.fsdecode(b"cat/broken\xff.png"), b"not an image")
    write_file(data_directory / "cat/film.mov", b"moov")
    write_file(data_directory / "cat/notes.txt", "taken in spring")
    write_images(data_directory, [9])
    os.mkfifo(data_directory / "cat/pipe.png")
    (data_directory / "cat/loop").symlink_to(data_directory)
    inventory = start_catalog().inventory()
    assert inventory.labels == {"cat": 3}
    reasons = {
        skip.path.removeprefix(f"{data_directory}/"): skip.reason for skip in inventory.skipped
    }
    assert inventory.skipped_count == len(reasons) == 4
    assert "not a JPEG" in reasons["cat/broken\ufffd.png"]
    assert "'.mov' is not supported" in reasons["cat/film.mov"]
    assert "kind text" in reasons["cat/notes.txt"]
    assert "no label" in reasons["0009.png"]


def test_scan_without_changes_writes_nothing(data_directory, start_catalog, tmp_path):
    write_images(data_directory / "cat", range(12))
    write_file(data_directory / "cat/broken.png", b"?")
    first = start_catalog().inventory()
    before = get_modification_times(tmp_path)
    assert start_catalog().inventory() == first
    assert get_modification_times(tmp_path) == before


def test_version_depends_only_on_samples_and_labels(data_directory, start_catalog):
    files = write_images(data_directory / "cat", range(12))
    catalog = start_catalog()
    first = catalog.inventory()
    moved = files[0].rename(data_directory / "cat/other.png")
    files[1].touch()
    assert scan_catalog(catalog) == first
    (data_directory / "dog").mkdir()
    relabelled = moved.rename(data_directory / "dog/other.png")
    second = scan_catalog(catalog, [moved, relabelled])
    assert second.labels == {"cat": 11, "dog": 1}
    assert second.version != first.version
    relabelled.rename(moved)
    (data_directory / "dog").rmdir()
    third = scan_catalog(catalog, [data_directory / "dog", data_directory / "cat"])
    tokens = {"removal_token", "shared_removal_token"}
    assert third.model_dump(exclude=tokens) == first.model_dump(exclude=tokens)


def test_incremental_scan_reads_only_changed_paths(data_directory, start_catalog):
    write_images(data_directory / "cat", [0])
    write_images(data_directory / "cat2", [1])
    catalog = start_catalog()
    changed_path, _ = write_images(data_directory / "cat", [2, 3])
    assert scan_catalog(catalog, [changed_path, data_directory.parent / "elsewhere"]).labels == {
        "cat": 2,
        "cat2": 1,
    }
    shutil.rmtree(data_directory / "cat")
    assert scan_catalog(catalog, [data_directory / "cat"]).labels == {"cat2": 1}


def test_partly_written_file_is_retried(data_directory, start_catalog):
    write_images(data_directory / "cat", [0])
    content = encode_image(generate_pixels(1))
    path = write_file(data_directory / "cat/new.png", content[:100])
    write_file(data_directory / "cat/never.png", content[:100])
    now = [time.time()]
    catalog = start_catalog(clock=lambda: now[0])
    assert catalog.inventory().waiting == 2
    write_file(path, content)
    inventory = scan_catalog(catalog, [])
    assert (inventory.labels, inventory.waiting) == ({"cat": 2}, 1)
    now[0] += 60
    inventory = scan_catalog(catalog, [])
    assert (inventory.waiting, inventory.skipped_count) == (0, 1)


@pytest.mark.parametrize("has_mount_point", [True, False])
def test_missing_source_offers_nothing_and_preserves_state(
    data_directory, start_catalog, tmp_path, has_mount_point
):
    write_images(data_directory / "cat", range(25))
    catalog = start_catalog()
    before = catalog.inventory()
    held_out = get_sample_keys(catalog, "held_out")
    data_directory.rename(tmp_path / "drive")
    if has_mount_point:
        data_directory.mkdir()
    inventory = scan_catalog(catalog, [data_directory / "cat"])
    assert ("mounted" if has_mount_point else "does not exist") in inventory.problem
    assert inventory.labels == inventory.shared == {}
    assert inventory.version == inventory.shared_version == ""
    assert catalog.select_samples(IMAGE_RECIPE, b"", part="all", shared=True).labels == ()
    (tmp_path / "drive").rename(data_directory)
    assert scan_catalog(catalog, []) == before
    assert get_sample_keys(catalog, "held_out") == held_out


@pytest.mark.parametrize("remaining_name", [None, "README.md", "cat/broken.png"])
def test_deleting_every_sample_withdraws_them(data_directory, start_catalog, remaining_name):
    write_images(data_directory / "cat", range(25))
    before = start_catalog().inventory()
    shutil.rmtree(data_directory / "cat")
    if remaining_name:
        write_file(data_directory / remaining_name, b"not a sample")
    inventory = start_catalog(clock=lambda: time.time() + 60).inventory()
    assert inventory.labels == inventory.shared == {}
    assert inventory.version not in ("", before.version)
    assert inventory.shared_version not in ("", before.shared_version)


@pytest.mark.parametrize(("content", "is_empty"), [(b"x,label\n", True), (b"x,y,z\n1,2,3", False)])
def test_table_without_rows_is_empty_and_an_invalid_one_is_unreadable(
    data_directory, start_catalog, content, is_empty
):
    path = write_file(data_directory / "rows.csv", "x,label\n1,cat\n2,dog\n")
    assert start_catalog(path).inventory().shared_version  # though no label is shared
    write_file(path, content)
    inventory = start_catalog(path, clock=lambda: time.time() + 60).inventory()
    assert inventory.labels == {}
    assert bool(inventory.version) == bool(inventory.shared_version) == is_empty


def test_label_linked_to_a_missing_drive_withdraws_nothing(data_directory, start_catalog, tmp_path):
    write_images(tmp_path / "drive/cat", range(12))
    (data_directory / "cat").symlink_to(tmp_path / "drive/cat")
    catalog = start_catalog()
    (tmp_path / "drive").rename(tmp_path / "unmounted")
    assert scan_catalog(catalog).version == ""


def test_one_label_on_a_missing_drive_is_withdrawn_only_with_its_link(
    data_directory, start_catalog, tmp_path
):
    write_images(tmp_path / "drive/cat", range(12))
    write_images(data_directory / "dog", range(12, 24))
    (data_directory / "cat").symlink_to(tmp_path / "drive/cat")
    catalog = start_catalog()
    before = catalog.inventory()
    (tmp_path / "drive").rename(tmp_path / "unmounted")
    inventory = scan_catalog(catalog)
    assert inventory.shared_version == "" and "mounted" in inventory.problem
    (tmp_path / "unmounted").rename(tmp_path / "drive")
    assert scan_catalog(catalog) == before

    shutil.rmtree(tmp_path / "drive")
    (data_directory / "cat").unlink()
    assert scan_catalog(catalog).shared.keys() == {"dog"}


def test_empty_directory_without_a_recorded_identity_withdraws_nothing(
    data_directory, start_catalog, tmp_path
):
    assert start_catalog().inventory().version  # a new node
    write_images(data_directory / "cat", range(12))
    start_catalog()
    (tmp_path / "catalog/source.json").unlink()  # as after an upgrade
    shutil.rmtree(data_directory / "cat")
    assert start_catalog().inventory().version == ""


def test_ambiguous_source_names_the_setting_to_change(data_directory, start_catalog):
    write_images(data_directory / "train/cat", range(3))
    for number in range(3):
        write_file(data_directory / f"train/cat/{number}.txt", f"note {number}")
    assert "set data.kind" in start_catalog(data_directory / "train").inventory().problem
    assert start_catalog(data_directory / "train", kind="text").inventory().skipped_count == 3


@pytest.mark.parametrize(
    "modify_file",
    [lambda path: path.unlink(), lambda path: write_file(path, encode_image(generate_pixels(99)))],
)
def test_file_changed_after_scan_is_detected_on_read(data_directory, start_catalog, modify_file):
    files = write_images(data_directory / "cat", range(3))
    catalog = start_catalog()
    samples = catalog.select_samples(IMAGE_RECIPE, b"", part="all", shared=False)
    samples.read_batch(np.arange(3))
    before = catalog.inventory().version
    modify_file(files[1])
    with pytest.raises(StorageError, match=r"0001\.png") as error_info:
        samples.read_batch(np.arange(3))
    assert "0001.png" not in str(to_session_error(error_info.value))  # peers are told no path
    assert scan_catalog(catalog, []).version != before
    with pytest.raises(StorageError, match="removed or changed"):
        samples.read_batch(np.array([1]))
    assert np.array_equal(samples.read_batch(np.array([2]))[0], generate_pixels(2))


@pytest.mark.parametrize("name", ["index.db", "decoded.db", "ledger.db"])
@pytest.mark.parametrize("corruption_offset", [0, 4096, 8192])
def test_corrupt_database_is_replaced(
    data_directory, start_catalog, tmp_path, name, corruption_offset
):
    write_images(data_directory / "cat", range(25))
    catalog = start_catalog()
    read_all_samples(catalog)
    catalog.close()
    path = tmp_path / "catalog" / name
    write_file(path, path.read_bytes()[:corruption_offset].ljust(path.stat().st_size, b"\xa5"))
    write_images(data_directory / "cat", [25])
    assert to_sorted_bytes(read_all_samples(start_catalog())) == to_sorted_bytes(
        map(generate_pixels, range(26))
    )


def test_corrupt_index_value_is_detected_on_read(data_directory, start_catalog, tmp_path):
    write_images(data_directory / "cat", range(25))
    catalog = start_catalog()
    before = get_sample_keys(catalog, "train", shared=True)
    with closing(sqlite3.connect(tmp_path / "catalog/index.db")) as index, index:
        index.execute("UPDATE segments SET members = zeroblob(length(members))")
    with pytest.raises(DamagedDataError, match="damaged"):
        get_sample_keys(catalog, "train")
    write_images(data_directory / "cat", [25])
    assert scan_catalog(catalog, []).labels == {"cat": 26}
    assert get_sample_keys(catalog, "train", shared=True) == before


def test_scan_resumes_after_full_disk(data_directory, start_catalog):
    write_images(data_directory / "cat", range(3))
    catalog = start_catalog()
    added = write_images(data_directory / "cat", [3])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with pytest.raises(StorageError, match="disk"):
            scan_catalog(catalog, added)
        batch = read_all_samples(catalog)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(batch) == 3
    assert scan_catalog(catalog, []).labels == {"cat": 4}


def test_scan_recovers_after_sigkill(data_directory, start_catalog, tmp_path):
    write_images(data_directory / "cat", range(12))
    start_catalog().close()
    images = np.random.default_rng(0).integers(0, 256, (8000, 8, 8, 3), np.uint8)
    np.savez_compressed(data_directory / "more.npz", x=images, y=np.arange(len(images)) % 2)
    script = f"""
import os, pathlib
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import DataOptions
directory = pathlib.Path({str(tmp_path)!r})
for progress in Catalog(DataOptions(path=directory / "data"), directory / "catalog").scan_files():
    if progress > 0:
        os.kill(os.getpid(), {signal.SIGKILL:d})
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    assert start_catalog().inventory().labels == {"0": 4000, "1": 4000, "cat": 12}


def test_cache_respects_size_limit_and_drops_removed_samples(
    data_directory, start_catalog, tmp_path
):
    files = write_images(data_directory / "cat", range(40))
    catalog = start_catalog(cache_mb=1)
    large_recipe = Recipe(kind="image", shape=(128, 128, 3))
    samples = catalog.select_samples(large_recipe, b"", part="all", shared=False)
    first_pass, second_pass = (
        [samples.read_batch(np.array([row])) for row in range(40)] for _ in range(2)
    )
    assert np.array_equal(first_pass, second_pass)
    cache = tmp_path / "catalog/decoded.db"
    assert 2**19 < cache.stat().st_size <= 2**20
    files[0].unlink()
    scan_catalog(catalog)
    with closing(sqlite3.connect(cache)) as connection:
        cached_keys = {key for (key,) in connection.execute("SELECT key FROM decoded")}
    assert samples.keys[0] not in cached_keys
    assert samples.keys[1] in cached_keys


@pytest.mark.parametrize(
    ("recipe", "expected_message"),
    [
        (TEXT_RECIPE, "kind text"),
        (Recipe(kind="image", shape=(8, 8)), "not valid"),
        (Recipe(kind="image", shape=(9999, 9999, 3)), "not valid"),
    ],
)
def test_incompatible_recipe_is_rejected(data_directory, start_catalog, recipe, expected_message):
    write_images(data_directory / "cat", [0])
    with pytest.raises(InvalidInputError, match=expected_message):
        start_catalog().select_samples(recipe, b"", part="all", shared=False)


@pytest.mark.parametrize(
    ("modules", "heavy_modules"),
    [
        ("inventory writer", "numpy"),
        ("catalog inputs augmentation", "PIL soundfile soxr tokenizers"),
    ],
)
def test_heavy_libraries_are_imported_lazily(modules, heavy_modules):
    imports = ", ".join(f"opl.trainers.data.{name}" for name in modules.split())
    command = [sys.executable, "-c", f"import sys, {imports}; print(*sys.modules)"]
    assert not set(subprocess.check_output(command, text=True).split()) & set(heavy_modules.split())
