"""Parsing and validation of wire messages."""

import json

import pytest

from opl.protocol import limits
from opl.protocol import messages as m
from opl.protocol.errors import SessionClosedError
from opl.protocol.parser import parse_message
from tests.protocol.example_messages import ENCOUNTER_MESSAGES, LABEL_METRICS, PRESENCE_MESSAGES

MESSAGES_BY_TYPE = {
    message.type: message
    for message in (*PRESENCE_MESSAGES, *(message for _, message in ENCOUNTER_MESSAGES))
}


def dump_with_fields(wire_type, **fields):
    return json.dumps(MESSAGES_BY_TYPE[wire_type].model_dump(mode="json") | fields)


@pytest.mark.parametrize("wire_type", MESSAGES_BY_TYPE)
def test_message_round_trips_and_unknown_field_is_ignored(wire_type):
    assert parse_message(dump_with_fields(wire_type, later=[1])) == MESSAGES_BY_TYPE[wire_type]


def test_parsing_normalises_labels():
    assert parse_message(dump_with_fields("invite", labels=[" Cat", "07"])).labels == ("cat", "7")


@pytest.mark.parametrize(
    ("wire_type", "field", "value"),
    [
        ("hello", "port", 0),
        ("invite", "labels", []),
        ("invite", "labels", list(map(str, range(limits.MAX_LABELS + 1)))),
        ("profile", "labels", {"cat": -1}),
        ("shard", "digest", "../node.key"),
        ("shard", "digest", "0" * 64 + "\n"),
        ("shard", "payload", -1),
        ("gradient", "batch", limits.MIN_BATCH_SIZE - 1),
        ("gradient", "batch", limits.MAX_BATCH_SIZE + 1),
        ("gradient", "shares", {"cat": 0}),
        ("train", "epochs", limits.MAX_EPOCHS + 1),
        ("update", "loss", float("nan")),
        ("close", "retry_after", 1e9),
        ("evaluated", "labels", {"cat": LABEL_METRICS.model_dump() | {"correct": 11}}),
    ],
)
def test_out_of_range_value_is_a_fault_that_names_the_field(wire_type, field, value):
    with pytest.raises(SessionClosedError, match=f"bad message: {wire_type}.{field}") as caught:
        parse_message(dump_with_fields(wire_type, **{field: value}))
    assert caught.value.reason == "fault"


@pytest.mark.parametrize("text", [b"", b"\xff", b"[]", b'{"type": "exec"}', b"[" * 999])
def test_malformed_message_is_a_fault(text):
    with pytest.raises(SessionClosedError, match="bad message"):
        parse_message(text)


def test_close_message_clamps_detail_and_retry_delay():
    message = m.CloseMessage.from_error(
        SessionClosedError("hot", "x" * 5000, retry_after_seconds=1e9)
    )
    error = parse_message(message.model_dump_json()).to_error()
    assert (error.reason, len(str(error)), error.retry_after_seconds) == ("hot", 1000, 86_400)


def test_label_metrics_add_elementwise():
    total = LABEL_METRICS + LABEL_METRICS
    assert (total.count, total.correct, set(total.losses)) == (20, 14, {3.0})
