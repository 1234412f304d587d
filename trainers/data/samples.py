"""The interface through which training reads labelled samples, whatever their file format."""

from typing import Protocol

import numpy as np

from opl.trainers.core.model import Array


class Samples(Protocol):
    """A fixed selection of labelled samples that are decoded on demand."""

    labels: tuple[str, ...]
    targets: Array  # int64: each sample's index into `labels`
    keys: Array  # int64: each sample's identity, which changes when its content does

    def read_batch(self, rows: Array) -> Array:
        """Return the samples at `rows` as one batch, decoded by the recipe of the selection."""


def group_rows_by_label(samples: Samples) -> dict[str, Array]:
    """Return the ascending row indices of each label that has at least one sample."""
    order = np.argsort(samples.targets, kind="stable")
    counts = np.bincount(samples.targets, minlength=len(samples.labels))
    groups = zip(samples.labels, np.split(order, counts.cumsum())[:-1], strict=True)
    return {label: rows for label, rows in groups if len(rows)}
