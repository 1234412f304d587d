"""The commands that need no running daemon, and the lab's commands."""

import json
import os
import signal
import subprocess

import numpy as np
import psutil
import pytest

from tests import fashion_mnist
from tests.system.driver import OPL_CLI, run_cli, run_cli_failure, wait_until


def test_trained_model_can_be_evaluated_and_trained_further(tmp_path):
    data_path = fashion_mnist.write_npz(tmp_path / "x.npz", fashion_mnist.LABELS, 100)
    model_path = tmp_path / "m.onnx"
    data_report = json.loads(run_cli("data", data_path, "--json"))
    assert data_report["labels"] == dict.fromkeys(fashion_mnist.LABELS, 100)

    train_command = ("train", "--data", data_path, "--out", model_path)
    small_model = ("--model", "cnn", "--set", "model.size=16")
    training = json.loads(run_cli(*train_command, *small_model, "--epochs", 6, "--json"))
    assert len(training["loss"]) == 6
    assert training["loss"][-1] < 0.6 * training["loss"][0]
    assert training["samples_per_second"] > 0

    test_data_path = fashion_mnist.TEST_DATA_PATH
    evaluation = json.loads(run_cli("evaluate", "--model", model_path, test_data_path, "--json"))
    assert evaluation["accuracy"] > 0.7
    confusion = evaluation["confused"][0]
    assert {confusion["label"], confusion["predicted"]} <= set(fashion_mnist.LABELS)

    table_path = tmp_path / "table.npz"
    np.savez(table_path, x=np.arange(60.0).reshape(20, 3), y=np.arange(20) % 2)
    error = run_cli_failure("evaluate", "--model", model_path, table_path)
    assert f"cannot evaluate on {table_path}: the model takes data of kind image" in error

    assert "not an .onnx file" in run_cli_failure("train", "--data", data_path, "--out", data_path)
    output = run_cli(*train_command, "--model", model_path, "--epochs", 1, "--blocks", "")
    assert "the head" in output


def test_onnx_runtime_writes_no_telemetry_files(tmp_path):
    data_path = fashion_mnist.write_npz(tmp_path / "x.npz", ["coat", "dress"], 12)
    home = tmp_path / "home"
    home.mkdir()
    command = ("train", "--model", "cnn", "--data", data_path, "--out", tmp_path / "m.onnx")
    run_cli(*command, env={"HOME": str(home), "TMPDIR": str(home)})
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--set", "netwrok.port=0"], "nearest is network.port"),
        (["--goal", "caf\udce9"], "not UTF-8"),
        (["--join", "opl1-abc"], "token is mistyped"),
        (["--model", "cmn"], "did you mean cnn"),
        (["--data", "nowhere"], "nowhere"),
        (["--data", "."], "inside its data directory"),
        (["--data", "x.npz", "--model", "mlp"], "mlp"),
        (["--data", "x.npz", "--model", "cnn", "--set", 'learning.blocks=["top"]'], "no block top"),
    ],
)
def test_failed_init_names_cause_and_leaves_no_directory(tmp_path, arguments, expected):
    fashion_mnist.write_npz(tmp_path / "x.npz", ["coat"], 12)
    assert expected in run_cli_failure("init", "node", *arguments, cwd=tmp_path)
    assert not (tmp_path / "node").exists()


def test_init_reports_an_empty_data_directory(tmp_path):
    data_path = tmp_path / "photos"
    data_path.mkdir()
    assert f"no samples in {data_path}" in run_cli("init", tmp_path / "node", "--data", data_path)


def test_offline_init_rejects_hub_model_and_defaults_to_builtin(tmp_path):
    fashion_mnist.write_npz(tmp_path / "x.npz", ["coat"], 12)
    offline_environment = {
        **os.environ,
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
    }
    init_command = ("init", "node", "--data", "x.npz")
    hub_model = ("--model", "hf:timm/resnet18.a1_in1k")
    error = run_cli_failure(*init_command, *hub_model, cwd=tmp_path, env=offline_environment)
    assert "built-in such as cnn" in error
    run_cli(*init_command, cwd=tmp_path, env=offline_environment)
    assert 'source = "cnn"' in (tmp_path / "node" / "opl.toml").read_text()
    assert "already a node" in run_cli_failure("init", "node", cwd=tmp_path)

    # No neighbour in a private fleet would train `cnn`, so a joining node waits for their model.
    assert "is private" in run_cli("init", "first", cwd=tmp_path)
    offline_environment["OPL_JOIN"] = run_cli("-n", "first", "token", cwd=tmp_path).strip()
    run_cli("init", "second", "--data", "x.npz", cwd=tmp_path, env=offline_environment)
    assert "cnn" not in (tmp_path / "second" / "opl.toml").read_text()


def test_lab_compares_alone_together_and_pooled(tmp_path):
    fashion_mnist.write_image_directory(tmp_path / "train", ["trouser", "coat", "t-shirt"], 60)
    scenario_path = tmp_path / "lab.toml"
    scenario_path.write_text(f"""
        data = "train"
        test = "{fashion_mnist.TEST_DATA_PATH}"
        samples = 60
        epochs = 8
        settings.learning.max_steps = 20
        settings.model.size = {fashion_mnist.SMALL_IMAGE_SIZE}
        nodes = [{{labels = ["Trouser", "coat"]}}, {{labels = ["t-shirt"], learns = false}}]
    """)
    (node,) = json.loads(run_cli("lab", scenario_path, "--json"))["nodes"]
    assert node["alone"] <= 2 / 3
    assert min(node["together"], node["pooled"]) > 0.8


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_demo_leaves_no_process(tmp_path, signal_number):
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    demo = subprocess.Popen([OPL_CLI, "demo"], stderr=subprocess.PIPE, env=environment)

    def list_descendants_once_started():
        processes = psutil.Process(demo.pid).children(recursive=True)
        return processes if len(processes) > 5 else None

    descendants = wait_until(list_descendants_once_started)
    demo.send_signal(signal_number)
    _, stderr = demo.communicate(timeout=60)
    assert b"Traceback" not in stderr
    wait_until(lambda: not any(map(is_alive, descendants)), 30)
    if signal_number != signal.SIGKILL:
        assert list(tmp_path.iterdir()) == []
