"""Throughput of a tree on eight slow boards.

    sudo python -m benchmarks.tree_speed DATA CACHE [--parts equal,unequal,killed]

equal     the tree against flat models, on equal boards
unequal   placement by speed against random placement, on unequal boards
killed    the predictions and retries when a board is killed

A board is a daemon and its worker in one cgroup with a CPU quota. A ninth daemon, with no quota,
deploys the tree and sends the samples. Each time covers the whole `opl-cli tree predict` command.
"""

import json
import os
import random
import signal
import statistics
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.tree_accuracy import (
    FLAT_IMAGE_SIZES,
    TEST_FILENAME,
    build_flat_model,
    build_tree_model,
)

_BOARD_COUNT = 8
# Each board's quota, in cores.
_EQUAL_CPU_QUOTAS = (0.15,) * _BOARD_COUNT
_UNEQUAL_CPU_QUOTAS = (0.05, 0.05, 0.1, 0.1, 0.15, 0.15, 0.3, 0.3)
_UNEQUAL_SAMPLE_COUNT = 1024  # fewer than the test set, because the worst placement is slow
_CPU_PERIOD_MICROSECONDS = 100_000  # as in Docker
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_V1_CPU_ROOT = _CGROUP_ROOT / "cpu"
_NODE_SETTINGS = {"learning.enabled": False, "engine.threads": 1, "dashboard.enabled": False}


def create_cgroup(name):
    parent = _CGROUP_V1_CPU_ROOT if _CGROUP_V1_CPU_ROOT.exists() else _CGROUP_ROOT
    cgroup = parent / name
    cgroup.mkdir()
    return cgroup


def set_cpu_quota(cgroup, cores):
    quota_microseconds = round(cores * _CPU_PERIOD_MICROSECONDS)
    if _CGROUP_V1_CPU_ROOT.exists():
        (cgroup / "cpu.cfs_quota_us").write_text(str(quota_microseconds))
    else:
        (cgroup / "cpu.max").write_text(f"{quota_microseconds} {_CPU_PERIOD_MICROSECONDS}")


def remove_cgroup(cgroup):
    """Wait until `cgroup` has no processes, then remove it."""
    harness.measure_time_until(lambda: not (cgroup / "cgroup.procs").read_text())
    cgroup.rmdir()


class TreeTestbed:
    """Eight running boards in cgroups, the sending node, and the reference tree."""

    def __init__(self, stack, data_directory, cache_directory):
        self.data_directory = data_directory
        self.cache_directory = cache_directory
        self.test_path = data_directory / TEST_FILENAME
        self.tree = build_tree_model(data_directory, cache_directory)
        self._cgroups = []
        for index in range(_BOARD_COUNT):
            cgroup = create_cgroup(f"opl-tree-{os.getpid()}-{index}")
            stack.callback(remove_cgroup, cgroup)
            self._cgroups.append(cgroup)

        self.fleet = stack.enter_context(harness.create_fleet())
        self.boards = [
            self.fleet.add_node({**_NODE_SETTINGS, "tree.serve": True}) for _ in self._cgroups
        ]
        sender = self.fleet.add_node({**_NODE_SETTINGS, "tree.send": True})
        self.tree_command = ("-n", sender.directory.path, "tree")
        harness.run_until_settled(self.fleet)
        for cgroup, board in zip(self._cgroups, self.boards, strict=True):
            (cgroup / "cgroup.procs").write_text(str(board.process.pid))

    def set_cpu_quotas(self, quotas):
        for cgroup, cores in zip(self._cgroups, quotas, strict=True):
            set_cpu_quota(cgroup, cores)

    def get_total_cpu_seconds(self):
        return sum(board.get_cpu_seconds() for board in self.boards)

    def deploy_tree(self, tree, board_index_by_node=None):
        """Deploy `tree`, pinning the tree nodes in `board_index_by_node`. Return the placement."""
        pin_options = [
            f"--on={node_name}=node{board_index + 1}"
            for node_name, board_index in (board_index_by_node or {}).items()
        ]
        return harness.run_cli_json(*self.tree_command, "deploy", tree.directory, *pin_options)

    def measure_throughput(self, title, input_path, run_count=1):
        """Print each run's samples per second, and return their mean."""
        throughputs = []
        start_cpu_seconds = self.get_total_cpu_seconds()
        for _ in range(run_count):
            start_time = time.monotonic()
            sample_count = len(harness.run_cli_json(*self.tree_command, "predict", input_path))
            throughputs.append(sample_count / (time.monotonic() - start_time))
        cpu_seconds = self.get_total_cpu_seconds() - start_cpu_seconds
        cpu_ms_per_sample = 1000 * cpu_seconds / run_count / sample_count
        throughput_text = ", ".join(f"{throughput:.0f}" for throughput in throughputs)
        print(
            f"{title}: {throughput_text} samples per second; "
            f"{cpu_ms_per_sample:.2f} CPU ms per sample",
            flush=True,
        )
        return statistics.mean(throughputs)


def print_placement(placement):
    for board in placement["boards"]:
        nodes = ", ".join(f"{name} {fraction:.0%}" for name, fraction in board["nodes"].items())
        print(f"  {board['name']}, speed {board['speed']:.2f}: {nodes}")


def select_flat_baseline(testbed):
    """Return the cheapest flat model that is as accurate as the tree, or else the most accurate."""
    directories = testbed.data_directory, testbed.cache_directory
    candidates = [build_flat_model(*directories, image_size) for image_size in FLAT_IMAGE_SIZES]
    candidates.append(build_tree_model(*directories, board_count=1))
    tree_accuracy = testbed.tree.is_correct.mean()
    most_accurate = max(candidates, key=lambda model: model.is_correct.mean())
    baseline = next(
        (model for model in candidates if model.is_correct.mean() >= tree_accuracy), most_accurate
    )
    print(
        f"accuracy: the tree {tree_accuracy:.1%}, "
        f"the flat model {baseline.directory.name} {baseline.is_correct.mean():.1%}"
    )
    return baseline


def measure_equal_boards(testbed):
    testbed.set_cpu_quotas(_EQUAL_CPU_QUOTAS)
    flat_model = select_flat_baseline(testbed)
    print_placement(testbed.deploy_tree(testbed.tree))
    tree_throughput = testbed.measure_throughput("tree on eight boards", testbed.test_path, 2)
    testbed.deploy_tree(flat_model)
    replicated_throughput = testbed.measure_throughput("flat on eight boards", testbed.test_path, 2)
    testbed.deploy_tree(flat_model, {"all": 0})
    single_throughput = testbed.measure_throughput("flat on one board", testbed.test_path)
    print(
        f"against one board: the tree {tree_throughput / single_throughput:.1f}×, "
        f"eight flat replicas {replicated_throughput / single_throughput:.1f}×"
    )


def measure_unequal_boards(testbed):
    testbed.set_cpu_quotas(_UNEQUAL_CPU_QUOTAS)
    input_path = testbed.fleet.root / "subset.npz"
    np.savez(input_path, x=np.load(testbed.test_path)["x"][:_UNEQUAL_SAMPLE_COUNT])
    print_placement(testbed.deploy_tree(testbed.tree))
    planned_throughput = testbed.measure_throughput("placed by speed", input_path, 2)

    node_names = [node.name for node in testbed.tree.root.iter_nodes()]
    rng = random.Random(0)
    random_throughputs = []
    # The root's board affects the throughput most, so the root is tried once with each quota.
    for root_index in range(0, _BOARD_COUNT, 2):
        free_indices = [index for index in range(_BOARD_COUNT) if index != root_index]
        board_indices = [root_index, *rng.sample(free_indices, len(node_names) - 1)]
        testbed.deploy_tree(testbed.tree, dict(zip(node_names, board_indices, strict=True)))
        title = f"random, with the root on {_UNEQUAL_CPU_QUOTAS[root_index]} cores"
        random_throughputs.append(testbed.measure_throughput(title, input_path))
    print(
        f"placement gives {planned_throughput / statistics.mean(random_throughputs):.1f}× the "
        f"random mean, {planned_throughput / max(random_throughputs):.1f}× the random best"
    )


def measure_board_failure(testbed):
    """Kill the only board that runs the busiest child of the root during a prediction."""
    testbed.set_cpu_quotas(_EQUAL_CPU_QUOTAS)
    root = testbed.tree.root
    expected_predictions = testbed.tree.predictions
    node_name = max(root.children, key=lambda node: node.share).name
    board_index = _BOARD_COUNT - 1
    testbed.deploy_tree(testbed.tree, {node_name: board_index})

    start_time = time.monotonic()
    command = harness.build_cli_command(*testbed.tree_command, "predict", testbed.test_path)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        root_cpu_seconds = len(expected_predictions) * root.seconds
        kill_cpu_seconds = testbed.get_total_cpu_seconds() + root_cpu_seconds / 3
        harness.measure_time_until(lambda: testbed.get_total_cpu_seconds() > kill_cpu_seconds)
        testbed.boards[board_index].stop(signal.SIGKILL)
        predictions = json.loads(process.communicate()[0])
    seconds = time.monotonic() - start_time

    retry_count = harness.run_cli_json(*testbed.tree_command, "inspect")["retries"]
    pairs = list(zip(predictions, expected_predictions, strict=True))
    match_count = sum(
        all(actual[key] == expected[key] for key in ("row", "label", "unknown"))
        for actual, expected in pairs
    )
    max_score_error = max(abs(actual["score"] - expected["score"]) for actual, expected in pairs)
    print(
        f"killed the board of {node_name}: {match_count} of {len(pairs)} predictions as in one "
        f"process, scores within {max_score_error:.0e}, {retry_count} batches retried, "
        f"{seconds:.1f} s"
    )
    assert match_count == len(pairs), f"{match_count} predictions match, expected {len(pairs)}"
    assert retry_count, "0 batches were retried, expected at least 1"


_PARTS = {
    "equal": measure_equal_boards,
    "unequal": measure_unequal_boards,
    "killed": measure_board_failure,
}


def main():
    parser = harness.create_argument_parser(__doc__, with_cache=True)
    parser.add_argument("--parts", default=",".join(_PARTS))
    arguments = parser.parse_args()
    with ExitStack() as stack:
        testbed = TreeTestbed(stack, arguments.data, arguments.cache)
        for name, measure_part in _PARTS.items():
            if name in arguments.parts.split(","):
                measure_part(testbed)


if __name__ == "__main__":
    main()
