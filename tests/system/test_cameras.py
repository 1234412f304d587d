"""Real nodes with fixed cameras."""

import json

import numpy as np
import onnx
import pytest

from opl.daemon.tree.client import TreeClient
from opl.protocol.errors import OplError
from tests.system.driver import get_model_labels, run_cli, run_cli_json, run_command, wait_until
from tests.trainers.camera.scenes import (
    COLOURS,
    MISLEADING_TINTS,
    Scene,
    contains_object,
    write_colour_model,
    write_misleading_cameras,
)


def test_api_and_commands_classify_the_foreground(fleet, tmp_path):
    scene = Scene(0)
    model_path = write_colour_model(tmp_path)
    data_directory = scene.write_objects(tmp_path / "frames")
    node = fleet.add_node({"data.path": str(data_directory), "model.source": str(model_path)})
    node.start()
    wait_until(lambda: get_model_labels(node) == set(COLOURS))
    assert node.client.status()["model"]["view"] == {"subject": "foreground", "region": None}
    assert "the foreground of the whole image" in run_cli("-n", node.directory.path, "status")
    frame_path = tmp_path / "frame.jpg"
    frame_path.write_bytes(scene.render_frame((COLOURS["blue"], (30, 120))))

    prediction = node.client.predict(frame_path)
    assert prediction["label"] == "blue"
    assert contains_object(prediction["box"], (30, 120))
    (entry,) = run_cli_json(node, "predict", frame_path)
    assert entry["box"] == prediction["box"]
    run_cli("-n", node.directory.path, "model", "export", model_path)
    metadata = {entry.key: entry.value for entry in onnx.load(model_path).metadata_props}
    assert json.loads(metadata["opl.architecture"])["view"]["subject"] == "foreground"


def test_tree_and_file_adaptation_use_the_foreground(fleet, tmp_path):
    data_directory = write_misleading_cameras(tmp_path / "frames")
    test_directory = Scene(2, MISLEADING_TINTS["red"]).write_objects(tmp_path / "test", count=20)
    expected_labels = ["blue"] * 20 + ["red"] * 20
    source_options = ("--data", data_directory, "--model", write_colour_model(tmp_path))

    run_command("tree", "plan", tmp_path / "tree", *source_options, "--boards", 1)
    run_command("tree", "train", tmp_path / "tree")
    node = fleet.add_node({"tree.send": True, "tree.serve": True})
    node.start()
    wait_until(node.get_status)
    report = run_command("-n", node.directory.path, "tree", "deploy", tmp_path / "tree")
    predictions = run_command("-n", node.directory.path, "tree", "predict", test_directory)
    assert [entry["label"] for entry in predictions] == expected_labels
    assert all(entry["box"] and "anomaly" in entry for entry in predictions)
    with TreeClient(node.directory.path) as client, pytest.raises(OplError, match="cropped=true"):
        client.classify(report["tree"], np.zeros((1, 32, 32, 3), np.uint8))

    model_path = tmp_path / "trained.onnx"
    run_command("train", *source_options, "--epochs", 1, "--out", model_path)
    report = run_command(
        "adapt", "--model", model_path, "--data", test_directory, "--out", model_path
    )
    assert report["accuracy_before"] == 1
    predictions = run_command("predict", "--model", model_path, test_directory)
    assert [entry["label"] for entry in predictions] == expected_labels


def test_training_on_a_single_label_gives_an_anomaly_detector(tmp_path):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 4)).astype(np.float32)
    np.savez(tmp_path / "normal.npz", x=rows[:200], y=np.zeros(200, int), classes=["normal"])
    np.savez(tmp_path / "test.npz", x=np.concatenate([rows[200:], rows[200:] + 8]))
    model_path = tmp_path / "detector.onnx"
    output = run_cli("train", "--data", tmp_path / "normal.npz", "--out", model_path)
    assert "anomaly detector" in output
    predictions = run_command("predict", "--model", model_path, tmp_path / "test.npz")
    normal_rate, faulty_rate = np.reshape([x["unknown"] for x in predictions], (2, -1)).mean(axis=1)
    assert normal_rate <= 0.05 and faulty_rate == 1
