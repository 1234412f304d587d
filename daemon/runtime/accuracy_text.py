"""Accuracies as text, for `status`, the dashboard and the history."""

from collections.abc import Iterable, Sequence

from opl.daemon.runtime.text import format_count
from opl.trainers.core.accuracy import AccuracyBasis, LabelAccuracy, average_accuracies

_BASIS_DESCRIPTIONS: dict[AccuracyBasis, str] = {
    "local": "held out, including this node's",
    "similar_holders": "held out by similar peers",
    "across_holders": "estimated across holders",
    "unverified": "held out by peers; unverified here",
    "unrecorded": "held out; holders not recorded",
}


def describe_basis(basis: AccuracyBasis, accuracy: float | None) -> str:
    return "not measured; unverified here" if accuracy is None else _BASIS_DESCRIPTIONS[basis]


def format_interval(interval: Sequence[float] | None) -> str:
    return f"{100 * interval[0]:.0f}-{interval[1]:.0%}" if interval else ""


def describe_mean_accuracies(entries: Iterable[LabelAccuracy]) -> list[str]:
    """Describe the mean accuracy of each basis, such as `2 at 90.0% (80-96%, 40 samples ...)`."""
    measured = [entry for entry in entries if entry.accuracy is not None]
    descriptions = []
    for basis, basis_description in _BASIS_DESCRIPTIONS.items():
        if group := [entry for entry in measured if entry.basis == basis]:
            mean = average_accuracies(group)
            evidence = ""
            if mean.sample_count:
                sample_count = format_count(mean.sample_count, "sample")
                evidence = f"{format_interval(mean.interval)}, {sample_count}, "
            descriptions.append(
                f"{len(group)} at {mean.accuracy:.1%} ({evidence}{basis_description})"
            )
    return descriptions
