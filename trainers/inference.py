"""Inference: batched feature extraction, and classification with out-of-distribution detection."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from typing_extensions import NotRequired, TypedDict

from opl.protocol.errors import InvalidInputError, NoModelError
from opl.protocol.schema import Box
from opl.trainers.camera.samples import OBSERVED_FRAME_COUNT, CameraSource, create_live_camera
from opl.trainers.core import false_alarms
from opl.trainers.core.model import MAX_ANOMALY, Array, Model, Recipe
from opl.trainers.data.frames import Frame
from opl.trainers.data.inputs import PredictionInput, decode_frame, decode_input
from opl.trainers.engines.interface import Engine, FeatureExtractor


def iter_feature_batches(
    extractor: FeatureExtractor, recipe: Recipe, read_batch: Callable[[Array], Array], rows: Array
) -> Iterator[Array]:
    """Yield the features of `rows` one batch at a time, so that the caller can pause in between."""
    batch_size = recipe.inference_batch_size
    for start in range(0, len(rows), batch_size):
        features = extractor(read_batch(rows[start : start + batch_size]))
        if not np.isfinite(features).all():
            invalid_count = np.count_nonzero(~np.isfinite(features))
            raise InvalidInputError(
                f"the model's features are not finite: {invalid_count} of {features.size} values "
                "in one batch are NaN or infinite"
            )
        yield features


class ClassificationResult(TypedDict):
    """The prediction for one input."""

    label: str
    score: float  # the probability of `label`
    unknown: bool  # whether the input is out of distribution
    # In standard deviations of the label's samples; higher is less familiar.
    anomaly: NotRequired[float]  # absent if a tree's board with an earlier release classified it
    box: NotRequired[Box | None]  # of an image: the part that was classified, unless it was all


class Classifier:
    """A model that is loaded for inference. Raises `NoModelError` if the model has no labels."""

    def __init__(
        self, engine: Engine, model: Model, camera_source: CameraSource | None = None
    ) -> None:
        if not model.head.labels:
            raise NoModelError
        self.head = model.head
        self.false_alarm_rate: float | None = None  # by default, that of the head's limits
        self.recipe = model.trunk.architecture.recipe
        self.tokenizer = model.trunk.tokenizer
        self.extractor = engine.create_extractor(model.trunk)
        self.camera = create_live_camera(engine, model.trunk, camera_source)

    @property
    def needs_frames(self) -> bool:
        """Whether images must be decoded as `Frame`s, because only a part may be classified."""
        return bool(self.camera and self.camera.needs_frames(len(self.head.labels)))

    def classify_frames(self, frames: Sequence[Frame]) -> list[ClassificationResult]:
        """Classify the part of each frame that the camera selects."""
        assert self.camera
        if len(frames) > 1:
            self.camera.observe_frames(frames)
        return [self.classify_with_features(frame)[0] for frame in frames]

    def classify_with_features(self, sample: Array | Frame) -> tuple[ClassificationResult, Array]:
        """Classify one decoded sample or frame, and also return the features that decided."""
        if not isinstance(sample, Frame):
            features = self.extractor(sample[None])
            return self._classify_features(features)[0], features[0]
        assert self.camera
        outcomes = []
        for crop in self.camera.crop_frame(sample):
            result, features = self.classify_with_features(crop.pixels)
            result["box"] = sample.convert_to_box(crop.box) if crop.box else None
            if not result["unknown"]:
                return result, features
            outcomes.append((result, features))
        return outcomes[0]

    def classify_batch(self, batch: Array) -> list[ClassificationResult]:
        """Classify decoded samples. A sample with a non-finite score is unknown, and scores 0."""
        return self._classify_features(self.extractor(batch))

    def _classify_features(self, features: Array) -> list[ClassificationResult]:
        logits = self.head.compute_logits(features)
        scores = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
        label_indices = logits.argmax(axis=1)
        anomalies = np.zeros(len(features))
        if self.head.bounds:
            anomalies = self.head.bounds.compute_anomalies(features, label_indices)
        threshold = false_alarms.compute_anomaly_threshold(self.head, self.false_alarm_rate)
        default_rate = false_alarms.get_default_false_alarm_rate(self.head)
        results = []
        for label_index, score, anomaly in zip(
            label_indices, scores.tolist(), anomalies.tolist(), strict=True
        ):
            if not math.isfinite(score):
                score, anomaly = 0.0, MAX_ANOMALY
            elif false_alarms.has_fitted_bounds(self.head):
                # An input that is unknown by default scores in proportion to its tail probability.
                score *= min(1.0, false_alarms.compute_tail_probability(anomaly) / default_rate)
            label = self.head.labels[label_index]
            results.append(
                ClassificationResult(
                    label=label, score=score, unknown=anomaly > threshold, anomaly=anomaly
                )
            )
        if self.camera:
            for result in results:
                result["box"] = None
        return results

    def classify_file(
        self, content: bytes, suffix: str, columns: tuple[str, ...]
    ) -> ClassificationResult:
        """Decode and classify the `content` of one sample file, whose format `suffix` gives."""
        if self.camera:
            self.camera.reload_background()
        if self.needs_frames:
            return self.classify_frames([decode_frame(content, suffix, self.recipe)])[0]
        sample = decode_input(content, suffix, self.recipe, self.tokenizer, columns)
        return self.classify_batch(sample[None])[0]

    def classify_inputs(
        self, inputs: Iterable[PredictionInput]
    ) -> Iterator[tuple[PredictionInput, ClassificationResult | None]]:
        """Yield each input, in order, with its result, or with None if it could not be decoded."""
        remaining_inputs = iter(inputs)
        batch_size = self.get_batch_size()
        while batch := list(islice(remaining_inputs, batch_size)):
            samples = [item.sample for item in batch if item.sample is not None]
            frames = [item.frame for item in batch if item.frame]
            if frames:
                results = iter(self.classify_frames(frames))
            else:
                results = iter(self.classify_batch(np.stack(samples)) if samples else ())
            for item in batch:
                yield item, None if item.sample is None and not item.frame else next(results)

    def get_batch_size(self) -> int:
        if self.camera and self.needs_frames and self.camera.lacks_background:
            return OBSERVED_FRAME_COUNT
        return self.recipe.inference_batch_size
