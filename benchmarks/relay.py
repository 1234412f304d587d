"""Measures in the simulator how much sooner moving nodes learn with relay than without.

    python -m benchmarks.relay /usr/share/datasets/fashion-mnist [--nodes 100] [--seed 0]

The data is Debian's `dataset-fashion-mnist`. Each node holds 50 images of each of two labels, and
learns all ten on a frozen trunk. The target is 99% of the accuracy of a learner that has every node
in range.
"""

import gzip
import math
import os
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks import harness
from opl.lab.scenario import Scenario
from opl.lab.sim.learner import LearnerOutcome
from opl.lab.sim.simulation import Simulation

TARGET_FRACTION = 0.99
MOVEMENT = {"contacts": "waypoint", "side": 1500, "range": 50}


def convert_idx_files(directory: Path, prefix: str, sample_count: int, path: Path) -> str:
    """Write the first `sample_count` images of an IDX pair to the .npz `path`, and return that."""
    images = gzip.decompress((directory / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((directory / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
    x = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)[:sample_count]
    np.savez(path, x=x, y=np.frombuffer(labels, np.uint8, offset=8)[:sample_count])
    return str(path)


def simulate_fleet(
    data_directory: Path, node_count: int, learner_count: int, **values: object
) -> tuple[list[LearnerOutcome], int]:
    """Return the outcome of each learner, and the bytes that all of them moved."""
    groups = [
        {"count": learner_count, "random_labels": 2, "learns": True},
        {"count": node_count - learner_count, "random_labels": 2, "learns": False},
    ]
    nodes = [group for group in groups if group["count"]]
    with harness.create_temporary_directory() as root:
        paths = {
            "data": convert_idx_files(data_directory, "train", 20_000, root / "all.npz"),
            "test": convert_idx_files(data_directory, "t10k", 5000, root / "test.npz"),
        }
        values |= {"samples": 50, "epochs": 0, "nodes": nodes, **paths}
        scenario = Scenario.from_dict(values, root, "the benchmark")
        core_count = len(os.sched_getaffinity(0))
        result, outcomes = Simulation(scenario, root, lambda _: None, core_count).run()
    return outcomes, sum(node["bytes"] for node in result["nodes"])


def find_target_time(outcomes: list[LearnerOutcome], target_accuracy: float) -> float:
    """Return the first time at which the learners' mean accuracy is at least the target."""
    for time in sorted({time for outcome in outcomes for time, _ in outcome.accuracy_curve}):
        if fmean(outcome.get_accuracy(time) for outcome in outcomes) >= target_accuracy:
            return time
    return math.inf


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("--nodes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default="cnn")
    parser.add_argument("--size", type=int, default=12)
    parser.add_argument("--duration", type=int, default=2400, help="with relay, in seconds")
    arguments = parser.parse_args()

    def run_simulation(
        learner_count: int, sim: object, *, relay: bool
    ) -> tuple[list[LearnerOutcome], int]:
        settings = {"learning": {"max_steps": 0, "relay": relay}, "model": {"size": arguments.size}}
        return simulate_fleet(
            arguments.data,
            arguments.nodes,
            learner_count,
            model=arguments.model,
            seed=arguments.seed,
            settings=settings,
            sim=sim,
        )

    (pooled,), _ = run_simulation(1, {"contacts": "all"}, relay=False)
    target_accuracy = TARGET_FRACTION * pooled.get_accuracy()
    print(f"pooled accuracy {pooled.get_accuracy():.2%}, target {target_accuracy:.2%}", flush=True)
    duration = arguments.duration
    for relay in (True, False):
        sim = {**MOVEMENT, "duration": duration}
        outcomes, byte_count = run_simulation(arguments.nodes, sim, relay=relay)
        seconds = find_target_time(outcomes, target_accuracy)
        print(
            f"relay {str(relay).lower()}: target after {seconds:.0f} s of {duration}; "
            f"{fmean(outcome.get_accuracy() for outcome in outcomes):.2%} at the end; "
            f"{byte_count / 1e6 / arguments.nodes:.1f} MB a node",
            flush=True,
        )
        duration = 4 * math.ceil(min(seconds, duration))


if __name__ == "__main__":
    main()
