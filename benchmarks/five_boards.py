"""Measures accuracy and time in the five-board scenario, against training on the pooled data.

    python -m benchmarks.five_boards DATA_DIRECTORY [--seeds N] [--only {auto,average,pooled}]

Five nodes hold two of CIFAR-10's first five labels each, and one has all five as its goal.
"""

import time
from pathlib import Path

from benchmarks import harness
from opl.trainers.data.catalog import Catalog
from tests.system.driver import get_model_labels

IMAGES_PER_LABEL = 300  # on each node that holds the label
POOLED_EPOCHS = 40
METHODS = ("auto", "average", "pooled")


def measure_strategy(data_directory: Path, test_catalog: Catalog, strategy: str, seed: int) -> str:
    """Report the learner's accuracy alone, with its first complete model, and once settled."""
    goal = harness.read_cifar_labels(data_directory)[:5]
    with harness.create_fleet() as daemons:
        data_paths = harness.partition_cifar(
            data_directory, daemons.root, harness.FIVE_BOARD_LABELS, IMAGES_PER_LABEL, seed
        )
        learner = daemons.add_node(
            {
                "data.path": data_paths[0],
                "learning.goal": goal,
                "model.source": "cnn",
                "learning.strategy": strategy,
            }
        )
        for data_path in data_paths[1:]:
            daemons.add_node({"data.path": data_path, "learning.enabled": False})
        learner.start()
        daemons.wait_until_settled(600)
        local_model = learner.load_served_model()
        local_cpu_seconds = learner.get_cpu_seconds()

        # The peers start cold, and have not indexed their data when they are discovered.
        start_time = time.monotonic()
        for peer in daemons[1:]:
            peer.start()
        discovery_seconds = harness.measure_time_until(
            lambda: learner.client.status()["peers"], poll_interval_seconds=0.02
        )
        first_seconds = harness.measure_time_until(lambda: get_model_labels(learner) == set(goal))
        first_model = learner.load_served_model()
        daemons.wait_until_settled(harness.SETTLE_TIMEOUT_SECONDS)
        total_seconds = time.monotonic() - start_time
        cpu_seconds = harness.get_total_cpu_seconds(daemons) - local_cpu_seconds
        final_model = learner.load_served_model()
    local_accuracy, first_accuracy, final_accuracy = (
        harness.evaluate_model(model, test_catalog, goal).accuracy
        for model in (local_model, first_model, final_model)
    )
    return (
        f"alone {local_accuracy:.1%}; "
        f"{first_accuracy:.1%} {first_seconds:.1f} s after the first peer appeared "
        f"({discovery_seconds + first_seconds:.1f} s after their launch); "
        f"finally {final_accuracy:.1%} after {total_seconds:.0f} s and {cpu_seconds:.0f} CPU s"
    )


def measure_pooled_training(data_directory: Path, test_catalog: Catalog, seed: int) -> str:
    """Report the accuracy of training on as many samples as all five nodes hold."""
    with harness.create_temporary_directory() as root:
        (data_path,) = harness.partition_cifar(
            data_directory, root, [range(5)], 2 * IMAGES_PER_LABEL, seed
        )
        model = harness.train_builtin_model("cnn", Path(data_path), POOLED_EPOCHS, seed, 2).model
    return f"{harness.evaluate_model(model, test_catalog, model.head.labels).accuracy:.1%}"


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", choices=METHODS)
    arguments = parser.parse_args()
    methods = [arguments.only] if arguments.only else METHODS
    with harness.open_catalog(arguments.data / "cifar10_test.npz") as test_catalog:
        for seed in range(arguments.seeds):
            for method in methods:
                if method == "pooled":
                    report = measure_pooled_training(arguments.data, test_catalog, seed)
                else:
                    report = measure_strategy(arguments.data, test_catalog, method, seed)
                print(f"seed {seed} {method:8} {report}", flush=True)


if __name__ == "__main__":
    main()
