"""The selection of the `auto` strategy's state."""

from dataclasses import replace

import pytest

from opl.trainers.strategies.auto_states import AutoSnapshot, AutoState, select_state
from opl.trainers.strategies.interface import DataHolder

PEER = DataHolder("peer", "peer", "peer", {"coat": 10}, data_version="1", is_available=True)
READY_TO_TRAIN = AutoSnapshot(
    is_trainable=True,
    fits_in_memory=True,
    covers_all_labels=True,
    has_brief_contact=False,
    has_new_data=True,
)
PARTIAL_WORK_DUE = {"is_pending_trunk_due": True, "is_partial_round_due": True}


def test_states_apply_in_order_of_priority():
    snapshot = replace(READY_TO_TRAIN, has_brief_contact=True)
    assert select_state(snapshot) is AutoState.TRAIN_JOINTLY
    for changes, expected_state in [
        ({"is_plan_new": True}, AutoState.WAIT_FOR_PLANS),
        ({"leader": PEER}, AutoState.FOLLOW_LEADER),
        ({"offering_peers": (PEER,)}, AutoState.ADOPT_MODEL),
        ({"unavailable_labels": ("coat",)}, AutoState.WAIT_FOR_HOLDER),
        ({"is_partial_round_due": True}, AutoState.TRAIN_PARTIAL_ROUND),
        ({"is_pending_trunk_due": True}, AutoState.CHECK_PENDING_TRUNK),
        ({"is_trainable": False}, AutoState.IDLE),
    ]:
        snapshot = replace(snapshot, **changes)
        assert select_state(snapshot) is expected_state


@pytest.mark.parametrize(
    ("changes", "expected_state"),
    [
        ({}, AutoState.TRAIN_JOINTLY),
        ({"covers_all_labels": False}, AutoState.CHECK_PENDING_TRUNK),
        ({"has_brief_contact": True}, AutoState.CHECK_PENDING_TRUNK),
        ({"covers_all_labels": False, "fits_in_memory": False}, AutoState.IDLE),
    ],
)
def test_partial_training_needs_missing_label_or_brief_contact(changes, expected_state):
    assert select_state(replace(READY_TO_TRAIN, **PARTIAL_WORK_DUE, **changes)) is expected_state


def test_missing_label_prevents_joint_training_and_adoption():
    snapshot = replace(READY_TO_TRAIN, covers_all_labels=False, offering_peers=(PEER,))
    assert select_state(snapshot) is AutoState.IDLE


@pytest.mark.parametrize("changes", [{"has_new_data": False}, {"fits_in_memory": False}])
def test_node_that_does_not_train_only_adopts(changes):
    snapshot = replace(READY_TO_TRAIN, leader=PEER, is_plan_new=True, **changes)
    assert select_state(snapshot) is AutoState.IDLE
    assert select_state(replace(snapshot, unavailable_labels=("coat",))) is AutoState.IDLE
    assert select_state(replace(snapshot, offering_peers=(PEER,))) is AutoState.ADOPT_MODEL


def test_unreadable_local_data_allows_trunk_change_only_for_new_data():
    snapshot = replace(READY_TO_TRAIN, is_local_data_unreadable=True, **PARTIAL_WORK_DUE)
    assert select_state(replace(snapshot, has_brief_contact=True)) is AutoState.TRAIN_JOINTLY
    assert select_state(replace(snapshot, covers_all_labels=False)) is AutoState.IDLE
    snapshot = replace(snapshot, offering_peers=(PEER,))
    assert select_state(snapshot) is AutoState.ADOPT_MODEL
    assert select_state(replace(snapshot, has_new_data=False)) is AutoState.IDLE
