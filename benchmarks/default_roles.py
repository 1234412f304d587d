"""Adaptation, enrichment and a tree with the default image model, through their commands.

    python -m benchmarks.default_roles DATA [--only NAME...]

The samples are few, so that the whole run takes minutes. `adapt_blocks`, `enrichment` and
`tree_accuracy` compare the methods at a larger size.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.datasets import load_splits
from benchmarks.enrichment_data import CORRUPTIONS, apply_corruption
from opl.daemon.tree.directory import TreeDirectory
from opl.lab.daemons import reserve_port
from opl.protocol.identity import FleetIdentity

_LABEL_COUNT = 5
_CORRUPTION = "gaussian noise"
_TEST_SAMPLES_PER_LABEL = 80


def select_samples(arrays: dict, label_count: int, start: int, stop: int) -> dict:
    """Return the samples `start` to `stop` of each of the first `label_count` labels."""
    groups = [np.flatnonzero(arrays["y"] == target)[start:stop] for target in range(label_count)]
    rows = np.concatenate(groups)
    return {"x": arrays["x"][rows], "y": arrays["y"][rows], "classes": arrays["classes"]}


def corrupt_samples(samples: dict, names: tuple[str, ...] = (_CORRUPTION,)) -> dict:
    """Apply the corruptions `names` to the images in turn."""
    rng = np.random.default_rng(0)
    images = [
        apply_corruption(image, CORRUPTIONS[names[index % len(names)]], rng)
        for index, image in enumerate(samples["x"])
    ]
    return {**samples, "x": np.stack(images)}


def rotate_labels(samples: dict) -> dict:
    return {**samples, "y": (samples["y"] + 1) % _LABEL_COUNT}


def write_samples(path: Path, samples: dict) -> Path:
    np.savez(path, **samples)
    return path


def measure_adaptation(data_directory: Path, root: Path) -> None:
    train, test = load_splits(data_directory, "cifar10")
    source_path = write_samples(root / "source.npz", select_samples(train, _LABEL_COUNT, 0, 100))
    model_path, adapted_path = root / "source.onnx", root / "adapted.onnx"
    harness.run_cli_json("train", "--data", source_path, "--epochs", 1, "--out", model_path)
    target_samples = select_samples(train, _LABEL_COUNT, 100, 130)
    test_samples = select_samples(test, _LABEL_COUNT, 0, _TEST_SAMPLES_PER_LABEL)
    for name, apply_shift in (("input", corrupt_samples), ("output", rotate_labels)):
        target_path = write_samples(root / "target.npz", apply_shift(target_samples))
        test_path = write_samples(root / "test.npz", apply_shift(test_samples))
        report = harness.run_cli_json(
            "adapt", "--model", model_path, "--data", target_path, "--out", adapted_path
        )
        before, after = (
            harness.run_cli_json("evaluate", "--model", path, test_path)["accuracy"]
            for path in (model_path, adapted_path)
        )
        print(
            f"{name} shift: {before:.1%} to {after:.1%}; identified {report['shifts']}, "
            f"trained {report['blocks']}, {report['cpu_seconds']:.0f} CPU s",
            flush=True,
        )


def measure_enrichment(data_directory: Path, root: Path) -> None:
    train, test = load_splits(data_directory, "cifar10")
    samples_by_name = {
        "pool": corrupt_samples(select_samples(train, _LABEL_COUNT, 0, 300), tuple(CORRUPTIONS)),
        "own": corrupt_samples(select_samples(train, _LABEL_COUNT, 300, 305)),
        "test": corrupt_samples(select_samples(test, _LABEL_COUNT, 0, _TEST_SAMPLES_PER_LABEL)),
    }
    paths = {name: write_samples(root / f"{name}.npz", x) for name, x in samples_by_name.items()}
    address = f"127.0.0.1:{reserve_port()}"
    with harness.create_fleet("private") as daemons:
        server_settings = {
            "data.path": str(paths["pool"]),
            "enrichment.listen": address,
            "learning.enabled": False,
        }
        server = daemons.add_node(server_settings, FleetIdentity.generate_random())
        client = daemons.add_node({"data.path": str(paths["own"]), "enrichment.automatic": False})
        for daemon in daemons:
            daemon.start()
            harness.measure_time_until(lambda daemon=daemon: harness.is_settled(daemon))
        node_options = ("-n", client.directory.path)
        before = harness.run_cli_json(*node_options, "evaluate", paths["test"])["accuracy"]
        for directory, arguments in (
            (server.directory, ("grant", root / "client.pem")),
            (client.directory, ("connect", address, root / "client.pem")),
        ):
            command = [sys.executable, "-m", "opl.cli.main", "-n", directory.path, "enrich"]
            subprocess.run([*command, *arguments], check=True, stdout=subprocess.DEVNULL)
        harness.run_cli_json(*node_options, "enrich")
        after = harness.run_cli_json(*node_options, "evaluate", paths["test"])["accuracy"]
    print(f"enrichment: {before:.1%} to {after:.1%}", flush=True)


def measure_tree(data_directory: Path, root: Path) -> None:
    train, test = load_splits(data_directory, "living10")
    label_count = len(train["classes"])
    train_path = write_samples(root / "train.npz", select_samples(train, label_count, 0, 200))
    test_samples = select_samples(test, label_count, 0, _TEST_SAMPLES_PER_LABEL)
    test_path = write_samples(root / "test.npz", test_samples)
    plan_options = ("--data", train_path, "--taxonomy", Path(__file__).with_name("living10.txt"))
    for board_count in (8, 1):
        harness.run_cli_json("tree", "plan", root / "tree", *plan_options, "--boards", board_count)
        harness.run_cli_json("tree", "train", root / "tree")
        predictions = harness.run_cli_json("tree", "predict", "--tree", root / "tree", test_path)
        expected_labels = test["classes"][test_samples["y"]]
        accuracy = np.mean(expected_labels == [entry["label"] for entry in predictions])
        nodes = list(TreeDirectory(root / "tree").read_tree().root.iter_nodes())
        print(
            f"tree of {len(nodes)} nodes: {accuracy:.1%}; the largest has "
            f"{max(node.weights for node in nodes):,} weights",
            flush=True,
        )


def main() -> None:
    measurements = {
        "tree": measure_tree,
        "enrichment": measure_enrichment,
        "adaptation": measure_adaptation,
    }
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=measurements, default=measurements)
    arguments = parser.parse_args()
    for name in arguments.only:
        with harness.create_temporary_directory() as root:
            measurements[name](arguments.data, root)


if __name__ == "__main__":
    main()
