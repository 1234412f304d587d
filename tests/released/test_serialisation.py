"""Released wire messages, adverts and stored records parse, and serialise to the same fields."""

import json

import pytest
from safetensors.numpy import load_file

from tests.released import internals
from tests.released.comparison import assert_compatible
from tests.released.harness import FIXTURES, load_fixture, read_stored_state

FRAMES = (FIXTURES / "messages.jsonl").read_text().splitlines()
ADVERTS = load_fixture("adverts.json")


@pytest.mark.parametrize("frame", FRAMES, ids=lambda frame: json.loads(frame)["type"])
def test_a_message_keeps_its_fields(frame):
    assert_compatible(json.loads(frame), json.loads(internals.reserialise_message(frame)))


def test_adverts_are_encoded_as_released():
    arguments = (ADVERTS[key] for key in ("token", "id", "labels", "port"))
    actual = internals.encode_adverts(*arguments, counter=7, kind="rows")
    assert actual == {key: ADVERTS[key] for key in actual}


def test_released_adverts_are_decoded():
    token, labels = ADVERTS["token"], ADVERTS["labels"]
    rounded_counts = {label: 1 << count.bit_length() - 1 for label, count in labels.items()}
    decoded = internals.decode_mdns_txt(token, ADVERTS["mdns_txt"], labels)
    assert decoded == (ADVERTS["id"], "rows", True, rounded_counts)
    assert internals.decode_beacon(token, ADVERTS["beacon"]) == (ADVERTS["id"], ADVERTS["port"])
    decoded = internals.decode_service_data(token, ADVERTS["bluetooth_service_data"])
    assert decoded == (ADVERTS["id"][:8], True, True)


def read_stored_json(node_directory, key, value):
    """The value of a checkpoint's key names a model blob, a state blob and a trunk."""
    if key not in ("checkpoint", "pupil", "trial1", "trial2", "trial3"):
        return value
    path = node_directory / "blobs" / value.split()[1]
    return load_file(path)["progress"].tobytes() if key == "checkpoint" else path.read_bytes()


def sort_sets(record):
    """These fields are sets, whose order in JSON is arbitrary."""
    sets = {"retracted", "labels", "company"}
    return {key: sorted(value) if key in sets else value for key, value in record.items()}


@pytest.mark.parametrize("key", internals.STORED_RECORD_TYPES)
def test_a_stored_record_keeps_its_fields(workspace, key):
    """Parsing ignores unknown fields, so a renamed field would be reset with no error."""
    texts = [
        read_stored_json(path.parent, key, state[key])
        for path in workspace.root.glob("*/opl.db")
        if key in (state := read_stored_state(path.parent))
    ]
    assert texts, f"no fixture node has the state key {key!r}"
    for text in texts:
        actual = json.loads(internals.reserialise_stored_record(key, text))
        assert_compatible(sort_sets(json.loads(text)), sort_sets(actual))
