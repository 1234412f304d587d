"""Estimates of a link's speed and of a contact's remaining time."""

import math

import pytest

from opl.daemon.learning.link_statistics import LinkStatistics


def test_speed_is_used_once_measured_and_until_it_expires():
    statistics = LinkStatistics()

    def estimate_speed(now, is_radio=False):
        return statistics.estimate_link("a", is_radio, now).bytes_per_second

    statistics.record_transfer("a", False, 100_000, 0.1, now=0)
    assert estimate_speed(0) == math.inf
    statistics.record_transfer("a", False, 1_000_000, 1.0, now=1)
    assert estimate_speed(1) == pytest.approx(1e6)
    assert estimate_speed(1, is_radio=True) == 5000
    assert estimate_speed(4000) == math.inf


def test_stored_contacts_predict_the_remaining_time():
    before_restart = LinkStatistics()
    for start, duration in ((0, 4), (10, 5), (20, 30)):
        before_restart.record_contacts({"a": start}, start)
        before_restart.record_contacts({}, start + duration)
    statistics = LinkStatistics(before_restart.contacts)

    def estimate_seconds_left(peer_id, now):
        return statistics.estimate_link(peer_id, False, now).seconds_left

    statistics.record_contacts({"a": 100, "new": 100}, 100)
    assert [estimate_seconds_left("a", now) for now in (101, 110, 140)] == [4, 20, math.inf]
    assert estimate_seconds_left("new", 100) == 30
    statistics.record_contacts({"new": 100}, 108)
    assert estimate_seconds_left("new", 100) == 8
