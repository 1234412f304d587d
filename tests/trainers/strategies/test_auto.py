"""The `auto` strategy from summaries to joint training, with every neighbour well-behaved."""

from tests import fashion_mnist
from tests.trainers.strategies.fake_learner import LABEL_PAIRS, FakeLearnerContext


async def test_joint_training_improves_on_solved_head_and_is_not_repeated(tmp_path):
    learner = FakeLearnerContext(tmp_path, image_size=12, max_steps=0)
    neighbours = [
        learner.add_neighbour(labels, count=300, start=300 * (index // 2))
        for index, labels in enumerate(LABEL_PAIRS)
    ]
    await learner.run_until_settled()
    solved_accuracy = learner.evaluate_served_model(fashion_mnist.LABELS).accuracy
    learner.set_options(max_steps=100)
    await learner.run_until_settled()
    assert "joint steps" in learner.store.get_served_version().reason
    assert learner.evaluate_served_model(fashion_mnist.LABELS).accuracy > solved_accuracy

    request_counts = [len(neighbour.requests) for neighbour in neighbours]
    learner.restart_strategy()
    pause = await learner.run_until_settled()
    assert pause.activity == "idle: nothing more to learn from the nodes in range"
    assert [len(neighbour.requests) for neighbour in neighbours] == request_counts


async def test_label_of_absent_holder_is_kept_while_other_labels_improve(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=20)
    similar_labels = ["pullover", "coat", "t-shirt", "dress"]
    learner.add_neighbour(similar_labels, count=12)
    departing_neighbour = learner.add_neighbour(["trouser"])
    await learner.run_until_settled()
    initial_accuracy = learner.evaluate_served_model(similar_labels).accuracy
    learner.neighbours.remove(departing_neighbour)
    learner.add_neighbour(similar_labels, count=300, start=100)
    assert "needs a holder of trouser" in (await learner.run_until_settled()).activity
    assert learner.evaluate_served_model(similar_labels).accuracy > initial_accuracy + 0.03
    assert learner.evaluate_served_model(["trouser"]).accuracy > 0.85


async def test_refusing_peer_is_trained_with_once_it_accepts(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=0, rate=1e-7)
    learner.add_neighbour(LABEL_PAIRS[0])
    refusing_neighbour = learner.add_neighbour(LABEL_PAIRS[0], start=100)
    await learner.run_until_settled()
    learner.set_options(max_steps=5)
    learner.refusing_names = {refusing_neighbour.name}
    await learner.run_until_settled()
    assert "gradient" not in refusing_neighbour.requests
    learner.refusing_names = set()
    await learner.run_until_settled()
    assert "gradient" in refusing_neighbour.requests
