"""Strategies on a board with too little memory for training."""

import pytest

from tests.trainers.strategies.fake_learner import FakeLearnerContext


async def test_auto_serves_solved_head_and_reports_memory_shortage(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=2)
    learner.total_memory_bytes = 200e6
    neighbour = learner.add_neighbour(["coat", "trouser"], count=20)
    pause = await learner.run_until_settled()
    assert "MB of memory, and the node has 200 MB" in pause.activity
    assert learner.store.get_served_model().labels == ("coat", "trouser")
    assert set(neighbour.requests) == {"summarise", "evaluate"}
    assert learner.training_status is None

    learner.total_memory_bytes = 300e6
    await learner.run_until_settled()
    assert "gradient" in neighbour.requests


@pytest.mark.parametrize(
    ("strategy", "insufficient_bytes"),
    [("average", 200e6), ("oppcl-greedy", 200e6), ("oppcl-momentum", 260e6)],
)
async def test_baseline_starts_no_encounter_without_memory(tmp_path, strategy, insufficient_bytes):
    learner = FakeLearnerContext(tmp_path, strategy=strategy)
    learner.total_memory_bytes = insufficient_bytes
    neighbour = learner.add_neighbour(["coat", "trouser"], count=20)
    assert "MB of memory" in (await learner.run_until_settled()).activity
    assert not neighbour.requests

    learner.total_memory_bytes = insufficient_bytes + 60e6
    await learner.run_until_settled()
    assert learner.store.get_served_model().labels == ("coat", "trouser")
