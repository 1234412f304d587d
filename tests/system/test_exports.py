"""Data sets from other tools, through every command that reads them."""

import json

import numpy as np

from tests.system.driver import (
    run_cli,
    run_cli_failure,
    run_cli_json,
    start_node,
    wait_until_settled,
)
from tests.trainers.data.sample_files import encode_workbook, format_table, write_file, write_images


def generate_parts(row_count, seed):
    """The label depends on both the mass and the material, and a counter gives it away."""
    rng = np.random.default_rng(seed)
    masses = rng.choice([10, 20], row_count) + rng.normal(0, 1, row_count).round(2)
    materials = rng.choice(["steel", "brass", "nylon"], row_count)
    labels = np.where((masses > 15) & (materials != "nylon"), "reject", "accept")
    rows = sorted(
        zip(masses.tolist(), materials.tolist(), labels.tolist(), strict=True),
        key=lambda row: row[2],
    )
    return [["n", "mass", "material", "label"], *([index, *row] for index, row in enumerate(rows))]


def test_commands_agree_on_splits_and_columns(tmp_path):
    root, model_path = tmp_path / "parts", tmp_path / "parts.onnx"
    write_file(root / "train.xlsx", encode_workbook({"Parts": generate_parts(200, 0)}))
    test_path = write_file(root / "test.csv", format_table(generate_parts(60, 1)))

    for output in (run_cli("data", root), run_cli("init", tmp_path / "node", "--data", root)):
        assert "columns: mass, material (categorical)" in output
        assert "unused columns: n (clock or counter)" in output
        assert "splits: test.csv, train.xlsx; only train is read" in output
        assert "skipped" not in output

    run_cli("train", "--data", root, "--out", model_path)
    evaluation = json.loads(run_cli("evaluate", "--model", model_path, root, "--json"))
    assert sum(evaluation["counts"].values()) == 60
    assert evaluation["accuracy"] > 0.95

    new_path = write_file(tmp_path / "new.csv", "Material,mass\nNylon,20\nsteel,20\ntitanium,10\n")
    predictions = json.loads(run_cli("predict", "--model", model_path, new_path, "--json"))
    assert [entry["label"] for entry in predictions] == ["accept", "reject", "accept"]

    write_file(test_path, "mass,material\n20,steel\n")
    assert "data.split=train" in run_cli_failure("evaluate", "--model", model_path, root)


def test_samples_are_corrected_beside_a_manifest(fleet, tmp_path):
    root = tmp_path / "data"
    paths = write_images(root / "images", range(12))
    rows = [[path.name, ("oak", "elm")[index % 2]] for index, path in enumerate(paths)]
    write_file(root / "labels.csv", format_table([["image", "label"], *rows]))
    node = start_node(fleet, data__path=str(root))
    wait_until_settled(node)

    run_cli_json(node, "sample", "add", "ash", *write_images(tmp_path / "new", [20]))
    run_cli_json(node, "sample", "relabel", "ash", paths[0])
    run_cli_json(node, "sample", "delete", paths[1])
    report = wait_until_settled(node)["data"]
    assert (report["labels"], report["skipped"]) == ({"ash": 2, "elm": 5, "oak": 5}, [])


def test_samples_are_corrected_in_a_split_directory(fleet, tmp_path):
    root = tmp_path / "data"
    oak_paths = write_images(root / "train/oak", range(6))
    write_images(root / "train/elm", range(6, 12))
    test_paths = write_images(root / "test/oak", range(12, 14))
    node = start_node(fleet, data__path=str(root))
    wait_until_settled(node)

    run_cli_json(node, "sample", "relabel", "elm", oak_paths[0])
    run_cli_json(node, "sample", "relabel", "test", oak_paths[1])
    run_cli_json(node, "sample", "delete", oak_paths[2])
    report = wait_until_settled(node)["data"]
    assert (report["labels"], report["skipped"]) == ({"elm": 7, "oak": 3, "test": 1}, [])

    run_cli_json(node, "sample", "delete", "--label", "oak")
    assert wait_until_settled(node)["data"]["labels"] == {"elm": 7, "test": 1}
    assert all(path.exists() for path in test_paths)
