"""Real nodes in `private` mode, and beside those in `trusted` mode."""

import asyncio

import numpy as np

from opl.trainers.core.serialization import unpack_head
from tests.system.driver import (
    get_model_labels,
    run_cli,
    run_cli_json,
    start_node,
    wait_until,
    wait_until_settled,
)
from tests.system.protocol_client import open_session


def write_rows(path, targets, count, seed):
    targets = np.repeat(targets, count)
    rows = np.random.default_rng(seed).normal(size=(len(targets), 4))
    rows[np.arange(len(targets)), targets] += 4
    np.savez(path, x=rows.astype(np.float32), y=targets)
    return str(path)


def count_received_heads(daemon, labels):
    """Return the number of blobs of `daemon` that are a head with `labels`."""
    count = 0
    for path in daemon.directory.blobs_path.iterdir():
        if b"labels" in (content := path.read_bytes()) and b"bias" in content:
            count += unpack_head(content, 900).labels == labels
    return count


def test_private_fleet_learns_without_heads_and_refuses_training(fleet, tmp_path):
    fleet.mode = "private"
    neighbour = start_node(
        fleet, data__path=write_rows(tmp_path / "a.npz", [0, 1], 120, 0), model__source=None
    )
    learner = start_node(
        fleet,
        learning_enabled=True,
        steps=20,
        data__path=write_rows(tmp_path / "b.npz", [2], 30, 1),
        model__source=None,
    )
    wait_until(lambda: get_model_labels(learner) == {"0", "1", "2"})
    fleet.wait_until_settled(60)
    status = learner.get_status()
    assert not status["notices"]
    assert min(status["model"]["accuracy"][label] for label in "01") > 0.8
    test_path = write_rows(tmp_path / "test.npz", [0, 1, 2], 100, 2)
    assert run_cli_json(learner, "evaluate", test_path)["accuracy"] > 0.95
    assert count_received_heads(learner, ("0", "1", "2"))
    assert not count_received_heads(neighbour, ("0", "1", "2"))

    async def request_served_model():
        async with open_session(status["port"], fleet.fleet, ["2"]) as client:
            return await client.send_request("offer")

    assert "privacy.mode" in asyncio.run(request_served_model())["detail"]

    def wait_for_text(text):
        wait_until(lambda: (now := learner.get_status()) and text in str(now))

    # The neighbour's own mode counts, whatever the learner's is.
    settings = "privacy.mode=trusted", "model.source=mlp"
    run_cli("-n", learner.directory.path, "set", *settings)
    wait_for_text('training needs privacy.mode="trusted" on this node and on node1')
    run_cli("-n", learner.directory.path, "set", "model.mean=1", "model.std=0.001")
    wait_for_text('cannot learn from node1: privacy.mode is "private" on that node')


def test_node_that_has_lost_its_fleet_log_starts_in_private_mode(fleet, tmp_path):
    fleet.mode = "private"
    data_path = write_rows(tmp_path / "data.npz", [0], 4, 0)
    node = start_node(fleet, start=False, data__path=data_path, privacy__min_samples=3)
    node.directory.fleet_log_path.unlink()
    node.start()
    data = wait_until_settled(node)["data"]
    assert data["labels"] == {"0": 4} and not data["shared"]


def test_only_a_trusted_node_lowers_the_minimum(fleet, tmp_path):
    data_path = write_rows(tmp_path / "data.npz", [0], 4, 0)
    node = start_node(fleet, data__path=data_path, privacy__min_samples=3)
    assert wait_until_settled(node)["data"]["shared"] == {"0": 4}
    run_cli("-n", node.directory.path, "set", "privacy.mode=private")
    wait_until(lambda: (data := node.get_status()["data"])["labels"] and not data["shared"])
