"""The session state machine, with both sides run against each other."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.protocol import messages as m
from opl.protocol.limits import SHARD_BYTES
from opl.protocol.parser import parse_message
from opl.protocol.session import ProtocolViolationError, SessionPhase, SessionStateMachine
from tests.protocol.example_messages import (
    ENCOUNTER_MESSAGES,
    FIRST_DIGEST,
    LEARNER,
    MANIFEST,
    NEIGHBOUR,
    PRESENCE_MESSAGES,
    SECOND_DIGEST,
)

ACCEPTED, ANNOUNCED, REQUESTED, LOADED = (ENCOUNTER_MESSAGES[:count] for count in (2, 3, 4, 7))
CANDIDATE_STEPS = [
    *ENCOUNTER_MESSAGES,
    *((role.opposite, message) for role, message in ENCOUNTER_MESSAGES),
]
DETERMINISTIC = settings(derandomize=True, database=None, deadline=None, max_examples=40)


def replay_steps(steps):
    """Apply `steps` on both sides, through JSON for the receiver. Return the neighbour's side."""
    sides = {LEARNER: SessionStateMachine(), NEIGHBOUR: SessionStateMachine()}
    for sender, message in steps:
        sides[sender].apply_message(sender, message)
        sides[sender.opposite].apply_message(sender, parse_message(message.model_dump_json()))
        assert sides[LEARNER].phase is sides[NEIGHBOUR].phase
    return sides[NEIGHBOUR]


def is_allowed(steps):
    session = SessionStateMachine()
    try:
        for step in steps:
            session.apply_message(*step)
    except ProtocolViolationError:
        return False
    return True


def test_complete_encounter_is_allowed():
    assert replay_steps(ENCOUNTER_MESSAGES[:-1]).phase is SessionPhase.READY
    assert replay_steps(ENCOUNTER_MESSAGES).phase is SessionPhase.CLOSED


def test_either_side_may_close_in_any_phase_and_no_message_may_follow():
    for count, step in enumerate(ENCOUNTER_MESSAGES[:-1]):
        for role in (LEARNER, NEIGHBOUR):
            closed = [*ENCOUNTER_MESSAGES[:count], (role, m.CloseMessage(reason="hot"))]
            assert replay_steps(closed).phase is SessionPhase.CLOSED
            assert not is_allowed([*closed, step])


@pytest.mark.parametrize(
    ("history", "sender", "message", "expected_error"),
    [
        (
            [],
            NEIGHBOUR,
            m.InvitationMessage(labels=("cat",)),
            "sent invite while the session was new",
        ),
        ([], LEARNER, m.InvitationMessage(labels=("cat",), payload=1), "oversized"),
        (ACCEPTED, LEARNER, m.EvaluationRequest(), "before any model"),
        (ACCEPTED, LEARNER, PRESENCE_MESSAGES[1], "sent hello"),
        (ANNOUNCED, NEIGHBOUR, m.ShardRequest(digests=("0" * 64,)), "does not list"),
        (REQUESTED, LEARNER, m.ShardMessage(digest=MANIFEST.digests[2]), "not requested"),
        (ENCOUNTER_MESSAGES[:5], LEARNER, m.ShardMessage(digest=FIRST_DIGEST), "not requested"),
        (
            REQUESTED,
            LEARNER,
            m.ShardMessage(digest=FIRST_DIGEST, payload=SHARD_BYTES + 1),
            "oversized",
        ),
        (REQUESTED, LEARNER, m.ShardMessage(digest=FIRST_DIGEST, more=True), "empty piece"),
        (
            [*REQUESTED, (LEARNER, m.ShardMessage(digest=FIRST_DIGEST, payload=1, more=True))],
            LEARNER,
            m.ShardMessage(digest=SECOND_DIGEST),
            "before finishing",
        ),
        (LOADED, LEARNER, m.EvaluationRequest(payload=MANIFEST.size_bytes + 1), "oversized"),
        (LOADED, NEIGHBOUR, m.UpdateReply(loss=0), "sent update while the session was ready"),
    ],
)
def test_violation_closes_the_session_and_names_the_violator(
    history, sender, message, expected_error
):
    session = replay_steps(history)
    with pytest.raises(ProtocolViolationError, match=expected_error) as caught:
        session.apply_message(sender, message)
    assert caught.value.violator is sender
    assert caught.value.reason == "fault"
    assert session.phase is SessionPhase.CLOSED


def test_repeatedly_damaged_shard_is_a_violation_by_its_sender():
    retry_steps = [
        (NEIGHBOUR, m.ShardRequest(digests=(SECOND_DIGEST,))),
        (LEARNER, m.ShardMessage(digest=SECOND_DIGEST)),
    ]
    assert is_allowed([*ANNOUNCED, *retry_steps * 5, (NEIGHBOUR, m.ShardRequest(digests=()))])
    with pytest.raises(ProtocolViolationError, match="the learner keeps sending a damaged shard"):
        replay_steps(ANNOUNCED + retry_steps * 6)


@DETERMINISTIC
@given(st.lists(st.integers(0, 99), min_size=4, max_size=14))
def test_random_walk_has_one_allowed_sender_and_one_reply_per_request(choices):
    history = []
    for choice in choices:
        allowed_steps = [
            step
            for step in CANDIDATE_STEPS
            if not isinstance(step[1], m.CloseMessage) and is_allowed([*history, step])
        ]
        assert len({sender for sender, _ in allowed_steps}) == 1
        history.append(allowed_steps[choice % len(allowed_steps)])
    replay_steps(history)
    for (_, first), (sender, second) in pairwise(history):
        is_reply = isinstance(second, m.ComputeReply) and sender is NEIGHBOUR
        assert isinstance(first, m.ComputeRequest) == is_reply
