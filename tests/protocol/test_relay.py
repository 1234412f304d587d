"""Signed documents: only the origin's own, unchanged document is accepted."""

import random

import pytest

from opl.protocol.certificates import NodeKey
from opl.protocol.documents import sign_document, verify_document
from opl.protocol.errors import InvalidInputError
from opl.protocol.relay import DataAnnouncement

KEY = NodeKey.generate_random()
ANNOUNCEMENT = DataAnnouncement(
    origin=KEY.node_id,
    counter=7,
    withdrawal_counter=3,
    data_version="1",
    labels={"cat": 30},
    name="shed",
)


def test_signed_announcement_round_trips():
    document = sign_document(ANNOUNCEMENT, KEY.pem)
    verify_document(document)
    assert DataAnnouncement.from_signed(document) == ANNOUNCEMENT


def test_document_signed_by_another_node_is_refused():
    document = sign_document(ANNOUNCEMENT, NodeKey.generate_random().pem)
    with pytest.raises(InvalidInputError, match="is signed by node"):
        verify_document(document)


@pytest.mark.parametrize("field", ["content", "key", "signature"])
def test_any_changed_character_is_refused(field):
    document = sign_document(ANNOUNCEMENT, KEY.pem)
    text, rng = getattr(document, field), random.Random(0)
    for index in range(len(text)):
        character = rng.choice("0123456789abcdef".replace(text[index], ""))
        changed = document.model_copy(update={field: text[:index] + character + text[index + 1 :]})
        with pytest.raises(InvalidInputError):
            verify_document(changed)
