"""Real daemons on emulated boards."""

from tests import fashion_mnist
from tests.hwprobe.board_emulation import write_emulated_board
from tests.system.driver import (
    get_event_details,
    get_model_labels,
    get_worker_processes,
    run_cli_json,
    start_node,
    wait_until,
    wait_until_settled,
)


def test_hot_board_refuses_then_stops_and_still_predicts(fleet, tmp_path):
    board = write_emulated_board(tmp_path / "sys", "pi4")
    hot_node = start_node(
        fleet,
        ["pullover", "coat"],
        learning_enabled=True,
        hardware__sysfs_root=str(tmp_path / "sys"),
    )
    wait_until_settled(hot_node)
    board.set_temperature(81)
    wait_until(lambda: hot_node.get_status()["thermal"] == "serious")
    learner = start_node(fleet, ["t-shirt"], learning_enabled=True, steps=20_000)
    wait_until(
        lambda: learner.get_status() and learner.client.peers() and get_model_labels(learner)
    )
    assert not run_cli_json(hot_node, "status")["accepting"]
    assert get_model_labels(learner) == {"t-shirt"}

    board.set_temperature(45)
    wait_until(
        lambda: any(session["doing"] == "gradient" for session in hot_node.client.sessions())
    )
    board.set_temperature(90)
    wait_until(lambda: not get_worker_processes(hot_node) and not hot_node.client.sessions(), 10)
    assert "too hot" in hot_node.get_status()["activity"]
    wait_until(lambda: any("hot" in line for line in get_event_details(learner, "interrupted")))
    prediction = hot_node.client.predict(fashion_mnist.load_images("coat")[0])
    assert prediction["label"] in get_model_labels(hot_node)
    assert len(get_model_labels(learner)) == 3


def test_board_with_low_memory_refuses(fleet):
    node = start_node(fleet, learning_enabled=True, hardware__memory_reserve_megabytes=10**7)
    status = wait_until(node.get_status)
    assert not status["accepting"]
    wait_until(lambda: "paused: memory" in node.get_status()["activity"])


def test_directory_moved_to_another_board_gets_a_new_key(fleet, tmp_path):
    board = write_emulated_board(tmp_path / "sys", "pi5")
    node = start_node(fleet, hardware__sysfs_root=str(tmp_path / "sys"))
    node_ids = [wait_until_settled(node)["id"]]
    for serial in (None, "10000000deadbeef"):
        node.stop()
        if serial:
            board.set_serial(serial)
        node.start()
        node_ids.append(wait_until_settled(node)["id"])
    assert node_ids[0] == node_ids[1] != node_ids[2]
