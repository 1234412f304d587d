"""What a reload keeps, and what it replaces."""

import os
import socket
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from opl.daemon.client import Client
from opl.daemon.config.settings_file import update_settings_file
from tests.system.driver import (
    get_model_labels,
    request_api,
    run_cli,
    run_cli_failure,
    start_node,
    wait_until,
    wait_until_settled,
)


def list_peer_connections(node):
    connections = psutil.Process(node.process.pid).net_connections("tcp")
    return {(c.laddr, c.raddr) for c in connections if c.status == psutil.CONN_ESTABLISHED}


def wait_for_single_connection(node):
    wait_until(lambda: node.get_status()["peers"] == 1 and len(list_peer_connections(node)) == 1)
    return list_peer_connections(node)


@pytest.fixture
def pair(fleet):
    """A learner with two model versions, and its neighbour."""
    learner = start_node(fleet, ["trouser", "coat"], learning_enabled=True, network__mdns=False)
    address = f"127.0.0.1:{wait_until_settled(learner)['port']}"
    neighbour = start_node(fleet, ["dress"], network__mdns=False, network__peers=[address])
    wait_until(lambda: len(get_model_labels(learner)) == 3)
    wait_until_settled(learner)
    return learner, neighbour


def test_peer_connections_survive_unless_network_settings_change(pair):
    learner, neighbour = pair
    node_option = "-n", learner.directory.path
    (connection,) = wait_for_single_connection(learner)
    port = learner.get_status()["port"]

    run_cli(*node_option, "model", "rollback")
    assert get_model_labels(learner) == {"trouser", "coat"}
    assert learner.get_status()["data"]["labels"] == {"trouser": 60, "coat": 60}
    run_cli(*node_option, "model", "release")
    run_cli(*node_option, "set", "name=renamed", "hardware.cpu_share=0.9")
    wait_until(lambda: [peer["name"] for peer in neighbour.client.peers()] == ["renamed"])
    assert connection in list_peer_connections(learner)

    run_cli(*node_option, "set", f"network.port={port}")
    assert connection not in list_peer_connections(learner)
    wait_for_single_connection(learner)


def test_taken_port_is_rejected_and_the_previous_network_returns(fleet):
    node = start_node(fleet)
    wait_until_settled(node)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        taken_port = listener.getsockname()[1]
        error = run_cli_failure("-n", node.directory.path, "set", f"network.port={taken_port}")
        assert (
            f"the earlier settings still apply, because cannot listen on port {taken_port}" in error
        )
        port = node.get_status()["port"]
    assert port != taken_port
    socket.create_connection(("127.0.0.1", port)).close()


def test_command_reports_a_role_that_its_change_breaks(fleet):
    node = start_node(fleet)
    wait_until_settled(node)
    node_option = "-n", node.directory.path
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        error = run_cli_failure(*node_option, "set", f"enrichment.listen={address}")
        assert "the new settings apply, but the enrichment server role failed" in error
        assert f"cannot listen on {address}" in error
        run_cli(*node_option, "set", "name=unrelated")


def test_each_concurrent_reload_sees_the_change_made_before_it(fleet):
    node = start_node(fleet)
    wait_until_settled(node)

    def set_and_reload(key, get_status_value):
        with Client(node.directory.path) as client:
            for number in range(8):
                value = f"value{number}"
                update_settings_file(
                    node.directory.settings_path, {key: value if key == "name" else [value]}
                )
                client.reload()
                assert get_status_value(client.status()) == value

    with ThreadPoolExecutor() as executor:
        futures = [
            executor.submit(set_and_reload, "name", lambda status: status["name"]),
            executor.submit(set_and_reload, "learning.goal", lambda status: status["goal"][0]),
        ]
    for future in futures:
        future.result()


def test_role_request_is_answered_during_a_reload_with_a_taken_port(toy_node):
    toy_node.start()
    wait_until_settled(toy_node)
    reload_done = threading.Event()

    def send_requests():
        while not reload_done.is_set():
            assert request_api(toy_node, "POST", "/v1/toy/fault?kind=none") == (200, "done")

    with ThreadPoolExecutor() as executor, socket.create_server(("127.0.0.1", 0)) as listener:
        futures = [executor.submit(send_requests) for _ in range(4)]
        try:
            change = f"network.port={listener.getsockname()[1]}"
            run_cli_failure("-n", toy_node.directory.path, "set", change)
            reload_done.set()
            for future in futures:
                future.result(timeout=20)
        finally:
            reload_done.set()
            toy_node.stop()  # ends any request that is still unanswered


def test_settings_that_change_during_start_up_are_applied(fleet):
    node = start_node(fleet, start=False)
    database_path = node.directory.database_path
    with closing(sqlite3.connect(database_path, isolation_level=None)) as connection:
        connection.execute("BEGIN EXCLUSIVE")  # blocks the daemon after it has read its settings
        node.start()
        process = psutil.Process(node.process.pid)
        wait_until(lambda: str(database_path) in [file.path for file in process.open_files()])
        update_settings_file(node.directory.settings_path, {"name": "renamed"})
    assert wait_until_settled(node)["name"] == "renamed"


def test_reload_while_the_data_observer_starts_leaks_no_thread(fleet):
    node = start_node(fleet, ["coat"], count=2, as_directory=True, start=False)
    for index in range(1000):  # each takes the observer's start one more inotify watch
        (fleet.root / "data1" / "coat" / str(index)).mkdir()
    node.start()
    wait_until_settled(node)

    def count_inotify_instances():
        paths = Path(f"/proc/{node.process.pid}/fd").iterdir()
        return sum("inotify" in os.path.realpath(path) for path in paths)

    for _ in range(20):
        node.client.reload()
    wait_until_settled(node)
    assert count_inotify_instances() == 1


def test_reload_of_a_repaired_neighbour_ends_the_learners_backoff(fleet):
    # An engine environment without the engine's library. It runs only the worker, since pip would
    # install into the tests' own environment.
    environment_path = fleet.root / "environment"
    interpreter_path = environment_path / "bin" / "python"
    interpreter_path.parent.mkdir(parents=True)
    interpreter_path.write_text(
        f'#!/bin/sh\ncase "$*" in *"-m opl.daemon.worker"*) exec {sys.executable} "$@";; esac\n'
    )
    interpreter_path.chmod(0o755)
    (environment_path / ".installed").touch()
    neighbour = start_node(
        fleet,
        ["dress", "coat"],
        network__mdns=False,
        engine__name="ort-training",
        engine__environment=str(environment_path),
    )
    address = f"127.0.0.1:{wait_until_settled(neighbour)['port']}"
    learner = start_node(
        fleet, learning_enabled=True, network__mdns=False, network__peers=[address]
    )

    def has_backoff():
        status = learner.get_status()
        return status and any("cannot learn from" in notice for notice in status["notices"])

    wait_until(has_backoff)
    run_cli("-n", neighbour.directory.path, "set", "engine.name=ort")
    wait_until(lambda: not has_backoff(), timeout=20)  # the backoff itself lasts 60 s or more
    wait_until(lambda: get_model_labels(learner) == {"dress", "coat"})
