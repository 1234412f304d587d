"""Computes the test accuracy of the models that a run saved."""

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from benchmarks.comparison.frameworks import ServedModelSnapshot
from opl.trainers.engines.load import load_engine
from opl.trainers.inference import Classifier

_IMAGES_PER_CHECK = 250  # between two checks of whether a model can still reach its target
_BATCHES_PER_CHECK = 10
_EARLY_STOP_STANDARD_ERRORS = 3.0  # below the target
_TIME_RESOLUTION = 0.02  # as a fraction of the time since the launch


class AccuracyScorer:
    """Scores models on the test images of `goal`, and classifies no image twice with one model."""

    def __init__(self, test_path: Path, goal: Sequence[str]) -> None:
        with np.load(test_path) as arrays:
            labels = arrays["classes"][arrays["y"]]
            rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(labels, goal)))
            self._images = arrays["x"][rows]
            self._labels = labels[rows]
        engine = load_engine("ort", 1)
        self._get_classifier = lru_cache(1)(
            lambda snapshot: Classifier(engine, snapshot.load_model())
        )
        self._correctness_by_model: dict[str, list[bool]] = {}

    def measure_accuracy(self, snapshot: ServedModelSnapshot, target: float = 0.0) -> float:
        """Return the accuracy on all images, or on fewer if those put it far below `target`."""
        correctness = self._correctness_by_model.setdefault(snapshot.model_id, [])
        image_count = len(self._images)
        while (scored_count := len(correctness)) < image_count:
            if scored_count:
                unscored_fraction = 1 - scored_count / image_count
                standard_error = math.sqrt(target * (1 - target) * unscored_fraction / scored_count)
                if np.mean(correctness) < target - _EARLY_STOP_STANDARD_ERRORS * standard_error:
                    break
            rows = np.arange(scored_count, min(scored_count + _IMAGES_PER_CHECK, image_count))
            classifier = self._get_classifier(snapshot)
            for batch_rows in np.array_split(rows, _BATCHES_PER_CHECK):
                predictions = classifier.classify_batch(self._images[batch_rows])
                predicted_labels = [prediction["label"] for prediction in predictions]
                correctness.extend(self._labels[batch_rows] == predicted_labels)
        return float(np.mean(correctness))

    def find_time_to_accuracy(
        self, target: float, snapshots: Sequence[ServedModelSnapshot]
    ) -> float | None:
        """Return the time of the first snapshot that reaches `target`, or None.

        Snapshots within `_TIME_RESOLUTION` of each other form a group, which is skipped if its last
        snapshot misses the target.
        """

        def reaches_target(snapshot: ServedModelSnapshot) -> bool:
            return self.measure_accuracy(snapshot, target) >= target

        groups: list[list[ServedModelSnapshot]] = []
        for snapshot in snapshots:
            if not groups or snapshot.seconds > groups[-1][0].seconds * (1 + _TIME_RESOLUTION):
                groups.append([])
            groups[-1].append(snapshot)
        for group in groups:
            if reaches_target(group[-1]):
                return next(filter(reaches_target, group)).seconds
        return None
