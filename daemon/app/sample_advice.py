"""Advice on which labels need more samples, and from where."""

from collections.abc import Iterator, Mapping

from opl.daemon.api_types import AccuracyReport, SampleNeed
from opl.protocol.text import format_list
from opl.trainers.core.accuracy import LabelAccuracy

_MIN_GOOD_ACCURACY = 0.8
_MAX_LISTED_LABELS = 6  # in one notice

_ADVICE_TEMPLATES: dict[SampleNeed, str] = {
    "this_node": (
        "add samples of {labels} from this node: other nodes' samples leave the accuracy here "
        "low or unverified"
    ),
    "more": f"add more samples of {{labels}}: the accuracy is below {_MIN_GOOD_ACCURACY:.0%}",
    "another_node": (
        "add samples of {labels} from another camera or sensor: only one node holds them, "
        "so the model may learn that node's background instead"
    ),
}


def build_accuracy_reports(
    accuracies: Mapping[str, LabelAccuracy], present_holder_counts: Mapping[str, int]
) -> dict[str, AccuracyReport]:
    """`present_holder_counts` has the holders in range, whose data may be newer than the model."""
    is_alone = all(
        entry.basis == "local" and entry.holder_count == 1 for entry in accuracies.values()
    )
    reports = {}
    for label, entry in accuracies.items():
        has_one_holder = entry.holder_count == 1 and present_holder_counts.get(label, 0) <= 1
        need = _select_need(entry, has_one_holder and not is_alone)
        reports[label] = AccuracyReport(
            accuracy=entry.accuracy,
            interval=list(entry.interval) if entry.interval else None,
            sample_count=entry.sample_count,
            basis=entry.basis,
            holder_count=entry.holder_count,
            needs=need if len(accuracies) > 1 else None,
        )
    return reports


def iter_advice(reports: Mapping[str, AccuracyReport]) -> Iterator[str]:
    """Yield one notice for each source of samples, with the least accurate labels first."""
    sorted_labels = sorted(reports, key=lambda label: reports[label]["accuracy"] or 0)
    for need, template in _ADVICE_TEMPLATES.items():
        if labels := [label for label in sorted_labels if reports[label]["needs"] == need]:
            yield template.format(labels=format_list(labels, _MAX_LISTED_LABELS))


def _select_need(entry: LabelAccuracy, has_one_holder: bool) -> SampleNeed | None:
    is_low = entry.accuracy is not None and entry.accuracy < _MIN_GOOD_ACCURACY
    if entry.basis == "across_holders":
        return "this_node" if is_low else None
    if is_low:
        return "more"
    if has_one_holder:
        return "another_node" if entry.basis == "local" else "this_node"
    return None
