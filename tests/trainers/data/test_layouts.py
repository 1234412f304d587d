"""Finding the splits and labels of data sets as other tools export them."""

import json
import os
import random

import numpy as np
import pytest

from opl.trainers.data import dataset_layout
from opl.trainers.data.inputs import read_inputs
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.writer import add_sample
from tests.trainers.data.sample_files import (
    IMAGE_RECIPE,
    encode_image,
    generate_pixels,
    scan_catalog,
    write_file,
)

LABELS = ("oak", "elm")


def write_tree(root, files):
    """Write `files`, a dictionary of contents by name in which None stands for an image."""
    for seed, (name, content) in enumerate(files.items()):
        write_file(root / name, encode_image(generate_pixels(seed)) if content is None else content)


def expand_names(template, count=3):
    """Return `count` images of each label, named by `template`. `number` counts all of them."""
    return {
        template.format(label=label, index=index, number=count * position + index): None
        for position, label in enumerate(LABELS)
        for index in range(count)
    }


def format_rows(header, template, count=3):
    return "\n".join([header, *expand_names(template, count)]).lstrip()


def build_edge_impulse_manifest(split, count):
    files = [
        {"path": name, "name": "x", "category": split, "label": {"type": "label", "label": label}}
        for label in LABELS
        for name in (f"{split}{LABELS.index(label) * count + index}.png" for index in range(count))
    ]
    return json.dumps({"version": 1, "files": files})


ONE_HOT_ROWS = "filename, oak, elm\n" + "".join(
    f"{n}.png, {int(n < 3)}, {int(n >= 3)}\n" for n in range(6)
)
# Each has three training images of each label, and two test images if the name says so.
LAYOUTS = {
    "roboflow with test": {
        **expand_names("train/{label}/{index}.png"),
        **expand_names("valid/{label}/{index}.png", 1),
        **expand_names("test/{label}/{index}.png", 2),
        "README.roboflow.txt": "Exported on a Monday",
        "data.yaml": "nc: 2",
    },
    "doubly nested with test": {
        **expand_names("seg_train/seg_train/{label}/{index}.png"),
        **expand_names("seg_test/seg_test/{label}/{index}.png", 2),
    },
    "wrapped with test": {
        **expand_names("Trees v2/Training Set/{label}/{index}.png"),
        **expand_names("Trees v2/Test Set/{label}/{index}.png", 2),
    },
    "splits in labels with test": {
        **expand_names("{label}/train/{index}.png"),
        **expand_names("{label}/eval/{index}.png", 2),
    },
    "split and label in one name with test": {
        **expand_names("{label}_train/{index}.png"),
        **expand_names("{label}_test/{index}.png", 2),
    },
    "qualified split name with test": {
        **expand_names("train_cleaned/{label}/{index}.png"),
        **expand_names("test/{label}/{index}.png", 2),
    },
    "directories and a manifest with test": {
        **expand_names("Train/{label}/a{number}.png"),
        **expand_names("Test/b{number}.png", 2),
        "Test.csv": format_rows("path,label", "Test/b{number}.png,{label}", 2),
    },
    "folds": expand_names("Fold {index}/{label}/{index}.png"),
    "roboflow names": expand_names("{label}-{index}_png.rf.0c{number}f.png"),
    "manifest with numbers and without a header": {
        **expand_names("images/a{number}.png"),
        "annotations.txt": format_rows("", "a{number}.png\t{label}\t{index}\t64"),
    },
    "only train": expand_names("train/{label}/{index}.png"),
    "container": expand_names("tree_photos/{label}/{index}.png"),
    "dotted names with test": {
        **expand_names("training/{label}.a{index}.ingestion-7f.png"),
        **expand_names("testing/{label}.b{index}.ingestion-7f.png", 2),
    },
    "numbered names": expand_names("{label} ({index}).png"),
    "numbered names in a container": expand_names("images/{label}_{index}.png"),
    "edge impulse with test": {
        **expand_names("training/training{number}.png"),
        **expand_names("testing/testing{number}.png", 2),
        "training/info.labels": build_edge_impulse_manifest("training", 3),
        "testing/info.labels": build_edge_impulse_manifest("testing", 2),
    },
    "one-hot": {**expand_names("train/{number}.png"), "train/_classes.csv": ONE_HOT_ROWS},
    "kaggle": {
        **expand_names("train_images/{number}.png"),
        **expand_names("test_images/{number}.png", 2),
        "train.csv": format_rows("id,variety", "{number},{label}"),
        "sample_submission.csv": format_rows("id,variety", "{number},oak", 2),
    },
    "hugging face with test": {
        **expand_names("data/train/{number}.png"),
        **expand_names("data/test/{number}.png", 2),
        "data/train/metadata.jsonl": format_rows(
            "", '{{"file_name": "{number}.png", "label": "{label}"}}'
        ),
        "data/test/metadata.csv": format_rows("file_name,label", "{number}.png,{label}", 2),
    },
    "urbansound": {
        **expand_names("audio/fold{index}/{number}-0.png"),
        "metadata/all.csv": format_rows(
            "slice_file_name,fold,classID,class", "{number}-0.png,{index},7,{label}"
        )
        + "\nabsent.png,1,7,oak",
    },
    "split column with test": {
        **expand_names("images/a{number}.png"),
        **expand_names("images/b{number}.png", 2),
        "index.csv": format_rows("path;species;set", "C:\\images\\a{number}.png;{label};train")
        + "\n"
        + format_rows("", "C:\\images\\b{number}.png;{label};test", 2),
    },
    "lists without a header with test": {
        **expand_names("images/a{number}.png"),
        **expand_names("images/b{number}.png", 2),
        "train.txt": format_rows("", "images/a{number}.png {label}"),
        "test.txt": format_rows("", "images/b{number}.png {label}", 2),
    },
    "directories beside numbered labels": {
        **expand_names("{label}/{number}.png"),
        "labels.csv": "file,label\n" + "".join(f"{n}.png,{n // 3}\n" for n in range(6)),
    },
    "sidecars": {
        **expand_names("{label}/{index}.png"),
        "oak/0.json": json.dumps({"shapes": [{"x": n * n % 7} for n in range(30)]}),
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_gives_labels_and_splits(data_directory, start_catalog, name):
    write_tree(data_directory, LAYOUTS[name])
    catalog = start_catalog()
    inventory = catalog.inventory()
    assert (inventory.labels, inventory.skipped) == ({"elm": 3, "oak": 3}, ())
    assert inventory.inferred["labels"].startswith("from ")

    added_paths = [
        add_sample(
            DataOptions(path=data_directory), label, encode_image(generate_pixels(90)), ".png"
        )
        for label in ("oak", "train", "test")
    ]
    expected_counts = {"elm": 3, "oak": 4, "test": 1, "train": 1}
    assert scan_catalog(catalog, added_paths).labels == expected_counts
    assert scan_catalog(catalog).labels == expected_counts

    test_counts = start_catalog(split="test").inventory().labels
    assert test_counts == ({"elm": 2, "oak": 2} if name.endswith("with test") else {})
    inputs = list(read_inputs(data_directory, IMAGE_RECIPE, b"", DataOptions()))
    assert [entry.error for entry in inputs] == [""] * (
        list(LAYOUTS[name].values()).count(None) + 3
    )


@pytest.mark.parametrize(
    "labels", [("bus", "train"), ("train",), ("invalid", "valid"), ("images",), ("raw meat",)]
)
def test_label_may_have_the_name_of_a_split(data_directory, start_catalog, labels):
    write_tree(data_directory, {f"{label}/{n}.png": None for label in labels for n in range(2)})
    assert start_catalog().inventory().labels == dict.fromkeys(labels, 2)


@pytest.mark.parametrize(
    ("files", "setting", "value", "expected_counts"),
    [
        (
            {"training/1.png": None, "testing/1.png": None},
            "layout",
            "directories",
            {"testing": 1, "training": 1},
        ),
        (
            {"images/1.png": None, "labels/1.png": None},
            "layout",
            "directories",
            {"images": 1, "labels": 1},
        ),
        (
            expand_names("{index}_ann_{label}.png"),
            "label_pattern",
            r"_([a-z]+)\.",
            {"elm": 3, "oak": 3},
        ),
        (
            {
                **expand_names("images/{number}.png"),
                "list.csv": format_rows("file,tree,site", "{number}.png,{label},a"),
            },
            "label_column",
            "tree",
            {"elm": 3, "oak": 3},
        ),
        (
            dict.fromkeys(("may.csv", "june.csv"), "size,kind\n1,a\n5,b\n2,a\n"),
            "layout",
            "file_names",
            {"june": 3, "may": 3},
        ),
    ],
)
def test_ambiguous_layout_names_its_setting(
    data_directory, start_catalog, files, setting, value, expected_counts
):
    write_tree(data_directory, files)
    assert f"data.{setting}" in start_catalog().inventory().problem
    assert start_catalog(**{setting: value}).inventory().labels == expected_counts


def test_omissions_are_listed(data_directory, start_catalog):
    write_tree(
        data_directory,
        expand_names("train/{label}/{index}.png") | expand_names("val/{label}/0.png"),
    )
    (data_directory / "train/ash").mkdir()
    (data_directory / "train/fir").symlink_to("/media/absent")
    catalog = start_catalog()
    reasons = {
        os.path.relpath(skip.path, data_directory): skip.reason
        for skip in catalog.inventory().skipped
    }
    assert sorted(reasons) == ["train/ash", "train/fir"]
    assert "/media/absent, which does not exist" in reasons["train/fir"]
    path = write_file(data_directory / "train/ash/1.png", encode_image(generate_pixels(50)))
    assert scan_catalog(catalog, [path]).skipped_count == 1


def test_manifest_faults_are_listed(data_directory, start_catalog):
    rows = "filename,oak,elm,Unlabeled\n0.png,1,0,0\n1.png,1,1,0\n2.png,0,0,1\n"
    rows += "3.png,0,1,0\n3.png,1,0,0\n"
    write_tree(
        data_directory, {**expand_names("{number}.png"), "_classes.csv": rows + "4.png,0,1,0"}
    )
    inventory = start_catalog().inventory()
    assert inventory.labels == {"elm": 1, "oak": 1}
    assert [skip.reason for skip in inventory.skipped] == [
        "a sample takes one label, got 'oak', 'elm'",
        "file has no label in _classes.csv",
        "manifest gives the file both labels 'elm' and 'oak'",
        "file is not listed in _classes.csv",
    ]


def test_one_changed_file_lists_no_directory_of_samples(data_directory, start_catalog, monkeypatch):
    rows = format_rows("image,label", "{number}.png,{label}", 8)
    write_tree(data_directory, {**expand_names("images/{number}.png", 8), "labels.csv": rows})
    catalog = start_catalog(clock=lambda: 0)
    monkeypatch.setattr(dataset_layout, "list_directory", None)
    image_path = write_file(data_directory / "images/new.png", encode_image(generate_pixels(50)))
    assert scan_catalog(catalog, [image_path]).skipped_count == 1
    manifest_path = write_file(
        data_directory / "labels.csv", rows.replace("\n0.png,oak", "\n0.png,elm") + "\nnew.png,ash"
    )
    assert scan_catalog(catalog, [manifest_path]).labels == {"ash": 1, "elm": 9, "oak": 7}


@pytest.mark.parametrize("name", LAYOUTS)
def test_result_does_not_depend_on_the_order_of_arrival(
    tmp_path, data_directory, start_catalog, name
):
    write_tree(tmp_path / "source", LAYOUTS[name])
    names = list(LAYOUTS[name])
    random.Random(name).shuffle(names)
    catalog = start_catalog()
    for file_name in names:
        path = write_file(
            data_directory / file_name, (tmp_path / "source" / file_name).read_bytes()
        )
        inventory = scan_catalog(catalog, [path])
    assert (inventory.labels, inventory.skipped) == ({"elm": 3, "oak": 3}, ())


def test_tables_and_archives_named_after_splits(data_directory, start_catalog):
    for name, count in (("wine_train", 6), ("wine_test", 2)):
        np.savez(
            data_directory / name, x=np.random.default_rng(count).random((count, 2)), y=[1] * count
        )
    assert start_catalog().inventory().labels == {"1": 6}
    assert start_catalog(split="test").inventory().labels == {"1": 2}
    assert start_catalog(split="all").inventory().labels == {"1": 8}
    path = write_file(
        data_directory / "rows.csv", "a,Usage,label\n4,Training,x\n1,PublicTest,y\n3,Training,z\n"
    )
    assert start_catalog(path).inventory().labels == {"x": 1, "z": 1}
    assert start_catalog(path, split="test").inventory().labels == {"y": 1}
    assert "data.split" in start_catalog(path, split="validation").inventory().problem


def test_numbered_parts_of_a_download_are_not_labels(data_directory, start_catalog):
    manifest = format_rows("image_id,dx,site", "leaf{number},{label},north")
    images = expand_names("survey_images_part_{index}/leaf{number}.png")
    write_tree(data_directory, {**images, "metadata.csv": manifest})
    assert "set data.label_column to one of 'dx', 'site'" in start_catalog().inventory().problem
    assert start_catalog(label_column="dx").inventory().labels == {"elm": 3, "oak": 3}
