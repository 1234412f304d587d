"""The current code opens the node directories of the release, and continues from their state."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from opl.daemon.tree.client import TreeClient
from tests.released.comparison import assert_compatible, assert_same_predictions
from tests.released.harness import (
    Workspace,
    count_requests,
    extract_fixtures,
    load_fixture,
    wait_until,
)

NODE_NAMES = sorted(load_fixture("results.json")["nodes"])


def get_new_events(node, recorded):
    """Return the types of the events that followed the release's history, which must be intact."""
    released, history = recorded["nodes"][node.directory.name]["history"], node.get_history()
    assert_compatible(released, history[: len(released)])
    return [event["event"] for event in history[len(released) :]]


def predict_samples(node, samples_path):
    return node.run_cli_json("predict", samples_path)[::4]


def count_new_requests(node, recorded, peer, step):
    peer_id, released = peer.get_status()["id"], recorded["nodes"][node.directory.name]["records"]
    total = count_requests(node.client.records(), peer_id, step)
    return total - count_requests(released, peer_id, step)


def start_node(workspace, name, peer):
    node = workspace.open_node(name)
    node.connect_to(peer)
    return node.start()


@pytest.fixture(scope="module")
def peer(current, tmp_path_factory):
    """The neighbour that the released nodes learned from, which also serves the tree."""
    with Workspace(current, extract_fixtures(tmp_path_factory.mktemp("peer"))) as workspace:
        yield workspace.open_node("peer").start()


@pytest.mark.parametrize("name", NODE_NAMES)
def test_commands_read_a_stopped_node(workspace, recorded, name):
    node, expected = workspace.open_node(name), recorded["nodes"][name]
    assert_compatible(expected["versions"], node.run_cli_json("model", "list"), tolerance=1e-9)
    assert_compatible([expected["records"]], node.run_cli_json("report"))
    assert node.run_cli("token").strip() == expected["token"]
    assert node.run_cli("flower", "key") == expected["flower_key"]
    if expected["versions"]:
        predictions = predict_samples(node, workspace.root / expected["samples"])
        assert_same_predictions(expected["predictions"], predictions)
    assert get_new_events(node, recorded) == []


def test_rollback_serves_each_released_version(workspace, recorded):
    node = workspace.open_node("learner")
    for version, expected in recorded["predictions_by_version"].items():
        node.run_cli("model", "rollback", version)
        assert_same_predictions(expected, predict_samples(node, workspace.root / "test.csv"))


def test_a_held_rollback_can_be_released(workspace, recorded):
    node = workspace.open_node("rolled_back")
    newest, held, *_ = recorded["nodes"]["rolled_back"]["versions"]
    assert held["held"]
    assert node.run_cli_json("model", "release")["version"] == newest["version"]
    predictions = predict_samples(node, workspace.root / "test.csv")
    assert_same_predictions(recorded["nodes"]["learner"]["predictions"], predictions)


def test_the_backup_database_replaces_a_corrupt_one(workspace, recorded):
    node = workspace.open_node("learner")
    (node.directory / "opl.db").write_bytes(b"not a database" * 100)
    versions = node.run_cli_json("model", "list")
    assert_compatible(recorded["nodes"]["learner"]["versions"], versions, tolerance=1e-9)


def test_a_daemon_repeats_no_work_and_serves_its_model_and_tree(workspace, recorded, peer):
    node = start_node(workspace, "learner", peer)
    assert_compatible(recorded["learner_status"], node.wait_until_settled(peer_count=1))
    events = get_new_events(node, recorded)
    assert not {"promotion", "revision", "rest", "damage", "identity", "problem"} & set(events)
    # Each holder in range is summarised once more, since only a signed summary can be relayed.
    assert events.count("summary") == 2
    assert count_new_requests(node, recorded, peer, "gradient") == 0

    samples_path = workspace.root / "test.csv"
    rows = np.loadtxt(samples_path, np.float32, delimiter=",", skiprows=1, usecols=range(6))[::4]
    predictions = [node.client.predict(row) for row in rows]
    assert_same_predictions(omit_rows(recorded["nodes"]["learner"]["predictions"]), predictions)

    # Features cross the network in bfloat16, so scores differ from those of a single process.
    with TreeClient(node.directory, timeout=None) as client:
        predictions = client.classify(client.tree()["tree"], np.ascontiguousarray(rows))
    assert_compatible(omit_rows(recorded["tree_predictions"]), predictions, tolerance=0.05)


def write_sum_extractor(path, column_count):
    """Write a trunk whose 32 features all equal the sum of the columns."""
    weight = numpy_helper.from_array(np.ones((column_count, 32), np.float32), "weight")
    values = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])]
        for name, width in (("rows", column_count), ("embedding", 32))
    )
    node = helper.make_node("MatMul", ["rows", "weight"], ["embedding"])
    graph = helper.make_graph([node], "sum", *values, [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.write_bytes(model.SerializeToString())
    return path


def test_the_released_model_is_kept_against_a_worse_candidate(workspace, recorded, peer):
    samples_path, released = workspace.root / "test.csv", recorded["nodes"]["learner"]
    extractor_path = write_sum_extractor(workspace.root / "sum.onnx", column_count=6)
    workspace.open_node("learner").edit_settings({"model.source": str(extractor_path)})
    node = start_node(workspace, "learner", peer)
    status = node.wait_until_settled(peer_count=1)
    assert count_new_requests(node, recorded, peer, "evaluate") > 0
    assert "promotion" not in get_new_events(node, recorded)
    assert status["model"]["version"] == released["versions"][0]["version"]
    assert_same_predictions(released["predictions"], predict_samples(node, samples_path))


def omit_rows(predictions):
    return [{key: each[key] for key in ("label", "score", "unknown")} for each in predictions]


def test_training_resumes_from_the_checkpoint(workspace, recorded, peer):
    settings = {"learning.max_steps": recorded["checkpoint_steps"] + 10}
    workspace.open_node("training").edit_settings(settings)
    node = start_node(workspace, "training", peer)
    node.wait_until_settled(peer_count=1)
    gradient_count = count_new_requests(node, recorded, peer, "gradient")
    assert recorded["checkpoint_steps"] > 50 and 1 <= gradient_count <= 15
    assert "damage" not in get_new_events(node, recorded)


def test_pending_trunks_are_evaluated_and_absent_peers_labels_stay(workspace, recorded, peer):
    """Three trunks lack only the summary of `peer`. The holders of two other labels are gone."""
    node = start_node(workspace, "partial", peer)
    node.wait_until_settled(peer_count=1)
    newest, *_ = node.run_cli_json("model", "list")
    released, *_ = recorded["nodes"]["partial"]["versions"]
    is_promoted = newest["version"] > released["version"]  # which discards the older trunks
    assert is_promoted or count_new_requests(node, recorded, peer, "summarise") >= 3
    assert sorted(newest["labels"]) == sorted(released["labels"])
    assert not {"revision", "damage"}.intersection(get_new_events(node, recorded))


def test_another_board_renews_the_identity_and_keeps_the_budget_and_columns(workspace, recorded):
    (workspace.root / "sys/firmware/devicetree/base/serial-number").write_text("10000000c0ffee02")
    node = workspace.open_node("learner")
    # The release moved more than this, and the columns can come from the stored state only.
    node.edit_settings({"hardware.daily_megabytes": 0.1, "data.path": "../absent"})
    status = node.start().get_status()
    assert status["id"] != recorded["learner_status"]["id"]
    assert status["columns"] == recorded["learner_status"]["columns"]
    assert not status["accepting"]
    node.edit_settings({"hardware.daily_megabytes": 100})
    wait_until(node.get_status, lambda status: status["accepting"])


@pytest.mark.parametrize("keeps_index", [True, False])
def test_the_ledger_still_limits_what_is_shared(workspace, recorded, keeps_index):
    """`red` lost a shared sample, and `green` has five new ones, so neither is shared in full."""
    node, expected = workspace.open_node("ledger"), recorded["ledger_data"]
    if not keeps_index:
        (node.directory / "index/index.db").unlink()
    assert_compatible(expected, node.start().wait_until_settled()["data"])
    (workspace.root / "ledger_original_rows.csv").replace(workspace.root / "ledger_data/rows.csv")
    data = wait_until(
        lambda: node.get_status()["data"],
        lambda data: data["labels"]["red"] > expected["labels"]["red"],
    )
    assert data["shared"]["red"] > expected["shared"]["red"] + 9
    assert data["shared"]["green"] == expected["shared"]["green"]


def test_the_tree_directory_is_read(workspace, current, recorded):
    tree, samples_path = workspace.root / "tree", workspace.root / "test.csv"
    assert_compatible(recorded["tree"], current.run_cli_json("tree", "inspect", tree))
    predictions = current.run_cli_json("tree", "predict", samples_path, "--tree", tree)
    assert_same_predictions(recorded["tree_predictions"], predictions[::4])


def test_the_exported_model_is_loaded(workspace, current, recorded):
    model, samples_path = workspace.root / "exported.onnx", workspace.root / "test.csv"
    predictions = current.run_cli_json("predict", samples_path, "--model", model)
    assert_same_predictions(recorded["exported_predictions"], predictions[::4])
