"""A fleet of the released commit upgrades one board at a time, and then retires its token."""

import pytest

from tests.released.harness import RELEASED_COMMIT, install_release, is_commit_available, wait_until

LABELS = ["amber", "blue", "green", "red"]


def test_fleet_upgrades_board_by_board_and_retires_its_token(workspace):
    if not is_commit_available(RELEASED_COMMIT):
        pytest.skip(f"needs git, and commit {RELEASED_COMMIT} in this checkout's history")
    release = install_release(RELEASED_COMMIT, workspace.root / "release")
    settings = {"model.source": "cnn", "learning.max_steps": 0}
    first_settings = settings | {"data.path": "../images_a.npz"}
    second_settings = settings | {"data.path": "../images_b.npz", "learning.enabled": False}
    old_token = workspace.create_node("first", first_settings, None, release).run_cli("token")
    second_settings["network.port"] = int(workspace.reserve_address().rpartition(":")[2])
    old_second = workspace.create_node("second", second_settings, old_token.strip(), release)
    second_id = old_second.start().get_status()["id"]

    # The first board is upgraded, and takes the key even before the second one is.
    first = workspace.open_node("first")
    first.connect_to(old_second)
    first.start().run_cli("fleet", "key", "claim")
    assert first.wait_until_settled(peer_count=1)["model"]["labels"] == LABELS

    # A board that joins with the new token works with the released one.
    third_settings = settings | {"network.peers": [old_second.get_address()]}
    third = workspace.create_node("third", third_settings, first.run_cli("token").strip())
    wait_until(third.start().get_status, lambda status: status["model"])
    third.stop()

    old_second.stop()
    second = workspace.open_node("second")
    second.edit_settings({"learning.enabled": True})
    second.start()
    wait_until(lambda: not (second.directory / "fleet.token").exists())
    status = wait_until(
        second.get_status, lambda x: x["peers"] and x["model"] and x["model"]["labels"] == LABELS
    )
    assert status["id"] == second_id
    files = [path for path in second.directory.iterdir() if path.is_file()]
    assert not any(old_token.strip().encode() in path.read_bytes() for path in files)
