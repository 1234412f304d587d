"""Encoding and decoding of mDNS adverts, beacons and Bluetooth adverts."""

from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.protocol.advert import (
    BluetoothAdvert,
    MdnsAdvert,
    build_label_sketch,
    decode_beacon,
    encode_beacon,
)
from opl.protocol.errors import InvalidInputError
from opl.protocol.identity import FleetIdentity
from opl.protocol.limits import MAX_LABELS, MAX_SAMPLES_PER_LABEL

FLEET = FleetIdentity(bytes(range(32))).parameters
OTHER_FLEET = FleetIdentity(bytes(32)).parameters
NODE_ID = "abcdefgh" + "2" * 16
LABEL_COUNTS = st.dictionaries(
    st.text(min_size=1), st.integers(1, MAX_SAMPLES_PER_LABEL), max_size=60
)
DETERMINISTIC = settings(max_examples=50, deadline=None, derandomize=True, database=None)


def build_mdns_advert(label_counts):
    sketch = build_label_sketch(FLEET, label_counts)
    return MdnsAdvert(
        id="a" * 24, fleet=FLEET.tag, counter=2**64, kind="series", accepting=False, sketch=sketch
    )


@pytest.mark.parametrize("label_count", [0, 1, 30, 31, MAX_LABELS])
def test_mdns_advert_fits_one_packet_and_round_trips(label_count):
    advert = build_mdns_advert(
        {f"label {index}": MAX_SAMPLES_PER_LABEL for index in range(label_count)}
    )
    sizes = [len(f"{key}={value}".encode()) for key, value in advert.to_txt().items()]
    assert max(sizes) <= 255
    assert sum(sizes) + len(sizes) < 1300
    assert MdnsAdvert.from_txt({**advert.to_txt(), "later": "field"}) == advert


def test_sample_counts_are_rounded_and_readable_only_by_the_fleet():
    advert = build_mdns_advert({"cat": 300, "dog": 16, "fox": 15})
    counts = [advert.estimate_sample_count(FLEET, label) for label in ("cat", "dog", "fox", "owl")]
    assert counts == [256, 16, 8, 0]
    assert advert.estimate_sample_count(OTHER_FLEET, "cat") == 0


def test_sketch_keeps_the_labels_with_most_samples():
    advert = build_mdns_advert({str(index): 10 + index for index in range(500)})
    indices = [index for index in range(500) if advert.estimate_sample_count(FLEET, str(index))]
    assert indices == list(range(380, 500))


@pytest.mark.parametrize(
    "change",
    [
        {"id": "A"},
        {"id": None},
        {"f": "xy"},
        {"n": "-1"},
        {"a": "2"},
        {"l0": "z"},
        {"k": "k" * 17},
    ],
)
def test_invalid_txt_record_is_rejected(change):
    with pytest.raises(InvalidInputError, match="bad advert"):
        MdnsAdvert.from_txt(build_mdns_advert({"cat": 10}).to_txt() | change)


def test_truncated_sketch_entry_is_ignored():
    txt = build_mdns_advert({"cat": 10}).to_txt()
    truncated = MdnsAdvert.from_txt(txt | {"l0": txt["l0"][:-2]})
    assert truncated.estimate_sample_count(FLEET, "cat") == 0


@DETERMINISTIC
@given(LABEL_COUNTS, st.booleans())
def test_bluetooth_advert_fills_legacy_packet_and_has_no_false_negatives(label_counts, accepting):
    fields = BluetoothAdvert.from_label_counts(
        FLEET, NODE_ID, accepting, label_counts
    ).to_service_data()
    ((uuid, data),) = fields.items()
    assert 3 + 2 + len(UUID(uuid).bytes) + len(data) == 31
    advert = BluetoothAdvert.from_service_data(fields)
    assert (advert.short_id, advert.accepting) == ("abcdefgh", accepting)
    assert advert.belongs_to_fleet(FLEET) and not advert.belongs_to_fleet(OTHER_FLEET)
    assert all(advert.score_goal_coverage(FLEET, [label]) for label in label_counts)
    assert bool(advert.score_goal_coverage(FLEET, [])) == bool(label_counts)
    assert advert.score_goal_coverage(OTHER_FLEET, label_counts) == 0


@pytest.mark.parametrize(("label_count", "max_rate"), [(2, 0.02), (5, 0.08), (10, 0.2)])
def test_bluetooth_sketch_has_low_false_positive_rate(label_count, max_rate):
    false_positive_count = 0
    for trial in range(60):
        advert = BluetoothAdvert.from_label_counts(
            FLEET, NODE_ID, True, {f"{trial} {index}": 100 for index in range(label_count)}
        )
        false_positive_count += sum(
            bool(advert.score_goal_coverage(FLEET, [f"other {index}"])) for index in range(50)
        )
    assert false_positive_count / 3000 < max_rate


def test_bluetooth_sketch_hides_label_count_and_overlap_from_outsiders():
    node_ids = [letter * 24 for letter in "abcdefghijklmnopqrstuvwxyz"]
    for label_counts in ({}, {"cat": 600}, {str(index): 600 for index in range(200)}):
        sketches = {
            BluetoothAdvert.from_label_counts(FLEET, node_id, True, label_counts).sketch
            for node_id in node_ids
        }
        assert len(sketches) == len(node_ids)
        assert 34 < sum(sketch.bit_count() for sketch in sketches) / len(node_ids) < 42


@DETERMINISTIC
@given(st.uuids(), st.binary(max_size=40))
def test_foreign_packets_decode_to_none(uuid, content):
    fields = BluetoothAdvert.from_label_counts(FLEET, NODE_ID, True, {}).to_service_data()
    ((own_uuid, data),) = fields.items()
    foreign_fields = {str(uuid): data, own_uuid: data + b"x" + content}
    assert BluetoothAdvert.from_service_data(foreign_fields) is None
    beacon = encode_beacon(FLEET, NODE_ID, 4765)
    assert decode_beacon(FLEET, beacon) == (NODE_ID, 4765)
    assert decode_beacon(OTHER_FLEET, beacon) is decode_beacon(FLEET, content) is None
    assert decode_beacon(FLEET, beacon[:12] + b"\xff" + beacon[13:]) is None
    assert decode_beacon(FLEET, beacon[:-2] + bytes(2)) is None
