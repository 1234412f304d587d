"""The two messages for one context: the node's sample request, and the server's draw."""

from dataclasses import dataclass

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Array
from opl.trainers.enrichment.directory import CLUSTERS_PER_LABEL, ClusterDirectory

# These keep a request under 1 kB with its headers, and a draw under 15 kB with the handshake too.
MAX_REQUEST_LABELS = 12
MAX_HISTORY_CLUSTERS = 96
MAX_DRAW_BYTES = 13_500
SAMPLES_PER_LABEL = 25

_MAX_QUANTISED_WEIGHT = 255
_LABEL_WEIGHTS_DTYPE = np.dtype([("label", "<u2"), ("weights", "u1", (CLUSTERS_PER_LABEL,))])
_HISTORY_WEIGHT_DTYPE = np.dtype([("cluster", "<u2"), ("weight", "u1")])


@dataclass(frozen=True)
class SampleRequest:
    """All that a node discloses about a context: one byte of weight for each cluster.

    On the wire it is the label count in one byte, then `label_weights`, then `history_weights`.
    """

    label_weights: Array  # of `_LABEL_WEIGHTS_DTYPE`
    history_weights: Array  # of `_HISTORY_WEIGHT_DTYPE`: the top clusters of earlier contexts

    @classmethod
    def from_weights(cls, weights: Array, history_weights: Array) -> "SampleRequest":
        """Quantise two arrays of shape (labels, CLUSTERS_PER_LABEL).

        A label whose row of `weights` is zero is not requested.
        """
        label_indices = np.flatnonzero(weights.any(axis=1))
        label_records = np.zeros(len(label_indices), _LABEL_WEIGHTS_DTYPE)
        label_records["label"] = label_indices
        label_records["weights"] = _quantise_weights(weights[label_indices])

        clusters = np.argsort(-history_weights.ravel(), kind="stable")[:MAX_HISTORY_CLUSTERS]
        history_records = np.zeros(len(clusters), _HISTORY_WEIGHT_DTYPE)
        history_records["cluster"] = clusters
        history_records["weight"] = _quantise_weights(history_weights.ravel()[clusters])
        return cls(label_records, history_records[history_records["weight"] > 0])

    @property
    def label_indices(self) -> Array:
        """The requested labels, as indices into the directory's labels."""
        return self.label_weights["label"].astype(np.intp)

    @property
    def weights(self) -> Array:
        """The weights, with shape (requested labels, CLUSTERS_PER_LABEL). Each row sums to one."""
        quantised = self.label_weights["weights"].astype(np.float32)
        normalised: Array = quantised / quantised.sum(axis=1, keepdims=True)
        return normalised

    def to_bytes(self) -> bytes:
        header = bytes([len(self.label_weights)])
        return header + self.label_weights.tobytes() + self.history_weights.tobytes()

    @classmethod
    def from_bytes(cls, content: bytes, directory: ClusterDirectory) -> "SampleRequest":
        """Parse an untrusted request, and validate it against `directory`."""
        label_count = content[0] if content else 0
        if not 0 < label_count <= MAX_REQUEST_LABELS:
            raise InvalidInputError(
                f"sample request must have 1 to {MAX_REQUEST_LABELS} labels, got {label_count}"
            )
        history_start = 1 + label_count * _LABEL_WEIGHTS_DTYPE.itemsize
        record_bytes = _HISTORY_WEIGHT_DTYPE.itemsize
        history_count, extra_bytes = divmod(len(content) - history_start, record_bytes)
        if extra_bytes or not 0 <= history_count <= MAX_HISTORY_CLUSTERS:
            raise InvalidInputError(
                f"sample request for {label_count} labels must be {history_start} bytes plus up to "
                f"{MAX_HISTORY_CLUSTERS} records of {record_bytes} bytes, got {len(content)} bytes"
            )
        request = cls(
            np.frombuffer(content[1:history_start], _LABEL_WEIGHTS_DTYPE),
            np.frombuffer(content[history_start:], _HISTORY_WEIGHT_DTYPE),
        )
        request._validate_weights(directory.sizes)
        return request

    def _validate_weights(self, cluster_sizes: Array) -> None:
        max_label = self.label_indices.max()
        if max_label >= len(cluster_sizes):
            raise InvalidInputError(
                f"sample request's label index must be below {len(cluster_sizes)}, got {max_label}"
            )
        for label, weights in zip(self.label_indices, self.label_weights["weights"], strict=True):
            if not weights.any():
                raise InvalidInputError(f"sample request has only zero weights for label {label}")
            if weights[cluster_sizes[label] == 0].any():
                raise InvalidInputError(
                    f"sample request has a weight for an empty cluster of label {label}"
                )
        clusters = self.history_weights["cluster"]
        if clusters.max(initial=0) >= cluster_sizes.size:
            raise InvalidInputError(
                f"sample request's history cluster index must be below {cluster_sizes.size}, "
                f"got {clusters.max()}"
            )
        if not self.history_weights["weight"].all():
            cluster = clusters[self.history_weights["weight"].argmin()]
            raise InvalidInputError(f"sample request has zero history weight for cluster {cluster}")


def _quantise_weights(weights: Array) -> Array:
    max_weights = weights.max(axis=-1, keepdims=True).clip(1e-30)
    quantised: Array = np.rint(_MAX_QUANTISED_WEIGHT * weights / max_weights)
    return quantised


def allocate_draw(request: SampleRequest, directory: ClusterDirectory) -> Array:
    """Return zeroed sample records, with shape (requested labels, SAMPLES_PER_LABEL).

    Each has a `cluster`, an importance `weight`, and the longest `code` within `MAX_DRAW_BYTES`.
    """
    label_count = len(request.label_weights)
    header_fields = [("cluster", "u1"), ("weight", "<f2")]
    max_record_bytes = MAX_DRAW_BYTES // (label_count * SAMPLES_PER_LABEL)
    code_bytes = min(max_record_bytes - np.dtype(header_fields).itemsize, len(directory.axes))
    fields = [*header_fields, ("code", "i1", (code_bytes,))]
    return np.zeros((label_count, SAMPLES_PER_LABEL), fields)


def parse_draw(content: bytes, request: SampleRequest, directory: ClusterDirectory) -> Array:
    """Parse and validate the untrusted reply to `request`, in the layout of `allocate_draw`."""
    template = allocate_draw(request, directory)
    if len(content) != template.nbytes:
        raise InvalidInputError(
            f"draw of {template.size} samples must be {template.nbytes} bytes, got {len(content)}"
        )
    draw = np.frombuffer(content, template.dtype).reshape(template.shape)

    clusters = draw["cluster"]
    if clusters.max() >= CLUSTERS_PER_LABEL:
        raise InvalidInputError(
            f"draw's cluster index must be below {CLUSTERS_PER_LABEL}, got {clusters.max()}"
        )
    unrequested = clusters[np.take_along_axis(request.weights, clusters, 1) == 0]
    if len(unrequested):
        raise InvalidInputError(f"draw has a sample of the unrequested cluster {unrequested[0]}")

    for label, weights in zip(request.label_indices, draw["weight"], strict=True):
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise InvalidInputError(
                f"draw's weights for label {label} must be finite, non-negative and not all zero, "
                f"got {weights.min():g} to {weights.max():g}"
            )
    return draw
