"""The cluster directory that a server publishes for one trunk, and matching samples against it."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydantic import TypeAdapter, ValidationError

from opl.protocol.errors import InvalidInputError, format_validation_error
from opl.protocol.limits import MEBIBYTE
from opl.protocol.messages import LabelTuple
from opl.trainers.core.model import MAX_FULL_SCATTER_WIDTH, Array
from opl.trainers.core.serialization import get_validated_array, pack_arrays, unpack_arrays
from opl.trainers.core.summary import Summary, get_variance_view

CLUSTERS_PER_LABEL = 20  # a label with few samples leaves some of them empty
MAX_AXES = 128
QUANTISATION_STEPS = 32  # per standard deviation, so an int8 spans four in each direction
MAX_DIRECTORY_BYTES = 64 * MEBIBYTE
OFFSETS_LABEL = "offsets"  # the only label of `ClusterDirectory.offset_summary`

MATCH_TEMPERATURE = 0.1  # in units of `ClusterDirectory.radius`
MAX_MATCHED_SAMPLES = 40  # per label, to represent a context

_MAX_MAGNITUDE = 1e12  # sums of squares of such features still fit in float32
_MAX_AXIS_COMPONENT = 1.001  # axes are unit vectors, up to rounding

# A context is new if this fraction of its weight is in clusters without earlier samples: on
# average over its labels, or for any one label.
_MIN_MEAN_UNSEEN_WEIGHT = 0.15
_MIN_LABEL_UNSEEN_WEIGHT = 0.9


@dataclass(frozen=True)
class ClusterDirectory:
    """The clusters of a pool's features, and the covariance within them."""

    labels: tuple[str, ...]
    sizes: Array  # (labels, CLUSTERS_PER_LABEL): sample counts
    centres: Array  # (labels, CLUSTERS_PER_LABEL, width)
    offset_summary: Summary  # of each sample's offset from its cluster centre
    axes: Array  # (axes, width): the principal axes of the offsets, which are the basis of codes
    deviations: Array  # (axes,): the standard deviation along each axis

    @property
    def width(self) -> int:
        return self.offset_summary.width

    @cached_property
    def radius(self) -> float:
        """The root mean square distance of a sample from its cluster centre."""
        variances = get_variance_view(self.offset_summary.compute_covariance())
        return max(float(variances.sum()) ** 0.5, float(self.deviations[0]))

    def encode_offsets(self, offsets: Array) -> Array:
        """Quantise `offsets` from the cluster centres to one int8 per axis."""
        steps = offsets @ self.axes.T * (QUANTISATION_STEPS / self.deviations)
        codes: Array = np.rint(steps).clip(-127, 127).astype(np.int8)
        return codes

    def decode_offsets(self, codes: Array) -> Array:
        """Return the offsets from the cluster centres. `codes` may omit the last axes."""
        axis_count = codes.shape[1]
        step_sizes = self.deviations[:axis_count] / QUANTISATION_STEPS
        offsets: Array = codes * step_sizes @ self.axes[:axis_count]
        return offsets

    def to_bytes(self) -> bytes:
        return pack_arrays(
            {
                "sizes": self.sizes,
                "centres": self.centres,
                "axes": self.axes,
                "deviations": self.deviations,
                "labels": np.frombuffer(json.dumps(self.labels).encode(), np.uint8),
                "within": np.frombuffer(self.offset_summary.to_bytes(), np.uint8),
            }
        )

    @classmethod
    def from_bytes(cls, content: bytes, width: int) -> "ClusterDirectory":
        """Parse and validate an untrusted directory for features of `width`."""
        arrays = unpack_arrays(content)
        for name in ("labels", "within"):
            if name not in arrays:
                raise InvalidInputError(f"cluster directory lacks the array `{name}`")
        labels = _parse_labels(arrays["labels"].tobytes())
        sizes = get_validated_array(arrays, "sizes", (len(labels), CLUSTERS_PER_LABEL))
        centres = get_validated_array(arrays, "centres", (*sizes.shape, width))
        axes = get_validated_array(arrays, "axes", (min(MAX_AXES, width), width))
        deviations = get_validated_array(arrays, "deviations", (len(axes),))

        _validate_range("cluster sizes", sizes, 0, _MAX_MAGNITUDE)
        _validate_range("largest cluster size of each label", sizes.max(axis=1), 1, _MAX_MAGNITUDE)
        _validate_range("centres", centres, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        _validate_range("axes", axes, -_MAX_AXIS_COMPONENT, _MAX_AXIS_COMPONENT)
        _validate_range("deviations", deviations, 1 / _MAX_MAGNITUDE, _MAX_MAGNITUDE)

        counts = {OFFSETS_LABEL: int(sizes.sum(dtype=float))}
        offset_summary = Summary.from_bytes(counts, arrays["within"].tobytes(), width)
        return cls(labels, sizes, centres, offset_summary, axes, deviations)


def _parse_labels(content: bytes) -> tuple[str, ...]:
    try:
        labels: tuple[str, ...] = TypeAdapter(LabelTuple).validate_json(content)
    except ValidationError as error:
        raise InvalidInputError(
            f"cluster directory has invalid labels: {format_validation_error(error):.200}"
        ) from None
    for label, count in Counter(labels).items():
        if count > 1:
            raise InvalidInputError(f"cluster directory repeats the label {label!r:.80}")
    return labels


def _validate_range(name: str, values: Array, minimum: float, maximum: float) -> None:
    if values.min() < minimum or values.max() > maximum:
        raise InvalidInputError(
            f"cluster directory's {name} must be {minimum:g} to {maximum:g}, "
            f"got {values.min():g} to {values.max():g}"
        )


def estimate_max_directory_bytes(label_count: int, width: int) -> int:
    """Return an upper bound on the size of `ClusterDirectory.to_bytes()`."""
    row_count = label_count * CLUSTERS_PER_LABEL + MAX_AXES + min(width, MAX_FULL_SCATTER_WIDTH)
    return np.dtype(np.float32).itemsize * width * row_count + MEBIBYTE


def compute_pairwise_distances(points: Array, centres: Array) -> Array:
    """Return the Euclidean distances, with shape (points, centres)."""
    # Features may be far from zero, where their squares would lose the differences to rounding.
    origin = centres[0]
    points, centres = points - origin, centres - origin
    squares = np.einsum("ij,ij->i", points, points)[:, None] - 2 * points @ centres.T
    distances: Array = np.sqrt((squares + np.einsum("ij,ij->i", centres, centres)).clip(0))
    return distances


def match_clusters(
    directory: ClusterDirectory,
    features: Mapping[str, Array],
    temperature: float = MATCH_TEMPERATURE,
) -> Array:
    """Return soft assignments of `features` to clusters, with shape (labels, CLUSTERS_PER_LABEL).

    A row sums to one, or is zero if `features` lacks its label.
    """
    weights = np.zeros_like(directory.sizes)
    for row, label in enumerate(directory.labels):
        if label not in features:
            continue
        non_empty = directory.sizes[row] > 0
        distances = compute_pairwise_distances(features[label], directory.centres[row, non_empty])
        distances -= distances.min(axis=1, keepdims=True)
        similarities = np.exp(-distances / (temperature * directory.radius))
        odds = directory.sizes[row, non_empty] * similarities
        weights[row, non_empty] = (odds / odds.sum(axis=1, keepdims=True)).mean(axis=0)
    return weights


class MatchHistory:
    """The accumulated cluster weights of a node's earlier contexts."""

    def __init__(self, directory: ClusterDirectory) -> None:
        self.weights = np.zeros_like(directory.sizes)
        self._labels = directory.labels
        self._sample_counts = np.zeros_like(directory.sizes)  # of the node, in each cluster

    def add_context(self, weights: Array, counts: Mapping[str, int]) -> None:
        """Add a context's `weights` from `match_clusters`, and its sample `counts` by label."""
        self.weights += weights
        label_counts = np.array([[counts.get(label, 0)] for label in self._labels])
        self._sample_counts += weights * label_counts

    def is_new_context(self, weights: Array) -> bool:
        """Return whether enough of `weights` is in clusters where the node has had no sample."""
        unseen_weights = (weights * (1 - self._sample_counts).clip(0)).sum(axis=1)
        unseen_weights = unseen_weights[weights.any(axis=1)]
        return bool(
            unseen_weights.mean() >= _MIN_MEAN_UNSEEN_WEIGHT
            or unseen_weights.max() >= _MIN_LABEL_UNSEEN_WEIGHT
        )
