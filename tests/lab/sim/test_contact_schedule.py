"""Merging contacts, the mobility models, and reading a trace."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.lab.scenario import SimulationSettings
from opl.lab.sim import contact_schedule
from opl.lab.sim.contact_schedule import (
    generate_mobility_contacts,
    merge_contacts,
    read_contact_trace,
)
from opl.protocol.errors import InvalidInputError

NODE_NAMES = ["shed", "Van", "node3"]


def expand_to_seconds(contacts):
    """Return the set of (second, a, b), with a < b, that `contacts` cover."""
    return {
        (second, *sorted((a, b)))
        for start, end, a, b in contacts
        for second in range(int(start), int(end))
    }


def write_trace(directory, text):
    path = directory / "trace.csv"
    path.write_text(text, "utf-8")
    return path


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 12), st.integers(0, 12), st.integers(0, 1), st.integers(2, 3))
    )
)
def test_merged_contacts_cover_same_time_and_never_touch(rows):
    contacts = merge_contacts(*np.array(rows).reshape(-1, 4).T)
    assert expand_to_seconds(contacts.tolist()) == expand_to_seconds(rows)
    for earlier, later in itertools.combinations(contacts, 2):
        assert earlier["start"] <= later["start"]
        if (earlier["a"], earlier["b"]) == (later["a"], later["b"]):
            assert earlier["end"] < later["start"]


@pytest.mark.parametrize("mobility_model", ["waypoint", "levy"])
def test_moving_nodes_are_in_contact_exactly_while_in_range(mobility_model, monkeypatch):
    monkeypatch.setattr(contact_schedule, "_POSITIONS_PER_CHUNK", 700)
    sim_settings = SimulationSettings(
        contacts=mobility_model, duration=1500, side=100, range=20, speed=2, pause=5
    )

    def compute_trajectory(node_index):
        rng = np.random.default_rng([3, node_index])
        return next(contact_schedule._iter_positions(sim_settings, rng, sim_settings.duration))

    contacts = generate_mobility_contacts(sim_settings, 6, seed=3)
    trajectories = np.array([compute_trajectory(node_index) for node_index in range(6)])
    expected_seconds = {
        (second, a, b)
        for a, b in itertools.combinations(range(6), 2)
        for second in np.flatnonzero(abs(trajectories[a] - trajectories[b]) <= 20)
    }
    assert len(contacts) > 20
    assert expand_to_seconds(contacts.tolist()) == expected_seconds
    coordinates = trajectories.view(float)
    assert 0 <= coordinates.min() < coordinates.max() <= 100
    assert 2 < abs(np.diff(trajectories)).max() <= 3.001
    assert generate_mobility_contacts(sim_settings, 6, seed=4).tolist() != contacts.tolist()


def test_duration_is_limited_by_node_count():
    with pytest.raises(InvalidInputError, match="at most 20000 for 10000 nodes, got 86400"):
        generate_mobility_contacts(SimulationSettings(contacts="levy", duration=86_400), 10_000, 0)


def test_single_node_has_no_contacts():
    contacts = generate_mobility_contacts(SimulationSettings(contacts="levy", duration=10), 1, 0)
    assert len(contacts) == 0


@pytest.mark.parametrize(
    "text",
    [
        "start,end,a,b\n0,60.5,shed,van\n1200,1300,van,node3\n",
        "\ufeffSurvey\r\n\r\n B ;A;End;Start;note\r\n3;2;1.400;1.300;x\r\nVAN;1;160,5;100;\r\n",
        "start,end,a,b\n0,40,1,2\n30,60.5,2,1\n9,9,1,3\n1200,1300,2.0,03\n",
        "start\tend\ta\tb\n2025-01-31 14:00:00\t2025-01-31T14:01:00.500Z\t1\t2\n"
        "2025-01-31 15:20:00+01:00\t2025-01-31 14:21:40\t2\t3\n",
    ],
)
def test_trace_dialects_give_same_contacts(tmp_path, text):
    contacts = read_contact_trace(write_trace(tmp_path, text), NODE_NAMES)
    assert contacts.tolist() == [(0, 60.5, 0, 1), (1200, 1300, 1, 2)]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "no rows"),
        ("start,end,a,b\n", "no contacts"),
        ("start,stop,a,b\n0,1,1,2\n", "no column end"),
        ("start,end,a,b\n0,1,1,2\n0,1,0,2\n", "line 3: the scenario has no node '0'"),
        ("start,end,a,b\n5,1,1,2\n", "line 2: the contact ends before"),
        ("start,end,a,b\n0,1,van,2\n", "line 2: a and b are the same node"),
        ("start,end,a,b\n0,1,2\n", "line 2: row has 3 cells, expected 4"),
        ("start,end,a,b\n0,inf,1,2\n", "line 2: 'inf' is neither"),
        ("start,end,a,b\n01/02/2025 10:00,1,1,2\n", "is neither seconds nor"),
        ("start;end;a;b\n0;1.500;1;2\n", "could be 1.5 or 1500"),
        ("start,end,a,b\n0,1e12,1,2\n", "over a year"),
    ],
)
def test_invalid_trace_is_rejected_with_cause(tmp_path, text, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        read_contact_trace(write_trace(tmp_path, text), NODE_NAMES)


def test_duplicate_node_names_are_rejected(tmp_path):
    path = write_trace(tmp_path, "start,end,a,b\n0,1,1,2\n")
    with pytest.raises(InvalidInputError, match="two nodes of the scenario are named 'Van'"):
        read_contact_trace(path, ["van", "Van"])
