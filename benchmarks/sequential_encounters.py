"""Measures the accuracy of a learner that meets 40 neighbours one at a time, in the simulator.

    python -m benchmarks.sequential_encounters DATA_DIRECTORY [--set cifar10] [--strategy auto]
        [--pretrained] [--seeds 0 1 2 3 4] [--mislabelled 0.2] [--contact SECONDS] [--no-pooled]
        [--history]

The learner holds two labels of its five-label goal, and each neighbour holds two random labels of
the data set. The reference is a model trained on the pooled samples of all nodes.
"""

import argparse
import json
import math
import os
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from benchmarks import harness
from opl.daemon.config.settings_file import parse_assignments
from opl.daemon.scanning import scanned
from opl.lab.partitioning import PartitionedScenario
from opl.lab.scenario import Scenario
from opl.lab.sim.backend import SimulationBackend, compute_accuracy
from opl.lab.sim.simulation import Simulation
from opl.protocol.shards import compute_digest
from opl.trainers import standalone
from opl.trainers.core.model import Recipe
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.samples import Samples
from opl.trainers.data.sharing import SplitName
from opl.trainers.models.options import get_default_model_source
from opl.trainers.strategies.options import LearningOptions


class EncounterDataset(NamedTuple):
    builtin_model: str
    samples_per_label: int  # on each node


DATASETS = {
    "cifar10": EncounterDataset("cnn", 150),
    "living10": EncounterDataset("cnn", 150),
    "har": EncounterDataset("cnn1d", 70),  # it has too few samples for 150
}
NEIGHBOUR_COUNT = 40
GAP_SECONDS = 60.0  # the learner is alone for this long before each contact
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "opl-benchmarks"
_MAX_IN_MEMORY_VALUES = 50_000_000


@dataclass(frozen=True)
class EncounterSequenceResult:
    accuracies: list[float]  # alone, then after each encounter
    final_accuracy: float
    max_accuracy_drop: float  # below the best earlier accuracy
    traffic_bytes: int


class _PooledCatalog(Catalog):
    """Trains on the held-out samples too, and decodes a small selection only once."""

    def select_samples(
        self,
        recipe: Recipe,
        tokenizer: bytes,
        *,
        part: SplitName,
        shared: bool,
        labels: Collection[str] | None = None,
    ) -> Samples:
        part = "all" if part == "train" else part
        samples = super().select_samples(recipe, tokenizer, part=part, shared=shared, labels=labels)
        sample_count = len(samples.targets)
        if sample_count * math.prod(recipe.shape) < _MAX_IN_MEMORY_VALUES:
            decoded_samples = samples.read_batch(np.arange(sample_count))
            samples.read_batch = decoded_samples.__getitem__
        return samples


def compute_contact_end(encounter_number: int, contact_seconds: float) -> float:
    """Return the simulated time at which an encounter ends. The first has the number 1."""
    return float(encounter_number * (GAP_SECONDS + contact_seconds))


def write_contact_trace(path: Path, contact_seconds: float) -> None:
    # An empty first contact starts the clock, so that the learner is alone at first.
    lines = ["start,end,a,b", "0,0,1,2"]
    for number in range(1, NEIGHBOUR_COUNT + 1):
        end_seconds = compute_contact_end(number, contact_seconds)
        lines.append(f"{end_seconds - contact_seconds},{end_seconds},learner,{number + 1}")
    path.write_text("\n".join(lines) + "\n")


def build_scenario(
    arguments: argparse.Namespace, seed: int, mislabelled_fraction: float, root: Path
) -> Scenario:
    """Return the scenario, whose partitions depend only on the data set and `seed`."""
    dataset = DATASETS[arguments.set]
    data_directory = arguments.data.absolute()
    test_path = data_directory / f"{arguments.set}_test.npz"
    goal = np.load(test_path)["classes"][:5].tolist()
    mislabelled_count = round(mislabelled_fraction * NEIGHBOUR_COUNT)
    mislabelled_mask = np.random.default_rng(seed).permutation(NEIGHBOUR_COUNT) < mislabelled_count
    neighbours = [
        {"random_labels": 2, "learns": False, "mislabelled": is_mislabelled}
        for is_mislabelled in mislabelled_mask.tolist()
    ]
    write_contact_trace(root / "trace.csv", arguments.contact)
    model = get_default_model_source("image") if arguments.pretrained else dataset.builtin_model
    # The strategy `none` runs no simulation, but the pooled model needs valid settings.
    strategy = "auto" if arguments.strategy == "none" else arguments.strategy
    values = {
        "data": str(data_directory / f"{arguments.set}_train.npz"),
        "test": str(test_path),
        "model": model,
        "samples": dataset.samples_per_label,
        "epochs": 0,
        "seed": seed,
        "settings": {"learning.strategy": strategy, **parse_assignments(arguments.setting)},
        "sim": {"contacts": "trace", "trace": "trace.csv", "mbps": arguments.mbps},
        "nodes": [{"name": "learner", "labels": goal[:2], "goal": goal}, *neighbours],
    }
    return Scenario.from_dict(values, root, "the benchmark")


def append_mirror_images(npz_path: Path) -> None:
    images, targets, classes = np.load(npz_path).values()
    images = np.concatenate([images, images[:, :, ::-1]])
    np.savez(npz_path, x=images, y=np.tile(targets, 2), classes=classes)


def measure_pooled_accuracy(arguments: argparse.Namespace, seed: int) -> float:
    """Train on every node's samples of the goal, correctly labelled. The result is cached."""
    with harness.create_temporary_directory() as root:
        scenario = build_scenario(arguments, seed, 0, root)
        partitioned_scenario = PartitionedScenario(scenario, root)
        learner = partitioned_scenario.nodes[0]
        goal = partitioned_scenario.get_goal(learner)
        partitions = [
            {label: rows for label, rows in node.partition.items() if label in goal}
            for node in partitioned_scenario.nodes
        ]
        epoch_count = arguments.epochs or (10 if arguments.pretrained else 60)
        backend = SimulationBackend(root, CACHE_DIRECTORY, scenario.test, seed)
        with closing(scanned(learner.settings.data, root / "learner.index")) as catalog:
            model = backend.get_initial_model(learner.settings.model, catalog.inventory().schema_)

        row_arrays = [rows for partition in partitions for rows in partition.values()]
        pooled_rows = sorted(np.concatenate(row_arrays).tolist())
        cache_key = repr((arguments.set, model.trunk.digest, seed, epoch_count, pooled_rows))
        cache_path = CACHE_DIRECTORY / f"{compute_digest(cache_key.encode())}.json"
        if cache_path.exists():
            return float(json.loads(cache_path.read_text()))

        pooled_path = partitioned_scenario.partitioner.write_partitions(partitions, root / "pooled")
        if arguments.pretrained:  # the inputs of a frozen trunk are not augmented in training
            append_mirror_images(pooled_path)
        data_options = DataOptions(path=pooled_path, cache_mb=0)
        with closing(_PooledCatalog(data_options, root / "index")) as catalog:
            list(catalog.scan_files())
            blocks = LearningOptions().get_trained_blocks(model.trunk.architecture)
            schedule = standalone.Schedule(blocks, epoch_count, seed=seed)
            model = standalone.train(backend.engine, model, catalog, schedule).model
        scanned(DataOptions(path=scenario.test), root / "test.index").close()
        accuracy = compute_accuracy(backend.count_correct_predictions(model, goal))
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    cache_path.write_text(json.dumps(accuracy))
    return accuracy


def simulate_encounters(arguments: argparse.Namespace, seed: int) -> EncounterSequenceResult:
    with harness.create_temporary_directory() as root:
        scenario = build_scenario(arguments, seed, arguments.mislabelled, root)
        simulation = Simulation(scenario, root, lambda _: None, 1, CACHE_DIRECTORY)
        result, (outcome,) = simulation.run()
    if arguments.history:
        for node in simulation.partitioned_scenario.nodes:
            suffix = " (mislabelled)" if node.scenario_node.mislabelled else ""
            print(f"{node.settings.name} holds {', '.join(node.partition)}{suffix}")
        for event in outcome.history:
            seconds, *fields = event.values()
            print(f"{seconds:7.1f} s {outcome.get_accuracy(seconds):6.1%}", *fields)
    served_accuracies = np.array([accuracy for _, accuracy in outcome.accuracy_curve])
    accuracy_drops = np.maximum.accumulate(served_accuracies) - served_accuracies
    return EncounterSequenceResult(
        # A promotion may follow the end of its encounter, so each is read after the gap.
        accuracies=[
            outcome.get_accuracy(compute_contact_end(number, arguments.contact) + GAP_SECONDS)
            for number in range(NEIGHBOUR_COUNT + 1)
        ],
        final_accuracy=outcome.get_accuracy(),
        max_accuracy_drop=max(accuracy_drops, default=0.0),
        traffic_bytes=result["nodes"][0]["bytes"],
    )


def parse_arguments() -> argparse.Namespace:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("--set", choices=DATASETS, default="cifar10")
    parser.add_argument(
        "--strategy",
        default="auto",
        help="a learning strategy, or `none` for the pooled model only",
    )
    parser.add_argument("--pretrained", action="store_true", help="use the default image trunk")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument(
        "--mislabelled", type=float, default=0, help="the fraction of neighbours with wrong labels"
    )
    parser.add_argument("--contact", type=float, default=30, help="seconds per contact")
    parser.add_argument("--mbps", type=float, default=20)
    parser.add_argument("--setting", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--epochs", type=int, help="training epochs of the pooled model")
    parser.add_argument("--no-pooled", action="store_true")
    parser.add_argument("--history", action="store_true", help="print the partitions and events")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    final_accuracies, pooled_accuracies = [], []
    for seed in arguments.seeds:
        initial_cpu_seconds = harness.get_own_cpu_seconds()
        figures = []
        if arguments.strategy != "none":
            result = simulate_encounters(arguments, seed)
            final_accuracies.append(result.final_accuracy)
            percentages = (f"{100 * accuracy:.1f}" for accuracy in result.accuracies)
            print(f"seed {seed}: alone, then after each:", *percentages)
            figures.append(
                f"final {result.final_accuracy:.2%}, "
                f"largest drop {100 * result.max_accuracy_drop:.1f} points, "
                f"{result.traffic_bytes / 1e6:.0f} MB"
            )
        if not arguments.no_pooled:
            pooled_accuracies.append(measure_pooled_accuracy(arguments, seed))
            figures.append(f"pooled {pooled_accuracies[-1]:.2%}")
        figures.append(f"{harness.get_own_cpu_seconds() - initial_cpu_seconds:.0f} CPU s")
        print(f"seed {seed}:", "; ".join(figures), flush=True)

    means = []
    if final_accuracies:
        means.append(f"{arguments.strategy} {fmean(final_accuracies):.2%}")
    if pooled_accuracies:
        means.append(f"pooled {fmean(pooled_accuracies):.2%}")
    if final_accuracies and pooled_accuracies:
        means.append(f"ratio {fmean(final_accuracies) / fmean(pooled_accuracies):.1%}")
    print("mean:", ", ".join(means))


if __name__ == "__main__":
    main()
