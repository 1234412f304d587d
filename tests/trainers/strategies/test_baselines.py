"""The published strategies."""

import math

import numpy as np
import pytest

from opl.protocol.errors import SessionClosedError
from opl.trainers.strategies.baselines import OppclUpdateTable
from tests import fashion_mnist
from tests.trainers.strategies.fake_learner import LABEL_PAIRS, FakeLearnerContext


async def test_averaging_trains_once_on_each_neighbour(tmp_path):
    learner = FakeLearnerContext(tmp_path, strategy="average")
    neighbours = [learner.add_neighbour(labels) for labels in LABEL_PAIRS[:2]]
    await learner.run_until_settled()
    assert [neighbour.requests for neighbour in neighbours] == [["train"], ["train"]]
    assert set(learner.store.get_served_model().labels) == {*LABEL_PAIRS[0], *LABEL_PAIRS[1]}
    assert learner.evaluate_served_model(LABEL_PAIRS[1]).accuracy > 0.6


@pytest.mark.parametrize("strategy", ["oppcl-greedy", "oppcl-momentum"])
async def test_oppcl_learns_in_six_rounds_per_encounter(tmp_path, strategy):
    learner = FakeLearnerContext(tmp_path, strategy=strategy)
    neighbour = learner.add_neighbour(["trouser", "coat"])
    await learner.run_until_settled()
    assert neighbour.requests == ["gradient"] * 6
    learner.neighbours.clear()
    await learner.run_until_settled()
    learner.neighbours.append(neighbour)
    learner.add_neighbour(["t-shirt", "coat", "trouser"], start=60)
    await learner.run_until_settled()
    assert neighbour.requests == ["gradient"] * 12
    assert learner.store.get_served_model().labels == ("coat", "t-shirt", "trouser")
    assert learner.evaluate_served_model(["coat", "trouser"]).accuracy > 0.7


async def test_oppcl_skips_neighbour_below_similarity_threshold(tmp_path):
    goal = (fashion_mnist.LABELS[0], "a", "b", "c", "d")
    learner = FakeLearnerContext(tmp_path, strategy="oppcl-greedy", goal=goal)
    eligible_neighbour = learner.add_neighbour(fashion_mnist.LABELS, count=12)
    await learner.run_until_settled()
    assert eligible_neighbour.requests
    learner.set_options(goal=(*goal, "e"))
    ineligible_neighbour = learner.add_neighbour(fashion_mnist.LABELS[:2], count=12, start=20)
    await learner.run_until_settled()
    assert not ineligible_neighbour.requests


async def test_oppcl_keeps_rounds_completed_before_disconnection(tmp_path):
    def disconnect_at_third_request(request, payload):
        if len(neighbour.requests) == 3:
            raise SessionClosedError("gone", "the peer is out of range")
        return payload

    learner = FakeLearnerContext(tmp_path, strategy="oppcl-greedy")
    neighbour = learner.add_neighbour(["trouser", "coat"], tamper=disconnect_at_third_request)
    await learner.run_until_settled()
    assert learner.store.get_served_version().reason == "2 rounds with node1"


def test_update_table_keeps_maximal_label_sets_and_favours_missing_labels():
    table = OppclUpdateTable()
    updates = np.eye(4, dtype=np.float32)
    for labels, update in zip(["a", "ab", "b", "c"], updates, strict=True):
        table.add_update(frozenset(labels), update)
    # Two entries remain: ab averaged with b, and c.
    weight = math.exp(-7)
    expected = 6 * (weight * (updates[1] + updates[2]) / 2 + updates[3]) / (2 * (weight + 1))
    np.testing.assert_allclose(table.compute_step({"c"}), expected, rtol=1e-5)
