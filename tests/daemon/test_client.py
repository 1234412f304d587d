"""`Client` against a mock control API on a Unix socket."""

import io
import json
import os
import resource
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer

import numpy as np
import pytest

from opl.daemon.client import Client, NotRunning, ResponseTimeoutError
from opl.daemon.config.node_directory import NodeDirectory
from opl.protocol.errors import (
    InvalidInputError,
    NoModelError,
    OplError,
    UnavailableError,
    WorkerError,
)

SHORT_TIMEOUT_SECONDS = 0.1
SELECT_DESCRIPTOR_LIMIT = 1024


class MockControlHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def setup(self):
        super().setup()
        self.server.connections.append(self.connection)

    def handle_request(self):
        server = self.server
        server.requests.append(
            (self.path, self.rfile.read(int(self.headers["Content-Length"] or 0)))
        )
        content = json.dumps(server.response_body).encode()
        time.sleep(server.delay_seconds)
        if server.status is None:
            self.close_connection = True
            return
        with suppress(BrokenPipeError):  # the client may have timed out
            self.send_response(server.status)
            self.send_header("Content-Type", server.content_type)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = handle_request

    def log_message(self, *_):
        pass


class MockControlServer(ThreadingUnixStreamServer):
    """Answers each request as its attributes say. A `status` of None disconnects instead."""

    daemon_threads = True

    def __init__(self, address):
        super().__init__(address, MockControlHandler)
        self.status = 200
        self.content_type = "application/json"
        self.response_body = {"name": "shed"}
        self.delay_seconds = 0
        self.connections = []
        self.requests = []


@pytest.fixture
def node_path(tmp_path):
    (tmp_path / "opl.toml").touch()
    return tmp_path


@pytest.fixture
def server(node_path):
    with NodeDirectory(node_path).open_socket_address() as address:
        server = MockControlServer(address)
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def client(node_path):
    with Client(node_path) as client:
        yield client


@pytest.fixture
def short_timeout_client(node_path):
    with Client(node_path, SHORT_TIMEOUT_SECONDS) as client:
        yield client


@pytest.mark.parametrize(
    "send_request",
    [
        pytest.param(Client.adapt, id="adapt"),
        pytest.param(Client.enrich, id="enrich"),
        pytest.param(lambda client: next(client.events()), id="events"),
        pytest.param(
            lambda client: client._request_json("POST", "tree/deploy", b"{}"), id="deploy"
        ),
    ],
)
def test_long_running_request_outlasts_the_timeout(server, short_timeout_client, send_request):
    server.delay_seconds = 4 * SHORT_TIMEOUT_SECONDS
    assert send_request(short_timeout_client) == server.response_body


def test_timeout_applies_again_after_long_running_request(server, short_timeout_client):
    short_timeout_client.adapt()
    server.delay_seconds = 20 * SHORT_TIMEOUT_SECONDS
    with pytest.raises(ResponseTimeoutError):
        short_timeout_client.status()


def test_timeout_is_not_reported_as_not_running(server, short_timeout_client):
    server.delay_seconds = 20 * SHORT_TIMEOUT_SECONDS
    with pytest.raises(ResponseTimeoutError, match=r"/v1/status within 0\.1 s") as caught:
        short_timeout_client.status()
    assert not isinstance(caught.value, NotRunning)


def test_late_response_is_not_returned_for_the_next_request(server, short_timeout_client):
    server.delay_seconds = 20 * SHORT_TIMEOUT_SECONDS
    with pytest.raises(ResponseTimeoutError):
        short_timeout_client.status()
    server.delay_seconds = 0
    server.response_body = {"name": "barn"}
    assert short_timeout_client.adapt() == {"name": "barn"}


def test_full_backlog_is_not_reported_as_not_running(node_path, client):
    with (
        NodeDirectory(node_path).open_socket_address() as address,
        socket.socket(socket.AF_UNIX) as listener,
        ExitStack() as pending_connections,
    ):
        listener.bind(address)
        listener.listen(0)
        with suppress(BlockingIOError):
            while True:
                connection = pending_connections.enter_context(socket.socket(socket.AF_UNIX))
                connection.setblocking(False)
                connection.connect(address)
        with pytest.raises(UnavailableError, match="too many pending connections") as caught:
            client.status()
    assert not isinstance(caught.value, NotRunning)


@pytest.mark.parametrize("send_request", [Client.status, Client.adapt, Client.events])
def test_missing_socket_raises_not_running(client, send_request):
    with pytest.raises(NotRunning, match="start it with `opld "):
        send_request(client)


@pytest.mark.parametrize("send_request", [Client.status, Client.adapt, Client.events])
def test_disconnection_during_request_raises_not_running(server, client, send_request):
    server.status = None
    with pytest.raises(NotRunning, match="did not answer"):
        send_request(client)


def test_connection_is_reused_until_the_node_closes_it(server, client):
    client.status()
    client.status()
    (connection,) = server.connections
    connection.shutdown(socket.SHUT_RDWR)
    assert client.status() == server.response_body
    assert len(server.connections) == 2


def test_client_works_with_over_1024_open_files(server, client):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    required_limit = 2 * SELECT_DESCRIPTOR_LIMIT
    if limits[1] < required_limit:
        pytest.skip(f"needs a hard limit of {required_limit} open files")
    with ExitStack() as cleanup:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], required_limit), limits[1]))
        cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(SELECT_DESCRIPTOR_LIMIT):
            cleanup.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        # The second request polls the idle connection.
        assert client.status() == client.status() == server.response_body


@pytest.mark.parametrize(
    ("status", "error_type"),
    [
        (400, InvalidInputError),
        (409, NoModelError),
        (413, InvalidInputError),
        (500, WorkerError),
        (503, UnavailableError),
    ],
)
def test_http_status_selects_the_error_type(server, client, status, error_type):
    server.status = status
    server.response_body = {"error": "the node's message"}
    with pytest.raises(OplError) as caught:
        client.predict("a text")
    assert type(caught.value) is error_type
    assert str(caught.value) == "the node's message"


def test_refusal_before_the_body_is_sent_is_reported(server, client, monkeypatch):
    def refuse_request(handler):
        handler.send_error(503, "too many frames")

    monkeypatch.setattr(MockControlHandler, "do_POST", refuse_request)
    with pytest.raises(UnavailableError, match="too many frames") as caught:
        client.predict((bytes(8 << 20), "bmp"))
    assert type(caught.value) is UnavailableError


def test_failure_without_json_body_names_the_status(server, client):
    server.status = 500
    server.content_type = "text/plain"
    with pytest.raises(WorkerError, match="500 Internal Server Error"):
        client.status()
    server.status = 200
    assert client.status() == server.response_body


def test_mapping_is_sent_in_the_order_of_the_node_columns(server, client):
    server.response_body = {"columns": ["rain", "wind"]}
    client.predict({"Wind ": 2.0, "rain": 1.0})
    path, body = server.requests[-1]
    assert path == "/v1/predict?format=npy"
    assert np.load(io.BytesIO(body)).tolist() == [1.0, 2.0]
    with pytest.raises(InvalidInputError, match="lacks the column 'wind'"):
        client.predict({"rain": 1.0})


def test_unusable_sample_raises_invalid_input(client, tmp_path):
    with pytest.raises(InvalidInputError, match="3 bytes with no format"):
        client.predict(b"abc")
    with pytest.raises(InvalidInputError, match=r"absent\.jpg: No such file"):
        client.predict(tmp_path / "absent.jpg")


def test_import_loads_no_heavy_library():
    script = "import sys, opl.daemon.client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "opl.daemon.client" in modules
    assert not {"aiohttp", "asyncio", "numpy", "pydantic"} & set(modules)
