"""Adaptation of a model file with `opl-cli adapt`, and of a running node's served model."""

import json

import numpy as np
from PIL import Image

from opl.trainers.models.export import export_model
from opl.trainers.models.importer import import_model
from opl.trainers.models.options import RecipeOptions
from tests.distribution_shifts import (
    LABELS,
    ShiftedImages,
    apply_fog,
    get_trained_model,
    measure_accuracy,
)
from tests.hwprobe.board_emulation import write_files
from tests.system.driver import (
    get_event_details,
    get_model_labels,
    run_cli,
    run_cli_failure,
    run_cli_json,
    run_cli_unchecked,
    wait_until,
    wait_until_settled,
)

POWER_MONITOR_FILES = {
    "class/hwmon/hwmon0/name": "ina219",
    "class/hwmon/hwmon0/power1_input": "5000000",
}


def write_model_file(directory):
    path = directory / "clothes.onnx"
    path.write_bytes(export_model(get_trained_model()))
    return path


def export_served_model(node, directory):
    path = directory / "served.onnx"
    run_cli_json(node, "model", "export", path)
    return import_model(path, RecipeOptions())


def replace_data(path, images):
    """Replace the file atomically, so that a node never scans a partial one."""
    images.write_npz(path.with_name("temporary.npz")).replace(path)


def apply_thick_fog(images, _label):
    return np.uint8(200 + images * 0.15)


def test_model_file_is_adapted_with_and_without_labels(tmp_path):
    write_files(tmp_path / "sys", POWER_MONITOR_FILES)
    foggy_images = ShiftedImages(transform=apply_fog)
    foggy_path = foggy_images.write_npz(tmp_path / "foggy.npz")
    output_path = tmp_path / "out.onnx"
    command = ("adapt", "--model", write_model_file(tmp_path), "--out", output_path, "--data")
    sysfs_setting = f"hardware.sysfs_root={tmp_path / 'sys'}"
    report = json.loads(run_cli(*command, foggy_path, "--set", sysfs_setting, "--json"))
    assert report["shifts"] == ["input"]
    assert "statistics" in report["reasons"][0]
    assert report["cpu_seconds"] > 0
    assert report["energy_joules"] > 0
    assert measure_accuracy(import_model(output_path, RecipeOptions()), transform=apply_fog) > 0.78

    output_path.unlink()
    unlabelled_directory = tmp_path / "frames"
    unlabelled_directory.mkdir()
    for index, pixels in enumerate(foggy_images.images[::3, ..., 0]):
        Image.fromarray(pixels).save(unlabelled_directory / f"{index}.png")
    process = run_cli_unchecked(*command, unlabelled_directory)
    assert "no labels" in process.stderr
    assert "statistics again" in process.stdout
    assert measure_accuracy(import_model(output_path, RecipeOptions()), transform=apply_fog) > 0.75

    renamed_images = ShiftedImages(label_mapping={label: f"other {label}" for label in LABELS})
    renamed_path = renamed_images.write_npz(tmp_path / "renamed.npz")
    assert "labels are coat, dress" in run_cli_failure(*command, renamed_path)


def test_node_adapts_to_drift_and_not_to_unshifted_samples(fleet, tmp_path):
    data_path = ShiftedImages(start=400, count=60).write_npz(tmp_path / "own.npz")
    node = fleet.add_node(
        {
            "model.source": str(write_model_file(tmp_path)),
            "learning.max_steps": 0,
            "data.path": str(data_path),
        }
    )
    node.start()
    wait_until(lambda: get_model_labels(node) and wait_until_settled(node))

    replace_data(data_path, ShiftedImages(start=400, count=120))
    wait_until(lambda: wait_until_settled(node)["data"]["labels"]["coat"] == 120)
    assert not get_event_details(node, "adaptation")

    replace_data(data_path, ShiftedImages(start=400, count=150, transform=apply_thick_fog))
    (detail,) = wait_until(lambda: get_event_details(node, "adaptation"))
    assert detail.startswith("input shift")
    assert "is served" in detail
    assert "adapted to input shift" in get_event_details(node, "promotion")[-1]
    assert measure_accuracy(export_served_model(node, tmp_path), transform=apply_thick_fog) > 0.75

    report = run_cli_json(node, "adapt")
    assert (report["shifts"], report["served"]) == ([], False)


def test_node_without_data_trains_a_block_with_its_neighbour(fleet, tmp_path):
    data_path = ShiftedImages(transform=apply_thick_fog).write_npz(tmp_path / "neighbour.npz")
    neighbour = fleet.add_node({"learning.enabled": False, "data.path": str(data_path)})
    neighbour.start()
    learner = fleet.add_node(
        {
            "model.source": str(write_model_file(tmp_path)),
            "learning.blocks": [],
            "learning.max_steps": 25,
        }
    )
    learner.start()
    wait_until(lambda: get_model_labels(learner) and wait_until_settled(learner))

    report = run_cli_json(learner, "adapt", "--blocks", "block1")
    assert (report["blocks"], report["joint_steps"]) == (["block1"], 25)
    wait_until(
        lambda: any("25 gradient" in detail for detail in get_event_details(neighbour, "helped"))
    )
    assert ("trained block1" in get_event_details(learner, "promotion")[-1]) == report["served"]
