"""Measures learning over a narrow link, beside a slow node, and over an intermittent link.

    python -m benchmarks.links DATA_DIRECTORY {narrow,slow,flapping} [--seeds N] [--steps N]

Each node runs in its own network namespace, so this needs root.
"""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import harness
from benchmarks.five_boards import IMAGES_PER_LABEL
from opl.daemon.api_types import Status
from opl.trainers.data.catalog import Catalog
from opl.trainers.strategies.state import STRATEGY_STATE_KEY
from tests.system.driver import get_model_labels, run_cli
from tests.system.namespaces import NetworkBridge

TARGET_ACCURACY = 0.73
NEIGHBOUR_COUNT = 4
FLOAT32_BYTES = 4
LINK_UP_SECONDS = 5
LINK_DOWN_SECONDS = 10
MAX_CONTACTS = 30


@dataclass
class VersionMeasurement:
    """One model version that the learner promoted."""

    step_count: int
    accuracy: float
    traffic_bytes: int  # on the learner's link, when the version was first observed


@dataclass
class FiveBoardRun:
    """The learner's totals for one run, and its versions, oldest first."""

    seconds: float
    versions: list[VersionMeasurement]
    traffic_bytes: int
    step_count: int
    weight_count: int

    def compute_float32_bytes(self, step_count: int) -> int:
        """Return the payload size of `step_count` steps: weights out, and gradients back."""
        return step_count * NEIGHBOUR_COUNT * 2 * FLOAT32_BYTES * self.weight_count

    def find_target_version(self) -> VersionMeasurement:
        """Return the first version that reached `TARGET_ACCURACY`."""
        for version in self.versions:
            if version.accuracy >= TARGET_ACCURACY:
                return version
        best_accuracy = max(version.accuracy for version in self.versions)
        raise RuntimeError(
            f"the best accuracy in {self.step_count} steps was {best_accuracy:.1%}, "
            f"expected {TARGET_ACCURACY:.0%}; increase --steps"
        )


def run_five_boards(
    data_directory: Path,
    test_catalog: Catalog,
    seed: int,
    max_steps: int,
    *,
    has_narrow_links: bool = False,
    has_slow_node: bool = False,
) -> FiveBoardRun:
    goal = harness.read_cifar_labels(data_directory)[:5]
    with NetworkBridge(1 + NEIGHBOUR_COUNT) as hosts, harness.create_fleet() as daemons:
        data_paths = harness.partition_cifar(
            data_directory, daemons.root, harness.FIVE_BOARD_LABELS, IMAGES_PER_LABEL, seed
        )
        for index, (host, data_path) in enumerate(zip(hosts, data_paths, strict=True)):
            settings = {"data.path": data_path, "storage.versions": 50, **host.settings}
            if index == 0:
                settings["model.source"] = "cnn"
                settings["learning.goal"] = goal
                settings["learning.max_steps"] = max_steps
            else:
                settings["learning.enabled"] = False
            if has_slow_node and index == 1:
                settings["hardware.cpu_share"] = 0.1
            daemons.add_node(settings)
        if has_narrow_links:
            for host in hosts:
                host.limit_bandwidth(20)
            hosts[0].add_latency(10)  # every session crosses the learner's link
        traffic_by_version: dict[int, int] = {}

        def read_traffic_bytes() -> int:
            return sum(hosts[0].read_traffic_counters())

        def record_traffic(statuses: Sequence[Status]) -> None:
            for status in statuses:
                if status["model"]:
                    traffic_by_version.setdefault(status["model"]["version"], read_traffic_bytes())

        start_time = time.monotonic()
        for daemon, host in zip(daemons, hosts, strict=True):
            daemon.start(*host.wrapper)
        daemons.wait_until_settled(harness.SETTLE_TIMEOUT_SECONDS, record_traffic)
        seconds = time.monotonic() - start_time

        measurements = []
        with harness.open_store(daemons[0]) as store:
            for version in reversed(store.list_versions()):
                model = store.load_model(version.stored)
                step_match = re.search(r"(\d+) joint", version.reason)
                # A version that was replaced between two polls takes its successor's traffic.
                traffic_bytes = min(
                    size for number, size in traffic_by_version.items() if number >= version.number
                )
                measurements.append(
                    VersionMeasurement(
                        step_count=int(step_match[1]) if step_match else 0,
                        accuracy=harness.evaluate_model(model, test_catalog, goal).accuracy,
                        traffic_bytes=traffic_bytes,
                    )
                )
            step_count = store.get_state(STRATEGY_STATE_KEY).steps
        weight_count = sum(weight.size for weight in model.weights.values())
        return FiveBoardRun(seconds, measurements, read_traffic_bytes(), step_count, weight_count)


def measure_narrow_links(
    data_directory: Path, test_catalog: Catalog, seed: int, max_steps: int
) -> str:
    """Compare the traffic at 20 Mbit/s with the float32 payloads of a run on unlimited links."""
    baseline = run_five_boards(data_directory, test_catalog, seed, max_steps)
    narrow = run_five_boards(data_directory, test_catalog, seed, max_steps, has_narrow_links=True)
    baseline_target = baseline.find_target_version()
    narrow_target = narrow.find_target_version()
    baseline_target_bytes = baseline.compute_float32_bytes(baseline_target.step_count)
    baseline_total_bytes = baseline.compute_float32_bytes(baseline.step_count)
    return (
        f"{narrow_target.accuracy:.1%} after {narrow_target.step_count} steps "
        f"and {narrow_target.traffic_bytes / 1e6:.0f} MB, "
        f"against {baseline_target.accuracy:.1%} after {baseline_target.step_count} steps "
        f"and {baseline_target_bytes / 1e6:.0f} MB in float32; "
        f"finally {narrow.versions[-1].accuracy:.1%} after {narrow.step_count} steps "
        f"and {narrow.traffic_bytes / 1e6:.0f} MB, "
        f"against {baseline.versions[-1].accuracy:.1%} after {baseline.step_count} steps "
        f"and {baseline_total_bytes / 1e6:.0f} MB"
    )


def measure_slow_node(
    data_directory: Path, test_catalog: Catalog, seed: int, max_steps: int
) -> str:
    """Compare a normal run with one in which a neighbour's CPU share is 0.1."""
    baseline = run_five_boards(data_directory, test_catalog, seed, max_steps)
    slow = run_five_boards(data_directory, test_catalog, seed, max_steps, has_slow_node=True)
    return "; with a slow node, ".join(
        f"{run.versions[-1].accuracy:.1%} after {run.step_count} steps and {run.seconds:.1f} s"
        for run in (baseline, slow)
    )


def measure_flapping_link(
    data_directory: Path, _test_catalog: Catalog, seed: int, _max_steps: int
) -> str:
    """Measure the transfer of a large imported model, which the neighbour cannot build itself."""
    goal = harness.read_cifar_labels(data_directory)[:4]
    with NetworkBridge(2) as hosts, harness.create_fleet() as daemons:
        learner_data, neighbour_data, pretraining_data = harness.partition_cifar(
            data_directory, daemons.root, [(0, 1), (2, 3), (0, 1)], 60, seed
        )
        model_path = daemons.root / "model.onnx"
        run_cli(
            "train", "--model=vgg16", "--epochs=1", "--data", pretraining_data, "--out", model_path
        )
        learner = daemons.add_node(
            {
                "data.path": learner_data,
                "model.source": str(model_path),
                "learning.goal": goal,
                "learning.max_steps": 5,
                **hosts[0].settings,
            }
        )
        daemons.add_node(
            {"data.path": neighbour_data, "learning.enabled": False, **hosts[1].settings}
        )
        hosts[1].disconnect_link()
        for daemon, host in zip(daemons, hosts, strict=True):
            host.limit_bandwidth(8)
            daemon.start(*host.wrapper)
        harness.measure_time_until(
            lambda: get_model_labels(learner) and harness.is_settled(learner)
        )

        start_time = time.monotonic()
        contact_count = 0
        while not (get_model_labels(learner) == set(goal) and harness.is_settled(learner)):
            assert contact_count < MAX_CONTACTS, (
                f"the learner has not settled after {contact_count} contacts: "
                f"{learner.get_status()['activity']}"
            )
            contact_count += 1
            hosts[1].restore_link()
            time.sleep(LINK_UP_SECONDS)
            hosts[1].disconnect_link()
            time.sleep(LINK_DOWN_SECONDS)
        model_bytes = model_path.stat().st_size
        _, sent_bytes = hosts[0].read_traffic_counters()
        return (
            f"a {model_bytes / 1e6:.1f} MB model took {sent_bytes / 1e6:.2f} MB on the wire, "
            f"headers included, {sent_bytes / model_bytes - 1:.1%} more; "
            f"settled with all labels after {contact_count} contacts "
            f"and {time.monotonic() - start_time:.0f} s: {learner.get_status()['activity']}"
        )


CASES = {
    "narrow": measure_narrow_links,
    "slow": measure_slow_node,
    "flapping": measure_flapping_link,
}


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument(
        "--steps", type=int, default=20_000, help="the maximum number of joint steps"
    )
    arguments = parser.parse_args()
    with harness.open_catalog(arguments.data / "cifar10_test.npz") as test_catalog:
        for seed in range(arguments.seeds):
            report = CASES[arguments.case](arguments.data, test_catalog, seed, arguments.steps)
            print(f"seed {seed}: {report}", flush=True)


if __name__ == "__main__":
    main()
