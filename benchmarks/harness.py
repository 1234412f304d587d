"""Set-up and measurement functions for the benchmarks that run real daemons or train models."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from opl.daemon.api_types import Status
from opl.daemon.config.settings import StorageSettings
from opl.daemon.scanning import scanned
from opl.daemon.storage.node_store import NodeStore
from opl.lab.daemons import DaemonProcess, LoopbackFleet
from opl.lab.partitioning import DatasetPartitioner
from opl.protocol.tokens import FleetMode
from opl.trainers import standalone
from opl.trainers.core.model import Model
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import DataOptions
from opl.trainers.engines.load import load_engine
from opl.trainers.inference import Classifier
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.source import load_model

# The indices of the CIFAR-10 labels that each node holds in the five-board scenario.
FIVE_BOARD_LABELS = ((0, 1), (2, 3), (4, 0), (1, 2), (3, 4))
SETTLE_TIMEOUT_SECONDS = 3600
MAX_HISTORY_EVENTS = 10**6  # more than any benchmark records


def create_argument_parser(
    description: str, *, with_cache: bool = False
) -> argparse.ArgumentParser:
    """Return a parser that takes the data directory and, with `with_cache`, a cache directory."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "data", type=Path, help="the directory with cifar10_train.npz and the other data sets"
    )
    if with_cache:
        parser.add_argument(
            "cache", type=Path, help="a directory for results that are slow to recompute"
        )
    return parser


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with TemporaryDirectory(prefix="opl-bench-") as directory:
        yield Path(directory)


@contextmanager
def create_fleet(mode: FleetMode = "trusted") -> Iterator[LoopbackFleet]:
    """Yield an empty fleet in a temporary directory. Its daemons are stopped on exit.

    With a default model, `init` chooses the `mode` "private".
    """
    with create_temporary_directory() as root, LoopbackFleet(root) as daemons:
        daemons.mode = mode
        yield daemons


def run_until_settled(
    daemons: LoopbackFleet, on_poll: Callable[[Sequence[Status]], None] = lambda _: None
) -> float:
    """Start the stopped daemons, and return the seconds until all have finished learning."""
    start_time = time.monotonic()
    for daemon in daemons:
        if daemon.process is None:
            daemon.start()
    daemons.wait_until_settled(SETTLE_TIMEOUT_SECONDS, on_poll)
    return time.monotonic() - start_time


def measure_time_until(
    condition: Callable[[], object],
    timeout_seconds: float = 600,
    poll_interval_seconds: float = 0.05,
) -> float:
    """Return the seconds until `condition` is true."""
    start_time = time.monotonic()
    while not (value := condition()):
        if time.monotonic() - start_time > timeout_seconds:
            raise TimeoutError(
                f"{condition!r} still returned {value!r:.200} after {timeout_seconds} s"
            )
        time.sleep(poll_interval_seconds)
    return time.monotonic() - start_time


def build_cli_command(*arguments: object) -> list[str]:
    """Return the command line that runs `opl-cli` with `arguments` and `--json`."""
    return [str(Path(sys.executable).with_name("opl-cli")), *map(str, arguments), "--json"]


def run_cli_json(*arguments: object) -> Any:
    command = build_cli_command(*arguments)
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def get_own_cpu_seconds() -> float:
    """Return the CPU time of this process and of its children that have exited."""
    return sum(os.times()[:4])


def get_total_cpu_seconds(daemons: Sequence[DaemonProcess]) -> float:
    return sum(daemon.get_cpu_seconds() for daemon in daemons)


def measure_cpu_shares(daemons: Sequence[DaemonProcess], seconds: float) -> list[float]:
    """Return the fraction of a core that each daemon uses over the next `seconds`."""
    initial_cpu_seconds = [daemon.get_cpu_seconds() for daemon in daemons]
    time.sleep(seconds)
    return [
        (daemon.get_cpu_seconds() - initial) / seconds
        for daemon, initial in zip(daemons, initial_cpu_seconds, strict=True)
    ]


def get_status_count(daemon: DaemonProcess, key: str) -> int:
    """Return the count under `key` in the daemon's status, or 0 while the daemon starts."""
    status = daemon.get_status()
    return status[key] if status else 0


def is_settled(daemon: DaemonProcess) -> bool:
    status = daemon.get_status()
    return bool(status and status["settled"])


def open_store(daemon: DaemonProcess) -> AbstractContextManager[NodeStore]:
    return closing(NodeStore(daemon.directory, StorageSettings()))


def get_event_details(daemon: DaemonProcess, kind: str) -> list[str]:
    """Return the detail of each history event of `kind`, oldest first."""
    with open_store(daemon) as store:
        history = store.get_history(MAX_HISTORY_EVENTS)
    return [event["detail"] for event in history if event["event"] == kind]


def read_cifar_labels(data_directory: Path) -> list[str]:
    return np.load(data_directory / "cifar10_test.npz")["classes"].tolist()


def partition_cifar(
    data_directory: Path,
    output_directory: Path,
    labels_by_node: Sequence[Sequence[int]],
    samples_per_label: int,
    seed: int = 0,
) -> list[str]:
    """Write one .npz file of disjoint training samples for each node, and return the paths."""
    partitioner = DatasetPartitioner(data_directory / "cifar10_train.npz", seed)
    labels = read_cifar_labels(data_directory)
    partitions = [
        partitioner.allocate_partition([labels[index] for index in indices], samples_per_label)
        for indices in labels_by_node
    ]
    return [
        str(partitioner.write_partitions([partition], output_directory / f"data{index}"))
        for index, partition in enumerate(partitions)
    ]


@contextmanager
def open_catalog(path: Path) -> Iterator[Catalog]:
    """Yield a scanned catalog of the data at `path`, with a temporary index."""
    with (
        create_temporary_directory() as index_directory,
        closing(scanned(DataOptions(path=path), index_directory)) as catalog,
    ):
        yield catalog


def train_builtin_model(
    source: str, path: Path, epoch_count: int, seed: int, thread_count: int
) -> standalone.StandaloneTrainingResult:
    """Train every block of the built-in model `source` on the data at `path`, in this process."""
    with open_catalog(path) as catalog:
        model = load_model(source, catalog.inventory().schema_, seed=seed, options=RecipeOptions())
        schedule = standalone.Schedule(model.trunk.architecture.block_names, epoch_count, seed=seed)
        return standalone.train(load_engine("ort", thread_count), model, catalog, schedule)


def evaluate_model(
    model: Model, test_catalog: Catalog, labels: Sequence[str]
) -> standalone.ConfusionMatrix:
    classifier = Classifier(load_engine("ort", 2), model)
    return standalone.evaluate_classifier(classifier, test_catalog, labels)
