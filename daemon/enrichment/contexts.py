"""A client's work in the worker: group samples into contexts, match them, and summarise draws."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from opl.daemon.config.roles import MIN_CONTEXT_SAMPLES_PER_LABEL
from opl.daemon.enrichment.context_store import ContextMatch, ContextRecord, ContextStore
from opl.daemon.enrichment.jobs import (
    ContextState,
    ContextStatus,
    CreateContextsJob,
    EnrichmentStep,
    PlanEnrichmentJob,
    StoreDrawJob,
    SummariseDrawsJob,
)
from opl.daemon.worker.executor import JobExecutor
from opl.protocol.errors import InvalidInputError, UnavailableError
from opl.protocol.shards import compute_digest
from opl.trainers.camera.samples import crop_to_view
from opl.trainers.core.model import Array, Trunk
from opl.trainers.core.resumable import Resumable
from opl.trainers.core.summary import Summary, SummaryAccumulator
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.samples import group_rows_by_label
from opl.trainers.engines.interface import FeatureExtractor
from opl.trainers.enrichment.directory import (
    MAX_MATCHED_SAMPLES,
    ClusterDirectory,
    MatchHistory,
    match_clusters,
)
from opl.trainers.enrichment.replay import EnrichedContext, compute_shrinkage_means
from opl.trainers.enrichment.wire import MAX_REQUEST_LABELS, SampleRequest, parse_draw
from opl.trainers.inference import iter_feature_batches

_REQUEST_ARRAY = "wish"  # the stored name of a match's `SampleRequest`


def create_contexts(catalog: Catalog, context_store: ContextStore, job: CreateContextsJob) -> None:
    """Store new contexts for the labels that have enough samples in no context."""
    samples = catalog.select_samples(job.recipe, b"", part="all", shared=False, labels=job.labels)
    is_unseen = context_store.compute_unseen_mask(samples.keys)
    scarce_keys: dict[str, Array] = {}
    plentiful_keys: dict[str, Array] = {}
    for label, rows in group_rows_by_label(samples).items():
        keys = np.unique(samples.keys[rows[is_unseen[rows]]])
        if len(keys) > job.max_scarce_samples:
            plentiful_keys[label] = keys
        elif len(keys) >= MIN_CONTEXT_SAMPLES_PER_LABEL:
            scarce_keys[label] = keys
    if plentiful_keys or scarce_keys:
        contexts = [
            *_split_into_contexts("plentiful", plentiful_keys),
            *_split_into_contexts("waiting", scarce_keys),
        ]
        all_keys = np.concatenate([*plentiful_keys.values(), *scarce_keys.values()])
        context_store.add_contexts(contexts, all_keys)


def _split_into_contexts(
    state: ContextState, keys_by_label: dict[str, Array]
) -> Iterator[ContextRecord]:
    """Yield the fewest contexts of at most `MAX_REQUEST_LABELS` labels each."""
    context_count = math.ceil(len(keys_by_label) / MAX_REQUEST_LABELS)
    for index in range(context_count):
        labels = list(keys_by_label)[index::context_count]
        counts = {label: len(keys_by_label[label]) for label in labels}
        # Keys are sorted hashes, so the first ones are a random subset.
        keys = {label: keys_by_label[label][:MAX_MATCHED_SAMPLES].tolist() for label in labels}
        yield ContextRecord(0, state, counts, keys)


class EnrichmentPlanner:
    """Runs one `PlanEnrichmentJob`. The model is loaded only if a context has to be matched."""

    def __init__(
        self, executor: JobExecutor, context_store: ContextStore, job: PlanEnrichmentJob
    ) -> None:
        self._executor = executor
        self._context_store = context_store
        self._job = job

    def plan_next_step(self, received_directory: bytes) -> Resumable[tuple[EnrichmentStep, bytes]]:
        """Return the next step, and the `SampleRequest` to send if that step is a draw."""
        store, job = self._context_store, self._job
        if received_directory:
            with _validate_server_reply("directory"):
                ClusterDirectory.from_bytes(received_directory, job.width)
            store.save_directory(job.trunk_digest, received_directory)
        digest = store.get_latest_directory_digest(job.trunk_digest)
        contexts = store.list_contexts()
        if all(context.state == "plentiful" for context in contexts):
            return self._finish_plan(digest, None), b""
        directory_step = EnrichmentStep(next_request="directory", directory_digest=digest)
        if not digest or (job.needs_current_directory and not job.is_directory_current):
            return directory_step, b""

        directory = ClusterDirectory.from_bytes(store.read_directory(digest), job.width)
        history = MatchHistory(directory)
        for context in contexts:
            match = store.get_match(context.number, digest)
            if match is None or (context.state == "wanted" and _REQUEST_ARRAY not in match.arrays):
                unknown_labels = context.counts.keys() - set(directory.labels)
                if unknown_labels and context.state != "plentiful" and not job.is_directory_current:
                    return directory_step, b""  # the pool may have gained them
                store.commit()  # so that no lock is held while features are extracted
                features = yield from self._extract_features(context, directory)
                arrays = self._match_context(context, directory, features, history)
                match = ContextMatch(digest, arrays)
                store.save_match(context, match)
            request = bytes(match.arrays.get(_REQUEST_ARRAY, b""))
            if request and not match.draw:
                draw_step = EnrichmentStep(
                    next_request="draw", directory_digest=digest, context_number=context.number
                )
                return draw_step, request
            if context.state != "familiar":
                history.add_context(match.arrays["weights"], context.counts)
        return self._finish_plan(digest, directory), b""

    @cached_property
    def _trunk(self) -> Trunk:
        return self._executor.blob_store.read_model(self._job.model_id).trunk

    @cached_property
    def _extractor(self) -> FeatureExtractor:
        return self._executor.engine.create_extractor(self._trunk)

    def _extract_features(
        self, context: ContextRecord, directory: ClusterDirectory
    ) -> Resumable[dict[str, Array]]:
        """Return the features of the context's remaining samples, by shared label of the pool."""
        recipe = self._trunk.architecture.recipe
        labels = context.sample_keys.keys() & set(directory.labels) & set(self._job.shared_labels)
        catalog, engine = self._executor.catalog, self._executor.engine
        uncropped_samples = catalog.select_samples(
            recipe, self._trunk.tokenizer, part="all", shared=False, labels=labels
        )
        samples = yield from crop_to_view(
            uncropped_samples, catalog, engine, self._trunk, shared=False
        )
        features = {}
        for label, label_rows in group_rows_by_label(samples).items():
            _, indices, _ = np.intersect1d(
                samples.keys[label_rows], context.sample_keys[label], return_indices=True
            )
            rows = label_rows[indices]
            if len(rows) < MIN_CONTEXT_SAMPLES_PER_LABEL:
                continue
            batches = []
            for batch in iter_feature_batches(self._extractor, recipe, samples.read_batch, rows):
                batches.append(batch)
                yield 0.0
            features[label] = np.concatenate(batches)
        return features

    def _match_context(
        self,
        context: ContextRecord,
        directory: ClusterDirectory,
        features: dict[str, Array],
        history: MatchHistory,
    ) -> dict[str, Array]:
        """Return the arrays of a `ContextMatch`, and decide `context.state` if it is "waiting"."""
        weights = match_clusters(directory, features)
        if context.state == "waiting":
            # A context with no label in the pool is selected too, since the pool may grow.
            is_selected = not features or history.is_new_context(weights)
            context.state = "wanted" if is_selected else "familiar"
        if context.state != "wanted":
            return {"weights": weights}
        # A draw from an earlier directory is kept, unless all of its labels can be drawn again.
        if not features or set(self._get_drawn_labels(context)) - features.keys():
            return {"weights": weights, _REQUEST_ARRAY: _to_byte_array(b"")}
        request = SampleRequest.from_weights(weights, history.weights)
        data_kind = self._trunk.architecture.recipe.kind
        return {
            "weights": weights,
            _REQUEST_ARRAY: _to_byte_array(request.to_bytes()),
            "labels": _to_byte_array(json.dumps(list(features)).encode()),
            "means": compute_shrinkage_means(directory, request, features, data_kind),
        }

    def _finish_plan(self, digest: str, directory: ClusterDirectory | None) -> EnrichmentStep:
        """Prune unused directories, and return the step that reports the outcome."""
        store, job = self._context_store, self._job
        store.prune_directories({job.trunk_digest, job.initial_trunk_digest})
        statuses = tuple(
            ContextStatus(
                number=context.number,
                counts=context.counts,
                state=context.state,
                drawn_labels=self._get_drawn_labels(context),
            )
            for context in store.list_contexts()
        )
        labels = frozenset(label for status in statuses for label in status.counts)
        draws = b"".join(match.draw for match in _list_drawn_matches(store, job.trunk_digest))
        return EnrichmentStep(
            next_request="nothing",
            directory_digest=digest,
            contexts=statuses,
            missing_labels=labels.difference(directory.labels) if directory else frozenset(),
            draws_version=compute_digest(draws) if draws else "",
        )

    def _get_drawn_labels(self, context: ContextRecord) -> tuple[str, ...]:
        match = self._context_store.get_match_with_draw(context.number, self._job.trunk_digest)
        return tuple(json.loads(bytes(match.arrays["labels"]))) if match else ()


def validate_and_store_draw(context_store: ContextStore, job: StoreDrawJob, draw: bytes) -> None:
    """Store `draw`, unless its match has been deleted since the request was planned."""
    match = context_store.get_match(job.context_number, job.directory_digest)
    if match is None:
        return
    content = context_store.read_directory(job.directory_digest)
    directory = ClusterDirectory.from_bytes(content, job.width)
    with _validate_server_reply("samples"):
        _parse_enriched_context(directory, match.arrays, draw)
    context_store.save_draw(job.context_number, job.directory_digest, draw)


def summarise_draws(context_store: ContextStore, job: SummariseDrawsJob) -> Resumable[Summary]:
    """Merge all draws of the job's trunk, with one directory in memory at a time."""
    matches = _list_drawn_matches(context_store, job.trunk_digest)
    if not matches:
        raise UnavailableError(
            f"the drawn samples of trunk {job.trunk_digest[:12]} were deleted while in use"
        )
    accumulator = SummaryAccumulator(job.width)
    for digest in {match.directory_digest for match in matches}:
        directory = ClusterDirectory.from_bytes(context_store.read_directory(digest), job.width)
        for match in matches:
            if match.directory_digest == digest:
                context = _parse_enriched_context(directory, match.arrays, match.draw)
                accumulator.add_summary(context.to_summary())
                yield 0.0
    return accumulator.build_summary()


def _list_drawn_matches(context_store: ContextStore, trunk_digest: str) -> list[ContextMatch]:
    matches = (
        context_store.get_match_with_draw(context.number, trunk_digest)
        for context in context_store.list_contexts()
    )
    return [match for match in matches if match]


def _parse_enriched_context(
    directory: ClusterDirectory, arrays: dict[str, Array], draw: bytes
) -> EnrichedContext:
    request = SampleRequest.from_bytes(bytes(arrays[_REQUEST_ARRAY]), directory)
    records = parse_draw(draw, request, directory)
    return EnrichedContext(directory, request, records, arrays["means"])


def _to_byte_array(content: bytes) -> Array:
    return np.frombuffer(content, np.uint8)


@contextmanager
def _validate_server_reply(subject: str) -> Iterator[None]:
    """Attribute a validation error of the block to the server."""
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"the server's {subject} cannot be used: {error}") from None
