"""The Compose lab, as a user runs it. Set OPL_TEST_NODES=7 to test its default size."""

import csv
import json
import os
import shutil
import time
from base64 import b64encode
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from tests import fashion_mnist
from tests.machines import debian
from tests.system.driver import OPL_CLI, run_cli_failure, wait_until

NODE_COUNT = int(os.environ.get("OPL_TEST_NODES", 3))
LAB_NAME = "test"
PROJECT_NAME = f"opl-{LAB_NAME}"
LAB_DIRECTORY = debian.CHECKOUT / "build/labs" / LAB_NAME


def run_docker(*arguments):
    return debian.run_command("docker", *arguments)


def run_compose(*arguments):
    return debian.run_command(OPL_CLI, "compose", "--lab", LAB_NAME, *arguments)


def run_compose_json(*arguments):
    return json.loads(run_compose(*arguments, "--json"))


def get_statuses(command="status", *arguments):
    """Run a `compose` command that prints the nodes' states, and return each node's status."""
    return [state["status"] for state in run_compose_json(command, *arguments)]


def poll_until(condition):
    """Call `wait_until` with a long timeout and interval, since each poll starts processes."""
    return wait_until(lambda: condition() or time.sleep(2), timeout=600)


def inspect_containers():
    label_filter = f"label=com.docker.compose.project={PROJECT_NAME}"
    container_ids = run_docker("ps", "--all", "--quiet", "--filter", label_filter).split()
    return json.loads(run_docker("inspect", *container_ids)) if container_ids else []


def get_container_id(hostname):
    return next(
        container["Id"]
        for container in inspect_containers()
        if container["Config"]["Hostname"] == hostname
    )


def fetch_dashboard(url, password):
    """Return the HTTP status and the text of the dashboard's page."""
    url_parts = urlsplit(url)
    connection = HTTPConnection(url_parts.hostname, url_parts.port, timeout=60)
    credentials = b64encode(f"opl:{password}".encode()).decode()
    connection.request("GET", "/", headers={"Authorization": f"Basic {credentials}"})
    with connection.getresponse() as response:
        return response.status, response.read().decode()


@pytest.fixture(scope="module")
def initial_states():
    """Start the lab with learning disabled, so that the faults begin before learning does."""
    if (LAB_DIRECTORY / "compose.json").exists():
        run_compose("down")
    settings = ("--set", "learning.enabled=false", "--set", "learning.max_steps=30")
    try:
        base_image = debian.build_base_image()
        yield run_compose_json("up", "--nodes", NODE_COUNT, "--base", base_image, *settings)
    finally:
        run_compose("down")
    assert not inspect_containers() and not LAB_DIRECTORY.exists()
    for resource_type in ("volume", "network"):
        assert f"{PROJECT_NAME}_" not in run_docker(resource_type, "ls")


def test_containers_are_small_unprivileged_and_differently_limited(initial_states):
    image_bytes = int(run_docker("image", "inspect", "--format={{.Size}}", PROJECT_NAME))
    print(f"the image takes {image_bytes / 1e6:.0f} MB")
    assert image_bytes < 400e6
    containers = inspect_containers()
    assert len(containers) == len(initial_states) == NODE_COUNT
    host_configs = [container["HostConfig"] for container in containers]
    limits = {(config["CpuShares"], config["Memory"]) for config in host_configs}
    assert len(limits) == min(NODE_COUNT, 7)
    assert (LAB_DIRECTORY / "opl_token").read_text() not in json.dumps(containers)
    for container in containers:
        assert run_docker("exec", container["Id"], "id", "-u") == "10001\n"
        (bindings,) = filter(None, container["NetworkSettings"]["Ports"].values())
        assert [binding["HostIp"] for binding in bindings] == ["127.0.0.1"]
    assert "exists already" in run_cli_failure("compose", "--lab", LAB_NAME, "up", "--nodes", 4)
    assert "no node 'node99'" in run_cli_failure("compose", "--lab", LAB_NAME, "cut", "node99")


def test_nodes_learn_goals_despite_disconnection_rate_limit_and_overheating(initial_states):
    run_compose("cut", "node1")
    run_compose("slow", "node2", 20)
    run_compose("heat", "node3")
    poll_until(lambda: get_statuses()[2]["thermal"] == "critical")
    for node_number in range(1, NODE_COUNT + 1):
        run_compose("cli", node_number, "set", "learning.enabled=true")
    poll_until(lambda: get_statuses()[1]["peers"] == NODE_COUNT - 2)
    states = run_compose_json("status")[:3]
    assert [state["link"] for state in states] == ["cut", "20 Mbit/s", "up"]
    disconnected, rate_limited, overheated = (state["status"] for state in states)
    assert not disconnected["peers"] and not disconnected["model"]
    assert rate_limited["accepting"]
    assert not overheated["accepting"] and not overheated["model"]

    run_compose("restore", "node1")
    run_compose("cool", "node3")
    shutil.copy(fashion_mnist.TEST_DATA_PATH, LAB_DIRECTORY / "shared")
    for node_number, status in enumerate(get_statuses("wait", "--timeout", 1800), 1):
        sample_counts = status["data"]["labels"]
        assert len(sample_counts) == len(status["goal"]) == 2
        assert sum(sample_counts.values()) == 300
        assert not sample_counts.keys() & set(status["goal"])
        evaluation = run_compose_json("cli", node_number, "evaluate", "/shared/test.npz")
        print(status["name"], status["goal"], evaluation["accuracy"])
        assert evaluation["accuracy"] > 0.75
    peers = run_compose_json("cli", 1, "peers")
    assert [peer["via"] for peer in peers] == [["mdns"]] * (NODE_COUNT - 1)

    qdiscs = json.loads(
        run_docker("exec", get_container_id("node2"), "tc", "-json", "-stats", "qdisc")
    )
    assert [qdisc["bytes"] > 100_000 for qdisc in qdiscs if qdisc["kind"] == "tbf"] == [True, True]
    run_compose("restore", "node2")
    assert "Mbit" not in run_compose("status")


def test_dashboard_keeps_its_address_after_reconnection(initial_states):
    url = initial_states[0]["dashboard"]
    assert fetch_dashboard(url, "wrong")[0] == 401
    http_status, text = fetch_dashboard(url, urlsplit(url).password)
    assert http_status == 200 and f"node{NODE_COUNT}" in text


def test_report_covers_every_board(initial_states, tmp_path):
    output = run_compose("report", "--out", tmp_path / "lab.html", "--csv", tmp_path)
    for status in get_statuses():
        assert status["board"] in output
        assert status["board"] in (tmp_path / "lab.html").read_text()
    with (tmp_path / "timings.csv").open() as file:
        assert {"discover", "connect", "exchange"} <= {row["step"] for row in csv.DictReader(file)}


def test_node_is_healthy_and_keeps_state_when_container_is_recreated(initial_states):
    def get_health_statuses():
        return {container["State"]["Health"]["Status"] for container in inspect_containers()}

    poll_until(lambda: get_health_statuses() == {"healthy"})
    status_before = get_statuses()[0]
    run_docker("rm", "--force", get_container_id("node1"))
    status_after = get_statuses("up", "--base", debian.BASE_IMAGE)[0]
    assert status_after["id"] == status_before["id"]
    assert status_after["model"] == status_before["model"]
