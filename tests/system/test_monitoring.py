"""The dashboard, `top`, `/metrics` and the report of real daemons."""

import asyncio
import csv
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from base64 import b64encode
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.async_api import expect

from opl.daemon.config.password import hash_password
from opl.daemon.config.settings import StorageSettings
from opl.daemon.report.record_loader import RECORDS_ADAPTER
from opl.daemon.storage.node_store import NodeStore
from tests import fashion_mnist
from tests.hwprobe.board_emulation import write_emulated_board
from tests.system.browser import has_horizontal_overflow, open_phone_page, requires_chromium
from tests.system.driver import (
    OPL_CLI,
    get_model_labels,
    run_cli,
    run_cli_failure,
    run_cli_json,
    start_node,
    wait_until,
    wait_until_settled,
)
from tests.system.forked_processes import ForkedDaemons
from tests.system.mock_peers import serve_mock_peers
from tests.system.protocol_client import build_test_model, open_session

# Names that a browser, a terminal, a spreadsheet or a template engine would interpret.
PEER_NAME = '=1+1<img src=x onerror="document.title=1">\x1b[41m[bold]\u202e'
ESCAPED_PEER_NAME = r'=1+1<img src=x onerror="document.title=1">\x1b[41m[bold]\u202e'
LABEL = '@x</svg><script>alert("\\")</script>[/red]{{7*7}}'
TRAINING_STEP_COUNT = 50
TIMEOUT_SECONDS = 90


def require_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


class DashboardResponse(NamedTuple):
    status: int
    text: str


def request_dashboard(url, path="/", password=None, method="GET", **headers):
    if password:
        headers["Authorization"] = "Basic " + b64encode(f"x:{password}".encode()).decode()
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return DashboardResponse(response.status, response.read().decode())


def read_stored_records(daemon):
    with closing(NodeStore(daemon.directory, StorageSettings())) as store:
        return store.measurements.read_records()


def count_steps(records, role):
    """Return how often each recorded step was taken in `role`."""
    step_counts = {timing.step: 0 for timing in records.timings}
    for timing in records.timings:
        if timing.role == role:
            step_counts[timing.step] += timing.count
    return step_counts


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A learner on an emulated Pi, and the neighbour with `PEER_NAME` that it trained with."""
    root = tmp_path_factory.mktemp("pair")
    write_emulated_board(root / "sys", "pi4").set_temperature(51)
    data_path = root / "neighbour.npz"
    images = fashion_mnist.load_images("coat")[:60]
    np.savez(data_path, x=images, y=np.zeros(60, int), classes=[LABEL])
    with ForkedDaemons(root) as fleet:
        neighbour = start_node(fleet, name=PEER_NAME, data__path=str(data_path))
        learner = start_node(
            fleet,
            ["trouser"],
            learning_enabled=True,
            steps=TRAINING_STEP_COUNT,
            model__size=fashion_mnist.SMALL_IMAGE_SIZE,
            hardware__sysfs_root=str(root / "sys"),
        )
        wait_until(lambda: len(get_model_labels(learner)) == 2)
        fleet.wait_until_settled(200)
        yield learner, neighbour
    assert not any("Traceback" in daemon.log_path.read_text() for daemon in fleet)


@pytest.fixture
def learner(pair):
    return pair[0]


@pytest.fixture
async def page():
    async with open_phone_page() as browser_page:
        yield browser_page


def test_both_sides_record_the_same_steps_and_bytes(pair, learner):
    learner_records, neighbour_records = RECORDS_ADAPTER.validate_python(
        [daemon.client.records() for daemon in pair]
    )
    requested = count_steps(learner_records, "learner")
    answered = count_steps(neighbour_records, "neighbour")
    # The neighbour is the only holder of its label, so every step needs its gradient.
    assert requested["gradient"] == answered["gradient"] >= TRAINING_STEP_COUNT
    assert requested["discover"] == answered["discover"] == 1
    assert all(requested[step] == answered[step] > 0 for step in ("exchange", "summarise"))
    assert requested["connect"] > answered.get("connect", 0) == 0
    received_bytes = sum(timing.received for timing in learner_records.timings)
    sent_bytes = sum(timing.sent for timing in neighbour_records.timings)
    assert received_bytes == pytest.approx(sent_bytes, rel=0.01)
    assert all(timing.seconds > 0 for timing in learner_records.timings if timing.count)
    assert {heat.temperature for heat in learner_records.heat} == {51}
    served_model = learner.get_status()["model"]
    recorded_accuracies = {
        score.label: score.accuracy
        for score in learner_records.scores
        if score.version == served_model["version"]
    }
    assert recorded_accuracies == served_model["accuracy"]
    wait_until(lambda: count_steps(read_stored_records(learner), "learner") == requested)
    assert len(read_stored_records(learner).timings) == len(requested)  # one row for each step


@requires_chromium
async def test_names_are_escaped_on_the_dashboard_and_in_the_report(learner, page, tmp_path):
    dashboard_url = learner.get_status()["dashboard"]
    requested_urls = set()
    page.on("request", lambda request: requested_urls.add(request.url))
    run_cli("report", learner.directory.path.parent, "--out", tmp_path / "lab.html")
    page_urls = [dashboard_url, f"{dashboard_url}report", (tmp_path / "lab.html").as_uri()]
    for url in page_urls:
        await page.goto(url)
        text = await page.locator("main").text_content()
        assert ESCAPED_PEER_NAME in text
        assert LABEL in text
        assert await page.locator("main img, main script").count() == 0
        assert not await has_horizontal_overflow(page)
        if url == dashboard_url:
            row = page.locator(".matrix tr", has_text=ESCAPED_PEER_NAME)
            assert await row.locator("td").all_inner_texts() == ["60", ""]
            for title, expected_text in (
                ("Contributions", "gradients"),
                ("Temperature and load", "throttles at 80 °C"),
            ):
                await expect(page.locator("section", has_text=title)).to_contain_text(expected_text)
    assert requested_urls == set(page_urls)


def test_names_are_escaped_in_terminals_and_csv_files(learner, tmp_path):
    on_learner = ("-n", learner.directory.path)
    for command, name in (("top", LABEL), ("peers", ESCAPED_PEER_NAME), ("status", LABEL)):
        output = run_cli(*on_learner, command, env={**os.environ, "COLUMNS": "400"})
        assert name in output
        assert output.replace("\n", "").isprintable()
    run_cli(*on_learner, "report", "--csv", ".", cwd=tmp_path)
    for file_name, column, name in (
        ("timings.csv", "name", ESCAPED_PEER_NAME),
        ("scores.csv", "label", LABEL),
    ):
        with (tmp_path / file_name).open(newline="") as file:
            assert f"'{name}" in {row[column] for row in csv.DictReader(file)}


@require_program("promtool")
def test_promtool_accepts_the_metrics(pair):
    learner_metrics, neighbour_metrics = (
        request_dashboard(daemon.get_status()["dashboard"], "/metrics").text for daemon in pair
    )
    for metrics in (learner_metrics, neighbour_metrics):
        result = subprocess.run(["promtool", "check", "metrics"], input=metrics.encode())
        assert result.returncode == 0
        assert "\x1b" not in metrics
    assert "opl_temperature_celsius 51.0" in learner_metrics
    assert 'opl_steps_total{role="neighbour",step="discover",thermal=' in neighbour_metrics


@require_program("tmux")
def test_top_adapts_to_the_terminal_size_and_restores_its_mode(learner, tmp_path):
    def run_tmux(*arguments):
        command = ["tmux", "-u", "-S", tmp_path / "tmux", "-f", os.devnull, *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout

    def wait_for_screen(expected_text):
        def capture_matching_screen():
            screen = run_tmux("capture-pane", "-p")
            return screen if expected_text in screen else None

        return wait_until(capture_matching_screen)

    top_command = f"env -u COLUMNS -u LINES {OPL_CLI} -n {learner.directory.path} top"
    shell_command = f"{top_command}; echo exited with $? $(stty -a | grep -o .icanon); cat"
    run_tmux("new-session", "-d", "-x", "80", "-y", "24", shell_command)
    try:
        screen = wait_for_screen("accepting")
        assert all(text in screen for text in ("51 °C", "trouser", "=1+1<img", "No sessions"))
        run_tmux("resize-window", "-x", "50", "-y", "14")
        assert "accepting" in wait_for_screen("label 1/2")
        run_tmux("send-keys", "q")
        assert "exited with 0 icanon" in wait_for_screen("exited with")
    finally:
        run_tmux("kill-server")


def test_status_command_imports_no_heavy_library(learner):
    command = [sys.executable, "-X", "importtime", OPL_CLI, "-n", learner.directory.path, "status"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert learner.get_status()["dashboard"] in result.stdout
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in modules
    assert not modules & {"aiohttp", "asyncio", "jinja2", "numpy", "pydantic", "rich", "sqlite3"}


def count_contributors(daemon):
    with closing(NodeStore(daemon.directory, StorageSettings())) as store:
        return len(store.list_contributors())


@requires_chromium
async def test_page_refreshes_from_no_peers_to_fifty(fleet, page):
    password = "a-password"
    node = start_node(
        fleet,
        learning__goal=["label 0", "badger"],
        dashboard__password_hash=hash_password(password),
    )
    on_node = ("-n", node.directory.path)
    url = (await asyncio.to_thread(wait_until_settled, node))["dashboard"]
    await page.goto(url.replace("//", f"//x:{password}@"))
    await expect(page.get_by_text("No peer is in range")).to_be_visible()

    labels_by_peer = {
        f"field {index:02}": {f"label {index % 40}": 10 + index} for index in range(50)
    }
    # The data readers reject such a label, but a peer can still send one.
    labels_by_peer["field 00"] = {"\x1b]0;title\x07": 10}
    async with serve_mock_peers(fleet.fleet, labels_by_peer) as addresses:
        await asyncio.to_thread(run_cli, *on_node, "set", f"network.peers={addresses}")
        await asyncio.to_thread(wait_until, lambda: count_contributors(node) == 50)
        database_mtime_ns = node.directory.database_path.stat().st_mtime_ns
        await page.get_by_label("Show all 51").check()
        await page.evaluate("document.querySelector('main').id = 'stale'")
        await expect(page.locator("#stale")).to_have_count(0)
        await expect(page.locator(".matrix tbody tr:visible")).to_have_count(51)
        assert await page.locator(".missing").all_inner_texts() == ["no holder"]
        assert r"\x1b]0;title\x07" in await page.locator(".matrix thead").text_content()
        assert not await has_horizontal_overflow(page)

        narrow_environment = {**os.environ, "COLUMNS": "60"}
        top_output = await asyncio.to_thread(run_cli, *on_node, "top", env=narrow_environment)
        assert top_output.count("field") == 50
        assert max(map(len, top_output.splitlines())) <= 60
        assert r"\x1b]0;title" in top_output
        assert "\x1b" not in top_output
        metrics = await asyncio.to_thread(request_dashboard, url, "/metrics", password)
        assert "\x1b" not in metrics.text
        assert node.directory.database_path.stat().st_mtime_ns == database_mtime_ns

    node.stop()
    await expect(page.get_by_text("The node is not responding")).to_be_visible()


def test_share_requires_a_password_and_unshare_removes_it(fleet):
    node = start_node(fleet)
    on_node = ("-n", node.directory.path)
    url = wait_until_settled(node)["dashboard"]
    assert urlsplit(url).hostname == "127.0.0.1"
    assert "markupsafe" not in Path(f"/proc/{node.process.pid}/maps").read_text()
    statuses = [request_dashboard(url, path).status for path in ("/", "/metrics", "/v1/status")]
    assert statuses == [200, 200, 404]
    assert request_dashboard(url, method="POST").status == 405
    assert request_dashboard(url, Host="other.example").status == 403

    share_command = ("dashboard", "share", "--host", "127.0.0.2")
    share_result = run_cli_json(node, *share_command)
    (shared_url,) = share_result["urls"]
    password = share_result["password"]
    assert password not in node.directory.settings_path.read_text() + node.log_path.read_text()
    for path in ("/", "/report", "/metrics"):
        assert request_dashboard(shared_url, path).status == 401
    assert request_dashboard(shared_url, password=password, Host="board.example").status == 200

    stdin_command = (*on_node, *share_command, "--password-stdin")
    assert "8 to 256" in run_cli_failure(*stdin_command, input="short\n")
    assert shared_url in run_cli(*stdin_command, input="my own one\r\n")
    assert request_dashboard(shared_url, password="my own one").status == 200
    statuses = [request_dashboard(shared_url, password=password).status for _ in range(6)]
    assert statuses == [401] * 5 + [429]

    run_cli(*on_node, "dashboard", "unshare")
    assert request_dashboard(run_cli_json(node, "dashboard")["url"]).status == 200
    with pytest.raises(ConnectionRefusedError):
        request_dashboard(shared_url)


def test_share_repairs_a_public_host_that_has_no_password(fleet):
    node = start_node(fleet, start=False)
    with node.directory.settings_path.open("a") as file:
        file.write('[dashboard]\nhost = "0.0.0.0"\n')
    assert "dashboard share" in run_cli_failure("-n", node.directory.path, "history")
    assert run_cli_json(node, "dashboard", "share")["urls"] == []
    assert run_cli_json(node, "history") == []


def test_port_in_use_is_reported_and_oldest_connections_are_evicted(fleet):
    with socket.create_server(("127.0.0.1", 0)) as conflicting_listener:
        address = conflicting_listener.getsockname()
        node = start_node(fleet, dashboard__port=address[1])
        assert "address already in use" in wait_until_settled(node)["notices"][0]
    url = wait_until(lambda: node.get_status()["dashboard"])
    with ExitStack() as stack:
        connections = [
            stack.enter_context(socket.create_connection(address, TIMEOUT_SECONDS))
            for _ in range(70)
        ]
        connections[-1].sendall(b"GET / HTTP/1.1\r\nnot a header\r\n\r\n")
        assert b" 400 " in connections[-1].recv(100)
        assert request_dashboard(url).status == 200
        assert connections[0].recv(1) == b""


async def test_epochs_are_timed_by_thermal_state_across_a_restart(fleet, tmp_path):
    board = write_emulated_board(tmp_path / "sys", "pi4")
    labels = ["coat", "dress"]
    node = start_node(fleet, labels, count=20, start=False, hardware__sysfs_root=str(board.root))
    for celsius, epoch_count in ((45, 3), (77, 2)):
        board.set_temperature(celsius)
        start_time = time.monotonic()
        node.start()
        async with open_session(wait_until_settled(node)["port"], fleet.fleet, labels) as session:
            await session.upload_model(build_test_model(labels))
            reply = await session.send_request(
                "train", epochs=epoch_count, blocks=[], batch=16, optimiser="sgd", rate=0.01
            )
            assert reply["type"] == "update"
        node.stop()
    (records,) = json.loads(run_cli("report", node.directory.path, "--json"))
    first, second = (timing for timing in records["timings"] if timing["step"] == "epoch")
    assert (first["thermal"], first["count"]) == ("nominal", 3)
    assert (second["thermal"], second["count"]) == ("fair", 2)
    assert second["seconds"] < second["at"] - first["at"] < time.monotonic() - start_time
    assert records["device"].startswith("Raspberry Pi 4")
