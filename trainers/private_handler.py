"""The neighbour's side of `private` mode: every reply is computed from surrogates of the samples.

Each label is processed alone, so requests for different sets of labels give the same parts.
"""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Literal

import numpy as np

from opl.protocol import messages
from opl.protocol.errors import InvalidInputError, UnavailableError
from opl.protocol.limits import MIN_SHARED_SAMPLES
from opl.trainers.core.familiarity import (
    iter_training_folds,
    measure_distance_moments,
    select_probe_rows,
)
from opl.trainers.core.held_out_summary import (
    estimate_label_metrics,
    pack_held_out_summary,
    project_scatter,
)
from opl.trainers.core.model import MAX_FULL_SCATTER_WIDTH, Array, Model, Recipe
from opl.trainers.core.result_cache import RequestCaches
from opl.trainers.core.resumable import Resumable
from opl.trainers.core.summary import Summary, SummaryAccumulator
from opl.trainers.core.surrogates import (
    SurrogateFeatures,
    add_mean_noise,
    create_generator,
    draw_surrogate_rows,
)
from opl.trainers.data.samples import Samples, group_rows_by_label
from opl.trainers.data.transforms import DecodeTarget, take_columns
from opl.trainers.engines.interface import Engine
from opl.trainers.features import FeatureSource, add_distance_moments, compute_summary
from opl.trainers.request_handler import ReplyWithPayload, RequestHandler, SampleScope

# For each label. A random selection of this size gives the same accuracy as all samples.
_MAX_TRAINING_SAMPLES = 2048
_MAX_HELD_OUT_SAMPLES = 200


def require_forward_request(request: messages.ComputeRequest, payload: bytes) -> None:
    """Raise `InvalidInputError` if `request` trains a model or replaces its weights."""
    if payload or isinstance(request, messages.GradientRequest | messages.TrainRequest):
        raise InvalidInputError('training needs privacy.mode="trusted" on that node, got "private"')


class PrivateRequestHandler(RequestHandler):
    """Answers requests for summaries and evaluations. The caller has verified the trunk."""

    def __init__(
        self, engine: Engine, model: Model, scope: SampleScope, caches: RequestCaches, secret: bytes
    ) -> None:
        """`secret` seeds the surrogates. It must stay the same, and be unknown to peers."""
        super().__init__(engine, model, scope, caches, np.random.default_rng())
        self._secret = secret
        self._architecture = model.trunk.architecture

    def handle_request(
        self, request: messages.ComputeRequest, payload: bytes, memory_bytes: int
    ) -> Resumable[ReplyWithPayload]:
        require_forward_request(request, payload)
        return super().handle_request(request, payload, memory_bytes)

    def _build_cache_key(self, parameters: Hashable) -> Hashable:
        return super()._build_cache_key(("private", parameters))

    def _handle_summary_request(
        self, request: messages.SummaryRequest
    ) -> Resumable[ReplyWithPayload]:
        if not request.held_out:
            request = request.model_copy(update={"varied": False})
            return (yield from super()._handle_summary_request(request))
        counts, content = yield from self._summarise_held_out_samples(request.labels)
        return messages.SummaryReply(counts=counts), content

    def _handle_evaluation_request(
        self, request: messages.EvaluationRequest, payload: bytes
    ) -> Resumable[ReplyWithPayload]:
        head = self.model.head
        counts, content = yield from self._summarise_held_out_samples(head.labels)
        metrics = estimate_label_metrics(head, self._architecture.recipe.kind, counts, content)
        return messages.EvaluationReply(labels=metrics), b""

    def _compute_summary(
        self, samples: Samples, request: messages.SummaryRequest
    ) -> Resumable[Summary]:
        source = self._create_feature_source(self.model.trunk, may_admit=True)
        if self._architecture.width > MAX_FULL_SCATTER_WIDTH:
            summarising = self._compute_wide_summary(source, samples.labels)
            return (yield from add_distance_moments(source, samples, summarising))
        rows_by_label = group_rows_by_label(samples)
        probe_rows = select_probe_rows(rows_by_label, self._architecture.width)
        for rows in probe_rows.values():
            source.retain_features(samples.keys[rows])
        builder = _SurrogateBuilder(self._scope, "train", samples, source, self._secret)
        accumulator = SummaryAccumulator(self._architecture.width)
        for label, rows in rows_by_label.items():
            surrogates = yield from builder.build_surrogates(rows, _MAX_TRAINING_SAMPLES)
            accumulator.add_offsets(label, len(rows), surrogates.mean, surrogates.offsets)
            builder.progress += len(rows) / len(samples.keys)
        summary = accumulator.build_summary()

        # The bounds are fitted to surrogates, and must accept real samples.
        probes = {}
        for label, rows in probe_rows.items():
            probes[label] = yield from source.get_features(samples, rows, progress=1.0)
        folds: list[list[tuple[Array, Array]]] = []
        for fold in iter_training_folds(probe_rows):
            folds.append([])
            for rows in fold:
                surrogates = yield from builder.build_surrogates(rows, len(rows))
                folds[-1].append((surrogates.mean, surrogates.offsets))
        level_index = self._architecture.level_index
        moments = measure_distance_moments(
            probes, summary.counts, summary.width, level_index, folds
        )
        return summary.with_distance_moments(moments, level_index)

    def _compute_wide_summary(
        self, source: FeatureSource, labels: tuple[str, ...]
    ) -> Resumable[Summary]:
        """Such a summary has only variances, and the scatter of all cells, which span no sample."""
        accumulator = SummaryAccumulator(self._architecture.width)
        for label in labels:
            samples = self._scope.select_samples("train", (label,))
            summary = yield from compute_summary(source, samples, repr((label,)))
            deviations = np.sqrt(summary.compute_covariance().clip(0))
            rng = create_generator(self._secret, "features", samples.keys)
            mean = add_mean_noise(summary.means[0], deviations, len(samples.keys), rng)
            accumulator.add_summary(replace(summary, means=mean[None]))
        return accumulator.build_summary()

    def _summarise_held_out_samples(
        self, labels: tuple[str, ...]
    ) -> Resumable[tuple[dict[str, int], bytes]]:
        """Return the counts and the held-out summary of the `labels` with enough samples."""
        samples = self._scope.select_samples("held_out", labels)
        rows_by_label = {
            label: _select_rows(samples, rows, _MAX_HELD_OUT_SAMPLES)
            for label, rows in group_rows_by_label(samples).items()
            if len(rows) >= MIN_SHARED_SAMPLES
        }
        if not rows_by_label or self._architecture.width > MAX_FULL_SCATTER_WIDTH:
            return {}, b""
        source = self._create_feature_source(self.model.trunk)
        builder = _SurrogateBuilder(self._scope, "held_out", samples, source, self._secret)
        means, axes = [], []
        for rows in rows_by_label.values():
            surrogates = yield from builder.build_surrogates(rows, len(rows))
            rng = create_generator(self._secret, "projection", samples.keys[rows])
            means.append(surrogates.mean)
            axes.append(project_scatter(surrogates, rng))
        counts = {label: len(rows) for label, rows in rows_by_label.items()}
        return counts, pack_held_out_summary(means, axes)


def _select_rows(samples: Samples, rows: Array, max_count: int) -> Array:
    """Return up to `max_count` of `rows` in the order of their keys, which are hashes."""
    selected_rows: Array = rows[np.argsort(samples.keys[rows])[:max_count]]
    return selected_rows


class _SurrogateBuilder:
    """Computes the surrogate features of rows of `samples`, which are in the split `part`."""

    def __init__(
        self,
        scope: SampleScope,
        part: Literal["train", "held_out"],
        samples: Samples,
        source: FeatureSource,
        secret: bytes,
    ) -> None:
        self.progress = 0.0
        self._samples = samples
        self._source = source
        self._secret = secret
        self._recipe = recipe = scope.trunk.architecture.recipe
        if recipe.kind in ("rows", "series"):
            # The draws are made in the node's own columns, so no recipe of a peer changes them.
            schema = scope.catalog.inventory().schema_
            assert schema
            own_recipe = Recipe(
                kind=schema.kind,
                shape=schema.shape,
                columns=schema.columns,
                mean=schema.centre or (0.0,),
                rate_hz=schema.rate_hz,
            )
            self._own_samples = scope.catalog.select_samples(
                own_recipe, b"", part=part, shared=scope.shared, labels=samples.labels
            )
            if not np.array_equal(self._own_samples.keys, samples.keys):
                raise UnavailableError("the shared samples changed during the request")
            target = DecodeTarget(recipe, default_columns=schema.columns)
            self._column_indices = target.get_column_indices(schema.columns, schema.shape[-1])

    def build_surrogates(self, rows: Array, max_count: int) -> Resumable[SurrogateFeatures]:
        """Return surrogates for `rows` of one label, computed from at most `max_count` of them."""
        selected_rows = _select_rows(self._samples, rows, max_count)
        if self._recipe.kind in ("rows", "series"):
            features = yield from self._compute_drawn_features(selected_rows)
        else:
            features = yield from self._source.get_features(
                self._samples, selected_rows, self.progress
            )
            features = features[None]
        rng = create_generator(self._secret, "features", self._samples.keys[selected_rows])
        surrogates = SurrogateFeatures.from_features(features, self._recipe.kind, rng)
        offsets = surrogates.offsets * np.float32(math.sqrt(len(rows) / len(selected_rows)))
        return SurrogateFeatures(len(rows), surrogates.mean, offsets)

    def _compute_drawn_features(self, rows: Array) -> Resumable[Array]:
        """Return (draws, samples, width), with each row or each column mean of a series drawn."""
        is_series = self._recipe.kind == "series"
        batch_count = math.ceil(len(rows) / self._recipe.inference_batch_size)
        batches = np.array_split(np.arange(len(rows)), batch_count)
        levels = []
        for indices in batches:
            values = self._own_samples.read_batch(rows[indices])
            levels.append(values.mean(axis=1, dtype=float) if is_series else values)
            yield self.progress
        draws = draw_surrogate_rows(np.concatenate(levels), self._samples.keys[rows], self._secret)
        draws = take_columns(draws, self._column_indices)
        features = np.empty((*draws.shape[:2], self._source.trunk.architecture.width), np.float32)
        for indices in batches:
            if is_series:
                windows = self._samples.read_batch(rows[indices])
                windows = windows - windows.mean(axis=1, keepdims=True)
            for draw_index, values in enumerate(draws[:, indices]):
                inputs = windows + values[:, None] if is_series else values
                features[draw_index, indices] = self._source.extract_features(inputs)
                yield self.progress
        return features
