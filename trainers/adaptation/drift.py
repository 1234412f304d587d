"""Drift detection: a snapshot of a node's data and head, to compare later samples with."""

from dataclasses import dataclass

import numpy as np

from opl.trainers.core.model import Array, Head
from opl.trainers.core.serialization import (
    get_validated_array,
    pack_arrays,
    pack_head,
    unpack_arrays,
    unpack_head,
)
from opl.trainers.data.hashing import hash_to_int64
from opl.trainers.data.samples import Samples

# The means have drifted if their squared offset exceeds this multiple of the sampling noise plus
# this fraction of the within-label variance.
_SAMPLING_NOISE_FACTOR = 3.0
_MIN_DRIFT_VARIANCE_FRACTION = 0.05


@dataclass(frozen=True)
class DriftReference:
    """A snapshot of a node's head, its samples and the mean features of each label."""

    head: Head  # solved without any later sample
    fingerprints: Array  # from `compute_sample_fingerprints`
    counts: Array  # float32: samples for each label of the head, zero if the node has none
    means: Array  # (labels, width)

    def to_bytes(self) -> bytes:
        return pack_arrays(
            {
                "head": np.frombuffer(pack_head(self.head), np.uint8),
                "marks": self.fingerprints,
                "counts": self.counts,
                "means": self.means,
            }
        )

    @classmethod
    def from_bytes(cls, content: bytes, width: int) -> "DriftReference":
        arrays = unpack_arrays(content)
        head = unpack_head(arrays["head"].tobytes(), width)
        counts = get_validated_array(arrays, "counts", head.bias.shape)
        means = get_validated_array(arrays, "means", head.weight.shape)
        return cls(head, arrays["marks"], counts, means)

    def compute_new_sample_mask(self, samples: Samples) -> Array:
        """Return a mask of the samples that were added or relabelled after the snapshot."""
        return ~np.isin(compute_sample_fingerprints(samples), self.fingerprints)

    def compute_drift_score(self, samples: Samples, features: Array) -> float:
        """Return the offset of `features` from their labels' means. From 1 upwards it is drift."""
        squared_shift = sampling_noise = scatter = 0.0
        degrees_of_freedom = sample_count = 0.0
        for target, label in enumerate(samples.labels):
            head_row = self.head.labels.index(label)
            if not self.counts[head_row]:
                continue
            group = features[samples.targets == target]
            squared_shift += len(group) * np.square(group.mean(axis=0) - self.means[head_row]).sum()
            sampling_noise += 1 + len(group) / self.counts[head_row]
            scatter += len(group) * group.var(axis=0).sum()
            degrees_of_freedom += len(group) - 1
            sample_count += len(group)
        if not degrees_of_freedom or not scatter:
            return 0.0
        threshold = (
            _SAMPLING_NOISE_FACTOR * sampling_noise + _MIN_DRIFT_VARIANCE_FRACTION * sample_count
        )
        return float(squared_shift * degrees_of_freedom / scatter / threshold)


def compute_sample_fingerprints(samples: Samples) -> Array:
    """Return an int64 for each sample that depends on both its key and its label."""
    label_hashes = np.array([hash_to_int64(label.encode()) for label in samples.labels], np.int64)
    fingerprints: Array = samples.keys ^ label_hashes[samples.targets]
    return fingerprints
