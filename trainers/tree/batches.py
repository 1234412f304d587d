"""The encoding of batches between tree nodes. The daemon imports this, so it needs only numpy."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_LABELS
from opl.trainers.core.model import MAX_ANOMALY, Array, Recipe
from opl.trainers.data.transforms import DecodeTarget

if TYPE_CHECKING:
    from opl.trainers.inference import ClassificationResult

BRANCH_INDEX_DTYPE = np.dtype("u1")
_WIRE_FIELDS = [("label", "<u2"), ("score", "<f4"), ("unknown", "u1")]
WIRE_PREDICTION_DTYPE = np.dtype(_WIRE_FIELDS)
# `anomaly` is NaN if a board with an earlier release sent none.
PREDICTION_DTYPE = np.dtype([*_WIRE_FIELDS, ("anomaly", "<f4")])


def compute_sample_bytes(recipe: Recipe) -> int:
    """Return the size of one decoded sample."""
    return math.prod(recipe.shape) * int(np.dtype(DecodeTarget(recipe).dtype).itemsize)


def format_sample_spec(dtype: DTypeLike, shape: tuple[int, ...]) -> str:
    """Return a string such as `uint8:32x32x3`.

    A byte count alone cannot distinguish one large sample from many small ones.
    """
    return f"{np.dtype(dtype)}:{'x'.join(map(str, shape))}"


def split_by_branch(router_output: bytes, sample_count: int) -> Iterator[tuple[int, Array, bytes]]:
    """Yield each selected branch's index, the rows routed to it, and their encoded features."""
    branches = np.frombuffer(router_output, BRANCH_INDEX_DTYPE, sample_count)
    flat_bytes = np.frombuffer(router_output, np.uint8, offset=branches.nbytes)
    feature_bytes = flat_bytes.reshape(sample_count, -1)
    for branch in sorted(set(branches.tolist())):
        rows = np.flatnonzero(branches == branch)
        yield branch, rows, feature_bytes[rows].tobytes()


def pack_predictions(predictions: Array) -> tuple[bytes, tuple[float | None, ...]]:
    """Return the payload and the `anomalies` of the reply that carries `predictions`."""
    records = predictions[[name for name, _ in _WIRE_FIELDS]].astype(WIRE_PREDICTION_DTYPE)
    anomalies = predictions["anomaly"].tolist()
    return records.tobytes(), tuple(None if math.isnan(value) else value for value in anomalies)


def unpack_predictions(
    content: bytes, sample_count: int, anomalies: Sequence[float | None] = ()
) -> Array:
    """Validate an untrusted result of `pack_predictions`, and return it as `PREDICTION_DTYPE`."""
    expected_bytes = sample_count * WIRE_PREDICTION_DTYPE.itemsize
    if len(content) != expected_bytes:
        raise InvalidInputError(
            f"predictions for {sample_count} samples must be {expected_bytes} bytes, "
            f"got {len(content)}"
        )
    if len(anomalies) not in (0, sample_count):
        raise InvalidInputError(f"expected {sample_count} anomaly scores, got {len(anomalies)}")
    predictions = np.empty(sample_count, PREDICTION_DTYPE)
    predictions[[name for name, _ in _WIRE_FIELDS]] = np.frombuffer(content, WIRE_PREDICTION_DTYPE)
    predictions["anomaly"] = np.array(anomalies or np.nan, float).clip(-MAX_ANOMALY, MAX_ANOMALY)
    label_indices, scores = predictions["label"], predictions["score"]
    if (label_indices >= MAX_LABELS).any():
        raise InvalidInputError(
            f"predicted label index must be below {MAX_LABELS}, got {label_indices.max()}"
        )
    is_valid_score = (scores >= 0) & (scores <= 1)
    if not is_valid_score.all():
        raise InvalidInputError(
            f"prediction score must be 0 to 1, got {scores[~is_valid_score][0]:g}"
        )
    return predictions


def predictions_to_dicts(
    predictions: Array, labels: tuple[str, ...]
) -> "list[ClassificationResult]":
    results: list[ClassificationResult] = []
    for label_index, score, unknown, anomaly in predictions.tolist():
        results.append({"label": labels[label_index], "score": score, "unknown": bool(unknown)})
        if not math.isnan(anomaly):
            results[-1]["anomaly"] = anomaly
    return results
