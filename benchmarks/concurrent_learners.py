"""Measures many learners at once: the session limit, twelve different goals, or one shared goal.

python -m benchmarks.concurrent_learners DATA_DIRECTORY {queue,dozen,shared}
"""

import itertools
from collections.abc import Sequence
from pathlib import Path

from benchmarks import harness
from opl.lab.daemons import DaemonProcess

LEARNER_COUNT = 12
CNN_SETTINGS = {"model.source": "cnn"}


def measure_session_limit(data_directory: Path) -> None:
    """Run twelve learners, with different goals and no data, against one neighbour."""
    labels = harness.read_cifar_labels(data_directory)
    with harness.create_fleet() as daemons:
        (data_path,) = harness.partition_cifar(data_directory, daemons.root, [range(6)], 100)
        neighbour = daemons.add_node({"data.path": data_path, "learning.enabled": False})
        goals = list(itertools.combinations(labels[:6], 2))[:LEARNER_COUNT]
        learners = [
            daemons.add_node({**CNN_SETTINGS, "learning.goal": list(goal)}) for goal in goals
        ]
        session_counts = []
        seconds = harness.run_until_settled(
            daemons,
            lambda _: session_counts.append(harness.get_status_count(neighbour, "sessions")),
        )
        refusals = [harness.get_event_details(learner, "refused") for learner in learners]
        print(f"at most {max(session_counts)} sessions were open; finished in {seconds:.0f} s")
        print(f"{sum(map(bool, refusals))} learners were refused: {max(refusals)[:1]}")
        print(f"{_count_reached_goals(learners, goals)} of {LEARNER_COUNT} learned their goal")


def measure_different_goals(data_directory: Path) -> None:
    """Run twelve nodes that hold two labels each, all with different goals of three labels."""
    labels = harness.read_cifar_labels(data_directory)
    with harness.create_fleet() as daemons:
        labels_by_node = [
            (index % 6, (index + 1 + index // 6) % 6) for index in range(LEARNER_COUNT)
        ]
        goals = list(itertools.combinations(labels[:6], 3))[:LEARNER_COUNT]
        data_paths = harness.partition_cifar(data_directory, daemons.root, labels_by_node, 30)
        for data_path, goal in zip(data_paths, goals, strict=True):
            daemons.add_node({**CNN_SETTINGS, "data.path": data_path, "learning.goal": list(goal)})
        seconds = harness.run_until_settled(daemons)
        print(
            f"{_count_reached_goals(daemons, goals)} of {LEARNER_COUNT} learned their goal "
            f"and settled, in {seconds:.0f} s"
        )


def measure_shared_goal(data_directory: Path) -> None:
    """Compare the five boards' CPU time with one learner and with five, at equal step counts."""
    settings = {
        **CNN_SETTINGS,
        "learning.goal": harness.read_cifar_labels(data_directory)[:5],
        "learning.max_steps": 500,
    }
    cpu_seconds = {}
    for learner_count in (1, 5):
        with harness.create_fleet() as daemons:
            data_paths = harness.partition_cifar(
                data_directory, daemons.root, harness.FIVE_BOARD_LABELS, 300
            )
            for index, data_path in enumerate(data_paths):
                daemons.add_node(
                    {**settings, "data.path": data_path, "learning.enabled": index < learner_count}
                )
            harness.run_until_settled(daemons)
            cpu_seconds[learner_count] = harness.get_total_cpu_seconds(daemons)
            trunk_digests = {
                learner.load_served_model().trunk.digest for learner in daemons[:learner_count]
            }
        print(
            f"{learner_count} learning: {cpu_seconds[learner_count]:.1f} CPU s, "
            f"{len(trunk_digests)} distinct trunks served"
        )
    print(f"ratio {cpu_seconds[5] / cpu_seconds[1]:.2f}")


def _count_reached_goals(learners: Sequence[DaemonProcess], goals: Sequence[Sequence[str]]) -> int:
    return sum(
        set(learner.load_served_model().head.labels) == set(goal)
        for learner, goal in zip(learners, goals, strict=True)
    )


CASES = {
    "queue": measure_session_limit,
    "dozen": measure_different_goals,
    "shared": measure_shared_goal,
}


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("case", choices=CASES)
    arguments = parser.parse_args()
    CASES[arguments.case](arguments.data)


if __name__ == "__main__":
    main()
