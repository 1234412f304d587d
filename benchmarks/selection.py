"""Client selection against random selection and full participation, in virtual time.

    python -m benchmarks.selection FASHION_MNIST [--seeds N] [--rounds N]

Twenty simulated boards whose speeds span 10× train under one edge. One rare label is held only by
the slowest board. Reports the time to the target accuracy, and the final accuracy overall and on
the rare label.
"""

import argparse
import asyncio
import gzip
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import harness
from opl.daemon.config.settings import Settings
from opl.daemon.scanning import scanned
from opl.lab.partitioning import DatasetPartitioner
from opl.lab.sim.backend import SimulatedNode, SimulationBackend
from opl.lab.sim.learner import SimulatedLearner
from opl.lab.sim.link import SimulatedBoard
from opl.lab.sim.virtual_time import run_in_virtual_time
from opl.protocol import messages
from opl.trainers.core.model import Model
from opl.trainers.core.result_cache import RequestCaches
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import DataOptions, Inventory
from opl.trainers.data.samples import Samples
from opl.trainers.engines.ort import OrtEngine
from opl.trainers.federation.edge_rounds import CloudRound
from opl.trainers.federation.selection import ClientAssignment, ClientSelector, RoundPlan
from opl.trainers.federation.selection_options import SelectionOptions
from opl.trainers.models.options import ModelSettings
from opl.trainers.request_handler import RequestHandler, SampleScope

_LABELS = (
    *("t-shirt", "trouser", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
)
_RARE_LABELS = ("bag", "trouser", "sneaker", "dress", "ankle boot")  # indexed by the seed
_TRAIN_SAMPLE_COUNT = 20_000
_TEST_SAMPLE_COUNT = 5000

_BOARD_COUNT = 20
_SAMPLES_PER_BOARD = 300
_RARE_SAMPLE_COUNT = 200  # of the slowest board's samples
_FORWARD_PASSES_PER_EPOCH = 3 * 270  # three for each sample that is not held out
_SLOWEST_EPOCH_SECONDS = 4.0  # about the time of `cnn` on a Raspberry Pi 3
_EDGE_GFLOPS = 1.0
_LINK_MBPS = 200
_LATENCY_SECONDS = 0.005
# The memory budget is large enough to exclude no board.
_MEMBERSHIP = messages.EdgeGroupMembership(edge="a" * 24, memory=1 << 30)
_FINAL_ROUND_COUNT = 15  # a final accuracy is the mean over this many last rounds


def write_fashion_mnist(
    source_directory: Path, output_directory: Path, *, should_use_validation_set: bool
) -> tuple[Path, Path]:
    """Write the images as rows of 14×14 pixels for `mlp`, and return the train and test paths.

    The validation set consists of training images that no board receives.
    """

    def read_idx_file(filename: str, header_bytes: int) -> np.ndarray:
        content = gzip.decompress((source_directory / filename).read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    def write_split(filename: str, split: str, rows: slice) -> Path:
        pixels = read_idx_file(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 14, 2, 14, 2)[rows]
        inputs = pixels.mean(axis=(2, 4), dtype=np.float32).reshape(len(pixels), -1)
        targets = read_idx_file(f"{split}-labels-idx1-ubyte.gz", 8)[rows]
        np.savez(output_directory / filename, x=inputs, y=targets, classes=_LABELS)
        return output_directory / filename

    train_path = write_split("train.npz", "train", slice(_TRAIN_SAMPLE_COUNT))
    if should_use_validation_set:
        rows = slice(_TRAIN_SAMPLE_COUNT, _TRAIN_SAMPLE_COUNT + _TEST_SAMPLE_COUNT)
        return train_path, write_split("test.npz", "train", rows)
    return train_path, write_split("test.npz", "t10k", slice(_TEST_SAMPLE_COUNT))


class PreloadedCatalog:
    """Samples decoded once, which act as both a `Catalog` and the `Samples` that it selects.

    Decoding them in every round would dominate the run time.
    """

    def __init__(self, samples: Samples) -> None:
        self.labels = samples.labels
        self.targets = samples.targets
        self.keys = samples.keys
        self.inputs = samples.read_batch(np.arange(len(samples.targets)))

    def select_samples(self, *_: object, **__: object) -> "PreloadedCatalog":
        return self

    def read_batch(self, rows: np.ndarray) -> np.ndarray:
        return self.inputs[rows]


class PreloadedBackend(SimulationBackend):
    """A backend whose nodes read their samples from `preloaded_catalogs`, by node number."""

    def __init__(self, root: Path, test_path: Path, seed: int) -> None:
        super().__init__(root, root / "features", test_path, seed)
        self.preloaded_catalogs: dict[int, PreloadedCatalog] = {}

    def create_request_handler(
        self, node: SimulatedNode, model: Model, shared: bool, rng: np.random.Generator
    ) -> RequestHandler:
        scope = SampleScope(self.preloaded_catalogs[node.index], model.trunk, shared, "")
        return RequestHandler(self.engine, model, scope, RequestCaches(), rng)


class RandomClientSelector(ClientSelector):
    """Selects `client_count` clients uniformly at random in each round."""

    def __init__(self, client_count: int, seed: int) -> None:
        super().__init__(SelectionOptions(selection="all"))
        self._client_count = client_count
        self._rng = np.random.default_rng(seed)

    def plan_round(self, clients: Sequence, *_: object) -> RoundPlan:
        indices = self._rng.choice(len(clients), self._client_count, replace=False)
        return RoundPlan([ClientAssignment(clients[index]) for index in indices])


class SelectionScore(NamedTuple):
    """The reported figures of one run. The accuracies are fractions."""

    mean_client_count: float
    seconds_to_target: float
    final_accuracy: float
    final_rare_accuracy: float


@dataclass
class SelectionRun:
    """The measurements of one run, with one element for each round."""

    end_times: list[float] = field(default_factory=list)
    accuracies: list[float] = field(default_factory=list)
    rare_accuracies: list[float] = field(default_factory=list)
    client_counts: list[int] = field(default_factory=list)

    def compute_score(self, target_accuracy: float) -> SelectionScore:
        times_at_target = (
            end_time
            for end_time, accuracy in zip(self.end_times, self.accuracies, strict=True)
            if accuracy >= target_accuracy
        )
        return SelectionScore(
            mean_client_count=np.mean(self.client_counts),
            seconds_to_target=next(times_at_target, math.inf),
            final_accuracy=np.mean(self.accuracies[-_FINAL_ROUND_COUNT:]),
            final_rare_accuracy=np.mean(self.rare_accuracies[-_FINAL_ROUND_COUNT:]),
        )


class SimulatedEdgeGroup:
    """An edge without data (node 0), and its boards from the slowest to the fastest."""

    def __init__(
        self, root: Path, train_path: Path, test_path: Path, seed: int, labels_per_board: int
    ) -> None:
        self.seed = seed
        self._root = root
        self._rare_label = _RARE_LABELS[seed % len(_RARE_LABELS)]
        scanned(DataOptions(path=test_path), root / "test.index").close()
        self._backend = PreloadedBackend(root, test_path, seed)
        schema = self._backend.test_catalog.inventory().schema_
        model = self._backend.get_initial_model(ModelSettings(source="mlp"), schema)
        self._model = Model(model.trunk, model.head.with_labels(tuple(sorted(_LABELS))))
        self._test_samples = self._preload_catalog(self._backend.test_catalog, "all")

        self._nodes = [self._create_node(0, Settings(), Inventory(), _EDGE_GFLOPS)]
        epoch_flops = _FORWARD_PASSES_PER_EPOCH * self._backend.get_forward_flops(model.trunk)
        min_gflops = epoch_flops / _SLOWEST_EPOCH_SECONDS / 1e9
        board_gflops = np.geomspace(min_gflops, 10 * min_gflops, _BOARD_COUNT)
        data_paths = self._write_partitions(train_path, labels_per_board)
        for number, (path, gflops) in enumerate(zip(data_paths, board_gflops, strict=True), 1):
            with closing(scanned(DataOptions(path=path), root / f"index{number}")) as catalog:
                self._backend.preloaded_catalogs[number] = self._preload_catalog(catalog, "train")
                settings = Settings(name=f"board{number}")
                self._nodes.append(self._create_node(number, settings, catalog.inventory(), gflops))

    async def run_rounds(self, selector: ClientSelector, round_count: int) -> SelectionRun:
        """Train from the initial model, and evaluate after each edge round."""
        boards = {node.index: SimulatedBoard(node) for node in self._nodes}
        edge = SimulatedLearner(
            self._backend,
            boards[0],
            boards,
            self._model,
            _LATENCY_SECONDS,
            self.seed,
            lambda _: None,
        )
        for number in range(1, _BOARD_COUNT + 1):
            edge.begin_contact(number, math.inf)
        members = [(holder, _MEMBERSHIP) for holder in edge.get_holders()]
        blocks = self._model.trunk.architecture.block_names
        request = messages.TrainRequest(
            blocks=blocks, batch=16, optimiser="sgd", rate=0.01, epochs=1
        )
        is_rare = self._test_samples.targets == self._test_samples.labels.index(self._rare_label)

        run = SelectionRun()
        async with CloudRound(self._model, lambda: members, edge.open_session) as cloud_round:
            for _ in range(round_count):
                result = await cloud_round.run_edge_round(request, selector)
                is_correct = self._compute_correct_mask(cloud_round.model)
                run.end_times.append(asyncio.get_running_loop().time())
                run.accuracies.append(is_correct.mean())
                run.rare_accuracies.append(is_correct[is_rare].mean())
                run.client_counts.append(len(result.plan.assignments))
        return run

    def _write_partitions(self, train_path: Path, labels_per_board: int) -> list[Path]:
        """Write each board's data, and return the paths. Only board 1 has the rare label."""
        partitioner = DatasetPartitioner(train_path, self.seed)
        rng = np.random.default_rng(self.seed)
        common_labels = [label for label in _LABELS if label != self._rare_label]
        common_labels = rng.permutation(common_labels).tolist()
        paths = []
        for number in range(1, _BOARD_COUNT + 1):
            labels = rng.choice(common_labels, labels_per_board, replace=False).tolist()
            # Board 1 discards this allocation, which still determines the later boards' samples.
            partition = partitioner.allocate_partition(labels, _SAMPLES_PER_BOARD // len(labels))
            if number == 1:
                samples_per_label = (_SAMPLES_PER_BOARD - _RARE_SAMPLE_COUNT) // (len(labels) - 1)
                partition = partitioner.allocate_partition(labels[1:], samples_per_label)
                partition |= partitioner.allocate_partition([self._rare_label], _RARE_SAMPLE_COUNT)
            paths.append(partitioner.write_partitions([partition], self._root / f"data{number}"))
        return paths

    def _create_node(
        self, number: int, settings: Settings, inventory: Inventory, gflops: float
    ) -> SimulatedNode:
        index_path = self._root / f"index{number}"
        return SimulatedNode(number, settings, (), inventory, index_path, gflops, _LINK_MBPS)

    def _preload_catalog(self, catalog: Catalog, part: str) -> PreloadedCatalog:
        recipe = self._model.trunk.architecture.recipe
        labels = self._model.head.labels
        return PreloadedCatalog(
            catalog.select_samples(recipe, b"", part=part, shared=False, labels=labels)
        )

    def _compute_correct_mask(self, model: Model) -> np.ndarray:
        # Bypass the simulator's feature cache, because each trunk is evaluated only once.
        extract_features = OrtEngine.create_extractor(self._backend.engine, model.trunk)
        logits = model.head.compute_logits(extract_features(self._test_samples.inputs))
        predicted_labels = np.array(model.head.labels)[logits.argmax(axis=1)]
        return predicted_labels == np.array(self._test_samples.labels)[self._test_samples.targets]


def compare_selectors(group: SimulatedEdgeGroup, round_count: int) -> dict[str, SelectionRun]:
    """Run each selector. Random selection takes as many clients as FedCS does on average."""

    def run_selector(selector: ClientSelector) -> SelectionRun:
        return run_in_virtual_time(group.run_rounds(selector, round_count))

    fedcs_run = run_selector(ClientSelector(SelectionOptions()))
    client_count = round(np.mean(fedcs_run.client_counts))
    return {
        "fedcs": fedcs_run,
        "fedmccs": run_selector(ClientSelector(SelectionOptions(selection="fedmccs"))),
        "random": run_selector(RandomClientSelector(client_count, group.seed)),
        "all": run_selector(ClientSelector(SelectionOptions(selection="all"))),
    }


def format_score(name: str, score: SelectionScore) -> str:
    return (
        f"{name:8} {score.mean_client_count:4.1f} boards "
        f"{score.seconds_to_target:6.1f} s to target, final accuracy {score.final_accuracy:.1%}, "
        f"rare label {score.final_rare_accuracy:.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion", type=Path, help="directory with Fashion-MNIST's four files")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--labels", type=int, default=4, help="number of labels on each board")
    parser.add_argument("--target", type=float, default=0.75, help="target accuracy")
    parser.add_argument(
        "--validation", action="store_true", help="evaluate on a validation set, not the test set"
    )
    arguments = parser.parse_args()
    scores_by_selector: dict[str, list[SelectionScore]] = defaultdict(list)
    with harness.create_temporary_directory() as directory:
        train_path, test_path = write_fashion_mnist(
            arguments.fashion, directory, should_use_validation_set=arguments.validation
        )
        for seed in range(arguments.seeds):
            root = directory / str(seed)
            root.mkdir()
            group = SimulatedEdgeGroup(root, train_path, test_path, seed, arguments.labels)
            for name, run in compare_selectors(group, arguments.rounds).items():
                score = run.compute_score(arguments.target)
                scores_by_selector[name].append(score)
                print(f"seed {seed}", format_score(name, score), flush=True)
    for name, scores in scores_by_selector.items():
        print("mean  ", format_score(name, SelectionScore(*np.mean(scores, axis=0))))


if __name__ == "__main__":
    main()
