"""Learning from neighbours that are in range one at a time."""

from opl.trainers.strategies.interface import PENDING_TRUNK_SLOTS
from tests.trainers.strategies.fake_learner import FakeLearnerContext

GOAL = ("coat", "pullover", "t-shirt")


async def run_encounter(learner, labels, **arguments):
    """Replace all neighbours with a new one, let the learner settle, and return that neighbour."""
    learner.neighbours.clear()
    neighbour = learner.add_neighbour(labels, **arguments)
    await learner.run_until_settled()
    return neighbour


async def test_trunk_improves_over_sequential_encounters_and_restarts(tmp_path):
    learner = FakeLearnerContext(tmp_path, goal=GOAL, max_steps=0)
    for label in GOAL:
        await run_encounter(learner, [label], count=20)
    initial_accuracy = learner.evaluate_served_model(GOAL).accuracy
    initial_trunk = learner.store.get_served_model().trunk
    learner.set_options(max_steps=400)
    label_pairs = [GOAL[:2], GOAL[1:], GOAL[::2]]
    for index, labels in enumerate(label_pairs * 2):
        await run_encounter(learner, labels, count=100, start=20 + 60 * index)
        learner.restart_strategy()
        assert learner.store.get_served_model().labels == GOAL
    assert learner.store.get_served_model().trunk != initial_trunk
    assert any("partial-label round" in reason for reason in learner.list_promotion_reasons())
    assert learner.evaluate_served_model(GOAL).accuracy > initial_accuracy


async def test_round_runs_once_per_peer_set_and_excludes_retired_labels(tmp_path):
    trained_labels = set()

    def record_trained_labels(request, payload):
        if request.type == "gradient":
            trained_labels.update(request.shares)
        return payload

    learner = FakeLearnerContext(tmp_path, goal=GOAL[:2], retired=("dress",), max_steps=0)
    await run_encounter(learner, GOAL[:2], count=20)
    learner.set_options(max_steps=400)
    neighbour = await run_encounter(
        learner, ["coat", "dress", "trouser"], count=20, tamper=record_trained_labels
    )
    learner.restart_strategy()
    await learner.run_until_settled()
    assert neighbour.requests.count("gradient") == 40
    assert trained_labels == {"coat", "trouser"}
    assert learner.store.get_served_model().labels == GOAL[:2]
    assert (await run_encounter(learner, ["dress"], count=20)).requests == []


async def test_withdrawn_label_deletes_summary_of_pending_trunk(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=0)
    await run_encounter(learner, GOAL[:2], count=20)
    learner.set_options(max_steps=400)
    neighbour = await run_encounter(learner, ["dress", "trouser"], count=20)
    pending_model, _ = learner.store.load_checkpoint(PENDING_TRUNK_SLOTS[0])
    assert neighbour.name in learner.store.get_summary_sources(pending_model.trunk.digest)
    learner.set_options(max_steps=0)
    neighbour.catalog = learner.add_neighbour(["trouser"], count=20).catalog
    await learner.run_until_settled()
    assert neighbour.name not in learner.store.get_summary_sources(pending_model.trunk.digest)


async def test_unreadable_local_data_starts_no_round(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=20)
    local_holder = learner.add_local_data(["t-shirt", "trouser"], count=40)
    neighbour = learner.add_neighbour(["pullover", "dress"])
    await learner.run_until_settled()
    served_version = learner.store.get_served_version()
    neighbour.requests.clear()

    local_holder.is_readable = False
    pause = await learner.run_until_settled()
    assert pause.activity == "idle: training is suspended while this node's data is unreadable"
    assert neighbour.requests == []
    assert learner.store.load_checkpoint(PENDING_TRUNK_SLOTS[0]) is None

    local_holder.is_readable = True
    await learner.run_until_settled()
    learner.neighbours.remove(neighbour)
    await learner.run_until_settled()
    assert learner.store.get_served_version() == served_version


async def test_node_without_data_source_runs_rounds(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=0)
    local_holder = learner.add_local_data(["t-shirt", "trouser"], count=20)
    neighbour = learner.add_neighbour(["pullover", "dress"], count=20)
    await learner.run_until_settled()
    local_holder.is_readable = False
    local_holder.has_data_source = False
    learner.set_options(max_steps=20)
    await learner.run_until_settled()
    assert neighbour.requests.count("gradient") == 40
