"""The summary of held-out samples from which `private` mode estimates a head's metrics.

A neighbour that ran a peer's head on single samples would reveal their features, and a learner that
sent its head would reveal those of its own. Either side computes the metrics from this instead.

The payload has each label's mean as bfloat16, and then its `HELD_OUT_RANK` axes as int8.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from opl.protocol.messages import LabelMetrics
from opl.protocol.schema import DataKind
from opl.trainers.core.evaluation import compute_metrics_from_logits, draw_logit_noise
from opl.trainers.core.model import Array, Head
from opl.trainers.core.serialization import pack_bfloat16, pack_int8, unpack_bfloat16, unpack_int8
from opl.trainers.core.surrogates import SCATTER_NOISE, SurrogateFeatures

HELD_OUT_RANK = 32  # gives a logit's standard deviation within about an eighth
MAX_HELD_OUT_LABELS = 100  # in one reply, which keeps it within the size of a summary


def project_scatter(surrogates: SurrogateFeatures, rng: "np.random.Generator") -> Array:
    """Return random combinations of the offsets, whose outer products estimate the covariance."""
    normals = rng.standard_normal((HELD_OUT_RANK, len(surrogates.offsets)), np.float32)
    scale = math.sqrt(HELD_OUT_RANK * (surrogates.sample_count - 1))
    axes: Array = normals @ surrogates.offsets / scale
    return axes


def pack_held_out_summary(means: Sequence[Array], axes: Sequence[Array]) -> bytes:
    return pack_bfloat16(np.ravel(means)) + pack_int8(np.ravel(axes)) if means else b""


def estimate_label_metrics(
    head: Head, kind: DataKind, counts: Mapping[str, int], content: bytes
) -> dict[str, LabelMetrics]:
    """Return the metrics of `head` on normal distributions that fit the summary in `content`."""
    if not counts:
        return {}
    width = head.weight.shape[1]
    size = len(counts) * width
    means = unpack_bfloat16(content[: 2 * size], size).reshape(-1, width)
    all_axes = unpack_int8(content[2 * size :], HELD_OUT_RANK * size).reshape(
        len(counts), -1, width
    )
    noise_fraction = 1 - 1 / (1 + SCATTER_NOISE[kind] ** 2)  # of each feature's variance
    normals = draw_logit_noise(np.eye(HELD_OUT_RANK))
    metrics_by_label = {}
    for (label, count), mean, axes in zip(counts.items(), means, all_axes, strict=True):
        label_index = head.labels.index(label)
        with np.errstate(all="ignore"):  # `LabelMetrics` refuses what is not finite
            weight = head.weight - head.weight[label_index]
            logit_axes = axes @ weight.T
            noise_variances = noise_fraction * np.square(weight) @ np.square(axes).sum(axis=0)
            variances = np.square(logit_axes).sum(axis=0).clip(1e-30)
            logit_axes *= np.sqrt((1 - noise_variances / variances).clip(0))
            logits = head.compute_logits(mean) + normals @ logit_axes
            metrics = compute_metrics_from_logits(logits, label_index)
        metrics_by_label[label] = LabelMetrics(
            count=count,
            correct=round(metrics.correct * count / metrics.count),
            losses=tuple(loss * count / metrics.count for loss in metrics.losses),
        )
    return metrics_by_label
