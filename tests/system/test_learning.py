"""Real daemons that discover each other over mDNS on loopback, and learn from each other."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from opl.protocol.identity import FleetIdentity
from tests import fashion_mnist
from tests.fashion_mnist import SMALL_IMAGE_SIZE, TEST_DATA_PATH
from tests.system.driver import (
    get_event_details,
    get_model_labels,
    run_cli,
    run_cli_failure,
    run_cli_json,
    start_node,
    wait_until,
    wait_until_settled,
)

LOOPBACK_OPTIONS = ("--set", 'network.interfaces=["lo"]', "--set", "network.port=0")
OPLD = Path(sys.executable).with_name("opld")


def get_training_step(daemon):
    """Return the step number in the daemon's activity, or 0 if it is not training."""
    status = daemon.get_status()
    match = status and re.search(r"step (\d+)", status["activity"])
    return int(match[1]) if match else 0


def wait_for_model_labels(daemon, expected_labels):
    __tracebackhide__ = True
    wait_until(lambda: get_model_labels(daemon) == expected_labels)


def predict_with_onnxruntime(model_path, images):
    session = onnxruntime.InferenceSession(model_path)
    labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
    (scores,) = session.run(["scores"], {"input": images})
    return [labels[index] for index in scores.argmax(1)]


def test_installed_commands_from_init_to_prediction(tmp_path):
    run_installed = partial(run_cli, env=os.environ)  # a fresh process, as a user would start

    def run_installed_json(*arguments):
        return json.loads(run_installed(*arguments, "--json"))

    learner_path = tmp_path / "first"
    neighbour_path = tmp_path / ("deep" * 30) / "second"
    photos = fashion_mnist.write_image_directory(tmp_path / "photos", ["trouser", "pullover"], 60)
    neighbour_data = fashion_mnist.write_npz(tmp_path / "more.npz", ["dress", "coat"])
    run_installed(
        *("init", "first", "--data", "photos", "--model", "cnn"),
        *("--goal", "Trouser, pullover,DRESS,dog", "--set", "learning.max_steps=20"),
        *LOOPBACK_OPTIONS,
        cwd=tmp_path,
    )
    on_learner = ("-n", learner_path)
    token = run_installed(*on_learner, "token").strip()
    run_installed(
        *("init", neighbour_path, "--data", neighbour_data, "--join", token),
        *("--name", "\x1b[31m[b]helper", "--set", "learning.enabled=false"),
        *LOOPBACK_OPTIONS,
    )

    daemons = [
        subprocess.Popen([OPLD, path], stderr=subprocess.PIPE)
        for path in (learner_path, neighbour_path)
    ]
    try:
        wait_output = run_installed(*on_learner, "wait", "--peers", 1, "--timeout", 150)
        assert "no peer has label dog" in wait_output
        (member,) = (peer for peer in run_installed_json(*on_learner, "peers") if peer["member"])
        assert member["labels"] == {"coat": 60, "dress": 60}
        assert member["via"] == ["mdns"]
        for command in ("peers", "history"):
            assert "\\x1b[31m[b]helper" in run_installed(*on_learner, command)
        assert "add samples of dress from this node" in run_installed(*on_learner, "status")
        assert run_installed(*on_learner, "sessions") == "No sessions are open.\n"
        duplicate_daemon = subprocess.run([OPLD, learner_path], capture_output=True, text=True)
        assert "another opld" in duplicate_daemon.stderr
    finally:
        for daemon in daemons:
            daemon.terminate()
        logs = [daemon.communicate(timeout=20)[1] for daemon in daemons]
    assert [daemon.returncode for daemon in daemons] == [0, 0]
    assert not any(b"\x1b" in log or b"Traceback" in log for log in logs)
    assert "not running" in run_cli_failure(*on_learner, "status")

    evaluation = run_installed_json(*on_learner, "evaluate", TEST_DATA_PATH)
    assert evaluation["accuracy"] > 0.85
    assert evaluation["labels"].keys() == {"trouser", "pullover", "dress"}
    predictions = run_installed_json(*on_learner, "predict", TEST_DATA_PATH)
    predicted_labels = [prediction["label"] for prediction in predictions]
    assert set(predicted_labels) == {"trouser", "pullover", "dress"}

    model_path = tmp_path / "model.onnx"
    run_installed(*on_learner, "model", "export", model_path)
    assert run_installed_json("predict", "--model", model_path, TEST_DATA_PATH) == predictions
    test_images = np.load(TEST_DATA_PATH)["x"][..., None]
    assert predict_with_onnxruntime(model_path, test_images) == predicted_labels

    (photos / "trouser" / "0.png").write_bytes(b"broken")
    file_predictions = run_installed_json(*on_learner, "predict", photos / "trouser")
    assert ["error" in prediction for prediction in file_predictions] == [True] + [False] * 59


def test_nodes_with_the_same_goal_share_one_training_run(fleet):
    step_count = 100
    for labels in (["trouser", "dress"], ["dress", "coat"], ["coat", "trouser"]):
        start_node(
            fleet,
            labels,
            learning_enabled=True,
            steps=step_count,
            start=False,
            model__size=SMALL_IMAGE_SIZE,
        )
    for daemon in fleet:
        daemon.start()
    fleet.wait_until_settled(200)
    gradient_count = sum(
        int(count)
        for daemon in fleet
        for detail in get_event_details(daemon, "helped")
        for count in re.findall(r"(\d+) gradient", detail)
    )
    # One run requests gradients from two neighbours, so two full runs would reach the upper bound.
    assert step_count < gradient_count < 2 * 2 * step_count
    assert all(get_model_labels(daemon) == {"trouser", "dress", "coat"} for daemon in fleet)


def test_training_resumes_after_either_node_is_killed(fleet):
    neighbour = start_node(fleet, ["pullover", "coat"], count=200)
    learner = start_node(
        fleet,
        ["t-shirt", "dress"],
        count=200,
        learning_enabled=True,
        steps=20_000,
        model__size=SMALL_IMAGE_SIZE,
    )
    wait_until(lambda: len(get_model_labels(learner)) == 4 and get_training_step(learner) >= 50)
    neighbour.stop(signal.SIGKILL)
    assert "needs a holder of coat, pullover" in wait_until_settled(learner)["activity"]
    assert len(get_model_labels(learner)) == 4

    neighbour.start()
    resumed_step = wait_until(lambda: get_training_step(learner))
    assert resumed_step >= 50
    assert learner.stop() == 0
    learner.start()
    assert wait_until(lambda: get_training_step(learner)) >= resumed_step
    learner.stop(signal.SIGKILL)
    wait_until(lambda: not neighbour.client.sessions(), 10)
    learner.start()
    assert wait_until(lambda: get_training_step(learner)) >= resumed_step


def test_encounter_without_multicast(fleet):
    """This test also runs under qemu, which has no multicast."""
    neighbour = start_node(fleet, ["trouser", "coat"], count=30, network__mdns=False)
    addresses = [f"127.0.0.1:{wait_until_settled(neighbour)['port']}"]
    learner = start_node(
        fleet, learning_enabled=True, steps=2, network__mdns=False, network__peers=addresses
    )
    fleet.wait_until_settled(200)
    assert any("2 gradient" in detail for detail in get_event_details(neighbour, "helped"))
    image = fashion_mnist.load_images("trouser", "test")[0]
    assert learner.client.predict(image)["label"] == "trouser"


def test_unshared_label_name_is_not_sent_to_a_neighbour(fleet):
    neighbour = start_node(fleet, ["coat", "dress"])
    learner = start_node(
        fleet, ["coat", "trouser"], learning_enabled=True, steps=2, data__share=["coat"]
    )
    wait_until(
        lambda: any("gradient" in detail for detail in get_event_details(neighbour, "helped"))
    )
    assert get_model_labels(learner) == {"coat", "dress", "trouser"}
    blob_paths = neighbour.directory.blobs_path.glob("[!.]*")
    received_content = b"".join(path.read_bytes() for path in blob_paths)
    assert b'"dress"' in received_content
    assert b"trouser" not in received_content


def test_static_peers_fleet_membership_and_blocking(fleet):
    neighbour = start_node(fleet, ["trouser", "coat"], network__mdns=False)
    address = f"127.0.0.1:{wait_until_settled(neighbour)['port']}"
    learner = start_node(fleet, learning_enabled=True, network__peers=[address])
    non_member = fleet.add_node(
        {"model.source": "cnn", "network.peers": [address]}, FleetIdentity.generate_random()
    )
    non_member.start()
    wait_for_model_labels(learner, {"trouser", "coat"})
    neighbour_id = wait_until_settled(neighbour)["id"]
    non_member_id = wait_until(non_member.get_status)["id"]

    def get_both_peer_reports():
        """Ignore the nodes of concurrent tests, which the learner also discovers."""
        peers = learner.client.peers()
        reports = [peer for peer in peers if peer["id"] in (neighbour_id, non_member_id)]
        return reports if len(reports) == 2 else None

    peer_reports = wait_until(get_both_peer_reports)
    assert [(peer["via"], peer["member"]) for peer in peer_reports] == [
        (["static"], True),
        (["mdns"], False),
    ]
    assert [peer["via"] for peer in wait_until(neighbour.client.peers)] == [["incoming"]]
    wait_until(lambda: "another fleet" in str(non_member.client.status()["notices"]))
    assert get_model_labels(non_member) == set()

    run_cli("-n", non_member.directory.path, "fleet", "join", input=fleet.token)
    wait_for_model_labels(non_member, {"trouser", "coat"})
    assert non_member.get_status()["id"] == non_member_id

    run_cli("-n", learner.directory.path, "peers", "block", "node1")
    wait_for_model_labels(learner, set())
    run_cli("-n", learner.directory.path, "peers", "unblock", peer_reports[0]["id"][:6])
    wait_for_model_labels(learner, {"trouser", "coat"})


def test_model_follows_changes_to_data_and_goal(fleet):
    neighbour = start_node(fleet, ["trouser", "coat"], as_directory=True, count=30)
    learner = start_node(
        fleet, learning_enabled=True, learning__goal=["trouser", "dress", "coat", "jacket"]
    )
    data_path = fleet.root / "data1"
    wait_for_model_labels(learner, {"trouser", "coat"})
    fashion_mnist.write_image_directory(data_path, ["dress"])
    wait_for_model_labels(learner, {"trouser", "coat", "dress"})
    (data_path / "coat").rename(data_path / "Jacket")
    wait_for_model_labels(learner, {"trouser", "jacket", "dress"})

    unmounted_path = data_path.rename(fleet.root / "unmounted")
    wait_until(lambda: str(data_path) in str(neighbour.get_status()["notices"]))
    wait_until(lambda: learner.client.peers()[0]["labels"] == {})
    wait_until_settled(learner)
    assert get_model_labels(learner) == {"trouser", "jacket", "dress"}

    # A label can leave and rejoin the goal while its only holder has no data.
    run_cli("-n", learner.directory.path, "set", 'learning.goal=["trouser", "dress"]')
    wait_for_model_labels(learner, {"trouser", "dress"})
    settings_path = learner.directory.settings_path
    settings_path.write_text(settings_path.read_text().replace("goal", "gaol"))
    wait_until(lambda: "nearest is learning.goal" in str(learner.get_status()["notices"]))
    settings_path.write_text(re.sub("gaol.*", "", settings_path.read_text()))
    wait_for_model_labels(learner, {"trouser", "jacket", "dress"})

    unmounted_path.rename(data_path)
    run_cli("-n", learner.directory.path, "label", "retire", "JACKET")
    fleet.wait_until_settled(60)
    wait_until(lambda: learner.client.peers()[0]["labels"])
    assert get_model_labels(learner) == {"trouser", "dress"}


def test_rollback_serves_previous_version_until_released(fleet):
    learner = start_node(fleet, ["trouser", "coat"], learning_enabled=True)
    wait_until_settled(learner)
    start_node(fleet, ["dress"])
    wait_until(lambda: len(get_model_labels(learner)) == 3)
    assert run_cli_json(learner, "model", "rollback") == {"version": 1}
    start_node(fleet, ["pullover"])
    learner.stop()
    learner.start()
    fleet.wait_until_settled(60)
    assert get_model_labels(learner) == {"trouser", "coat"}
    assert [version["held"] for version in run_cli_json(learner, "model", "list")] == [False, True]
    run_cli_json(learner, "model", "release")
    wait_until(lambda: len(get_model_labels(learner)) == 4)


def test_copies_of_a_node_directory_get_distinct_ids(fleet):
    original = start_node(fleet, start=False)
    for _ in range(4):
        copy = start_node(fleet, start=False)
        shutil.rmtree(copy.directory.path)
        shutil.copytree(original.directory.path, copy.directory.path)
    for daemon in fleet:
        daemon.start()
    fleet.wait_until_settled(90)
    assert len({daemon.get_status()["id"] for daemon in fleet}) == 5
