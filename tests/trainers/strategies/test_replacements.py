"""Recognising a reinstalled board."""

from opl.protocol.certificates import NodeKey
from opl.protocol.relay import DataAnnouncement
from opl.trainers.strategies.interface import Contributor
from opl.trainers.strategies.replacements import find_likely_replacements


def create_contributor(labels, first_heard_at, last_heard_at):
    announcement = DataAnnouncement(
        origin=NodeKey.generate_random().node_id,
        counter=1,
        withdrawal_counter=1,
        data_version="1",
        labels=labels,
        name="raspberrypi",
    )
    return Contributor(announcement, first_heard_at, last_heard_at)


def test_successor_is_found_among_boards_with_the_same_name():
    contributors = {
        "old": create_contributor({"cat": 20}, 0, 10),
        "concurrent": create_contributor({"cat": 40}, 5, 90),
        "new": create_contributor({"cat": 30}, 20, 90),
        "unrelated": create_contributor({"dog": 20}, 30, 90),
    }
    assert find_likely_replacements(contributors, ()) == {"old": "new"}
    assert find_likely_replacements(contributors, {"old"}) == {}
