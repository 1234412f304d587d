"""A daemon of the released commit and a current daemon learn from each other."""

from statistics import fmean

import pytest

from tests.released.harness import (
    RELEASED_COMMIT,
    count_requests,
    install_release,
    is_commit_available,
)
from tests.system.driver import get_model_labels, wait_until

STEP_COUNT = 20


def assert_learned_from(learner, neighbour):
    accuracies = learner.wait_until_settled(peer_count=1)["model"]["accuracy"]
    assert sorted(accuracies) == ["amber", "blue", "green", "red"]
    assert fmean(accuracies.values()) > 0.8
    # A joint step may proceed without a slow neighbour's gradient.
    records, neighbour_id = learner.client.records(), neighbour.get_status()["id"]
    assert count_requests(records, neighbour_id, "gradient") >= STEP_COUNT / 2


def test_each_version_learns_the_labels_of_the_other(workspace):
    """One node learns at a time. If both did, one would take the joint steps for the two."""
    if not is_commit_available(RELEASED_COMMIT):
        pytest.skip(f"needs git, and commit {RELEASED_COMMIT} in this checkout's history")
    release = install_release(RELEASED_COMMIT, workspace.root / "release")
    token = workspace.open_node("peer").run_cli("token").strip()  # fixes the initial weights
    settings = {"model.source": "cnn", "learning.max_steps": STEP_COUNT}
    old_settings = settings | {"data.path": "../images_a.npz", "learning.enabled": False}
    old_node = workspace.create_node("old", old_settings, token, release).start()
    new_node = workspace.create_node("new", settings | {"data.path": "../images_b.npz"}, token)

    new_node.connect_to(old_node)
    assert_learned_from(new_node.start(), old_node)

    new_node.edit_settings({"learning.enabled": False, "network.peers": None})
    old_node.edit_settings({"learning.enabled": True, "network.peers": [new_node.get_address()]})
    assert_learned_from(old_node, new_node)

    for node in (old_node, new_node):
        failures = [x for x in node.get_history() if x["event"] in ("fault", "problem", "damage")]
        assert failures == []


def test_private_node_exchanges_summaries_with_a_released_one_and_refuses_training(workspace):
    if not is_commit_available(RELEASED_COMMIT):
        pytest.skip(f"needs git, and commit {RELEASED_COMMIT} in this checkout's history")
    release = install_release(RELEASED_COMMIT, workspace.root / "release")
    token = workspace.open_node("peer").run_cli("token").strip()
    old_settings = {"data.path": "../images_a.npz", "learning.enabled": False}
    old_node = workspace.create_node("old", old_settings | {"model.source": "cnn"}, token, release)
    private_settings = {"model.source": "cnn", "privacy.mode": "private"}
    new_node = workspace.create_node(
        "new", private_settings | {"data.path": "../images_b.npz"}, token
    )
    new_node.connect_to(old_node.start())
    assert len(new_node.start().wait_until_settled(peer_count=1)["model"]["labels"]) == 4

    # A node that names no model is private too, in a fleet whose token has no mode.
    new_node.edit_settings(dict.fromkeys(private_settings) | {"learning.enabled": False})
    wait_until(lambda: "switched off" in new_node.client.status()["activity"])
    old_node.edit_settings(
        {"learning.enabled": True, "data.path": None, "network.peers": [new_node.get_address()]}
    )
    wait_until(lambda: "privacy.mode" in str(old_node.get_history()))
    assert get_model_labels(old_node) == {"amber", "blue"}
