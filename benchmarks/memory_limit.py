"""Measures a neighbour in a 512 MiB cgroup while it serves eight learners of vgg16. Needs root.

python -m benchmarks.memory_limit DATA_DIRECTORY
"""

import itertools
import os
import re
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness
from opl.protocol.limits import MEBIBYTE

MEMORY_LIMIT_BYTES = 512 * MEBIBYTE
CGROUP_ROOT = Path("/sys/fs/cgroup")
LEARNER_STRATEGIES = ("auto", "average") * 4


class MemoryCgroup(NamedTuple):
    """A cgroup's directory, and its control files, whose names differ between v1 and v2."""

    directory: Path
    limit_path: Path
    peak_path: Path
    oom_events_path: Path


def create_memory_cgroup() -> MemoryCgroup:
    if (CGROUP_ROOT / "cgroup.controllers").exists():
        parent = CGROUP_ROOT
        file_names = "memory.max", "memory.peak", "memory.events"
    else:
        own_cgroup = re.search(r":memory:/(.*)", Path("/proc/self/cgroup").read_text())[1]
        parent = CGROUP_ROOT / "memory" / own_cgroup
        file_names = "memory.limit_in_bytes", "memory.max_usage_in_bytes", "memory.oom_control"
    directory = parent / f"opl-bench-{os.getpid()}"
    directory.mkdir()
    return MemoryCgroup(directory, *(directory / name for name in file_names))


def run_learners(data_directory: Path, cgroup: MemoryCgroup) -> None:
    """Run the learners against one neighbour in `cgroup`, and print the work that it did."""
    with harness.create_fleet() as daemons:
        (data_path,) = harness.partition_cifar(data_directory, daemons.root, [range(5)], 40)
        neighbour = daemons.add_node({"data.path": data_path, "learning.enabled": False})
        neighbour.start("sh", "-c", f'echo $$ > {cgroup.directory}/cgroup.procs && exec "$@"', "sh")
        goals = itertools.combinations(harness.read_cifar_labels(data_directory)[:5], 2)
        learners = [
            daemons.add_node(
                {
                    "model.source": "vgg16",
                    "learning.goal": list(goal),
                    "learning.strategy": strategy,
                    "learning.max_steps": 20,
                }
            )
            for goal, strategy in zip(goals, LEARNER_STRATEGIES, strict=False)
        ]
        session_counts = []
        seconds = harness.run_until_settled(
            daemons,
            lambda statuses: session_counts.extend(status["sessions"] for status in statuses),
        )
        served_count = sum(learner.load_served_model() is not None for learner in learners)
        session_details = " ".join(harness.get_event_details(neighbour, "helped"))
        request_counts = {
            kind: sum(map(int, re.findall(rf"(\d+) {kind}", session_details)))
            for kind in ("gradient", "train")
        }
        print(
            f"{served_count} of {len(learners)} served in {seconds:.0f} s, "
            f"up to {max(session_counts)} at once: {request_counts}"
        )
        print(f"guard events: {harness.get_event_details(neighbour, 'guard') or 'none'}")


def main() -> None:
    arguments = harness.create_argument_parser(__doc__).parse_args()
    cgroup = create_memory_cgroup()
    try:
        cgroup.limit_path.write_text(str(MEMORY_LIMIT_BYTES))
        run_learners(arguments.data, cgroup)
        print(f"peak with page cache {int(cgroup.peak_path.read_text()) / MEBIBYTE:.0f} MiB")
        print(re.search(r"oom_kill \d+", cgroup.oom_events_path.read_text())[0])
    finally:
        cgroup.directory.rmdir()


if __name__ == "__main__":
    main()
