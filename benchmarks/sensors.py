"""Accuracy of real nodes with default settings on sensor series and on tables.

    python -m benchmarks.sensors DATA [--only NAME...] [--tables DIRECTORY]

Three nodes share each training set by label. The first learns, and its served model classifies the
test set. For a table, the figure of `mlp`, trained on the pooled rows, follows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.datasets import load_splits
from opl.trainers.core.model import Array

_NODE_COUNT = 3
_MIN_SAMPLES_TO_DISTRIBUTE = 20  # per label; a set with fewer stays on one node
_UCR_NAMES = ("ACSF1", "ArrowHead", "BasicMotions", "GunPoint")
_MLP_STEP_COUNT = 3000


@dataclass(frozen=True)
class Scenario:
    """The samples and integer targets of a training set and of a test set."""

    name: str
    train: tuple[Array, Array]
    test: tuple[Array, Array]

    @classmethod
    def from_masks(
        cls, name: str, arrays: dict[str, Array], train_mask: Array, test_mask: Array
    ) -> "Scenario":
        splits = ((arrays["x"][mask], arrays["y"][mask]) for mask in (train_mask, test_mask))
        return cls(name, *splits)

    def summarise_windows(self) -> "Scenario":
        """Return a table with five statistics of each column of each window."""

        def compute_statistics(windows: Array) -> Array:
            windows = windows.astype(np.float32)
            statistics = [function(windows, 1) for function in (np.mean, np.std, np.min, np.max)]
            return np.hstack([*statistics, np.abs(np.diff(windows, axis=1)).mean(axis=1)])

        splits = ((compute_statistics(x), y) for x, y in (self.train, self.test))
        return Scenario(f"{self.name}-rows", *splits)


def iter_scenarios(data_directory: Path, table_directory: Path | None) -> Iterator[Scenario]:
    har = Scenario("har", *((part["x"], part["y"]) for part in load_splits(data_directory, "har")))
    yield har
    arrays = dict(np.load(data_directory / "cwru.npz"))
    cwru = Scenario.from_masks("cwru", arrays, arrays["load"] == 0, arrays["load"] == 3)
    yield cwru
    for name in _UCR_NAMES:
        arrays = dict(np.load(data_directory / "ucr" / f"{name}.npz"))
        is_train = arrays["split"] == "train"
        yield Scenario.from_masks(name, arrays, is_train, ~is_train)
    yield har.summarise_windows()
    yield cwru.summarise_windows()
    for path in sorted(table_directory.glob("*.npz")) if table_directory else ():
        arrays = dict(np.load(path))
        is_train = arrays["split"] == "train"
        yield Scenario.from_masks(path.stem, arrays, is_train, ~is_train)


def write_samples(path: Path, samples: Array, targets: Array) -> Path:
    np.savez(path, x=samples.astype(np.float32), y=targets)
    return path


def measure_scenario(scenario: Scenario) -> str:
    samples, targets = scenario.train
    label_counts = np.bincount(targets)
    node_count = min(_NODE_COUNT, len(label_counts))
    if label_counts.min() < _MIN_SAMPLES_TO_DISTRIBUTE:
        node_count = 1
    with harness.create_fleet("private") as daemons:
        for index in range(node_count):
            mask = targets % node_count == index
            path = write_samples(daemons.root / f"data{index}.npz", samples[mask], targets[mask])
            daemons.add_node({"data.path": str(path)})
        harness.run_until_settled(daemons)
        models = [daemons[0].load_served_model()]
        if samples.ndim == 2:
            path = write_samples(daemons.root / "pooled.npz", samples, targets)
            epoch_count = min(200, max(20, 32 * _MLP_STEP_COUNT // len(targets)))
            models.append(harness.train_builtin_model("mlp", path, epoch_count, 0, 1).model)
        test_path = write_samples(daemons.root / "test.npz", *scenario.test)
        with harness.open_catalog(test_path) as catalog:
            labels = list(catalog.inventory().labels)
            accuracies = [
                f"{model.trunk.architecture.name} "
                f"{harness.evaluate_model(model, catalog, labels).accuracy:.1%}"
                for model in models
            ]
    return f"{len(targets)} samples on {node_count} nodes: {', '.join(accuracies)}"


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--tables", type=Path, help="more .npz tables, with x, y and split")
    arguments = parser.parse_args()
    for scenario in iter_scenarios(arguments.data, arguments.tables):
        if not arguments.only or scenario.name in arguments.only:
            print(f"{scenario.name}: {measure_scenario(scenario)}", flush=True)


if __name__ == "__main__":
    main()
