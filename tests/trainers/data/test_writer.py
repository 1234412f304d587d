"""Adding labelled samples to a data directory."""

import numpy as np
import pytest

from opl.protocol.errors import InvalidInputError
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.sample_lookup import IndexedSample
from opl.trainers.data.writer import add_sample, edit_samples
from tests.trainers.data.sample_files import (
    encode_image,
    encode_npy,
    generate_pixels,
    read_all_samples,
    write_file,
    write_images,
)

PNG = encode_image(generate_pixels(0))


def test_sample_is_added_to_existing_label_directory(data_directory, start_catalog):
    write_images(data_directory / "Cat", [1])
    path = add_sample(DataOptions(path=data_directory), " CAT", PNG, "png")
    assert (path.parent, path.read_bytes()) == (data_directory / "Cat", PNG)
    add_sample(
        DataOptions(path=data_directory), "../up", encode_npy(generate_pixels(2, 20)), ".npy"
    )
    assert start_catalog().inventory().labels == {"../up": 1, "cat": 2}
    assert len(list(data_directory.iterdir())) == 2


@pytest.mark.parametrize("new_label", [None, "dog"])
def test_directory_is_removed_with_its_last_added_sample(data_directory, tmp_path, new_label):
    paths = [add_sample(DataOptions(path=data_directory), "catt", PNG, "png")]
    paths.append(write_file(data_directory / "fox" / "own.png", PNG))
    samples = [
        IndexedSample(key, path.parent.name, str(path.relative_to(data_directory)), 0, False)
        for key, path in enumerate(paths)
    ]
    edit_samples(data_directory, tmp_path, samples, new_label)
    assert {path.name for path in data_directory.iterdir()} == {"fox", new_label} - {None}


def test_row_is_added_beside_tables(data_directory, start_catalog):
    table = write_file(data_directory / "rows.csv", "a,b,label\n1,2,cat\n")
    add_sample(DataOptions(path=data_directory), "dog", encode_npy(np.array([3.0, 4.0])), ".npy")
    assert read_all_samples(start_catalog()).tolist() == [[1, 2], [3, 4]]
    with pytest.raises(InvalidInputError, match="move it into a directory"):
        add_sample(DataOptions(path=table), "dog", encode_npy(np.zeros(2)), ".npy")


@pytest.mark.parametrize(
    ("label", "content", "suffix", "expected_message"),
    [
        (" ", PNG, ".png", "cannot be a label"),
        ("猫" * 128, PNG, ".png", "too long"),
        ("cat", b"", ".png", "must be 1 to .* got 0"),
        ("cat", b"words", ".png", "not a .png file"),
        ("cat", PNG, "/../x.png", "not supported"),
        ("cat", b"words", ".txt", "kind image"),
    ],
    ids=range(6),
)
def test_rejected_sample_creates_no_file(data_directory, label, content, suffix, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        add_sample(DataOptions(path=data_directory, kind="image"), label, content, suffix)
    assert not list(data_directory.iterdir())
