"""Compares the simulator's accuracy with real daemons', and measures its cost with 1,000 nodes.

    python -m benchmarks.simulator DATA_DIRECTORY {lab,sim} [--seeds 0 1]
    python -m benchmarks.simulator DATA_DIRECTORY thousand [--learners N]

`lab` runs the five-board scenario on real daemons, and `sim` runs it in the simulator.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import psutil

from benchmarks import harness
from opl.lab.comparison import LabRunner
from opl.lab.scenario import Scenario
from opl.lab.sim.simulation import Simulation
from opl.trainers.models.options import get_default_model_source

LARGE_FLEET_NODE_COUNT = 1000


def build_cifar_scenario(data_directory: Path, **values: object) -> Scenario:
    defaults = {"data": "cifar10_train.npz", "test": "cifar10_test.npz", "epochs": 0}
    return Scenario.from_dict({**defaults, **values}, data_directory.absolute(), "the benchmark")


def measure_five_board_accuracy(data_directory: Path, seed: int, *, is_simulated: bool) -> float:
    labels = harness.read_cifar_labels(data_directory)
    nodes = [
        {"labels": [labels[index] for index in label_indices], "learns": node_index == 0}
        for node_index, label_indices in enumerate(harness.FIVE_BOARD_LABELS)
    ]
    scenario = build_cifar_scenario(data_directory, seed=seed, nodes=nodes, timeout=36_000)
    with harness.create_temporary_directory() as root:
        if is_simulated:
            result, _ = Simulation(scenario, root, lambda _: None, 1).run()
        else:
            result = LabRunner(scenario, root, lambda _: None).run()
    return result["nodes"][0]["together"]


def build_large_scenario(data_directory: Path, learner_count: int) -> Scenario:
    """Return a scenario in which each node holds two labels and meets about 20 others.

    A node has 50 images of each of its labels, and a learner's goal is all ten labels.
    """
    node_groups = [
        {"count": learner_count, "random_labels": 2, "learns": True},
        {"count": LARGE_FLEET_NODE_COUNT - learner_count, "random_labels": 2, "learns": False},
    ]
    return build_cifar_scenario(
        data_directory,
        model=get_default_model_source("image"),
        samples=50,
        overlap=True,
        settings={"learning": {"relay": False}},
        sim={"contacts": "waypoint", "side": 5000, "range": 50, "duration": 2100},
        nodes=[group for group in node_groups if group["count"]],
    )


def measure_large_fleet(data_directory: Path, learner_count: int) -> str:
    start_time = time.monotonic()
    peak_resident_bytes = 0
    finished = threading.Event()

    def monitor_memory() -> None:
        nonlocal peak_resident_bytes
        while not finished.wait(1):
            with suppress(psutil.NoSuchProcess):
                processes = psutil.Process(), *psutil.Process().children()
                resident_bytes = sum(process.memory_info().rss for process in processes)
                peak_resident_bytes = max(peak_resident_bytes, resident_bytes)

    threading.Thread(target=monitor_memory, daemon=True).start()
    core_count = len(os.sched_getaffinity(0))
    scenario = build_large_scenario(data_directory, learner_count)
    with harness.create_temporary_directory() as root:
        result, outcomes = Simulation(scenario, root, lambda _: None, core_count).run()
        disk_bytes = sum(path.stat().st_size for path in root.rglob("*"))
    finished.set()
    timings = (timing for outcome in outcomes for timing in outcome.records.timings)
    summary_count = sum(timing.count for timing in timings if timing.step == "summarise")
    return (
        f"{result['contacts']} contacts, {summary_count} summaries; "
        f"mean accuracy {fmean(node['together'] for node in result['nodes']):.1%}; "
        f"{time.monotonic() - start_time:.0f} s on {core_count} cores, "
        f"{harness.get_own_cpu_seconds():.0f} CPU s; "
        f"{peak_resident_bytes / 1e6:.0f} MB resident in all processes, "
        f"{disk_bytes / 1e6:.0f} MB of temporary files"
    )


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("case", choices=("lab", "sim", "thousand"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--learners", type=int, default=LARGE_FLEET_NODE_COUNT)
    arguments = parser.parse_args()
    if arguments.case == "thousand":
        print(measure_large_fleet(arguments.data, arguments.learners))
        return
    for seed in arguments.seeds:
        accuracy = measure_five_board_accuracy(
            arguments.data, seed, is_simulated=arguments.case == "sim"
        )
        cpu_seconds = harness.get_own_cpu_seconds()
        print(f"seed {seed}: {accuracy:.2%}; {cpu_seconds:.0f} CPU s so far", flush=True)


if __name__ == "__main__":
    main()
