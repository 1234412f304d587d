"""The assignment of tree nodes to boards."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from opl.daemon.tree.placement import BoardCapacity, TreeNodeRequirements, compute_placement
from opl.protocol.errors import UnavailableError

NODES = {
    "root": TreeNodeRequirements(6, 10),
    "left": TreeNodeRequirements(1, 50),
    "right": TreeNodeRequirements(1, 50),
}


def create_boards(*speeds, memory_bytes=1000):
    return {f"b{index}": BoardCapacity(speed, memory_bytes) for index, speed in enumerate(speeds)}


def create_equal_nodes(names):
    return {name: TreeNodeRequirements(1, 10) for name in names}


def compute_max_time(placement, nodes, boards):
    """Return the busiest board's time for each sample that enters the tree."""
    return max(
        sum(placement[node].get(board, 0) * nodes[node].compute_cost for node in nodes)
        / capacity.speed
        for board, capacity in boards.items()
    )


def test_busy_root_is_replicated_and_a_balanced_tree_is_not():
    boards = create_boards(1, 1, 1, 1)
    placement = compute_placement(NODES, boards, {}, {})
    assert len(placement["root"]) > 2
    assert compute_max_time(placement, NODES, boards) == pytest.approx(2, rel=0.03)
    placement = compute_placement(create_equal_nodes("abcd"), boards, {}, {})
    assert sorted(board for replicas in placement.values() for board in replicas) == list(boards)


def test_memory_takes_precedence_over_speed():
    boards = {"fast": BoardCapacity(10, 20), "slow": BoardCapacity(1, 100)}
    assert compute_placement(NODES, boards, {}, {}) == {
        "root": {"fast": pytest.approx(1)},
        "left": {"slow": pytest.approx(1)},
        "right": {"slow": pytest.approx(1)},
    }
    boards = {"fast": BoardCapacity(10, 100), "slow": BoardCapacity(1, 10)}
    assert compute_placement(NODES, boards, {}, {})["root"].keys() == {"slow"}
    with pytest.raises(UnavailableError, match="memory left that right needs"):
        compute_placement(NODES, create_boards(1, memory_bytes=70), {}, {})


def test_only_the_nodes_of_a_lost_board_move():
    previous = {"a": ["b2"], "b": ["b0"], "c": ["lost"]}
    placement = compute_placement(create_equal_nodes("abc"), create_boards(1, 1, 1), previous, {})
    assert {node: list(boards) for node, boards in placement.items()} == previous | {"c": ["b1"]}


def test_pin_holds_while_its_board_is_present():
    assert list(compute_placement(NODES, create_boards(1, 9), {}, {"root": "b0"})["root"]) == ["b0"]
    assert list(compute_placement(NODES, create_boards(1), {}, {"root": "lost"})["root"]) == ["b0"]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.floats(0.01, 10), min_size=1, max_size=8),
    st.lists(st.floats(0.1, 10), min_size=1, max_size=8),
    st.sampled_from([20, 1000]),
)
def test_all_traffic_is_placed_within_memory_and_near_the_ideal(costs, speeds, memory_bytes):
    nodes = {str(index): TreeNodeRequirements(cost, 10) for index, cost in enumerate(costs)}
    boards = create_boards(*speeds, memory_bytes=memory_bytes)
    assume(10 * len(nodes) <= memory_bytes * len(boards))
    placement = compute_placement(nodes, boards, {}, {})
    assert all(sum(placement[node].values()) == pytest.approx(1) for node in nodes)
    for board in boards:
        assert sum(10 for replicas in placement.values() if board in replicas) <= memory_bytes
    if memory_bytes == 1000:
        assert compute_max_time(placement, nodes, boards) < 1.1 * sum(costs) / sum(speeds)
