"""Start-up, idle memory, `status` and a training step of HEAD beside an earlier commit.

    python -m benchmarks.regression [--baseline COMMIT] [--runs 15]

Both commits run with this environment's libraries, and their runs alternate. Uncommitted changes
are not measured.
"""

import argparse
import os
import subprocess
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

from opl.daemon.client import NotRunning
from tests import fashion_mnist
from tests.released.harness import RELEASED_COMMIT, Node, install_release, wait_until

BATCH_SIZE = 32
STATUS_CALL_COUNT = 300


def measure_seconds(operation):
    started_at = time.perf_counter()
    operation()
    return time.perf_counter() - started_at


def wait_for_port(node):
    while True:
        with suppress(NotRunning):
            if node.client.status()["port"]:
                return
        time.sleep(0.005)


def measure_daemon(node):
    """Start the node, and measure it until it is idle and its worker has exited."""
    command = node.installation.build_command("opld", node.directory)
    environment = os.environ | node.installation.environment
    with subprocess.Popen(command, env=environment, cwd="/", stderr=subprocess.DEVNULL) as process:
        try:
            start_seconds = measure_seconds(lambda: wait_for_port(node))
            daemon = psutil.Process(process.pid)
            wait_until(lambda: node.client.status()["settled"] and not daemon.children())
            resident_bytes = daemon.memory_info().rss
            call_seconds = [measure_seconds(node.client.status) for _ in range(STATUS_CALL_COUNT)]
            command_seconds = measure_seconds(lambda: node.run_cli("status"))
        finally:
            node.client.close()
            process.terminate()
    return {
        "start-up, ms": 1000 * start_seconds,
        "idle memory, MiB": resident_bytes / 2**20,
        "`Client.status`, ms": 1000 * median(call_seconds),
        "`opl-cli status`, ms": 1000 * command_seconds,
    }


def measure_training_step(installation, data_path):
    options = "--model", "cnn", "--epochs", 3, "--batch-size", BATCH_SIZE
    output_path = data_path.with_suffix(".onnx")
    result = installation.run_cli_json("train", "--data", data_path, "--out", output_path, *options)
    return {"`cnn` training step, ms": 1000 * BATCH_SIZE / result["samples_per_second"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", default=RELEASED_COMMIT)
    parser.add_argument("--runs", type=int, default=15)
    arguments = parser.parse_args()
    commits = arguments.baseline, "HEAD"
    samples = defaultdict(lambda: defaultdict(list))  # by measure and commit
    with TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        data_path = fashion_mnist.write_npz(root / "data.npz", fashion_mnist.LABELS, 300)
        settings = {"data.path": str(data_path), "model.source": "cnn", "learning.max_steps": 0}
        nodes = {}
        for index, commit in enumerate(commits):
            installation = install_release(commit, root / f"source{index}")
            nodes[commit] = Node.create(installation, root / f"node{index}", settings)
            measure_daemon(nodes[commit])  # writes the bytecode, the index and the first model
        for _ in range(arguments.runs):
            for commit, node in nodes.items():
                results = measure_daemon(node) | measure_training_step(node.installation, data_path)
                for name, value in results.items():
                    samples[name][commit].append(value)
    print(f"| Median of {arguments.runs} | {' | '.join(commits)} | Change |\n|---|---|---|---|")
    for name, values in samples.items():
        baseline, current = (median(values[commit]) for commit in commits)
        print(f"| {name} | {baseline:.3g} | {current:.3g} | {current / baseline - 1:+.1%} |")


if __name__ == "__main__":
    main()
