"""Accuracy of five nodes with different labels, against pooled training, in users' file formats.

    python -m benchmarks.data_formats DATA NAME... [--no-pooled] [--first-node]

NAME is cifar10, cifar10-cameras, har, fsdd, agnews, oxford_pets, or one of the folds esc50-1 to
esc50-5. The nodes have the default settings, except that they use only the loopback
interface.
"""

from pathlib import Path

from benchmarks import harness
from benchmarks.datasets import PARTITIONERS, PartitionedDataset
from opl.lab.daemons import DaemonProcess

_LOOPBACK_OPTIONS = ("--set", 'network.interfaces=["lo"]', "--set", "network.port=0")
_POOLED_EPOCHS = 30


def evaluate_served_models(daemons: list[DaemonProcess], test_path: Path) -> list[dict]:
    """Return the output of `opl-cli evaluate` for each distinct model that `daemons` serve."""
    evaluation_by_head = {}
    for daemon in daemons:
        head_key = daemon.load_served_model().head.weight.tobytes()
        if head_key not in evaluation_by_head:
            evaluation = harness.run_cli_json("-n", daemon.directory.path, "evaluate", test_path)
            evaluation_by_head[head_key] = evaluation
    return list(evaluation_by_head.values())


def measure_pooled_accuracy(dataset: PartitionedDataset, output_directory: Path) -> float:
    model_path = output_directory / "pooled.onnx"
    harness.run_cli_json(
        "train", "--data", dataset.pooled_path, "--out", model_path, "--epochs", _POOLED_EPOCHS
    )
    return harness.run_cli_json("evaluate", "--model", model_path, dataset.test_path)["accuracy"]


def measure_dataset(
    name: str, data_directory: Path, should_pool: bool, node_count: int | None
) -> float:
    """Print the results for the data set `name`, and return the lowest accuracy of a node.

    `node_count` limits the nodes that are evaluated.
    """
    with harness.create_fleet("private") as daemons:
        dataset = PARTITIONERS[name](data_directory, daemons.root / "files")
        init_options = ("--join", daemons.token, *_LOOPBACK_OPTIONS)
        for number, data_path in enumerate(dataset.node_paths, 1):
            node_directory = daemons.root / f"node{number}"
            harness.run_cli_json("init", node_directory, "--data", data_path, *init_options)
            daemons.append(DaemonProcess(node_directory))
        seconds = harness.run_until_settled(daemons)
        evaluations = evaluate_served_models(daemons[:node_count], dataset.test_path)
        model_name = daemons[0].client.status()["model"]["name"]

        pooled_accuracy = measure_pooled_accuracy(dataset, daemons.root) if should_pool else None

    accuracies = [evaluation["accuracy"] for evaluation in evaluations]
    unknown_fraction = max(
        evaluation["unknown"] / sum(evaluation["counts"].values()) for evaluation in evaluations
    )
    print(
        f"{name} with {model_name}: nodes {min(accuracies):.1%} to {max(accuracies):.1%} "
        f"after {seconds:.0f} s; {unknown_fraction:.1%} of test samples marked unknown",
        flush=True,
    )
    if pooled_accuracy:
        fraction = min(accuracies) / pooled_accuracy
        print(f"pooled {pooled_accuracy:.1%}; worst node at {fraction:.1%} of it")
    return min(accuracies)


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("names", nargs="+", choices=PARTITIONERS)
    parser.add_argument("--no-pooled", dest="should_pool", action="store_false")
    parser.add_argument(
        "--first-node",
        dest="node_count",
        action="store_const",
        const=1,
        help="evaluate only the first node",
    )
    arguments = parser.parse_args()
    accuracies = [
        measure_dataset(name, arguments.data, arguments.should_pool, arguments.node_count)
        for name in arguments.names
    ]
    print(f"mean of the worst nodes: {sum(accuracies) / len(accuracies):.1%}")


if __name__ == "__main__":
    main()
