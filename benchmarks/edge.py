"""Edge aggregation against flat federation, with real daemons and a real SuperLink over TLS.

    python -m benchmarks.edge {equal,uplink,outage,forecasts} [--skewed] [--seed N]

equal       the weights after one edge round against those after one flat round of FedAvg
uplink      the bytes that cross the uplink until the flat run's accuracy is reached
outage      the accuracy that a group's nodes serve after the SuperLink is killed
forecasts   predicted against measured times, on boards whose speeds span 10×
"""

import argparse
import re
import socket
import socketserver
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import numpy as np

from benchmarks import harness
from benchmarks.flower import CLIENT_SETTINGS, count_federation_events, write_flower_app
from opl.daemon.config.addresses import parse_address
from opl.lab.daemons import DaemonProcess
from opl.lab.partitioning import DatasetPartitioner
from opl.lab.scenario import DEMO_SCENARIO_PATH
from opl.lab.superlink import SuperLinkProcess
from opl.protocol.identity import FleetIdentity
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.model import Model
from opl.trainers.models.importer import import_model
from opl.trainers.models.options import RecipeOptions

_TRAIN_PATH = DEMO_SCENARIO_PATH.with_name("train.npz")
_TEST_PATH = DEMO_SCENARIO_PATH.with_name("test.npz")
_IMAGES_PER_LABEL = (40, 50, 60, 70) * 2  # one element for each board
_BOARD_COUNT = len(_IMAGES_PER_LABEL)
_LABELS_PER_BOARD = 3
_FINAL_ROUND_COUNT = 5  # the flat run's final accuracy is the mean over this many last rounds
_CPU_SHARES = (0.5, 0.25, 0.1, 0.05)  # fractions of a core
_MAX_ADOPTION_DELAY_SECONDS = 35  # from the offer of a model until a node evaluates it


class ByteCountingProxy(socketserver.ThreadingTCPServer):
    """A TCP proxy on loopback that counts the bytes to and from `upstream_address`."""

    daemon_threads = True

    def __init__(self, upstream_address: str) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.transferred_bytes = 0
        self._upstream_address = parse_address(upstream_address)
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client: socket.socket, _: object) -> None:
        with suppress(ConnectionError), socket.create_connection(self._upstream_address) as server:
            reply_thread = threading.Thread(
                target=self._forward_bytes, args=(server, client), daemon=True
            )
            reply_thread.start()
            self._forward_bytes(client, server)
            reply_thread.join()

    def _forward_bytes(self, source: socket.socket, sink: socket.socket) -> None:
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        with suppress(OSError):
            while content := source.recv(1 << 16):
                with self._lock:
                    self.transferred_bytes += len(content)
                sink.sendall(content)
            sink.shutdown(socket.SHUT_WR)


class RoundSnapshot(NamedTuple):
    """The state after one server round."""

    uplink_bytes: int  # since the start of the first round
    model: Model


class EdgeTestbed:
    """A running SuperLink behind a proxy, and each board's data: three of the demo's labels."""

    def __init__(
        self, stack: ExitStack, arguments: argparse.Namespace, images_per_label: Sequence[int]
    ) -> None:
        self.daemons = stack.enter_context(harness.create_fleet())
        self._root = self.daemons.root
        self._seed = arguments.seed
        partitioner = DatasetPartitioner(_TRAIN_PATH, self._seed)
        rng = np.random.default_rng(self._seed)
        self._labels = sorted(partitioner.remaining_counts)
        self.data_paths = []
        for index, image_count in enumerate(images_per_label):
            label_offset = index
            if arguments.skewed:
                label_offset += rng.integers(len(self._labels))
            labels = np.roll(self._labels, label_offset)[:_LABELS_PER_BOARD].tolist()
            partition = partitioner.allocate_partition(labels, image_count)
            path = partitioner.write_partitions([partition], self._root / f"data{index}")
            self.data_paths.append(str(path))

        self._app_directory = self._root / "app"
        write_flower_app(self._app_directory, self.data_paths[0], self._labels, self._seed)
        self.superlink = stack.enter_context(SuperLinkProcess(self._root / "server"))
        self._proxy = ByteCountingProxy(self.superlink.address)
        stack.callback(self._proxy.shutdown)
        self._uplink_settings = {
            **self.superlink.node_settings,
            "federation.superlink": self._proxy.address,
        }

    def start_flat_clients(self) -> None:
        """Start every board as a direct client of the SuperLink, in a fleet of its own."""
        clients = [
            self._start_node(
                FleetIdentity.generate_random(), {"data.path": path, **self._uplink_settings}
            )
            for path in self.data_paths
        ]
        _wait_for_event(clients, "joined the SuperLink")

    def start_group(self, edge_settings: dict, member_settings: Sequence[dict]) -> DaemonProcess:
        """Start an edge without data and its members in a new fleet, and return the edge."""
        fleet = FleetIdentity.generate_random()
        edge = self._start_node(
            fleet, {"edge.enabled": True, **self._uplink_settings, **edge_settings}
        )
        members = [
            self._start_node(fleet, {**settings, "edge.join": "any"})
            for settings in member_settings
        ]
        _wait_for_event(members, "joined this edge")
        _wait_for_event([edge], "joined the SuperLink")
        return edge

    def start_two_groups(self, edge_settings: dict) -> None:
        """Start two edges with half of the boards each."""
        group_size = len(self.data_paths) // 2
        for paths in (self.data_paths[:group_size], self.data_paths[group_size:]):
            self.start_group(edge_settings, [{"data.path": path} for path in paths])

    def run_app(self, client_count: int, config: dict) -> list[RoundSnapshot]:
        """Run the Flower app with the run configuration `config`, which must have "rounds"."""
        model_path = self._root / "global.onnx"
        model_path.unlink(missing_ok=True)
        snapshots: list[tuple[int, bytes]] = []
        start_bytes = self._proxy.transferred_bytes
        stop_event = threading.Event()

        def collect_snapshots() -> None:
            while not stop_event.wait(0.05):
                if model_path.exists():
                    uplink_bytes = self._proxy.transferred_bytes - start_bytes
                    snapshots.append((uplink_bytes, model_path.read_bytes()))
                    model_path.unlink()

        threading.Thread(target=collect_snapshots, daemon=True).start()
        config = {
            **config,
            "min-nodes": client_count,
            "evaluate": False,
            "out": str(model_path),
            "seed": self._seed + 1,
        }
        lines = []
        for line in self.superlink.run_app(self._app_directory, config):
            lines.append(line)
            if "[ROUND 1/" in line and not snapshots:
                start_bytes = self._proxy.transferred_bytes
        stop_event.set()

        if len(snapshots) != config["rounds"]:
            log_tail = "\n".join(lines[-40:])
            raise RuntimeError(
                f"the Flower run wrote {len(snapshots)} models, expected {config['rounds']}:\n"
                f"{log_tail}"
            )
        for line in lines:
            if "Received error" in line:
                print(line)
        return [
            RoundSnapshot(uplink_bytes, self._parse_model(content))
            for uplink_bytes, content in snapshots
        ]

    def load_served_models(self) -> list[Model]:
        return [daemon.load_served_model() for daemon in self.daemons]

    def compute_accuracies(self, models: Sequence[Model]) -> list[float]:
        with harness.open_catalog(_TEST_PATH) as test_catalog:
            return [
                harness.evaluate_model(model, test_catalog, self._labels).accuracy
                for model in models
            ]

    def _parse_model(self, content: bytes) -> Model:
        path = self._root / "snapshot.onnx"
        path.write_bytes(content)
        return import_model(path, RecipeOptions())

    def _start_node(self, fleet: FleetIdentity, settings: dict) -> DaemonProcess:
        daemon = self.daemons.add_node(CLIENT_SETTINGS | settings, fleet)
        daemon.start()
        return daemon


def _wait_for_event(daemons: list[DaemonProcess], text: str) -> None:
    """Wait until each daemon has settled and has a federation event that contains `text`."""

    def is_ready(daemon: DaemonProcess) -> bool:
        status = daemon.get_status()
        return bool(status and status["settled"] and count_federation_events(daemon, text))

    for daemon in daemons:
        harness.measure_time_until(
            lambda daemon=daemon: is_ready(daemon), poll_interval_seconds=0.5
        )


@contextmanager
def open_testbed(
    arguments: argparse.Namespace, images_per_label: Sequence[int] = _IMAGES_PER_LABEL
) -> Iterator[EdgeTestbed]:
    with ExitStack() as stack:
        yield EdgeTestbed(stack, arguments, images_per_label)


def flatten_weights(model: Model) -> np.ndarray:
    return np.concatenate([value.ravel() for _, value in sorted(model.weights.items())])


def compare_single_round(arguments: argparse.Namespace) -> None:
    with open_testbed(arguments) as testbed:
        testbed.start_flat_clients()
        first_round, second_round = testbed.run_app(_BOARD_COUNT, {"rounds": 2})
    with open_testbed(arguments) as testbed:
        testbed.start_two_groups({"edge.rounds": 1, "edge.selection": "all"})
        (edge_round,) = testbed.run_app(2, {"rounds": 1})
    flat_weights = flatten_weights(first_round.model)
    max_difference = np.abs(flatten_weights(edge_round.model) - flat_weights).max()
    max_change = np.abs(flatten_weights(second_round.model) - flat_weights).max()
    print(
        f"largest difference in a weight: {max_difference:.1e}; "
        f"largest change in a round: {max_change:.1e}"
    )


def measure_accuracy_curve(
    testbed: EdgeTestbed, client_count: int, round_count: int
) -> list[tuple[float, float]]:
    """Run the app, and return the cumulative uplink MiB and the accuracy after each round."""
    snapshots = testbed.run_app(client_count, {"rounds": round_count})
    accuracies = testbed.compute_accuracies([snapshot.model for snapshot in snapshots])
    curve = [
        (snapshot.uplink_bytes / MEBIBYTE, accuracy)
        for snapshot, accuracy in zip(snapshots, accuracies, strict=True)
    ]
    points = (f"{accuracy:.1%} ({mebibytes:.1f} MiB)" for mebibytes, accuracy in curve)
    print(f"{client_count} clients:", *points, flush=True)
    return curve


def measure_uplink_traffic(arguments: argparse.Namespace) -> None:
    with open_testbed(arguments) as testbed:
        testbed.start_flat_clients()
        flat_curve = measure_accuracy_curve(testbed, _BOARD_COUNT, arguments.rounds)
    curves = {"flat": flat_curve}
    for edge_round_count in arguments.edge_rounds:
        with open_testbed(arguments) as testbed:
            testbed.start_two_groups({"edge.rounds": edge_round_count})
            curve = measure_accuracy_curve(testbed, 2, arguments.server_rounds)
            curves[f"edges of {edge_round_count} rounds"] = curve

    # The flat run's accuracy fluctuates from round to round.
    target_accuracy = np.mean([accuracy for _, accuracy in flat_curve[-_FINAL_ROUND_COUNT:]])
    flat_mebibytes, _ = flat_curve[-1]
    print(f"the flat run ends at {target_accuracy:.1%}, after {flat_mebibytes:.1f} MiB")
    for name, curve in curves.items():
        mebibytes_to_target = next(
            (mebibytes for mebibytes, accuracy in curve if accuracy >= target_accuracy), np.inf
        )
        print(f"{name}: first reached after {mebibytes_to_target:.1f} MiB")


def measure_outage(arguments: argparse.Namespace) -> None:
    # Without joint steps, only the group's rounds can improve a trunk.
    learning_settings = {"learning.enabled": True, "learning.max_steps": 0}
    with open_testbed(arguments, [60] * 3) as testbed:
        edge = testbed.start_group(
            {"edge.rounds": 4, **learning_settings},
            [{"data.path": path, **learning_settings} for path in testbed.data_paths],
        )

        def print_accuracies(title: str, models: list[Model]) -> None:
            accuracies = testbed.compute_accuracies(models)
            print(f"{title}:", *(f"{accuracy:.1%}" for accuracy in accuracies), flush=True)

        testbed.daemons.wait_until_settled(600)
        print_accuracies("initially served by edge and members", testbed.load_served_models())
        (snapshot,) = testbed.run_app(1, {"rounds": 1, "optimiser": "adam", "lr": 0.002})
        print_accuracies("the server's model", [snapshot.model])

        testbed.superlink.kill()
        harness.measure_time_until(
            lambda: count_federation_events(edge, "offline training stopped"),
            timeout_seconds=900,
            poll_interval_seconds=1,
        )
        time.sleep(_MAX_ADOPTION_DELAY_SECONDS)
        testbed.daemons.wait_until_settled(600)
        print_accuracies("served once the group is idle", testbed.load_served_models())
        for daemon in testbed.daemons:
            print("latest version:", harness.get_event_details(daemon, "promotion")[-1])
        # The server requested the first cloud round.
        print(count_federation_events(edge, "edge rounds") - 1, "cloud rounds without the server")


def measure_forecast_errors(arguments: argparse.Namespace) -> None:
    with open_testbed(arguments, [150] * len(_CPU_SHARES)) as testbed:
        member_settings = [
            {"data.path": path, "hardware.cpu_share": cpu_share}
            for path, cpu_share in zip(testbed.data_paths, _CPU_SHARES, strict=True)
        ]
        edge = testbed.start_group({"edge.rounds": 3}, member_settings)
        testbed.run_app(1, {"rounds": 4, "local-epochs": 2})
        print("Three edge rounds per line; the first line's forecasts are based on the probe.")
        for detail in harness.get_event_details(edge, "federation"):
            if re.match(r"\d+ edge", detail):
                print(detail)


_PARTS = {
    "equal": compare_single_round,
    "uplink": measure_uplink_traffic,
    "outage": measure_outage,
    "forecasts": measure_forecast_errors,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=_PARTS)
    parser.add_argument("--rounds", type=int, default=20, help="server rounds of the flat run")
    parser.add_argument(
        "--server-rounds", type=int, default=8, help="server rounds of a run with edges"
    )
    parser.add_argument("--edge-rounds", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--skewed", action="store_true", help="a group may lack some labels")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    _PARTS[arguments.part](arguments)


if __name__ == "__main__":
    main()
