"""Drives one node through each of its interfaces. `InterfaceWorkload.run` gives the order."""

import asyncio
import http.client
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, closing, contextmanager
from functools import partial
from urllib.request import ProxyHandler, build_opener

import numpy as np
from PIL import Image

from benchmarks import harness
from benchmarks.interfaces import inputs
from benchmarks.interfaces.meter import OperationMeter
from opl.daemon.api.routes import CORE_ROUTES
from opl.daemon.config.settings_file import update_settings_file
from opl.daemon.tree.client import TreeClient
from opl.lab.daemons import DaemonProcess, LoopbackFleet, reserve_port
from opl.protocol.identity import FleetIdentity
from tests.system.mock_peers import serve_mock_peers

_BASE_SETTINGS = {"network.mdns": False, "engine.threads": 1}
_SINGLE_THREAD_OPTION = "--set=engine.threads=1"
_SETTLE_TIMEOUT_SECONDS = 200
_READ_ONLY_COMMANDS = (
    "--help",
    "token",
    "status",
    "peers",
    "sessions",
    "history",
    "wait",
    "top",
    "dashboard",
    "model list",
    "doctor",
    "report",
    "report --json",
)


class InterfaceWorkload:
    """Writes the inputs for `size` and creates the node. `run` records the costs in `meter`."""

    def __init__(
        self, size: inputs.WorkloadSize, daemons: LoopbackFleet, meter: OperationMeter
    ) -> None:
        self._size = size
        self._daemons = daemons
        self._meter = meter
        self._data_directory = inputs.write_images(
            size, daemons.root / "data", inputs.IMAGES_PER_LABEL, seed=1
        )
        self._test_directory = inputs.write_images(size, daemons.root / "test", 5, seed=2)
        self._image_path = self._test_directory / size.labels[0] / "0.jpg"
        model_path = inputs.write_model(size, daemons.root / "imported.onnx")
        self._input_settings = {
            "data.path": str(self._data_directory),
            "model.source": str(model_path),
        }
        self._input_options = f"--data={self._data_directory}", f"--model={model_path}"
        self._node = daemons.add_node(
            {
                **self._input_settings,
                **_BASE_SETTINGS,
                "learning.max_steps": 0,
                "storage.history": size.record_count,
                "dashboard.port": 0,
            }
        )

    def run(self) -> None:
        node, peer_count = self._node, self._size.peer_count
        with self._meter.measure_block("first start, until idle"):
            node.start()
            _wait_until_settled(node)
        with self._serve_peers() as addresses:
            self._update_settings({"network.peers": addresses})
            harness.measure_time_until(lambda: node.get_status()["peers"] == peer_count)
            peer_ids = [peer["id"] for peer in node.client.peers()]
            node.stop()
            inputs.write_node_history(self._size, node.directory, peer_ids)
            with self._meter.measure_block("start, and a head from all summaries"):
                node.start()
                _wait_until_settled(node, peer_count)
            self._measure_api_requests()
            self._measure_read_only_commands()
            self._measure_model_commands()
            self._measure_state_changes()
            self._update_settings({"network.peers": []})
            _wait_until_settled(node)
        self._measure_enrichment()
        self._measure_tree()
        self._measure_flower_commands()
        self._measure_fleet_commands()
        node.stop()
        self._measure_standalone_commands()

    def _measure_api_requests(self) -> None:
        meter, client = self._meter, self._node.client
        route_paths = [route.path for route in CORE_ROUTES if route.method == "GET"]
        for path in (*route_paths, "/v1/openapi.json"):
            meter.measure_call(f"GET {path}", partial(self._send_get_request, path))
        opener = build_opener(ProxyHandler({}))
        dashboard_url = client.status()["dashboard"]

        def fetch_page(page: str) -> None:
            with opener.open(dashboard_url + page) as response:
                response.read()

        for page in ("", "report", "metrics"):
            meter.measure_call(f"page /{page}", partial(fetch_page, page))
        for method in (client.status, client.peers, client.sessions, client.records):
            meter.measure_call(f"Client.{method.__name__}", method)
        with meter.measure_block("Client.predict, the first"):
            client.predict(self._image_path)
        meter.measure_call("Client.predict, a file", partial(client.predict, self._image_path))
        frame = np.asarray(Image.open(self._image_path))
        meter.measure_call("Client.predict, a frame", partial(client.predict, frame))

    def _measure_read_only_commands(self) -> None:
        for subcommand in _READ_ONLY_COMMANDS:
            self._meter.measure_command(subcommand)
        self._meter.measure_command("history --last", self._size.record_count)
        self._meter.measure_command("report --csv", "tables")

    def _measure_model_commands(self) -> None:
        self._meter.measure_command("predict", self._image_path)
        self._meter.measure_command("evaluate", self._test_directory)
        self._meter.measure_command("model export", "exported.onnx", required=True)

    def _measure_state_changes(self) -> None:
        meter, client, labels = self._meter, self._node.client, self._size.labels
        wait_until_settled = partial(_wait_until_settled, self._node, self._size.peer_count)
        for subcommand, *arguments in (
            ("set", "hardware.cpu_share=0.99"),
            ("unset", "hardware.cpu_share"),
            ("dashboard share", "--host", "127.0.0.1"),
            ("dashboard unshare",),
            ("model rollback",),
            ("model release",),
            ("peers block", "peer 0"),
            ("label retire", labels[-1]),
        ):
            meter.measure_command(subcommand, *arguments)
            wait_until_settled()
        with meter.measure_block("Client.predict, with a new head"):
            client.predict(self._image_path)
        with meter.measure_block("Client.reload, until idle"):
            client.reload()
            wait_until_settled()
        if meter.is_selected("Client.add_sample"):
            with meter.measure_block("Client.add_sample"):
                client.add_sample(labels[0], self._image_path)
            with meter.measure_block("and until the node has learned from it"):
                wait_until_settled()
        meter.measure_command("adapt")
        # This comes last, since the node then waits for a summary that mock peers never send.
        meter.measure_command("peers unblock", "peer 0")

    def _measure_enrichment(self) -> None:
        if not self._meter.is_selected("enrich"):
            return
        measure_command = self._meter.measure_command
        address = f"127.0.0.1:{reserve_port()}"
        server_settings = {
            **_BASE_SETTINGS,
            "data.path": str(self._data_directory),
            "enrichment.listen": address,
            "learning.enabled": False,
        }
        server = self._daemons.add_node(server_settings, FleetIdentity.generate_random())
        server.start()
        _wait_until_settled(server)
        self._update_settings(
            {
                "enrichment.automatic": False,
                "enrichment.quiet_seconds": 0,
                "enrichment.send_trained_trunk": True,  # `adapt` may have trained the trunk
            }
        )
        measure_command("enrich grant", "client.pem", "-n", server.directory.path)
        measure_command("enrich connect", address, "client.pem")
        _wait_until_settled(self._node)
        measure_command("enrich")
        measure_command("enrich forget")
        server.stop()

    def _measure_tree(self) -> None:
        if not self._meter.is_selected("tree"):
            return
        measure_command = self._meter.measure_command
        measure_command(
            "tree plan", "TREE", *self._input_options, "--boards=8", _SINGLE_THREAD_OPTION
        )
        measure_command("tree train", "TREE")
        measure_command("tree inspect TREE")
        measure_command("tree predict --tree", "TREE", self._test_directory, _SINGLE_THREAD_OPTION)

        peer = self._daemons.add_node(
            {**_BASE_SETTINGS, "learning.enabled": False, "tree.serve": True}
        )
        peer.start()
        _wait_until_settled(peer)
        address = f"127.0.0.1:{peer.client.status()['port']}"
        self._update_settings({"tree.serve": True, "tree.send": True, "network.peers": [address]})
        self._node.client.reload()
        _wait_until_settled(self._node, 1)
        measure_command("tree deploy", "TREE")
        measure_command("tree inspect")
        measure_command("tree predict", self._test_directory)
        self._meter.measure_call("GET /v1/tree", partial(self._send_get_request, "/v1/tree"))
        with TreeClient(self._node.directory.path, None) as client:
            frames = np.array([Image.open(self._image_path)])
            classify_frames = partial(client.classify, client.tree()["tree"], frames)
            self._meter.measure_call("POST /v1/tree/classify, a frame", classify_frames)
        peer.stop()

    def _measure_flower_commands(self) -> None:
        self._meter.measure_command("flower app", "app", *self._input_options)
        self._meter.measure_command("flower certificates", "tls", "localhost")
        self._meter.measure_command("flower key")

    def _measure_fleet_commands(self) -> None:
        self._meter.measure_command("fleet new")
        self._meter.measure_command("fleet join", self._daemons.token)

    def _measure_standalone_commands(self) -> None:
        measure_command = self._meter.measure_command
        assignments = (f"--set={key}={value}" for key, value in self._input_settings.items())
        measure_command("init", "second", *assignments)
        measure_command("data", self._data_directory)
        data_option = f"--data={self._test_directory}"
        for subcommand, *arguments in (
            ("predict --model", "exported.onnx", self._image_path),
            ("evaluate --model", "exported.onnx", self._test_directory),
            ("adapt --model", "exported.onnx", data_option, "--out=adapted.onnx"),
            ("train --epochs 1", "--model=imported.onnx", data_option, "--out=trained.onnx"),
        ):
            measure_command(subcommand, *arguments, _SINGLE_THREAD_OPTION)
        # Only start-up is measured: each imports its modules, then fails to find the scenario.
        for subcommand in ("lab", "sim"):
            measure_command(subcommand, "missing.toml", expected_status=1)
        measure_command("compose --help")

    def _update_settings(self, changes: Mapping[str, object]) -> None:
        update_settings_file(self._node.directory.settings_path, changes)

    def _send_get_request(self, path: str) -> None:
        with closing(http.client.HTTPConnection("node")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            with self._node.directory.open_socket_address() as address:
                connection.sock.connect(address)
            connection.request("GET", path)
            response = connection.getresponse()
            assert response.status == http.client.OK, f"GET {path} returned {response.status}"
            if not response.chunked:  # an event stream never ends
                response.read()

    @contextmanager
    def _serve_peers(self) -> Iterator[list[str]]:
        """Yield the addresses of mock peers that each hold every label.

        The peers run in their own thread, whose CPU time is not counted.
        """
        label_counts = dict.fromkeys(self._size.labels, inputs.IMAGES_PER_LABEL)
        counts_by_peer = {f"peer {index}": label_counts for index in range(self._size.peer_count)}
        loop = asyncio.new_event_loop()
        stack = AsyncExitStack()
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            peers = serve_mock_peers(self._daemons.fleet, counts_by_peer)
            yield asyncio.run_coroutine_threadsafe(stack.enter_async_context(peers), loop).result()
        finally:
            asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


def _wait_until_settled(node: DaemonProcess, min_peer_count: int = 0) -> None:
    def is_ready() -> bool:
        status = node.get_status()
        return bool(status and status["settled"] and status["peers"] >= min_peer_count)

    try:
        harness.measure_time_until(is_ready, _SETTLE_TIMEOUT_SECONDS)
    except TimeoutError:
        raise TimeoutError(
            f"{node.directory.path.name} did not settle with at least {min_peer_count} peers "
            f"in {_SETTLE_TIMEOUT_SECONDS} s: {node.get_status()}"
        ) from None
