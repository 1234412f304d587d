"""The features of local samples, from the cache or the trunk, and summaries that follow changes."""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import cached_property

import numpy as np

from opl.protocol.shards import compute_digest
from opl.trainers.core.familiarity import select_probe_rows
from opl.trainers.core.model import Array, Trunk
from opl.trainers.core.resumable import Resumable
from opl.trainers.core.running_summary import RunningSummary, diff_keys, select_chunk_row_count
from opl.trainers.core.summary import Summary
from opl.trainers.data.cache import DECODER_VERSION, DecodedSampleCache
from opl.trainers.data.feature_cache import Checkpoint, FeatureCache
from opl.trainers.data.samples import Samples, group_rows_by_label
from opl.trainers.engines.interface import Engine, FeatureExtractor
from opl.trainers.inference import iter_feature_batches

# Fewer changes are applied again for each summary, which costs less than writing a checkpoint.
_MIN_CHECKPOINT_CHANGE_COUNT = 128
_NAME_LENGTH = 16  # hexadecimal digits of a digest


class FeatureSource:
    """Provides the features of one trunk during one job. The trunk is loaded on first use.

    `variant` names everything besides the trunk and the sample that determines the features.
    `may_admit` lets `cache` start to keep this trunk's features, if it does not already.
    """

    def __init__(
        self,
        engine: Engine,
        trunk: Trunk,
        cache: DecodedSampleCache | None = None,
        variant: str = "",
        *,
        may_admit: bool = False,
    ) -> None:
        self.trunk = trunk
        self.trunk_name = ""
        self.is_cache_full = False
        self._engine = engine
        self._retained_keys: set[int] = set()
        self._retained_features: dict[int, Array] = {}
        self._cache = None
        if cache:
            recipe_json = trunk.architecture.recipe.model_dump_json()
            family = _build_name(
                f"{DECODER_VERSION} {recipe_json} {variant}".encode() + trunk.graph
            )
            self.trunk_name = f"{family}-{trunk.digest[:_NAME_LENGTH]}"
            if cache.features.open_trunk(self.trunk_name, may_admit):
                self._cache = cache

    @property
    def feature_cache(self) -> FeatureCache | None:
        """The cache, if it keeps this trunk's features."""
        return self._cache.features if self._cache else None

    def get_features(self, samples: Samples, rows: Array, progress: float) -> Resumable[Array]:
        """Return the features of `rows`, and yield `progress` after each batch."""
        cache = self.feature_cache
        keys = samples.keys[rows].tolist()
        cached_features = cache.get_features(self.trunk_name, keys) if cache else {}
        cached_features |= self._retained_features
        features = np.empty((len(rows), self.trunk.architecture.width), np.float32)
        missing_indices = []
        for index, key in enumerate(keys):
            if key in cached_features:
                features[index] = cached_features[key]
            else:
                missing_indices.append(index)
        yield progress
        batch_size = self.trunk.architecture.recipe.inference_batch_size
        for start in range(0, len(missing_indices), batch_size):
            indices = missing_indices[start : start + batch_size]
            # Several learners ask at once, and another's job may have computed these meanwhile.
            batch_keys = [keys[index] for index in indices]
            recent_features = cache.get_features(self.trunk_name, batch_keys) if cache else {}
            for index in indices:
                if keys[index] in recent_features:
                    features[index] = recent_features[keys[index]]
            indices = [index for index in indices if keys[index] not in recent_features]
            if not indices:
                continue
            (features[indices],) = self._iter_extracted_batches(samples, rows[indices])
            # No other job runs between reading and storing, so no deleted sample is stored.
            if cache and not self.is_cache_full:
                new_features = {keys[index]: features[index] for index in indices}
                self.is_cache_full = not cache.put_features(self.trunk_name, new_features)
            yield progress
        for index, key in enumerate(keys):
            if key in self._retained_keys and key not in cached_features:
                self._retained_features[key] = features[index].copy()
        return features

    def extract_features(self, inputs: Array) -> Array:
        """Return the features of `inputs`, which are not samples and so are not cached."""
        recipe, rows = self.trunk.architecture.recipe, np.arange(len(inputs))
        batches = iter_feature_batches(self._extractor, recipe, inputs.__getitem__, rows)
        return np.concatenate(list(batches))

    def retain_features(self, keys: Array) -> None:
        """Keep the features of the samples `keys` in memory once they have been computed."""
        self._retained_keys.update(keys.tolist())

    @cached_property
    def _extractor(self) -> FeatureExtractor:
        return self._engine.create_extractor(self.trunk)

    def _iter_extracted_batches(self, samples: Samples, rows: Array) -> Iterator[Array]:
        def read_batch(batch_rows: Array) -> Array:
            with self._cache.suspend_writes() if self._cache else nullcontext():
                return samples.read_batch(batch_rows)

        if len(rows):
            recipe = self.trunk.architecture.recipe
            yield from iter_feature_batches(self._extractor, recipe, read_batch, rows)


def compute_summary(source: FeatureSource, samples: Samples, selection: str) -> Resumable[Summary]:
    """Return the summary of `samples`, from the nearest checkpoint and the samples that differ.

    The result may be stored in place of the previous checkpoint of the same `selection`.
    """
    rows_by_label = {
        label: rows[np.argsort(samples.keys[rows])]
        for label, rows in group_rows_by_label(samples).items()
    }
    keys_by_label = {label: samples.keys[rows] for label, rows in rows_by_label.items()}
    cache = source.feature_cache
    generation = cache.generation if cache else 0
    checkpoint = cache.load_nearest_checkpoint(source.trunk_name, keys_by_label) if cache else None
    change_count = 0
    if cache and checkpoint:
        changes = list(diff_keys(checkpoint.keys_by_label, keys_by_label))
        change_count = sum(len(added) + len(removed) for _, added, removed in changes)
        removed_keys = {label: keys for label, _, keys in changes}
        for is_usable in cache.subtract_samples(source.trunk_name, checkpoint, removed_keys):
            yield 0.0
            if not is_usable:
                checkpoint = None
                break
    if checkpoint:
        added_rows = {
            label: rows_by_label[label][np.searchsorted(keys_by_label[label], keys)]
            for label, keys, _ in changes
            if len(keys)
        }
    else:
        architecture = source.trunk.architecture
        summary = RunningSummary.create_empty(architecture.width, architecture.cell_width)
        checkpoint = Checkpoint({}, summary)
        added_rows = rows_by_label
        change_count = len(samples.keys)
    yield from _add_samples(source, checkpoint.summary, samples, added_rows)
    # After a removal, the summary may hold a deleted sample.
    if cache and cache.generation == generation and change_count >= _MIN_CHECKPOINT_CHANGE_COUNT:
        checkpoint.keys_by_label = keys_by_label
        checkpoint.is_removable &= not source.is_cache_full
        cache.save_checkpoint(source.trunk_name, _build_name(selection.encode()), checkpoint)
    return checkpoint.summary.build_summary()


def add_distance_moments(
    source: FeatureSource, samples: Samples, summarising: Resumable[Summary]
) -> Resumable[Summary]:
    """Run `summarising`, which summarises `samples`, and add the moments that calibrate bounds."""
    probe_rows = select_probe_rows(group_rows_by_label(samples), source.trunk.architecture.width)
    for rows in probe_rows.values():
        source.retain_features(samples.keys[rows])
    summary = yield from summarising
    probes = {}
    for label, rows in probe_rows.items():
        probes[label] = yield from source.get_features(samples, rows, progress=1.0)
    return summary.add_distance_moments(probes, source.trunk.architecture.level_index)


def _add_samples(
    source: FeatureSource,
    summary: RunningSummary,
    samples: Samples,
    rows_by_label: Mapping[str, Array],
) -> Resumable[None]:
    total_count = sum(map(len, rows_by_label.values()))
    added_count = 0
    chunk_size = select_chunk_row_count(summary.width)
    for label, rows in rows_by_label.items():
        # In the order of the selection, so that a table or a directory is read sequentially.
        for chunk in np.array_split(np.sort(rows), math.ceil(len(rows) / chunk_size)):
            features = yield from source.get_features(samples, chunk, added_count / total_count)
            summary.update_label(label, features, 1)
            added_count += len(chunk)


def _build_name(content: bytes) -> str:
    return compute_digest(content)[:_NAME_LENGTH]
