"""The served model of real daemons follows every change of the fleet's data."""

import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from opl.daemon.config.settings import StorageSettings
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.identity import FleetIdentity
from opl.trainers.core.accuracy import LabelAccuracy
from opl.trainers.core.model import Model
from opl.trainers.models.options import ModelSettings, resolve_model_source
from opl.trainers.strategies.interface import Promotion
from tests import fashion_mnist
from tests.system.driver import (
    get_model_labels,
    run_cli,
    run_cli_failure,
    run_cli_json,
    wait_until,
    wait_until_settled,
)
from tests.system.protocol_client import build_test_model
from tests.system.topology import (
    add_learner,
    assert_equal_heads,
    load_kept_heads,
    set_links,
    start_linked,
    wait_until_links_settle,
)

LABELS = ["trouser", "coat"]
SMALL_MODEL = {"model__source": "cnn", "model__size": fashion_mnist.SMALL_IMAGE_SIZE}
PAIR = [(0, 1)]


def measure_accuracy(daemon, labels=LABELS):
    return np.mean(
        [
            daemon.client.predict(image)["label"] == label
            for label in labels
            for image in fashion_mnist.load_images(label, "test")[:20]
        ]
    )


def wait_with_cli(daemon, peer_count):
    return run_cli_json(daemon, "wait", "--peers", peer_count, "--timeout", 90)


def swap_labels(data_path):
    first_path, second_path = (data_path / label for label in LABELS)
    first_path.rename(data_path / ".swap")
    second_path.rename(first_path)
    (data_path / ".swap").rename(second_path)


def write_rows(path, centres_by_label, spread, seed, columns=("x", "y", "z")):
    """Write a table with 60 rows of each label, and return `path`."""
    rng = np.random.default_rng(seed)
    lines = [",".join([*columns, "label"])]
    for label, centre in centres_by_label.items():
        rows = rng.normal(centre, spread, (60, len(columns)))
        lines += [",".join([*map(str, row), label]) for row in rows]
    path.write_text("\n".join(lines) + "\n")
    return path


def classify_centres(daemon, centres_by_label):
    return [daemon.client.predict(np.float32(row))["label"] for row in centres_by_label.values()]


def test_peer_deletes_wrong_samples_and_corrects_its_labels(fleet):
    data_path = fashion_mnist.write_image_directory(fleet.root / "data", LABELS, 40)
    wrong_paths = [data_path / "trouser" / f"wrong{index}.png" for index in range(30)]
    for path, image in zip(wrong_paths, fashion_mnist.load_images("coat")[100:], strict=False):
        Image.fromarray(image).save(path)
    swap_labels(data_path)
    add_learner(fleet, data_path, learning__enabled=False)
    learner = add_learner(fleet, **SMALL_MODEL)
    start_linked(fleet, PAIR)
    assert measure_accuracy(learner) < 0.5

    swap_labels(data_path)
    wait_with_cli(learner, 1)
    assert measure_accuracy(learner) > 0.7
    for path in wrong_paths:
        path.unlink()
    wait_with_cli(learner, 1)
    new_learner = add_learner(fleet, **SMALL_MODEL)
    set_links(fleet, [(0, 1), (0, 2)])
    new_learner.start()
    wait_with_cli(new_learner, 1)
    kept_heads = load_kept_heads(learner)
    assert len(kept_heads) >= 3
    for head in kept_heads:
        assert_equal_heads(head, load_kept_heads(new_learner)[0])


def test_each_own_sample_is_served_even_if_it_is_held_out(fleet):
    data_path = fashion_mnist.write_image_directory(fleet.root / "data", LABELS, 40)
    learner = add_learner(fleet, data_path, **SMALL_MODEL)
    learner.start()
    assert wait_until_settled(learner)["activity"] == "idle: no peer is in range"
    for image in fashion_mnist.load_images("coat")[100:112]:
        learner.client.add_sample("coat", image)
    learner.client.add_sample("trouser", data_path / "coat" / "0.png")
    status = wait_with_cli(learner, 0)
    assert status["data"]["labels"] == {"coat": 51, "trouser": 41}
    assert status["model"]["accuracy"].keys() == set(LABELS)
    new_learner = add_learner(fleet, data_path, **SMALL_MODEL)
    new_learner.start()
    wait_until_settled(new_learner)
    assert_equal_heads(load_kept_heads(learner)[0], load_kept_heads(new_learner)[0])


@pytest.mark.parametrize("command", [("model", "rollback"), ("set", "learning.enabled=false")])
def test_withdrawal_reaches_a_node_that_has_stopped_learning(fleet, command):
    labels = [*LABELS, "dress"]
    data_path = fashion_mnist.write_image_directory(fleet.root / "data", labels, 20)
    add_learner(fleet, data_path, learning__enabled=False)
    learner = add_learner(fleet, **SMALL_MODEL)
    start_linked(fleet, PAIR)
    fashion_mnist.write_image_directory(data_path, ["coat"], 20, 100)
    wait_until(lambda: learner.get_status()["model"]["version"] > 1)
    wait_with_cli(learner, 1)
    run_cli("-n", learner.directory.path, *command)
    version = wait_until_settled(learner)["model"]["version"]

    shutil.rmtree(data_path / "dress")
    wait_until(lambda: get_model_labels(learner) == set(LABELS))
    assert wait_until_settled(learner)["model"]["version"] == version
    assert all(set(head.labels) == set(LABELS) for head in load_kept_heads(learner))
    assert measure_accuracy(learner) > 0.9
    blobs = [path.read_bytes() for path in learner.directory.blobs_path.glob("[!.]*")]
    assert not any(b'"dress"' in blob for blob in blobs)


def test_missing_data_is_kept_and_unsetting_its_path_withdraws_it(fleet):
    data_path = fashion_mnist.write_image_directory(fleet.root / "data", ["dress"], 20)
    holder = add_learner(fleet, data_path, **SMALL_MODEL)
    own_path = fashion_mnist.write_image_directory(fleet.root / "own", LABELS, 20)
    learner = add_learner(fleet, own_path, **SMALL_MODEL)
    start_linked(fleet, PAIR)
    data_path.rename(fleet.root / "drive")
    wait_until(lambda: "its last summary is kept" in learner.client.peers()[0]["note"])
    assert "dress" in wait_with_cli(learner, 1)["model"]["labels"]

    run_cli("-n", holder.directory.path, "unset", "data.path")
    for daemon in (holder, learner):
        assert set(wait_with_cli(daemon, 1)["model"]["labels"]) == set(LABELS)
    assert not learner.client.peers()[0]["note"]


def test_deleting_the_only_label_directory_withdraws_it_and_status_counts_unshared(fleet):
    data_path = fashion_mnist.write_image_directory(fleet.root / "data", ["dress"], 20)
    holder = add_learner(fleet, data_path, **SMALL_MODEL)
    own_path = fashion_mnist.write_image_directory(fleet.root / "own", LABELS, 20)
    learner = add_learner(fleet, own_path, **SMALL_MODEL)
    start_linked(fleet, PAIR)
    run_cli_json(holder, "sample", "delete", data_path / "dress" / "0.png")
    wait_with_cli(holder, 1)
    assert "dress (9; add 10 new to share)" in run_cli("-n", holder.directory.path, "status")
    assert "dress" in wait_with_cli(learner, 1)["model"]["labels"]

    shutil.rmtree(data_path / "dress")
    for daemon in (holder, learner):
        assert set(wait_with_cli(daemon, 1)["model"]["labels"]) == set(LABELS)


def test_status_names_trained_weights_with_deleted_samples_until_retraining(fleet):
    fleet.fleet = FleetIdentity(bytes(32))  # some random trunks are as good as a trained one here
    data_path = fashion_mnist.write_image_directory(fleet.root / "data", fashion_mnist.LABELS, 60)
    learner = add_learner(fleet, data_path, **SMALL_MODEL, learning__max_steps=100)
    learner.start()
    assert "retrain" not in str(wait_until_settled(learner)["notices"])
    trunk_digest = learner.load_served_model().trunk.digest
    assert "joint steps" in run_cli_json(learner, "model", "list")[0]["reason"]
    (data_path / "coat" / "0.png").unlink()
    assert "opl-cli model retrain" in str(wait_with_cli(learner, 0)["notices"])

    last_version = learner.get_status()["model"]["version"]
    run_cli_json(learner, "model", "retrain")
    assert "retrain" not in str(wait_with_cli(learner, 0)["notices"])
    assert learner.load_served_model().trunk.digest != trunk_digest
    versions = run_cli_json(learner, "model", "list")
    trained_versions = [v["version"] for v in versions if "joint steps" in v["reason"]]
    assert min(trained_versions) > last_version


def test_reinstalled_board_is_pointed_out_and_its_current_labels_win(fleet):
    data_path = fashion_mnist.write_image_directory(fleet.root / "data", LABELS, 40)
    swap_labels(data_path)
    learner = add_learner(fleet, **SMALL_MODEL)
    old_board = add_learner(fleet, data_path, name="shed", learning__enabled=False)
    start_linked(fleet, PAIR)
    old_id = old_board.get_status()["id"]
    assert "is in range" in run_cli_failure("-n", learner.directory.path, "peers", "forget", "shed")
    old_board.stop()
    swap_labels(data_path)
    fashion_mnist.write_image_directory(data_path, ["coat"], 10, 100)
    new_board = add_learner(fleet, data_path, name="shed", **SMALL_MODEL)
    set_links([learner, new_board], PAIR)
    new_board.start()
    wait_until_links_settle([learner, new_board], PAIR)
    for daemon in (learner, new_board):  # the new board receives the old one's summary by relay
        assert f"peers forget {old_id[:8]}" in str(wait_with_cli(daemon, 1)["notices"])
        assert measure_accuracy(daemon) > 0.9
    assert "seems to replace it" in run_cli("-n", learner.directory.path, "peers", "--all")

    assert run_cli_json(learner, "peers", "forget", "shed") == {"id": old_id}
    assert "forget" not in str(wait_with_cli(learner, 1)["notices"])
    assert len(run_cli_json(learner, "peers", "--all")) == 1
    assert run_cli_json(learner, "model", "list")[0]["reason"] == "head solved from 1 summary"


def test_scaling_follows_rows_that_arrive_one_at_a_time(fleet):
    data_path = fleet.root / "data"
    data_path.mkdir()
    learner = add_learner(fleet, data_path)
    learner.start()
    wait_until_settled(learner)
    centres = {"low": [1000, 0.001, 5], "high": [1000, 0.004, 5], "wet": [1000, 0.001, 50]}
    rng = np.random.default_rng(0)
    for index in range(20):
        for label, centre in centres.items():
            learner.client.add_sample(label, np.float32(rng.normal(centre, [20, 0.0002, 2])))
        if index == 0:
            wait_with_cli(learner, 0)
    wait_with_cli(learner, 0)
    assert classify_centres(learner, centres) == list(centres)


def test_idle_and_running_machines_learn_from_each_other_and_agree_on_columns(fleet):
    idle_centres = {"off": [0.01, 0.01, 0.01]}
    running_centres = {"good": [300, 0, 40], "worn": [0, 300, 40]}
    idle_path = write_rows(fleet.root / "idle.csv", idle_centres, 0.001, 0)
    running_path = fleet.root / "running.csv"
    write_rows(running_path, {k: v[:2] for k, v in running_centres.items()}, 20, 1, ("x", "y"))
    idle_node = add_learner(fleet, idle_path)
    add_learner(fleet, running_path, learning__enabled=False)
    start_linked(fleet, PAIR)
    status = idle_node.get_status()
    assert "no usable peer" in status["activity"] and "column 'z'" in status["activity"]

    run_cli("-n", idle_node.directory.path, "set", 'data.columns=["x", "y"]')
    wait_with_cli(idle_node, 1)
    centres = {label: row[:2] for label, row in (idle_centres | running_centres).items()}
    assert classify_centres(idle_node, centres) == list(centres)


def test_status_names_a_block_and_a_label_that_is_never_recognised(fleet):
    data_path = fashion_mnist.write_image_directory(fleet.root / "data", LABELS, 40)
    own_path = fashion_mnist.write_image_directory(fleet.root / "own", LABELS, 60, 100)
    learner = add_learner(fleet, own_path, **SMALL_MODEL)
    neighbour = add_learner(fleet, data_path, learning__enabled=False)
    start_linked(fleet, PAIR)
    assert learner.get_status()["activity"] == "idle: nothing more to learn from the nodes in range"
    run_cli("-n", neighbour.directory.path, "peers", "block", "node1")
    wait_until(lambda: "node2: it has blocked this node" in learner.get_status()["activity"])

    learner.stop()
    with closing(NodeStore(learner.directory, StorageSettings())) as store:
        served = store.get_served_model()
        accuracies = {"coat": LabelAccuracy(0.0), "trouser": LabelAccuracy(1.0)}
        revision = Promotion(store.load_model(served), "", accuracies, {}, 0, served.provenance)
        store.revise_versions({served.id: revision})
    learner.start()
    assert "0% of the held-out samples of coat" in wait_until_settled(learner)["activity"]


def test_offline_node_without_samples_gets_the_hub_model_from_a_peer(fleet):
    source = resolve_model_source(None, "image")
    data_path = fashion_mnist.write_image_directory(fleet.root / "data", LABELS, 20)
    peer = add_learner(fleet, data_path, model__source=source)
    learner = add_learner(fleet)
    # A small trunk under the hub model's name stands for one that the peer downloaded earlier.
    trunk = build_test_model((), "cnn", image_size=fashion_mnist.SMALL_IMAGE_SIZE).trunk
    architecture = trunk.architecture.model_copy(update={"name": source, "pretrained": True})
    model = Model.with_zero_head(replace(trunk, architecture=architecture))
    with closing(NodeStore(peer.directory, StorageSettings())) as store:
        store.save_initial_model(ModelSettings(source=source).model_dump_json(), model)
    set_links(fleet, PAIR)
    for daemon in fleet:
        daemon.start("env", "HF_HUB_OFFLINE=1", f"HF_HOME={fleet.root / 'hub'}")
    wait_until(lambda: get_model_labels(learner) == set(LABELS))
    assert learner.load_served_model().trunk.digest == trunk.digest


def test_later_peer_does_not_change_the_column_order_of_a_programs_arrays(fleet):
    centres = {"dry": [0, 50], "wet": [50, 0]}
    learner = add_learner(fleet, model__source="mlp")
    first_path = write_rows(fleet.root / "first.csv", centres, 1, 0, ("y", "x"))
    add_learner(fleet, first_path, learning__enabled=False)
    start_linked(fleet, PAIR)
    second_path = write_rows(fleet.root / "second.csv", {"hot": [200, 90]}, 1, 1, ("x", "y"))
    second_peer = add_learner(fleet, second_path, learning__enabled=False)
    set_links(fleet, [(0, 1), (0, 2)])
    second_peer.start()
    wait_until(lambda: "hot" in get_model_labels(learner))
    assert wait_until_settled(learner)["columns"] == ["y", "x"]
    assert classify_centres(learner, centres | {"hot": [90, 200]}) == ["dry", "wet", "hot"]
