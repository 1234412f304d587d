"""The accuracy of one label, with its sample count, its interval and where it was measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import hypot, sqrt
from typing import Literal, TypeAlias

AccuracyBasis: TypeAlias = Literal[
    "local",  # held-out samples, which include this node's
    "similar_holders",  # the held-out samples of several peers whose data does not differ
    "across_holders",  # estimated from summaries, by leaving out one holder at a time
    "unverified",  # nothing shows that the figure applies to this node's inputs
    "unrecorded",  # held-out samples; the version stores only the accuracy
]

Z_SCORE = 1.96  # of a 95% interval


@dataclass(frozen=True)
class LabelAccuracy:
    """The field names are stored with each model version."""

    accuracy: float | None  # None if it has been neither measured nor estimated
    basis: AccuracyBasis = "unrecorded"
    sample_count: int | None = None
    interval: tuple[float, float] | None = None
    holder_count: int | None = None  # the holders of the label's summaries


def compute_wilson_interval(proportion: float, sample_count: float) -> tuple[float, float]:
    """Return the 95% interval of a proportion. `sample_count` may be an effective count."""
    prior_weight = Z_SCORE**2 / sample_count
    centre = proportion + prior_weight / 2
    radius = sqrt(prior_weight * proportion * (1 - proportion) + prior_weight**2 / 4)
    lower, upper = (centre - radius) / (1 + prior_weight), (centre + radius) / (1 + prior_weight)
    return min(proportion, max(0.0, lower)), max(proportion, min(1.0, upper))


def average_accuracies(entries: Sequence[LabelAccuracy]) -> LabelAccuracy:
    """Return the mean of `entries`, which have one basis. Their errors count as independent."""
    values = [entry.accuracy for entry in entries if entry.accuracy is not None]
    basis = entries[0].basis
    if not values:
        return LabelAccuracy(None, basis)
    mean = sum(values) / len(values)
    margins = [
        (entry.accuracy - entry.interval[0], entry.interval[1] - entry.accuracy)
        for entry in entries
        if entry.accuracy is not None and entry.interval
    ]
    if not margins:
        return LabelAccuracy(mean, basis)
    lower_margin, upper_margin = (hypot(*side) / len(values) for side in zip(*margins, strict=True))
    sample_count = sum(entry.sample_count or 0 for entry in entries)
    return LabelAccuracy(mean, basis, sample_count, (mean - lower_margin, mean + upper_margin))
