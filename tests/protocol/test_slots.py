"""Allocation of a neighbour's session slots."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.protocol.errors import SessionClosedError
from opl.protocol.limits import MAX_SESSIONS, SESSION_LEASE_SECONDS
from opl.protocol.session import SLOT_RETRY_SECONDS, SessionSlots


def is_granted(request_slot, learner_id, now):
    try:
        request_slot(learner_id, now)
    except SessionClosedError:
        return False
    return True


@pytest.fixture
def full_slots():
    slots = SessionSlots()
    for index in range(MAX_SESSIONS):
        slots.acquire_slot(f"holder{index}", 0)
    return slots


def test_learner_over_capacity_is_refused_with_retry_delay(full_slots):
    with pytest.raises(SessionClosedError, match="all 8 sessions") as caught:
        full_slots.acquire_slot("ninth", 0)
    assert (caught.value.reason, caught.value.retry_after_seconds) == ("full", SLOT_RETRY_SECONDS)


def test_released_slot_goes_to_the_first_queued_learner(full_slots):
    assert not any(
        is_granted(full_slots.acquire_slot, learner_id, 0)
        for learner_id in ("first", "second", "first")
    )
    full_slots.release_slot("holder0")
    grants = [
        is_granted(full_slots.acquire_slot, learner_id, SLOT_RETRY_SECONDS)
        for learner_id in ("late", "second", "first")
    ]
    assert grants == [False, False, True]


def test_queue_entry_expires_without_retry(full_slots):
    assert not is_granted(full_slots.acquire_slot, "gone", 0)
    full_slots.release_slot("holder0")
    assert is_granted(full_slots.acquire_slot, "late", 10 * SLOT_RETRY_SECONDS)


def test_only_expired_leases_yield_and_only_one_per_waiting_learner(full_slots):
    assert not is_granted(full_slots.acquire_slot, "early", 0)
    assert is_granted(full_slots.renew_lease, "holder0", SLOT_RETRY_SECONDS)
    expired_time = 10 * SESSION_LEASE_SECONDS
    assert is_granted(full_slots.renew_lease, "holder0", expired_time)
    assert not is_granted(full_slots.acquire_slot, "waiter", expired_time)
    assert [
        is_granted(full_slots.renew_lease, f"holder{index}", expired_time) for index in range(3)
    ] == [False, True, True]
    assert not is_granted(full_slots.acquire_slot, "holder0", expired_time)
    assert is_granted(full_slots.acquire_slot, "waiter", expired_time)


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(st.integers(9, 24), st.randoms(use_true_random=True))
def test_capacity_is_never_exceeded_and_no_learner_starves(learner_count, rng):
    slots = SessionSlots()
    holders = set()
    served = set()
    learner_ids = list(map(str, range(learner_count)))
    duration_seconds = 3 * (SESSION_LEASE_SECONDS + 3 * SLOT_RETRY_SECONDS)
    for tick in range(int(duration_seconds / SLOT_RETRY_SECONDS)):
        for learner_id in rng.sample(learner_ids, learner_count):
            request_slot = slots.renew_lease if learner_id in holders else slots.acquire_slot
            if is_granted(request_slot, learner_id, tick * SLOT_RETRY_SECONDS):
                holders.add(learner_id)
            else:
                holders.discard(learner_id)
            served |= holders
            assert len(holders) <= MAX_SESSIONS
    assert served == set(learner_ids)
