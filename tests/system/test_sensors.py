"""Nodes whose sensors differ in rate and in unit."""

import numpy as np

from tests.system.driver import get_model_labels, run_cli, run_cli_json, start_node, wait_until

FREQUENCIES_HZ = {"slow": 2, "medium": 4, "fast": 8}


def write_log(path, labels, rate_hz, gravity=1.0):
    rng = np.random.default_rng(rate_hz)
    times = np.arange(45 * rate_hz) / rate_hz
    lines = ["time_s,acc_z,label"]
    for index, label in enumerate(labels):
        vibration = np.sin(2 * np.pi * FREQUENCIES_HZ[label] * times) + rng.normal(size=len(times))
        rows = zip(times + 45 * index, gravity * (1 + vibration / 10), strict=True)
        lines += [f"{time:.4f},{value:.4f},{label}" for time, value in rows]
    path.write_text("\n".join(lines) + "\n")
    return str(path)


def test_fleet_learns_at_its_lowest_rate_and_names_another_unit(fleet, tmp_path):
    data_path = write_log(tmp_path / "ours.csv", ["slow", "medium"], 200)
    node = start_node(fleet, learning_enabled=True, data__path=data_path, model__source="small")
    start_node(fleet, data__path=write_log(tmp_path / "theirs.csv", ["medium", "fast"], 50))
    wait_until(lambda: get_model_labels(node) == set(FREQUENCIES_HZ))
    fleet.wait_until_settled(60)
    status = run_cli_json(node, "status")
    assert (status["model"]["name"], status["model"]["rate_hz"]) == ("kernels", 50)
    assert status["data"]["labels"] == {"slow": 30, "medium": 30}  # windows of 512 rows
    assert "units" not in str(status["notices"])
    test_path = write_log(tmp_path / "test.csv", FREQUENCIES_HZ, 125)
    assert run_cli_json(node, "evaluate", test_path)["accuracy"] > 0.95

    write_log(tmp_path / "theirs.csv", ["medium", "fast"], 50, gravity=9.81)
    sentence = "column 'acc_z' seems to be in m/s² there, and in g here"
    wait_until(lambda: any(sentence in notice for notice in node.client.status()["notices"]))
    assert sentence in run_cli("-n", node.directory.path, "peers")
