"""The rules of tree sessions and routes."""

import pytest

from opl.protocol import messages as m
from opl.protocol import tree as t
from opl.protocol.parser import parse_message
from opl.protocol.session import ProtocolViolationError, SessionRole, SessionStateMachine

LEAF = t.TreeRouteNode(model="0" * 64, board="a" * 24)
OPENING_MESSAGES = [t.TreeSessionRequest(), t.TreeSessionReply(memory=1)]


def build_batch(number, payload=1):
    return t.ClassifyBatchRequest(number=number, count=1, first=True, stop=LEAF, payload=payload)


def apply_message(session, message):
    is_reply = isinstance(message, t.TreeSessionReply | t.ClassifyBatchReply | m.AcceptMessage)
    session.apply_message(
        SessionRole.NEIGHBOUR if is_reply else SessionRole.LEARNER,
        parse_message(message.model_dump_json()),
    )


@pytest.mark.parametrize(
    "messages",
    [
        [build_batch(0)],
        [t.TreeSessionRequest(), build_batch(0)],
        [m.InvitationMessage(labels=("a",)), m.AcceptMessage(), build_batch(0)],
        [*OPENING_MESSAGES, m.ModelOfferRequest()],
        [*OPENING_MESSAGES, t.PrepareModelRequest()],
        [*OPENING_MESSAGES, build_batch(0, t.MAX_BATCH_BYTES + 1)],
        [*OPENING_MESSAGES, build_batch(0), build_batch(0)],
        [
            *OPENING_MESSAGES,
            *map(build_batch, range(t.MAX_PENDING_BATCHES)),
            t.ClassifyBatchReply(number=2),
            build_batch(8),
            build_batch(9),
        ],
        [
            *OPENING_MESSAGES,
            build_batch(0),
            t.ClassifyBatchReply(number=0),
            t.ClassifyBatchReply(number=0),
        ],
        [*OPENING_MESSAGES, build_batch(0), t.ClassifyBatchReply(number=0, payload=10_000)],
    ],
)
def test_last_message_is_a_violation(messages):
    session = SessionStateMachine()
    for message in messages[:-1]:
        apply_message(session, message)
    with pytest.raises(ProtocolViolationError):
        apply_message(session, messages[-1])


def test_route_with_unmatched_branch_or_too_many_nodes_is_rejected():
    with pytest.raises(ValueError, match="branches must use each of its 1 children"):
        t.TreeRouteNode(**{**dict(LEAF), "branches": (0, 1), "children": (LEAF,)})
    route = LEAF.model_dump()
    for _ in range(t.MAX_TREE_NODES):
        route = {**route, "branches": [0], "children": [route]}
    with pytest.raises(ValueError, match="at most 64 nodes"):
        t.TreeRouteNode.model_validate(route)
