"""Tests of finding a column that a peer measures in another unit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.protocol.schema import DataSchema
from opl.trainers.data.inventory_builder import add_column_scaling
from opl.trainers.data.units import describe_unit_mismatches

# The mean and the deviation of each column.
IDLE = {"acc_x": (0, 0.002), "acc_y": (0, 0.002), "acc_z": (1, 0.002), "gyro_z": (0, 0.01)}
RUNNING = {"acc_x": (0, 0.3), "acc_y": (0.1, 0.2), "acc_z": (1, 0.4), "gyro_z": (0, 0.6)}
ROOM = {"temperature": (21, 1.5), "humidity": (45, 5), "voltage": (3.3, 0.1)}


def create_schema(statistics):
    means, deviations = np.transpose(list(statistics.values()))
    rows = np.random.default_rng(0).normal(means, deviations, (500, len(means)))
    schema = DataSchema(kind="rows", shape=(len(means),), columns=tuple(statistics))
    return add_column_scaling(schema, rows)


def convert_columns(statistics, prefix, factor, offset=0):
    return statistics | {
        name: (mean * factor + offset, deviation * factor)
        for name, (mean, deviation) in statistics.items()
        if name.startswith(prefix)
    }


def describe_mismatches(local, peer, local_labels="a", peer_labels="b"):
    schemas = create_schema(local), create_schema(peer)
    return "; ".join(describe_unit_mismatches(*schemas, local_labels, peer_labels))


@pytest.mark.parametrize(
    ("local", "peer", "column", "local_unit", "peer_unit"),
    [
        (RUNNING, convert_columns(RUNNING, "acc", 9.81), "acc_z", "g", "m/s²"),
        (IDLE, convert_columns(RUNNING, "acc", 9.81), "acc_z", "g", "m/s²"),
        (RUNNING, convert_columns(IDLE, "acc", 1000), "acc_z", "g", "mg"),
        (RUNNING, convert_columns(RUNNING, "gyro", 57.3), "gyro_z", "radians", "degrees"),
        (ROOM, convert_columns(ROOM, "temp", 1.8, 35), "temperature", "Celsius", "Fahrenheit"),
        (ROOM, convert_columns(ROOM, "temp", 1, 273.15), "temperature", "Celsius", "Kelvin"),
    ],
)
def test_other_unit_is_named_on_both_nodes(local, peer, column, local_unit, peer_unit):
    description = describe_mismatches(local, peer)
    assert repr(column) in description
    assert description.endswith(f"in {peer_unit} there, and in {local_unit} here")
    assert describe_mismatches(peer, local).endswith(f"{local_unit} there, and in {peer_unit} here")


def test_unit_prefix_is_named_if_the_labels_are_equal():
    millivolts = convert_columns(ROOM, "voltage", 1000)
    assert "'voltage' seems to be about 1000" in describe_mismatches(ROOM, millivolts, "ab", "ab")
    assert not describe_mismatches(ROOM, millivolts)


@pytest.mark.parametrize("gain", [1, 3, 9.81, 57.3, 1000])
@pytest.mark.parametrize("peer_labels", ["a", "b"])
def test_running_machine_beside_an_idle_one_is_not_reported(gain, peer_labels):
    running = {name: (mean, deviation * gain) for name, (mean, deviation) in IDLE.items()}
    temperature = (70, 2) if gain > 4 else (25, 1)  # 70 is also the idle value in Fahrenheit
    local, peer = IDLE | {"temp": (21, 1)}, running | {"temp": temperature}
    assert not describe_mismatches(local, peer, peer_labels=peer_labels)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(*[st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=5)] * 2)
def test_any_peer_schema_gives_sentences_about_columns(centres, spreads):
    local = create_schema(RUNNING | {"temp": (21, 1)})
    peer = local.model_copy(update={"centre": tuple(centres), "spread": tuple(spreads)})
    sentences = describe_unit_mismatches(local, peer, "ab", "ab")
    assert all(sentence.startswith("column") for sentence in sentences)
