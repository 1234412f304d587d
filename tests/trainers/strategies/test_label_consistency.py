"""Detecting holders whose labels contradict the others'."""

import numpy as np
import pytest

from opl.trainers.strategies.label_consensus import HolderLabelMean, LabelConsensus
from tests.trainers.strategies.fake_learner import FakeLearnerContext

LABELS = ["coat", "trouser"]
CORRECT_MEANS = {"a": [0, 0], "b": [1, 0]}
SWAPPED_MEANS = {"a": [1, 0], "b": [0, 0]}


def find_conflicts(**means_by_holder):
    label_means = [
        HolderLabelMean(holder_id, label, 100, np.array(mean, float))
        for holder_id, means in means_by_holder.items()
        for label, mean in means.items()
    ]
    return LabelConsensus(label_means, (), lambda rows: rows).assess_holders(())


async def test_peer_with_swapped_labels_is_downweighted_and_excluded_from_training(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=0)
    learner.add_neighbour(LABELS, count=30)
    learner.add_neighbour(LABELS, count=30, start=30)
    mislabelled = learner.add_neighbour(LABELS, count=300, start=60, label_names=LABELS[::-1])
    await learner.run_until_settled()
    assert list(learner.label_conflicts) == [mislabelled.name]
    assert "on this peer resembles" in learner.label_conflicts[mislabelled.name]
    assert learner.evaluate_served_model(LABELS).accuracy > 0.9
    learner.set_options(max_steps=5)
    await learner.run_until_settled()
    assert "gradient" not in mislabelled.requests


async def test_external_summary_has_no_vote(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=0)
    external = learner.add_neighbour(LABELS, count=30)
    learner.restart_strategy(external_holder_ids={external.name})
    learner.add_neighbour(LABELS, count=30, start=30)
    learner.add_neighbour(LABELS, count=300, start=60, label_names=LABELS[::-1])
    await learner.run_until_settled()
    assert not learner.label_conflicts


def test_swapped_labels_conflict_with_two_other_holders():
    conflicts = find_conflicts(first=CORRECT_MEANS, second=CORRECT_MEANS, third=SWAPPED_MEANS)
    assert conflicts["third"] == "label a on this peer resembles b on other nodes"


def test_one_holder_against_another_is_inconclusive():
    assert find_conflicts(first=CORRECT_MEANS, second=SWAPPED_MEANS) == {}


def test_uniform_shift_of_all_means_is_not_a_conflict():
    shifted_means = {"a": [0.9, 3], "b": [1.9, 3]}
    conflicts = find_conflicts(first=CORRECT_MEANS, second=CORRECT_MEANS, third=shifted_means)
    assert not any(conflicts.values())


def test_swap_with_label_that_no_other_holder_has_is_a_conflict():
    swapped_means = {"a": [0, 2], "c": [0, 0]}
    conflicts = find_conflicts(first=CORRECT_MEANS, second=CORRECT_MEANS, third=swapped_means)
    assert conflicts["third"] == "label c on this peer resembles a on other nodes"


def create_camera_means(seed, scene_deviation):
    """Return the means of 8 cameras, with 3 of 6 labels each, and a scene for each mean."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(6, 200))
    return {
        f"camera{index}": {
            str(label): centres[label] + background + rng.normal(0, scene_deviation, 200)
            for label in (index + np.arange(3)) % 6
        }
        for index, background in enumerate(rng.normal(0, 2 * scene_deviation, (8, 200)))
    }


@pytest.mark.parametrize("scene_deviation", [0.5, 1, 3, 10])
def test_different_cameras_are_not_in_conflict(scene_deviation):
    for seed in range(5):
        assert not any(find_conflicts(**create_camera_means(seed, scene_deviation)).values())


def test_swap_is_found_among_different_cameras():
    means_by_holder = create_camera_means(0, scene_deviation=1)
    means = means_by_holder["camera2"]
    means["2"], means["3"] = means["3"], means["2"]
    conflicts = find_conflicts(**means_by_holder)
    assert [holder_id for holder_id, conflict in conflicts.items() if conflict] == ["camera2"]
