"""A tree from plan to prediction, on real daemons."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest

from opl.daemon.client import ResponseTimeoutError
from opl.daemon.config.settings_file import update_settings_file
from opl.daemon.tree.client import TreeClient, classify_stream
from opl.daemon.tree.directory import TreeDirectory
from opl.lab.compose.services import CONTAINER_BOARDS, set_temperature, write_sysfs
from opl.protocol.errors import OplError
from opl.protocol.tree import MAX_PENDING_BATCHES
from opl.trainers.data.inputs import PredictionInput
from tests import fashion_mnist
from tests.system.driver import get_worker_processes, run_command, start_node, wait_until
from tests.system.protocol_client import connect_client, create_credentials

GROUPS = {"tops": ("t-shirt", "pullover", "coat"), "others": ("trouser", "dress")}


def update_settings(daemon, settings):
    update_settings_file(daemon.directory.settings_path, settings)
    daemon.client.reload()


def extract_outcomes(predictions):
    return [(item["label"], item["unknown"]) for item in predictions]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree")
    for group, labels in GROUPS.items():
        fashion_mnist.write_image_directory(root / "data" / group, labels, 40)
    options = "--nested", "--boards", 5, "--model", "cnn", "--set", "model.size=16"
    run_command("tree", "plan", root / "tree", "--data", root / "data", *options)
    with pytest.raises(OplError, match="only planned"):
        run_command("tree", "predict", "--tree", root / "tree", fashion_mnist.TEST_DATA_PATH)
    run_command("tree", "train", root / "tree")
    return root / "tree"


def test_tree_predicts_in_one_process(tree):
    description = run_command("tree", "inspect", tree)
    assert {child["name"] for child in description["root"]["children"]} == GROUPS.keys()
    predictions = run_command("tree", "predict", "--tree", tree, fashion_mnist.TEST_DATA_PATH)
    expected_labels = np.array(fashion_mnist.LABELS)[np.load(fashion_mnist.TEST_DATA_PATH)["y"]]
    assert np.mean([item["label"] for item in predictions] == expected_labels) > 0.7


def test_damaged_tree_is_reported_and_training_repairs_it(tree, tmp_path):
    directory = TreeDirectory(shutil.copytree(tree, tmp_path / "tree"))
    for shard in sorted(directory.blob_store.directory.iterdir())[::2]:
        shard.write_bytes(b"")
    with pytest.raises(OplError, match="is damaged; repair the tree with"):
        run_command("tree", "predict", "--tree", directory.path, fashion_mnist.TEST_DATA_PATH)
    run_command("tree", "train", directory.path)
    directory.read_trained_tree()
    directory.definition_path.write_text('{"root":')
    assert not directory.has_unrelated_files()


@pytest.mark.parametrize("name", ["shards/train-000.tar", "tree.json"])
def test_planning_keeps_unrelated_files_with_the_names_of_a_tree(tmp_path, name):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text("{}")
    with pytest.raises(OplError, match="contains unrelated files"):
        run_command("tree", "plan", tmp_path, "--data", fashion_mnist.TEST_DATA_PATH, "--boards", 1)
    assert file.read_text() == "{}"


def test_rows_get_a_derived_taxonomy_and_may_grow_before_training(tmp_path):
    rng, data, directory = np.random.default_rng(0), tmp_path / "rows.npz", tmp_path / "tree"
    y = np.arange(400) % 4
    x = (4 * np.eye(4)[y] + rng.normal(size=(400, 4))).astype(np.float32)
    np.savez(data, x=x[:200], y=y[:200])
    with pytest.raises(OplError, match="contains unrelated files"):
        run_command("tree", "plan", tmp_path, "--data", data, "--boards", 3)
    assert (
        len(
            run_command("tree", "plan", directory, "--data", data, "--boards", 3)["root"][
                "children"
            ]
        )
        == 2
    )
    np.savez(data, x=x, y=y)
    assert run_command("tree", "train", directory)["accuracy"] > 0.8
    np.savez(data, x=x, y=y % 3)
    with pytest.raises(OplError, match=r"added to or removed from .*, so plan again: 3"):
        run_command("tree", "train", directory)


async def test_no_prediction_is_lost_when_boards_die_or_overheat(fleet, tree, tmp_path):
    write_sysfs(sysfs_root := tmp_path / "sys", CONTAINER_BOARDS[1])
    entry = start_node(fleet)
    killed_board = start_node(fleet, tree__serve=True)
    hot_board = start_node(fleet, tree__serve=True, hardware__sysfs_root=str(sysfs_root))
    wait_until(
        lambda: all((status := daemon.get_status()) and status["peers"] == 2 for daemon in fleet)
    )
    node = "-n", entry.directory.path

    async def get_refusal_detail():
        async with connect_client(
            entry.get_status()["port"], create_credentials(fleet.fleet).client_context
        ) as client:
            return (await client.send_request("enlist"))["detail"]

    assert "tree.serve is off" in await get_refusal_detail()
    update_settings(entry, {"tree.send": True})
    wait_until(lambda: all(daemon.get_status()["peers"] == 2 for daemon in fleet))
    assert "tree.serve is off" in await get_refusal_detail()
    with pytest.raises(OplError, match=r"tree\.send=true"):
        run_command("-n", killed_board.directory.path, "tree", "deploy", tree)
    with pytest.raises(OplError, match="no boards that serve trees are called node1"):
        run_command(*node, "tree", "deploy", tree, "--on", "all=node1")

    pins = "--on", "all=node3", "--on", "tops=node2"
    report = run_command(*node, "tree", "deploy", tree, *pins)
    assert [item["name"] for item in report["boards"]] == ["node2", "node3"]
    local_predictions, deployed_predictions = (
        run_command(*node, "tree", "predict", fashion_mnist.TEST_DATA_PATH, *options)
        for options in (("--tree", tree), ())
    )
    assert extract_outcomes(deployed_predictions) == extract_outcomes(local_predictions)
    for field in ("score", "anomaly"):
        assert [item[field] for item in deployed_predictions] == pytest.approx(
            [item[field] for item in local_predictions], abs=0.01
        )

    samples = np.random.default_rng(0).permutation(np.load(fashion_mnist.TEST_DATA_PATH)["x"])[
        :320, 6:22, 6:22, None
    ]
    np.savez(tmp_path / "crops.npz", x=samples)
    expected = extract_outcomes(
        run_command("tree", "predict", "--tree", tree, tmp_path / "crops.npz")
    )
    recipe, _ = TreeDirectory(tree).read_input_spec(TreeDirectory(tree).read_tree())

    def classify_batch(batch, timeout=None):
        with closing(TreeClient(entry.directory.path, timeout)) as client:
            return client.classify(report["tree"], batch)

    def classify_all_samples():
        inputs = (PredictionInput(None, row, sample) for row, sample in enumerate(samples))
        results = list(classify_stream(inputs, recipe, classify_batch, 4))
        assert [item.row for item, _ in results] == list(range(len(samples)))
        assert extract_outcomes(prediction for _, prediction in results) == expected

    def get_boards():
        return {item["name"]: item for item in run_command(*node, "tree", "inspect")["boards"]}

    def list_batch_sessions(daemon):
        return [session for session in daemon.client.sessions() if session["doing"] == "classify"]

    def classify_during_event(board, trigger_event):
        """Call `trigger_event` while batches wait on the suspended worker of `board`."""
        wait_until(lambda: not list_batch_sessions(board))
        suspended_workers = wait_until(
            lambda: classify_all_samples() or get_worker_processes(board)
        )
        for worker in suspended_workers:
            worker.suspend()
        with ThreadPoolExecutor(1) as executor:
            streaming = executor.submit(classify_all_samples)
            try:
                wait_until(
                    lambda: any(
                        session["role"] == "board" for session in list_batch_sessions(board)
                    )
                )
                assert {session["role"] for session in list_batch_sessions(entry)} == {"sender"}
                trigger_event()
            finally:
                for worker in suspended_workers:
                    with suppress(psutil.NoSuchProcess):
                        worker.resume()
            streaming.result()

    classify_during_event(killed_board, lambda: killed_board.stop(signal.SIGKILL))
    assert "tops" in get_boards()["node3"]["nodes"]
    assert run_command(*node, "tree", "inspect")["retries"] > 0

    def abandon_batches():
        for _ in range(MAX_PENDING_BATCHES + 1):
            with pytest.raises(ResponseTimeoutError):
                classify_batch(samples[:8], 0.05)

    classify_during_event(hot_board, abandon_batches)

    # A reload makes the entry read the deployed tree from its disk.
    classify_during_event(hot_board, lambda: update_settings(entry, {"tree.serve": True}))
    wait_until(lambda: get_boards().keys() == {"node1", "node3"})
    with (
        ThreadPoolExecutor(1) as executor,
        closing(TreeClient(entry.directory.path, None)) as client,
    ):
        deploying = executor.submit(client.deploy, TreeDirectory(tree), {"all": "node3"})
        wait_until(lambda: classify_all_samples() or deploying.done())
        deploying.result()

    def overheat_board():
        set_temperature(sysfs_root, 105)
        wait_until(
            lambda: not hot_board.get_status()["accepting"] and not list_batch_sessions(hot_board)
        )

    classify_during_event(hot_board, overheat_board)
    assert get_boards()["node3"]["problem"]
    assert len(get_boards()["node1"]["nodes"]) == 5
    with pytest.raises(OplError, match="samples of 256 bytes each"):
        classify_batch(samples[:65])
    for invalid_batch in (samples[:2].astype(np.float32), samples[:2].transpose(0, 3, 1, 2)):
        with pytest.raises(OplError, match="must be uint8:16x16x1"):
            classify_batch(invalid_batch)

    update_settings(entry, {"tree.serve": False, "network.blocked": [hot_board.get_status()["id"]]})
    wait_until(get_boards)
    with pytest.raises(OplError, match="node3: this node has blocked it"):
        run_command(*node, "tree", "deploy", tree)
