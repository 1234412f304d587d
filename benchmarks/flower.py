"""opl nodes as clients of a real SuperLink over TLS, alone and beside PyTorch clients.

    python -m benchmarks.flower DATA accuracy --torch BIN [--runs opl:fedavg,…] [--seed N]
    python -m benchmarks.flower DATA beside --torch BIN
    python -m benchmarks.flower DATA faults | long | memory

accuracy    final accuracy for each mix of clients and each strategy
beside      round time and peak memory of an opl client and a PyTorch client
faults      time to rejoin after the SuperNode, the node or the SuperLink is killed
long        whether a client stays connected through one very slow round
memory      a node's resident memory over 100 rounds

BIN is the `bin` directory of an environment with torch and flwr.
"""

import argparse
import re
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks import harness
from opl.lab.daemons import DaemonProcess, reserve_port, set_parent_death_signal
from opl.lab.superlink import SuperLinkProcess
from opl.protocol.identity import FleetIdentity
from opl.protocol.limits import MEBIBYTE
from opl.trainers.models.importer import import_model
from opl.trainers.models.options import RecipeOptions

CLIENT_SETTINGS = {"model.source": "cnn", "learning.enabled": False, "engine.threads": 1}

_LABELS_BY_CLIENT = ((0, 1, 2, 3), (1, 2, 4, 0), (2, 3, 4, 1))
_IMAGES_PER_LABEL = 200  # on each client
_TRAINING_CONFIG = {"rounds": 10, "local-epochs": 2}
_PYTORCH_CLIENT_COUNTS = {"opl": 0, "mixed": 1, "pytorch": 3}
_DEFAULT_RUNS = "opl:fedavg,opl:fedadam,mixed:fedavg,pytorch:fedavg,pytorch:fedadam"
_EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


def write_flower_app(directory: Path, data_path: str, labels: Sequence[str], seed: int) -> None:
    """Generate a Flower app that trains `cnn`, with `opl-cli flower app`."""
    command = [Path(sys.executable).with_name("opl-cli"), "flower", "app", directory]
    options = ["--model=cnn", f"--data={data_path}", f"--labels={','.join(labels)}"]
    subprocess.run([*command, *options, f"--seed={seed}"], capture_output=True, check=True)


def count_federation_events(node: DaemonProcess, text: str) -> int:
    """Return how many federation events in the history of `node` contain `text`."""
    return sum(text in detail for detail in harness.get_event_details(node, "federation"))


class FlowerTestbed:
    """A running SuperLink, a Flower app, and three clients' partitions of CIFAR-10."""

    def __init__(
        self, stack: ExitStack, arguments: argparse.Namespace, images_per_label: int
    ) -> None:
        self._stack = stack
        self._arguments = arguments
        self._daemons = stack.enter_context(harness.create_fleet())
        self._root = self._daemons.root
        self._labels = harness.read_cifar_labels(arguments.data)[:5]
        self._data_paths = harness.partition_cifar(
            arguments.data, self._root, _LABELS_BY_CLIENT, images_per_label, arguments.seed
        )
        self.app_directory = self._root / "app"
        self.model_path = self._root / "global.onnx"
        write_flower_app(self.app_directory, self._data_paths[0], self._labels, arguments.seed)
        self.superlink = stack.enter_context(SuperLinkProcess(self._root / "server"))

    def start_opl_client(self, index: int, overrides: dict | None = None) -> DaemonProcess:
        """Start a node in a fleet of its own, so that it learns from no other node."""
        settings = {
            **CLIENT_SETTINGS,
            "data.path": self._data_paths[index],
            **self.superlink.node_settings,
            **(overrides or {}),
        }
        daemon = self._daemons.add_node(settings, FleetIdentity.generate_random())
        daemon.start()
        return daemon

    def start_pytorch_client(self, index: int) -> int:
        """Start Flower's own SuperNode, and return its process ID."""
        command = [
            "flower-supernode",
            f"--superlink={self.superlink.address}",
            f"--port={reserve_port()}",
            f"--root-certificates={self.superlink.ca_certificate_path}",
            f'--node-config=data="{self._data_paths[index]}" net="flower_net:cnn"',
        ]
        environment = self.superlink.environment | {
            "PATH": f"{self._arguments.torch}:/usr/bin:/bin",
            "PYTHONPATH": str(_EXAMPLES_DIRECTORY),
            "FLWR_HOME": str(self._root / f"supernode{index}"),
            "OMP_NUM_THREADS": "1",
        }
        process = psutil.Popen(
            command,
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            preexec_fn=set_parent_death_signal,
        )
        self._stack.callback(lambda: kill_processes(list_process_tree(process.pid)))
        return process.pid

    def run_app(self, config: dict, on_line: Callable[[str], None] = lambda _: None) -> list[str]:
        """Run the app to its end, and return its log. The final model is in `model_path`."""
        lines = []
        config = {"out": str(self.model_path), **config}
        for line in self.superlink.run_app(self.app_directory, config):
            lines.append(line)
            on_line(line)
        if not any("The model is in" in line for line in lines):
            log_tail = "\n".join(lines[-30:])
            raise RuntimeError(f"the Flower run did not report {self.model_path}:\n{log_tail}")
        return lines

    def evaluate_global_model(self) -> float:
        """Return the test accuracy of the latest run's model."""
        model = import_model(self.model_path, RecipeOptions())
        with harness.open_catalog(self._arguments.data / "cifar10_test.npz") as test_catalog:
            return harness.evaluate_model(model, test_catalog, self._labels).accuracy


@contextmanager
def open_testbed(
    arguments: argparse.Namespace, images_per_label: int = _IMAGES_PER_LABEL
) -> Iterator[FlowerTestbed]:
    with ExitStack() as stack:
        yield FlowerTestbed(stack, arguments, images_per_label)


def list_process_tree(pid: int) -> list[psutil.Process]:
    """Return the process `pid`, followed by its descendants."""
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def kill_processes(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def measure_resident_mebibytes(pid: int) -> float:
    """Return the total resident memory of the process `pid` and its descendants."""
    total_bytes = 0
    for process in list_process_tree(pid):
        with suppress(psutil.NoSuchProcess):
            total_bytes += process.memory_info().rss
    return total_bytes / MEBIBYTE


def parse_reply_counts(lines: list[str]) -> list[int]:
    """Return the number of training replies that were aggregated in each round."""
    counts = re.findall(r"aggregate_train: Received (\d+)", "\n".join(lines))
    return [int(count) for count in counts]


def parse_reply_seconds(lines: list[str]) -> dict[tuple[str, str], list[float]]:
    """Return the reply time in each round, by client name and message type."""
    reply_seconds = defaultdict(list)
    matches = re.findall(r"(\w+): (.+) answered in (\S+) s", "\n".join(lines))
    for message_type, name, seconds in matches:
        client_name = "PyTorch" if " " in name else name  # only opl's clients report a node name
        reply_seconds[client_name, message_type].append(float(seconds))
    return reply_seconds


def get_adoption_decisions(node: DaemonProcess) -> list[str]:
    """Return the events in which `node` rejected or promoted the model of a Flower run."""
    details = [
        *harness.get_event_details(node, "federation"),
        *harness.get_event_details(node, "promotion"),
    ]
    return [detail for detail in details if "model of Flower run" in detail]


def count_joins(node: DaemonProcess) -> int:
    return count_federation_events(node, "joined")


def measure_accuracy(arguments: argparse.Namespace) -> None:
    client_count = len(_LABELS_BY_CLIENT)
    for run_name in arguments.runs.split(","):
        client_mix, strategy = run_name.split(":")
        with open_testbed(arguments) as testbed:
            for index in range(client_count):
                if index < _PYTORCH_CLIENT_COUNTS[client_mix]:
                    testbed.start_pytorch_client(index)
                else:
                    testbed.start_opl_client(index)
            config = {
                **_TRAINING_CONFIG,
                "strategy": strategy,
                "min-nodes": client_count,
                "evaluate": client_mix != "pytorch",
            }
            reply_counts = parse_reply_counts(testbed.run_app(config))
            accuracy = testbed.evaluate_global_model()
            print(f"{run_name}: {accuracy:.1%}; replies in each round: {reply_counts}", flush=True)


def compare_client_costs(arguments: argparse.Namespace) -> None:
    round_count = 5
    with open_testbed(arguments) as testbed:
        node = testbed.start_opl_client(
            0, {"name": "opl", "learning.enabled": True, "learning.max_steps": 0}
        )
        pid_by_client = {"opl": node.process.pid, "PyTorch": testbed.start_pytorch_client(1)}
        peak_mebibytes = dict.fromkeys(pid_by_client, 0.0)
        stop_event = threading.Event()

        def track_peak_memory() -> None:
            while not stop_event.wait(0.1):
                for name, pid in pid_by_client.items():
                    mebibytes = measure_resident_mebibytes(pid)
                    peak_mebibytes[name] = max(peak_mebibytes[name], mebibytes)

        threading.Thread(target=track_peak_memory, daemon=True).start()
        lines = testbed.run_app(_TRAINING_CONFIG | {"rounds": round_count})
        # The peak includes the node's evaluation of the final model.
        harness.measure_time_until(
            lambda: get_adoption_decisions(node), timeout_seconds=120, poll_interval_seconds=0.5
        )
        stop_event.set()

        reply_seconds = parse_reply_seconds(lines)
        for name in pid_by_client:
            train_seconds = median(reply_seconds[name, "train"][:round_count])
            evaluate_seconds = median(reply_seconds[name, "evaluate"][:round_count])
            print(
                f"{name}: a round takes {train_seconds + evaluate_seconds:.1f} s "
                f"({train_seconds:.1f} to train and {evaluate_seconds:.1f} to evaluate); "
                f"peak memory {peak_mebibytes[name]:.0f} MiB"
            )
        print("the node's decision:", get_adoption_decisions(node)[-1])


def kill_supernode(node: DaemonProcess) -> None:
    processes = list_process_tree(node.process.pid)
    next(process for process in processes if "supernode" in str(process.cmdline())).kill()


def simulate_power_loss(node: DaemonProcess) -> None:
    """Kill every process of `node`, then restart it as systemd would."""
    kill_processes(list_process_tree(node.process.pid)[::-1])
    node.stop(signal.SIGKILL)
    node.start()


def measure_client_recovery(
    node: DaemonProcess, description: str, inject_fault: Callable[[DaemonProcess], None]
) -> None:
    """Inject a fault while `node` trains, and print the time until it rejoins the SuperLink."""
    harness.measure_time_until(lambda: "training" in (node.get_status() or {}).get("activity", ""))
    join_count = count_joins(node)
    inject_fault(node)
    seconds = harness.measure_time_until(
        lambda: count_joins(node) > join_count, poll_interval_seconds=0.25
    )
    print(f"{description} while training: rejoined in {seconds:.0f} s", flush=True)


def measure_superlink_recovery(testbed: FlowerTestbed, nodes: list[DaemonProcess]) -> None:
    """Restart the SuperLink during a run, then start a run from the previous run's model."""
    log_stream = testbed.superlink.run_app(testbed.app_directory, {"rounds": 100})
    next(line for line in log_stream if "ROUND 2/" in line)
    join_counts = [count_joins(node) for node in nodes]
    testbed.superlink.kill()
    log_stream.close()
    testbed.superlink.start()

    def have_all_rejoined() -> bool:
        return all(
            count_joins(node) > count for node, count in zip(nodes, join_counts, strict=True)
        )

    seconds = harness.measure_time_until(have_all_rejoined, poll_interval_seconds=0.25)
    print(f"SuperLink killed in a run: both nodes rejoined {seconds:.0f} s after its restart")
    lines = testbed.run_app({"rounds": 2, "start": str(testbed.model_path)})
    print("replies in each round of the next run:", parse_reply_counts(lines))


def measure_fault_recovery(arguments: argparse.Namespace) -> None:
    with open_testbed(arguments, images_per_label=30) as testbed:
        nodes = [testbed.start_opl_client(index, {"hardware.cpu_share": 0.1}) for index in range(2)]
        harness.measure_time_until(lambda: all(map(count_joins, nodes)), poll_interval_seconds=0.5)
        with ThreadPoolExecutor() as executor:
            run_future = executor.submit(testbed.run_app, {"rounds": 4})
            measure_client_recovery(nodes[0], "SuperNode killed", kill_supernode)
            measure_client_recovery(nodes[0], "power loss", simulate_power_loss)
        print("replies in each round:", parse_reply_counts(run_future.result()), flush=True)
        measure_superlink_recovery(testbed, nodes)


def measure_long_round(arguments: argparse.Namespace) -> None:
    with open_testbed(arguments) as testbed:
        node = testbed.start_opl_client(0, {"name": "slow", "hardware.cpu_share": 0.02})
        lines = testbed.run_app({"rounds": 1, "min-nodes": 1, "local-epochs": 8})
        seconds = parse_reply_seconds(lines)["slow", "train"][0]
        problems = harness.get_event_details(node, "problem")
        print(
            f"trained for {seconds:.0f} s; replies {parse_reply_counts(lines)}; "
            f"joins {count_joins(node)}; problems {problems}"
        )


def measure_memory_growth(arguments: argparse.Namespace) -> None:
    round_count = 100
    rounds_per_line = 10
    with open_testbed(arguments, images_per_label=20) as testbed:
        node = testbed.start_opl_client(0)
        mebibytes_by_round = {}

        def record_memory(line: str) -> None:
            if match := re.search(r"ROUND (\d+)/", line):
                mebibytes_by_round[int(match[1])] = measure_resident_mebibytes(node.process.pid)

        lines = testbed.run_app({"rounds": round_count, "min-nodes": 1}, record_memory)
        reply_count = sum(parse_reply_counts(lines))
        print(f"{reply_count} replies. Median MiB of all the node's processes, by rounds:")
        for first_round in range(1, round_count + 1, rounds_per_line):
            rounds = range(first_round, first_round + rounds_per_line)
            mebibytes = median(mebibytes_by_round[number] for number in rounds)
            print(f"{rounds[0]}-{rounds[-1]}: {mebibytes:.1f}")


_PARTS = {
    "accuracy": measure_accuracy,
    "beside": compare_client_costs,
    "faults": measure_fault_recovery,
    "long": measure_long_round,
    "memory": measure_memory_growth,
}


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("part", choices=_PARTS)
    parser.add_argument("--torch", type=Path, metavar="BIN")
    parser.add_argument("--runs", default=_DEFAULT_RUNS)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    start_time = time.monotonic()
    _PARTS[arguments.part](arguments)
    print(f"({time.monotonic() - start_time:.0f} s)")


if __name__ == "__main__":
    main()
