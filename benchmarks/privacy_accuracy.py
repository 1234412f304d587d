"""What the protection of summaries in `private` mode costs in accuracy.

    python -m benchmarks.privacy_accuracy DATA [--only NAME...]

A neighbour's request handler summarises the same samples with and without protection, on the
default trunk. The learner has no data of its own, which is the worst case. For anomaly detection,
each label in turn is the only normal one. `mvtec` has the grid that a single label of images gets.
"""

import io
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import harness
from benchmarks.privacy_data import LOADERS, write_samples
from benchmarks.sensors import Scenario
from opl.protocol import messages
from opl.trainers.core.model import LIMIT_ANOMALY, Array, Model, Trunk
from opl.trainers.core.result_cache import RequestCaches
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.core.summary import Summary, solve_head
from opl.trainers.data.catalog import Catalog
from opl.trainers.engines.interface import FeatureExtractor
from opl.trainers.engines.ort import OrtEngine
from opl.trainers.features import FeatureSource
from opl.trainers.models.options import ModelSettings
from opl.trainers.models.source import create_initial_model
from opl.trainers.private_handler import PrivateRequestHandler
from opl.trainers.request_handler import RequestHandler, SampleScope

_TRIAL_COUNTS = {20: 6, 300: 2}  # by the samples of each label
_TEST_SAMPLES_PER_LABEL = 150
_NORMAL_LABEL_COUNT = 2
_MVTEC_CATEGORIES = ("carpet", "transistor")


class MemoisingEngine(OrtEngine):
    """Runs one trunk, and each image or sound only once in all trials."""

    def __init__(self, trunk: Trunk) -> None:
        super().__init__(1)
        self._trunk = trunk
        self._extractor = super().create_extractor(trunk)
        self._features: dict[int, Array] = {}
        self._is_slow = trunk.architecture.recipe.kind in ("image", "audio")

    def create_extractor(self, trunk: Trunk) -> FeatureExtractor:
        if trunk is not self._trunk:  # the part that examines a camera's background
            return super().create_extractor(trunk)
        return self._extract_features if self._is_slow else self._extractor

    def _extract_features(self, batch: Array) -> Array:
        keys = [hash(sample.tobytes()) for sample in batch]
        if rows := [row for row, key in enumerate(keys) if key not in self._features]:
            self._features |= zip(np.array(keys)[rows], self._extractor(batch[rows]), strict=True)
        return np.stack([self._features[key] for key in keys])


def request_reply(handler: RequestHandler, request: messages.ComputeRequest) -> tuple[Any, bytes]:
    return run_to_completion(handler.handle_request(request, b"", 0))


class Comparison:
    """The default trunk for `scenario`, and the features of its test samples."""

    def __init__(self, scenario: Scenario, directory: Path, is_grid: bool) -> None:
        self._scenario, self._directory, self._is_grid = scenario, directory, is_grid
        samples, targets = scenario.test
        rows = np.concatenate(
            [np.flatnonzero(targets == y)[:_TEST_SAMPLES_PER_LABEL] for y in np.unique(targets)]
        )
        path = write_samples(directory / "test.npz", samples[rows], targets[rows])
        with harness.open_catalog(path) as catalog:
            schema = catalog.inventory().schema_
            self._model = create_initial_model(ModelSettings(), schema, 0, is_single_label=is_grid)
            self._engine = MemoisingEngine(trunk := self._model.trunk)
            test = catalog.select_samples(
                trunk.architecture.recipe, trunk.tokenizer, part="all", shared=False
            )
            source, rows = FeatureSource(self._engine, trunk), np.arange(len(test.keys))
            self._features = run_to_completion(source.get_features(test, rows, 0))
            self._labels = np.array(test.labels)[test.targets]

    def run_trial(self, sample_count: int, trial: int) -> Array:
        """Return the figures of `_measure_summaries`: without protection, and then with it."""
        samples, targets = self._scenario.train
        rng = np.random.default_rng(trial)
        pools = (np.flatnonzero(targets == y)[: 2 * sample_count + 100] for y in np.unique(targets))
        if samples.dtype == np.uint8:  # bounds the images whose features are computed
            pools = (pool[: max(sample_count, 120)] for pool in pools)
        rows = np.concatenate([np.sort(rng.permutation(pool)[:sample_count]) for pool in pools])
        path = write_samples(self._directory / "train.npz", samples[rows], targets[rows])
        with harness.open_catalog(path) as catalog:
            return np.array(
                [self._measure_summaries(catalog, secret) for secret in (None, bytes([trial]))]
            )

    def _create_handler(self, catalog: Catalog, model: Model, secret: bytes | None) -> Any:
        arguments = (
            self._engine,
            model,
            SampleScope(catalog, model.trunk, True, ""),
            RequestCaches(),
        )
        if secret is None:
            return RequestHandler(*arguments, np.random.default_rng(0))
        return PrivateRequestHandler(*arguments, secret)

    def _measure_summaries(self, catalog: Catalog, secret: bytes | None) -> list[float]:
        """Return the accuracy, the neighbour's report of it, the AUROC and the two alarm rates."""
        handler = self._create_handler(catalog, self._model, secret)
        trunk, labels = self._model.trunk, tuple(catalog.inventory().shared)

        def fetch_summary(labels: tuple[str, ...]) -> Summary:
            reply, content = request_reply(handler, messages.SummaryRequest(labels=labels))
            return Summary.from_bytes(reply.counts, content, trunk.architecture.width)

        accuracy = reported_accuracy = np.nan
        if not self._is_grid:
            head = solve_head(fetch_summary(labels), labels)
            predictions = np.array(labels)[head.compute_logits(self._features).argmax(axis=1)]
            accuracy = np.mean(predictions == self._labels)
            evaluator = self._create_handler(catalog, Model(trunk, head), secret)
            if metrics := request_reply(evaluator, messages.EvaluationRequest())[0].labels.values():
                reported_accuracy = np.mean([item.correct / item.count for item in metrics])
        detections = []
        for label in labels[:_NORMAL_LABEL_COUNT]:
            summary = fetch_summary((label,))
            bounds = summary.attach_bounds(solve_head(summary, (label,))).bounds
            scores = bounds.compute_anomalies(self._features, np.zeros(len(self._labels), int))
            faulty, normal = scores[self._labels != label], scores[self._labels == label]
            auroc = (np.sign(np.subtract.outer(faulty, normal)).mean() + 1) / 2
            detections.append([auroc, *(np.mean(x > LIMIT_ANOMALY) for x in (faulty, normal))])
        return [accuracy, reported_accuracy, *np.mean(detections, axis=0)]


def iter_mvtec_scenarios(data_directory: Path) -> Iterator[Scenario]:
    for category in _MVTEC_CATEGORIES:
        images, targets, splits = [], [], []
        with tarfile.open(data_directory / "mvtec.tar") as archive:
            for member in archive:
                parts = Path(member.name).parts
                if category in parts and (file := archive.extractfile(member)):
                    images.append(np.asarray(Image.open(io.BytesIO(file.read())).convert("RGB")))
                    targets.append(int(parts[-2] != "good"))
                    splits.append(parts[-3])
        arrays, is_test = {"x": np.array(images), "y": np.array(targets)}, np.equal(splits, "test")
        yield Scenario.from_masks(category, arrays, ~is_test, is_test)


def print_comparison(name: str, scenario: Scenario, is_grid: bool = False) -> None:
    with harness.create_temporary_directory() as directory:
        comparison = Comparison(scenario, directory, is_grid)
        for sample_count, trial_count in _TRIAL_COUNTS.items():
            trials = [comparison.run_trial(sample_count, trial) for trial in range(trial_count)]
            exact, private = 100 * np.mean(trials, axis=0)
            count = min(sample_count, np.bincount(scenario.train[1]).min())
            cells = (f"{a:5.1f} {b - a:+5.1f}" for a, b in zip(exact, private, strict=True))
            print(f"{name:12} {count:4}", *cells, sep=" | ", flush=True)


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    names = (*LOADERS, "mvtec")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    print("Each cell has the percentage without protection, and the change with it.")
    print("data, samples | accuracy | reported accuracy | AUROC | detected | false alarms")
    for name in arguments.only:
        if name == "mvtec":
            for scenario in iter_mvtec_scenarios(arguments.data):
                print_comparison(scenario.name, scenario, is_grid=True)
        else:
            print_comparison(name, LOADERS[name](arguments.data))


if __name__ == "__main__":
    main()
