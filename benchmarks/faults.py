"""Injects random faults while three nodes learn new labels, and checks nothing is lost or leaked.

    python -m benchmarks.faults [--faults 500] [--seed 0]

The run has its own mount and network namespaces, and needs iproute2.
"""

import argparse
import io
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from PIL import Image

from benchmarks import harness
from opl.lab.daemons import DaemonProcess, LoopbackFleet
from opl.protocol.errors import OplError
from opl.trainers.core.atomic_io import write_atomically

NODE_COUNT = 3
SAMPLES_PER_LABEL = 12
SAMPLE_INTERVAL_SECONDS = 0.2
WARM_UP_SECONDS = 8
MEAN_FAULT_INTERVAL_SECONDS = 0.7
LONG_OUTAGE_SECONDS = 14  # long enough for every peer connection to time out
LONG_OUTAGE_PROBABILITY = 0.03
MAX_CLOCK_OFFSET_SECONDS = 50 * 365 * 86400
OPEN_FILE_LIMIT = 30  # a daemon with this many has leaked some


class ObservedVersion(NamedTuple):
    """The newest model version that a node was seen to serve."""

    number: int
    labels: set[str]


class ScheduledRepair(NamedTuple):
    due_time: float  # on the monotonic clock
    undo_fault: Callable[[], object]


class FaultInjector:
    """Starts the nodes, adds samples to them, injects faults and checks the invariants.

    Each fault method takes a randomly chosen daemon, which the fleet-wide faults ignore.
    """

    def __init__(self, daemons: LoopbackFleet, seed: int) -> None:
        self.acknowledged_samples: dict[Path, bytes] = {}
        self.observed_versions: dict[DaemonProcess, ObservedVersion] = {}
        self._daemons = daemons
        self._rng = random.Random(seed)
        self._noise_rng = np.random.default_rng(seed)
        self._repairs: list[ScheduledRepair] = []
        self._clock_path = daemons.root / "clock"
        self._clock_path.write_text("+0")
        site_directory = Path(__file__).absolute().with_name("clock_offset")
        self._wrapper = "env", f"PYTHONPATH={site_directory}", f"CLOCK_FILE={self._clock_path}"
        for index in range(NODE_COUNT):
            node_directory, data_directory = self._get_mount_points(index)
            _mount_tmpfs(node_directory)
            _mount_tmpfs(data_directory)
            settings = {
                "model.source": "cnn",
                "learning.max_steps": 50,
                "storage.cache_mb": 8,
                "data.path": str(data_directory),
            }
            daemons.add_node(settings).start(*self._wrapper)

    def inject_faults(self, fault_count: int) -> Counter[str]:
        """Inject `fault_count` faults at random intervals. Return the count of each kind."""
        faults = self.kill_daemon, self.kill_worker, self.cut_links, self.fill_disk, self.jump_clock
        fault_counts = Counter()
        self._run_workload(WARM_UP_SECONDS)
        for _ in range(fault_count):
            inject_fault = self._rng.choice(faults)
            inject_fault(self._rng.choice(self._daemons))
            fault_counts[inject_fault.__name__] += 1
            self._run_workload(self._rng.expovariate(1 / MEAN_FAULT_INTERVAL_SECONDS))
        return fault_counts

    def kill_daemon(self, daemon: DaemonProcess) -> None:
        daemon.stop(signal.SIGKILL)
        daemon.start(*self._wrapper)

    def kill_worker(self, _: DaemonProcess) -> None:
        with suppress(psutil.NoSuchProcess):
            workers = [
                worker
                for daemon in self._daemons
                for worker in psutil.Process(daemon.process.pid).children()
            ]
            if workers:
                self._rng.choice(workers).kill()

    def cut_links(self, _: DaemonProcess) -> None:
        _set_loopback_state("down")
        is_long = self._rng.random() < LONG_OUTAGE_PROBABILITY
        outage_seconds = LONG_OUTAGE_SECONDS if is_long else self._rng.random()
        self._schedule_repair(outage_seconds, partial(_set_loopback_state, "up"))

    def fill_disk(self, daemon: DaemonProcess) -> None:
        for mount_point in self._get_mount_points(self._daemons.index(daemon)):
            filler_path = mount_point / ".filler"
            with suppress(OSError), filler_path.open("ab") as filler:
                free_bytes = psutil.disk_usage(str(mount_point)).free
                remaining_bytes = self._rng.choice([0, 20_000])
                os.posix_fallocate(filler.fileno(), filler.tell(), free_bytes - remaining_bytes)
            remove_filler = partial(filler_path.unlink, missing_ok=True)
            self._schedule_repair(2 * self._rng.random(), remove_filler)

    def jump_clock(self, _: DaemonProcess) -> None:
        offset_seconds = self._rng.randint(-MAX_CLOCK_OFFSET_SECONDS, MAX_CLOCK_OFFSET_SECONDS)
        write_atomically(self._clock_path, f"{offset_seconds:+}".encode())

    def repair_and_verify(self) -> None:
        """Undo the remaining faults, wait for the nodes to settle, and check every invariant."""
        for repair in self._repairs:
            repair.undo_fault()
        self._daemons.wait_until_settled(900)
        sample_counts = Counter(path.parent.name for path in self.acknowledged_samples)
        self._check_samples(sample_counts)
        # Idle workers exit, which leaves only the daemons.
        harness.measure_time_until(
            lambda: len(psutil.Process().children(recursive=True)) == NODE_COUNT, 30
        )
        complete_labels = {
            label for label, count in sample_counts.items() if count == SAMPLES_PER_LABEL
        }
        for daemon in self._daemons:
            self._check_settled_node(daemon, complete_labels)
        temporary_files = list(self._daemons.root.glob("*/**/.opl-*"))
        assert not temporary_files, f"temporary files leaked: {temporary_files}"
        processes = self._find_node_processes()
        assert len(processes) == NODE_COUNT, f"expected {NODE_COUNT} processes, got {processes}"

    def _get_mount_points(self, node_index: int) -> tuple[Path, Path]:
        """Return the node's directory and its data directory."""
        number = node_index + 1
        return self._daemons.root / f"node{number}", self._daemons.root / f"data{number}"

    def _schedule_repair(self, delay_seconds: float, undo_fault: Callable[[], object]) -> None:
        self._repairs.append(ScheduledRepair(time.monotonic() + delay_seconds, undo_fault))

    def _run_workload(self, seconds: float) -> None:
        """Add samples and run the due repairs for `seconds`, then check each served model."""
        deadline = time.monotonic() + seconds
        while (now := time.monotonic()) < deadline:
            due_repairs = [repair for repair in self._repairs if repair.due_time < now]
            for repair in due_repairs:
                self._repairs.remove(repair)
                repair.undo_fault()
            self._add_sample()
            time.sleep(min(SAMPLE_INTERVAL_SECONDS, max(0, deadline - time.monotonic())))
        for daemon in self._daemons:
            self._check_served_model(daemon)

    def _add_sample(self) -> None:
        """Send a noisy image of the current label to its node, which a fault may make refuse."""
        label_index = len(self.acknowledged_samples) // SAMPLES_PER_LABEL
        pattern = np.random.default_rng(label_index).integers(0, 200, (16, 16, 3))
        pixels = pattern + self._noise_rng.integers(0, 56, pattern.shape)
        buffer = io.BytesIO()
        Image.fromarray(pixels.astype(np.uint8)).save(buffer, "PNG")
        content = buffer.getvalue()
        client = self._daemons[label_index % NODE_COUNT].client
        with suppress(OplError):
            path = client.add_sample(f"l{label_index}", (content, "png"))
            self.acknowledged_samples[path] = content

    def _check_served_model(self, daemon: DaemonProcess) -> None:
        """Check that the daemon runs, and that its version and labels have not regressed."""
        name = daemon.directory.path.name
        assert daemon.process.poll() is None, (
            f"{name} exited: {daemon.log_path.read_text()[-2000:]}"
        )
        previous = self.observed_versions.get(daemon)
        with harness.open_store(daemon) as store:
            version = store.get_served_version()
            if version is None:
                assert previous is None, f"{name} serves no model, after serving {previous}"
                return
            labels = set(store.load_model(version.stored).head.labels)
        current = ObservedVersion(version.number, labels)
        if previous:
            assert current.number >= previous.number and current.labels >= previous.labels, (
                f"{name} lost a promoted model: it serves {current}, after {previous}"
            )
        self.observed_versions[daemon] = current

    def _check_samples(self, acknowledged_counts: Counter[str]) -> None:
        for path, content in self.acknowledged_samples.items():
            assert path.read_bytes() == content, f"{path} differs from the acknowledged sample"
        indexed_counts = Counter()
        for daemon in self._daemons:
            indexed_counts.update(daemon.client.status()["data"]["labels"])
        missing_counts = acknowledged_counts - indexed_counts
        assert not missing_counts, f"acknowledged samples are not indexed: {dict(missing_counts)}"

    def _check_settled_node(self, daemon: DaemonProcess, expected_labels: set[str]) -> None:
        name = daemon.directory.path.name
        self._check_served_model(daemon)
        missing_labels = expected_labels - self.observed_versions[daemon].labels
        assert not missing_labels, f"the model of {name} lacks the labels {missing_labels}"
        sessions = daemon.client.sessions()
        assert sessions == [], f"{name} leaked sessions: {sessions}"
        open_file_count = psutil.Process(daemon.process.pid).num_fds()
        assert open_file_count < OPEN_FILE_LIMIT, (
            f"{name} has {open_file_count} open files, expected fewer than {OPEN_FILE_LIMIT}"
        )
        damage = harness.get_event_details(daemon, "damage")
        assert not damage, f"{name} recorded damage: {damage}"
        log = daemon.log_path.read_text()
        assert "Traceback" not in log, f"{name} logged a traceback: {log[-4000:]}"

    def _find_node_processes(self) -> list[str]:
        """Return the command lines of this run's daemons and workers, orphans included."""
        commands = (str(process.info) for process in psutil.process_iter(["cmdline"]))
        root = str(self._daemons.root)
        return [command for command in commands if "opl.daemon" in command and root in command]


def _mount_tmpfs(directory: Path) -> None:
    directory.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=160m", "none", directory], check=True)


def _set_loopback_state(state: str) -> None:
    subprocess.run(["ip", "link", "set", "lo", state], check=True)


def _rerun_in_namespaces() -> int:
    """Run this command again in new namespaces, and return its exit status."""
    with harness.create_temporary_directory() as root:
        wrapper = "unshare", "--map-root-user", "--mount", "--net"
        command = sys.executable, "-m", "benchmarks.faults", *sys.argv[1:], "--inside", root
        return subprocess.run([*wrapper, *command]).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        sys.exit(_rerun_in_namespaces())
    _set_loopback_state("up")
    with LoopbackFleet(arguments.inside) as daemons:
        injector = FaultInjector(daemons, arguments.seed)
        fault_counts = injector.inject_faults(arguments.faults)
        promotion_count = sum(version.number for version in injector.observed_versions.values())
        injector.repair_and_verify()
    print(f"{arguments.faults} faults: {dict(fault_counts)}")
    print(
        f"kept {promotion_count} promotions and {len(injector.acknowledged_samples)} samples; "
        "nothing leaked"
    )


if __name__ == "__main__":
    main()
