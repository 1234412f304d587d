"""How long a learner leaves a holder alone, by the reason of the failure."""

import random

import pytest

from opl.daemon.learning.peer_backoff import PeerBackoff
from opl.protocol.errors import SessionClosedError


@pytest.fixture
def backoff():
    return PeerBackoff(random.Random(0))


def record_and_get_delay(backoff, error, now=0.0):
    backoff.record_failure("peer", "state", error, now)
    return backoff.get_active_entry("peer", "state", now).expires_at - now


@pytest.mark.parametrize(
    ("error", "expected_delays"),
    [
        (SessionClosedError("gone", ""), [0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30]),
        (SessionClosedError("hot", "", 20), [20] * 7 + [25.6, 30]),
        (SessionClosedError("full", "", 2), [2] * 10),
        (SessionClosedError("fault", ""), [60, 120, 240, 480, 960, 1920, 3600, 3600]),
    ],
)
def test_delays_follow_the_reason_with_up_to_a_quarter_of_jitter(backoff, error, expected_delays):
    for expected in expected_delays:
        assert expected <= record_and_get_delay(backoff, error) <= 1.25 * expected


def test_only_a_new_reason_is_reported_as_new(backoff):
    reasons = ["gone", "gone", "hot", "hot", "gone"]
    results = [backoff.record_failure("peer", "", SessionClosedError(r, ""), 0) for r in reasons]
    assert results == [True, False, True, False, True]


def test_entry_ends_with_time_success_or_a_change_of_the_holder(backoff):
    delay = record_and_get_delay(backoff, SessionClosedError("unsupported", "bad operator"))
    entry = backoff.get_active_entry("peer", "state", 1)
    assert (entry.is_persistent, entry.detail) == (True, "bad operator")
    assert backoff.get_seconds_to_next_expiry(0, 10) == delay - 10
    assert backoff.get_active_entry("peer", "state", delay) is None
    assert backoff.get_active_entry("peer", "restarted", 1) is None
    backoff.record_success("peer")
    assert backoff.get_active_entry("peer", "state", 1) is None


def test_old_failures_do_not_lengthen_the_delay(backoff):
    for _ in range(5):
        record_and_get_delay(backoff, SessionClosedError("gone", ""))
    assert record_and_get_delay(backoff, SessionClosedError("gone", ""), now=1000) <= 0.25
