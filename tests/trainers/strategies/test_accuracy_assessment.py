"""The accuracy that a node reports for each label, its scores, and its advice."""

import numpy as np
import pytest

from opl.daemon.app.sample_advice import build_accuracy_reports, iter_advice
from opl.trainers.core.accuracy import LabelAccuracy, compute_wilson_interval
from opl.trainers.core.cross_holder import MAX_FOLD_COUNT
from opl.trainers.core.evaluation import EvaluationMetrics, compute_label_metrics
from opl.trainers.core.summary import SummaryAccumulator, merge_summaries, solve_head
from opl.trainers.strategies.accuracy_assessment import assess_solved_head
from opl.trainers.strategies.interface import SummarySource
from tests.trainers.strategies.fake_learner import FakeLearnerContext

LABELS = ("a", "b", "c", "d")


class SyntheticFleet:
    """Holders of two labels each, whose features are displaced by `holder_deviation`."""

    def __init__(self, holder_count, holder_deviation, sample_count=30, width=64):
        self._random = np.random.default_rng(0)
        self._width = width
        self._holder_deviation = holder_deviation
        self._means = dict(zip(LABELS, 3 * np.eye(4, width), strict=True))
        self.summaries, self._held_out = {}, []
        for index in range(holder_count):
            accumulator = SummaryAccumulator(width)
            for label in (LABELS[index % 4], LABELS[(index + 1) % 4]):
                features = self.draw_holder_features(label, sample_count + 10)
                accumulator.add_samples(label, features[:sample_count])
                self._held_out.append((label, features[sample_count:]))
            self.summaries[f"node{index}"] = accumulator.build_summary()
        self.merge_count = 0
        self.head = solve_head(self.merge_holders(self.summaries), LABELS)

    def draw_holder_features(self, label, count):
        offset = self._random.normal(0, self._holder_deviation, self._width)
        noise = self._random.normal(size=(count, self._width))
        return (self._means[label] + offset + noise).astype(np.float32)

    def merge_holders(self, holder_ids):
        self.merge_count += 1
        return merge_summaries((self.summaries[key] for key in holder_ids), self._width)

    def evaluate_held_out(self):
        return EvaluationMetrics.from_reports(
            {label: compute_label_metrics(self.head, label, features)}
            for label, features in self._held_out
        )

    async def assess_head(self, metrics, local_labels=()):
        sources = {key: SummarySource("", x.counts, 1.0) for key, x in self.summaries.items()}
        return await assess_solved_head(LABELS, metrics, local_labels, sources, self.merge_holders)

    def evaluate_new_nodes(self, logit_scale):
        """Return the accuracy and the mean score at nodes that hold nothing."""
        features = [self.draw_holder_features(label, 2) for label in LABELS for _ in range(200)]
        logits = logit_scale * self.head.compute_logits(np.concatenate(features))
        scores = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
        return (logits.argmax(axis=1) == np.arange(4).repeat(400)).mean(), scores.mean()


def compute_mean_accuracy(assessment):
    return np.mean([entry.accuracy for entry in assessment.build_accuracies().values()])


@pytest.mark.parametrize("are_holders_in_range", [True, False])
async def test_estimate_and_scores_follow_the_accuracy_at_a_new_node(are_holders_in_range):
    fleet = SyntheticFleet(holder_count=16, holder_deviation=1.0)
    held_out = fleet.evaluate_held_out()
    assessment = await fleet.assess_head(
        held_out if are_holders_in_range else EvaluationMetrics({})
    )
    accuracy, mean_score = fleet.evaluate_new_nodes(assessment.select_logit_scale(1.0))
    assert np.mean(list(held_out.accuracies.values())) > accuracy + 0.2
    assert compute_mean_accuracy(assessment) == pytest.approx(accuracy, abs=0.1)
    assert mean_score == pytest.approx(accuracy, abs=0.1)
    for entry in assessment.build_accuracies().values():
        assert (entry.basis, entry.sample_count, entry.holder_count) == ("across_holders", 240, 8)
        assert entry.interval[0] < accuracy < entry.interval[1]
    assert fleet.merge_count == 2 + MAX_FOLD_COUNT


async def test_similar_holders_keep_their_held_out_accuracy_and_scale():
    fleet = SyntheticFleet(holder_count=4, holder_deviation=0.0)
    held_out = fleet.evaluate_held_out()
    assessment = await fleet.assess_head(held_out, local_labels={"a"})
    entries = assessment.build_accuracies()
    assert {label: entry.accuracy for label, entry in entries.items()} == held_out.accuracies
    assert [entry.basis for entry in entries.values()] == ["local", *["similar_holders"] * 3]
    assert assessment.select_logit_scale(1.0) == held_out.logit_scale


@pytest.mark.parametrize(("sample_count", "width"), [(1, 8), (2, 8), (5, 2100)])
async def test_tiny_and_diagonal_summaries_give_valid_figures(sample_count, width):
    fleet = SyntheticFleet(3, 2.0, sample_count, width)
    assessment = await fleet.assess_head(EvaluationMetrics({}))
    entries = assessment.build_accuracies()
    assert entries["a"] == entries["d"] == LabelAccuracy(None, "unverified", holder_count=1)
    for entry in (entries["b"], entries["c"]):
        assert 0 <= entry.interval[0] <= entry.accuracy <= entry.interval[1] <= 1
    assert 0 < assessment.select_logit_scale(1.0) < 100


def test_wilson_interval_has_its_textbook_values():
    assert compute_wilson_interval(0.8, 10) == pytest.approx((0.490, 0.943), abs=1e-3)
    assert compute_wilson_interval(1.0, 5) == pytest.approx((0.566, 1.0), abs=1e-3)


async def test_version_and_history_record_the_evidence(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=0)
    learner.add_local_data(["trouser", "coat"])
    learner.add_neighbour(["dress", "t-shirt"], start=100)
    learner.add_neighbour(["dress", "coat"], start=200)
    await learner.run_until_settled()
    entries = learner.store.get_served_version().label_accuracies
    assert {label: (entry.basis, entry.holder_count) for label, entry in entries.items()} == {
        "coat": ("local", 2),
        "dress": ("similar_holders", 2),
        "t-shirt": ("unverified", 1),
        "trouser": ("local", 1),
    }
    details = [event["detail"] for event in learner.store.get_history(20)]
    sample_count = entries["t-shirt"].sample_count
    assert f"%, {sample_count} samples, held out by peers; unverified here)" in str(details)


async def test_head_without_any_evaluator_is_assessed(tmp_path):
    learner = FakeLearnerContext(tmp_path, max_steps=0)
    for start in (0, 100):
        learner.add_neighbour(["trouser", "coat"], start=start)
    await learner.run_until_settled()
    learner.neighbours.clear()
    neighbour = learner.add_neighbour(["trouser", "coat"], start=200)

    def start_refusing(request, payload):
        learner.refusing_names = {neighbour.name}
        return payload

    neighbour.tamper = start_refusing
    await learner.run_until_settled()
    assert neighbour.requests == ["summarise"]
    for entry in learner.store.get_served_version().label_accuracies.values():
        assert (entry.basis, entry.holder_count) == ("across_holders", 3)
        assert entry.accuracy > 0.8


def test_advice_names_each_label_and_the_source_of_its_samples():
    accuracies = {
        "fox": LabelAccuracy(0.5, "across_holders", holder_count=3),
        "owl": LabelAccuracy(1.0, "unverified", holder_count=1),
        "cat": LabelAccuracy(0.6, "local", holder_count=2),
        "dog": LabelAccuracy(1.0, "local", holder_count=1),
        "hen": LabelAccuracy(0.9, "across_holders", holder_count=2),
        "ram": LabelAccuracy(1.0, "unverified", holder_count=1),
    }
    advice = iter_advice(build_accuracy_reports(accuracies, {"ram": 2}))
    assert [text.partition(":")[0] for text in advice] == [
        "add samples of fox, owl from this node",
        "add more samples of cat",
        "add samples of dog from another camera or sensor",
    ]
    lone_accuracies = dict.fromkeys(["cat", "dog"], accuracies["dog"])
    assert list(iter_advice(build_accuracy_reports(lone_accuracies, {}))) == []
