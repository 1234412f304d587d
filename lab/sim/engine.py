"""The real engine, with a cache of pretrained trunks' features that all processes share."""

from dataclasses import dataclass
from functools import cache, partial
from hashlib import sha256
from pathlib import Path

import numpy as np
from cachetools import LRUCache

from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.model import Array, Model, Trunk, Weights
from opl.trainers.data.cache import DecodedSampleCache
from opl.trainers.data.hashing import hash_to_int64
from opl.trainers.engines.interface import BatchGradient, Differentiator, FeatureExtractor
from opl.trainers.engines.options import GpuOptions
from opl.trainers.engines.ort import OrtEngine

_MAX_CACHED_EXTRACTORS = 4
_FEATURE_CACHE_BYTES = 1024 * MEBIBYTE


class FeatureCachingEngine(OrtEngine):
    """Caches the features of the trunks in `frozen_trunk_digests` on disk.

    It uses one thread of the CPU, so that the order of summation does not depend on the machine.
    """

    def __init__(self, cache_directory: Path) -> None:
        super().__init__(1, GpuOptions("cpu"))
        self.frozen_trunk_digests: set[str] = set()
        self._feature_cache = DecodedSampleCache(cache_directory, _FEATURE_CACHE_BYTES)
        self._extractors: LRUCache[str, FeatureExtractor] = LRUCache(_MAX_CACHED_EXTRACTORS)

    def create_extractor(self, trunk: Trunk) -> FeatureExtractor:
        if trunk.digest not in self._extractors:
            extractor = self._create_lazy_extractor(trunk)
            if trunk.digest in self.frozen_trunk_digests:
                trunk_key = hash_to_int64(trunk.digest.encode())
                extractor = partial(self._extract_with_cache, trunk_key, extractor)
            self._extractors[trunk.digest] = extractor
        return self._extractors[trunk.digest]

    def create_differentiator(
        self,
        model: Model,
        blocks: tuple[str, ...],
        *,
        shared_statistics: bool,
        memory_limit_bytes: int,
    ) -> Differentiator:
        differentiator = super().create_differentiator(
            model,
            blocks,
            shared_statistics=shared_statistics,
            memory_limit_bytes=memory_limit_bytes,
        )
        is_frozen = not blocks and model.trunk.digest in self.frozen_trunk_digests
        if is_frozen and differentiator.has_prefix:
            return _HeadOnlyDifferentiator(differentiator, self.create_extractor(model.trunk))
        return differentiator

    def _create_lazy_extractor(self, trunk: Trunk) -> FeatureExtractor:
        """Defer loading `trunk` until its first use, since many requests hit a cache."""
        get_extractor = cache(partial(super().create_extractor, trunk))
        return lambda inputs: get_extractor()(inputs)

    def _extract_with_cache(
        self, trunk_key: int, extractor: FeatureExtractor, inputs: Array
    ) -> Array:
        sample_keys = [hash_to_int64(sha256(sample.tobytes()).digest()) for sample in inputs]
        cached_features = self._feature_cache.get_samples(trunk_key, sample_keys)
        # One sample at a time, since the rounding of its features may depend on its batch.
        new_features = {
            key: extractor(sample[None]).tobytes()
            for key, sample in zip(sample_keys, inputs, strict=True)
            if key not in cached_features
        }
        self._feature_cache.put_samples(trunk_key, new_features)
        features = {**cached_features, **new_features}
        return np.stack([np.frombuffer(features[key], np.float32) for key in sample_keys])


@dataclass
class _HeadOnlyDifferentiator:
    """A `Differentiator` whose prefix, the whole frozen trunk, comes from the feature cache."""

    differentiator: Differentiator
    extractor: FeatureExtractor
    has_prefix = True

    def compute_prefix(self, inputs: Array) -> tuple[Array, ...]:
        return (self.extractor(inputs),)

    def get_min_normalisation_batch_size(self, batch_size: int) -> int:
        return batch_size

    def compute_gradient(
        self, weights: Weights, prefix_outputs: tuple[Array, ...], targets: Array
    ) -> BatchGradient:
        return self.differentiator.compute_gradient(weights, prefix_outputs, targets)
