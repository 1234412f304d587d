"""The canonical spelling of labels."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.protocol.limits import MAX_LABEL_LENGTH
from opl.protocol.schema import normalise_label


@pytest.mark.parametrize(
    ("label", "spellings"),
    [
        ("café", [" CAFÉ\t", "cafe\u0301", "\xa0Café"]),
        ("strasse", ["Straße", "STRAẞE"]),
        ("7", ["07", "7.0", "+7", "７", "7."]),
        ("-7", ["-07.00"]),
        ("0", ["000", "-0", "-0.0"]),
    ],
)
def test_equivalent_spellings_normalise_to_one_label(label, spellings):
    assert set(map(normalise_label, spellings)) == {label}


@pytest.mark.parametrize("label", ["7.5", "70", "1e3", "007a", "-+7", "a b", "-"])
def test_canonical_labels_are_unchanged(label):
    assert normalise_label(label) == label


def test_length_limit_applies_to_the_canonical_form():
    assert normalise_label("e\u0301" * MAX_LABEL_LENGTH) == "é" * MAX_LABEL_LENGTH
    for text in ("", " \n", "a" * (MAX_LABEL_LENGTH + 1), "ß" * MAX_LABEL_LENGTH):
        with pytest.raises(ValueError, match="1 to 128 characters"):
            normalise_label(text)


def test_long_run_of_accents_is_rejected_quickly():
    start_time = time.process_time()
    with pytest.raises(ValueError, match="1 to 128 characters"):
        normalise_label("a" + "\u0301" * 50_000 + "\u0316" * 50_000)
    assert time.process_time() - start_time < 0.5


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("aİıẞǅΐﬁ①Ⅷ가ᅡ\u0301\u0345\xa8 +-.07", max_size=8))
def test_normalisation_is_idempotent(text):
    label = normalise_label(f"{text}0")
    assert normalise_label(label) == label
