"""The neighbour's side of learning: computes the reply to each request from local samples."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np

from opl.protocol import messages
from opl.protocol.errors import InvalidInputError, SessionClosedError, UnavailableError
from opl.protocol.limits import MIN_BATCH_SIZE
from opl.trainers.camera.samples import open_camera
from opl.trainers.core.evaluation import compute_label_metrics
from opl.trainers.core.model import Array, ImageView, Model, Trunk
from opl.trainers.core.optimisers import OPTIMISERS, ProximalOptimiser
from opl.trainers.core.result_cache import RequestCaches
from opl.trainers.core.resumable import Resumable
from opl.trainers.core.serialization import pack_bfloat16, unpack_bfloat16
from opl.trainers.core.summary import Summary, SummaryAccumulator, pack_compact_summary
from opl.trainers.core.weight_vector import UpdateLayout
from opl.trainers.data.augmentation import AugmentedSamples
from opl.trainers.data.cache import DecodedSampleCache
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.samples import Samples, group_rows_by_label
from opl.trainers.engines.interface import Engine
from opl.trainers.features import FeatureSource, add_distance_moments, compute_summary
from opl.trainers.fit import Fit, Practice

if TYPE_CHECKING:
    from opl.trainers.camera.background import Camera

ReplyWithPayload: TypeAlias = tuple[messages.ComputeReply, bytes]

_SUMMARY_CHUNK_VIEW_COUNT = 256  # with smaller chunks, scatter updates would dominate the time
_MAX_VIEWS_PER_SAMPLE = 4
_TARGET_VIEWS_PER_LABEL = 1000
_MAX_HELD_OUT_SAMPLES_PER_LABEL = 200  # more would take time and change no decision


def compute_view_count(sample_count: float) -> int:
    """Return the views per sample in an augmented summary, for a label with `sample_count`."""
    return min(_MAX_VIEWS_PER_SAMPLE, math.ceil(_TARGET_VIEWS_PER_LABEL / max(1, sample_count)))


@dataclass(frozen=True)
class SampleScope:
    """The samples that a request handler may use."""

    catalog: Catalog
    trunk: Trunk
    shared: bool  # whether to use only the samples that peers may learn from
    # Identifies the samples in cache keys. If all are shared, it does not depend on `shared`.
    version: str
    cache: DecodedSampleCache | None = None  # without it, no features are kept on disk
    camera: "Camera | None" = None  # without it, images are not cropped to a view

    def attach_camera(self, engine: Engine) -> Resumable["SampleScope"]:
        """Return this scope with the camera of its current samples."""
        camera = yield from open_camera(self.catalog, engine, self.trunk, shared=self.shared)
        return replace(self, camera=camera)

    def select_samples(
        self, part: Literal["train", "held_out", "all"], labels: tuple[str, ...]
    ) -> Samples:
        recipe = self.trunk.architecture.recipe
        samples = self.catalog.select_samples(
            recipe, self.trunk.tokenizer, part=part, shared=self.shared, labels=labels
        )
        return self.camera.crop_samples(samples) if self.camera else samples


class StratifiedBatchSampler:
    """Draws batches with given label proportions, and each label's rows in shuffled passes."""

    def __init__(self, rows_by_label: Mapping[str, Array], rng: np.random.Generator) -> None:
        self._rows_by_label = rows_by_label
        self._rng = rng
        self._queued_rows = {label: rows[:0] for label, rows in rows_by_label.items()}

    def sample_batch(self, shares: Mapping[str, float], batch_size: int) -> Array:
        """Return `batch_size` rows, allocated to the labels by systematic sampling of `shares`."""
        cumulative_shares = np.cumsum([0, *(shares[label] for label in self._rows_by_label)])
        boundaries = cumulative_shares / cumulative_shares[-1] * batch_size + self._rng.random()
        row_counts = np.diff(np.floor(boundaries)).astype(int)
        return np.concatenate(list(map(self._take_rows, self._rows_by_label, row_counts)))

    def _take_rows(self, label: str, row_count: int) -> Array:
        queued_rows = self._queued_rows[label]
        if len(queued_rows) < row_count:
            shuffled_rows = self._rng.permutation(self._rows_by_label[label])
            queued_rows = np.resize(shuffled_rows, max(row_count, len(shuffled_rows)))
        self._queued_rows[label] = queued_rows[row_count:]
        return queued_rows[:row_count]


@dataclass
class _GradientContext:
    """The state that consecutive gradient requests with the same `key` share."""

    key: Hashable
    layout: UpdateLayout
    practice: Practice
    sampler: StratifiedBatchSampler
    quantisation_error: Array | float = 0.0  # of the last int8 gradient; added to the next one


class RequestHandler:
    """Answers the compute requests of one learner for one model.

    `caches` outlives the handler, so that learners with the same trunk share results.
    """

    def __init__(
        self,
        engine: Engine,
        model: Model,
        scope: SampleScope,
        caches: RequestCaches,
        rng: np.random.Generator,
    ) -> None:
        self.model = model
        self._engine = engine
        self._scope = scope
        self._caches = caches
        self._rng = rng
        self._gradient_context: _GradientContext | None = None

    @property
    def view(self) -> ImageView | None:
        """The part of each image that the requests so far were answered from."""
        return self._scope.camera.background.view if self._scope.camera else None

    def handle_request(
        self, request: messages.ComputeRequest, payload: bytes, memory_bytes: int
    ) -> Resumable[ReplyWithPayload]:
        """Compute the reply to `request`. Training is limited to `memory_bytes`."""
        if self._scope.camera is None:
            self._scope = yield from self._scope.attach_camera(self._engine)
        match request:
            case messages.SummaryRequest():
                return (yield from self._handle_summary_request(request))
            case messages.GradientRequest():
                return self._handle_gradient_request(request, payload, memory_bytes)
            case messages.TrainRequest():
                return (yield from self._handle_train_request(request, payload, memory_bytes))
            case messages.EvaluationRequest():
                return (yield from self._handle_evaluation_request(request, payload))

    def open_all_samples(self) -> Resumable[tuple[Samples, FeatureSource]]:
        """Return the samples of both splits, and the source of their features."""
        self._scope = yield from self._scope.attach_camera(self._engine)
        samples = self._scope.select_samples("all", tuple(self._scope.catalog.inventory().labels))
        return samples, self._create_feature_source(self.model.trunk)

    def _handle_summary_request(
        self, request: messages.SummaryRequest
    ) -> Resumable[ReplyWithPayload]:
        if not request.held_out:
            samples = self._select_training_samples(request.labels)
        elif self._scope.shared:
            raise InvalidInputError("a summary with held_out=True is not offered to peers")
        else:
            samples = self._scope.select_samples("held_out", request.labels)
            if not len(samples.targets):
                return messages.SummaryReply(counts={}), b""
        summary = yield from self._caches.summaries.get_or_compute(
            self._build_cache_key((request.labels, request.varied, request.held_out)),
            partial(self._compute_summary, samples, request),
        )
        if request.rank is None:
            content = summary.to_bytes()
        else:
            content = pack_compact_summary(summary, request.rank)
        return messages.SummaryReply(counts=dict(summary.counts)), content

    def _compute_summary(
        self, samples: Samples, request: messages.SummaryRequest
    ) -> Resumable[Summary]:
        if request.varied:
            source = FeatureSource(self._engine, self.model.trunk)
            summarising = self._compute_augmented_summary(source, samples)
        else:
            # Peers request different sets of labels, and each set has a checkpoint of its own.
            selection = samples.labels if self._scope.shared else request.held_out
            source = self._create_feature_source(self.model.trunk, may_admit=True)
            summarising = compute_summary(source, samples, repr(selection))
        if request.held_out:  # too few to cross-validate
            return (yield from summarising)
        return (yield from add_distance_moments(source, samples, summarising))

    def _compute_augmented_summary(
        self, source: FeatureSource, samples: Samples
    ) -> Resumable[Summary]:
        trunk = self.model.trunk
        accumulator = SummaryAccumulator(trunk.architecture.width)
        # A fixed seed gives the same views each time, so a repeated request reveals nothing new.
        augmented_samples = AugmentedSamples(
            samples, trunk.architecture.recipe, np.random.default_rng(0)
        )
        processed_count = 0
        for label, rows in group_rows_by_label(samples).items():
            view_count = compute_view_count(len(rows))
            chunk_count = math.ceil(len(rows) * view_count / _SUMMARY_CHUNK_VIEW_COUNT)
            for chunk in np.array_split(rows, chunk_count):
                progress = processed_count / len(samples.targets)
                views = [(yield from source.get_features(samples, chunk, progress))]
                for _ in range(1, view_count):
                    view = yield from source.get_features(augmented_samples, chunk, progress)
                    views.append(view)
                accumulator.add_samples(label, np.concatenate(views), view_count)
                processed_count += len(chunk)
        return accumulator.build_summary()

    def _handle_gradient_request(
        self, request: messages.GradientRequest, payload: bytes, memory_bytes: int
    ) -> ReplyWithPayload:
        """Compute one batch's gradient and BatchNorm statistics at the weights in `payload`."""
        context = self._get_gradient_context(request, memory_bytes)
        layout = context.layout
        weights = layout.create_views(layout.unpack_values(payload, request.precision))
        rows = context.sampler.sample_batch(request.shares, request.batch)
        result = context.practice.gradient(weights, rows)
        update = layout.flatten_weights({**weights, **result.gradients, **result.statistics})
        reply = _create_update_reply(result.loss)
        if request.precision == "bfloat16":
            return reply, pack_bfloat16(update)
        trained = slice(layout.trained_size)
        update[trained] += context.quantisation_error
        content = layout.pack_values(update, "int8")
        context.quantisation_error = (update - layout.unpack_values(content, "int8"))[trained]
        return reply, content

    def _get_gradient_context(
        self, request: messages.GradientRequest, memory_bytes: int
    ) -> _GradientContext:
        """Return the previous context, or a new one if the blocks, labels or memory differ."""
        labels = tuple(sorted(request.shares))
        key = (request.blocks, labels, memory_bytes)
        if self._gradient_context is None or self._gradient_context.key != key:
            layout = UpdateLayout(self.model, request.blocks)
            samples = self._select_training_samples(labels)
            practice = self._create_practice(
                self.model, request.blocks, samples, memory_bytes, shared_statistics=True
            )
            sampler = StratifiedBatchSampler(group_rows_by_label(samples), self._rng)
            self._gradient_context = _GradientContext(key, layout, practice, sampler)
        return self._gradient_context

    def _handle_train_request(
        self, request: messages.TrainRequest, payload: bytes, memory_bytes: int
    ) -> Resumable[ReplyWithPayload]:
        """Train from the model's weights plus the offset in `payload`, and return the change."""
        model = self.model
        layout = UpdateLayout(model, request.blocks)
        initial_weights = layout.flatten_weights(model.weights)
        if payload:
            initial_weights += unpack_bfloat16(payload, layout.size)
            model = model.with_weights(layout.create_views(initial_weights))
        samples = self._select_training_samples(model.head.labels)
        practice = self._create_practice(
            model, request.blocks, samples, memory_bytes, shared_statistics=False
        )
        if request.seed is not None:
            # Mixed with a value that only this node knows, so the learner cannot pick the batches.
            secret = int(np.bitwise_xor.reduce(samples.keys)) % (1 << 64)
            practice.rng = np.random.default_rng([request.seed, secret])
        optimiser = OPTIMISERS[request.optimiser](request.rate)
        if request.proximal_mu:  # an edge's rounds all stay near the server's model
            anchor = layout.flatten_weights(self.model.weights)[: layout.trained_size]
            optimiser = ProximalOptimiser(optimiser, anchor, request.proximal_mu)
        fit = Fit(practice, optimiser, max(MIN_BATCH_SIZE, request.batch))
        sample_count = len(samples.targets)
        step_count = request.compute_step_count(sample_count)
        mean_loss = 0.0
        for step_index in range(step_count):
            mean_loss += fit.step() / step_count
            yield step_index / step_count
        weight_change = layout.flatten_weights(fit.model().weights) - initial_weights
        reply = _create_update_reply(mean_loss, sample_count)
        reply = reply.model_copy(update={"proximal_mu": request.proximal_mu})
        return reply, pack_bfloat16(weight_change)

    def _handle_evaluation_request(
        self, request: messages.EvaluationRequest, payload: bytes
    ) -> Resumable[ReplyWithPayload]:
        """Evaluate the model, with any weights in `payload`, on the held-out samples."""
        model = self.model
        if payload:
            layout = UpdateLayout(model, request.blocks)
            model = model.with_weights(layout.create_views(unpack_bfloat16(payload, layout.size)))
        if model.trunk is self.model.trunk:
            source = self._create_feature_source(model.trunk)
            # Cached by label, so that learners with different goals share results.
            local_labels = self._scope.catalog.inventory().labels
            features_by_label: dict[str, Array] = {}
            for label in sorted(local_labels.keys() & model.head.labels):
                features_by_label |= yield from self._caches.held_out_features.get_or_compute(
                    self._build_cache_key(label),
                    partial(self._extract_held_out_features, source, (label,)),
                )
        else:
            features_by_label = yield from self._extract_held_out_features(
                FeatureSource(self._engine, model.trunk), model.head.labels
            )
        metrics = {
            label: compute_label_metrics(model.head, label, features)
            for label, features in features_by_label.items()
        }
        return messages.EvaluationReply(labels=metrics), b""

    def _extract_held_out_features(
        self, source: FeatureSource, labels: tuple[str, ...]
    ) -> Resumable[dict[str, Array]]:
        samples = self._scope.select_samples("held_out", labels)
        rows_by_label = group_rows_by_label(samples)
        features_by_label = {}
        for label_index, (label, rows) in enumerate(rows_by_label.items()):
            selected_rows = rows[np.argsort(samples.keys[rows])[:_MAX_HELD_OUT_SAMPLES_PER_LABEL]]
            features_by_label[label] = yield from source.get_features(
                samples, selected_rows, progress=label_index / len(rows_by_label)
            )
        return features_by_label

    def _create_feature_source(self, trunk: Trunk, may_admit: bool = False) -> FeatureSource:
        scope = self._scope
        if scope.cache is None:
            return FeatureSource(self._engine, trunk)
        schema = scope.catalog.inventory().schema_
        variant = repr(schema.columns if schema else ())  # the order of an array's values
        variant += scope.camera.background.variant if scope.camera else ""
        return FeatureSource(self._engine, trunk, scope.cache, variant, may_admit=may_admit)

    def _build_cache_key(self, parameters: Hashable) -> Hashable:
        return self.model.trunk.digest, self._scope.version, parameters

    def _select_training_samples(self, labels: tuple[str, ...]) -> Samples:
        samples = self._scope.select_samples("train", labels)
        if not len(samples.targets):
            raise UnavailableError(
                f"no training samples are offered for any of the {len(labels)} requested labels",
                reason="nothing_to_offer",
            )
        return samples

    def _create_practice(
        self,
        model: Model,
        blocks: tuple[str, ...],
        samples: Samples,
        memory_bytes: int,
        *,
        shared_statistics: bool,
    ) -> Practice:
        if missing_labels := set(group_rows_by_label(samples)) - set(model.head.labels):
            raise SessionClosedError(
                "fault",
                f"the model's head has no label {min(missing_labels)!r}, which was requested",
            )
        return Practice(
            self._engine,
            model,
            blocks,
            samples,
            shared_statistics=shared_statistics,
            memory=memory_bytes,
            augment=True,
            rng=self._rng,
        )


def _create_update_reply(loss: float, sample_count: int = 0) -> messages.UpdateReply:
    if not np.isfinite(loss):
        raise UnavailableError(f"training diverged: the loss {loss} is not finite", reason="fault")
    return messages.UpdateReply(loss=loss, samples=sample_count)
