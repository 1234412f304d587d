"""Indexing and reading `.npz` archives."""

import numpy as np
import pytest

from opl.trainers.core.model import Recipe
from tests.trainers.data.sample_files import (
    IMAGE_RECIPE,
    TEXT_RECIPE,
    build_tokenizer,
    generate_pixels,
    read_all_samples,
    scan_catalog,
    to_sorted_bytes,
)

IMAGES = np.stack([generate_pixels(seed) for seed in range(6)])
LABELS = np.arange(6) % 2


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "x", [IMAGES, np.asfortranarray(IMAGES), IMAGES.transpose(0, 3, 1, 2), IMAGES / 255]
)
def test_images_are_read_in_any_storage_layout(data_directory, start_catalog, save, x):
    save(data_directory / "set.npz", x=x, y=LABELS, classes=["Cat", "dog"])
    catalog = start_catalog(data_directory / "set.npz")
    assert catalog.inventory().labels == {"cat": 3, "dog": 3}
    assert np.array_equal(read_all_samples(catalog, IMAGE_RECIPE), [*IMAGES[::2], *IMAGES[1::2]])


@pytest.mark.parametrize(
    "y",
    [
        LABELS,
        LABELS * 1.0,
        LABELS[:, None],
        np.eye(2)[LABELS],
        LABELS.astype("S1"),
        ["00", "1"] * 3,
    ],
)
def test_numeric_labels_are_normalised(data_directory, start_catalog, y):
    np.savez(data_directory / "set.npz", x=IMAGES[..., 0], y=y)
    inventory = start_catalog().inventory()
    assert (inventory.labels, inventory.schema_.shape) == ({"0": 3, "1": 3}, (8, 8, 1))


@pytest.mark.parametrize(
    ("arrays", "expected_message"),
    [
        ({"x": IMAGES}, "no array named y"),
        ({"images": IMAGES, "y": LABELS}, "no array named x"),
        ({"x": IMAGES, "y": LABELS[:5]}, "expected one label for each of 6 samples"),
        ({"x": IMAGES, "y": LABELS - 1, "classes": ["a", "b"]}, "indices from 0 to 1"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "array of object"),
        ({"x": IMAGES, "y": LABELS * np.nan}, "missing values"),
        ({"x": IMAGES - 128.0, "y": LABELS}, "save images as uint8"),
        ({"x": IMAGES[:0], "y": LABELS[:0]}, "no samples"),
        ({"x": np.zeros((6, 300_000), np.uint8), "y": LABELS}, "4096 columns"),
        ({"x": np.zeros((6, 300, 300, 3), np.uint8), "y": LABELS}, "raise data.cache_mb"),
    ],
)
def test_invalid_archive_reports_its_cause(data_directory, start_catalog, arrays, expected_message):
    np.savez_compressed(data_directory / "set.npz", **arrays)
    assert expected_message in start_catalog(cache_mb=1).inventory().problem


def test_replaced_archive_frees_its_cache_space(data_directory, start_catalog):
    catalog = start_catalog(cache_mb=1)
    for seed in range(2):
        x = np.stack([generate_pixels(seed * 9 + n, 200) for n in range(6)])
        np.savez_compressed(data_directory / "set.npz", x=x, y=LABELS)
        scan_catalog(catalog)
        assert to_sorted_bytes(
            read_all_samples(catalog, Recipe(kind="image", shape=(200, 200, 3)))
        ) == to_sorted_bytes(x)


def test_rows_and_text_are_read(data_directory, start_catalog):
    np.savez(data_directory / "set.npz", x=np.arange(12, dtype=">i2").reshape(6, 2), y=LABELS * 0)
    assert read_all_samples(start_catalog()).ravel().tolist() == list(range(12))
    np.savez(data_directory / "set.npz", x=["red blue", "green"], y=[0, 1])
    assert read_all_samples(
        start_catalog(), TEXT_RECIPE, tokenizer_json=build_tokenizer()
    ).tolist() == [
        [2, 4, 0, 0],
        [3, 0, 0, 0],
    ]


def test_overlapping_shuffled_windows_share_a_split(data_directory, start_catalog):
    starts = np.array([1000 * recording + 5 * hop for recording in range(40) for hop in range(5)])
    x = np.random.default_rng(0).permutation(starts)[:, None, None] + np.arange(16.0)[:, None]
    np.savez(data_directory / "set.npz", x=x, y=np.zeros(len(x)))
    catalog = start_catalog()
    train, held_out = (read_all_samples(catalog, part=part) for part in ("train", "held_out"))
    assert len(held_out) == 20
    assert not set(train.ravel()) & set(held_out.ravel())
