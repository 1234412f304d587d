"""A daemon of the released commit appears in the fleet's status, also through another node."""

import pytest

from tests.released.harness import RELEASED_COMMIT, install_release, is_commit_available
from tests.system.driver import wait_until


def test_released_node_is_listed_through_a_current_one(workspace):
    if not is_commit_available(RELEASED_COMMIT):
        pytest.skip(f"needs git, and commit {RELEASED_COMMIT} in this checkout's history")
    release = install_release(RELEASED_COMMIT, workspace.root / "release")
    token = workspace.open_node("peer").run_cli("token").strip()
    settings = {"model.source": "cnn", "learning.enabled": False}
    old_settings = settings | {"data.path": "../images_a.npz"}
    old_node = workspace.create_node("old", old_settings, token, release).start()
    relay, laptop = (workspace.create_node(name, settings, token) for name in ("relay", "laptop"))
    relay.connect_to(old_node)
    relay.start()
    laptop.connect_to(relay)
    old_id = old_node.get_status()["id"]

    def find_report(reports):
        return next((x for x in reports if x["id"] == old_id and x["labels"]), None)

    assert wait_until(lambda: find_report(relay.client.get_fleet_status()))["in_range"]
    report = wait_until(lambda: find_report(laptop.run_cli_json("fleet", "status")))
    assert (report["version"], report["in_range"]) == (None, False)
    assert report["labels"] == old_node.get_status()["data"]["shared"]
    assert old_node.get_status()["peers"] == 1
    assert [x for x in old_node.get_history() if x["event"] in ("fault", "problem")] == []
