"""Fleets of learners in which each node reaches only the peers that a test names."""

import itertools
from contextlib import closing

import numpy as np

from opl.daemon.config.settings import StorageSettings
from opl.daemon.config.settings_file import load_settings, update_settings_file
from opl.daemon.storage.node_store import NodeStore
from opl.lab.daemons import reserve_port
from tests.system.driver import wait_until

_MIN_SETTLED_POLLS = 8  # consecutive, since a change takes time to reach the other nodes


def add_learner(fleet, data_path=None, **settings):
    """Add a node that trains nothing and discovers no one. Give `settings` as `table__key`."""
    changes = {"learning.max_steps": 0, "network.mdns": False, "network.port": reserve_port()}
    if data_path:
        changes["data.path"] = str(data_path)
    return fleet.add_node(changes | {key.replace("__", "."): v for key, v in settings.items()})


def set_links(daemons, links):
    """Give `daemons` the links between the index pairs in `links`, and no others."""
    for index, daemon in enumerate(daemons):
        peers = [daemons[sum(link) - index] for link in links if index in link]
        ports = [load_settings(peer.directory.settings_path).network.port for peer in peers]
        addresses = [f"127.0.0.1:{port}" for port in ports]
        update_settings_file(daemon.directory.settings_path, {"network.peers": addresses})


def list_chain_links(node_count):
    return list(itertools.pairwise(range(node_count)))


def list_mesh_links(node_count):
    return list(itertools.combinations(range(node_count), 2))


def start_linked(daemons, links):
    set_links(daemons, links)
    for daemon in daemons:
        daemon.start()
    wait_until_links_settle(daemons, links)


def wait_until_links_settle(daemons, links):
    """Wait until each node has exactly its linked peers, and all stay settled."""
    __tracebackhide__ = True
    history = []

    def list_pending_nodes():
        pending = []
        for index, daemon in enumerate(daemons):
            status = daemon.get_status() or {"peers": None, "activity": "no answer"}
            if status["peers"] != sum(index in link for link in links) or not status["settled"]:
                pending.append((index, status["peers"], status["activity"]))
        return pending

    def has_stayed_settled():
        history.append(list_pending_nodes())
        return len(history) >= _MIN_SETTLED_POLLS and not any(history[-_MIN_SETTLED_POLLS:])

    wait_until(has_stayed_settled)


def load_kept_heads(daemon):
    """Return the head of each kept version before calibration, newest first."""
    with closing(NodeStore(daemon.directory, StorageSettings())) as store:
        return [
            store.load_model(model).head.scale_logits(1 / model.provenance.logit_scale)
            for model in store.list_kept_models()
        ]


def assert_equal_heads(head, expected_head):
    assert head.labels == expected_head.labels
    for name in ("weight", "bias"):
        expected = getattr(expected_head, name)
        tolerance = 2e-3 * np.abs(expected).max(initial=0)
        np.testing.assert_allclose(getattr(head, name), expected, atol=tolerance, rtol=0)
