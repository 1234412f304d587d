"""Recognises a reinstalled board, which has a new ID while its old summary is still in use."""

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping

from opl.trainers.strategies.interface import Contributor


def find_likely_replacements(
    contributors: Mapping[str, Contributor], present_ids: Container[str]
) -> dict[str, str]:
    """Return the ID of each absent contributor that seems replaced, with its successor's ID.

    The successor appeared after the last news of the other. It has the same name and a label in
    common, or exactly the same sample counts.
    """
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for node_id, contributor in sorted(contributors.items(), key=_get_arrival_order):
        announcement = contributor.announcement
        if announcement.labels and not contributor.is_forgotten:
            groups[announcement.name].append(node_id)
            groups[frozenset(announcement.labels), sum(announcement.labels.values())].append(
                node_id
            )
    replacements = {}
    for node_ids in groups.values():
        for node_id in (key for key in node_ids if key not in present_ids):
            earlier = contributors[node_id]
            # Many boards may have one default name, so the newest need not be the successor.
            for successor_id in reversed(node_ids):
                successor = contributors[successor_id]
                if successor_id == node_id or successor.first_heard_at <= earlier.last_heard_at:
                    break
                if not earlier.announcement.labels.keys().isdisjoint(successor.announcement.labels):
                    replacements[node_id] = successor_id
                    break
    return replacements


def _get_arrival_order(item: tuple[str, Contributor]) -> tuple[float, str]:
    node_id, contributor = item
    return contributor.first_heard_at, node_id
