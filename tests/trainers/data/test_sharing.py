"""The held-out split, and the rule that no difference of shared views is based on few samples."""

import itertools
import random
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from opl.trainers.core.model import Recipe
from opl.trainers.data import inventory_builder, views
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.database import append_checksum
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.ledger import PrivacyLedger
from opl.trainers.data.writer import add_sample
from tests.trainers.data.sample_files import (
    encode_image,
    encode_npy,
    generate_pixels,
    get_sample_keys,
    read_all_samples,
    scan_catalog,
    write_file,
    write_images,
)

NUMBER_RECIPE = Recipe(kind="rows", shape=(1,))


def write_numbers(directory, numbers):
    return [
        write_file(directory / f"{number:04}.npy", encode_npy(np.array([number], np.float32)))
        for number in numbers
    ]


def read_in_order(catalog, label, part="all", shared=False):
    samples = catalog.select_samples(NUMBER_RECIPE, b"", part=part, shared=shared, labels=[label])
    return samples.read_batch(np.arange(len(samples.keys))).ravel().astype(int).tolist()


def read_numbers(catalog, label, part, shared):
    numbers = read_in_order(catalog, label, part, shared)
    assert not shared or len(set(numbers)) == len(numbers)
    return frozenset(numbers)


class ViewRecorder:
    """Checks each shared view of `cat` against the earlier ones."""

    def __init__(self, catalog):
        self.catalog = catalog
        self.views = {"train": [], "all": []}
        self.record_view([])

    def record_view(self, changed_paths):
        """Scan, and return the number of shared samples."""
        inventory = scan_catalog(self.catalog, changed_paths)
        for part, old_views in self.views.items():
            view = get_sample_keys(self.catalog, part, shared=True)
            assert view <= get_sample_keys(self.catalog, part)
            if view and view not in old_views:
                assert all(len(view ^ old_view) >= 10 for old_view in [set(), *old_views])
                old_views.append(view)
        return inventory.shared.get("cat", 0)

    def remove_files(self, paths):
        for path in paths:
            path.unlink()
        return self.record_view(paths)

    def get_membership_matrix(self):
        keys = sorted(set().union(*self.views["train"]))
        return np.array([[key in view for key in keys] for view in self.views["train"]], float)


def compute_max_leverage(matrix):
    """A combination of the rows that has at most k columns gives one a leverage of 1/k or more."""
    return np.diag(np.linalg.pinv(matrix, 1e-9) @ matrix).max()


@pytest.mark.parametrize("seed", range(4))
def test_shared_views_are_equal_or_differ_by_ten_samples(
    data_directory, start_catalog, tmp_path, monkeypatch, seed
):
    if seed % 2:  # treat these labels as large ones are, segment by segment
        monkeypatch.setattr(views, "_SEGMENT_SAMPLES", 3)
        monkeypatch.setattr(views, "_SAMPLES_PER_CHANGE", 2)
    rng = random.Random(seed)
    counter = itertools.count()
    labels = ["cat", "dog"]
    files = {}  # path to the number that it holds
    removed = []
    share = None

    def add_file(label, number, name=None):
        path = data_directory / label / (name or f"{next(counter):04}.npy")
        files[write_file(path, encode_npy(np.array([number], np.float32)))] = number
        return path

    def remove_random_file():
        path = rng.choice(sorted(files))
        path.unlink()
        removed.append((path.parent.name, files.pop(path)))
        return path

    for label in labels * 30:
        add_file(label, next(counter))
    catalog = start_catalog()
    exposed_views = {(label, part): set() for label in labels for part in ("train", "all")}
    versions = {}
    for _ in range(45):
        changed_paths = []
        action = rng.choice(
            ["add", "add", "remove", "edit", "relabel", "restore", "copy", "restart"]
        )
        for _ in range(rng.choice([1, 1, 2, 14] if action == "add" else [1, 1, 3])):
            if action == "add":
                changed_paths += [add_file(labels[rng.random() < 0.3], next(counter))]
            elif action == "remove":
                changed_paths += [remove_random_file()]
            elif action == "edit":
                path = remove_random_file()
                changed_paths += [path]
                add_file(path.parent.name, next(counter), path.name)
            elif action == "relabel":
                changed_paths += [
                    remove_random_file(),
                    add_file(rng.choice(labels), removed[-1][1]),
                ]
            elif action == "restore" and removed:
                changed_paths += [add_file(*removed.pop())]
            elif action == "copy":
                changed_paths += [add_file(rng.choice(labels), rng.choice(sorted(files.values())))]
        if action == "restart":
            if rng.random() < 0.5:
                write_file(tmp_path / "catalog/index.db", b"damaged" * 1000)
            share = rng.choice([None, None, ("cat",)])
            catalog = start_catalog(share=share)
        inventory = scan_catalog(catalog, changed_paths)

        shared_views = []
        for label in labels:
            expected_numbers = {
                number for path, number in files.items() if path.parent.name == label
            }
            assert read_numbers(catalog, label, "all", shared=False) == expected_numbers
            for part in ("train", "all"):
                view = read_numbers(catalog, label, part, shared=True)
                assert view <= expected_numbers
                assert len(view) >= 10 or not view
                assert not view or share is None or label in share
                assert all(
                    len(view ^ old_view) >= 10 for old_view in exposed_views[label, part] - {view}
                )
                exposed_views[label, part].add(view)
            assert inventory.shared.get(label, 0) == len(view)
            unshared_count = len(expected_numbers - view) if share is None or label in share else 0
            assert inventory.unshared.get(label, 0) == unshared_count
            label_files = sorted(path for path in files if path.parent.name == label)
            assert inventory.labels.get(label, 0) == len(label_files)
            assert read_in_order(catalog, label) == [files[path] for path in label_files]
            shared_views.append(view)
        assert versions.setdefault(inventory.shared_version, shared_views) == shared_views
    assert len(exposed_views["cat", "train"]) >= 5


@pytest.mark.parametrize("part", ["train", "held_out"])
@pytest.mark.parametrize("first_count", [20, 10])
def test_label_of_twenty_stays_shared_after_a_deletion(
    data_directory, start_catalog, part, first_count
):
    files = write_numbers(data_directory / "cat", range(first_count))
    recorder = ViewRecorder(start_catalog())
    for number in range(first_count, 20):
        files += write_numbers(data_directory / "cat", [number])
        recorder.record_view(files[-1:])
    number = min(read_numbers(recorder.catalog, "cat", part, shared=True))
    assert recorder.remove_files([files[number]]) >= 10


@pytest.mark.parametrize("batch_size", [1, 30])
@pytest.mark.parametrize("is_run", [False, True])
def test_deleting_30_of_300_leaves_250_shared(data_directory, start_catalog, is_run, batch_size):
    files = write_images(data_directory / "cat", range(300))
    recorder = ViewRecorder(start_catalog())
    paths = files[100:130] if is_run else random.Random(0).sample(files, 30)
    for start in range(0, 30, batch_size):
        assert recorder.remove_files(paths[start : start + batch_size]) >= 250
    matrix = recorder.get_membership_matrix()
    assert compute_max_leverage(matrix) < 0.99  # no combination isolates a sample
    rng = np.random.default_rng(0)
    coefficients = rng.integers(-2, 3, (20_000, len(matrix)))
    coefficients *= rng.random(coefficients.shape) < 4 / len(matrix)
    coefficients[:, 0] -= coefficients.sum(axis=1)  # cancels the samples that are in all views
    supports = np.count_nonzero(coefficients @ matrix, axis=1)
    assert supports[supports > 0].min() >= 10


def test_sharing_degrades_gradually_under_single_deletions(data_directory, start_catalog):
    files = write_images(data_directory / "cat", range(100))
    recorder = ViewRecorder(start_catalog())
    random.Random(0).shuffle(files)
    while len(files) > 30:
        assert recorder.remove_files([files.pop()]) >= len(files) - 24
    assert compute_max_leverage(recorder.get_membership_matrix()) < 0.99


@pytest.mark.parametrize("batch_size", [1, 10])
@pytest.mark.parametrize("cat_count", [0, 14, 95])
def test_ten_relabelled_samples_are_shared_under_the_new_label(
    data_directory, start_catalog, cat_count, batch_size
):
    files = write_numbers(data_directory / "dog", range(40))
    write_numbers(data_directory / "cat", range(100, 100 + cat_count))
    (data_directory / "cat").mkdir(exist_ok=True)
    catalog = start_catalog()
    for start in range(0, 10, batch_size):
        paths = files[start : start + batch_size]
        paths += [path.rename(data_directory / "cat" / path.name) for path in paths]
        inventory = scan_catalog(catalog, paths)
        assert not read_numbers(catalog, "dog", "all", shared=True) & set(range(start + batch_size))
        if start + batch_size < 10:
            assert (inventory.unshared["cat"], inventory.needed["cat"]) == (start + 1, 9 - start)
    assert read_numbers(catalog, "cat", "all", shared=True) >= set(range(10))


@pytest.mark.parametrize("moved_count", [10, 12, 25])
def test_views_of_two_labels_do_not_isolate_a_relabelled_sample(
    data_directory, start_catalog, moved_count
):
    files = write_numbers(data_directory / "dog", range(100))
    before = read_numbers(start_catalog(), "dog", "train", shared=True)
    (data_directory / "cat").mkdir()
    for path in files[:moved_count]:
        path.rename(data_directory / "cat" / path.name)
    catalog = start_catalog()
    dog, cat = (read_numbers(catalog, label, "train", shared=True) for label in ("dog", "cat"))
    assert len(cat) >= 10
    assert len(before ^ (dog | cat)) >= 10


def test_tokens_and_label_versions_follow_their_changes(data_directory, start_catalog):
    files = write_numbers(data_directory / "cat", range(40))
    write_numbers(data_directory / "dog", range(100, 120))

    def get_values(**options):
        catalog = start_catalog(**options)
        inventory = catalog.inventory()
        local, shared = (catalog.get_label_versions(shared) for shared in (False, True))
        tokens = [inventory.removal_token, inventory.shared_removal_token]
        return np.array([*tokens, local["cat"], shared["cat"], local["dog"], shared.get("dog")])

    values = [get_values(), get_values()]
    (new_file,) = write_numbers(data_directory / "cat", [40])
    values.append(get_values())
    for path in (new_file, files[0]):
        path.unlink()
        values.append(get_values())
    values.append(get_values(share=["cat"]))
    changes = [np.flatnonzero(old != new).tolist() for old, new in itertools.pairwise(values)]
    assert changes == [[], [2], [0, 2], [0, 1, 2, 3], [1, 5]]


def test_ledger_of_format_1_keeps_its_splits_and_blocks(data_directory, start_catalog, tmp_path):
    files = write_numbers(data_directory / "cat", range(45))
    with closing(Catalog(DataOptions(path=data_directory), tmp_path / "other")) as catalog:
        scan_catalog(catalog)
        keys = catalog.select_samples(NUMBER_RECIPE, b"", part="all", shared=False).keys
    # Three blocks of 13 with one held-out sample each, and six samples that were never shared.
    entries = np.array(
        [(key, 1 + (row % 13 == 12), (row // 13 + 1) % 4) for row, key in enumerate(keys)],
        [("key", "<i8"), ("split", "u1"), ("block", "<i4")],
    )
    (tmp_path / "catalog").mkdir()
    with closing(sqlite3.connect(tmp_path / "catalog/ledger.db")) as ledger, ledger:
        ledger.execute("CREATE TABLE labels (label TEXT PRIMARY KEY, entries BLOB)")
        content = append_checksum(np.sort(entries, order="key").tobytes())
        ledger.execute("INSERT INTO labels VALUES ('cat', ?)", (content,))
        ledger.execute("PRAGMA user_version = 1")
    catalog = start_catalog()
    assert read_numbers(catalog, "cat", "held_out", shared=False) == {12, 25, 38}
    assert read_numbers(catalog, "cat", "all", shared=True) == set(range(39))
    files[0].unlink()
    view = read_numbers(start_catalog(), "cat", "train", shared=True)
    assert len(view) >= 30
    blocks = [set(range(start, start + 12)) for start in (0, 13, 26)]
    for block_count in (1, 2, 3):
        for old_blocks in itertools.combinations(blocks, block_count):
            assert len(view ^ set().union(*old_blocks)) >= 10


def test_label_is_shared_from_ten_distinct_samples(data_directory, start_catalog):
    write_numbers(data_directory / "nine", range(9))
    write_numbers(data_directory / "ten", range(10))
    for copy in range(12):
        write_file(data_directory / f"copies/{copy}.npy", encode_npy(np.ones(1)))
    catalog = start_catalog()
    assert catalog.inventory().labels == {"copies": 12, "nine": 9, "ten": 10}
    assert catalog.inventory().shared == {"ten": 10}
    assert len(read_numbers(catalog, "ten", "train", shared=True)) == 10


def test_withdrawn_samples_are_shared_again_only_with_new_samples(data_directory, start_catalog):
    files = write_numbers(data_directory / "cat", range(100))
    catalog = start_catalog()
    files[50].unlink()
    shared = scan_catalog(catalog).shared["cat"]
    assert 85 <= shared <= 90
    write_numbers(data_directory / "cat", range(100, 105))
    assert scan_catalog(catalog).shared["cat"] == shared
    write_numbers(data_directory / "cat", range(105, 112))
    assert scan_catalog(catalog).shared["cat"] == 111


def test_column_scaling_uses_only_ten_or_more_shared_samples(data_directory, start_catalog):
    write_numbers(data_directory / "open", range(9))
    assert start_catalog().inventory().schema_.centre == ()
    write_numbers(data_directory / "open", range(9, 30))
    schema = start_catalog().inventory().schema_
    assert schema.spread in [(4,), (16,)]
    write_numbers(data_directory / "secret", range(5000, 5030))
    assert start_catalog(share=["OPEN"]).inventory().schema_ == schema


def test_column_scaling_does_not_reveal_one_outlier(data_directory, start_catalog):
    write_numbers(data_directory / "cat", range(30))
    schema = start_catalog().inventory().schema_
    write_numbers(data_directory / "cat", [1_000_000])
    assert start_catalog().inventory().schema_ == schema


@pytest.mark.parametrize("max_scaling_samples", [12, 1000])
def test_schema_does_not_depend_on_the_order_of_arrival(
    data_directory, start_catalog, tmp_path, monkeypatch, max_scaling_samples
):
    monkeypatch.setattr(inventory_builder, "_MAX_SCALING_SAMPLES", max_scaling_samples)
    rng = np.random.default_rng(0)
    catalog = start_catalog()
    for index in range(33):
        row = rng.normal(size=12) * np.logspace(-2, 3, 12) * (1 + index / 5)
        label = rng.choice(["idle", "running"])
        path = add_sample(DataOptions(path=data_directory), label, encode_npy(row), ".npy")
        schema = scan_catalog(catalog, [path]).schema_
        if index % 8 == 0:
            with closing(Catalog(DataOptions(path=data_directory), tmp_path / str(index))) as fresh:
                assert scan_catalog(fresh).schema_ == schema
    assert len(schema.spread) == 12


def test_split_is_stable_as_data_grows(data_directory, start_catalog):
    held_out = set()
    train = set()
    for start, end in itertools.pairwise([0, 10, 11, 14, 30, 31, 120, 200]):
        write_numbers(data_directory / "cat", range(start, end))
        catalog = start_catalog()
        previous_held_out = held_out
        previous_train = train
        held_out = get_sample_keys(catalog, "held_out")
        train = get_sample_keys(catalog, "train")
        assert previous_held_out <= held_out
        assert previous_train <= train
        assert len(train) >= 10
        assert abs(len(held_out) - end / 10) <= 1
        assert len(train | held_out) == end


@pytest.mark.parametrize("removed_part", ["held_out", "train"])
def test_emptied_split_is_refilled(data_directory, start_catalog, removed_part):
    files = write_numbers(data_directory / "cat", range(150))
    catalog = start_catalog()
    for number in read_numbers(catalog, "cat", removed_part, shared=False):
        files[number].unlink()
    scan_catalog(catalog)
    assert get_sample_keys(catalog, "held_out")
    assert len(get_sample_keys(catalog, "train")) >= 10


def generate_frame(scene, seed):
    noise = np.random.default_rng(seed).integers(-4, 5, (16, 16, 3))
    return (generate_pixels(scene, 16) * 0.8 + 20 + noise).astype(np.uint8)


def test_burst_frames_share_a_split(data_directory, start_catalog):
    scenes = {}
    for shots in (range(3), range(3, 5)):  # later frames join their burst
        for scene, shot in itertools.product(range(30), shots):
            image = generate_frame(scene, shot)
            scenes[image.tobytes()] = scene
            write_file(data_directory / f"cat/{scene:02}-{shot}.png", encode_image(image))
        catalog = start_catalog()
    train, held_out = (
        {scenes[image.tobytes()] for image in read_all_samples(catalog, part=part)}
        for part in ("train", "held_out")
    )
    assert len(held_out) == 3
    assert not train & held_out


def test_fixed_camera_label_has_held_out_samples(data_directory, start_catalog):
    for shot in range(100):
        write_file(data_directory / f"empty/{shot:03}.png", encode_image(generate_frame(0, shot)))
    write_images(data_directory / "cat", range(3))
    assert len(get_sample_keys(start_catalog(), "held_out")) == 10


def test_frames_added_singly_to_a_large_label_join_their_burst(data_directory, start_catalog):
    def write_frame(name, scene, shot):
        image = generate_frame(scene, shot)
        scenes[image.tobytes()] = scene
        return write_file(data_directory / f"cat/{name}.png", encode_image(image))

    scenes = {}
    for scene in range(200):
        write_frame(f"{scene:03}-0", scene, 0)
    catalog = start_catalog()
    held_out = {scenes[image.tobytes()] for image in read_all_samples(catalog, part="held_out")}
    for scene in sorted(held_out | set(range(15))):
        scan_catalog(catalog, [write_frame(f"{scene:03}-1", scene, 1)])  # the next frame
        scan_catalog(catalog, [write_frame(f"copy{scene}", scene, 0)])
    train = {scenes[image.tobytes()] for image in read_all_samples(catalog, part="train")}
    assert not train & held_out


def test_fixed_camera_keeps_held_out_runs_as_it_grows(data_directory, start_catalog):
    catalog = start_catalog()
    paths = []
    for shot in range(300):
        image = encode_image(generate_frame(0, shot))
        paths.append(write_file(data_directory / f"empty/{shot:03}.png", image))
        if shot >= 199 and shot % 3 == 2:
            scan_catalog(catalog, paths)
            paths.clear()
    assert len(get_sample_keys(catalog, "held_out")) == 30


@pytest.mark.parametrize("is_label_in_backup", [True, False])
def test_views_after_a_restore_differ_from_those_since_the_backup(
    data_directory, start_catalog, tmp_path, is_label_in_backup
):
    def restart_catalog(ledger_content):
        recorder.catalog.close()
        shutil.rmtree(tmp_path / "catalog")
        write_file(tmp_path / "catalog/ledger.db", ledger_content)
        with closing(PrivacyLedger(tmp_path / "catalog")) as ledger:
            ledger.mark_views_unknown()
        recorder.catalog = Catalog(recorder.catalog.options, tmp_path / "catalog")

    write_numbers(data_directory / "dog", range(1000, 1020))
    if is_label_in_backup:
        write_numbers(data_directory / "cat", range(100))
    recorder = ViewRecorder(start_catalog())
    backup = (tmp_path / "catalog/ledger.db").read_bytes()
    assert recorder.record_view(write_numbers(data_directory / "cat", range(120))) == 120

    # The data has survived, with one sample more than the last view had.
    write_numbers(data_directory / "cat", [120])
    restart_catalog(backup)
    assert recorder.record_view(None) == 101
    assert recorder.catalog.inventory().shared["dog"] == 20
    assert recorder.record_view(write_numbers(data_directory / "cat", [121])) == 101
    assert recorder.record_view(write_numbers(data_directory / "cat", range(122, 145))) == 145
    new_paths = write_numbers(data_directory / "fox", range(2000, 2012))
    assert scan_catalog(recorder.catalog, new_paths).shared["fox"] == 12
    recorder.catalog.close()
