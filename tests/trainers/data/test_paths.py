"""Encoding labels as directory names."""

import pytest
from hypothesis import example, given, reject, settings
from hypothesis import strategies as st

from opl.protocol.errors import InvalidInputError
from opl.trainers.data.paths import (
    decode_label_directory,
    encode_label_directory,
    is_ignored_name,
    validate_label,
)

SPECIAL_FRAGMENTS = st.sampled_from(
    [*"./\\%~$ é2Ff", "~$", "%2f", ".tmp", "thumbs.db", "@eadir", "lost+found", "__macosx"]
)


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(st.text() | st.lists(SPECIAL_FRAGMENTS | st.characters(), min_size=1).map("".join))
@example("./")
@example(".%")
@example("~$\\")
@example("..")
def test_every_valid_label_round_trips(text):
    try:
        label = validate_label(text)
    except InvalidInputError:
        reject()
    name = encode_label_directory(label)
    assert not set(name) & set("/\\")
    assert not is_ignored_name(name)
    assert decode_label_directory(name) == label


@pytest.mark.parametrize(
    ("label", "name"),
    [
        ("café", "café"),
        ("a/b\\c", "a%2Fb%5Cc"),
        ("100%", "100%25"),
        (".", "%2E"),
        ("../up", "%2E.%2Fu%70"),
        ("thumbs.db", "%74humbs.d%62"),
        ("/a~", "%2Fa%7E"),
    ],
)
def test_released_directory_names_are_unchanged(label, name):
    assert encode_label_directory(label) == name
    assert decode_label_directory(name) == label


def test_released_name_with_double_escape_keeps_its_label():
    """Release 0.1.0 wrote this name for `./`, and nodes have learned its samples as `.%2f`."""
    assert decode_label_directory("%2E%2%46") == ".%2f"
