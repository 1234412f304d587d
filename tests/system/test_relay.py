"""Summaries and withdrawals that reach nodes which never meet their origin."""

import os
import random
import shutil
import signal
import time

import numpy as np
import pytest

from tests import fashion_mnist
from tests.fashion_mnist import LABELS
from tests.system.driver import (
    get_event_details,
    get_model_labels,
    run_cli,
    run_cli_json,
    wait_until,
)
from tests.system.topology import (
    add_learner,
    assert_equal_heads,
    list_chain_links,
    list_mesh_links,
    load_kept_heads,
    set_links,
    start_linked,
    wait_until_links_settle,
)

SMALL_MODEL = {"model__source": "cnn", "model__size": fashion_mnist.SMALL_IMAGE_SIZE}
# Untrained, `mlp` is a frozen trunk like the default, with much smaller summaries.
HISTORY_MODEL = os.environ.get("OPL_HISTORY_MODEL", "mlp")


def add_image_learner(fleet, labels, count=20, **settings):
    data_path = fleet.root / f"data{len(fleet) + 1}"
    fashion_mnist.write_image_directory(data_path, labels, count, 60 * len(fleet))
    return add_learner(fleet, data_path if labels else None, **SMALL_MODEL, **settings)


def test_chain_of_six_learns_every_label_and_forgets_a_deleted_one(fleet):
    for labels in (*([label] for label in LABELS[:2]), [], *([label] for label in LABELS[2:])):
        add_image_learner(fleet, labels)
    links = list_chain_links(6)
    start_linked(fleet, links)
    assert [get_model_labels(daemon) for daemon in fleet] == [set(LABELS)] * 6
    assert sum("relayed by node2" in line for line in get_event_details(fleet[0], "summary")) == 3
    contributors = {peer["name"]: peer for peer in run_cli_json(fleet[0], "peers", "--all")}
    assert contributors.keys() == {"node2", "node4", "node5", "node6"}
    assert contributors["node6"]["via"] == ["relay"]
    assert contributors["node6"]["labels"] == {LABELS[-1]: 20}
    assert all(peer["last_contact"] for peer in contributors.values())

    # The first node is off until the origin has gone, so only a relay can tell it.
    fleet[0].stop()
    shutil.rmtree(fleet.root / "data6" / LABELS[-1])
    wait_until(lambda: get_model_labels(fleet[1]) == set(LABELS[:-1]))
    fleet[5].stop()
    fleet[0].start()
    wait_until_links_settle(fleet[:5], links[:4])
    for daemon in fleet[:5]:
        assert get_model_labels(daemon) == set(LABELS[:-1])
        assert not any(LABELS[-1] in head.labels for head in load_kept_heads(daemon))


def test_origin_that_blocks_a_node_is_not_relayed_to_it(fleet):
    for label in LABELS[:3]:
        add_image_learner(fleet, [label])
    fleet[0].start()
    blocked_id = wait_until(fleet[0].get_status)["id"]
    fleet[0].stop()
    run_cli("-n", fleet[2].directory.path, "peers", "block", blocked_id)
    start_linked(fleet, list_chain_links(3))
    assert get_model_labels(fleet[0]) == set(LABELS[:2])
    assert get_model_labels(fleet[2]) == set(LABELS[1:3])


def test_origin_with_a_lost_database_outranks_its_earlier_announcement(fleet):
    origin = add_image_learner(fleet, LABELS[:2])
    learner = add_image_learner(fleet, LABELS[2:3])
    start_linked(fleet, [(0, 1)])
    origin.stop()
    learner.stop()
    for path in origin.directory.path.glob("opl.db*"):
        path.unlink()
    shutil.rmtree(fleet.root / "data1" / LABELS[0])
    start_linked(fleet, [(0, 1)])
    origin.stop()
    (report,) = wait_until(
        lambda: not learner.client.peers() and learner.client.peers(include_absent=True)
    )
    assert report["labels"].keys() == {LABELS[1]}
    assert get_model_labels(learner) == set(LABELS[1:3])


class RandomHistory:
    """Applies random changes to nodes whose samples are rows, one to a file."""

    def __init__(self, fleet, seed):
        self.daemons = list(fleet)
        self.data_paths = [fleet.root / f"data{number}" for number in range(1, len(fleet) + 1)]
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(seed)

    def add_rows(self, data_path=None, label=None, row_count=None):
        label = label or self.random.choice("abcd")
        directory = (data_path or self.random.choice(self.data_paths)) / label
        directory.mkdir(parents=True, exist_ok=True)
        centre = 3 * np.eye(4)["abcd".index(label)]
        for _ in range(row_count or self.random.choice([1, 4, 25])):
            row = (centre + self.rng.normal(size=4)).astype(np.float32)
            np.save(directory / f"{self.random.getrandbits(40)}.npy", row)

    def select_files(self):
        data_path = self.random.choice(self.data_paths)
        directory = self.random.choice(sorted(data_path.iterdir()))
        paths = sorted(directory.iterdir())
        return self.random.sample(paths, min(len(paths), self.random.choice([1, 12, 1000])))

    def delete_rows(self):
        for path in self.select_files():
            path.unlink()

    def relabel_rows(self):
        label = self.random.choice("abcd")
        for path in self.select_files():
            (path.parents[1] / label).mkdir(exist_ok=True)
            path.rename(path.parents[1] / label / path.name)

    def restart_node(self):
        daemon = self.random.choice(self.daemons)
        daemon.stop(self.random.choice([signal.SIGTERM, signal.SIGKILL]))
        self.random.choice([self.delete_rows, self.add_rows])()
        daemon.start()

    def change_links(self, links=None):
        if links is None:
            links = self.random.sample(
                list_mesh_links(len(self.daemons)), self.random.randint(1, 3)
            )
        # A running node would reconnect to the last address of a peer.
        for daemon in self.daemons:
            daemon.send_signal(signal.SIGTERM)
        for daemon in self.daemons:
            daemon.stop()
        set_links(self.daemons, links)
        for daemon in self.daemons:
            daemon.start()

    def apply_changes(self, change_count):
        operations = [self.add_rows, self.delete_rows, self.relabel_rows] * 2
        operations += [self.restart_node, self.change_links, self.change_links]
        for operation in self.random.choices(operations, k=change_count):
            operation()
            # Any part of the consequences may have happened when the next change comes.
            daemon = self.random.choice(self.daemons)
            for _ in range(self.random.choice([0, 10, 60])):
                if (daemon.get_status() or {}).get("settled"):
                    break
                time.sleep(0.02)


@pytest.mark.parametrize("seed", range(int(os.environ.get("OPL_HISTORY_SEEDS", "2"))))
def test_heads_after_a_random_history_equal_those_of_a_new_fleet(fleet, seed):
    node_count = 4
    for number in range(1, node_count + 1):
        add_learner(fleet, fleet.root / f"data{number}", model__source=HISTORY_MODEL)
    history = RandomHistory(fleet, seed)
    for data_path, labels in zip(history.data_paths, ("ab", "bc", "cd", "da"), strict=True):
        for label in labels:
            history.add_rows(data_path, label, 40)
    start_linked(fleet, list_chain_links(node_count))
    history.apply_changes(20)
    links = (list_chain_links, list_mesh_links)[seed % 2](node_count)
    if seed % 2:  # no link is removed, so the nodes keep what they have in memory
        set_links(fleet, links)
    else:
        history.change_links(links)
    wait_until_links_settle(fleet, links)

    for old_daemon, data_path in zip(history.daemons, history.data_paths, strict=True):
        old_daemon.stop()
        new_daemon = add_learner(fleet, data_path, model__source=HISTORY_MODEL)
        # The ledger determines which of the samples are shared.
        new_daemon.directory.index_path.mkdir(exist_ok=True)
        shutil.copy(old_daemon.directory.index_path / "ledger.db", new_daemon.directory.index_path)
    start_linked(fleet[node_count:], links)
    for old_daemon, new_daemon in zip(history.daemons, fleet[node_count:], strict=True):
        assert_equal_heads(load_kept_heads(old_daemon)[0], load_kept_heads(new_daemon)[0])
        if seed % 2:  # the same holders have evaluated both, so the calibration is equal too
            assert_equal_heads(
                old_daemon.load_served_model().head, new_daemon.load_served_model().head
            )
